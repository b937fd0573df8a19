"""`estimate_accuracy`: from the rows alone, or from the labels of a review."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from jaxuq._core.sharding import check_on_host
from jaxuq._core.types import Activations, InputError
from jaxuq._detector import accuracy, identity
from jaxuq._detector.accuracy import AccuracyEstimate
from jaxuq._detector.detector import Detector, check_detector
from jaxuq._detector.feedback.learner import agrees
from jaxuq._review.labels import Returned, contents_of, returned, standing_for
from jaxuq._review.reviewing import Contents, Review

_TAIL = 0.05  # On each side of a range
_SLOPE_PRIOR = 0.5, 2.0  # Its mean, and its weight as a sum of squares of `p_correct`


class Share(NamedTuple):
    """An estimate of the share of some rows that are right, and its 90% range."""

    estimate: float
    low: float
    high: float


def _end(mean: float, variance: float, unseen: float, upper: bool) -> float:
    """A quantile of the Beta distribution of these moments, after one more row.

    That row is right for the `upper` end and wrong for the lower, and has the weight
    `unseen`, the greatest (Fay and Feuer, 1997). With equal weights, these are nearly
    Clopper and Pearson's ends.
    """
    step = unseen / (1 + unseen) * (upper - mean)
    mean, variance = mean + step, variance + step**2
    if not (variance and 0 < mean < 1):
        return mean
    size = max(mean * (1 - mean) / variance - 1, 1)
    level = 1 - _TAIL if upper else _TAIL
    return float(special.betaincinv(mean * size, (1 - mean) * size, level))


def share(right: np.ndarray, p: np.ndarray, rows: np.ndarray, mean_p: float) -> Share:
    """From labels that stand for so many `rows` each, whose `p` have this mean in all.

    The sample's share is corrected by how far its own mean `p` is off, with a slope
    that is learnt (PPI++; Angelopoulos, Duchi and Zrnic, 2023).
    """
    weights = rows / rows.sum()
    errors, gaps = right - weights @ right, p - weights @ p
    spread = weights**2 * (1 - 1 / rows).clip(0)
    leverage, (prior, strength) = spread / (spread.mean() or 1), _SLOPE_PRIOR
    slope = (leverage @ (errors * gaps) + prior * strength) / (
        leverage @ gaps**2 + strength
    )
    slope = np.clip(slope, 0, 1)
    found = float(np.clip(weights @ right + slope * (mean_p - weights @ p), 0, 1))
    variance = spread @ (errors - slope * gaps) ** 2
    low, high = (_end(found, variance, spread.max() ** 0.5, x) for x in (False, True))
    # The correction cannot rule out that all rows are as every label was.
    low, high = low if right.any() else 0.0, 1.0 if right.all() else high
    return Share(found, min(low, found), max(high, found))


def measured(review: Contents, labels: Returned, sides: list[int]) -> Share | None:
    """The share of right answers among the rejected (0) or accepted (1) rows, or both.

    A side that has no label may be wholly right or wholly wrong. None with no rows.
    """
    counts, expected = (
        np.asarray(x, float)[sides] for x in (review.counts, review.expected)
    )
    if not counts.sum():
        return None
    side, details = review.judged.accepted.astype(int), review.judged.details
    used = labels.given & np.isin(side, sides)
    blind = ~np.isin(sides, side[used])
    total = np.array([expected[blind].sum(), 0, counts[blind].sum()])
    if rows := counts[~blind].sum():
        right = agrees(details.answers, labels.labels, labels.other)
        p, stand_for = details.p_correct, standing_for(review, labels.given)
        mean_p = expected[~blind].sum() / rows
        found = share(right[used], p[used], stand_for[used], mean_p)
        total += rows * np.array(found)
    return Share(*(total / counts.sum()).tolist())


def _with_labels(
    found: AccuracyEstimate, review: Contents, labels: Returned
) -> AccuracyEstimate:
    every, accepted = (measured(review, labels, sides) for sides in ([0, 1], [1]))
    assert every is not None
    found = AccuracyEstimate(*every, found.shifted)
    if accepted is None:
        return found
    error, high, low = (1 - x for x in accepted)
    return dataclasses.replace(found, error=error, error_low=low, error_high=high)


def estimate_accuracy(
    detector: Detector,
    activations: Activations,
    *,
    review: Review | None = None,
    labels: Any = None,
) -> AccuracyEstimate:
    """How often the model is right on these rows or, under `amend`, the guard.

    With no labels nothing is guaranteed: a shift can change the right answers and leave
    the activations as they were. `docs/accuracy.md` shows where it fails. With those of
    a review, the ranges hold nine times in ten under any shift, and the error rate
    among the accepted rows is measured too.

    It runs outside `jit`, in the memory of one chunk of rows.

    Args:
      detector: A classifier's, from `calibrate` with `labels`.
      activations: The rows. Padding does not count, and one with NaN counts as wrong.
      review: From `review` on these rows, best with a `budget`. The answers and the
        verdicts that are measured are those of its detector.
      labels: For the review's rows, as `update` takes them.

    Raises:
      ValueError: If the model has changed since the detector was fitted.
    """
    check_detector(detector)
    detector.method.output.require("estimate_accuracy")
    calibration = detector._calibration
    profile = calibration and calibration.profile
    if not (calibration and profile) or profile.accuracy is None:
        raise InputError(
            "The estimate needs held-out labels, and more of the held-out rows than "
            "release 0.1 kept. Call jaxuq.calibrate(detector, held_out, labels=y)."
        )
    if (review is None) != (labels is None):
        raise InputError("Give both a `review` and its rows' `labels`, or neither.")
    check_on_host("estimate_accuracy", detector, activations)
    if identity.model_changed(detector, activations):
        raise InputError(identity.MODEL_CHANGED)
    traffic = accuracy.tally(detector, activations)
    found = accuracy.estimate(calibration, traffic)
    if review is None:
        return found
    contents = contents_of(review, detector)
    if contents.counts.sum() != traffic.rows:
        raise InputError(
            f"The review is of {contents.counts.sum()} rows, and these are "
            f"{traffic.rows}. Give all the rows that jaxuq.review had."
        )
    return _with_labels(found, contents, returned(detector, contents, labels))
