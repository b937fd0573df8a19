"""Stacking: a softmax over a weighted sum of several classifiers' log-similarities."""

import numpy as np

from jaxuq._core import outputs
from jaxuq._core.types import Array
from jaxuq._numerics import logistic
from jaxuq._numerics.newton import Prior

LOWEST_LOGIT = -80  # Below a row's largest. Masked classes are raised to it.
# The precision of a coefficient's prior, with its measure scaled by its margin.
_PRECISION, _REFIT_PRECISION = 0.3, 5.0
_LEAST_MARGIN = 0.01


def logits_of(output: Array, are_probabilities: Array) -> Array:
    """A model's output, or its logarithm if the model ends in a softmax."""
    xp = output.__array_namespace__()
    logs = xp.log(xp.maximum(output, np.finfo(np.float32).tiny))
    return xp.where(are_probabilities[None], logs, output)


def with_logits(squared: Array, logits: Array, lowest: Array | float) -> Array:
    """The stack's inputs, `[n, measures, classes]`: −log distances, then the logits.

    Each row's largest logit is subtracted, and no logit falls below `lowest`.
    """
    xp = squared.__array_namespace__()
    gaps = xp.maximum(logits - logits.max(1, keepdims=True), lowest)
    return xp.concat([-xp.log(squared), gaps[:, None]], axis=1)


def stacked(coefficients: Array, measures: Array) -> Array:
    """The stacked classifier's logits, `[n, classes]`."""
    return (coefficients[None, :, None] * measures).sum(1)


def log_odds(logits: Array, answers: Array) -> Array:
    """The log-odds of each row's answer against all other classes, `[n]`."""
    xp = logits.__array_namespace__()
    own = answers[:, None] == xp.arange(logits.shape[1])[None]
    rivals = xp.where(own, outputs.MASKED, logits)
    best = rivals.max(1)
    lead = xp.where(own, logits, 0).sum(1) - best
    return lead - xp.log(xp.exp(rivals - best[:, None]).sum(1))


def margins(measures: Array, weights: np.ndarray) -> np.ndarray:
    """Each measure's mean gap between its best two classes, which is its unit."""
    gaps = np.ptp(np.sort(measures)[..., -2:], axis=2)
    return np.asarray(np.average(gaps, 0, weights) + _LEAST_MARGIN, np.float32)


def fit(measures: Array, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Non-negative coefficients, under a ridge that ignores the measures' units."""
    precisions = _PRECISION * np.square(margins(measures, weights))
    prior = Prior(0 * precisions, precisions, nonnegative=True)
    return logistic.multinomial(measures, labels, weights, prior)


def refit(
    measures: Array,
    labels: Array,
    possible: Array,
    prior: Array,
    threshold: Array,
    units: Array,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Refits the coefficients to held-out rows, with the first fit's as their prior.

    Args:
      measures: From `with_logits`.
      labels: The true classes, `[n]`.
      possible: `[n, classes]`. No coefficient can explain a label that was ruled out
        or never seen, so its row is ignored.
      prior: The coefficients so far.
      threshold: Of their log-odds, `[1]`.
      units: The measures' `margins`.

    Returns:
      The coefficients, the threshold that takes the old one's place, and by how much
      the log-odds have stretched. Few rows estimate these far better than a quantile.
    """
    labels, prior = np.asarray(labels), np.asarray(prior)
    weights = np.asarray(possible)[np.arange(len(labels)), labels].astype(np.float32)
    leaning = Prior(prior, _REFIT_PRECISION * np.square(units), nonnegative=True)
    found = logistic.multinomial(measures, labels, weights, leaning)
    answers = measures[:, -1].argmax(1)
    before, after = (log_odds(stacked(x, measures), answers) for x in (prior, found))
    stretch = np.asarray((after.std() + _LEAST_MARGIN) / (before.std() + _LEAST_MARGIN))
    return (
        found,
        np.asarray(after.mean() + stretch * (threshold - before.mean())),
        stretch,
    )
