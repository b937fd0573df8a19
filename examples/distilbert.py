"""Guards the hub's DistilBERT for SST-2 in PyTorch, with a few hundred labelled texts.

pip install . torch transformers
python examples/distilbert.py reviews.csv  # with the columns text and label
"""

import sys
from typing import Any

import pandas as pd
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import jaxuq

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSequenceClassification.from_pretrained(NAME)


def classify(model: Any, texts: list[str]) -> Any:
    return model(**tokenizer(texts, padding=True, truncation=True, return_tensors="pt"))


reviews = pd.read_csv(sys.argv[1])
labels = reviews["label"].str.upper().map(model.config.label2id)
forward = jaxuq.capture(model, call=classify, batch_size=50)
detector = jaxuq.fit_and_calibrate(forward(reviews["text"]), labels, keep=0.95)
guarded = jaxuq.guard(forward, detector)

texts = [
    "a warm and funny film about growing up .",
    "xq zvb kkpt wrr",
    "def f(x): pass",
]
for text, answer, _, accepted in zip(texts, *guarded(texts), strict=True):
    print(text, "->", model.config.id2label[answer] if accepted else "rejected")
