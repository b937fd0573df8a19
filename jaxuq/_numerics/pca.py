"""A layer's principal axes, and how far a row lies from their span."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics import matrices

_FLOOR = 0.01  # Of the mean variance. It is added to every variance.


@saved_as("pca.Principal")
class Principal(NamedTuple):
    mean: Array  # [width]
    axes: Array  # [width, dimensions], by falling variance
    variances: Array  # [dimensions]
    leftover: Array  # [1], the mean squared distance from the span of the axes


def fit(rows: np.ndarray, dimensions: int) -> Principal:
    """Units that never vary get no axis, so any change in them counts as leftover."""
    width = rows.shape[1]
    mean = rows.mean(0, dtype=np.float64).astype(np.float32)
    centred = rows - mean
    covariance = (centred.T @ centred).astype(np.float64) / len(rows)
    leading = max(width - dimensions, 0), width - 1
    variances, axes = linalg.eigh(covariance, subset_by_index=leading)
    axes[np.diag(covariance) == 0] = 0
    total = np.trace(covariance)
    size = max(np.square(mean, dtype=np.float64).mean(), matrices.LEAST_VARIANCE)
    floor = _FLOOR * (total / width or size)
    leftover = [max(total - variances.sum(), 0) + floor]
    found = mean, axes[:, ::-1], variances[::-1].clip(0) + floor, leftover
    return Principal(*(np.ascontiguousarray(x, np.float32) for x in found))


def project(
    principal: Principal, rows: Array, rough: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Coordinates on the axes, and the squared distance off them over its mean.

    A `rough` one saves a product, and may be out by 1e-5 times the width.
    """
    centred = jnp.asarray(rows) - principal.mean[None]
    coordinates = matrices.dot(centred, principal.axes)
    if rough:
        off = jnp.square(centred).sum(1) - jnp.square(coordinates).sum(1)
    else:
        off = jnp.square(centred - matrices.dot(coordinates, principal.axes.T)).sum(1)
    return coordinates, jnp.maximum(off, 0) / principal.leftover
