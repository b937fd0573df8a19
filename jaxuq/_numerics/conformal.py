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
from jaxuq._core.types import Array


@saved_as("conformal.Ranked")
class Ranked(NamedTuple):
    """Held-out scores, sorted by group and then by value."""

    scores: Array  # [n]
    counts: Array  # [groups]


def rank(rows: int, coverage: float) -> int:
    """`⌈coverage (rows + 1)⌉`, which exceeds `rows` if they are too few.

    A new score is at most the held-out score of this rank, counting from 1, with
    probability at least `coverage`.
    """
    return math.ceil(_decimal(coverage) * (rows + 1))


def fewest_rows(coverage: float) -> int:
    """The least number of held-out rows that has a `rank` for this coverage."""
    return math.ceil(_decimal(coverage) / (1 - _decimal(coverage)))


@functools.lru_cache(16)
def _decimal(share: float) -> Fraction:
    return Fraction(str(share))  # In binary, 0.9 is a little over nine tenths.


def members(scores: np.ndarray, group: np.ndarray, groups: int) -> list[np.ndarray]:
    """The indices of each group's rows, by ascending score."""
    counts = np.bincount(group, minlength=groups)
    return np.split(np.lexsort((scores, group)), np.cumsum(counts)[:-1])


def ranked(
    scores: np.ndarray,
    group: np.ndarray,
    groups: int,
    lowered: Callable[[np.ndarray], np.ndarray],
) -> Ranked:
    """The scores of each group, `lowered` by a margin for rounding."""
    parts = [lowered(scores[rows]) for rows in members(scores, group, groups)]
    return Ranked(np.concatenate(parts), np.array([*map(len, parts)], np.int32))


def p_value(held_out: Ranked, scores: jax.Array, group: jax.Array) -> jax.Array:
    """`(1 + held-out scores ≤ score) / (1 + held-out scores)`, within each group."""
    known, counts = map(jnp.asarray, held_out)
    count = counts[group]
    start = jnp.cumsum(counts)[group] - count
    bits = len(known).bit_length()

    def bisect(i: jax.Array, below: jax.Array) -> jax.Array:
        trial = below + (1 << (bits - 1 - i)).astype(below.dtype)
        fits = (trial <= count) & (known[start + trial - 1] <= scores)
        return jnp.where(fits, trial, below)

    below = jax.lax.fori_loop(0, bits, bisect, jnp.zeros_like(count))
    return (1 + below).astype(jnp.float32) / (1 + count).astype(jnp.float32)


def lower_bounds(held_out: Ranked, coverage: float) -> jax.Array:
    """What a new score of each group reaches with probability at least `coverage`.

    It is -∞ for a group with too few rows.
    """
    known, counts = map(jnp.asarray, held_out)
    # A table, because the counts are traced and float32 would round the ranks.
    drop = 1 - _decimal(coverage)
    ranks = (
        np.arange(1, len(known) + 2, dtype=object) * drop.numerator // drop.denominator
    )
    from_below = jnp.asarray(np.array(ranks, np.int32))[counts]
    found = known[jnp.cumsum(counts) - counts + from_below - 1]
    return jnp.where(from_below > 0, found, -jnp.inf)
