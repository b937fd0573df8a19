"""From a calibrated detector's evaluation to what the learner reads, and back."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.types import Array
from jaxuq._detector import beliefs, probabilities
from jaxuq._detector.adjustments import others
from jaxuq._detector.calibration.labels import ClassCalibration
from jaxuq._detector.evaluation import Evaluation
from jaxuq._detector.feedback.histogram import Histogram
from jaxuq._detector.feedback.learner import WIDEST_LOG_ODDS, Evidence
from jaxuq._detector.feedback.record import Reading, unfamiliarity
from jaxuq._kinds import Output

_LEAST_PROBABILITY = 1e-7  # Saved detectors are scored with this.


def placed(points: Array, found: Evaluation) -> Array:
    """Points in the learner's space, whose last axis is how far out a row lies.

    Junk can fall among familiar rows in the method's space, and this sets it apart.
    """
    xp, support = points.__array_namespace__(), found.scores.support
    support = xp.zeros_like(found.own_raw) if support is None else support
    outside = xp.log1p(xp.where(found.valid, -support, 0).clip(0, 100))
    return xp.concat([others.on_sphere(points), outside[:, None]], axis=1)


def in_parts(logs: Array) -> Array:
    """Log-probabilities as `[n, parts, outcomes]`."""
    return logs if logs.ndim == 3 else logs[:, None]


def evidence(
    output: Output,
    labelled: ClassCalibration,
    usual_novelty: Histogram,
    found: Evaluation,
    logs: Array,
) -> Evidence:
    """From the rows' `class_scores`."""
    xp = logs.__array_namespace__()
    believed = beliefs.calibrated(output, labelled, found, logs)
    p = believed.p_correct.clip(_LEAST_PROBABILITY, 1 - 2 * _LEAST_PROBABILITY)
    doubted = in_parts(xp.log(believed.probabilities + _LEAST_PROBABILITY))
    answers = output.answers(found.verdict.prediction).astype(np.int32)
    novelty = xp.where(found.valid, found.raw("novelty"), 0)
    return Evidence(
        probabilities.log_softmax(doubted),
        in_parts(believed.logs),
        answers.reshape(-1, doubted.shape[1]),
        xp.log(p / (1 - p)).clip(-WIDEST_LOG_ODDS, WIDEST_LOG_ODDS),
        unfamiliarity(novelty, usual_novelty),
        xp.where(found.valid, found.likeness, 0),
    )


def reading(
    points: Array, said: Evidence, found: Evaluation, gain: Array | float
) -> Reading:
    """For a detector that takes `gain` from the score for a likeness of 1."""

    def finite(x: Array) -> jax.Array:
        return jnp.where(found.valid, x, 0)

    raw, novelty = finite(found.scores.raw), finite(found.raw("novelty"))
    flags = found.junk, found.novel
    where = placed(points, found)
    return Reading(where, said, raw, novelty, *flags, gain * said.likeness)
