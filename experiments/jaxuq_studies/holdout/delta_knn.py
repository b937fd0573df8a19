"""Δ-KNN, a peer for errors: whether a row is nearer to right or to wrong answers."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq import Activations
from jaxuq.extend import Method, Sample
from jaxuq_studies.annotations import Array

_BLOCK = 256
_FLOOR = 1e-6  # Added to each squared distance, as in its authors' code.


class Banks(NamedTuple):
    """Training rows of unit length, by whether the model is right about them."""

    right: Array
    wrong: Array


@dataclasses.dataclass(frozen=True)
class DeltaKNN(Method):
    """The mean log squared distance to the `k` nearest errors, less that to right rows.

    Both are training rows, and all rows are scaled to unit length. Where there are
    fewer than `k`, the missing ones are as far as can be. With several layers, their
    scores are added.

    Attributes:
      k: How many neighbours of each kind to average over.
      margin_weight: On the gap between the two largest logits, for Δ-KNN-RLog.

    References:
      Heng and Soh, Know When to Abstain: Optimal Selective Classification with
      Likelihood Ratios, 2026.
    """

    k: int = 25
    margin_weight: float = 0

    needs_logits = "differences"
    tunable = ("k", "margin_weight")

    def fit(self, sample: Sample) -> dict[str, Banks]:
        correct = sample.correct
        return {
            name: Banks(rows[correct], rows[~correct])
            for name, layer in sample.activations.layers.items()
            for rows in [np.asarray(_unit(layer))]
        }

    def evaluate(self, state: dict[str, Banks], activations: Activations) -> jax.Array:
        return sweep(state, activations, [(self.k, self.margin_weight)])[0]


@jax.jit
def _unit(rows: Array) -> jax.Array:
    return jnp.divide(rows, jnp.sqrt(jnp.square(rows).sum(1, keepdims=True) + 1e-30))


def _log_distances(bank: Array, rows: jax.Array, k: int) -> jax.Array:
    """To the `k` nearest rows of `bank`, in order, `[n, k]`."""

    def nearest(row: jax.Array) -> jax.Array:
        cosines = jnp.dot(row, bank.T, precision="highest")
        missing = max(k - len(bank), 0)
        return jax.lax.top_k(jnp.pad(cosines, (0, missing), constant_values=-1), k)[0]

    squares = jnp.maximum(2 - 2 * jax.lax.map(nearest, rows, batch_size=_BLOCK), 0)
    return jnp.log(squares + _FLOOR)


def sweep(
    state: dict[str, Banks],
    activations: Activations,
    settings: Sequence[tuple[int, float]],
) -> jax.Array:
    """The scores at each `k` and `margin_weight`, `[settings, n]`, from one search."""
    most = max(k for k, _ in settings)

    def part(name: str) -> jax.Array:
        rows = _unit(activations.layers[name])
        right, wrong = (_log_distances(bank, rows, most) for bank in state[name])
        return wrong - right

    sums = jnp.stack([part(name) for name in state]).sum(0).cumsum(1)
    first, second = jax.lax.top_k(activations.logits, 2)[0].T
    ks, weights = (np.array(x) for x in zip(*settings, strict=True))
    return sums.T[ks - 1] / ks[:, None] + jnp.outer(weights, first - second)
