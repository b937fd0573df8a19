"""What a detector with held-out labels believes of each outcome, and of its answer.

`trust` and `calibrated` take NumPy's arrays or JAX's.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.outputs import masked
from jaxuq._core.types import Array
from jaxuq._detector import probabilities
from jaxuq._detector.calibration.labels import ClassCalibration
from jaxuq._detector.evaluation import Evaluation
from jaxuq._kinds import Output


class Beliefs(NamedTuple):
    """Of rows that can be scored, if they are of a known class."""

    p_correct: Array  # [n]
    probabilities: Array  # [n, ..., outcomes], which outside the support are a guess's
    logs: Array  # [n, ..., outcomes], of the probabilities before that


def by_row(values: Array, like: Array) -> Array:
    """One value for each row, with the rank of `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def class_scores(
    output: Output, found: Evaluation, logits: Array, are_probabilities: Array
) -> jax.Array:
    """The method's log-probabilities or else the model's; uniform for invalid rows."""
    logits, raw, stated = jax.tree.map(
        lambda x: jnp.where(by_row(found.valid, x), x, 0),
        (output.canonical(logits), found.own_raw, found.scores.log_probabilities),
    )
    if (logs := output.log_probabilities(logits, raw, stated)) is not None:
        return logs
    return probabilities.log_probabilities(logits, are_probabilities)


def trust(labelled: ClassCalibration, found: Evaluation) -> Array:
    """How much the model's answer counts: 1 within the support, and less past it."""
    xp = found.valid.__array_namespace__()
    if labelled.doubt is None or found.scores.support is None:
        return xp.ones_like(found.scores.raw)
    return labelled.doubt.trust(xp.where(found.valid, found.scores.support, 0))


def calibrated(
    output: Output, labelled: ClassCalibration, found: Evaluation, logs: Array
) -> Beliefs:
    """From the `class_scores` of rows with this evaluation."""
    scaling, answers = labelled.scaling, output.answers(found.verdict.prediction)
    right = probabilities.p_correct(scaling, logs, answers, found.raw("errors"))
    possible = (~masked(logs)).astype(np.float32)
    if labelled.base_rates is not None:
        possible *= labelled.base_rates[None]
    guess = possible / possible.sum(-1, keepdims=True)
    chance = guess.max(-1).prod(tuple(range(1, guess.ndim - 1)))
    weight, xp = trust(labelled, found), logs.__array_namespace__()
    right = weight * right + (1 - weight) * xp.minimum(right, chance)
    logs = probabilities.tempered(logs, scaling.inverse_temperature)
    weight = by_row(weight, logs)
    return Beliefs(right, weight * xp.exp(logs) + (1 - weight) * guess, logs)
