"""Thresholds with a guarantee, from ascending held-out scores."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxuq._core.checks import warn
from jaxuq._core.outputs import CLASSES
from jaxuq._core.types import InputError
from jaxuq._detector.detector import Calibration, Detector, Profile
from jaxuq._detector.scoring import LOWEST, Evaluation
from jaxuq._numerics import conformal

_CANDIDATES = 32  # Thresholds that the error bound tries, sharing its risk equally.
_JUNK_SHARE = 0.01  # The most held-out rows that `assess` may take for junk.
_MARGIN, _TIED_MARGIN = 5e-5, 2e-2  # Of the scores' spread.
_MOST_NAMED = 20


class Cells(NamedTuple):
    """How held-out rows are dealt among thresholds, as `Calibration` describes."""

    group: np.ndarray  # [n], an index into `names`
    names: list[str]  # For messages. Rows with no groups have one, whose name is "".
    classes: int  # 1, unless each class has a cell

    @property
    def size(self) -> int:
        return len(self.names) * self.classes

    def of(self, classes: np.ndarray) -> np.ndarray:
        """Each row's cell, if these are the rows' classes."""
        return self.group * self.classes + (classes if self.classes > 1 else 0)

    def where(self, cell: int) -> str:
        group, k = divmod(cell, self.classes)
        return self.names[group] + f" predicted as class {k}" * (self.classes > 1)


def _margins(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far another batch size could move each score by rounding, and which tie.

    Margins follow the spread, so the scores' units and origin do not matter. Scores
    that tie get one that grows with their share, since rounding would flip them all.
    """
    distinct = np.unique(scores[scores > LOWEST]).astype(np.float64)
    if len(distinct) > 2:  # From typical gaps, which outliers leave alone.
        spread = len(distinct) * float(np.median(np.diff(distinct)))
    else:
        spread = min([*np.diff(distinct), *np.abs(distinct[distinct != 0])], default=1)
    rounding = 4 * np.finfo(np.float32).eps * np.abs(scores)
    wide = scores.astype(np.float64)
    first = np.searchsorted(wide, wide - rounding)
    ties = np.searchsorted(wide, wide + rounding, "right") - first - 1
    share = np.clip(0.1 * ties / max(len(scores), 1), _MARGIN, _TIED_MARGIN)
    return share * spread + rounding, ties > 0


def lowered(scores: np.ndarray) -> np.ndarray:
    """Ascending scores less their margins, so that equal rows fall on one side."""
    found = scores.astype(np.float64) - _margins(scores)[0]
    return np.sort(np.maximum(found, LOWEST)).astype(np.float32)


def fewest_rows(goal: Mapping[str, float], cells: int) -> int:
    """The held-out rows that each of the `cells` needs for this goal, at the least."""
    if "keep" in goal:
        return conformal.fewest_rows(goal["keep"])
    risk = (1 - goal["confidence"]) / cells / _CANDIDATES
    return math.ceil(math.log(risk) / math.log1p(-goal["max_error"])) + 1


def _conformal_threshold(scores: np.ndarray, keep: float, where: str) -> float:
    """The `⌊(1 − keep)(n + 1)⌋`-th of the `n` ascending `scores`."""
    rank = len(scores) + 1 - conformal.rank(len(scores), keep)
    if rank < 1:
        raise InputError(
            f"keep={keep} needs at least {conformal.fewest_rows(keep)} held-out rows"
            f"{where}, but there are {len(scores)}. Add rows or lower `keep`."
        )
    if scores[rank - 1] == LOWEST:
        raise InputError(
            f"keep={keep} cannot be met: {np.sum(scores == LOWEST)} of {len(scores)} "
            f"held-out rows{where} are always rejected, as rows of a rare class are. "
            "Lower `keep`, or pass per_class=True."
        )
    return lowered(scores)[rank - 1]


def _error_bound_threshold(
    scores: np.ndarray,
    wrong: np.ndarray,
    goal: Mapping[str, float],
    cells: int,
    where: str,
) -> float:
    """The lowest candidate whose Clopper–Pearson bound is at most `max_error`.

    Candidates lie just above the ascending `scores` of fixed ranks. Given such a score,
    the rows above it are independent draws, so their errors are binomial. Where the
    lowest scores tie, the first candidate lies just below them instead.
    """
    max_error, fewest = goal["max_error"], fewest_rows(goal, cells)
    if len(scores) < fewest:
        raise InputError(
            f"max_error={max_error} at this confidence needs at least {fewest} "
            f"held-out rows{where}, even with no errors, but there are {len(scores)}. "
            "Add rows, raise `max_error` or lower `confidence`."
        )
    ranks = np.linspace(0, len(scores) - fewest, _CANDIDATES).astype(int)
    margins, tied = _margins(scores)
    candidates = (scores + margins)[ranks].astype(np.float32)
    if tied[0] and scores[0] > LOWEST:
        candidates[0] = lowered(scores)[0]
    below = np.searchsorted(scores, candidates)
    errors = wrong.sum() - np.concatenate([[0], np.cumsum(wrong)])[below]
    right = len(scores) - np.maximum(below, 1) - errors  # One row marks the threshold.
    risk = (1 - goal["confidence"]) / cells / _CANDIDATES
    bounds = np.where(right > 0, special.betainccinv(errors + 1, right, risk), 1)
    if bounds.min() > max_error:
        raise InputError(
            f"No threshold bounds the error rate of rows{where} by {max_error}: the "
            f"best bound that these {len(scores)} rows give is {bounds.min():.3g}. "
            "Add rows, raise `max_error` or lower `confidence`."
        )
    return candidates[bounds <= max_error].min()


def for_cells(
    detector: Detector,
    found: Evaluation,
    wrong: np.ndarray | None,
    goal: dict[str, float],
    cells: Cells,
) -> Calibration:
    """The threshold and p-values that these rows, on the host, give each cell.

    A cell that cannot meet the goal rejects every row. If none can, that is an error.
    """
    raw, predicted = np.asarray(found.scores.raw), np.asarray(found.verdict.prediction)
    cell = cells.of(predicted)
    rejected = detector.method.rejected_classes(detector._state)
    least, faults = np.full(cells.size, np.inf, np.float32), {}
    for k, rows in enumerate(conformal.members(raw, cell, cells.size)):
        if cells.classes > 1 and k % cells.classes in rejected:
            continue
        where = cells.where(k)
        try:
            least[k] = (
                _conformal_threshold(raw[rows], goal["keep"], where)
                if wrong is None or "keep" in goal
                else _error_bound_threshold(
                    raw[rows], wrong[rows], goal, cells.size, where
                )
            )
        except InputError as error:
            faults[f"{where} ({len(rows)} held out)"] = error
    if faults:
        first, more = next(iter(faults.values())), len(faults) - _MOST_NAMED
        if np.isinf(least).all():
            raise first
        named = ",".join([*faults][:_MOST_NAMED]) + f", and {more} more" * (more > 0)
        warn(f"Every row is rejected that is{named}. {first}")
    scores, counts = conformal.ranked(raw, cell, cells.size, lowered)
    novelty = None
    if found.scores.novelty is not None:
        separate = np.asarray(found.scores.novelty)
        novelty = conformal.ranked(separate, cell, cells.size, lowered).scores
    limit = None
    if found.scores.support is not None:
        # A network that overfits has new rows farther out than its training rows.
        support = np.where(found.valid, found.scores.support, 0)
        limit = np.quantile(support, [_JUNK_SHARE], method="lower").clip(max=0)
    asked = tuple(goal.items())
    profile = _profile(detector, found, wrong)
    return Calibration(
        least,
        scores,
        counts,
        asked,
        novelty=novelty,
        held_out=profile,
        junk_limit=limit,
    )


def _profile(
    detector: Detector, found: Evaluation, wrong: np.ndarray | None
) -> Profile:
    output, columns = detector.method.output, detector._signature.classes
    scores = {x: np.sort(found.raw(x)) for x in ("novelty", "errors")}
    classes = accuracy = None
    if output == CLASSES and columns:
        counts = np.bincount(found.verdict.prediction, minlength=output.width(columns))
        classes = counts.astype(np.int32)
    if wrong is not None:
        accuracy = np.array([1 - wrong.mean()], np.float32)
    return Profile(scores, classes, accuracy)
