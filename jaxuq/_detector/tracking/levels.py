"""The factors from expected sizes to ends, which follow the misses at every level.

This is quantile tracking (Angelopoulos, Candès and Tibshirani, 2023). A miss raises the
factor for a coverage `c` by `c` steps, and a hit lowers it by `1 − c`. So the misses in
excess of `1 − c` come to the factor's change over its step, which is bounded if the
scaled errors are, whatever their drift. That counts the ends that were really given.

Factors are kept for a grid of coverages, and interpolated. They are stored as their
inverse hyperbolic sines, so that large ones move in proportion, and they are sorted
after each step, so that a higher coverage never gives a narrower interval.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector.intervals.placing import Side
from jaxuq._detector.tracking.stack import totals

# The coverages' log-odds. Saved detectors are scored with these, so they never change.
_GRID = np.arange(-5, 10, 0.5)
COVERAGES = special.expit(_GRID)

_STEPS = 0.003 / np.sqrt(COVERAGES * (1 - COVERAGES)).clip(0.15)
_IN_FLIGHT = 100  # So many targets between an interval and its own halve the step.
_LOWEST = np.array(
    [-0.3, -0.3, -20, -20]
)  # Ties at the centre would push it on for ever.
_TAIL_ROWS = 5  # A quantile with so many rows beyond it gets half the say.


@saved_as("tracking.Levels")
class Levels(NamedTuple):
    """There is a column for each output, and a last one for all of them at once.

    Attributes:
      table: `[cells, columns, coverages, 4]`: for the two ends of an interval, for a
        lower bound, and for an upper one.
      counts: `[cells, columns]`, of the targets so far, modulo 2³².
    """

    table: Array
    counts: Array

    def factors(self, cell: Array, coverage: float, side: Side, joint: bool) -> Array:
        """Below and above, `[n, outputs, 2]`, or with `joint` `[n, 1, 2]`."""
        place = (special.logit(coverage) - _GRID[0]) / (_GRID[1] - _GRID[0])
        lower = int(np.clip(place, 0, len(_GRID) - 2))
        table = self.table[:, -1:] if joint else self.table[:, :-1]
        below, above = table[:, :, lower], table[:, :, lower + 1]
        found = _factors(below + float(place - lower) * (above - below))[cell]
        return found[..., :2] if side == "both" else found[..., 2:]

    def on_grid(self, cell: np.ndarray) -> np.ndarray:
        """The factors of rows in each `cell`, `[n, columns, coverages, 4]`."""
        return np.asarray(_factors(self.table))[cell]


def _factors(table: Array) -> Array:
    """An interval holds its centre, though a bound may lie on either side of that."""
    xp = table.__array_namespace__()
    return xp.sinh(xp.concat([table[..., :2].clip(0), table[..., 2:]], axis=-1))


def _quantiles(
    scores: np.ndarray, levels: np.ndarray, otherwise: np.ndarray
) -> np.ndarray:
    """Conformal ones, blended with the `otherwise` where few `scores` lie beyond."""
    if not (count := len(scores)):
        return otherwise
    known = special.logit(np.arange(1, count + 1) / (count + 1))
    found = np.interp(special.logit(levels), known, np.sort(scores))
    beyond = count * np.minimum(levels, 1 - levels)
    return otherwise + beyond / (beyond + _TAIL_ROWS) * (found - otherwise)


def _pooled(scores: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Past the most extreme of the `scores`, their tails are taken to be Laplace's."""
    wanted, count = special.logit(levels), len(scores)
    if not count:
        return wanted
    known = special.logit(np.arange(1, count + 1) / (count + 1))
    beyond = wanted - wanted.clip(known[0], known[-1])
    return np.interp(wanted, known, np.sort(scores)) + beyond


def _column(
    worst: np.ndarray, cell: np.ndarray, cells: int, is_joint: bool
) -> np.ndarray:
    """One column of factors, from each row's scaled error below and above, `[n, 2]`."""
    known = ~np.isnan(worst[:, 0])
    worst, cell, either = worst[known], cell[known], worst[known].max(1)
    members = [cell == k for k in range(cells)]

    def of_cells(
        scores: np.ndarray, levels: np.ndarray, pool: np.ndarray
    ) -> np.ndarray:
        return np.array([_quantiles(scores[x], levels, pool) for x in members])

    bounds = [of_cells(x, COVERAGES, _pooled(x, COVERAGES)) for x in worst.T]
    symmetric, halves = _pooled(either, COVERAGES), (1 + COVERAGES) / 2
    if is_joint:
        ends = [of_cells(either, COVERAGES, symmetric)] * 2
    else:
        ends = [of_cells(x, halves, _quantiles(x, halves, symmetric)) for x in worst.T]
    return np.stack([*np.clip(ends, 0, None), *bounds], axis=2)


def by_side(scaled: np.ndarray) -> np.ndarray:
    """How far each scaled error lies below its centre and above, `[..., 2]`."""
    return np.stack([-scaled, scaled], axis=-1)


def started(scaled: np.ndarray, cell: np.ndarray, cells: int) -> Levels:
    """From the held-out rows' scaled errors, `[n, outputs]`, which are NaN in a gap."""
    each = by_side(scaled)
    columns = [_column(x, cell, cells, False) for x in each.swapaxes(0, 1)]
    columns.append(_column(each.max(1), cell, cells, True))
    table = np.sort(np.arcsinh(np.stack(columns, axis=1)), axis=2)
    return Levels(table.astype(np.float32), np.zeros(table.shape[:2], np.uint32))


def followed(
    levels: Levels,
    issued: Levels,
    cell: np.ndarray,
    missed: np.ndarray,
    weights: np.ndarray,
) -> Levels:
    """After more targets. Many or late ones take smaller steps, lest they overshoot.

    Args:
      levels: The latest.
      issued: Those that gave the rows their ends.
      cell: Each row's, `[n]`.
      missed: Whether its interval, its lower bound and its upper bound missed,
        `[n, columns, coverages, 3]`.
      weights: `[n, columns]`, at most about 1, or 0 in a gap.
    """
    cells = len(levels.table)
    excess = weights[..., None, None] * (missed - (1 - COVERAGES)[:, None])
    counts = levels.counts + totals(weights > 0, cell, cells).astype(np.uint32)
    damping = 1 + (counts - issued.counts).astype(np.int32).clip(0) / _IN_FLIGHT
    steps = totals(excess, cell, cells) * _STEPS[:, None] / damping[..., None, None]
    table = np.maximum(levels.table + steps[..., [0, 0, 1, 2]], _LOWEST)
    return Levels(np.sort(table, axis=2).astype(np.float32), counts)
