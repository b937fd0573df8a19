"""The classes as Gaussians of one covariance, and a row's distance to every one."""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics import matrices

_RIDGE = 3e-4  # Of the mean variance of all rows.


@saved_as("distances.TiedGaussians")
class TiedGaussians(NamedTuple):
    """The squared Mahalanobis distance to class `k` is `‖y whitener − means[k]‖²`."""

    whitener: Array  # [axes, axes]
    means: Array  # [classes, axes]


def fit(groups: list[np.ndarray]) -> TiedGaussians:
    """Fits the Gaussians to each class's rows. All rows together have a mean of zero.

    Their covariance shrinks to a sphere, as if by one more row for every four axes.
    """
    width, count = groups[0].shape[1], sum(len(x) for x in groups if len(x) > 1) or 1
    means = np.stack([rows.mean(0) for rows in groups])
    centred = np.vstack([rows - mean for rows, mean in zip(groups, means, strict=True)])
    scatter, prior = (centred.T @ centred).astype(np.float64), width / 4
    variance = np.trace(scatter) / count / width
    pooled = (scatter + prior * variance * np.eye(width)) / (count + prior)
    ridge = _RIDGE * (variance + np.square(means).mean()) + 1e-16
    factor = np.linalg.cholesky(pooled + ridge * np.eye(width))
    whitener = np.ascontiguousarray(np.linalg.inv(factor).T, np.float32)
    return TiedGaussians(whitener, means @ whitener)


def squared_distances(gaussians: TiedGaussians, rows: Array) -> Array:
    """From each of `rows`, `[n, axes]`, to each class: `[n, classes]`."""
    xp, (whitener, means) = rows.__array_namespace__(), gaussians
    whitened = matrices.product(rows, whitener)
    lengths = xp.square(whitened).sum(1)[:, None] + xp.square(means).sum(1)[None]
    return xp.maximum(lengths - 2 * matrices.product(whitened, means.T), 0)
