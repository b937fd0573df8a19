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
from jaxuq._methods.distances.gaussians import Gaussians
from jaxuq._methods.shared import directions, validation
from jaxuq._methods.shared.by_class import rows_by_class
from jaxuq._methods.shared.directions import Directions
from jaxuq._numerics import clustering, local_pca, matrices, pca
from jaxuq._numerics.blockwise import map_host_blocks
from jaxuq._numerics.local_pca import AffineMaps

# These trade accuracy for the time to score.
_FEWEST_AXES, _MOST_AXES = 64, 256  # Of a layer. Joined layers may have the most too.
_MOST_COVARIANCES, _THEIR_AXES = 16, 96  # More classes than this share a covariance.
_ALL_PATCHES, _RANK = 640, 11  # The classes share the patches, but each gets one.
_FEWEST_PATCH_AXES, _MOST_PATCH_AXES = 56, 128  # With 64 patches a class, and with few
_MOST_JOINED = 1024  # Coordinates that enter the joined PCA, whose cost is cubic.

_QUERIES, _REFERENCES = 1024, 8192  # Rows that the layers' weights are learnt from.
DISTANCE_FLOOR = 1e-3  # Saved detectors are scored with this, so it never changes.


@saved_as("distances.Layer")
class Layer(NamedTuple):
    directions: Directions
    gaussians: Gaussians  # With a shared covariance


@saved_as("distances.JoinedGeometry")
class Geometry(NamedTuple):
    """The joined space is the layers' coordinates, scaled, on their principal axes."""

    layers: dict[str, Layer]
    scales: Array  # [Σ axes], of the layers' coordinates, in the order of their names
    leftover_scales: Array  # [layers]
    axes: Array  # [Σ axes, joined axes]
    variances: Array  # [joined axes]
    gaussians: Gaussians
    patches: AffineMaps  # On the leading joined axes
    present: Array  # [classes], whether it has any rows


class Distances(NamedTuple):
    """Squared distances. The joined space comes first, and then each layer.

    Attributes:
      to_classes: To their patches, then their Gaussians: `[n, 2 + layers, classes]`.
      to_all: To the Gaussian of all rows, `[n, 1 + layers]`.
      leftover: Off the patches' axes, in their units, and then off each layer's axes,
        as a Mahalanobis distance: `[n, 1 + layers]`.
      log_lengths: The rows' own, `[n, layers]`.
    """

    to_classes: Array
    to_all: Array
    leftover: Array
    log_lengths: Array


def layer_weights(sample: Sample) -> dict[str, float]:
    """Each layer's share of the joined space.

    It is the layer's weight in a stack of nearest-neighbour classifiers, times the
    dimensions that its rows fill. A network's last layers have collapsed onto its own
    answers, so they classify its training rows well and add little to the logits.
    """
    few = sample.take(slice(None, None, -(-len(sample.labels) // _REFERENCES)))
    aside = validation.folds(few, most=_QUERIES) == 1
    layers = sample.activations.layers
    if len(layers) == 1 or not aside.any():
        return dict.fromkeys(layers, 1 / len(layers))
    classes, starts = np.unique(few.labels[~aside], return_index=True)
    similarities, dimensions = [], []
    for rows in few.activations.layers.values():
        rows = rows / (np.linalg.norm(rows, axis=1, keepdims=True) + matrices.TINY)
        rows -= rows.mean(0, dtype=np.float64).astype(np.float32)
        queries = rows[aside]
        variance, filled = pca.spectrum(queries)
        shifted = clustering.shifted_distances(queries, rows[~aside])
        nearest = np.minimum.reduceat(shifted, starts, 1)
        squared = np.maximum(nearest + np.square(queries).sum(1, keepdims=True), 0)
        similarities.append(-np.log(squared / variance + DISTANCE_FLOOR))
        dimensions.append(filled)
    stacked = np.stack(similarities, 1)
    labels, rows = np.searchsorted(classes, few.labels[aside]), np.ones(aside.sum())
    found = stacking.fit(stacked, labels, rows) * stacking.margins(stacked, rows)
    shares = (found + 1e-6) * dimensions + 1e-12
    return dict(zip(layers, (shares / shares.sum()).tolist(), strict=True))


def _patches(
    joined: np.ndarray, logits: Array, labels: np.ndarray, most: int
) -> AffineMaps:
    """They are densest where the model is least sure, since errors are made there."""
    classes = logits.shape[1]
    own = labels[:, None] == np.arange(classes)
    margins = logits[own] - np.max(logits, 1, where=~own, initial=-np.inf)
    rows_allow = np.bincount(labels).max() // local_pca.FEWEST_ROWS
    most = max(min(most, _ALL_PATCHES // classes, rows_allow), 1)
    axes = np.clip(
        64 * _FEWEST_PATCH_AXES // most, _FEWEST_PATCH_AXES, _MOST_PATCH_AXES
    )
    groups = rows_by_class(joined[:, :axes], labels, classes)
    # k-means runs on the hardest quarter of each class, and a random quarter.
    landmarks = [
        rows[(margin <= np.quantile(margin, 0.25)) | (np.arange(len(rows)) % 4 == 0)]
        for rows, margin in zip(
            groups, rows_by_class(margins, labels, classes), strict=True
        )
    ]
    return local_pca.affine(local_pca.fit(groups, most, _RANK, landmarks))


def fit_directions(sample: Sample, used: np.ndarray) -> dict[str, Directions]:
    """The principal axes of each layer's rows that are `used`."""
    classes, most = sample.activations.logits.shape[1], max(used.sum() // 3, 1)
    rows = pca.thinned(np.flatnonzero(used))

    def of_layer(layer: Array) -> Directions:
        # Projecting on a quarter of the width costs a quarter of a dense layer.
        wanted = max(_FEWEST_AXES, layer.shape[1] // 4, 4 * classes)
        return directions.fit(np.asarray(layer[rows]), min(wanted, _MOST_AXES, most))

    return {name: of_layer(x) for name, x in sample.activations.layers.items()}


def _joined_axes(scaled: np.ndarray, count: int) -> tuple[np.ndarray, Array]:
    """Principal axes and their variances, among the coordinates that vary most."""
    rows = pca.thinned(scaled)
    columns = np.sort(np.argsort(-np.einsum("nd,nd->d", rows, rows))[:_MOST_JOINED])
    principal = pca.fit(rows.take(columns, 1), count)
    axes = np.zeros((scaled.shape[1], len(principal.variances)), np.float32)
    axes[columns] = principal.axes
    return axes, principal.variances


def fit(
    sample: Sample,
    used: np.ndarray,
    projections: Mapping[str, Directions],
    weights: Mapping[str, float],
    most_patches: int,
) -> Geometry:
    """The geometry of the rows that are `used`, under their true labels."""
    labels, logits = sample.labels[used], sample.activations.logits[used]
    classes = logits.shape[1]
    layers, coordinates, scales, leftover_scales = {}, [], [], []
    for name, found in sorted(projections.items()):
        rows = sample.activations.layers[name]
        y = map_host_blocks(functools.partial(directions.project, found), rows)[0][used]
        groups = rows_by_class(np.asarray(y), labels, classes)
        layers[name] = Layer(found, gaussians.fit(groups, shared=True))
        coordinates.append(y)
        # Slightly whitened, to a mean squared length of the layer's weight.
        variances = found.principal.variances
        gains = variances**-0.25
        scales.append(np.sqrt(weights[name] * gains / (gains @ variances)))
        leftover_scales.append(
            weights[name] * found.principal.leftover / sum(variances)
        )

    scale, shared = np.concatenate(scales), classes > _MOST_COVARIANCES
    scaled = np.hstack(coordinates)
    scaled *= scale[None]
    most = min(_MOST_AXES if shared else _THEIR_AXES, max(len(used) // 4, 1))
    axes, variances = _joined_axes(scaled, most)
    joined = scaled @ axes
    return Geometry(
        layers,
        scale,
        np.concatenate(leftover_scales),
        axes,
        variances,
        gaussians.fit(rows_by_class(joined, labels, classes), shared=shared),
        _patches(joined, logits, labels, most_patches),
        np.bincount(labels, minlength=classes) > 0,
    )


def with_absent_classes(squared: Array, present: Array) -> Array:
    """A class that is not `present` is as far as the farthest that is."""
    xp, present = squared.__array_namespace__(), present[None, None]
    farthest = xp.where(present, squared, DISTANCE_FLOOR).max(2, keepdims=True)
    return xp.where(present, squared, farthest)


def measure(geometry: Geometry, layers: Mapping[str, Array]) -> Distances:
    """The distances of the rows of `layers`."""
    names = sorted(geometry.layers)
    fitted = [geometry.layers[name] for name in names]
    ys, leftovers, log_lengths = zip(
        *(directions.project(geometry.layers[k].directions, layers[k]) for k in names),
        strict=True,
    )
    xp = ys[0].__array_namespace__()
    scaled = xp.concat(ys, axis=1) * geometry.scales[None]
    joined = matrices.product(scaled, geometry.axes)
    leading = joined[:, : len(geometry.patches.slopes)]

    spaces = [(joined, geometry.gaussians, geometry.variances)] + [
        (y, x.gaussians, x.directions.principal.variances)
        for y, x in zip(ys, fitted, strict=True)
    ]
    to_classes = [
        local_pca.squared_distances(geometry.patches, leading) + DISTANCE_FLOOR,
        *(1 + gaussians.squared_distances(model, y) for y, model, _ in spaces),
    ]
    to_all = [1 + (xp.square(y) / variances[None]).sum(1) for y, _, variances in spaces]

    leftover = xp.stack(leftovers, axis=1)
    off_patches = xp.square(scaled).sum(1) - xp.square(leading).sum(1)
    off_patches += (leftover * geometry.leftover_scales[None]).sum(1)
    # Each axis that a layer's PCA dropped has the mean of their variances.
    dropped = [
        max(len(x.directions.live) - len(x.gaussians.whiteners), 1) for x in fitted
    ]
    leftover *= np.array([dropped], np.float32)
    return Distances(
        with_absent_classes(xp.stack(to_classes, axis=1), geometry.present),
        xp.stack(to_all, axis=1),
        xp.concat([xp.maximum(off_patches, 0)[:, None], leftover], axis=1),
        xp.stack(log_lengths, axis=1),
    )
