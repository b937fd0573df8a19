"""A file's labelled rows, from a sheet or from its own array, and the rates they give.

Each source gives a table, indexed by the row in the file, with these columns:

- `accepted` and `right`, of the guard that judged the row, and `other` for `OTHER`;
- `label` and `prediction`, as text to show, where the kind of output has them;
- `weight`: how many rows of the file it stands for;
- `surplus`: its `p_correct`, less the mean of all rows with its verdict, or else 0.

A regressor's row is `right` if its interval holds its target. Of several targets, each
row has one in turn, so that rows stay independent: that of its `output`, whose absolute
error is `size`.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxuq._core.checks import IGNORED, OTHER, as_float32
from jaxuq._core.types import Array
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


def _covered(
    predictions: np.ndarray, ends: np.ndarray, targets: np.ndarray
) -> pd.DataFrame:
    """Likewise for a regressor, whose `targets` have NaN in a gap."""
    known = ~np.isnan(targets)
    rows = np.flatnonzero(known.any(1))
    turns = rows % known[rows].sum(1)
    outputs = (known[rows].cumsum(1) > turns[:, None]).argmax(1)
    low, high, said, true = (x[rows, outputs] for x in (*ends, predictions, targets))
    columns = {"right": (low <= true) & (true <= high), "other": False}
    shown = {"label": true, "prediction": said}
    return pd.DataFrame(columns | shown, rows).assign(
        output=outputs, size=abs(true - said)
    )


def _weighted(rows: pd.DataFrame, chances: Array, counts: Array) -> np.ndarray:
    """Weights that add up to the `counts` of rejected and of accepted rows."""
    side, inverse = rows["accepted"].to_numpy(int), 1 / np.asarray(chances, float)
    return inverse * np.take(counts, side) / np.bincount(side, inverse, 2)[side]


def in_file(detector: Detector, saved: Saved, verdict: Verdict) -> pd.DataFrame:
    """Its labels are taken to be random among the accepted rows, and among the rest."""
    output, accepted = detector.method.output, np.asarray(verdict.accepted)
    answers = np.asarray(output.answers(verdict.prediction))
    if saved.labels is None:
        return NONE
    if output.outcomes(detector._signature.classes):
        rows = _compared(detector, saved, answers, saved.known_labels(output))
    elif (ends := table.ends(detector, saved)) is not None:
        targets = as_float32(saved.known_labels(output)).reshape(answers.shape)
        rows = _covered(answers, ends, targets)
    else:
        return NONE
    rows = rows.assign(accepted=accepted[rows.index], surplus=0.0)
    counts = np.bincount(accepted, None, 2)
    return rows.assign(weight=_weighted(rows, np.ones(len(rows)), counts))


def on_sheet(detector: Detector, saved: Saved, sheet: Sheet) -> pd.DataFrame:
    """With the verdicts and the answers of the detector that picked the rows."""
    review = sheet.review._contents
    details, accepted = review.judged.details, np.asarray(review.judged.accepted)
    answers = details.answers.reshape(sheet.labels.shape)
    if sheet.ends is None:
        rows = _compared(detector, saved, answers, sheet.labels)
        means = review.expected / review.counts.clip(1)
        surplus = np.float64(details.p_correct) - means[accepted.astype(int)]
    else:
        rows = _covered(answers, sheet.ends, sheet.labels)
        surplus = np.zeros(len(accepted))
    given = rows.index.to_numpy(int)
    rows = rows.assign(accepted=accepted[given], surplus=surplus[given])
    rows = rows.assign(weight=_weighted(rows, review.chances[given], review.counts))
    return rows.set_axis(review.rows[given])


def is_pending(detector: Detector, sheet: Sheet) -> bool:
    """Whether the detector could learn something from a sheet, and has not yet."""
    review, calibration = sheet.review._contents, detector._calibration
    feedback = calibration.feedback if calibration else None
    if feedback is None or not np.array_equal(review.stamp, feedback.stamp):
        return False
    counted = ledger.Ledger(*map(np.asarray, feedback.ledger))
    given = sheet.given if sheet.ends is None else ~np.isnan(sheet.labels)
    return bool(ledger.entered(counted, int(review.id[0]), given)[1].any())
