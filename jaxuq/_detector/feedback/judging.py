"""A classifier's evaluation, corrected by what `update` has learnt."""

import jax
import jax.numpy as jnp

from jaxuq._core.types import Array
from jaxuq._detector import beliefs
from jaxuq._detector.calibration.labels import ClassCalibration
from jaxuq._detector.detector import Detector
from jaxuq._detector.evaluation import Evaluation, Learnt, Verdict
from jaxuq._detector.feedback import learner, reading, record
from jaxuq._detector.feedback.record import Feedback, Reading
from jaxuq._methods.protocol import with_raw
from jaxuq._numerics.blockwise import map_blocks

_BLOCK = 512


def _parts(detector: Detector) -> tuple[ClassCalibration, Feedback]:
    calibration = detector._calibration
    assert calibration is not None
    assert isinstance(calibration.labelled, ClassCalibration)
    assert isinstance(calibration.feedback, Feedback)
    return calibration.labelled, calibration.feedback


def read(
    detector: Detector, found: Evaluation, logits: Array, points: Array
) -> tuple[Reading, Array]:
    """What the learner reads of rows that were judged as calibrated, and its experts'
    predictions for them.
    """
    (labelled, feedback), output = _parts(detector), detector.method.output
    logs = beliefs.class_scores(output, found, logits, labelled.are_probabilities)
    said = reading.evidence(output, labelled, feedback.recent.novelty, found, logs)
    gain = 0.0 if detector._others is None else detector._others.gain
    rows = reading.reading(points, said, found, gain)
    return rows, map_blocks(feedback.learner.memory.predict, rows.points, _BLOCK)


def corrected(
    detector: Detector,
    found: Evaluation,
    rows: Reading,
    experts: Array,
    groups: Array | None,
) -> Evaluation:
    """The evaluation of a detector that has had labels."""
    method, calibration = detector.method, detector._calibration
    assert calibration is not None
    feedback, valid, scores = _parts(detector)[1], found.valid, found.scores
    said = learner.opinion(feedback.learner, rows.evidence, experts, detector._amends)
    now = record.rescored(feedback.recent, rows, said)
    logs = said.logs if method.output.has_parts else said.logs[:, 0]

    prediction, predicted_class = found.verdict.prediction, found.predicted_class
    if detector._amends:
        logits = method.output.as_logits(logs)
        own = method.output.predict(logits).astype(prediction.dtype)
        prediction = jnp.where(beliefs.by_row(valid, own), own, prediction)
        own_class = method.output.classify(jnp.asarray(logits))
        predicted_class = jnp.where(valid, own_class, predicted_class)

    def limit(of_cells: Array) -> jax.Array:
        cell = calibration.cell(groups, predicted_class)
        return jnp.take(of_cells, cell, fill_value=jnp.inf)

    accepted = now.raw >= limit(calibration.thresholds.least)
    accepted &= (said.odds >= limit(feedback.limits.odds)) & ~now.junk
    accepted = valid & (accepted | (rows.raw >= limit(feedback.limits.standing)))

    mended = with_raw(method, scores, jnp.asarray(now.raw))._replace(
        errors=None if scores.errors is None else scores.errors + now.gain,
        novelty=None if scores.novelty is None else jnp.asarray(now.novelty),
    )
    mended = jax.tree.map(
        lambda new, old: jnp.where(beliefs.by_row(valid, new), new, old), mended, scores
    )
    return found._replace(
        verdict=Verdict(prediction, mended.score, accepted),
        scores=mended,
        predicted_class=predicted_class,
        junk=now.junk,
        novel=now.novel,
        usual=found.usual | (now.novelty >= limit(feedback.limits.novelty)),
        learnt=Learnt(jax.nn.sigmoid(said.odds), jnp.asarray(logs)),
    )


@jax.jit  # Every question shares one trace.
def followed(
    detector: Detector,
    found: Evaluation,
    logits: Array,
    points: Array,
    groups: Array | None,
) -> Evaluation:
    """`found` itself, at no cost, until the detector has had a label."""

    def unchanged() -> Evaluation:
        output, columns = detector.method.output, logits.shape[1]
        axes = *[columns] * output.has_parts, output.outcomes(columns)
        logs = jnp.zeros((*found.valid.shape, *axes), jnp.float32)
        return found._replace(learnt=Learnt(jnp.zeros_like(found.own_raw), logs))

    def learnt() -> Evaluation:
        return corrected(
            detector, found, *read(detector, found, logits, points), groups
        )

    return jax.lax.cond(_parts(detector)[1].seen > 0, learnt, unchanged)
