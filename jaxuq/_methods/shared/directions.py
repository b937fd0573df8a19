"""A layer's rows as directions and lengths, reduced to their principal axes."""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics import matrices, pca
from jaxuq._numerics.pca import Principal

_LENGTH_WEIGHT = 0.25  # Saved detectors are scored with this, so it never changes.


@saved_as("subspaces.Chart")
class Directions(NamedTuple):
    """PCA of rows at unit length, with a quarter of their log length appended."""

    live: Array  # [width], 0 for a feature that was zero in every training row
    length: Array  # [1], the median length of a row
    principal: Principal


class Projected(NamedTuple):
    coordinates: Array  # [n, axes]
    leftover: Array  # [n], the squared distance off the axes, over its mean
    log_length: Array  # [n], relative to the median


def _lengths(live: Array, typical: Array, rows: Array) -> tuple[Array, Array]:
    """Each row's length, `[n, 1]`, which is never quite zero, and its logarithm."""
    xp = rows.__array_namespace__()
    squares = xp.square(rows * live[None]).sum(1, keepdims=True)
    length = xp.sqrt(squares + xp.square(1e-3 * typical[None]) + matrices.TINY)
    return length, xp.log(length / typical[None])


def fit(rows: np.ndarray, dimensions: int) -> Directions:
    """At most `dimensions` axes."""
    live = np.any(rows, 0).astype(np.float32)
    lengths = np.linalg.norm(rows, axis=1)
    median = np.median(lengths) or lengths.mean() or matrices.LEAST_VARIANCE**0.5
    typical = np.array([median], np.float32)
    length, log_length = _lengths(live, typical, rows)
    polar = np.hstack([rows / length, _LENGTH_WEIGHT * log_length])
    return Directions(live, typical, pca.fit(polar, dimensions))


def project(directions: Directions, rows: Array) -> Projected:
    """For NumPy's arrays or JAX's. The product comes first, which saves a copy."""
    xp, (live, typical, principal) = rows.__array_namespace__(), directions
    mean, axes = principal.mean[None], principal.axes
    length, log_length = _lengths(live, typical, rows)
    last = _LENGTH_WEIGHT * log_length - mean[:, -1:]
    coordinates = matrices.product(rows, axes[:-1]) / length + last * axes[-1:]
    coordinates -= matrices.product(mean[:, :-1], axes[:-1])
    whole = xp.square(rows / length - mean[:, :-1]).sum(1) + xp.square(last[:, 0])
    off = xp.maximum(whole - xp.square(coordinates).sum(1), 0)
    return Projected(coordinates, off / principal.leftover, log_length[:, 0])
