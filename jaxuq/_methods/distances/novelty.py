"""Evidence that a row is of a class never seen, and that it is junk."""

from typing import NamedTuple

import numpy as np
from scipy import special

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._methods.distances import stacking
from jaxuq._methods.distances.geometry import Distances
from jaxuq._methods.shared import validation
from jaxuq._numerics import weighted

_LEAST_SPREAD = 0.01
_LEARNT = 5  # The first of the `terms` have learnt weights, which lean to equal ones.
_PRIOR, _PRECISION = 0.4, 0.5  # The second is for each row.
_LOGIT_WEIGHT = 0.15
_MAHALANOBIS_WEIGHT = 16  # With two classes. It falls as the square of the rivals.
_LOG_ODDS_A_SPREAD = 1.5
_JUNK_LEVEL = 0.01  # The share of familiar rows that may be taken for junk.
_BULK = 0.1, 0.97  # Levels between which training rows are taken to be no junk.

_LEFTOVER_WEIGHT = 0.5  # Saved detectors are scored with this, so it never changes.


@saved_as("distances.Novelty")
class Novelty(NamedTuple):
    """The novelty score is `(terms − centres) · gains − threshold`."""

    coefficients: Array  # [3 + layers], of the stack, before any held-out labels
    centres: Array  # [6 + layers]
    gains: Array  # [6 + layers]
    threshold: Array  # [1]


@saved_as("distances.Support")
class Support(NamedTuple):
    """Standardises each layer's `outlyingness`. Junk is past the `limit` in any."""

    centres: Array  # [3, layers]
    spreads: Array  # [3, layers]
    limit: Array  # [1]


def terms(distances: Distances, logits: Array, coefficients: Array) -> Array:
    """Signs of a familiar class, `[n, 6 + layers]`, whatever the model's answer."""
    xp = logits.__array_namespace__()
    to_classes, to_all, leftover, _ = distances
    nearest = to_classes.min(2)
    patch, gaussian, by_layer = nearest[:, 0], nearest[:, 1], nearest[:, 2:]
    second = stacking.stacked(coefficients, stacking.with_logits(to_classes, logits))
    found = [
        -xp.log(patch + _LEFTOVER_WEIGHT * leftover[:, 0]),
        xp.log(to_all[:, 0] / gaussian),  # Relative Mahalanobis, as a ratio
        (to_all[:, 1:] - by_layer).sum(1),  # And as a difference, over all layers
        stacking.log_odds(second, second.argmax(1)),
        -xp.log(gaussian),
        logits.max(1),
    ]
    mahalanobis = -xp.log(by_layer + leftover[:, 1:])
    return xp.concat([xp.stack(found, axis=1), mahalanobis], axis=1)


def score(novelty: Novelty, distances: Distances, logits: Array) -> Array:
    """Roughly the log-odds of a familiar class."""
    centred = terms(distances, logits, novelty.coefficients) - novelty.centres[None]
    return (centred * novelty.gains[None]).sum(1) - novelty.threshold


def _hidden(
    distances: Distances, logits: np.ndarray, labels: np.ndarray
) -> tuple[Distances, np.ndarray]:
    """As if each row's class were unknown: it becomes the farthest and least likely."""
    own = labels[:, None] == np.arange(logits.shape[1])
    squared = np.asarray(distances.to_classes)
    squared = np.where(own[:, None], squared.max(2, keepdims=True), squared)
    logits = np.where(own, logits.min(1, keepdims=True), logits)
    return distances._replace(to_classes=squared), logits


def _telling_apart(
    familiar: np.ndarray, novel: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The slopes of a logistic regression, of which none is negative."""
    rows = np.vstack([familiar, novel])
    # The intercept may have either sign, so it is the difference of two.
    rows = np.column_stack([rows, np.ones(len(rows)), -np.ones(len(rows))])
    slopes = stacking.most_probable(
        np.stack([rows, 0 * rows], 2),
        np.repeat([0, 1], len(familiar)),
        np.tile(weights, 2),
        np.repeat([_PRIOR, 0], [_LEARNT, 2]),
        weights.sum() * np.repeat([_PRECISION, 1e-5], [_LEARNT, 2]),
    )
    return slopes[:-2]


def fit(
    distances: Distances,
    logits: np.ndarray,
    coefficients: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
) -> Novelty:
    """Weighs the `terms` by how they tell these rows from the same with a hidden class.

    Hiding cannot teach the last weights. The model was trained to keep the other logits
    low, so the largest one left would look too telling. And a new class lies between
    known ones only if they are many: with few, its plain distance from them matters.
    """
    familiar = np.asarray(terms(distances, logits, coefficients))
    novel = terms(*_hidden(distances, logits, labels), coefficients)
    centres = weighted.mean(familiar, weights)
    spreads = weighted.std(familiar, weights) + np.float32(_LEAST_SPREAD)
    # The largest log-probability hardly varies on rows that the model has learnt.
    least = stacking.margins(logits[:, None], weights)[0] / 4
    spreads[_LEARNT] = max(spreads[_LEARNT], least)
    familiar, novel = ((x - centres) / spreads for x in (familiar, novel))

    def standardised(mix: np.ndarray) -> np.ndarray:
        return mix / (weighted.std(familiar @ mix, weights) + _LEAST_SPREAD)

    learnt, plain = np.zeros((2, len(centres)))
    learnt[:_LEARNT] = _telling_apart(
        familiar[:, :_LEARNT], novel[:, :_LEARNT], weights
    )
    plain[_LEARNT + 1 :] = 1
    rivals = max(len(np.unique(labels)) - 1, 1)
    mix = standardised(learnt) + standardised(plain) * _MAHALANOBIS_WEIGHT / rivals**2
    mix[_LEARNT] = _LOGIT_WEIGHT
    mix = (_LOG_ODDS_A_SPREAD * standardised(mix)).astype(np.float32)
    right = logits.argmax(1) == labels
    threshold = validation.threshold(familiar[right] @ mix, weights[right])
    return Novelty(coefficients, centres, mix / spreads, threshold)


def outlyingness(distances: Distances, answers: Array) -> Array:
    """Log Mahalanobis distances, `[n, 3, layers]`.

    They are to the nearest class, the same at the row's own length, and to its answer.
    """
    xp, leftover = answers.__array_namespace__(), distances.leftover[:, 1:]
    own = answers[:, None] == xp.arange(distances.to_classes.shape[2])[None]
    squared = distances.to_classes[:, 2:] + leftover[..., None]
    nearest = xp.log(squared.min(2))
    to_answer = xp.log(xp.where(own[:, None], squared, 0).sum(2))
    return xp.stack([nearest, nearest + 2 * distances.log_lengths, to_answer], axis=1)


def deviations(support: Support, outlying: Array) -> Array:
    """The `outlyingness`, in standard deviations."""
    return (outlying - support.centres[None]) / support.spreads[None]


def slack(support: Support, outlying: Array) -> Array:
    """How many standard deviations each row is within the support, `[n]`."""
    return support.limit - deviations(support, outlying)[:, :2].max((1, 2))


def fit_support(outlying: Array, labels: np.ndarray, weights: np.ndarray) -> Support:
    """A class counts as one of its rows does, or a small class could fill the tail.

    Junk among the training rows must not widen the support, so the extremes are clipped
    and the limit is capped. Few rows say little of a tail: Student's t is its floor.
    """
    weights = weights / np.bincount(labels)[labels]
    ends = np.apply_along_axis(weighted.quantile, 0, outlying, _BULK, weights)
    bulk = np.clip(outlying, *ends)
    spreads = weighted.std(bulk, weights) + np.float32(2 * _LEAST_SPREAD)
    support = Support(weighted.mean(bulk, weights), spreads, np.zeros(1, np.float32))
    levels = 0.5, _BULK[1], 1 - _JUNK_LEVEL
    median, high, limit = weighted.quantile(-slack(support, outlying), levels, weights)
    least = special.stdtrit(len(labels) - 1, 1 - _JUNK_LEVEL / 2)
    limit = max(min(limit, 2 * high - median), least)
    return support._replace(limit=np.array([limit], np.float32))
