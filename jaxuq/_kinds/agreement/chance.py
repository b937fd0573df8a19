"""Rows on which a model does no better than it would on shuffled labels."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import special, stats

LEVEL = 0.01  # Of each test
_MODEST_SKILL = 0.25  # Rows must rule out this much before they are called shuffled.
_SHORTEST_STRETCH = 64  # In rows
_STRETCH_ERRORS = 5.0  # Standard errors, which allow for picking the worst stretch
_ATYPICAL = 1e-4  # The p-value at which a stretch is unlike the other rows


class Skill(NamedTuple):
    """Agreement on a scale from 0, for rows in random order, to 1, for the best order.

    Attributes:
      value: Cohen's kappa over its largest possible value, or Spearman's correlation.
      noise: Its standard deviation over random orders.
      trials: How many independent answers a skill between 0 and 1 would rest on.
    """

    value: float
    noise: float
    trials: float

    def is_chance(self, rather_than: float, standard_errors: float) -> bool:
        """Whether chance explains it, and a true skill of `rather_than` does not."""
        spread = math.sqrt(
            self.noise**2 + rather_than * (1 - rather_than) / self.trials
        )
        return (
            self.value < -special.ndtri(LEVEL) * self.noise
            and self.value < rather_than - standard_errors * spread
        )


class Shuffled(NamedTuple):
    """Consecutive rows that seem shuffled, as shares of all, and the evidence."""

    start: float
    end: float
    evidence: str

    @classmethod
    def of(cls, rows: np.ndarray, count: int, evidence: str) -> "Shuffled":
        return cls(rows[0] / count, (rows[-1] + 1) / count, evidence)

    @property
    def is_whole(self) -> bool:
        return self.end - self.start == 1


def at_chance(
    skill: Callable[[np.ndarray], Skill | None],
    is_typical: Callable[[np.ndarray], bool],
    losses: np.ndarray,
) -> np.ndarray | None:
    """The rows that seem shuffled, if any do: all of them, or a stretch.

    A stretch must fall far below the other rows. Its labels and its predictions must
    also each be typical, as they are after a shuffle, and are not in sorted rows or in
    a run of junk that gets one answer.
    """
    every = np.arange(len(losses))
    if (whole := skill(every)) is None:
        return None
    if whole.is_chance(_MODEST_SKILL, -special.ndtri(LEVEL)):
        return every
    for rows in _worst_stretches(losses):
        inside, outside = skill(rows), skill(np.delete(every, rows))
        if not inside or not outside or outside.value < 2 * _MODEST_SKILL:
            continue
        if inside.is_chance(outside.value / 2, _STRETCH_ERRORS) and is_typical(rows):
            return rows
    return None


def same_mix(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two samples of classes pass a chi-squared test."""
    classes = max(a.max(), b.max()) + 1
    table = np.stack([np.bincount(x, minlength=classes) for x in (a, b)])
    return stats.chi2_contingency(table[:, table.any(0)]).pvalue > _ATYPICAL


def same_spread(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two samples of numbers pass a Kolmogorov-Smirnov test."""
    return stats.ks_2samp(a, b, method="asymp").pvalue > _ATYPICAL


def _worst_stretches(losses: np.ndarray) -> Iterator[np.ndarray]:
    """The consecutive rows with the most loss: half of all, a quarter, and so on."""
    total, length = np.r_[0, np.cumsum(losses)], len(losses)
    while (length := length // 2) >= _SHORTEST_STRETCH:
        start = np.argmax(total[length:] - total[:-length])
        yield np.arange(start, start + length)
