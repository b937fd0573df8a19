"""A layer's principal axes, and how far a row lies from their span."""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics import matrices

_FLOOR = 0.01  # Of the mean variance. It is added to every variance.
_ENOUGH_ROWS = 16_384
_WIDEST_EXACT = 1100  # The exact axes cost the cube of the width.
_OVERSAMPLING, _POWER_ITERATIONS = 32, 2


@saved_as("pca.Principal", residual_variance="leftover")
class Principal(NamedTuple):
    """Coordinates are `(x − mean) axes`, and the residual is relative to its mean."""

    mean: Array  # [width]
    axes: Array  # [width, dimensions], by falling variance
    variances: Array  # [dimensions]
    residual_variance: Array  # [1], the mean squared distance from their span


def thinned(rows: np.ndarray, most: int = _ENOUGH_ROWS) -> np.ndarray:
    """Evenly spaced rows. More than the default would hardly move the leading axes."""
    return rows[:: -(-len(rows) // most)]


def _range(centred: np.ndarray, count: int) -> np.ndarray:
    """An orthonormal basis that nearly spans the leading axes, `[width, count]`.

    Randomized subspace iteration (Halko, Martinsson and Tropp, 2011).
    """
    basis = np.random.default_rng(0).standard_normal((centred.shape[1], count), "f4")
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(centred.T @ (centred @ basis)).Q
    return basis


def _leading(centred: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The largest variances and their axes. Few wide rows need no covariance."""
    rows, width = centred.shape
    if min(rows, width) > max(_WIDEST_EXACT, 2 * count):
        basis = _range(centred, count + _OVERSAMPLING)
        variances, turn = _leading(centred @ basis, count)
        return variances, basis @ turn.astype(np.float32)
    if count <= rows < width / 2:
        _, values, axes = np.linalg.svd(centred, full_matrices=False)
        return np.square(values[:count], dtype=np.float64) / rows, axes[:count].T
    covariance = (centred.T @ centred).astype(np.float64) / rows
    # SciPy has a BLAS of its own, whose threads would compete with NumPy's.
    variances, axes = np.linalg.eigh(covariance)
    return variances[::-1][:count].clip(0), axes[:, ::-1][:, :count]


def fit(rows: np.ndarray, dimensions: int) -> Principal:
    """Units that never vary get no axis, so any change in them is a residual."""
    width = rows.shape[1]
    mean = rows.mean(0, dtype=np.float64).astype(np.float32)
    centred = rows - mean
    variances, axes = _leading(centred, dimensions)
    axes[~centred.any(0)] = 0
    total = np.einsum("nd,nd->n", centred, centred).mean(dtype=np.float64)
    size = max(np.square(mean, dtype=np.float64).mean(), matrices.LEAST_VARIANCE)
    floor = _FLOOR * (total / width or size)
    residual = [max(total - variances.sum(), 0) + floor]
    found = mean, axes, variances + floor, residual
    return Principal(*(np.ascontiguousarray(x, np.float32) for x in found))


def project(principal: Principal, rows: Array) -> tuple[Array, Array]:
    """Coordinates on the axes, and the squared distance off them over its mean."""
    centred = rows - principal.mean[None]
    coordinates = matrices.product(centred, principal.axes)
    off = centred - matrices.product(coordinates, principal.axes.T)
    return coordinates, (off * off).sum(1) / principal.residual_variance
