"""`calibrate`, as a chain of steps that each leave one small record."""

import dataclasses
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import checks
from jaxuq._core.groups import Groups
from jaxuq._core.own_spread import Quantiles
from jaxuq._core.sharding import check_on_host, to_host
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._detector import beliefs, path, scoring
from jaxuq._detector.adjustments.others import Others
from jaxuq._detector.calibration import (
    adjust,
    check,
    labels,
    marks,
    profile,
    split,
    targets,
    tune,
)
from jaxuq._detector.calibration import quantiles as cell_quantiles
from jaxuq._detector.calibration.held_out import HeldOut
from jaxuq._detector.calibration.quantiles import OtherRows, Rule, UnmetGoalError
from jaxuq._detector.calibration.record import Calibration
from jaxuq._detector.calibration.request import DEFAULT_KEEP, Request, requested
from jaxuq._detector.detector import Detector, check_detector, replaced
from jaxuq._detector.evaluation import Evaluation
from jaxuq._detector.feedback import following
from jaxuq._detector.feedback.record import Feedback
from jaxuq._detector.intervals.estimates import Estimates
from jaxuq._detector.intervals.scale import estimates
from jaxuq._detector.path import Rows
from jaxuq._detector.scoring import judge
from jaxuq._detector.tracking import following as tracking
from jaxuq._detector.tracking.record import Tracking
from jaxuq._numerics import conformal


def calibrate(
    detector: Detector,
    held_out: Activations,
    keep: float | None = None,
    *,
    per_class: bool = False,
    groups: Groups = None,
    labels: Array | None = None,
    scale: Array | None = None,
    quantiles: Quantiles = None,
    max_error: float | None = None,
    confidence: float | None = None,
    amend: bool = False,
) -> Detector:
    """Returns the detector with a threshold for `accept`, and with p-values.

    With `keep`, the threshold is split-conformal (Vovk et al., 2005): a new row is
    accepted with probability at least `keep`. With `labels` and `max_error`, the error
    rate among accepted predictions is at most `max_error`, with probability
    `confidence` (Angelopoulos et al., Learn then Test, 2021). A method that detects
    novel inputs then also rejects what `keep=0.95` would.

    Both assume that held-out and new rows are independent draws from one distribution,
    and that neither the network nor the detector was fitted on the held-out rows.
    Neither promises anything about novel inputs. Positions count as rows, though they
    are not independent: `docs/language.md` says what holds for them.

    With `groups` or `per_class`, each group or class gets its own guarantee. Those with
    too few rows for that share a threshold, and a warning names them.

    The default methods reject junk before any other row. They also raise the low scores
    of a rare class, which then loses at most about a fifth of its rows at `keep=0.95`.

    A classifier's `labels` also prepare `assess` and `label_set`. Where it pays, some
    rows then tune the method's weights and the label sets' temperature. Whatever has a
    guarantee is set on the other rows. Likewise, up to a quarter of a regressor's
    targets weigh the estimates of its error, and the others set the intervals.

    Args:
      detector: From `fit` or `adapt`. An earlier calibration is replaced. So is what
        `update` learnt, with a warning. The clusters and the rows marked `OTHER` stay,
        and the half of the held-out rows that helps to learn those is left out.
      held_out: Familiar rows, set aside from training.
      keep: The share of familiar rows to accept. 0.95 unless `max_error` is given.
      per_class: Set a threshold, and give the guarantee, for each predicted class.
      groups: An integer or a name for each input. Whatever uses the calibration then
        needs `groups` too.
      labels: The true classes of `held_out`. For a regressor, its targets, for
        `interval`. For a `Probe`, whether each answer is right. A row whose label is
        -100, or whose targets are NaN, still counts for `keep`. The rows that have a
        label must be a random sample. `OTHER` marks a row of no known class: its answer
        is wrong, it does not count for `keep`, and rows like it are stopped.
      scale: A regressor's own standard deviation for each prediction, as from a
        variance head or an ensemble. It gets the weight that the targets show it to
        deserve. `interval` then needs `scale` too.
      quantiles: Likewise its own low and high quantiles, at any levels: a pair of
        arrays in the shape of the predictions, or one with a further last axis.
      max_error: The error rate to allow among accepted predictions.
      confidence: How sure the bound `max_error` must be. 0.95 by default.
      amend: Let the guard give its own answer in the place of the model's, as its
        `prediction`. The goal and `p_correct` then concern that answer. A regressor's
        is the model's, corrected by the targets that `update` has had.

    Raises:
      ValueError: If there are too few rows; the message says how many are needed. Or
        if the rows come from another model than the fit's.
    """
    check_detector(detector)
    check_on_host("calibrate", detector, held_out, labels, scale, quantiles)
    arrays: dict[str, Any] = {
        "labels": labels,
        "groups": groups,
        "scale": scale,
        "quantiles": quantiles,
    }
    request = requested(
        keep,
        per_class=per_class,
        max_error=max_error,
        confidence=confidence,
        amend=amend,
        **arrays,
    )
    check.check_request(detector, request)
    if detector._calibration is not None and detector._calibration.is_updated:
        checks.warn(
            "A new calibration replaces what this detector has learnt from `update`, "
            "but for the rows marked OTHER. To keep it all and change the goal, use "
            "jaxuq.adapt with clusters=[]."
        )
    detector = dataclasses.replace(detector, _calibration=None, _amends=request.amend)
    rows, checked = check.checked(detector, held_out, request, **arrays)
    found = _chain(detector, rows, checked, request)
    calibration, others = jax.tree.map(jnp.asarray, found)
    return dataclasses.replace(detector, _calibration=calibration, _others=others)


def _chain(
    detector: Detector, rows: Rows, held_out: HeldOut, request: Request
) -> tuple[Calibration, Others | None]:
    method, adaptation, others = detector.method, detector._adaptation, detector._others
    others = others if others is not None and to_host(others.marked).any() else None
    detector = dataclasses.replace(detector, _others=None)

    # Check. The rest of it needs no scores, and has been done.
    is_placed = "labels" in request.given or others is not None
    found, logs, points = _judged(detector, rows, held_out, is_placed)
    check.check_selection(held_out, found, request)

    # Learn the rows that are marked `OTHER`, or make room for them
    if held_out.labels is not None or others is not None:
        others = marks.fit(others, points, found, held_out, request)
    if has_marks := others is not None and bool(others.is_active):
        detector = dataclasses.replace(detector, _others=others)

    # Split
    spent = None if adaptation is None else to_host(adaptation.spent)
    roles = split.roles(held_out, request, method, detector._state, spent, has_marks)
    used = ~roles.searching

    # Tune. If that changes the scores, the tuning rows can set no threshold.
    tuning = roles.tuning[:, 0] & np.asarray(found.valid)
    if learned := tune.learned(detector, rows, held_out, tuning):
        state = replaced(detector._state, learned)
        detector = dataclasses.replace(detector, _state=state)
        used = roles.calibrating[:, 0]
    if learned or has_marks:
        found, logs, _ = _judged(detector, rows, held_out, is_placed)
    is_other, used = used & held_out.other, used & ~held_out.other
    chosen = _take(found, used)
    rule = _rule(detector, held_out, chosen, used, request)

    # Adjust the scores
    protected = detector._classes if method.protects_classes else 0
    adjustments, scores = adjust.fit(chosen, rule, protected)
    cell = held_out.cells.of(np.asarray(found.predicted_class))[is_other]
    wrong = OtherRows(adjust.applied(adjustments, _take(found, is_other)), cell)
    rule = rule._replace(others=wrong)

    # Take a quantile in each cell
    try:
        thresholds = cell_quantiles.fit(scores, np.asarray(chosen.raw("novelty")), rule)
    except UnmetGoalError as error:
        what = "learnt OTHER" if has_marks else "found the clusters"
        halved = f"Half of the held-out rows {what}. Of the rest: "
        raise InputError(f"{halved * bool(roles.searching.any())}{error}") from None

    # Fit what labels add, and make room for those that come back
    fewest = conformal.fewest_rows(min(request.keep, DEFAULT_KEEP))
    check.check_label_counts(held_out.known[used], rule, fewest)
    adjusted = chosen._replace(scores=chosen.scores._replace(raw=scores))  # type: ignore[arg-type]
    labelled: labels.ClassCalibration | targets.ScaledErrors | None = None
    feedback: Feedback | Tracking | None = None
    if held_out.labels is not None:
        labelled = labels.fit(method.output, held_out, roles, found, logs, fewest)
        known = logs[used], held_out.labels[used], rule, thresholds
        room = points.shape[1], _stamp(detector, held_out, request)
        feedback = following.started(method.output, labelled, adjusted, *known, *room)
    elif held_out.errors is not None:
        expected = _expected(detector, rows, found)
        own = (rows.scale is not None) + (rows.quantiles is not None)
        labelled = targets.fit(held_out, roles, expected, own, fewest)
        sizes = np.asarray(expected.sizes(labelled.weights))
        errors = held_out.errors[used], sizes[used], labelled.limits
        room = points.shape[1], _stamp(detector, held_out, request)
        feedback = tracking.started(adjusted, *errors, rule, thresholds.least, *room)

    # Sum the rows up, without the penalties for clusters and for `OTHER`
    if adaptation is not None or has_marks:
        plain = dataclasses.replace(detector, _adaptation=None, _others=None)
        unadapted = _take(_judged(plain, rows, held_out, is_placed)[0], used)
        scores, chosen = scores - chosen.scores.raw + unadapted.scores.raw, unadapted
    summary = profile.fit(method.output, chosen, scores, rule, detector._classes)

    calibration = Calibration(
        request,
        held_out.cells.known,
        split.sizes(held_out, used, rule.cell),
        learned,
        adjustments,
        thresholds,
        labelled,
        summary,
        feedback,
    )
    return calibration, others


def _stamp(detector: Detector, held_out: HeldOut, request: Request) -> np.ndarray:
    """A checksum of what a review's points and cells depend on."""
    known = held_out.cells.known
    found = zlib.crc32(
        repr((detector.method, request.per_class, request.amend)).encode()
    )
    for x in jax.tree.leaves((detector._training, known and known.ids)):
        found = zlib.crc32(to_host(x).tobytes(), found)
    return np.array([found], np.uint32)


def _asked(
    detector: Detector, rows: Rows, are_probabilities: bool | None, is_placed: bool
) -> tuple[Evaluation, jax.Array | None, jax.Array | None]:
    found, logs = judge(detector, rows), None
    if are_probabilities is not None:
        output, form = detector.method.output, np.array([are_probabilities])
        logs = beliefs.class_scores(output, found, rows.logits, form)
    return found, logs, scoring.points(detector, rows) if is_placed else None


def _judged(
    detector: Detector, rows: Rows, held_out: HeldOut, is_placed: bool
) -> tuple[Evaluation, Any, Any]:
    """On the host: the evaluation, any labels' log-probabilities, and any points."""
    form = None if held_out.labels is None else held_out.are_probabilities
    return jax.tree.map(to_host, path.answer(_asked, detector, rows, form, is_placed))


def _take(found: Evaluation, rows: np.ndarray) -> Evaluation:
    return jax.tree.map(lambda x: x[rows], found)


def _rule(
    detector: Detector,
    held_out: HeldOut,
    chosen: Evaluation,
    used: np.ndarray,
    request: Request,
) -> Rule:
    """For the rows that are `used`, whose evaluation is `chosen`."""
    method, cells = detector.method, held_out.cells.take(used)
    labelled = wrong = np.zeros(used.sum(), bool)
    if held_out.labels is not None:
        answers = method.output.answers(chosen.verdict.prediction)
        wrong = ~np.asarray(method.output.agrees(answers, held_out.labels[used]))
        labelled = held_out.labelled[used]
    cell = cells.of(np.asarray(chosen.predicted_class))
    tells_junk = chosen.scores.support is not None
    rejects_novel = tells_junk or (method.needs_layers and method.scores_novelty)
    return Rule(request, cells, cell, labelled, wrong, rejects_novel)


def _expected(detector: Detector, rows: Rows, found: Evaluation) -> Estimates:
    """A regressor's estimates of its errors' sizes, on the host."""
    own = rows.scale, rows.quantiles
    own = jax.tree.map(lambda x: checks.as_float32(to_host(x)), own)
    with jax.set_mesh(None):
        return jax.tree.map(np.asarray, estimates(detector, found, *own))
