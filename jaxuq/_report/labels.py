"""A file's labelled rows, from a sheet or from its own array, and the rates they give.

Each source gives a table, indexed by the row in the file, with these columns:

- `accepted` and `right`, of the guard that judged the row, and `other` for `OTHER`;
- `label` and `prediction`, as text to show, where the kind of output has them;
- `weight`: how many rows of the file it stands for;
- `surplus`: its `p_correct`, less the mean of all rows with its verdict, or else 0.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxuq._core.checks import IGNORED, OTHER
from jaxuq._detector.detector import Detector
from jaxuq._detector.evaluation import Verdict
from jaxuq._detector.feedback import ledger
from jaxuq._io.saved import Saved
from jaxuq._io.sheets import Sheet
from jaxuq._report import table
from jaxuq._review import estimation

_ENDLESS = 1e9  # Rows for each one seen, so that a range is of the rate in general.
_TYPES = {"accepted": bool, "right": bool, "other": bool}
NONE = pd.DataFrame(columns=[*_TYPES, "weight", "surplus"], dtype=float).astype(_TYPES)


class Rate(NamedTuple):
    """A share of the rows, its 90% range, and how many labels it rests on."""

    estimate: float
    low: float
    high: float
    labels: int

    def __str__(self) -> str:
        return f"{self.estimate:.1%} ({self.low:.1%} to {self.high:.1%})"


def rate(rows: pd.DataFrame, event: pd.Series, whole: bool = False) -> Rate | None:
    """Of the `event`. The `rows` are `whole` if they were chosen by verdict alone."""
    if rows.empty:
        return None
    surplus, weights = whole * rows["surplus"].to_numpy(), rows["weight"].to_numpy()
    rest = estimation._share(~event.to_numpy(), surplus, _ENDLESS * weights, 0)
    estimate, high, low = (round(1 - x, 9) for x in rest)
    return Rate(estimate, low, high, len(rows))


def errors(rows: pd.DataFrame, whole: bool = False) -> Rate | None:
    """The `rate` of wrong answers."""
    return rate(rows, ~rows["right"], whole)


def _compared(
    detector: Detector, saved: Saved, answers: np.ndarray, labels: np.ndarray
) -> pd.DataFrame:
    """The rows that have one of these checked `labels`, by their place among those."""
    of_row = tuple(range(1, labels.ndim))
    other = (labels == OTHER).any(of_row)
    shown = table.tabulated(detector, saved, "label", labels.clip(0))
    shown = {k: np.where(other, "OTHER", x.astype(object)) for k, x in shown.items()}
    shown |= table.tabulated(detector, saved, "prediction", answers)
    right = detector.method.output.agrees(answers, labels) & ~other
    found = pd.DataFrame({"right": right, "other": other, **shown})
    return found[(labels != IGNORED).any(of_row)]


def _weighted(
    rows: pd.DataFrame, chances: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Weights that add up to the `counts` of rejected and of accepted rows."""
    side, inverse = rows["accepted"].to_numpy(int), 1 / np.float64(chances)
    return inverse * counts[side] / np.bincount(side, inverse, 2)[side]


def in_file(detector: Detector, saved: Saved, verdict: Verdict) -> pd.DataFrame:
    """Its labels are taken to be random among the accepted rows, and among the rest."""
    output, accepted = detector.method.output, np.asarray(verdict.accepted)
    if saved.labels is None or not output.outcomes(detector._signature.classes):
        return NONE
    answers = np.asarray(output.answers(verdict.prediction))
    rows = _compared(detector, saved, answers, saved.known_labels(output))
    rows = rows.assign(accepted=accepted[rows.index], surplus=0.0)
    counts = np.bincount(accepted, None, 2)
    return rows.assign(weight=_weighted(rows, np.ones(len(rows)), counts))


def on_sheet(detector: Detector, saved: Saved, sheet: Sheet) -> pd.DataFrame:
    """With the verdicts and the answers of the detector that picked the rows."""
    review = sheet.review._contents
    if not detector.method.output.outcomes(detector._signature.classes):
        return NONE
    answers = review.judged.details.answers.reshape(sheet.labels.shape)
    rows = _compared(detector, saved, answers, sheet.labels)
    accepted, given = review.judged.accepted[rows.index], rows.index
    means = review.expected / review.counts.clip(1)
    surplus = review.judged.details.p_correct[given] - means[accepted.astype(int)]
    rows = rows.assign(accepted=accepted, surplus=np.float64(surplus))
    rows = rows.assign(weight=_weighted(rows, review.chances[given], review.counts))
    return rows.set_axis(review.rows[given])


def is_pending(detector: Detector, sheet: Sheet) -> bool:
    """Whether the detector could learn something from a sheet, and has not yet."""
    review = sheet.review._contents
    feedback = detector._calibration and detector._calibration.feedback
    if feedback is None or not np.array_equal(review.stamp, feedback.stamp):
        return False
    counted = ledger.Ledger(*map(np.asarray, feedback.ledger))
    return bool(ledger.entered(counted, review.id[0], sheet.given)[1].any())
