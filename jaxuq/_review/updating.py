"""`update`: a detector that has learnt from a review's labels."""

import dataclasses
import functools
import threading
from typing import Any

import jax
import numpy as np
import threadpoolctl
from scipy import stats

from jaxuq._core import checks
from jaxuq._core.sharding import check_on_host, to_host
from jaxuq._core.types import InputError
from jaxuq._detector.detector import Detector
from jaxuq._detector.feedback import debt, following, ledger, weighting
from jaxuq._detector.feedback.learner import Lesson
from jaxuq._detector.feedback.record import Feedback
from jaxuq._detector.tracking import following as tracking
from jaxuq._detector.tracking.record import Tracking
from jaxuq._review.labels import Returned, contents_of, returned, standing_for
from jaxuq._review.reviewing import Contents, Review, calibration_of

_MOST_NOISE = 0.25
# Audits without a label are named if there are so many in one review, and if random
# gaps would leave just those with at most this probability.
_FEWEST_SKIPPED, _BY_CHANCE = 10, 1e-3

# NumPy and SciPy each have BLAS threads, which spin and slow the other's small solves
# several times over. A limit on them is the whole process's, so updates take turns.
_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)
_limiting = threading.Lock()


def with_feedback(detector: Detector, feedback: Feedback | Tracking) -> Detector:
    """With the thresholds that `feedback`, on the host, now gives."""
    calibration = calibration_of(detector)
    thresholds = calibration.thresholds
    if feedback.seen:
        if isinstance(feedback, Tracking):
            least = feedback.thresholds(calibration.request.keep)
        else:
            feedback, least = following.with_limits(feedback, calibration.request)
        thresholds = thresholds._replace(least=least)
    changes = {"feedback": feedback, "thresholds": thresholds}
    calibration = dataclasses.replace(calibration, **jax.device_put(changes))
    return dataclasses.replace(detector, _calibration=calibration)


def _warn_of_skipped_audits(review: Contents, given: np.ndarray) -> None:
    audited = np.asarray(review.judged.accepted)
    if audited.sum() < _FEWEST_SKIPPED or given[audited].any():
        return
    if stats.hypergeom.pmf(0, len(given), audited.sum(), given.sum()) < _BY_CHANCE:
        checks.warn(
            f"None of this review's {audited.sum()} accepted rows has a label, so the "
            "error rate among them is not followed. Label those too."
        )


def _classifier(
    detector: Detector, review: Contents, labels: Returned, noise: float
) -> Detector:
    calibration, output = calibration_of(detector), detector.method.output
    feedback, others = jax.tree.map(to_host, (calibration.feedback, detector._others))
    judged, request = review.judged, calibration.request
    chances, review_id = np.asarray(review.chances), int(review.id[0])
    entries, new, is_first = ledger.entered(feedback.ledger, review_id, labels.given)
    if not (is_first or new.any()):
        return detector
    reviewed, is_learnt = judged.details, new & judged.valid
    weights = weighting.for_correctness(chances)
    if others is not None and not others.is_active:
        weights *= ~labels.other  # The first marks explain their own rows.
    keys = ledger.keys(review_id, len(new))
    lesson = Lesson(keys, labels.labels, labels.other, weights, noise)

    if feedback.debt is not None:
        counts = new & (judged.cell < calibration.cells)
        wrong = (~lesson.agrees(reviewed.answers) - noise) / (1 - 2 * noise)
        columns = judged.cell, chances, judged.accepted, wrong
        rows = (np.asarray(x)[counts] for x in columns)
        assert request.max_error is not None
        owed = debt.charged(feedback.debt, request.max_error, *rows)
        feedback = feedback._replace(debt=owed)
    if others is not None:
        marked = others, reviewed.reading, lesson, is_learnt
        feedback, others = following.with_marks(feedback, *marked)
    sampled = following.Sampled(
        np.where(judged.valid, judged.cell, calibration.cells),
        weighting.tempered(is_first / chances),
        new * weighting.tempered(standing_for(review, labels.given)),
    )
    arguments = reviewed, lesson, sampled, is_learnt, not review.seen[0]
    feedback = following.taught(feedback, others, output, request, *arguments)
    detector = dataclasses.replace(detector, _others=jax.device_put(others))
    return with_feedback(detector, feedback._replace(ledger=entries))


def _regressor(detector: Detector, review: Contents, targets: np.ndarray) -> Detector:
    calibration, judged = calibration_of(detector), review.judged
    feedback, given = jax.tree.map(to_host, calibration.feedback), ~np.isnan(targets)
    chances, review_id = np.asarray(review.chances), int(review.id[0])
    entries, new, is_first = ledger.entered(feedback.ledger, review_id, given)
    if not (is_first or new.any()):
        return detector
    counts = np.asarray(judged.valid & (judged.cell < calibration.cells))
    if is_first:
        rows = judged.details, counts / chances
        feedback = tracking.counted(feedback, calibration.request, *rows)
    new &= counts[:, None] & np.isfinite(judged.details.sizes).all(2)
    if len(chosen := np.flatnonzero(new.any(1))):
        assert review.levels is not None
        keys, targets = ledger.keys(review_id, len(new)), np.where(new, targets, np.nan)
        lesson = tracking.Lesson(judged.details, keys, targets, chances)
        lesson = jax.tree.map(lambda x: x[chosen], lesson)
        feedback = tracking.taught(feedback, lesson, review.levels, not review.seen[0])
    return with_feedback(detector, feedback._replace(ledger=entries))


def update(
    detector: Detector, review: Review, labels: Any, *, noise: float = 0.0
) -> Detector:
    """Returns the detector after it has learnt from the labels of a review's rows.

    Its probabilities, label sets and thresholds then follow the traffic. In the long
    run, at most `max_error` of its accepted answers are wrong under any drift, and a
    regressor's intervals have the `coverage` that is asked for, in each output. Its
    arrays keep their shapes, so a jitted function that takes it compiles nothing.

    Reviews may come late, in any order, and from copies of the detector. A label counts
    once, so give a review again when more of its labels have come, as the later steps
    of a forecast do. It runs on the host.

    Args:
      detector: The latest one.
      review: From `review`, with this detector or an earlier one of the same fit.
      labels: One for each of `review.rows`, in any form that `calibrate` takes. A gap
        is -100, or NaN for a regressor. `OTHER` marks a row of no known class. A
        multi-label row counts once it has all its labels.
      noise: The share of a classifier's labels that you know to be wrong. By default
        every label is taken for the truth, so a wrong one counts as the model's error.
    """
    contents = contents_of(review, detector)
    check_on_host("update", detector, labels)
    if np.shape(noise) or not 0 <= noise <= _MOST_NOISE:
        raise InputError(f"`noise` is a share from 0 to {_MOST_NOISE}, not {noise!r}.")
    is_tracking = isinstance(calibration_of(detector).feedback, Tracking)
    if noise and is_tracking:
        raise InputError(
            "`noise` is for classes. Leave it out: intervals cover the targets as they "
            "are measured."
        )
    given = returned(detector, contents, labels)
    if not len(contents.rows):
        return detector
    _warn_of_skipped_audits(contents, given.given)
    with _limiting, _thread_pools().limit(limits=1, user_api="blas"):
        if is_tracking:
            return _regressor(detector, contents, given.labels)
        return _classifier(detector, contents, given, float(noise))
