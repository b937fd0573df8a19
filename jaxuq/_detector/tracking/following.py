"""Starts a regressor's `Tracking` from held-out rows, and moves it with each review.

It all runs on the host.
"""

from typing import NamedTuple

import numpy as np

from jaxuq._core.types import Array
from jaxuq._detector.adjustments.others import ADDED_DIMENSIONS
from jaxuq._detector.calibration.quantiles import Rule
from jaxuq._detector.calibration.request import Request
from jaxuq._detector.calibration.targets import on_side, unpassed
from jaxuq._detector.evaluation import Evaluation
from jaxuq._detector.feedback import histogram, ledger, memory
from jaxuq._detector.feedback.following import _keep_horizon, _steps, _take
from jaxuq._detector.intervals.placing import placed
from jaxuq._detector.tracking import learner, levels, proofs, usual, waiting
from jaxuq._detector.tracking.learner import Evidence, Learner
from jaxuq._detector.tracking.levels import Levels
from jaxuq._detector.tracking.record import Issued, Tracking

_SAMPLING_HORIZON = 200  # In labelled rows


def started(
    found: Evaluation,
    errors: np.ndarray,
    sizes: np.ndarray,
    limits: Array | None,
    rule: Rule,
    thresholds: Array,
    dimensions: int,
    stamp: np.ndarray,
) -> Tracking:
    """From the rows that set the `thresholds`, with their adjusted scores.

    Args:
      found: Their evaluation.
      errors: Their targets less their predictions, or NaN in a gap.
      sizes: The calibrated sizes of those, or NaN where they have none.
      limits: As in `ScaledErrors`.
      rule: For those rows.
      thresholds: Each cell's.
      dimensions: Of the method's space, or 0 if it has none.
      stamp: As in `Tracking`.
    """
    cell, cells, valid = rule.cell, rule.cells.size, np.asarray(found.valid)
    predictions = np.asarray(found.verdict.prediction, float)
    errors = np.where(np.isfinite(sizes).all(2), errors, np.nan)
    norms = usual.fit(predictions, errors, sizes, cell, cells)
    scaled = errors / on_side(sizes, errors) / norms.units[cell]

    axes, proven = dimensions + ADDED_DIMENSIONS + 1, None
    if dimensions:
        known = ~np.isnan(errors).all(1)
        targets = (predictions + errors)[known]
        guess = np.ma.median(np.ma.masked_invalid(targets), 0).filled(0)[None]
        guessed = proofs.are_right(norms, guess, cell[known], targets - guess)
        proven = proofs.started(axes, guessed)
    raw, horizon = np.asarray(found.scores.raw), _keep_horizon(rule.request)
    return Tracking(
        stamp,
        ledger.empty(),
        learner.started(norms, axes),
        levels.started(scaled, cell, cells),
        waiting.empty(errors.shape[1]),
        limits,
        np.zeros(2, np.float32),
        proven,
        histogram.started(raw[valid], cell[valid], cells, horizon),
        thresholds,
    )


def counted(
    tracking: Tracking, request: Request, rows: Issued, stands_for: np.ndarray
) -> Tracking:
    """With the scores of a review's rows, which stand for so many of the traffic."""
    weights, horizon = stands_for * ~rows.novel, _keep_horizon(request)
    scores = tracking.scores.added(rows.raw, rows.evidence.cell, weights, horizon)
    return tracking._replace(scores=scores)


class Lesson(NamedTuple):
    """Rows that have a new target."""

    rows: Issued
    keys: np.ndarray  # [n]
    targets: np.ndarray  # [n, outputs], NaN unless they are new
    chances: np.ndarray  # [n], of being picked


def _weights(before: Array, chances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The new `Tracking.sampling`, and the rows' weights.

    They are the inverse chances, in a unit that changes slowly and in which recent
    weights sum to their effective number (Kish, 1965).
    """
    inverse = 1 / chances.astype(float)
    sums = before * np.exp(-len(inverse) / _SAMPLING_HORIZON)
    sums = sums + np.array([inverse.sum(), inverse @ inverse])
    return sums.astype(np.float32), inverse * sums[0] / sums[1]


def _missed(
    factors: np.ndarray, worst: np.ndarray, lesson: Lesson, limits: Array | None
) -> np.ndarray:
    """As `levels.followed` takes it, from the `worst` errors, `[n, columns, 2]`."""
    beyond = np.tile(worst, 2)[:, :, None] > factors
    missed = np.concatenate([beyond[..., :2].any(3, keepdims=True), beyond[..., 2:]], 3)
    if limits is not None and np.isfinite(limits).any():  # They move the ends.
        rows, targets = lesson.rows, lesson.targets
        for i in range(len(levels.COVERAGES)):
            low, high = placed(rows.centres, rows.sizes, factors[:, :-1, i, :2], limits)
            missed[:, :-1, i, 0] = (targets < low) | (targets > high)
    return missed


def _learnt(
    before: Learner, lesson: Lesson, weights: np.ndarray, is_early: bool
) -> Learner:
    """The stacks learn what the experts said when the rows came, which shows how those
    fare with targets as late as these. If the review `is_early`, they had had no target
    and said nothing, so they are asked again before each step.
    """

    def remembering(now: Learner, rows: Evidence, *columns: np.ndarray) -> Learner:
        keys, targets = columns
        where = np.asarray(now.placed(rows.points, rows.cell))
        return now._replace(memory=memory.taught(now.memory, keys, where, targets))

    now, found = before, []
    for step in _steps(np.ones(len(weights), bool)):
        rows = _take(lesson.rows.evidence, step)
        if is_early:
            experts = now.memory.predict(now.placed(rows.points, rows.cell))
            rows = rows._replace(experts=experts)
        now, targets = learner.taught(now, rows, lesson.targets[step], weights[step])
        if is_early:
            now = remembering(now, rows, lesson.keys[step], targets)
        found.append(targets)
    if is_early:
        return now
    return remembering(now, lesson.rows.evidence, lesson.keys, np.concatenate(found))


def taught(
    tracking: Tracking, lesson: Lesson, issued: Levels, is_early: bool
) -> Tracking:
    """After the `lesson`, about rows whose ends came from the `issued` levels."""
    rows, targets = lesson.rows, lesson.targets
    cell = np.asarray(rows.evidence.cell)
    sampling, weights = _weights(tracking.sampling, lesson.chances)

    errors = targets.astype(float) - rows.centres
    each = levels.by_side(errors / on_side(np.asarray(rows.sizes), errors))
    still_waiting, joint, is_first = waiting.entered(
        tracking.waiting, lesson.keys, each
    )
    worst = np.concatenate([each, joint[:, None]], axis=1)
    missed = _missed(issued.on_grid(cell), worst, lesson, tracking.limits)
    counts = weights[:, None] * ~np.isnan(worst[..., 0])

    proven, norms = tracking.proofs, tracking.learner.usual
    if proven is not None:
        predictions = np.asarray(rows.evidence.predictions)
        right = proofs.are_right(norms, predictions, cell, targets - rows.answers)
        tried, points = is_first & rows.unfamiliar, np.asarray(rows.evidence.points)
        proven = proofs.taught(proven, points[tried], right[tried])
    return tracking._replace(
        # Full weights would leave the regressions to a few audits.
        learner=_learnt(tracking.learner, lesson, np.sqrt(weights), is_early),
        levels=levels.followed(tracking.levels, issued, cell, missed, counts),
        waiting=still_waiting,
        limits=unpassed(tracking.limits, targets),
        sampling=sampling,
        proofs=proven,
    )
