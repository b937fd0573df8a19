"""PCA of a layer's rows at unit length, with their log length as one more feature."""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics import matrices, pca
from jaxuq._numerics.pca import Principal

_LENGTH_WEIGHT, _LEAST_LENGTH = 0.25, 1e-3


@saved_as("subspaces.Chart")
class NormalizedPCA(NamedTuple):
    """Principal axes of `(x / s, length_weight · log(s / length))` for a row `x`.

    Here `s² = ‖x · live‖² + (least_length · length)²`.
    """

    live: Array  # [width], 0 for a feature that was zero in every training row
    length: Array  # [1], the median length of a row
    principal: Principal
    length_weight: Array  # [1], of the log length
    least_length: Array  # [1], over the median


class Projected(NamedTuple):
    coordinates: Array  # [n, axes]
    residual: Array  # [n], the squared distance off the axes, over its mean
    log_length: Array  # [n], relative to the median


def _lengths(fitted: NormalizedPCA, rows: Array) -> tuple[Array, Array]:
    """Each row's length, `[n, 1]`, which is never quite zero, and its logarithm."""
    xp, least = rows.__array_namespace__(), fitted.least_length * fitted.length
    squares = xp.square(rows * fitted.live[None]).sum(1, keepdims=True)
    length = xp.sqrt(squares + xp.square(least[None]) + matrices.TINY)
    return length, xp.log(length / fitted.length[None])


def _polar(fitted: NormalizedPCA, rows: Array) -> tuple[Array, Array]:
    """What the axes are of, `[n, width + 1]`, and the log lengths, `[n]`."""
    length, log_length = _lengths(fitted, rows)
    features = [rows / length, fitted.length_weight[None] * log_length]
    return rows.__array_namespace__().concat(features, axis=1), log_length[:, 0]


def fit(
    rows: np.ndarray, dimensions: int, least_length: float = _LEAST_LENGTH
) -> NormalizedPCA:
    """At most `dimensions` axes."""
    live = np.any(rows, 0).astype(np.float32)
    lengths = np.linalg.norm(rows, axis=1)
    median = np.median(lengths) or lengths.mean() or matrices.LEAST_VARIANCE**0.5
    no_axes = Principal(*np.zeros((4, 0), np.float32))
    settings = np.array([[median], [_LENGTH_WEIGHT], [least_length]], np.float32)
    typical, weight, least = settings
    fitted = NormalizedPCA(live, typical, no_axes, weight, least)
    polar, _ = _polar(fitted, rows)
    return fitted._replace(principal=pca.fit(np.asarray(polar), dimensions))


def project(fitted: NormalizedPCA, rows: Array) -> Projected:
    """For NumPy's arrays or JAX's. The product comes first, which saves a copy."""
    xp, principal = rows.__array_namespace__(), fitted.principal
    mean, axes = principal.mean[None], principal.axes
    length, log_length = _lengths(fitted, rows)
    last = fitted.length_weight[None] * log_length - mean[:, -1:]
    coordinates = matrices.product(rows, axes[:-1]) / length + last * axes[-1:]
    coordinates -= matrices.product(mean[:, :-1], axes[:-1])
    whole = xp.square(rows / length - mean[:, :-1]).sum(1) + xp.square(last[:, 0])
    off = xp.maximum(whole - xp.square(coordinates).sum(1), 0)
    return Projected(coordinates, off / principal.residual_variance, log_length[:, 0])


def project_exactly(fitted: NormalizedPCA, rows: Array) -> Projected:
    """`project` at twice the cost, with a residual that does not cancel.

    That matters where rows fill few of a wide layer's dimensions, as a regressor's do.
    """
    polar, log_length = _polar(fitted, rows)
    return Projected(*pca.project(fitted.principal, polar), log_length)
