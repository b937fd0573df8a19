"""Starts a classifier's `Feedback` from held-out rows, and moves it with each review.

It all runs on the host.
"""

from typing import NamedTuple, TypeVar

import jax
import numpy as np
from scipy import special

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector.adjustments import others
from jaxuq._detector.adjustments.others import Others
from jaxuq._detector.calibration.labels import ClassCalibration
from jaxuq._detector.calibration.quantiles import Rule, Thresholds
from jaxuq._detector.calibration.request import Request
from jaxuq._detector.evaluation import Evaluation
from jaxuq._detector.feedback import debt, histogram, learner, ledger, reading, record
from jaxuq._detector.feedback.learner import Lesson
from jaxuq._detector.feedback.memory import SIZE
from jaxuq._detector.feedback.record import Feedback, Limits, Reading, Recent
from jaxuq._detector.feedback.weighting import HEAVIEST
from jaxuq._kinds import Output
from jaxuq._numerics.conformal import LOWEST

T = TypeVar("T")

_ODDS_HORIZON, _SETS_HORIZON, _OUTCOMES_HORIZON = 400, 500, 800  # In rows of traffic
_REJECTED_IN_HORIZON = 25  # Under `keep`
# Under `max_error` the score still rejects its share of the rows, up to this. Labels
# say nothing of a class that is yet to come, so only the score stops its first rows.
_MOST_BY_SCORE = 0.2
_FAR = 0.5  # An unfamiliarity that hardly any held-out row has
_STEP = 64  # The most labels that are learnt at once


@saved_as("feedback.Reviewed")
class Reviewed(NamedTuple):
    """The rows of a review, as the detector that picked them saw them, `[n, ...]`."""

    reading: Reading
    experts: Array  # From `Memory.predict`
    answers: Array  # [n, parts], that it gave
    p_correct: Array


def _keep_horizon(request: Request) -> float:
    return max(_REJECTED_IN_HORIZON / (1 - request.keep), _ODDS_HORIZON)


def _set_scores(
    output: Output, logs: Array, labels: np.ndarray, cell: np.ndarray, per_class: bool
) -> tuple[Array, np.ndarray]:
    """Each row's conformity score for label sets, and its cell under its label."""
    logs, labels = np.asarray(logs), labels.clip(0)
    if per_class:
        cell = cell - cell % logs.shape[1] + labels
    return record.set_score(output.least_true(logs, labels)), cell


def started(
    output: Output,
    labelled: ClassCalibration,
    found: Evaluation,
    logs: np.ndarray,
    labels: np.ndarray,
    rule: Rule,
    thresholds: Thresholds,
    dimensions: int,
    stamp: np.ndarray,
) -> Feedback:
    """From the rows that set the `thresholds`, with their adjusted scores.

    Args:
      output: The kind of output.
      labelled: What their labels gave.
      found: Their evaluation.
      logs: Their `class_scores`.
      labels: Theirs, where the `rule` has them as labelled.
      rule: For those rows.
      thresholds: Likewise.
      dimensions: Of the method's space, or 0 if it has none.
      stamp: As in `Feedback`.
    """
    request, cells, cell, valid = rule.request, rule.cells.size, rule.cell, found.valid
    raw, horizon = np.asarray(found.scores.raw), _keep_horizon(request)

    def start(x: Array, rows: Array, horizon: float) -> histogram.Histogram:
        return histogram.started(x[rows], cell[rows], cells, horizon)

    novelty = start(found.raw("novelty"), valid, horizon)
    said = reading.evidence(output, labelled, novelty, found, logs)
    true, by_label = _set_scores(
        output, said.logs.reshape(logs.shape), labels, cell, request.per_class
    )
    known = valid & rule.labelled
    missable = known & ~output.always_covered(labels)
    recent = Recent(
        start(raw, valid, horizon),
        novelty,
        start(said.odds, valid, _ODDS_HORIZON),
        start(true, known, _SETS_HORIZON),
        histogram.started(true[missable], by_label[missable], cells, _SETS_HORIZON),
        np.array([histogram.CENTRE], np.float32),
        np.zeros(3, np.float32),
    )

    least, owed = np.asarray(thresholds.least), None
    lowest, share = (np.full(cells, x, np.float32) for x in (LOWEST, 1 - request.keep))
    if request.max_error is not None:
        accepted = valid & (raw >= least[cell])
        errors = np.bincount(cell, accepted * special.expit(-said.odds), cells)
        rates = errors / np.bincount(cell, accepted, cells).clip(1)
        owed = debt.started(request.max_error, rates)
        counts = np.bincount(cell, valid, cells).clip(1)
        rejected = np.bincount(cell, valid & ~accepted, cells) / counts
        share = np.maximum(share, rejected.clip(max=_MOST_BY_SCORE), dtype=np.float32)
    blank = learner.started(
        dimensions + others.ADDED_DIMENSIONS + 1, *said.logs.shape[1:]
    )
    limits = Limits(least, share, least, lowest, lowest)
    return Feedback(stamp, ledger.empty(), blank, recent, limits, owed)


def with_limits(feedback: Feedback, request: Request) -> tuple[Feedback, np.ndarray]:
    """With the limits that its recent rows and debt give, and the least raw scores.

    Until labels show a change, whatever `calibrate` would accept stays accepted.
    """
    recent, limits, owed = feedback.recent, feedback.limits, feedback.debt
    is_void = feedback.learner.has_changed | (owed is not None and owed.is_pressing())
    limits = limits._replace(
        standing=np.where(is_void, np.float32(np.inf), limits.calibrated),
        novelty=recent.novelty.quantile(1 - request.keep),
        odds=limits.odds
        if owed is None
        else record.least_odds(recent.odds, owed.aim()),
    )
    least = np.minimum(recent.raw.quantile(limits.share[:, None]), limits.calibrated)
    return feedback._replace(limits=limits), least


class Sampled(NamedTuple):
    """What a review's rows stand for. Arrays are `[n]`.

    Attributes:
      cell: Past the last for a row that has none, or cannot be scored.
      rows: How many rows of the traffic each stands for, or 0 if it has counted before.
      labels: Likewise its label, or 0 if it has no new one.
    """

    cell: np.ndarray
    rows: np.ndarray
    labels: np.ndarray


def _outcomes(
    before: Array, reviewed: Reviewed, lesson: Lesson, weights: np.ndarray
) -> np.ndarray:
    """As in `Recent`. An audit counts for a few rows, and `p_correct` for the rest."""
    p, right = reviewed.p_correct, lesson.agrees(reviewed.answers)
    expected = weights @ p + weights.clip(max=HEAVIEST) @ (right - p)
    new = np.array([np.count_nonzero(weights), weights.sum(), expected])
    return np.asarray(before * np.exp(-new[1] / _OUTCOMES_HORIZON) + new, np.float32)


def _recorded(
    feedback: Feedback,
    output: Output,
    request: Request,
    reviewed: Reviewed,
    lesson: Lesson,
    sampled: Sampled,
) -> Recent:
    """The histograms with these rows, as the learner scores them now."""
    recent, rows, horizon = feedback.recent, reviewed.reading, _keep_horizon(request)
    said = learner.opinion(
        feedback.learner, rows.evidence, reviewed.experts, request.amend
    )
    now = record.rescored(recent, rows, said)
    has_cell = sampled.cell < len(recent.raw.counts)
    cell, weights = sampled.cell * has_cell, sampled.rows * has_cell
    is_other = np.where(sampled.labels > 0, lesson.other, rows.evidence.likeness >= 1)
    for_keep = weights * ~(now.novel | is_other)
    reaches = ~now.junk & (now.raw >= with_limits(feedback, request)[1][cell])

    logs = said.logs if output.has_parts else said.logs[:, 0]
    labels = lesson.labels.reshape(logs.shape[:-1])
    true, by_label = _set_scores(output, logs, labels, cell, request.per_class)
    for_sets = sampled.labels * has_cell * lesson.soundness(said.logs).prod(1)
    for_sets *= (lesson.labels >= 0).all(1)
    missable = for_sets * ~output.always_covered(labels)
    unfamiliar = weights @ (rows.evidence.unfamiliarity > 0)
    unfamiliar = unfamiliar + _ODDS_HORIZON * recent.unfamiliar
    return Recent(
        recent.raw.added(now.raw, cell, for_keep, horizon),
        recent.novelty.added(now.novelty, cell, for_keep, horizon),
        recent.odds.added(said.odds, cell, weights * reaches, _ODDS_HORIZON),
        recent.by_prediction.added(true, cell, for_sets, _SETS_HORIZON),
        recent.by_label.added(true, by_label, missable, _SETS_HORIZON),
        np.float32(unfamiliar / (weights.sum() + _ODDS_HORIZON)),  # type: ignore[arg-type]
        _outcomes(recent.outcomes, reviewed, lesson, sampled.labels),
    )


def _newness(recent: Recent, rows: Reading) -> np.ndarray:
    """How far each row is of a kind that the held-out rows did not have.

    Some rows are unfamiliar in any traffic, and most of their answers are right. If
    those vouched for their neighbours, an unknown class beside them would be let in.
    """
    unfamiliarity = rows.evidence.unfamiliarity
    usual, drifted = record.UNFAMILIAR_SHARES
    drift = np.clip((recent.unfamiliar - usual) / (drifted - usual), 0, 1)
    return np.where(rows.novel | (unfamiliarity > _FAR), 1, drift * (unfamiliarity > 0))


def _take(tree: T, rows: np.ndarray) -> T:
    return jax.tree.map(lambda x: x[rows] if np.ndim(x) else x, tree)


def _steps(is_learnt: np.ndarray) -> list[np.ndarray]:
    """The rows in runs that have a `_STEP` of labels. The first may have many more."""
    cuts = np.flatnonzero(is_learnt)[::-1][_STEP - 1 : 2 * SIZE : _STEP][::-1]
    runs = np.split(np.arange(len(is_learnt)), cuts)
    return [rows for rows in runs if len(rows)]


def with_marks(
    feedback: Feedback,
    before: Others,
    rows: Reading,
    lesson: Lesson,
    is_learnt: np.ndarray,
) -> tuple[Feedback, Others]:
    """With the labels that are learnt.

    The first marks lower some familiar rows too, which the threshold must allow for.
    """
    points = np.asarray(rows.points)[is_learnt, :-1]
    marks = others.with_labels(before, points, lesson.other[is_learnt])
    marks, familiar = others.refitted(marks)
    if before.is_active or not marks.is_active:
        return feedback, marks
    raw = feedback.recent.raw.lowered(marks.gain * familiar)
    return feedback._replace(recent=feedback.recent._replace(raw=raw)), marks


def _under(marks: Others | None, rows: Reading) -> Reading:
    """The rows with their likeness to these marks, in the place of earlier ones."""
    if marks is None or not marks.is_active:
        return rows
    likeness = marks.likeness(rows.points[:, :-1])
    penalty, evidence = marks.gain * likeness, rows.evidence._replace(likeness=likeness)
    raw = rows.raw + rows.penalty - penalty
    return rows._replace(raw=raw, evidence=evidence, penalty=penalty)


def taught(
    feedback: Feedback,
    marks: Others | None,
    output: Output,
    request: Request,
    reviewed: Reviewed,
    lesson: Lesson,
    sampled: Sampled,
    is_learnt: np.ndarray,
    is_early: bool,
) -> Feedback:
    """After one review, in steps. Of thousands of labels, it learns the latest.

    The weights of the experts are learnt from what they said when the rows came, which
    shows how they fare with labels as late as these. If the review `is_early`, they had
    had no labels and said nothing, so they are asked again before each step.
    """
    for rows in _steps(is_learnt):
        some, labels, shares = _take((reviewed, lesson, sampled), rows)
        if is_early:
            experts = feedback.learner.memory.predict(some.reading.points)
            some = some._replace(experts=experts)
        marked = some._replace(reading=_under(marks, some.reading))
        recent = _recorded(feedback, output, request, marked, labels, shares)
        feedback = feedback._replace(recent=recent)
        if len(chosen := np.flatnonzero(is_learnt[rows])[-_STEP:]):
            (read, experts, *_), learnt = _take((some, labels), chosen)
            newness = _newness(recent, read)
            arguments = read.points, read.evidence, experts, learnt, newness
            feedback = feedback._replace(
                learner=learner.taught(feedback.learner, *arguments, request.amend)
            )
    return feedback
