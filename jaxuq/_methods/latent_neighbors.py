"""Novelty for embeddings: the nearest training row, in the layers that cluster."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._data import reservoir
from jaxuq._data.reservoir import Sample
from jaxuq._methods.protocol import Method
from jaxuq._methods.registry import register_method
from jaxuq._methods.shared import lengths, settings, validation
from jaxuq._numerics import knn, matrices, pca, weighted
from jaxuq._numerics.knn import Bank

_FEWEST_ROWS = 8
_LEAST_SHARE = 0.05  # Of the largest. A layer with less is not kept.

# Saved detectors are scored with this, so it never changes.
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


@jax.jit
def _log_contrast(bank: Bank, variance: Array, rows: Array) -> jax.Array:
    floor = _DISTANCE_FLOOR * variance
    offsets = knn.offsets(bank, 1, matrices.normalized(rows), floor)
    return jnp.log(variance / (jnp.square(offsets).sum(1) + floor))


def _quality(contrasts: np.ndarray, weights: np.ndarray, dimensions: float) -> float:
    """Copies of training rows, as in an embedding table, show no clustering."""
    distinct = contrasts < np.log(0.5 / _DISTANCE_FLOOR)
    if not distinct.any():
        return matrices.TINY
    median = np.exp(weighted.quantile(contrasts[distinct], 0.5, weights[distinct]))
    return float(distinct.mean() * median * dimensions) ** 2 + matrices.TINY


@register_method("neighbors")
@dataclasses.dataclass(frozen=True)
class LatentNeighbors(Method):
    """The default without labels: out-of-distribution detection for embeddings.

    In each layer, rows are scaled to unit length. A row's contrast is their total
    variance over its squared distance to the nearest training row. The raw score is the
    weighted mean of the layers' log contrasts, shifted to be above 0 for 95% of some
    training rows that were set aside. A row far shorter or longer than the training
    rows, as zeros are, is penalised.

    A layer's weight is the square of its median contrast times the participation ratio
    of its covariance. So layers count whose rows cluster in many dimensions, and not
    those that are merely low-dimensional, as early ones are.

    Attributes:
      rows: The most training rows to keep. Memory and time follow this.
      layers: The names of the layers to choose among. By default, all.

    References:
      Sun, Ming, Zhu and Li, Out-of-Distribution Detection with Deep Nearest Neighbors,
      2022, for one layer.
    """

    _: dataclasses.KW_ONLY
    rows: int = reservoir.ROWS

    bounded = True
    reads_input = True
    needs_labels = False
    needs_logits = "nothing"
    protects_classes = True

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.check_count(self, "rows", _FEWEST_ROWS)

    def summarize(
        self, activations: Activations, labels: Array
    ) -> tuple[Activations, Array]:
        return Activations(activations.layers, activations.logits[:, :0]), labels

    def fit(self, sample: Sample) -> Neighbors:
        held = validation.split(sample)
        if held.sum() < 2:
            raise InputError(
                f"LatentNeighbors needs about {_FEWEST_ROWS} distinct training rows, "
                f"and these {len(held)} have too few. Add rows."
            )
        validation.check_size(held.sum())
        weights, layers = sample.weights[held], sample.activations.layers
        variances, contrasts, quality = {}, {}, {}
        for name, x in layers.items():
            rest = np.asarray(matrices.normalized(x[~held]))
            variances[name], dimensions = pca.spectrum(rest)
            found = _log_contrast(knn.bank(rest, 1), variances[name], x[held])
            contrasts[name] = np.asarray(found)
            quality[name] = _quality(contrasts[name], weights, dimensions)

        best = max(quality.values())
        quality = {k: x for k, x in quality.items() if x >= _LEAST_SHARE * best}
        shares = {
            k: np.array([x / sum(quality.values())], np.float32)
            for k, x in quality.items()
        }
        total = np.sum([share * contrasts[k] for k, share in shares.items()], 0)
        kept = {}
        for name, share in shares.items():
            rows = np.asarray(layers[name])
            bank = knn.bank(matrices.normalized(rows), 1)
            kept[name] = Layer(bank, variances[name], share, lengths.fit(rows))
        return Neighbors(kept, validation.threshold(total, weights))

    def evaluate(
        self, state: Neighbors, activations: Activations
    ) -> dict[str, jax.Array]:
        def part(layer: Layer, rows: Array) -> jax.Array:
            contrast = _log_contrast(layer.bank, layer.variance, rows)
            penalty = lengths.penalty(layer.usual_lengths, rows)
            return layer.share * (contrast - state.threshold) - penalty

        return {k: part(x, activations.layers[k]) for k, x in state.layers.items()}

    def embed(self, state: Neighbors, activations: Activations) -> jax.Array:
        def part(layer: Layer, rows: Array) -> jax.Array:
            centred = matrices.normalized(rows) - layer.bank.mean[None]
            return centred * jnp.sqrt(layer.share / layer.variance)[None]

        layers = sorted(state.layers.items())
        return jnp.hstack([part(x, activations.layers[k]) for k, x in layers])
