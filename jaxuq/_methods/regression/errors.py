"""How large a regressor's error is likely to be, from the training rows around a row.

A network's training errors alone are a poor guide, since it can all but memorise its
targets. So the neighbours' targets count too: where they are far from the prediction,
it is often wrong, and on their side. Familiar rows cannot teach how errors grow beyond
them. There the interval tends to the spread of the targets, as a Gaussian process
returns to its prior.

The constants were chosen on other splits, elements, regions and networks than the
studies'.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._data.reservoir import Sample
from jaxuq._methods.shared.growth import Growth
from jaxuq._numerics import matrices

_FAMILIAR = 0.9  # The share of familiar rows whose expected errors do not grow.
# The share whose intervals owe nothing to the spread of the targets. The *span* is from
# their log distance to that of the second share.
_NEAR, _LEAST_SPAN = (0.8, 0.95), 0.15
_TAIL = 3  # Mean deviations from the median, past which predictions have few examples
_ATOM, _ATOM_ROWS = 0.02, 5  # So many targets at their extreme show it to be a limit.

# Saved detectors are scored with these, so they never change.
_PRIOR_WEIGHT = 0.05  # Of all training rows together, for where no target is near
_CONSTANT = 0.02  # Of a guess's error
_POWER = 0.25  # Of the squared distance, and of how far a prediction is in a tail
_LEAN = 0.3  # The share of the neighbours' mean offset that moves the gap to their side
# The rates at which sizes tend to the targets' spread. The first holds for so many
# spans, and is less where those are long, as in few dimensions, where familiar rows'
# distances vary by chance. The second is for each unit of log distance beyond.
_FALLBACK, _SPANS, _FAR_FALLBACK = 0.21, 3, 0.3


@saved_as("regression.Targets")
class Targets(NamedTuple):
    """How the training targets are distributed, and the predictions."""

    central: Array  # [outputs, 2], the ends of their central 90%
    origins: Array  # [outputs, 2], zero, and the end of the predictions' short tail
    slopes: Array  # [outputs, 2], the mean error over the mean distance from those
    median: Array  # [outputs], of the predictions
    tail: Array  # [outputs], how far from that their tails begin
    near: Array  # [1], the log squared distance from which intervals tend to `central`
    span: Array  # [1]


@saved_as("regression.ErrorModel")
class ErrorModel(NamedTuple):
    """What is known of the training rows that are nearest to each landmark."""

    counts: Array  # [outputs, landmarks], of their targets
    targets: Array  # [outputs, landmarks], the mean, or 0 if there is none
    errors: Array  # [outputs, landmarks], the mean absolute error, likewise
    mean_error: Array  # [outputs], of all rows
    guess_error: Array  # [outputs], the root-mean-square gap between two targets
    limit: Array  # [1], of a familiar row's log squared distance
    biases: Array | None = None  # [outputs, landmarks], the mean signed error
    overall: Targets | None = None
    target_limits: Array | None = None  # As `Method.target_limits`

    def local(self, kernel: Array, predictions: Array) -> jax.Array:
        """Means over the neighbours, `[n, outputs, 4]`.

        They are of the gap from the prediction to their targets, and of their errors:
        first in size, then with signs. The `kernel`, `[n, landmarks]`, weighs each of a
        landmark's rows.
        """

        def sums(output: tuple[Array, ...]) -> jax.Array:
            counts, targets, errors, biases, predicted = output
            weights = kernel * counts[None]
            gaps = targets[None] - predicted[:, None]
            parts = jnp.abs(gaps), errors[None], gaps, biases[None]
            return jnp.stack([weights.sum(1), *((weights * x).sum(1) for x in parts)])

        biases = 0 * self.errors if self.biases is None else self.biases
        by_output = self.counts, self.targets, self.errors, biases, predictions.T
        found = jax.lax.map(sums, by_output).transpose(2, 0, 1)
        none = jnp.zeros_like(self.mean_error)
        priors = jnp.stack([self.guess_error, self.mean_error, none, none], 1)[None]
        total = found[..., :1] + _PRIOR_WEIGHT
        return (found[..., 1:] + _PRIOR_WEIGHT * priors) / total

    def terms(
        self, local: Array, predictions: Array, log_distances: Array
    ) -> jax.Array:
        """Estimates of an error's size below and above, `[n, outputs, 2, 8]`.

        They are the neighbours' gap from the prediction, their error, and a constant;
        how far their targets, and their errors, lean to that side; two in proportion to
        the prediction; and one in proportion to the squared distance.
        """
        gap, error, offset, bias = jnp.unstack(local[:, :, None], axis=3)
        constant = _CONSTANT * self.guess_error[None, :, None]
        found = [gap, error, constant]
        if self.overall is not None:
            sides = np.array([[[-1, 1]]], np.float32)
            sizes = jnp.abs(predictions[..., None] - self.overall.origins[None])
            nearness = jnp.exp(jnp.minimum(log_distances - self.limit, 0))
            found[0] += _LEAN * sides * offset
            found += [
                jax.nn.relu(sides * offset),
                jax.nn.relu(sides * bias),
                *jnp.split(sizes * self.overall.slopes[None], 2, axis=2),
                nearness[:, None, None] * self.mean_error[None, :, None],
            ]
        shape = (*predictions.shape, 2)
        return jnp.stack([jnp.broadcast_to(x, shape) for x in found], axis=3)

    def growth(self, predictions: Array, log_distances: Array) -> Growth | jax.Array:
        """How the intervals of rows this far out, or with rare predictions, widen."""
        factor = jnp.exp(_POWER * jax.nn.relu(log_distances - self.limit))
        factor = jnp.broadcast_to(factor[:, None], predictions.shape)
        if self.overall is None:
            return factor
        in_tail = (
            jnp.abs(predictions - self.overall.median[None]) / self.overall.tail[None]
        )
        factor *= jnp.maximum(in_tail, 1) ** _POWER
        central = self.overall.central[None]
        to_ends = predictions - central[..., 0], central[..., 1] - predictions
        # A prediction outside that range may fall short by as much again.
        reach = jnp.maximum(jnp.stack(to_ends, 2), -jnp.minimum(*to_ends)[..., None])
        excess, span = jax.nn.relu(log_distances - self.overall.near), self.overall.span
        within, rate = jnp.minimum(excess, _SPANS * span), _FALLBACK / span / (1 + span)
        share = -jnp.expm1(-rate * within - _FAR_FALLBACK * (excess - within))
        return Growth(factor, reach, share, jnp.zeros_like(share))


def _spread(targets: np.ndarray) -> np.ndarray:
    """A column that never varies takes its size for its spread."""
    mean, spread = np.nanmean(targets, 0), np.nanstd(targets, 0)
    size = np.maximum(np.abs(mean), matrices.LEAST_VARIANCE**0.5)
    return np.where(spread > 0, spread, size)


def _floors(targets: np.ndarray) -> np.ndarray:
    """Each output's least target if many have it, else 0 if none is less, else -∞."""
    least, known = np.nanmin(targets, 0), np.sum(~np.isnan(targets), 0)
    ties = np.sum(targets == least, 0)
    is_atom = (ties >= np.maximum(_ATOM * known, _ATOM_ROWS)) & (ties < known)
    # A target in float64 may lie just below its float32.
    atom = np.where(least == 0, 0, np.nextafter(least, np.float32(-np.inf)))
    is_positive = (least >= 0) & (ties < known)
    return np.where(is_atom, atom, np.where(is_positive, 0, -np.inf))


def _overall(
    targets: np.ndarray,
    predictions: np.ndarray,
    error: np.ndarray,
    log_distances: np.ndarray,
) -> Targets:
    least, middle, greatest = np.quantile(predictions, [0, 0.5, 1], axis=0)
    start = np.where(middle - least <= greatest - middle, least, greatest)
    origins = np.stack([np.zeros_like(start), start], 1)
    sizes = np.abs(predictions[..., None] - origins).mean(0)
    slopes = np.divide(error[:, None], sizes, np.zeros_like(sizes), where=sizes > 0)
    central = np.nanquantile(targets, [0.05, 0.95], axis=0).T
    deviation = np.abs(predictions - middle).mean(0)
    tail = _TAIL * np.where(deviation > 0, deviation, _spread(targets))
    near, far = np.quantile(log_distances, _NEAR)[:, None]
    span = np.maximum(far - near, _LEAST_SPAN)
    return Targets(central, origins, slopes, middle, tail, near, span)


def fit(
    sample: Sample, cells: np.ndarray, landmarks: int, log_distances: np.ndarray
) -> ErrorModel:
    """From each row's landmark, and the `log_distances` of some familiar rows."""
    targets = sample.labels.astype(np.float64)
    predictions = np.asarray(sample.activations.logits, np.float64)
    errors = targets - predictions

    def sums(values: np.ndarray) -> np.ndarray:
        columns = np.nan_to_num(values).T
        return np.stack([np.bincount(cells, x, landmarks) for x in columns])

    counts, mean_error = sums(~np.isnan(targets)), np.nanmean(np.abs(errors), 0)
    found = ErrorModel(
        counts,
        sums(targets) / counts.clip(1),
        sums(np.abs(errors)) / counts.clip(1),
        mean_error,
        np.sqrt(2) * _spread(targets),
        np.quantile(log_distances, [_FAMILIAR]),
        sums(errors) / counts.clip(1),
        _overall(targets, predictions, mean_error, log_distances),
        np.stack([_floors(sample.labels), -_floors(-sample.labels)], 1),
    )
    return jax.tree.map(lambda x: np.ascontiguousarray(x, np.float32), found)
