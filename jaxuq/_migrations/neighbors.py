"""`LatentNeighbors` up to release 0.3, which kept every row of each layer it used."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, Array
from jaxuq._methods.protocol import Scores, summed
from jaxuq._methods.shared import lengths
from jaxuq._numerics import knn, matrices
from jaxuq._numerics.knn import Bank

_DISTANCE_FLOOR = 1e-4  # Of the total variance.


@saved_as("neighbors.Layer")
class Layer(NamedTuple):
    bank: Bank
    variance: Array  # [1], the mean squared distance of its rows from their mean
    share: Array  # [1]
    usual_lengths: lengths.Range


@saved_as("neighbors.Neighbors")
class Neighbors(NamedTuple):
    layers: dict[str, Layer]
    threshold: Array  # [1]

    def evaluate(self, activations: Activations) -> Scores:
        def part(layer: Layer, rows: Array) -> jax.Array:
            contrast = _log_contrast(layer.bank, layer.variance, rows)
            penalty = lengths.penalty(layer.usual_lengths, rows)
            return layer.share * (contrast - self.threshold) - penalty

        layers = self.layers.items()
        return summed({k: part(x, activations.layers[k]) for k, x in layers})

    def embed(self, activations: Activations) -> jax.Array:
        def part(layer: Layer, rows: Array) -> jax.Array:
            centred = matrices.normalized(rows) - layer.bank.mean[None]
            return centred * jnp.sqrt(layer.share / layer.variance)[None]

        layers = sorted(self.layers.items())
        return jnp.hstack([part(x, activations.layers[k]) for k, x in layers])


@jax.jit
def _log_contrast(bank: Bank, variance: Array, rows: Array) -> jax.Array:
    floor = _DISTANCE_FLOOR * variance
    offsets = knn.offsets(bank, 1, matrices.normalized(rows), floor)
    return jnp.log(variance / (jnp.square(offsets).sum(1) + floor))
