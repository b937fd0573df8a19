"""Calibrated probabilities: of each class, and of the model's answer being right.

Log-probabilities are `[n, outcomes]`. Where an answer has several parts, such as a yes
or no for each label, they are `[n, parts, outcomes]`, and labels are `[n, parts]`.
What `calibrate` needs stays in NumPy if it is given that, so it compiles nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

from jaxuq._core import checks, outputs
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics import logistic
from jaxuq._numerics.newton import Prior

_PROBITS = np.linspace(-3, 3, 25, dtype=np.float32)  # Saved files depend on these.
_LARGEST_LOG_ODDS = 30
_TEMPERATURE_VALUES = 2**23  # The most logits that a temperature is fitted on.
_TEMPERATURE_PRIOR = 0.1  # The precision of its logarithm, for rows with no error.
# Few rows leave `p_correct` near the probability of the answer: mean and precision.
_PRIOR, _PRECISION = np.array([1.0, 0, 0]), np.array([4.0, 1, 1])
# A method's own probabilities hold what its score knows. A few errors could then only
# flatten the fit, which would overrate the doubtful rows that a shift brings.
_OWN_PRECISION = np.array([100.0, 100, 30])


@saved_as("calibration.Scaling")
class Scaling(NamedTuple):
    """Temperature scaling (Guo et al., 2017), then Platt scaling of two inputs."""

    inverse_temperature: Array  # [1]
    knots: Array  # [25], the quantiles of the misclassification score at `_PROBITS`
    coefficients: Array  # [3], of the answer's log-odds, that score's probit, and 1


def log_probabilities(logits: Array, are_probabilities: Array) -> jax.Array:
    """The log-softmax, or the logarithm if the model's output is a softmax already."""
    tiny = jnp.finfo(jnp.float32).tiny
    logs = jnp.where(logits > tiny, jnp.log(jnp.maximum(logits, tiny)), np.log(tiny))
    gaps = jnp.maximum(logits - logits.max(1, keepdims=True), outputs.MASKED)
    return jax.nn.log_softmax(jnp.where(are_probabilities[None], logs, gaps))


def _log_sum_exp(x: Array) -> Array:
    xp, peak = x.__array_namespace__(), x.max(-1, keepdims=True)
    return peak[..., 0] + xp.log(xp.exp(x - peak).sum(-1))


def log_softmax(logits: Array) -> Array:
    """Over the last axis."""
    gaps = logits - logits.max(-1, keepdims=True)
    return gaps - _log_sum_exp(gaps)[..., None]


def tempered(logs: Array, inverse_temperature: Array) -> Array:
    """Log-probabilities at another temperature."""
    return log_softmax(logs * inverse_temperature[0])


def log_odds(logs: Array, answers: Array) -> Array:
    """That every part of each of the `answers` is right, if they are independent."""
    xp, outcomes = logs.__array_namespace__(), np.arange(logs.shape[-1], dtype="i4")
    own = answers.astype("i4")[..., None] == outcomes.reshape(*[1] * answers.ndim, -1)
    others = _log_sum_exp(xp.where(own, outputs.MASKED, logs))
    odds = xp.where(own, logs, 0).sum(-1) - others
    odds = odds.clip(-_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS)
    if odds.ndim == 1:
        return odds
    return xp.maximum(logistic.joint_log_odds(odds), -_LARGEST_LOG_ODDS)


def fit_temperature(
    logs: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The inverse temperature of least log-loss, `[1]`, with `weights` for the rows."""
    chosen = np.flatnonzero(weights)
    chosen = chosen[:: 1 + len(chosen) * logs[:1].size // _TEMPERATURE_VALUES]
    known = labels[chosen] != checks.IGNORED
    logs, labels = logs[chosen][known], labels[chosen][known]
    rows, weights = np.arange(len(labels)), weights[chosen][known.nonzero()[0]]
    possible = ~outputs.masked(logs)[rows, labels]
    logs, true = logs[possible].astype(np.float64), logs[rows, labels][possible]
    if not len(logs):
        return np.ones(1, np.float32)

    def loss(log_inverse: float) -> float:
        inverse = np.exp(log_inverse)
        total = special.logsumexp(inverse * logs, 1) - inverse * true
        return weights[possible] @ total + _TEMPERATURE_PRIOR * log_inverse**2 / 2

    found = optimize.minimize_scalar(loss, bounds=(-12, 12), method="bounded")
    return np.exp([found.x]).astype(np.float32)


def _inputs(scaling: Scaling, logs: Array, predicted: Array, score: Array) -> Array:
    xp = logs.__array_namespace__()
    odds = log_odds(tempered(logs, scaling.inverse_temperature), predicted)
    # Scores are compared in units of their own range, which `interp` would not ignore.
    low, span = scaling.knots[0], scaling.knots[-1] - scaling.knots[0]
    span = xp.where(span > 0, span, 1)
    inside = xp.clip(score, low, scaling.knots[-1])
    probit = xp.interp((inside - low) / span, (scaling.knots - low) / span, _PROBITS)
    return xp.stack([odds, probit.astype(odds.dtype), xp.ones_like(odds)], axis=1)


def fit(
    logs: np.ndarray,
    predicted: np.ndarray,
    score: np.ndarray,
    labels: np.ndarray,
    correct: np.ndarray,
    weights: np.ndarray,
    *,
    own: bool,
) -> Scaling:
    """From held-out log-probabilities, answers, misclassification scores and labels.

    The first are the method's `own`, or else the model's. Rows count as `weights` say.
    """
    used = weights > 0
    knots = np.quantile(score[used], special.ndtr(_PROBITS)).astype(np.float32)
    scaling = Scaling(
        fit_temperature(logs, labels, weights), knots, _PRIOR.astype(np.float32)
    )
    x = np.asarray(_inputs(scaling, logs, predicted, score), np.float64)[used]
    correct = correct[used]
    # The parts of an answer are not independent, so their product needs correcting.
    precision = _OWN_PRECISION if own and labels.ndim == 1 else _PRECISION
    found = logistic.binary(x, correct, weights[used], Prior(_PRIOR, precision))
    return scaling._replace(coefficients=found)


def p_correct(scaling: Scaling, logs: Array, predicted: Array, score: Array) -> Array:
    """The probability that each `predicted` answer is right."""
    odds = (_inputs(scaling, logs, predicted, score) * scaling.coefficients[None]).sum(
        1
    )
    return special.expit(odds) if isinstance(odds, np.ndarray) else jax.nn.sigmoid(odds)
