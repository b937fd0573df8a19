"""Exact search for nearest neighbours, in JAX or on the host."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics import matrices
from jaxuq._numerics.blockwise import map_blocks, map_host_blocks

_FOLDS = 16
_BLOCK = 512
_MOST_DISTANCES = 2**24  # At one time, in `nearest_usable`
_PADDING = np.float32(1e38)
# Of a query's squared length. Inner products rank squared distances above it to 1%.
_RESOLUTION = 4e-5
_ROUNDING = 1e-12  # Likewise. Nearer than this, two rows are one.


@saved_as("knn.Bank")
class Bank(NamedTuple):
    """Rows less their mean, padded to at least `k` columns of `_FOLDS` each."""

    mean: Array  # [width]
    rows: Array  # [size, width]
    halves: Array  # [size], half of each squared length; very large for padding


def bank(points: Array, k: int, size: int = 0) -> Bank:
    """`points`, at least `k` of them, ready to be searched. Padding fills `size`."""
    count, width = points.shape
    columns = max(k, -(-max(count, size) // _FOLDS))
    rows = np.zeros((_FOLDS * columns, width), np.float32)
    rows[:count] = points
    mean = rows[:count].mean(0)
    rows[:count] -= mean
    halves = np.einsum("nd,nd->n", rows, rows) / 2
    halves[count:] = _PADDING
    return Bank(mean, rows, halves)


def _similarity(rows: Array, halves: Array, queries: Array) -> Array:
    """`[queries, rows]`, greater for nearer rows. NumPy's arrays stay in NumPy."""
    similarity = matrices.product(queries, rows.T)
    similarity -= halves[None]
    return similarity


def _top_on_host(similarity: np.ndarray, k: int) -> np.ndarray:
    best = np.argpartition(similarity, -k, axis=1)[:, -k:]
    order = np.argsort(-np.take_along_axis(similarity, best, 1), axis=1)
    return np.take_along_axis(best, order, 1)


def _top(similarity: jax.Array, k: int) -> jax.Array:
    """Each row's top `k`. Only the `k` columns with the best maxima are sorted."""
    columns = similarity.shape[1] // _FOLDS
    folds = jnp.split(similarity, _FOLDS, axis=1)
    _, best = jax.lax.top_k(functools.reduce(jnp.maximum, folds), k)
    candidates = jnp.hstack([best + fold * columns for fold in range(_FOLDS)])
    _, ranked = jax.lax.top_k(jnp.take_along_axis(similarity, candidates, 1), k)
    # A slice of the result would keep XLA from using its quick top-k.
    ranked = jax.lax.optimization_barrier(ranked)
    return jnp.take_along_axis(candidates, ranked, 1)


def _nearest(bank: Bank, k: int, queries: Array) -> Array:
    """The indices for a block of centred `queries`."""
    similarity = _similarity(bank.rows, bank.halves, queries)
    if isinstance(similarity, np.ndarray):
        return _top_on_host(similarity, k)
    return _top(similarity, k)


def nearest_usable(
    queries: jax.Array, points: jax.Array, usable: jax.Array, k: int
) -> jax.Array:
    """The indices of each query's `k` nearest `points`, those not `usable` last.

    The points may be traced. They are searched in place, since making a `Bank` costs
    more than a few queries do.
    """
    halves = jnp.where(usable, jnp.square(points).sum(1) / 2, jnp.inf)

    def best(block: jax.Array) -> jax.Array:
        return jax.lax.top_k(_similarity(points, halves, block), k)[1]

    return map_blocks(best, queries, max(_MOST_DISTANCES // len(points), 1))


def nearest_rows(queries: np.ndarray, points: np.ndarray, k: int) -> np.ndarray:
    """The indices of each query's `k` nearest `points`, nearest first.

    It runs on the host, so that no size of its arrays compiles anything.
    """
    searched = bank(points, 1)  # Only `_top` needs `k` columns.
    nearest = functools.partial(_nearest, searched, int(k))
    return np.asarray(map_host_blocks(nearest, queries - searched.mean[None]))


def nearest(bank: Bank, k: int, queries: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The `k` nearest rows of a block of `queries`, and their squared distances."""
    bank, queries = jax.tree.map(jnp.asarray, bank), queries - bank.mean[None]
    found = jnp.asarray(_nearest(bank, k, jax.lax.stop_gradient(queries)))
    return found, jnp.square(queries[:, None] - bank.rows[found]).sum(2)


def _refined(
    bank: Bank, k: int, queries: jax.Array, found: jax.Array, floor: ArrayLike
) -> jax.Array:
    """Searches again, by differences, wherever inner products cancel too much."""
    squared = jnp.square(queries - bank.rows[found]).sum(1)
    lengths = jnp.square(queries).sum(1)
    doubtful = squared + floor < _RESOLUTION * lengths
    if k == 1:
        doubtful &= squared > _ROUNDING * lengths

    def search(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        found, doubtful = carry
        i = doubtful.argmax()
        exact = jnp.square(bank.rows - queries[i][None]).sum(1)
        exact = jnp.where(bank.halves < _PADDING, exact, jnp.inf)
        nearest = jax.lax.optimization_barrier(jax.lax.top_k(-exact, k)[1])
        return found.at[i].set(nearest[-1]), doubtful.at[i].set(False)

    found, _ = jax.lax.while_loop(lambda x: x[1].any(), search, (found, doubtful))
    return found


def offsets(bank: Bank, k: int, queries: Array, floor: ArrayLike = 0) -> jax.Array:
    """Each of `queries`, `[n, width]`, less its `k`-th nearest row.

    The caller adds `floor` to squared distances, so smaller ones need not be resolved.
    """
    queries = jnp.asarray(queries) - bank.mean[None]
    fixed, points = jax.lax.stop_gradient((jax.tree.map(jnp.asarray, bank), queries))
    found = map_blocks(lambda block: _nearest(fixed, k, block)[:, -1], points, _BLOCK)
    return queries - bank.rows[_refined(fixed, k, points, jnp.asarray(found), floor)]
