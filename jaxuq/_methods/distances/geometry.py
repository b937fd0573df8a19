"""Models of the classes in each layer and in all layers joined, and distances to them.

The fit runs in NumPy, so it compiles nothing. `measure` takes NumPy's arrays or JAX's.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._data.reservoir import Sample
from jaxuq._methods.distances import gaussians, stacking
from jaxuq._methods.distances.gaussians import TiedGaussians
from jaxuq._methods.shared import normalized_pca
from jaxuq._methods.shared.by_class import rows_by_class
from jaxuq._methods.shared.normalized_pca import NormalizedPCA
from jaxuq._numerics import clustering, local_pca, pca
from jaxuq._numerics.blockwise import map_host_blocks
from jaxuq._numerics.local_pca import AffineMaps
from jaxuq._numerics.matrices import product

# These trade accuracy for the time to score.
_FEWEST_AXES, _MOST_AXES, _MOST_JOINED_AXES = 64, 256, 128
_ALL_PATCHES = 640  # The classes share them, but each gets one.
_LEAST_RANK, _MOST_RANK = 7, 23  # Of a patch. Fewer patches get more axes each.

_QUERIES, _REFERENCES = 1024, 8192  # Rows that the layers' weights are learnt from.
_FLOOR = 1e-3  # Of a squared distance, among rows whose mean squared length is 1.


@saved_as("distances.Space")
class Space(NamedTuple):
    """Where the classes are modelled. Layers are in the order of their names."""

    layers: dict[str, NormalizedPCA]
    joining: Array  # [Σ axes, joined axes], from the layers' coordinates

    def coordinates(self, layers: Mapping[str, Array]) -> Array:
        """Those of the rows in each of the `layers`, side by side."""
        found = [
            normalized_pca.project(fitted, layers[name]).coordinates
            for name, fitted in sorted(self.layers.items())
        ]
        return found[0].__array_namespace__().concat(found, axis=1)

    def joined(self, layers: Mapping[str, Array]) -> Array:
        """The coordinates of the rows of `layers` in the joined space."""
        return product(self.coordinates(layers), self.joining)


@saved_as("distances.Models")
class Geometry(NamedTuple):
    space: Space
    patches: AffineMaps  # In the joined space
    gaussians: dict[str, TiedGaussians]  # In each layer
    floors: Array  # [1 + layers], added to the squared distances to these
    present: Array  # [classes], whether it has any rows


class Distances(NamedTuple):
    """The distances of some rows, from which all scores are computed.

    Attributes:
      to_classes: Squared distances to their patches, and then to their Gaussians in
        each layer: `[n, 1 + layers, classes]`.
      to_nearest: The log squared Mahalanobis distance to the nearest class, with the
        residual of the PCA, `[n, layers]`.
      log_lengths: The rows' own, `[n, layers]`.
      to_all: The squared Mahalanobis distance to all classes as one, `[n, layers]`.
    """

    to_classes: Array
    to_nearest: Array
    log_lengths: Array
    to_all: Array


def _layer_weights(
    coordinates: list[np.ndarray],
    variances: list[Array],
    labels: np.ndarray,
    used: np.ndarray,
) -> np.ndarray:
    """Each layer's share of the joined space's variance.

    Its amplitude is its weight in a stack of nearest-neighbour classifiers, times the
    dimensions that its rows fill. A network's last layers have collapsed onto its own
    answers, so they classify its training rows well and add little to the logits.
    """
    references = pca.thinned(np.flatnonzero(used), _REFERENCES)
    classes, starts = np.unique(labels[references], return_index=True)
    queries = np.flatnonzero(~used & np.isin(labels, classes))
    if len(coordinates) == 1 or not len(queries):
        return np.full(len(coordinates), 1 / len(coordinates))
    queries, similarities = pca.thinned(queries, _QUERIES), []
    for y, variance in zip(coordinates, variances, strict=True):
        shifted = clustering.shifted_distances(y[queries], y[references])
        nearest = np.minimum.reduceat(shifted, starts, 1)
        squared = np.maximum(nearest + np.square(y[queries]).sum(1, keepdims=True), 0)
        similarities.append(-np.log(squared / variance.sum() + _FLOOR))
    stacked, rows = np.stack(similarities, 1), np.ones(len(queries))
    found = stacking.fit(stacked, np.searchsorted(classes, labels[queries]), rows)
    participation_ratios = [1 / np.square(x / x.sum()).sum() for x in variances]
    amplitudes = (found * stacking.margins(stacked, rows) + 1e-6) * participation_ratios
    return np.square(amplitudes) / np.square(amplitudes).sum()


def fit_space(sample: Sample, used: np.ndarray) -> tuple[Space, list[np.ndarray]]:
    """Fits a space to the `used` rows. Also gives all rows' coordinates in each layer.

    The layers' weights are learnt from the other rows.
    """
    classes, most = sample.activations.logits.shape[1], max(used.sum() // 3, 1)
    rows, layers, coordinates = pca.thinned(np.flatnonzero(used)), {}, []
    for name, x in sorted(sample.activations.layers.items()):
        # Projecting on a quarter of the width costs a quarter of a dense layer.
        wanted = min(max(_FEWEST_AXES, x.shape[1] // 4, 4 * classes), _MOST_AXES, most)
        layers[name] = normalized_pca.fit(np.asarray(x[rows]), wanted)
        project = functools.partial(normalized_pca.project, layers[name])
        coordinates.append(np.asarray(map_host_blocks(project, x).coordinates))

    # Half whitened, each to a mean squared length of the layer's weight
    variances = [x.principal.variances for x in layers.values()]
    weights = _layer_weights(coordinates, variances, sample.labels, used)
    deviations = map(np.sqrt, variances)
    gains = [w / (x * x.sum()) for w, x in zip(weights, deviations, strict=True)]
    scales = np.sqrt(np.concatenate(gains), dtype=np.float32)
    scaled = np.hstack([y[rows] for y in coordinates]) * scales
    count = min(max(_FEWEST_AXES, *map(len, variances)), _MOST_JOINED_AXES, most)
    return Space(layers, scales[:, None] * pca.fit(scaled, count).axes), coordinates


def _patches(
    joined: np.ndarray, logits: Array, labels: np.ndarray, most: int
) -> AffineMaps:
    """Fits each class's patches, most densely where the model is least sure."""
    classes = logits.shape[1]
    own = labels[:, None] == np.arange(classes)
    margins = logits[own] - np.max(logits, 1, where=~own, initial=-np.inf)
    rows_allow = np.bincount(labels).max() // local_pca.FEWEST_ROWS
    most = max(min(most, _ALL_PATCHES // classes, rows_allow), 1)
    rank = _LEAST_RANK * _ALL_PATCHES // (most * classes)
    groups = rows_by_class(joined, labels, classes)
    # k-means runs on the hardest quarter of each class, and a random quarter.
    landmarks = [
        rows[(margin <= np.quantile(margin, 0.25)) | (np.arange(len(rows)) % 4 == 0)]
        for rows, margin in zip(
            groups, rows_by_class(margins, labels, classes), strict=True
        )
    ]
    rank = np.clip(rank, _LEAST_RANK, _MOST_RANK)
    return local_pca.affine(local_pca.fit(groups, most, rank, landmarks))


def fit(
    space: Space,
    coordinates: list[np.ndarray],
    logits: Array,
    labels: np.ndarray,
    most_patches: int,
) -> Geometry:
    """The geometry of rows that are sorted by their true `labels`."""
    classes = logits.shape[1]
    by_layer = {
        name: gaussians.fit(rows_by_class(y, labels, classes))
        for name, y in zip(space.layers, coordinates, strict=True)
    }
    return Geometry(
        space,
        _patches(np.hstack(coordinates) @ space.joining, logits, labels, most_patches),
        by_layer,
        np.array([_FLOOR] + [1] * len(by_layer), np.float32),
        np.bincount(labels, minlength=classes) > 0,
    )


def measure(geometry: Geometry, layers: Mapping[str, Array]) -> Distances:
    """The distances of the rows of `layers`."""
    coordinates, to_gaussians, to_all, residuals, log_lengths = [], [], [], [], []
    for name, fitted in sorted(geometry.space.layers.items()):
        y, residual, log_length = normalized_pca.project(fitted, layers[name])
        coordinates.append(y)
        to_gaussians.append(gaussians.squared_distances(geometry.gaussians[name], y))
        to_all.append((y**2 / fitted.principal.variances[None]).sum(1))
        # Each axis that the PCA dropped has the mean of their variances.
        residuals.append(residual * max(len(fitted.live) - y.shape[1], 1))
        log_lengths.append(log_length)
    xp = coordinates[0].__array_namespace__()
    joined = product(xp.concat(coordinates, axis=1), geometry.space.joining)
    to_patches = local_pca.squared_distances(geometry.patches, joined)
    squared = xp.stack([to_patches, *to_gaussians], axis=1)

    # A class that has no rows is as far as the farthest that has.
    present = geometry.present[None, None]
    farthest = xp.where(present, squared, 0).max(2, keepdims=True)
    squared = xp.where(present, squared, farthest) + geometry.floors[None, :, None]
    to_nearest = xp.log(squared[:, 1:].min(2) + xp.stack(residuals, axis=1))
    by_layer = (xp.stack(x, axis=1) for x in (log_lengths, to_all))
    return Distances(squared, to_nearest, *by_layer)


def measured_on_host(fitted: Geometry, layers: Mapping[str, Array]) -> Distances:
    """`measure` in NumPy."""
    return map_host_blocks(functools.partial(measure, fitted), layers)
