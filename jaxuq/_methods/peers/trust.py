"""How much nearer a row is to its predicted class than to any other."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._data import reservoir
from jaxuq._data.reservoir import Sample
from jaxuq._methods.protocol import Scores, summed
from jaxuq._methods.registry import register_method
from jaxuq._methods.shared import settings
from jaxuq._methods.shared.by_class import FEWEST_ROWS, ByClass
from jaxuq._numerics import knn, matrices
from jaxuq._numerics.knn import Bank


@saved_as("trust.State")
class State(NamedTuple):
    counts: Array  # Sampled rows, [classes]
    classes: Array  # The class of each bank, in order
    banks: dict[str, list[Bank]]  # Stacked, for classes of about one size


@register_method("trust")
@dataclasses.dataclass(frozen=True)
class TrustScore(ByClass):
    """The log of the distance to the nearest other class over that to the predicted.

    Training rows count under their true labels, and none is filtered out, as by default
    in the authors' code. Pass the one layer that does best: several are summed. A
    row far from every class scores near 0, which is above a clearly wrong answer.

    Attributes:
      k: Which of a class's nearest rows to measure to. The authors' code takes the
        second, and their paper the first.
      rows: The most training rows to keep.

    References:
      Jiang, Kim, Guan and Gupta, To Trust Or Not To Trust A Classifier, 2018.
    """

    k: int = 2
    _: dataclasses.KW_ONLY
    rows: int = reservoir.ROWS

    _counted = "rows"

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.check_count(self, "k")
        settings.check_count(self, "rows", self.k)

    def fit(self, sample: Sample) -> State:
        counts = np.bincount(
            sample.labels, minlength=sample.activations.logits.shape[1]
        )
        self._check_classes(counts)
        fitted = np.flatnonzero(counts >= FEWEST_ROWS)
        if len(fitted) < 2 or counts[fitted].min() < self.k:
            raise InputError(
                f"k={self.k} needs two or more classes, each with as many rows, but "
                f"they have {counts[fitted]}. Add rows, raise `rows` or lower `k`."
            )
        octaves = np.log2(counts[fitted].max() / counts[fitted]).astype(int)
        groups = [fitted[octaves == octave] for octave in np.unique(octaves)]

        def stacked(layer: Array, group: np.ndarray) -> Bank:
            size = counts[group].max()
            banks = [knn.bank(layer[sample.labels == c], self.k, size) for c in group]
            return jax.tree.map(lambda *x: np.stack(x), *banks)

        layers = sample.activations.layers.items()
        banks = {name: [stacked(x, group) for group in groups] for name, x in layers}
        return State(
            counts.astype(np.int32), np.concatenate(groups, dtype=np.int32), banks
        )

    def evaluate(self, state: State, activations: Activations) -> Scores:
        own = state.classes[:, None] == self.output.predict(activations.logits)[None]

        def part(stacks: list[Bank], rows: Array) -> jax.Array:
            def log_distance(bank: Bank) -> jax.Array:
                return jnp.log(matrices.lengths(knn.offsets(bank, self.k, rows)))

            logs = jnp.vstack([jax.lax.map(log_distance, stack) for stack in stacks])
            return jnp.where(own, jnp.inf, logs).min(0) - logs.sum(0, where=own)

        parts = {k: part(x, activations.layers[k]) for k, x in state.banks.items()}
        return summed(parts, own.any(0))
