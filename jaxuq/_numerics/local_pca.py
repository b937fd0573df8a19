"""Local PCA: each class as a few affine patches, and the distance to the nearest.

A patch is the mean and leading axes of the rows around a k-means centre. It stands in
for the affine hull of a query's nearest neighbours (Vincent and Bengio, K-Local
Hyperplane and Convex Distance Nearest Neighbor Algorithms, 2001) at a cost that does
not grow with the training set.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics import clustering, matrices
from jaxuq._numerics.blockwise import map_blocks

_RANK = 15
_FEWEST_ROWS = 4 * _RANK  # For each patch of a class.
_OVERLAP = 2  # Patches that a row belongs to, on average.
_SHRINK = 0.5  # Of a patch's mean variance. An axis with this much is half free.
_POWER_STEPS, _SPARE_AXES = 4, 4
_BLOCK = 256


@saved_as("subspaces.Patches")
class Patches(NamedTuple):
    """Each axis has the length `√(variance / (variance + shrinkage))`, below 1."""

    centres: Array  # [classes, patches, width]
    axes: Array  # [rank, classes, patches, width]


def _leading(covariances: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Leading eigenvalues and vectors by subspace iteration, which is much quicker."""
    basis = np.linalg.qr(covariances[..., : rank + _SPARE_AXES]).Q
    for _ in range(_POWER_STEPS - 1):
        basis = np.linalg.qr(covariances @ basis).Q
    variances, turn = np.linalg.eigh(basis.mT @ covariances @ basis)
    return variances[:, -rank:].clip(0), basis @ turn[..., -rank:]


def _of_class(rows: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """`most` centres and sets of axes. A class with few rows repeats its patches."""
    width = rows.shape[1]
    count = min(max(len(rows) // _FEWEST_ROWS, 1), most)
    size = min(len(rows), _OVERLAP * len(rows) // count)
    distances = clustering.shifted_distances(clustering.k_means(rows, count), rows)
    near = rows[np.argpartition(distances, size - 1)[:, :size]]
    centres = near.mean(1)
    near -= centres[:, None]
    covariances = near.mT @ near / size
    variances, axes = _leading(covariances, min(_RANK, width))
    shrinkage = _SHRINK * np.trace(covariances, axis1=1, axis2=2) / width + 1e-20
    axes *= np.sqrt(variances / (variances + shrinkage[:, None]))[:, None]
    repeated = np.arange(most) % count
    return centres[repeated], axes[repeated].transpose(2, 0, 1)


def fit(groups: list[np.ndarray], most: int) -> Patches:
    """At most `most` patches for each group of rows, none of which may be empty."""
    centres, axes = zip(*(_of_class(rows, most) for rows in groups), strict=True)
    return Patches(np.stack(centres), np.stack(axes, 1))


def squared_distances(patches: Patches, rows: jax.Array) -> jax.Array:
    """From each of `rows`, `[n, width]`, to each class: `[n, classes]`."""
    rank, classes, count, width = patches.axes.shape
    centres, axes = (x.reshape(-1, width).T for x in patches)
    origins = (patches.axes * patches.centres[None]).sum(-1).reshape(1, rank, -1)

    def measure(block: jax.Array) -> jax.Array:
        along = matrices.dot(block, axes).reshape(-1, *origins.shape[1:]) - origins
        distances = jnp.square(centres).sum(0)[None] - 2 * matrices.dot(block, centres)
        distances = (distances - jnp.square(along).sum(1)).reshape(-1, classes, count)
        return distances.min(-1) + jnp.square(block).sum(1, keepdims=True)

    return jnp.maximum(map_blocks(measure, rows, _BLOCK), 0)
