"""The recommended method: is the answer wrong, is the input new, what else fits?"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import outputs, tasks
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, Array, PyTree
from jaxuq._data import reservoir
from jaxuq._data.reservoir import Sample
from jaxuq._data.stream import Stream
from jaxuq._methods.distances import geometry, layers, pooling
from jaxuq._methods.distances.geometry import Geometry
from jaxuq._methods.distances.layers import Features
from jaxuq._methods.protocol import Scores
from jaxuq._methods.registry import register_method
from jaxuq._methods.shared import settings, validation
from jaxuq._methods.shared.by_class import FEWEST_ROWS, ByClass
from jaxuq._numerics import weighted

_LEARN_PRECISION = 5.0
_LEAST_SPREAD = 0.01
# The mix of the three standardised typicalities, and of the standardised log-odds.
# The plain Mahalanobis distance helps only where each class has its own covariance.
_NOVELTY, _BOTH_WITH_OWN_COVARIANCES = (1, 0.6, 0), (1, 1, 2.5)
_BOTH_ERRORS = 3


@saved_as("distances.Pool")
class Pool(NamedTuple):
    """The classifier of the distances and logits. Held-out labels refit this alone."""

    coefficients: Array  # [2 layers + 1]: patches and Gaussian by layer, then logits
    threshold: Array  # [1], of the log-odds
    gain: Array  # [1], of the log-odds in the joint score


@saved_as("distances.Blend")
class Blend(NamedTuple):
    """A score's linear part in the typicalities."""

    gains: Array  # [3]
    threshold: Array  # [1]


@saved_as("distances.State")
class State(NamedTuple):
    """Arrays over layers follow the sorted names in `geometry`."""

    counts: Array  # [classes], correctly classified rows in the sample
    present: Array  # [classes], whether it has any rows
    are_probabilities: Array  # [1], whether the model ends in a softmax
    geometry: dict[str, Geometry]
    shares: dict[str, Array]  # [1] for each layer, and 0 if it is not in `geometry`
    centres: Array  # [layers, 3], the mean typicalities
    units: Array  # [2 layers + 1], of the pool's measures
    pool: Pool
    novelty: Blend
    both: Blend

    def features(self, rows: Activations) -> Features:
        return layers.features(
            self.geometry, self.present, self.are_probabilities, rows
        )


def _pooled(coefficients: Array, log_similarity: Array) -> jax.Array:
    """The pool's logits, `[n, classes]`."""
    return jnp.asarray(
        sum(w * x for w, x in zip(coefficients, log_similarity, strict=True))
    )


@jax.jit
def _log_odds(coefficients: Array, features: Features) -> jax.Array:
    """The pool's log-odds for the model's answer, `[n]`."""
    pooled = _pooled(coefficients, features.log_similarity)
    own = jax.nn.one_hot(features.predicted, pooled.shape[1], dtype=bool)
    rivals = jax.nn.logsumexp(jnp.where(own, outputs.MASKED, pooled), 1)
    return pooled.sum(1, where=own) - rivals


def _layer_margins(coefficients: Array, features: Features) -> jax.Array:
    """Each layer's part in the answer's lead over its best rival, `[layers, n]`."""
    pooled = _pooled(coefficients, features.log_similarity)
    own = jax.nn.one_hot(features.predicted, pooled.shape[1], dtype=bool)
    rival = jnp.where(own, outputs.MASKED, pooled).argmax(1)
    pair = jnp.stack([features.predicted, rival], 1)
    both = jnp.take_along_axis(features.log_similarity[:-1], pair[None], 2)
    leads = coefficients[:-1, None] * (both[..., 0] - both[..., 1])
    return leads[0::2] + leads[1::2]


def _spread(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return weighted.std(values, weights) + np.float32(_LEAST_SPREAD)


def _blend(
    mix: tuple[float, ...], terms: np.ndarray, rest: Array | float, weights: np.ndarray
) -> Blend:
    """For the score `terms @ gains + rest`, from right answers' `terms`, `[n, 3]`."""
    gains = np.array(mix, np.float32) / _spread(terms, weights)
    return Blend(gains, validation.threshold(terms @ gains + rest, weights))


@register_method("distances")
@dataclasses.dataclass(frozen=True)
class LatentDistances(ByClass):
    """The recommended method, which tells wrong answers from novel inputs.

    In each layer, rows are scaled to unit length and reduced to their principal axes.
    Each class is modelled there twice, as a few flat patches and as a Gaussian, and a
    row's distance to both is measured for every class. With `w ≥ 0`,

        probabilities = softmax(w · logits − Σ w log(squared distance))

    is a second classifier. `detect="errors"` is its log-odds for the model's answer.
    `detect="novelty"` is how near the row is to the predicted class's patches, and how
    much nearer to its Gaussian than to that of all rows. The joint score blends them.

    Training rows that were set aside teach the weights, and each score is above 0.5 for
    95% of the right answers among them. A network that overfits keeps fewer new ones:
    `calibrate` it. Given labels, that also refits the weights.

    Attributes:
      rows: The most training rows to sample. Memory and time follow this.
      patches: The most patches for a class. Over all classes there are at most 640, or
        one each. The time to score follows their number.
      layers: The names of the layers to choose among. By default, all.
      rare_classes: For a class with fewer than two correctly classified rows, raise an
        `"error"` or always `"reject"` predictions of it.
    """

    _: dataclasses.KW_ONLY
    rows: int = reservoir.ROWS
    patches: int = 64

    bounded = True

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.check_count(self, "rows")
        settings.check_count(self, "patches")

    def fit_stream(self, stream: Stream) -> State:
        sample, _ = reservoir.draw(stream, self.rows, self.summarize)
        return self._fit(sample, stream.share)

    def fit(self, sample: Sample) -> State:
        return self._fit(sample, tasks.distribute)

    def _fit(self, sample: Sample, share: layers.Share) -> State:
        counts = self._correct_counts(sample, self.rows)
        is_aside = validation.split(sample)
        usable = sample.correct & (counts >= FEWEST_ROWS)[sample.labels]
        validation.check_size(np.sum(usable & is_aside))
        softmax = np.array([outputs.are_probabilities(sample.activations.logits)])
        names = layers.screen(sample, softmax, self.patches, share)
        fitted = layers.fit(sample, is_aside, names, softmax, self.patches, share)

        good = usable[fitted.rows] & (fitted.weights > 0)
        features, weights = fitted.features, fitted.weights[good]
        odds = np.asarray(_log_odds(fitted.coefficients, features))[good]
        threshold = validation.threshold(odds, weights)
        gain = _BOTH_ERRORS / _spread(odds[:, None], weights)
        typicality = features.typicality.transpose(2, 0, 1)[good]
        centres = weighted.mean(typicality, weights)
        terms = fitted.shares @ (typicality - centres)
        shared = geometry.shares_covariance(len(counts))
        mix = _NOVELTY if shared else _BOTH_WITH_OWN_COVARIANCES
        shares: dict[str, Array]
        shares = dict.fromkeys(sample.activations.layers, np.zeros(1, np.float32))
        shares.update(zip(fitted.geometry, fitted.shares[:, None], strict=True))
        return State(
            counts=counts,
            present=fitted.present,
            are_probabilities=softmax,
            geometry=fitted.geometry,
            shares=shares,
            centres=centres,
            units=fitted.units,
            pool=Pool(fitted.coefficients, threshold, gain),
            novelty=_blend(_NOVELTY, terms, 0, weights),
            both=_blend(mix, terms, gain * (odds - threshold), weights),
        )

    def learn(
        self, state: State, held_out: Activations, labels: Array
    ) -> Mapping[str, PyTree]:
        rows, real = layers.padded(np.arange(len(labels)))
        held_out, labels = held_out[rows], np.asarray(labels)[rows]
        features = state.features(held_out)
        ruled_out = outputs.masked(held_out.logits)[np.arange(len(rows)), labels]
        # No coefficient can explain a class that is ruled out, or was never seen.
        weights = (real & np.asarray(state.present)[labels] & ~ruled_out).astype(
            np.float32
        )
        prior, threshold, gain = jax.device_get(state.pool)
        precisions = _LEARN_PRECISION * np.square(state.units)
        log_similarity = np.asarray(features.log_similarity)
        coefficients = pooling.fit(log_similarity, labels, weights, prior, precisions)
        # The new log-odds take the old ones' place by their mean and spread, which few
        # rows estimate far better than a quantile.
        odds = np.stack([_log_odds(x, features) for x in (prior, coefficients)], 1)
        (before, after), spreads = weighted.mean(odds, real), _spread(odds, real)
        ratio = spreads[1] / spreads[0]
        threshold = after + ratio * (threshold - before)
        return {"pool": Pool(coefficients, threshold, gain / ratio)}

    def evaluate(self, state: State, activations: Activations) -> Scores:
        features = state.features(activations)
        pool, names = state.pool, sorted(state.geometry)
        errors = _log_odds(pool.coefficients, features) - pool.threshold
        shares = jnp.stack([state.shares[name] for name in names])
        terms = shares[..., None] * (features.typicality - state.centres[..., None])
        novelty, both = (
            (terms * blend.gains[None, :, None]).sum(1)
            for blend in (state.novelty, state.both)
        )
        raw = both.sum(0) + pool.gain * errors - state.both.threshold

        # A layer's part is its typicality, its lead over the best rival, and its share
        # of the rest: the logits, the other rivals and the threshold.
        own = both + pool.gain[None] * _layer_margins(pool.coefficients, features)
        parts = dict.fromkeys(state.shares, jnp.zeros_like(raw))
        parts.update(zip(names, own + shares * (raw - own.sum(0))[None], strict=True))

        fitted = jnp.asarray(state.counts >= FEWEST_ROWS)[features.predicted]
        pooled = _pooled(pool.coefficients, features.log_similarity)
        pooled = jnp.where(outputs.masked(activations.logits), outputs.MASKED, pooled)
        return Scores(
            jnp.where(fitted, raw, -jnp.inf),
            parts,
            errors=errors,
            novelty=novelty.sum(0) - state.novelty.threshold,
            log_probabilities=jax.nn.log_softmax(pooled),
        )

    def unused_layers(self, state: State) -> list[str]:
        return [name for name in state.shares if name not in state.geometry]
