"""A model's activations on training, held-out and test rows, and their files."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import jax
import numpy as np
import safetensors.numpy

from jaxuq import Activations, load_arrays
from jaxuq.extend import CLASSES
from jaxuq_studies.annotations import Array
from jaxuq_studies.data.corpora import NOVEL
from jaxuq_studies.data.junk import ROWS
from jaxuq_studies.files import atomic


class LabelledRows(NamedTuple):
    """Activations, and each row's class or `NOVEL`."""

    activations: Activations
    labels: np.ndarray

    def take(self, rows: np.ndarray) -> "LabelledRows":
        return LabelledRows(self.activations[rows], self.labels[rows])

    @property
    def correct(self) -> np.ndarray:
        """Where the model's answer is right, which it never is for a novel row."""
        return np.asarray(CLASSES.correct(self.activations.logits, self.labels))

    @property
    def known(self) -> np.ndarray:
        return self.labels != NOVEL


def hidden(rows: Activations) -> dict[str, Array]:
    """The layers that peers read: all but the input."""
    return {name: x for name, x in rows.layers.items() if name != "input"}


class Head(NamedTuple):
    """A model's last linear layer, and the name of the hidden layer that it reads."""

    last: str
    kernel: Array
    bias: Array

    def __call__(self, layers: Mapping[str, Array]) -> Activations:
        features = np.asarray(layers[self.last])
        logits = features @ np.asarray(self.kernel) + np.asarray(self.bias)
        return Activations(layers, logits.astype(np.float32))


class Trial(NamedTuple):
    """What detectors are compared on. Only `test` can have novel rows.

    Attributes:
      held_out: Rows that the model was not trained on, if there are any.
      last: The name of the layer that the logits are computed from.
      junk: For each kind of junk, the model's activations on it.
      shifted: Computes, for each kind of shift, some known test rows under it.
      novel: Computes novel rows that are labelled by their own classes, where there
        are several. They are all that the data set has, from any of its parts.
      second_encoder: The name of a layer that is another model's embedding.
    """

    train: LabelledRows
    held_out: LabelledRows | None
    test: LabelledRows
    last: str
    junk: Mapping[str, Activations] = MappingProxyType({})
    shifted: Callable[[], Mapping[str, LabelledRows]] = dict
    novel: Callable[[], LabelledRows] | None = None
    second_encoder: str | None = None

    def with_junk(
        self, found: Activations, kinds: Sequence[str], head: Head, seed: int
    ) -> "Trial":
        """Adds `found`, which has `ROWS` of each kind, and two kinds of bad embeddings.

        Those are zeros and familiar rows times 1,000, in every layer, with the logits
        that the `head` gives them.
        """
        rng = np.random.default_rng(seed)
        junk = {kind: found[i * ROWS : (i + 1) * ROWS] for i, kind in enumerate(kinds)}
        known = np.resize(rng.permutation(np.flatnonzero(self.test.known)), ROWS)
        familiar = self.test.activations[known].layers
        for kind, scale in (("zeros", 0), ("times 1000", 1000)):
            junk[kind] = head({k: scale * v for k, v in familiar.items()})
        return self._replace(junk=junk)

    def novel_rows(self) -> LabelledRows:
        """Those of `novel` if there are such, and otherwise the novel test rows."""
        return self.novel() if self.novel else self.test.take(~self.test.known)

    def digest(self) -> str:
        """A fingerprint of all but junk and shifts, whatever files it came from."""
        checksum = hashlib.sha256(self.last.encode())
        for array in jax.tree.leaves((self.train, self.held_out, self.test)):
            checksum.update(np.ascontiguousarray(array).data)
        return checksum.hexdigest()[:16]


def kept(path: Path, compute: Callable[[], Mapping[str, Array]]) -> Path:
    """`path`, whose arrays are computed and written if it is missing."""
    if not path.exists():
        whole = {name: np.ascontiguousarray(x) for name, x in compute().items()}
        with atomic(path) as scratch:
            safetensors.numpy.save_file(whole, scratch)
    return path


def cached(path: Path, compute: Callable[[], Activations]) -> Activations:
    """The activations that are `kept` in `path`."""

    def arrays() -> dict[str, Array]:
        found = compute()
        return {**found.layers, "logits": found.logits}

    layers = load_arrays(kept(path, arrays))
    logits = layers.pop("logits")
    return Activations(dict(sorted(layers.items())), logits)
