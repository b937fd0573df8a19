"""Eight simulated weeks of a bank's tickets, as files for `docs/each-week.md`.

The tickets are BANKING77's (Casanueva et al., 2020), and the model is a linear head on
all-MiniLM-L6-v2. In week 3, tickets about transfers are commoner. From week 4, some
end in a footer. From week 6, some are about virtual cards, which the model never saw.

    pip install '.[pretrained]'
    python examples/weekly.py            # Writes the files into the current folder.
    python examples/weekly.py week1.csv  # Fills a sheet with the data set's labels.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxuq_studies.data.corpora import banking77
from jaxuq_studies.models import minilm, transfer

TRAIN, HELD_OUT, WEEK = 3000, 1200, 500  # Tickets
TRANSFERS = {3: 0.42}  # Their share, in the weeks where it is not the usual one
FOOTER = " Sent from my phone. Please excuse any typos."
FOOTER_FROM, FOOTER_SHARE = 4, 0.4
TOPIC = "virtual|disposable"  # In the names of the intents that the model lacks
TOPIC_FROM, TOPIC_SHARE = 6, 0.1


def tickets() -> pd.DataFrame:
    """Every ticket, shuffled, under an id such as `00042`."""
    data = banking77()
    table = pd.DataFrame({"text": data.inputs, "label": data.classes[data.labels]})
    table.index = table.index.map("{:05}".format)
    table["label"] = table["label"].mask(table["label"].str.contains(TOPIC), "OTHER")
    return table.sample(frac=1, random_state=0)


def simulated() -> pd.DataFrame:
    """The tickets that are used, each with the `file` that it goes into."""
    table, random = tickets().assign(file=""), np.random.default_rng(0)
    is_new = table["label"] == "OTHER"
    is_transfer = table["label"].str.contains("transfer")

    def draw(file: str, among: pd.Series, count: float) -> None:
        unused = table.index[among & (table["file"] == "")]
        table.loc[random.choice(unused, round(count), replace=False), "file"] = file

    draw("train", ~is_new, TRAIN)
    draw("held_out", ~is_new, HELD_OUT)
    usual = is_transfer[~is_new].mean()
    for week in range(1, 9):
        file, new = f"week{week}", WEEK * TOPIC_SHARE * (week >= TOPIC_FROM)
        transfers = round((WEEK - new) * TRANSFERS.get(week, usual))
        draw(file, is_new, new)
        draw(file, is_transfer, transfers)
        draw(file, ~is_new & ~is_transfer, WEEK - new - transfers)
        signs = random.random(len(table)) < FOOTER_SHARE * (week >= FOOTER_FROM)
        table.loc[signs & (table["file"] == file), "text"] += FOOTER
    return table[table["file"] != ""]


def embed(texts: np.ndarray) -> Mapping[str, Any]:
    tokens = minilm.tokenize(texts)
    return transfer.encode(minilm.MiniLM(), minilm.load(), tokens).layers


def write(embed: Callable[[np.ndarray], Mapping[str, Any]] = embed) -> None:
    """Writes `train.npz` and `held_out.npz` with labels, and each week without."""
    table = simulated()
    texts, labels, files = (table[x].to_numpy(str) for x in ("text", "label", "file"))
    layers, train = embed(texts), files == "train"
    last = layers[minilm.LAYERS[-1]]
    names, classes = np.unique(labels[train], return_inverse=True)
    kernel, bias = transfer.linear_head(last[train], classes, len(names))
    columns = {"ids": table.index.to_numpy(str), "texts": texts, **layers}
    columns["logits"] = last @ kernel + bias
    for file in np.unique(files):
        known = columns if file.startswith("week") else columns | {"labels": labels}
        arrays: dict[str, Any] = {name: x[files == file] for name, x in known.items()}
        np.savez(file, class_names=names, **arrays)


def fill(path: str) -> None:
    """Stands in for those who would read each ticket of a sheet, and label it."""
    sheet = pd.read_csv(path, dtype=str)
    sheet["label"] = sheet["id"].map(tickets()["label"])
    sheet.to_csv(path, index=False)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        fill(sys.argv[1])
    else:
        write()
