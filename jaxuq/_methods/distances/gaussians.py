"""Each class as a Gaussian, and a row's Mahalanobis distance to every one."""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics import matrices

_RIDGE = 3e-4  # Of the mean variance of all rows.


@saved_as("distances.Gaussians")
class Gaussians(NamedTuple):
    """The squared Mahalanobis distance to class `k` is `‖y W[k] − means[k]‖²`."""

    whiteners: Array  # W, [axes, classes, axes], or [axes, 1, axes] if shared
    means: Array  # [classes, axes]


def fit(groups: list[np.ndarray], *, shared: bool) -> Gaussians:
    """From each class's rows, which are centred over all classes.

    A class's own covariance shrinks to the pooled one, and that to a sphere, as if by
    one more row for every four axes.
    """
    width, count = groups[0].shape[1], sum(len(x) for x in groups if len(x) > 1) or 1
    means = np.stack([rows.mean(0) for rows in groups])
    centred = [rows - mean for rows, mean in zip(groups, means, strict=True)]
    scatters = [x.T @ x for x in ([np.concatenate(centred)] if shared else centred)]
    within, prior = np.sum(scatters, 0, np.float64) / count, width / 4
    variance = np.trace(within) / width
    pooled = (count * within + prior * variance * np.eye(width)) / (count + prior)
    ridge = _RIDGE * (variance + np.square(means).mean()) + 1e-16

    def whitener(covariance: np.ndarray) -> np.ndarray:
        return np.linalg.inv(np.linalg.cholesky(covariance + ridge * np.eye(width))).T

    own = (
        (scatter + prior * pooled) / (len(rows) + prior)
        for scatter, rows in zip(scatters, groups, strict=False)
    )
    whiteners = np.array([whitener(x) for x in ([pooled] if shared else own)], "f4")
    means = (means.reshape(len(whiteners), -1, width) @ whiteners).reshape(-1, width)
    return Gaussians(np.ascontiguousarray(whiteners.transpose(1, 0, 2)), means)


def squared_distances(gaussians: Gaussians, rows: Array) -> Array:
    """From each of `rows`, `[n, axes]`, to each class: `[n, classes]`."""
    xp, (whiteners, means) = rows.__array_namespace__(), gaussians
    width, count, _ = whiteners.shape
    whitened = matrices.product(rows, whiteners.reshape(width, -1))
    if count > 1:
        return xp.square(whitened.reshape(-1, count, width) - means[None]).sum(2)
    lengths = xp.square(whitened).sum(1)[:, None] + xp.square(means).sum(1)[None]
    return xp.maximum(lengths - 2 * matrices.product(whitened, means.T), 0)
