"""One layer's model of the classes, and a row's distances to them."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._methods.distances import patches
from jaxuq._methods.distances.patches import Patches
from jaxuq._numerics import matrices
from jaxuq._numerics.blockwise import map_blocks, sum_blocks

_AXES = 256
_RIDGE = 3e-4  # Of the mean variance. It is added to every covariance.
_ALL_PATCHES = 640  # Shared among the classes, though each gets at least one.
_MOST_COVARIANCES = 16  # More classes than this share one.
_BLOCK = 256
_MOST_VALUES = 2**26  # A larger layer is charted in blocks of rows, to bound memory.

# Saved detectors are scored with these, so they never change.
_PATCH_AXES = 128
_LENGTH_WEIGHT = 0.25
_LEFTOVER_WEIGHT = 0.5
_DISTANCE_FLOOR = 1e-3  # Added to squared distances, or rounding would decide them.


@saved_as("distances.Chart")
class Chart(NamedTuple):
    """From a layer's units to the principal axes of its rows' directions."""

    live: Array  # [width], 0 for a unit that was zero in every training row
    length: Array  # [1], the geometric mean of the rows' lengths
    mean: Array  # [width + 1]
    axes: Array  # [width + 1, axes], by falling variance
    variances: Array  # [axes], with the ridge


@saved_as("distances.Gaussians")
class Gaussians(NamedTuple):
    """The squared Mahalanobis distance to class `k` is `‖y W[k] − means[k]‖²`."""

    whiteners: Array  # W, [axes, classes, axes], or [axes, 1, axes] if shared
    means: Array  # [classes, axes]


@saved_as("distances.Geometry")
class Geometry(NamedTuple):
    chart: Chart
    patches: Patches
    gaussians: Gaussians


class Groups(NamedTuple):
    """Class `k` has the rows `members[k, :sizes[k]]`."""

    members: Array
    sizes: Array


class Measures(NamedTuple):
    """Minus the logarithms of squared distances.

    Attributes:
      log_similarity: To every class's patches, and to its Gaussian: `[2, n, classes]`.
      typicality: For the predicted class, `[3, n]`: the distance to its patches with
        what lies off their axes, the relative Mahalanobis distance, and the plain one.
    """

    log_similarity: Array
    typicality: Array


def padded(count: int) -> int:
    """The next of four sizes in each doubling, so that few programs are compiled."""
    step = 1 << max(count.bit_length() - 3, 3)
    return -(-count // step) * step


def shares_covariance(classes: int) -> bool:
    """Whether so many classes have one covariance, as their own would cost too much."""
    return classes > _MOST_COVARIANCES


def group(labels: np.ndarray, classes: int) -> Groups:
    """For sorted `labels`. A class gives at most twice the mean number of rows."""
    sizes = np.bincount(labels, minlength=classes)
    room = padded(int(min(sizes.max(), 2 * len(labels) // np.count_nonzero(sizes))))
    members = (np.cumsum(sizes) - sizes)[:, None] + np.arange(room)
    found = members % len(labels), sizes.clip(max=room)
    return Groups(*(x.astype(np.int32) for x in found))


def _polar(live: Array, typical: Array, rows: Array) -> jax.Array:
    """Each row's direction, with the logarithm of its length as one more column."""
    squares = jnp.square(rows * live[None]).sum(1, keepdims=True)
    length = jnp.sqrt(squares + jnp.square(1e-3 * typical[None]) + matrices.TINY)
    return jnp.hstack([rows / length, _LENGTH_WEIGHT * jnp.log(length / typical[None])])


@jax.jit
def _chart(rows: Array, real: Array) -> tuple[Chart, jax.Array, jax.Array]:
    """The chart of the `real` rows, their coordinates in it, and the ridge."""
    real = real[:, None]
    live = jnp.any(rows != 0, 0, where=real).astype(jnp.float32)
    squares = jnp.square(rows).sum(1, keepdims=True)
    logs = jnp.mean(jnp.log(squares), 0, where=real & (squares > 0))
    length = jnp.exp(jnp.nan_to_num(logs) / 2)  # 1 if every row is zero.
    count = real.sum(dtype=jnp.float32)
    blocks = math.gcd(len(rows), 32) if rows.size > _MOST_VALUES else 1

    def about(centre: Array, rows: Array, real: Array) -> jax.Array:
        return jnp.where(real, _polar(live, length, rows) - centre[None], 0)

    # About one row, so that float32 keeps small differences and constants stay exact.
    first = _polar(live, length, rows[:1])[0]
    total = sum_blocks(lambda *x: about(first, *x).sum(0), (rows, real), blocks)
    mean = first + total / count
    gram = sum_blocks(lambda *x: matrices.gram(about(mean, *x)), (rows, real), blocks)
    covariance = matrices.lower(gram) / count
    variances, axes = jnp.linalg.eigh(covariance, symmetrize_input=False)
    variances = jnp.maximum(variances[::-1], 0)
    axes = axes[:, ::-1][:, :_AXES] * jnp.append(live, 1)[:, None]
    ridge = _RIDGE * variances.mean() + 1e-16
    chart = Chart(live, length, mean, axes, variances[:_AXES] + ridge)

    def coordinates(block: jax.Array) -> jax.Array:
        return matrices.dot(_polar(live, length, block) - mean[None], axes)

    y = map_blocks(coordinates, jnp.asarray(rows), len(rows) // blocks)
    return chart, jnp.where(real, y, 0), ridge


@jax.jit
def _gaussians(y: Array, groups: Groups, ridge: Array) -> Gaussians:
    """Covariances shrink to the pooled one, with width / 4 pseudo-observations."""
    (classes, room), width = groups.members.shape, y.shape[1]
    sizes = groups.sizes.astype(jnp.float32)
    real = (jnp.arange(room)[None] < groups.sizes[:, None])[..., None]
    rows = jnp.asarray(y)[groups.members]
    means = rows.sum(1, where=real) / jnp.maximum(sizes, 1)[:, None]
    centred = jnp.where(real, rows - means[:, None], 0)
    if shares_covariance(classes):
        centred, sizes = centred.reshape(1, -1, width), sizes.sum(keepdims=True)
    scatters = jax.lax.map(lambda x: matrices.lower(matrices.gram(x)), centred)
    prior = width / 4
    covariances = scatters + prior * scatters.sum(0, keepdims=True) / sizes.sum()
    covariances /= (sizes + prior)[:, None, None]
    covariances += ridge * jnp.eye(width, dtype=jnp.float32)[None]
    whiteners = jax.lax.map(matrices.whitener, covariances)
    by_whitener = means.reshape(len(whiteners), -1, width)
    means = jnp.matmul(by_whitener, whiteners, precision="highest")
    return Gaussians(whiteners.transpose(1, 0, 2), means.reshape(classes, width))


def _patch_scale(chart: Chart) -> jax.Array:
    """Gives the leading coordinates a mean squared length of 1."""
    return jax.lax.rsqrt(chart.variances[:_PATCH_AXES].sum())


@jax.jit
def _for_patches(chart: Chart, y: Array) -> jax.Array:
    return _patch_scale(chart) * y[:, :_PATCH_AXES]


def fit(rows: Array, real: Array, groups: Groups, most_patches: int) -> Geometry:
    """The geometry of the `real` rows, which come first."""
    chart, y, ridge = _chart(rows, real)
    most = min(
        most_patches,
        _ALL_PATCHES // len(groups.sizes),
        groups.members.shape[1] // patches.FEWEST_ROWS,
    )
    return Geometry(
        chart,
        patches.fit(_for_patches(chart, y), *groups, max(most, 1)),
        _gaussians(y, groups, ridge),
    )


def _mahalanobis(gaussians: Gaussians, y: jax.Array) -> jax.Array:
    """Squared distances, `[n, classes]`."""
    whiteners, means = gaussians
    width, count, _ = whiteners.shape
    whitened = matrices.dot(y, whiteners.reshape(width, -1))
    if count > 1:
        return jnp.square(whitened.reshape(-1, count, width) - means[None]).sum(2)
    lengths = jnp.square(whitened).sum(1)[:, None] + jnp.square(means).sum(1)[None]
    return jnp.maximum(lengths - 2 * matrices.dot(whitened, means.T), 0)


@jax.jit
def measure(
    geometry: Geometry, present: Array, predicted: Array, rows: Array
) -> Measures:
    """A class that is not `present` is taken to be as far as the farthest that is."""
    chart, flats, gaussians = geometry
    centred = _polar(chart.live, chart.length, rows) - chart.mean[None]
    y = matrices.dot(centred, chart.axes)

    def distances(block: jax.Array) -> jax.Array:
        distances = patches.squared_distances(flats, _for_patches(chart, block))
        return jnp.stack(
            [distances + _DISTANCE_FLOOR, _mahalanobis(gaussians, block) + 1], 1
        )

    squared = map_blocks(distances, y, _BLOCK).swapaxes(0, 1)
    farthest = squared.max(
        2, keepdims=True, where=present[None, None], initial=_DISTANCE_FLOOR
    )
    squared = jnp.where(present[None, None], squared, farthest)

    own = jnp.take_along_axis(squared, predicted[None, :, None], 2)[..., 0]
    z = _for_patches(chart, y)
    leftover = jnp.square(_patch_scale(chart) * centred).sum(1) - jnp.square(z).sum(1)
    whole = own[0] + _LEFTOVER_WEIGHT * jnp.maximum(leftover, 0)
    background = 1 + (jnp.square(y) / chart.variances[None]).sum(1)
    typicality = jnp.stack([whole, own[1] / background, own[1]])
    return Measures(-jnp.log(squared), -jnp.log(typicality))
