"""How large a regressor's error is likely to be, from the training rows around a row.

A network's training errors alone are a poor guide, since it can all but memorise its
targets. So the neighbours' targets count too: where they are far from the prediction,
it is often wrong. Familiar rows cannot teach how errors grow beyond them. There the
expected error tends to that of a guess, as a Gaussian process returns to its prior.

The constants were chosen on other splits, elements and regions than the study's.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._data.reservoir import Sample
from jaxuq._numerics import matrices

_FAMILIAR = 0.9  # The share of familiar rows whose expected errors do not grow.

# Saved detectors are scored with these, so they never change.
_PRIOR_WEIGHT = 0.05  # Of all training rows together, for where no target is near
_CONSTANT = 0.02  # Of a guess's error
_POWER = 0.25  # Of the squared distance


@saved_as("regression.ErrorModel")
class ErrorModel(NamedTuple):
    """What is known of the training rows that are nearest to each landmark."""

    counts: Array  # [outputs, landmarks], of their targets
    targets: Array  # [outputs, landmarks], the mean, or 0 if there is none
    errors: Array  # [outputs, landmarks], the mean absolute error, likewise
    mean_error: Array  # [outputs], of all rows
    guess_error: Array  # [outputs], the root-mean-square gap between two targets
    limit: Array  # [1], of a familiar row's log squared distance

    def terms(self, kernel: Array, predictions: Array) -> jax.Array:
        """Estimates of each error's size, `[n, outputs, 3]`.

        They are the neighbours' mean gap from the prediction, their mean error, and a
        constant. The `kernel`, `[n, landmarks]`, weighs each of a landmark's rows.
        """

        def sums(output: tuple[Array, ...]) -> jax.Array:
            counts, targets, errors, predicted = output
            weights = kernel * counts[None]
            gaps = jnp.abs(targets[None] - predicted[:, None])
            parts = weights, weights * gaps, weights * errors[None]
            return jnp.stack([x.sum(1) for x in parts])

        by_output = self.counts, self.targets, self.errors, predictions.T
        total, gaps, errors = jax.lax.map(sums, by_output).transpose(1, 2, 0)
        guess, total = self.guess_error[None], total + _PRIOR_WEIGHT
        found = [
            (gaps + _PRIOR_WEIGHT * guess) / total,
            (errors + _PRIOR_WEIGHT * self.mean_error[None]) / total,
            jnp.broadcast_to(_CONSTANT * guess, total.shape),
        ]
        return jnp.stack(found, axis=2)

    def growth(self, terms: Array, log_distances: Array) -> jax.Array:
        """The factor on the `terms` of rows this far out, `[n, outputs]`."""
        beyond = jax.nn.relu(log_distances - self.limit)[:, None]
        growth = jnp.exp(_POWER * beyond)
        share = -jnp.expm1(-beyond / 2)  # 1 − limit / distance
        shortfall = self.guess_error[None] / (growth * terms.sum(2))
        return growth * jnp.maximum(shortfall, 1) ** share


def _spread(targets: np.ndarray) -> np.ndarray:
    """A column that never varies takes its size for its spread."""
    mean, spread = np.nanmean(targets, 0), np.nanstd(targets, 0)
    size = np.maximum(np.abs(mean), matrices.LEAST_VARIANCE**0.5)
    return np.where(spread > 0, spread, size)


def fit(
    sample: Sample, cells: np.ndarray, landmarks: int, log_distances: np.ndarray
) -> ErrorModel:
    """From each row's landmark, and the `log_distances` of some familiar rows."""
    targets = sample.labels.astype(np.float64)
    errors = np.abs(targets - sample.activations.logits)

    def sums(values: np.ndarray) -> np.ndarray:
        columns = np.nan_to_num(values).T
        return np.stack([np.bincount(cells, x, landmarks) for x in columns])

    counts = sums(~np.isnan(targets))
    found = (
        counts,
        sums(targets) / counts.clip(1),
        sums(errors) / counts.clip(1),
        np.nanmean(errors, 0),
        np.sqrt(2) * _spread(targets),
        np.quantile(log_distances, [_FAMILIAR]),
    )
    return ErrorModel(*(x.astype(np.float32) for x in found))
