"""Novelty for embeddings: how near the training rows lie, in layers that cluster."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, Array
from jaxuq._data import reservoir
from jaxuq._data.reservoir import Sample
from jaxuq._methods import familiarity
from jaxuq._methods.familiarity import Familiarity, Layer
from jaxuq._methods.protocol import Method, Scores
from jaxuq._methods.registry import register_method
from jaxuq._methods.shared import settings
from jaxuq._numerics import clustering, local_pca, matrices, pca, weighted
from jaxuq._numerics.blockwise import map_host_blocks
from jaxuq._numerics.local_pca import AffineMaps, Patches

# These trade accuracy for the time to score.
_FEWEST_AXES, _MOST_AXES = 64, 256
_PATCHES, _RANK = 512, 7
_WEIGHTS_AN_AXIS = 768  # In a square dense layer. So the cost follows the model's.

_OFF_WEIGHT = 0.5  # Many rows' axes leave out mostly noise.
_QUERIES, _REFERENCES = 1024, 8192  # Rows that the layers' weights are learnt from.
_COPY = 1e-4  # Of the total variance. A row this near to another is its copy.


@saved_as("neighbors.Fitted")
class State(NamedTuple):
    """The state of earlier releases has the same two methods."""

    familiarity: Familiarity
    patches: AffineMaps  # Of one class

    def evaluate(self, rows: Activations) -> Scores:
        """As `Method.evaluate`."""
        placed = self.familiarity.frame.place(rows.layers)
        squared = local_pca.squared_distances(self.patches, placed.points)[:, 0]
        return self.familiarity.scores(
            rows.layers, placed, placed.log_distances(squared)
        )

    def embed(self, rows: Activations) -> Array:
        """As `Method.embed`."""
        return self.familiarity.frame.place(rows.layers).points


def _weight(layer: Layer, held: np.ndarray, weights: np.ndarray) -> float:
    """A layer's weight, as `LatentNeighbors` defines it, without duplicated rows."""
    coordinates, residuals, _ = map(np.asarray, layer.rows)
    queries = pca.thinned(np.flatnonzero(held), _QUERIES)
    others = coordinates[pca.thinned(np.flatnonzero(~held), _REFERENCES)]
    nearest = others[clustering.nearest_centres(coordinates[queries], others)]
    squared = np.square(coordinates[queries] - nearest).sum(1)
    distinct = squared > _COPY * layer.variance
    if not distinct.any():
        return matrices.TINY
    squared += (
        2 * residuals[queries] * np.asarray(layer.pca.principal.residual_variance)
    )
    median = weighted.quantile(squared[distinct], 0.5, weights[queries][distinct])
    return float(distinct.mean() * layer.variance / median * layer.dimensions) ** 2


def _patches(points: np.ndarray, as_points: bool) -> AffineMaps:
    if as_points:
        no_axes = np.zeros((0, 1, *points.shape), np.float32)
        return local_pca.affine(Patches(points[None], no_axes))
    landmarks = np.random.default_rng(0).permutation(points)[:_REFERENCES]
    fitted = local_pca.fit([points], _PATCHES, _RANK, [landmarks], 1 + _RANK)
    return local_pca.affine(fitted)


@register_method("neighbors")
@dataclasses.dataclass(frozen=True)
class LatentNeighbors(Method):
    """The default without labels: out-of-distribution detection for embeddings.

    Each layer's rows are scaled to unit length, and the layers are weighted and joined
    on their principal axes. The raw score is `−log d²`, where `d` is the distance to
    the nearest training row there. Over 4,096 rows are replaced by 512 flat patches,
    each a local PCA. A row far from all training rows in any one layer is junk, as in
    `LatentDistances`. The score is above 0.5 for 95% of some rows that were set aside.

    A layer's contrast is its total variance over the median squared distance between
    nearest neighbours. Its weight is the square of that times the participation ratio
    of its covariance. So layers count whose rows cluster in many dimensions, and not
    those that are merely low-dimensional, as early ones are.

    Attributes:
      rows: The most training rows to sample. The fit's memory and time follow this.
      layers: The names of the layers to use. By default, all.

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
    needs_finite = False
    protects_classes = True

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.check_count(self, "rows", familiarity.FEWEST_ROWS)

    def summarize(
        self, activations: Activations, labels: Array
    ) -> tuple[Activations, Array]:
        return Activations(activations.layers, activations.logits[:, :0]), labels

    def fit(self, sample: Sample) -> State:
        held = familiarity.validation_rows(self, sample)
        as_points = len(held) <= _PATCHES * (1 + _RANK)  # They cost no more.
        rows = sample.activations.layers
        widest = max(x.shape[1] for x in rows.values())
        axes = min(max(widest**2 // _WEIGHTS_AN_AXIS, _FEWEST_AXES), _MOST_AXES)
        fit_layers = functools.partial(familiarity.fit_layers, rows, axes=axes)
        layers = fit_layers(~held)
        join = functools.partial(
            familiarity.join,
            weights={k: _weight(x, held, sample.weights) for k, x in layers.items()},
            axes=axes,
            off_weight=1 if as_points else _OFF_WEIGHT,
        )
        frame, points = join(layers, ~held)
        others = _patches(points[~held], as_points)
        measure = functools.partial(local_pca.squared_distances, others)
        squared = map_host_blocks(measure, points[held])[:, 0]
        fitted, _ = familiarity.fit(sample, held, layers, frame, points, squared)

        if as_points:  # Among few rows, each adds an axis that the others lack.
            every = np.ones_like(held)
            layers = fit_layers(every)
            frame, points = join(layers, every)
            clusters = familiarity.fit_clusters(layers, points, every)
            fitted = fitted._replace(frame=frame, gaussians=clusters)
        return State(fitted, _patches(points, as_points))

    def evaluate(self, state: State, activations: Activations) -> Scores:
        return state.evaluate(activations)

    def embed(self, state: State, activations: Activations) -> Array:
        return state.embed(activations)
