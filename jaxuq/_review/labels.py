"""The labels that come back for a review, checked, and the rows that they stand for."""

from typing import Any, NamedTuple

import numpy as np

from jaxuq._core.checks import IGNORED
from jaxuq._core.types import InputError
from jaxuq._data.labels import real_positions
from jaxuq._detector.detector import Detector
from jaxuq._review.reviewing import Contents, Review, calibration_of


class Returned(NamedTuple):
    """For each of a review's rows."""

    labels: np.ndarray  # [n, parts], with -100 or for a regressor NaN in a gap
    other: np.ndarray  # [n], whether it is `OTHER`
    given: np.ndarray  # [n], whether it has any label, or is that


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


def returned(detector: Detector, review: Contents, labels: Any) -> Returned:
    """From labels in any form that `calibrate` takes."""
    count, output = len(review.rows), detector.method.output
    gap = np.int32(IGNORED) if output.ignores else np.float32(np.nan)
    if (shape := np.shape(labels))[:1] != (count,):
        raise InputError(
            f"The labels have shape {shape}, but the review has {count} rows. Give one "
            f"for each of review.rows, as y[review.rows] does, with {gap} for none."
        )
    real = real_positions(
        (count,), detector._signature.classes, None, labels, output, others=True
    )
    assert real.labels is not None
    checked = real.labels.reshape(
        len(real.flat), np.prod(real.labels.shape[1:], dtype=int)
    )
    found = np.full((count, checked.shape[1]), gap)
    found[real.flat] = checked
    other = np.isin(np.arange(count), real.others)
    return Returned(found, other, other | np.isin(np.arange(count), real.flat))


def standing_for(review: Contents, given: np.ndarray) -> np.ndarray:
    """How many rows of the traffic each label stands for, or 0 where none is `given`.

    Gaps are taken to be random among the accepted rows, and among the rejected.
    """
    side, inverse = review.judged.accepted.astype(int), 1 / np.float64(review.chances)
    picked, answered = (np.bincount(side, x, 2) for x in (inverse, inverse * given))
    return np.asarray(given * inverse * (picked / answered.clip(1))[side])
