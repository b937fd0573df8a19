"""The novelty score: is the input of a class never seen?

It is named for the question that it answers. Like every score it is higher for more
trust, so a novel row has a low one.
"""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._data.reservoir import Sample
from jaxuq._methods.distances import stacking
from jaxuq._methods.distances.geometry import Distances
from jaxuq._methods.shared import validation
from jaxuq._numerics import weighted

_SPREAD = 1.5  # The score's standard deviation, so that it reads roughly as log-odds.
# The weights of the `_terms`, where classes lie apart and where they overlap.
_APART, _OVERLAPPING = np.array([[1, 0.3, 0.1, 0, 0], [0.2, 0.7, 1, 0.2, 0.35]])
_HALF_OVERLAP = 0.06  # The patches' error rate at which both count alike.
_FEW_CLASSES_WEIGHT = 48  # The last term's weight gains this over (classes − 1)³.
_LAYER_POWER, _LEAST_RATE = 4, 0.01  # A layer weighs (its error rate + 0.01)⁻⁴.
_CLASS_CENTRING, _PRIOR_ROWS = 0.5, 5
_LEAST_SPREAD = 0.01


class Evidence(NamedTuple):
    """What the novelty score reads of some rows."""

    distances: Distances
    measures: Array  # From `stacking.with_logits`
    outlying: Array  # From `support.outlyingness`


@saved_as("distances.NearestClass")
class Novelty(NamedTuple):
    """The score is `terms · gains`, less the threshold of the nearest class."""

    coefficients: Array  # [2 + layers], of the stack, before any held-out labels
    layer_weights: Array  # [layers], in the relative Mahalanobis distance
    lowest_logit: Array  # [1], as in `stacking.with_logits`
    gains: Array  # [5]
    thresholds: Array  # [classes]

    def score(self, rows: Evidence) -> Array:
        """Low for novel rows, and above 0 for 95% of right answers."""
        terms = _terms(rows, self.coefficients, self.layer_weights, self.lowest_logit)
        xp, nearest = terms.__array_namespace__(), rows.measures[:, 0].argmax(1)
        return (terms * self.gains[None]).sum(1) - xp.take(self.thresholds, nearest)


def _energy(gaps: Array, lowest: Array) -> Array:
    """The logits' log-sum-exp (Liu et al., 2020), above their mean.

    That is the same for log-probabilities. Logits fade out of the mean as they near
    those of masked classes.
    """
    xp = gaps.__array_namespace__()
    shown = xp.minimum(2 * (1 - gaps / lowest[None]), 1)
    return xp.log(xp.exp(gaps).sum(1)) - (gaps * shown).sum(1) / shown.sum(1)


def _relative(distances: Distances) -> Array:
    """Each layer's relative Mahalanobis distance, negated (Ren et al., 2021).

    With few rows the classes' covariance is shrunk, and that of all rows is not. A far
    row would then seem nearer to a class than to all, so the mean over classes caps it.
    """
    to_classes = distances.to_classes[:, 1:]
    xp = to_classes.__array_namespace__()
    return xp.minimum(distances.to_all, to_classes.mean(2)) - to_classes.min(2)


def _terms(
    rows: Evidence, coefficients: Array, layer_weights: Array, lowest_logit: Array
) -> Array:
    """Five measures of belonging to some known class, `[n, 5]`, higher if familiar."""
    distances, measures, outlying = rows
    second = stacking.stacked(coefficients, measures)
    found = [
        measures[:, 0].max(1),  # Of the nearest patch
        stacking.log_odds(second, second.argmax(1)),
        (_relative(distances) * layer_weights[None]).sum(1),
        _energy(measures[:, -1], lowest_logit),
        -outlying[:, 0].mean(1),  # The plain Mahalanobis distance
    ]
    return measures.__array_namespace__().stack(found, axis=1)


def _weights(error_rate: float, classes: int) -> np.ndarray:
    """The weights of the standardised `_terms`, given the nearest patch's error rate.

    If the known classes lie apart, a new one lies apart from them too, which the
    patches show. If they overlap, it lies among them, and shows only by belonging to
    none more than to all. Beside very few classes it lies far from all of them.
    """
    overlap = error_rate**2 / (error_rate**2 + _HALF_OVERLAP**2)
    weights = _APART + overlap * (_OVERLAPPING - _APART)
    weights[-1] += _FEW_CLASSES_WEIGHT / max(classes - 1, 1) ** 3
    return weights


def fit(
    rows: Evidence, aside: Sample, right: np.ndarray, coefficients: np.ndarray
) -> Novelty:
    """Fits the score to the validation rows. Those answered `right` set its scale.

    A layer counts for more, the better its Gaussians classify. Each class's terms
    are centred half way to their own mean, so a rare or varied class looks less new.
    Centred all the way, a varied class would hide the new rows beside it.
    """
    answers = np.asarray(rows.distances.to_classes).argmin(2)
    rates = weighted.mean(answers != aside.labels[:, None], aside.weights)
    of_layers = rates[1:] + _LEAST_RATE
    layer_weights = ((of_layers.min() / of_layers) ** _LAYER_POWER).astype(np.float32)

    reading = coefficients, layer_weights, np.array([stacking.LOWEST_LOGIT], np.float32)
    terms = np.asarray(_terms(rows, *reading))[right]
    nearest, weights = answers[right, 0], aside.weights[right]
    members = np.eye(rows.measures.shape[2], dtype=np.float32)[nearest]
    overall = weighted.mean(terms, weights)
    shifts = members.T @ (terms - overall) / (members.sum(0)[:, None] + _PRIOR_ROWS)
    centres = overall + _CLASS_CENTRING * shifts
    centred = terms - centres[nearest]
    spreads = weighted.std(centred, weights) + _LEAST_SPREAD
    gains = (_weights(rates[0], len(np.unique(nearest))) / spreads).astype(np.float32)
    gains *= _SPREAD / (weighted.std(centred @ gains, weights) + _LEAST_SPREAD)
    threshold = validation.threshold(centred @ gains, weights)
    return Novelty(*reading, gains, centres @ gains + threshold)
