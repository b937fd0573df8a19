"""A model's activations on training, held-out and test rows, and their files."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import jax
import numpy as np
import safetensors.numpy

from jaxuq._core.outputs import CLASSES
from jaxuq._core.types import Activations, Array
from jaxuq._io import saved
from jaxuq._io.files import atomic
from jaxuq._studies.data.corpora import NOVEL
from jaxuq._studies.data.junk import ROWS

_HEAD_ROWS = 4096


class Rows(NamedTuple):
    """Activations, and each row's class or `NOVEL`."""

    activations: Activations
    labels: np.ndarray

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(self.activations[rows], self.labels[rows])

    @property
    def correct(self) -> np.ndarray:
        """Where the model's answer is right, which it never is for a novel row."""
        return np.asarray(CLASSES.correct(self.activations.logits, self.labels))

    @property
    def known(self) -> np.ndarray:
        return self.labels != NOVEL


class Trial(NamedTuple):
    """What detectors are compared on. Only `test` has novel rows.

    Attributes:
      held_out: Rows that the model was not trained on, if there are any.
      last: The name of the layer that the logits are computed from.
      junk: For each kind of junk, the model's activations on it.
      shifted: Computes, for each kind of shift, some known test rows under it.
    """

    train: Rows
    held_out: Rows | None
    test: Rows
    last: str
    junk: Mapping[str, Activations] = MappingProxyType({})
    shifted: Callable[[], Mapping[str, Rows]] = dict

    def head(self, rng: np.random.Generator) -> Callable[..., Activations]:
        """Adds logits to layers, by least squares on a sample of the training rows."""
        train = self.train.activations
        sample = jax.device_get(train)[rng.permutation(len(train.logits))[:_HEAD_ROWS]]
        x, y = (np.asarray(x, float) for x in (sample.layers[self.last], sample.logits))
        kernel = np.linalg.lstsq(x - x.mean(0), y - y.mean(0), rcond=1e-5)[0]

        def with_logits(layers: Mapping[str, Array]) -> Activations:
            logits = (layers[self.last] - x.mean(0)) @ kernel + y.mean(0)
            return Activations(layers, logits.astype(np.float32))

        return with_logits

    def with_junk(self, found: Activations, kinds: Sequence[str], seed: int) -> "Trial":
        """Adds `found`, which has `ROWS` of each kind, and two kinds of bad embeddings.

        Those are zeros and familiar rows times 1,000, in every layer.
        """
        rng = np.random.default_rng(seed)
        with_logits = self.head(rng)
        found = found if found.logits is not None else with_logits(found.layers)
        junk = {kind: found[i * ROWS : (i + 1) * ROWS] for i, kind in enumerate(kinds)}
        known = np.resize(rng.permutation(np.flatnonzero(self.test.known)), ROWS)
        familiar = self.test.activations[known].layers
        for kind, scale in (("zeros", 0), ("times 1000", 1000)):
            junk[kind] = with_logits({k: scale * v for k, v in familiar.items()})
        return self._replace(junk=junk)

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

    return saved.read(kept(path, arrays)).activations
