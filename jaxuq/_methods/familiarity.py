"""What the defaults without classes share: a space, and a score with its junk limit.

The space and the limit are the classifier's, with clusters in the place of classes.
Each method measures its own distance to the training rows in that space. The fit runs
in NumPy, and `Frame.place` takes NumPy's arrays or JAX's.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array, InputError
from jaxuq._data.reservoir import Sample
from jaxuq._methods.distances import gaussians, joint, support
from jaxuq._methods.distances.gaussians import TiedGaussians
from jaxuq._methods.distances.geometry import Distances, Space
from jaxuq._methods.distances.joint import Joint
from jaxuq._methods.distances.support import Support
from jaxuq._methods.protocol import Method, Scores
from jaxuq._methods.shared import lengths, normalized_pca, validation
from jaxuq._methods.shared.normalized_pca import NormalizedPCA, Projected
from jaxuq._numerics import clustering, pca
from jaxuq._numerics.blockwise import map_host_blocks
from jaxuq._numerics.matrices import product

FEWEST_ROWS = 8
_CLUSTERS, _CLUSTER_ROWS = 32, 32
_LEAST_WEIGHT = 1e-6  # Of the heaviest layer's
_NEARLY_LINEAR = 100  # A least length under which only extreme rows are scaled.
_SLACK = 0.25  # On the support's limit, or the familiar rows there rank as novel.

# Added to squared distances, or rounding would decide the least ones. Saved detectors
# are scored with this, so it never changes.
DISTANCE_FLOOR = 1e-3


class Placed(NamedTuple):
    """Some rows in a `Frame`."""

    points: Array  # [n, joined axes]
    off_axes: Array  # [n], what the axes leave out, as a part of a squared distance
    layers: dict[str, Projected]

    def log_distances(self, squared: Array) -> Array:
        """From the `squared` distances of the points to the training rows."""
        xp = squared.__array_namespace__()
        return xp.log(squared + self.off_axes + DISTANCE_FLOOR)


@saved_as("familiarity.Frame")
class Frame(NamedTuple):
    """A `Space`, and what it takes to measure how far a row lies off its axes."""

    origins: dict[str, Array]  # [width], subtracted from each layer first
    space: Space
    scales: Array  # [Σ axes], of the layers' coordinates before they are joined
    residual_scales: Array  # [layers], likewise of their squared residuals
    off_weight: Array  # [1], of a squared distance off the axes, against one on them

    def place(self, layers: Mapping[str, Array]) -> Placed:
        found = {
            name: _project(fitted, self.origins[name], layers[name])
            for name, fitted in sorted(self.space.layers.items())
        }
        coordinates, residuals, _ = zip(*found.values(), strict=True)
        xp, scales = coordinates[0].__array_namespace__(), self.scales[None]
        together = xp.concat(coordinates, axis=1)
        points = product(together, self.space.joining)
        restored = product(points, self.space.joining.T) / scales
        off = xp.square(together * scales - restored).sum(1)
        off += (xp.stack(residuals, axis=1) * self.residual_scales[None]).sum(1)
        return Placed(points, self.off_weight * off, found)


@saved_as("familiarity.Familiarity")
class Familiarity(NamedTuple):
    frame: Frame
    gaussians: dict[str, TiedGaussians]  # Of the clusters, in each layer
    support: Support
    usual_lengths: dict[str, lengths.Range]
    joint: Joint

    def scores(
        self,
        layers: Mapping[str, Array],
        placed: Placed,
        log_distances: Array,
        allowance: Array | float = 0,
    ) -> Scores:
        """Minus the `log_distances`, lowered for a row that any layer shows as junk.

        The `allowance`, `[n]`, is taken off those, and off each layer's own.
        """
        distances = _to_clusters(self.frame, self.gaussians, placed, allowance)
        margins = _support_margins(self.support, distances)
        usual = sorted(self.usual_lengths.items())
        margins -= jnp.stack([lengths.penalty(x, layers[k]) for k, x in usual], 1)
        familiar = allowance - log_distances
        no_doubt = jnp.full_like(log_distances, jnp.inf)
        found = self.joint.scores(no_doubt, familiar, margins, self.gaussians)
        return found._replace(errors=None, novelty=None)


class Layer(NamedTuple):
    """One layer's axes, and the sample on them."""

    origin: np.ndarray
    pca: NormalizedPCA
    rows: Projected

    @property
    def variance(self) -> float:
        """In all directions, those off the axes included."""
        principal = self.pca.principal
        return float(principal.variances.sum() + principal.residual_variance[0])

    @property
    def dimensions(self) -> float:
        """How many the rows fill: the participation ratio `(Σλ)² / Σλ²`."""
        return 1 / float(np.square(self.pca.principal.variances / self.variance).sum())


def _project(fitted: NormalizedPCA, origin: Array, rows: Array) -> Projected:
    return normalized_pca.project_exactly(fitted, rows - origin[None])


def _to_clusters(
    frame: Frame,
    clusters: Mapping[str, TiedGaussians],
    placed: Placed,
    allowance: Array | float,
) -> Distances:
    """What `support` reads of `geometry.measure`. The other fields are empty."""
    xp, nearest, log_lengths = placed.points.__array_namespace__(), [], []
    for name, (y, residual, log_length) in sorted(placed.layers.items()):
        squared = 1 + gaussians.squared_distances(clusters[name], y).min(1)
        dropped = max(len(frame.origins[name]) - y.shape[1], 1)
        nearest.append(xp.log(squared + dropped * residual) - allowance)
        log_lengths.append(log_length)
    return Distances(*[np.zeros(0)] * len(Distances._fields))._replace(
        to_nearest=xp.stack(nearest, axis=1), log_lengths=xp.stack(log_lengths, axis=1)
    )


def _support_margins(tails: Support, distances: Distances) -> Array:
    """How far each row lies within the support in each layer, `[n, layers]`."""
    return tails.limit[None] - support.outlyingness(tails, distances).max(1)


def validation_rows(method: Method, sample: Sample) -> np.ndarray:
    """A mask of the rows to leave out of the fit."""
    held = validation.split(sample, method.output)
    if held.sum() < 2:
        raise InputError(
            f"{type(method).__name__} needs about {FEWEST_ROWS} distinct training "
            f"rows, and these {len(held)} have too few. Add rows."
        )
    validation.check_size(held.sum())
    return held


def fit_layers(
    layers: Mapping[str, Array], used: np.ndarray, *, axes: int, normalize: bool = True
) -> dict[str, Layer]:
    """At most so many `axes` in each layer, of the rows that are `used`.

    Unless they are to be scaled to unit length, rows are taken about their mean.
    """

    def fit_layer(rows: Array) -> Layer:
        chosen = np.asarray(rows[pca.thinned(np.flatnonzero(used))])
        count = min(axes, len(chosen))
        if normalize:
            origin = np.zeros(chosen.shape[1], np.float32)
            fitted = normalized_pca.fit(chosen, count)
        else:
            origin = chosen.mean(0, np.float64).astype(np.float32)
            fitted = normalized_pca.fit(chosen - origin, count, _NEARLY_LINEAR)
        project = functools.partial(_project, fitted, origin)
        return Layer(origin, fitted, map_host_blocks(project, rows))

    return {name: fit_layer(rows) for name, rows in layers.items()}


def join(
    layers: Mapping[str, Layer],
    used: np.ndarray,
    *,
    weights: Mapping[str, float],
    axes: int,
    off_weight: float,
    whitening: float = 0,
) -> tuple[Frame, np.ndarray]:
    """The frame of the rows that are `used`, and every row's point in it.

    Args:
      layers: From `fit_layers`.
      used: A mask of the sample.
      weights: Each layer's share of the variance, up to a factor.
      axes: The most to join the layers on.
      off_weight: As in `Frame`.
      whitening: From 0 for none to 1 for axes of equal variance in each layer.
    """
    names = sorted(layers)
    shares = np.array([weights[name] for name in names])
    shares = np.maximum(shares / shares.max(), _LEAST_WEIGHT)
    gains, residual_scales = [], []
    for name, share in zip(names, shares / shares.sum(), strict=True):
        principal = layers[name].pca.principal
        gain = principal.variances.astype(np.float64) ** -whitening
        gains.append(gain * share / (gain @ principal.variances))
        residual_scales.append(gains[-1][-1] * principal.residual_variance[0])

    scales = np.sqrt(np.concatenate(gains)).astype(np.float32)
    coordinates = np.hstack([layers[name].rows.coordinates for name in names])
    scaled = coordinates[pca.thinned(np.flatnonzero(used))] * scales
    joining = scales[:, None] * pca.fit(scaled, min(axes, len(scaled))).axes
    frame = Frame(
        {name: layers[name].origin for name in names},
        Space({name: layers[name].pca for name in names}, joining),
        scales,
        np.array(residual_scales, np.float32),
        np.array([off_weight], np.float32),
    )
    return frame, coordinates @ joining


def fit_clusters(
    layers: Mapping[str, Layer], points: np.ndarray, used: np.ndarray
) -> dict[str, TiedGaussians]:
    """Rows that lie apart get a Gaussian of their own, so they are not junk."""
    chosen = pca.thinned(np.flatnonzero(used))
    count = int(np.clip(len(chosen) // _CLUSTER_ROWS, 1, _CLUSTERS))
    _, cells = clustering.cover(points[chosen], count)
    members = [chosen[cells == cell] for cell in np.unique(cells)]
    return {
        name: gaussians.fit([np.asarray(x.rows.coordinates[rows]) for rows in members])
        for name, x in sorted(layers.items())
    }


def fit(
    sample: Sample,
    held: np.ndarray,
    layers: Mapping[str, Layer],
    frame: Frame,
    points: np.ndarray,
    squared: Array,
    allowance: Array | float = 0,
) -> tuple[Familiarity, np.ndarray]:
    """The familiarity, and the log distances of the rows that were `held` out of it.

    Args:
      sample: The training rows.
      held: From `validation_rows`.
      layers: From `fit_layers`.
      frame: From `join`.
      points: Likewise.
      squared: The distances of the `held` points from the others.
      allowance: As in `Familiarity.scores`, for those rows.
    """
    clusters = fit_clusters(layers, points, ~held)
    aside = sample.take(held)
    placed = map_host_blocks(frame.place, aside.activations.layers)
    distances = _to_clusters(frame, clusters, placed, allowance)
    tails = support.fit(distances, np.zeros(held.sum(), int), aside.weights)
    tails = tails._replace(limit=tails.limit + _SLACK)
    log_distances = np.asarray(placed.log_distances(squared))
    combined = joint.fit(
        np.full_like(log_distances, np.inf),
        allowance - log_distances,
        _support_margins(tails, distances).min(1),
        np.ones(held.sum(), bool),
        aside.weights,
    )
    usual = jax.tree.map(lengths.fit, dict(sample.activations.layers))
    return Familiarity(frame, clusters, tails, usual, combined), log_distances
