"""The labels that come back for a review, checked, and the rows that they stand for."""

from typing import Any, NamedTuple

import numpy as np

from jaxuq._core.checks import IGNORED, OTHER, warn
from jaxuq._core.types import InputError
from jaxuq._data.labels import real_positions
from jaxuq._detector.detector import Detector
from jaxuq._review.reviewing import Contents, Review, calibration_of

_FAR = 10  # Times the expected size of an error


class Returned(NamedTuple):
    """For each of a review's rows."""

    labels: np.ndarray  # [n, parts], with -100 or for a regressor NaN in a gap
    other: np.ndarray  # [n], whether it is `OTHER`
    given: np.ndarray  # [n], whether it has all its labels, or any target, or is that


def contents_of(review: Review, detector: Detector) -> Contents:
    """Refuses a review that this detector cannot read."""
    feedback = calibration_of(detector).feedback
    assert feedback is not None
    if not isinstance(review, Review):
        raise InputError(
            f"Expected a review from jaxuq.review or jaxuq.load, not "
            f"{type(review).__name__}. Check the order of the arguments."
        )
    if not np.array_equal(review._contents.stamp, feedback.stamp):
        raise InputError(
            "This review is from a detector of another fit, or with other `groups`, "
            "`per_class` or `amend`. Give that detector, or review the rows again."
        )
    return review._contents


def _as_rows(labels: Any, columns: int) -> Any:
    """A lone -100 or `OTHER` may stand for a whole row of several labels."""
    if not isinstance(labels, list | tuple | np.ndarray) or np.ma.isMA(labels):
        return labels
    lone = [np.ndim(x) == 0 and x in (IGNORED, OTHER) for x in labels]
    pairs = zip(labels, lone, strict=True)
    return np.array([np.full(columns, x) if is_lone else x for x, is_lone in pairs])


def _whole(found: np.ndarray) -> np.ndarray:
    """Without the rows that lack a part, whose answers may yet prove wrong."""
    known = found != IGNORED
    if (partial := known.any(1) & ~known.all(1)).any():
        warn(
            f"{partial.sum()} of this review's rows lack some of their labels, so they "
            "do not count yet. Give the review again once they have all."
        )
    return np.where(partial[:, None], IGNORED, found)


def _check_targets(review: Contents, targets: np.ndarray) -> None:
    """Catches a classifier's marks for a gap and for `OTHER`."""
    issued = review.judged.details
    far = np.abs(targets - issued.centres) > _FAR * issued.sizes.max(2)
    for row, column in np.argwhere(far & np.isin(targets, (IGNORED, OTHER))):
        raise InputError(
            f"Row {review.rows[row]} has the target {targets[row, column]:g}, far from "
            "its prediction. That is a mark for classifiers: write NaN for a gap. If "
            "it is a true target, add 0.001 to it."
        )


def returned(detector: Detector, review: Contents, labels: Any) -> Returned:
    """From labels in any form that `calibrate` takes."""
    count, output = len(review.rows), detector.method.output
    columns = detector._signature.classes
    gap = np.int32(IGNORED) if output.ignores else np.float32(np.nan)
    labels = _as_rows(labels, columns) if output.has_parts else labels
    if (shape := np.shape(labels))[:1] != (count,):
        raise InputError(
            f"The labels have shape {shape}, but the review has {count} rows. Give one "
            f"for each of review.rows, as y[review.rows] does, with {gap} for none. "
            "Flatten any positions of y first."
        )
    real = real_positions((count,), columns, None, labels, output, others=True)
    assert real.labels is not None
    parts = np.prod(real.labels.shape[1:], dtype=int)
    found = np.full((count, parts), gap)
    found[real.flat] = real.labels.reshape(len(real.flat), parts)
    other = np.isin(np.arange(count), real.others)
    if not output.ignores:
        _check_targets(review, found)
        return Returned(found, other, np.asarray(~np.isnan(found).all(1)))
    found = _whole(found)
    return Returned(found, other, other | (found != IGNORED).all(1))


def standing_for(review: Contents, given: np.ndarray) -> np.ndarray:
    """How many rows of the traffic each label stands for, or 0 where none is `given`.

    Gaps are taken to be random among the accepted rows, and among the rejected.
    """
    side, inverse = review.judged.accepted.astype(int), 1 / np.float64(review.chances)
    picked, answered = (np.bincount(side, x, 2) for x in (inverse, inverse * given))
    return np.asarray(given * inverse * (picked / answered.clip(1))[side])
