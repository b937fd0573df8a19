"""Ranks and p-values of split-conformal prediction (Vovk et al., 2005)."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array, InputError

LOWEST = float(jnp.finfo(jnp.float32).min)  # The score of a row that has none.


@saved_as("conformal.Pools")
class Pools(NamedTuple):
    """The scores that cells with too few of their own share, laid out as `Ranked`."""

    scores: Array  # [m]
    counts: Array  # [pools]
    of_cells: Array  # [cells], each one's pool, or -1 if it has enough scores


@saved_as("conformal.Ranked")
class Ranked(NamedTuple):
    """Held-out scores, sorted by cell and then by value. Padding may follow.

    Each cell is a category of Mondrian conformal prediction. One past the last has no
    scores.
    """

    scores: Array  # [n]
    counts: Array  # [cells]
    pools: Pools | None = None

    def p_value(self, scores: jax.Array, cell: jax.Array) -> jax.Array:
        """`(1 + held-out scores ≤ score) / (1 + held-out scores)`, within each cell."""
        return self._asked(functools.partial(_p_value, scores), cell)

    def bound(self, coverage: float, cell: jax.Array, upper: bool = False) -> jax.Array:
        """A lower bound on a new score of each `cell`, or with `upper` an upper bound.

        That holds with probability at least `coverage`. With too few scores for it, the
        bound is infinite.
        """
        return self._asked(functools.partial(_bound, coverage, upper), cell)

    def _asked(self, ask: Callable[..., jax.Array], cell: jax.Array) -> jax.Array:
        own = ask(jnp.asarray(self.scores), jnp.asarray(self.counts), cell)
        if self.pools is None:
            return own
        scores, counts, of_cells = map(jnp.asarray, self.pools)
        pool = jnp.take(of_cells, cell, fill_value=-1)
        return jnp.where(pool < 0, own, ask(scores, counts, pool))


def rank(rows: int, coverage: float) -> int:
    """`⌈coverage (rows + 1)⌉`, which exceeds `rows` if they are too few.

    A new score is at most the held-out score of this rank, counting from 1, with
    probability at least `coverage`.
    """
    return math.ceil(_decimal(coverage) * (rows + 1))


def fewest_rows(coverage: float) -> int:
    """The least number of held-out rows that has a `rank` for this coverage."""
    return math.ceil(_decimal(coverage) / (1 - _decimal(coverage)))


def checked(coverage: float, rows: int) -> float:
    """The coverage as it was written, if so many held-out `rows` can give it."""
    coverage = float(str(coverage))  # A float32 0.9 is still nine tenths.
    if rows < (needed := fewest_rows(coverage)):
        raise InputError(
            f"coverage={coverage} needs at least {needed} held-out rows, but its "
            f"quantile had {rows}. Add rows or lower it."
        )
    return coverage


@functools.lru_cache(16)
def _decimal(share: float) -> Fraction:
    return Fraction(str(share))  # In binary, 0.9 is a little over nine tenths.


def members(scores: np.ndarray, cell: np.ndarray, cells: int) -> list[np.ndarray]:
    """The indices of each cell's rows, by ascending score."""
    counts = np.bincount(cell, minlength=cells)
    return np.split(np.lexsort((scores, cell)), np.cumsum(counts)[:-1])


def ranked(
    scores: np.ndarray,
    cell: np.ndarray,
    cells: int,
    lowered: Callable[[np.ndarray], np.ndarray],
) -> Ranked:
    """The scores of each cell, `lowered` by a margin for rounding."""
    parts = [lowered(scores[rows]) for rows in members(scores, cell, cells)]
    return Ranked(np.concatenate(parts), np.array([*map(len, parts)], np.int32))


def pooled(own: Ranked, of_cells: np.ndarray, donors: np.ndarray) -> Ranked:
    """With pools, on the host.

    Args:
      own: Each cell's scores.
      of_cells: The pool that each cell takes its scores from, or -1.
      donors: The pool that each cell gives its scores to, or -1.
    """
    pool = np.repeat(donors, own.counts)
    scores, pool = np.asarray(own.scores)[: len(pool)][pool >= 0], pool[pool >= 0]
    counts = np.bincount(pool, minlength=len(of_cells)).astype(np.int32)
    # An empty array could not be indexed.
    scores = np.append(scores[np.lexsort((scores, pool))], np.float32(np.inf))
    return own._replace(pools=Pools(scores, counts, of_cells.astype(np.int32)))


def _p_value(
    scores: jax.Array, known: jax.Array, counts: jax.Array, cell: jax.Array
) -> jax.Array:
    count = jnp.take(counts, cell, fill_value=0)
    start = jnp.cumsum(counts)[cell] - count
    bits = len(known).bit_length()

    def bisect(i: jax.Array, below: jax.Array) -> jax.Array:
        trial = below + (1 << (bits - 1 - i)).astype(below.dtype)
        fits = (trial <= count) & (known[start + trial - 1] <= scores)
        return jnp.where(fits, trial, below)

    below = jax.lax.fori_loop(0, bits, bisect, jnp.zeros_like(count))
    return (1 + below).astype(jnp.float32) / (1 + count).astype(jnp.float32)


def _bound(
    coverage: float, upper: bool, known: jax.Array, counts: jax.Array, cell: jax.Array
) -> jax.Array:
    # A table, because the counts are traced and float32 would round the ranks.
    drop = 1 - _decimal(coverage)
    ranks = (
        np.arange(1, len(known) + 2, dtype=object) * drop.numerator // drop.denominator
    )
    outside, ends = jnp.asarray(np.array(ranks, np.int32))[counts], jnp.cumsum(counts)
    index = ends - outside if upper else ends - counts + outside - 1
    index = jnp.where(outside > 0, index, len(known))
    unbounded = np.inf if upper else -np.inf
    found = jnp.take(known, index, fill_value=unbounded)
    return jnp.take(found, cell, fill_value=unbounded)
