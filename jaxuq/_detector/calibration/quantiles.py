"""Step 5: a threshold with a guarantee for each cell, from the adjusted scores."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxuq._core.checks import warn
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array, InputError
from jaxuq._detector.calibration.cells import Cells, Pooling
from jaxuq._detector.calibration.request import Request
from jaxuq._detector.margins import lowered, margins
from jaxuq._numerics import conformal
from jaxuq._numerics.conformal import LOWEST, Ranked

_CANDIDATES = 32  # Thresholds that the error bound tries, sharing its risk equally.
_SHARED = "A shared threshold, and no guarantee of its own, applies to every row"

# From rows' indices by ascending score, the cells that they serve, and their place.
_Quantile = Callable[[np.ndarray, np.ndarray, str], float]


class UnmetGoalError(InputError):
    """The held-out rows are too few for the goal, or err too often."""


@saved_as("calibration.Thresholds")
class Thresholds(NamedTuple):
    """The cells' thresholds, and the held-out scores that give p-values."""

    least: Array  # [cells], the least raw score that is accepted
    shared: Array  # [cells], whether that is a pool's
    scores: Ranked  # The adjusted raw scores, less a margin for rounding
    novelty: Ranked  # The novelty scores, likewise


class Trial(NamedTuple):
    """The thresholds for some scores, and why any cell has none of its own."""

    least: np.ndarray  # [cells], infinite where every row is rejected
    faults: dict[int, UnmetGoalError]
    counts: np.ndarray  # [cells], of the rows that they rest on


def _risk(request: Request, cells: int) -> float:
    """Bonferroni's share of `1 − confidence`, for each candidate of each cell."""
    return (1 - request.confidence) / cells / _CANDIDATES


def fewest_rows(request: Request, cells: int) -> int:
    """The held-out rows that each of the `cells` needs for this goal, at the least."""
    if request.max_error is None:
        return conformal.fewest_rows(request.keep)
    rows = math.log(_risk(request, cells)) / math.log1p(-request.max_error)
    return math.ceil(rows) + 1


def _conformal_threshold(scores: np.ndarray, keep: float, place: str) -> float:
    """The `⌊(1 − keep)(n + 1)⌋`-th of the `n` ascending `scores`."""
    rank = len(scores) + 1 - conformal.rank(len(scores), keep)
    if rank < 1:
        raise UnmetGoalError(
            f"keep={keep} needs at least {conformal.fewest_rows(keep)} held-out rows"
            f"{place}, but there are {len(scores)}. Add rows or lower `keep`."
        )
    if scores[rank - 1] == LOWEST:
        raise UnmetGoalError(
            f"keep={keep} cannot be met: {np.sum(scores == LOWEST)} of {len(scores)} "
            f"held-out rows{place} are always rejected, as rows of a rare class are. "
            "Lower `keep`, or pass per_class=True."
        )
    return lowered(scores)[rank - 1]


def _error_bound_threshold(
    scores: np.ndarray,
    wrong: np.ndarray,
    floor: float,
    request: Request,
    cells: int,
    place: str,
) -> float:
    """The lowest candidate whose Clopper–Pearson bound is at most `max_error`.

    Candidates lie just above the ascending `scores` of fixed ranks. Given such a score,
    the rows above it are independent draws, so their errors are binomial. Where the
    lowest scores tie, the first candidate lies just below them instead. None lies below
    the `floor`, another order statistic.
    """
    max_error, fewest = request.max_error, fewest_rows(request, cells)
    if len(scores) < fewest:
        raise UnmetGoalError(
            f"max_error={max_error} at this confidence needs at least {fewest} "
            f"held-out rows{place}, even with no errors, but there are {len(scores)}. "
            "Add rows with labels, raise `max_error` or lower `confidence`."
        )
    ranks = np.linspace(0, len(scores) - fewest, _CANDIDATES).astype(int)
    widths, tied = margins(scores)
    candidates = (scores + widths)[ranks].astype(np.float32)
    if tied[0] and scores[0] > LOWEST:
        candidates[0] = lowered(scores)[0]
    is_floor, candidates = candidates < floor, candidates.clip(floor)
    below = np.searchsorted(scores, candidates)
    errors = wrong.sum() - np.concatenate([[0], np.cumsum(wrong)])[below]
    # The row that marks a threshold is no independent draw, even if it passes.
    right = len(scores) - np.maximum(below + is_floor, 1) - errors
    risk = _risk(request, cells)
    bounds = np.where(right > 0, special.betainccinv(errors + 1, right, risk), 1)
    if bounds.min() > max_error:
        raise UnmetGoalError(
            f"No threshold bounds the error rate of rows{place} by {max_error}: the "
            f"best bound that these {len(scores)} rows give is {bounds.min():.3g}. "
            "Add rows, raise `max_error` or lower `confidence`."
        )
    return candidates[bounds <= max_error].min()


def _in_each_cell(
    quantile: _Quantile,
    scores: np.ndarray,
    cell: np.ndarray,
    cells: Cells,
    pools: Pooling,
) -> Trial:
    least, faults = np.full(cells.size, np.inf, np.float32), {}
    places, is_open = cells.places(), cells.kin(0) >= 0
    for k, rows in enumerate(conformal.members(scores, cell, cells.size)):
        try:
            if is_open[k]:
                least[k] = quantile(rows, np.array([k]), places[k])
        except UnmetGoalError as error:
            faults[k] = error
    for pool in np.unique(pools.of_cells[pools.small]):
        rows = np.flatnonzero(pools.donors[cell] == pool)
        served = np.flatnonzero(pools.of_cells == pool)
        with contextlib.suppress(UnmetGoalError):  # Its cells have their own faults.
            least[served] = quantile(rows[np.argsort(scores[rows])], served, "")
    return Trial(least, faults, np.bincount(cell, minlength=cells.size))


class OtherRows(NamedTuple):
    """Held-out rows that are marked `OTHER`. They are errors, and count for no more."""

    scores: np.ndarray = np.zeros(0, np.float32)
    cell: np.ndarray = np.zeros(0, int)


class Rule(NamedTuple):
    """How the scores of the rows that calibrate, whatever they are, give thresholds.

    Attributes:
      cell: Each row's, `[n]`.
      labelled: Which rows have a label, `[n]`.
      wrong: Which of those are answered wrongly, `[n]`.
      rejects_novel: Whether low scores mark novel inputs. The held-out rows have none,
        so their errors cannot show the harm of accepting them. `max_error` then rejects
        at least what the default `keep` does.
    """

    request: Request
    cells: Cells
    cell: np.ndarray
    labelled: np.ndarray
    wrong: np.ndarray
    rejects_novel: bool
    others: OtherRows = OtherRows()

    def pooling(self) -> Pooling:
        """For `keep`, and so for p-values."""
        fewest = conformal.fewest_rows(self.request.keep)
        return self.cells.pooling(self.cell, fewest, borrow=True)

    def conformal(self, scores: np.ndarray) -> Trial:
        """The thresholds for `keep`, on which every row has a say."""

        def quantile(rows: np.ndarray, _: np.ndarray, place: str) -> float:
            return _conformal_threshold(scores[rows], self.request.keep, place)

        return _in_each_cell(quantile, scores, self.cell, self.cells, self.pooling())

    def floors(self, scores: np.ndarray) -> np.ndarray:
        """Each cell's least threshold under `max_error`."""
        if not self.rejects_novel:
            return np.full(self.cells.size, -np.inf, np.float32)
        return np.nan_to_num(self.conformal(scores).least, posinf=LOWEST)

    def thresholds(self, scores: np.ndarray) -> Trial:
        """The thresholds for the goal."""
        if self.request.max_error is None:
            return self.conformal(scores)
        floors, others = self.floors(scores), self.others
        cell = np.r_[self.cell[self.labelled], others.cell]
        cells = self.cells._replace(group=cell // self.cells.classes)
        scores = np.r_[scores[self.labelled], others.scores]
        wrong = np.r_[self.wrong[self.labelled], np.ones(len(others.cell), bool)]

        def quantile(rows: np.ndarray, served: np.ndarray, place: str) -> float:
            floor, goal = floors[served].min(), (self.request, cells.size)
            return _error_bound_threshold(
                scores[rows], wrong[rows], floor, *goal, place
            )

        # Other cells' errors say nothing of a small one's, so it borrows no rows.
        pools = cells.pooling(cell, fewest_rows(self.request, cells.size))
        return _in_each_cell(quantile, scores, cell, cells, pools)


def _warn_of(cells: Cells, trial: Trial, chosen: np.ndarray, fate: str) -> None:
    if chosen.any():
        listed = cells.listed(chosen, trial.counts, "held out")
        warn(f"{fate} that is{listed}. {trial.faults[int(chosen.argmax())]}")


def fit(scores: np.ndarray, novelty: np.ndarray, rule: Rule) -> Thresholds:
    """Cells with too few rows share a threshold.

    One that still cannot meet the goal rejects every row. If none can, it raises.
    """
    trial, cells = rule.thresholds(scores), rule.cells
    is_shut = np.isinf(trial.least)
    if trial.faults and is_shut.all():
        raise next(iter(trial.faults.values()))
    failed = np.isin(np.arange(cells.size), [*trial.faults])
    _warn_of(cells, trial, failed & ~is_shut, _SHARED)
    _warn_of(cells, trial, failed & is_shut, "Every row is rejected")
    own = (
        conformal.ranked(x, rule.cell, cells.size, lowered) for x in (scores, novelty)
    )
    return Thresholds(trial.least, failed & ~is_shut, *map(rule.pooling().applied, own))
