"""Guards the hub's DistilBERT for SST-2 in PyTorch, with a few hundred labelled texts.

pip install . torch transformers
python examples/distilbert.py reviews.csv  # with the columns text and label
"""

import sys

import jax
import numpy as np
import pandas as pd
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import jaxuq

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSequenceClassification.from_pretrained(NAME).requires_grad_(False)


def forward(texts: list[str]) -> jaxuq.Activations:
    batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    out, mask = model(**batch, output_hidden_states=True), batch["attention_mask"]
    layers = {f"block{i}": jaxuq.pool(out.hidden_states[i], mask) for i in (2, 4, 6)}
    return jaxuq.Activations(layers, out.logits)


reviews = pd.read_csv(sys.argv[1])
labels = reviews["label"].str.upper().map(model.config.label2id)
batches = [forward(list(reviews["text"][i : i + 50])) for i in reviews.index[::50]]
rows = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
guarded = jaxuq.guard(forward, jaxuq.fit_and_calibrate(rows, labels, keep=0.95))

texts = [
    "a warm and funny film about growing up .",
    "xq zvb kkpt wrr",
    "def f(x): pass",
]
for text, answer, _, accepted in zip(texts, *guarded(texts), strict=True):
    print(text, "->", model.config.id2label[int(answer)] if accepted else "rejected")
