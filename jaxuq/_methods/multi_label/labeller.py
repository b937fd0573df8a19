"""A second opinion on each label from the layers, and its stack with the model's."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxuq._core.checks import IGNORED
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, Array
from jaxuq._data.reservoir import Sample
from jaxuq._kinds.multi_label import WIDEST_LOGIT
from jaxuq._methods.distances.geometry import Space
from jaxuq._numerics import logistic, nystrom
from jaxuq._numerics.blockwise import map_host_blocks
from jaxuq._numerics.newton import Prior
from jaxuq._numerics.nystrom import Regressor

_SPREAD = 0.5  # The mean squared length of a row, in units of the kernel's bandwidth.
_SOFTNESS, _FLOOR = 0.05, 0.01  # With which an estimate is kept between 0 and 1.
_USUAL_YES, _LEAST_YES, _PRIOR_ROWS = 0.8, 0.05, 2  # Of estimates for a true label.
_SHARE, _HALF_SHARE_ROWS = 0.8, 5  # Of this opinion; rows that have the label.
_MOST_CELLS = 2**16  # Of each outcome, that a logistic regression is fitted on.
_PRECISION, _REFIT_PRECISION = 1.0, 20.0


@saved_as("multi_label.Labeller")
class Labeller(NamedTuple):
    """Kernel ridge regression of the labels, and the log-odds of its estimates.

    The ridge shrinks a rare label's estimates most. So each is read twice, as it is and
    with a gain that undoes this, and Platt scaling weighs the two.
    """

    scales: Array  # [Σ axes], of the layers' coordinates
    regressor: Regressor
    gains: Array  # [labels, 2]
    softness: Array  # [2], the `_SOFTNESS` and the `_FLOOR`
    platt: Array  # [3], two slopes and a bias
    shares: Array  # [labels], of this opinion beside the model's


class Opinions(NamedTuple):
    """The parts of the labeller and of the model in each label's log-odds."""

    parts: Array  # [n, labels, 2]

    def stacked(self, coefficients: Array) -> Array:
        """The log-odds, `[n, labels]`, for two slopes and a bias."""
        return _linear(coefficients, self.parts).clip(-WIDEST_LOGIT, WIDEST_LOGIT)

    def refit(self, coefficients: Array, labels: Array) -> np.ndarray:
        """Refits the coefficients to held-out rows, with these as their prior."""
        weights = np.ones(len(labels))
        return _logistic(self.parts, labels, weights, coefficients, _REFIT_PRECISION)


def _linear(coefficients: Array, x: Array) -> Array:
    return (x * coefficients[None, None, :-1]).sum(2) + coefficients[-1]


def _logistic(
    inputs: Array, labels: Array, weights: np.ndarray, prior: Array, precision: float
) -> np.ndarray:
    """One logistic regression for all labels: slopes, none negative, and then a bias.

    Args:
      inputs: `[n, labels, slopes]`.
      labels: `[n, labels]`.
      weights: How many rows each counts as, `[n]`.
      prior: The coefficients to lean towards.
      precision: How hard to lean.
    """
    random, chosen, counts = np.random.default_rng(0), [], []
    for outcome in (0, 1):
        cells = np.argwhere(np.asarray(labels) == outcome)
        some = cells[random.permutation(len(cells))[:_MOST_CELLS]]
        chosen.append(some)
        counts.append(weights[some[:, 0]] * len(cells) / max(len(some), 1))
    where = tuple(np.vstack(chosen).T)
    x = np.asarray(inputs)[where]
    x = np.hstack([x, np.tile([1, -1], (len(x), 1))])  # The bias has either sign.
    centre = np.append(prior[:-1], np.maximum([prior[-1], -prior[-1]], 0))
    leaning = Prior(centre, np.full(len(centre), precision), nonnegative=True)
    outcomes = np.asarray(labels)[where]
    found = logistic.binary(x, outcomes, np.concatenate(counts), leaning)
    return np.append(found[:-2], found[-2] - found[-1])


def _scales(space: Space) -> np.ndarray:
    """Scales that half whiten each layer, and give all layers equal weight."""
    deviations = [np.sqrt(x.principal.variances) for x in space.layers.values()]
    gains = np.concatenate([1 / (x * x.sum()) for x in deviations])
    return np.sqrt(_SPREAD * gains / len(deviations), dtype=np.float32)


def _gains(estimates: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """1, and what takes each label's estimates to `_USUAL_YES` where it is true."""
    totals, counts = estimates.sum(0, where=labels == 1), (labels == 1).sum(0)
    overall = np.sum(totals / counts.clip(1)) / max(np.count_nonzero(counts), 1)
    means = (totals + _PRIOR_ROWS * overall) / (counts + _PRIOR_ROWS)
    gains = _USUAL_YES / means.clip(_LEAST_YES)
    return np.stack([np.ones_like(gains), gains], 1).astype(np.float32)


def _readings(estimates: Array, gains: Array, softness: Array) -> Array:
    """Log-odds, `[n, labels, 2]`, of estimates that may lie outside 0 to 1."""
    xp, p = estimates.__array_namespace__(), estimates[..., None] * gains[None]
    yes, no = (xp.logaddexp(0, x / softness[0]) + softness[1] for x in (p, 1 - p))
    return xp.log(yes / no)


def _opinions(labeller: Labeller, estimates: Array, logits: Array) -> Opinions:
    xp, shares = estimates.__array_namespace__(), labeller.shares[None]
    readings = _readings(estimates, labeller.gains, labeller.softness)
    own = _linear(labeller.platt, readings)
    models = xp.clip(logits, -WIDEST_LOGIT, WIDEST_LOGIT)
    return Opinions(xp.stack([shares * own, (1 - shares) * models], 2))


def points(space: Space, scales: Array, layers: Mapping[str, Array]) -> Array:
    """The rows where the regression compares them, in units of its bandwidth."""
    return space.coordinates(layers) * scales[None]


def opinions(space: Space, labeller: Labeller, rows: Activations) -> Opinions:
    """Each label's log-odds by the labeller and by the model, in NumPy or JAX."""
    found = points(space, labeller.scales, rows.layers)
    return _opinions(labeller, nystrom.predict(labeller.regressor, found), rows.logits)


def fit(
    space: Space, sample: Sample, sets: list[np.ndarray], landmarks: np.ndarray
) -> tuple[Labeller, Sample, Opinions]:
    """The labeller, the rows of the `sets`, and its opinions with those left out.

    The model has seen these rows, so they cannot tell how far to trust its logits. The
    labeller counts for more, the more rows it had with a label and without.
    """
    scales, weights = _scales(space), sample.weights / sample.weights.mean()
    rows, labels = sample.activations, sample.labels
    x = np.asarray(
        map_host_blocks(functools.partial(points, space, scales), rows.layers)
    )
    # The model's belief stands in for a label that is not known.
    targets = np.where(labels == IGNORED, special.expit(rows.logits), labels)
    regressor, estimates = nystrom.fit(x, targets, weights, x[landmarks], sets)

    aside = sample.take(np.concatenate([*map(np.flatnonzero, sets)]))
    gains = _gains(estimates, aside.labels)
    softness = np.array([_SOFTNESS, _FLOOR], np.float32)
    readings, prior = _readings(estimates, gains, softness), np.array([1, 1, 0])
    weights = aside.weights / aside.weights.mean()
    platt = _logistic(readings, aside.labels, weights, prior, _PRECISION)
    counts = np.minimum((labels == 0).sum(0), (labels == 1).sum(0))
    shares = (_SHARE * counts / (counts + _HALF_SHARE_ROWS)).astype(np.float32)
    fitted = Labeller(scales, regressor, gains, softness, platt, shares)
    return fitted, aside, _opinions(fitted, estimates, aside.activations.logits)
