"""`LatentRegression` up to release 0.3, which searched every row in every layer."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxuq._core.checks import LARGEST_NORM
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, Array
from jaxuq._methods.protocol import Scores, summed
from jaxuq._methods.shared import lengths
from jaxuq._numerics import knn, matrices, pca
from jaxuq._numerics.blockwise import map_blocks
from jaxuq._numerics.knn import Bank
from jaxuq._numerics.pca import Principal

_BLOCK = 256
_NEIGHBORS = 32
_TAPER = 0.95  # Weights fall almost to zero at the last neighbour, so they hardly jump.
_DISTANCE_FLOOR = 1e-4  # Of a layer's total variance
_CONSTANT = 0.02  # Of a guess's error
_POWER = 0.25  # Of the squared distance


@saved_as("regression.LocalErrors")
class LocalErrors(NamedTuple):
    """Training rows with their targets and errors, which are NaN in a gap."""

    banks: dict[str, Bank]  # Of `_coordinates`
    targets: Array  # [rows, outputs]
    errors: Array  # [rows, outputs], absolute
    mean_error: Array  # [outputs]
    guess_error: Array  # [outputs], the root-mean-square gap between two targets
    mean_limit: Array  # [1], of a familiar row's mean log squared distance
    limits: dict[str, Array]  # [1], a row is familiar if no layer's is above its own

    def added_to(
        self,
        scores: Scores,
        principal: Mapping[str, Principal],
        activations: Activations,
        distances: Mapping[str, jax.Array],
    ) -> Scores:
        """The `scores`, with error terms and their growth at these log `distances`."""
        layers, predictions = activations.layers, activations.logits
        local = sum(
            _local_terms(self, bank, _coordinates(principal[k], layers[k]), predictions)
            for k, bank in self.banks.items()
        ) / len(self.banks)
        guess = jnp.broadcast_to(self.guess_error, predictions.shape)
        terms = jnp.concat([jnp.asarray(local), _CONSTANT * guess[..., None]], axis=2)

        mean = sum(distances.values()) / len(distances)
        growth = jnp.exp(_POWER * jax.nn.relu(mean - self.mean_limit))[:, None]
        beyond = jnp.stack([x - self.limits[k] for k, x in distances.items()]).max(0)
        share = -jnp.expm1(-jax.nn.relu(beyond) / 2)  # 1 − limit / distance
        growth *= jnp.maximum(guess / (growth * terms.sum(2)), 1) ** share[:, None]
        return scores._replace(error_terms=terms, error_growth=growth)


@jax.jit
def _coordinates(principal: Principal, rows: Array) -> jax.Array:
    """At a total variance of 1. Whitening would stress what the targets ignore."""
    centred = jnp.asarray(rows) - principal.mean[None]
    return matrices.dot(centred, principal.axes) / jnp.sqrt(principal.variances.sum())


def _neighbor_means(model: LocalErrors, bank: Bank, rows: jax.Array) -> jax.Array:
    """`_local_terms`, for a block of points beside their predictions."""
    points, predictions = jnp.split(rows, [len(bank.mean)], axis=1)
    index, squared = knn.nearest(bank, min(_NEIGHBORS, len(model.targets)), points)
    inverse = jax.lax.rsqrt(squared + _DISTANCE_FLOOR)[..., None]
    farthest = inverse.min(1, keepdims=True)
    targets, errors = (jnp.asarray(x)[index] for x in (model.targets, model.errors))
    known = ~jnp.isnan(targets)
    weights = jnp.where(known, inverse / farthest - _TAPER, 0)
    gaps = jnp.abs(jnp.where(known, targets, 0) - predictions[:, None])

    def mean(values: jax.Array, prior: Array) -> jax.Array:
        """The prior counts as one more last neighbour, for where all have a gap."""
        total = jnp.sum(weights * values, 1, where=known) + (1 - _TAPER) * prior[None]
        return total / (weights.sum(1) + 1 - _TAPER)

    errors = jnp.where(known, errors, 0)
    return jnp.stack([mean(gaps, model.guess_error), mean(errors, model.mean_error)], 2)


def _local_terms(
    model: LocalErrors, bank: Bank, points: Array, predictions: Array
) -> jax.Array:
    """The neighbours' mean gap from the prediction, and mean error, `[n, outputs, 2]`.

    They are weighted by inverse distance, as Shepard (1968) interpolates.
    """
    means = functools.partial(_neighbor_means, model, bank)
    return map_blocks(means, jnp.hstack([points, predictions]), _BLOCK)


@saved_as("regression.Standardization")
class Standardization(NamedTuple):
    mean: Array  # [outputs]
    spread: Array  # [outputs]


@saved_as("regression.State")
class State(NamedTuple):
    outputs: Standardization  # Of the predictions
    principal: dict[str, Principal]
    banks: dict[str, Bank]
    threshold: Array  # [1]
    usual_lengths: dict[str, lengths.Range]
    errors: LocalErrors  # Up to release 0.2, a `regression.Outputs`

    def evaluate(self, rows: Activations, k: int) -> Scores:
        distances = _log_distances(k, self, rows)
        count = len(distances)
        scores = summed(
            {name: -(x + self.threshold) / count for name, x in distances.items()}
        )
        return self.errors.added_to(scores, self.principal, rows, distances)

    def embed(self, rows: Activations) -> jax.Array:
        parts = [
            _embed(self.outputs, x, rows.layers[name], rows.logits)[0]
            for name, x in sorted(self.principal.items())
        ]
        return jnp.hstack(parts) / len(parts) ** 0.5


@jax.jit
def _embed(
    outputs: Standardization, principal: Principal, rows: Array, predictions: Array
) -> tuple[jax.Array, Array]:
    """Whitened rows beside their predictions, and the squared distance off the axes."""
    coordinates, residual = pca.project(principal, rows)
    axes = len(principal.variances)
    whitened = coordinates * jax.lax.rsqrt(axes * principal.variances)[None]
    standard = (predictions - outputs.mean[None]) / outputs.spread[None]
    standard = jnp.clip(standard, -LARGEST_NORM, LARGEST_NORM)
    return jnp.hstack([whitened, standard / len(outputs.mean) ** 0.5]), residual / axes


def _log_distance(k: int, state: State, name: str, rows: Activations) -> jax.Array:
    """In one layer, the log squared distance to the well-predicted rows."""
    layer = rows.layers[name]
    points, off = _embed(state.outputs, state.principal[name], layer, rows.logits)
    offsets = knn.offsets(state.banks[name], k, points, _DISTANCE_FLOOR)
    squared = jnp.square(offsets).sum(1) + off
    penalty = lengths.penalty(state.usual_lengths[name], layer)
    return jnp.log(squared + _DISTANCE_FLOOR) + penalty


@functools.partial(jax.jit, static_argnums=0)
def _log_distances(k: int, state: State, rows: Activations) -> dict[str, jax.Array]:
    return {name: _log_distance(k, state, name, rows) for name in state.banks}
