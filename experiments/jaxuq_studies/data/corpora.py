"""Labelled texts, images and tables, in three parts."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxuq import InputError, load_arrays
from jaxuq_studies.data import sources, text_tables
from jaxuq_studies.files import expanded, named

INTENTS = Path(__file__).parent / "intents"
PARTS = ("train", "held_out", "test")
NOVEL = -1
_CIFAR_ROWS = 10_000, 2_000, 3_000
SST2_ROWS = 500  # To fit on, and as many to hold out.
_SENTIMENTS = {"negative": 0, "positive": 1, "0": 0, "1": 1}


class Corpus(NamedTuple):
    """Every row of a data set.

    Attributes:
      inputs: `[n]` strings, `[n, columns]` numbers, or `[n, height, width, ...]` pixels
        from 0 to 1.
      labels: Each row's position in `classes`, or `NOVEL` if it is of none. With
        several for a row, bool `[n, classes]`.
      parts: Which of `PARTS` each row is in.
      classes: The classes' names, in order.
    """

    inputs: np.ndarray
    labels: np.ndarray
    parts: np.ndarray
    classes: np.ndarray

    def rows(self, part: str) -> np.ndarray:
        """The indices of a part's rows. Only the test part has novel ones."""
        allowed = (self.labels != NOVEL) | (part == "test")
        return np.flatnonzero((self.parts == part) & allowed)

    def without(self, novel: slice) -> "Corpus":
        """The same rows, with the classes at the positions `novel` unknown."""
        known = np.delete(np.arange(len(self.classes)), novel)
        labels = pd.Index(known).get_indexer(self.labels).astype(np.int32)
        return self._replace(labels=labels, classes=self.classes[known])

    def only(self, classes: np.ndarray) -> "Corpus":
        """The rows of the classes at the positions `classes`, and no others."""
        labels = pd.Index(classes).get_indexer(self.labels).astype(np.int32)
        rows = labels != NOVEL
        return Corpus(
            self.inputs[rows], labels[rows], self.parts[rows], self.classes[classes]
        )

    def digest(self) -> str:
        """A fingerprint of the content, whatever file it came from."""
        checksum = hashlib.sha256()
        for array in (self.inputs, self.labels, self.parts):
            checksum.update(array.tobytes())
        return checksum.hexdigest()[:16]


def development(corpus: Corpus, tuned: bool) -> Corpus:
    """The corpus with its test rows unused, and others standing in for them.

    Those are every fifth training row. A tuned body has seen these, so it gets every
    other held-out row. Up to a fifth of the other novel rows, or 200, join them.
    """
    novel, parts = corpus.labels == NOVEL, corpus.parts
    source, step = ("held_out", 2) if tuned else ("train", 5)
    spare = np.flatnonzero(novel & (parts != "test"))
    parts = np.where(parts == "test", "unused", parts)
    parts[corpus.rows(source)[::step]] = "test"
    parts[spare[:: np.clip(len(spare) // 200, 1, 5)]] = "test"
    return corpus._replace(parts=parts)


def _intents(table: pd.DataFrame, parts: pd.Series) -> Corpus:
    classes = np.unique(table["intent"][table["split"] == "train"].to_numpy(str))
    labels = pd.Index(classes).get_indexer(table["intent"]).astype(np.int32)
    return Corpus(table["text"].to_numpy(str), labels, parts.to_numpy(str), classes)


def clinc150() -> Corpus:
    """150 intents in the authors' three parts. Requests out of scope are novel."""
    table = pd.read_csv(INTENTS / "clinc150.csv.gz", keep_default_na=False)
    parts = table["split"].str.removeprefix("oos_").replace("val", "held_out")
    return _intents(table, parts)


def banking77() -> Corpus:
    """77 intents. Every tenth row of the authors' training file is held out."""
    table = pd.read_csv(INTENTS / "banking77.csv.gz", keep_default_na=False)
    tenth = (table["split"] == "train") & (table.index % 10 == 0)
    return _intents(table, table["split"].mask(tenth, "held_out"))


def _reviews(path: Path) -> tuple[np.ndarray, np.ndarray]:
    table = text_tables.columns(path, ["text", "label"])
    labels = text_tables.labels(table["label"]).map(_SENTIMENTS)
    if (odd := labels.isna()).any():
        raise InputError(
            f"In {path}, row {odd.idxmax()} has the label "
            f"{table['label'][odd].iloc[0]!r}. Each must be negative or positive."
        )
    if (blank := table["text"] == "").any():
        raise InputError(
            f"In {path}, row {blank.idxmax()} has no text. Fill it in, or delete it."
        )
    if len(table) < 3 * SST2_ROWS:
        raise InputError(f"{path} has {len(table)} rows. Give {3 * SST2_ROWS} or more.")
    return table["text"].to_numpy(str), labels.to_numpy(np.int32)


def sst2(source: str) -> Corpus:
    """Shuffled sentences of film reviews, with questions of CLINC150 as novel rows."""
    (texts, labels), questions = _reviews(expanded(source)), clinc150()
    rng = np.random.default_rng(0)
    order = rng.permutation(len(texts))
    spare, tested = (rng.permutation(questions.rows(part)) for part in PARTS[1:])
    novel = np.append(spare[:400], tested[:1000])
    parts = np.repeat(PARTS, [SST2_ROWS, SST2_ROWS, len(texts) - 2 * SST2_ROWS])
    return Corpus(
        np.append(texts[order], questions.inputs[novel]),
        np.append(labels[order], np.full(len(novel), NOVEL, np.int32)),
        np.append(parts, questions.parts[novel]),
        np.array(["negative", "positive"]),
    )


def _pictures(path: Path) -> tuple[np.ndarray, np.ndarray]:
    stored = load_arrays(path)
    images, labels = (named(stored, [k], path) for k in ("images", "labels"))
    if images.dtype != np.uint8 or labels.shape != images.shape[:1]:
        raise InputError(
            f"{path} holds images {images.dtype}{list(images.shape)} and labels "
            f"{list(labels.shape)}. Give uint8 pixels, and one label for each image."
        )
    return images / np.float32(255), labels


def cifar100(source: str) -> Corpus:
    """Colour images from a folder of `train.npz`, `val.npz` and `test.npz`.

    Any other `source` is read as `--dataset` is. Its first 10,000 training images are
    for training, the next 2,000 are held out, and the first 3,000 test images are used.
    """
    folder = expanded(source)
    if (folder / "train.npz").exists():
        found = [_pictures(folder / f"{name}.npz") for name in ("train", "val", "test")]
    else:
        whole, (fitted, spare, tested) = sources.load(source), _CIFAR_ROWS
        spans = slice(fitted), slice(fitted, fitted + spare), slice(tested)
        splits = whole.train, whole.train, whole.test
        found = [
            (images[span].reshape(-1, *whole.shape), labels[span])
            for (images, labels), span in zip(splits, spans, strict=True)
        ]
    images, names = zip(*found, strict=True)
    shapes = [x.shape for x in images]
    if {s[1:] for s in shapes} != {(*shapes[0][1:3], 3)} or not all(map(len, images)):
        raise InputError(
            f"The training, held-out and test images of {source} have the shapes "
            f"{shapes}. Each part needs some rows of one [height, width, 3]."
        )
    classes, labels = np.unique(np.concatenate(names), return_inverse=True)
    parts = np.repeat(PARTS, [len(x) for x in images])
    return Corpus(np.concatenate(images), labels.astype(np.int32), parts, classes)
