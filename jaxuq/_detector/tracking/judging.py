"""A regressor's evaluation and intervals, corrected by what `update` has learnt."""

import jax
import jax.numpy as jnp

from jaxuq._core.types import Array
from jaxuq._detector.detector import Detector
from jaxuq._detector.evaluation import Evaluation, Verdict
from jaxuq._detector.feedback.reading import placed
from jaxuq._detector.tracking import learner
from jaxuq._detector.tracking.learner import Evidence
from jaxuq._detector.tracking.record import Issued, Tracking
from jaxuq._methods.protocol import with_raw
from jaxuq._numerics.blockwise import map_blocks

_BLOCK = 512
# Rows less far below the threshold are the familiar rows' own tail, and proofs of those
# would accept more than `keep`.
_MARGIN = 0.4


def _tracking(detector: Detector) -> Tracking:
    assert detector._calibration is not None
    assert isinstance(detector._calibration.feedback, Tracking)
    return detector._calibration.feedback


def _cell(detector: Detector, found: Evaluation, groups: Array | None) -> jax.Array:
    assert detector._calibration is not None
    return detector._calibration.cell(groups, found.predicted_class)


def evidence(
    tracking: Tracking,
    found: Evaluation,
    points: Array,
    cell: Array,
    sizes: Array | None = None,
) -> Evidence:
    """Of rows that were judged as calibrated. An unknown group takes the last cell."""
    cell, points = cell.clip(max=len(tracking.highest) - 1), placed(points, found)
    where = tracking.learner.placed(points, cell)
    experts = map_blocks(tracking.learner.memory.predict, where, _BLOCK)
    predictions = jnp.where(found.valid[:, None], found.verdict.prediction, 0)
    return Evidence(cell, points, predictions, experts, sizes)


def _corrected(
    detector: Detector, found: Evaluation, rows: Evidence, cell: Array
) -> Evaluation:
    """A proven row scores as a familiar one. The threshold that follows `keep` does not
    apply to junk or to a stopped cluster, which do not count for it.
    """
    assert detector._calibration is not None
    tracking, valid, scores = _tracking(detector), found.valid, found.scores
    proven: Array = jnp.zeros_like(scores.raw)
    if tracking.proofs is not None:
        proven = map_blocks(tracking.proofs.proven, rows.points, _BLOCK)
    junk, novel = (x & (proven < 0.5) for x in (found.junk, found.novel))
    median = tracking.scores.centre + tracking.scores.unit
    lifted = valid & ~novel & (proven > 0)
    raw = scores.raw + proven * (median - jnp.where(lifted, scores.raw, median)).clip(0)
    scores = jax.tree.map(
        lambda new, old: new if new is old else jnp.where(lifted, new, old),
        with_raw(detector.method, scores, raw),
        scores,
    )
    calibrated, least = (
        jnp.take(x, cell, fill_value=jnp.inf)
        for x in (tracking.highest, detector._calibration.thresholds.least)
    )
    accepted = valid & (raw >= jnp.where(novel, calibrated, least))

    prediction = found.verdict.prediction
    if detector._amends:
        own = learner.centres(tracking.learner, rows)
        if tracking.limits is not None:
            own = own.clip(tracking.limits[None, :, 0], tracking.limits[None, :, 1])
        is_known = valid & (cell < len(tracking.highest))
        prediction = jnp.where(is_known[:, None], own, prediction)
    verdict = Verdict(prediction, scores.score, accepted)
    return found._replace(verdict=verdict, scores=scores, junk=junk, novel=novel)


@jax.jit  # Every question shares one trace.
def followed(
    detector: Detector, found: Evaluation, points: Array, groups: Array | None
) -> Evaluation:
    """`found` itself, at no cost, until the detector has had a target."""
    tracking, cell = _tracking(detector), _cell(detector, found, groups)

    def learnt() -> Evaluation:
        return _corrected(
            detector, found, evidence(tracking, found, points, cell), cell
        )

    return jax.lax.cond(tracking.seen > 0, learnt, lambda: found)


def issued(
    detector: Detector,
    found: Evaluation,
    points: Array,
    groups: Array | None,
    sizes: Array,
) -> tuple[Evaluation, Issued]:
    """As `followed`, with what `update` needs of rows with these calibrated `sizes`."""
    tracking = _tracking(detector)
    rows = evidence(tracking, found, points, _cell(detector, found, groups), sizes)
    now = followed(detector, found, points, groups)
    limit = tracking.highest[rows.cell] - _MARGIN * tracking.scores.unit
    return now, Issued(
        rows,
        learner.centres(tracking.learner, rows),
        learner.sizes(tracking.learner, rows),
        now.verdict.prediction,
        now.scores.raw,
        now.novel,
        found.scores.raw < limit,
    )
