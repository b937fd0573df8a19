"""The distance to the k-th nearest training row."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq import _linalg, _reservoir
from jaxuq._blocks import map_blocks
from jaxuq._checks import Signature
from jaxuq._methods.base import Evidence, Method, floats, on_sound_rows, summed
from jaxuq._stream import Stream
from jaxuq._types import Activations, Array, InputError, PyTree

_FOLDS = 16
_BLOCK = 256


class Bank(NamedTuple):
    """Rows less their mean, padded to at least `k` columns of `_FOLDS` each."""

    mean: Array  # [width]
    rows: Array  # [size, width]
    halves: Array  # [size], half of each squared length; very large for padding


def _kth_nearest(bank: Bank, k: int, queries: jax.Array) -> jax.Array:
    """Sorting is slow, so only the `k` columns with the best maxima are searched."""
    nearness = _linalg.dot(queries, bank.rows.T) - bank.halves[None]
    columns = len(bank.rows) // _FOLDS
    folds = jnp.split(nearness, _FOLDS, axis=1)
    _, best = jax.lax.top_k(functools.reduce(jnp.maximum, folds), k)
    candidates = jnp.hstack([best + fold * columns for fold in range(_FOLDS)])
    _, ranked = jax.lax.top_k(jnp.take_along_axis(nearness, candidates, 1), k)
    # A slice of the result would keep XLA from using its quick top-k.
    ranked = jax.lax.optimization_barrier(ranked)
    return jnp.take_along_axis(candidates, ranked[:, -1:], 1)[:, 0]


@dataclasses.dataclass(frozen=True)
class NearestNeighbors(Method):
    """Minus the distance to the `k`-th nearest training row, summed over layers.

    The search is exact, within the sample. As published, it reads the last hidden layer
    alone: name that in `layers`.

    Attributes:
      k: Which neighbour to measure to.
      normalize: Scale every row to unit length first.
      rows: The most training rows to keep.

    References:
      Sun, Ming, Zhu and Li, Out-of-Distribution Detection with Deep Nearest Neighbors,
      2022.
    """

    k: int = 50
    _: dataclasses.KW_ONLY
    normalize: bool = True
    rows: int = _reservoir.ROWS

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_count("k")
        self._check_count("rows", self.k)
        self._check_switch("normalize")

    def _bank(self, layer: Array) -> Bank:
        count, width = layer.shape
        rows = np.zeros((_FOLDS * max(self.k, -(-count // _FOLDS)), width), np.float32)
        rows[:count] = _linalg.normalized(layer) if self.normalize else layer
        mean = rows[:count].mean(0)
        rows[:count] -= mean
        halves = np.einsum("nd,nd->n", rows, rows) / 2
        halves[count:] = 1e38
        return Bank(mean, rows, halves)

    def _fit(self, stream: Stream) -> dict[str, Bank]:
        sample = _reservoir.draw(stream, self.rows)
        if (count := len(sample.labels)) < self.k:
            raise InputError(
                f"k={self.k} needs as many training rows, but there are {count}. "
                "Lower `k`."
            )
        return {name: self._bank(x) for name, x in sample.activations.layers.items()}

    def _shapes(self, signature: Signature) -> PyTree:
        return {
            name: Bank(floats(width), floats(-1, width), floats(-1))
            for name, width in signature.widths
        }

    def _evaluate(self, state: dict[str, Bank], activations: Activations) -> Evidence:
        def part(bank: Bank, rows: jax.Array) -> jax.Array:
            rows = _linalg.normalized(rows) if self.normalize else rows
            rows -= bank.mean[None]
            search = functools.partial(
                _kth_nearest, jax.lax.stop_gradient(bank), self.k
            )
            found = map_blocks(search, jax.lax.stop_gradient(rows), _BLOCK)
            return -_linalg.lengths(rows - bank.rows[found])

        return summed(
            {
                k: on_sound_rows(functools.partial(part, bank), activations.layers[k])
                for k, bank in state.items()
            }
        )
