"""Local PCA: each class as a few affine patches, and the distance to the nearest.

A patch is the mean and leading axes of the rows around a k-means centre. It stands in
for the affine hull of a query's nearest neighbours (Vincent and Bengio, K-Local
Hyperplane and Convex Distance Nearest Neighbor Algorithms, 2001) at a cost that does
not grow with the training set.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics import clustering, matrices
from jaxuq._numerics.blockwise import map_blocks

FEWEST_ROWS = 60  # For each patch of a class that has several.
_OVERLAP = 1.5  # Patches that a row belongs to, on average, where there are many.
_SHRINK = 0.5  # Of a patch's mean variance. An axis with this much is half free.
_POWER_STEPS, _SPARE_AXES = 4, 4
_BLOCK = 128


@saved_as("subspaces.Patches")
class Patches(NamedTuple):
    """Each axis has the length `√(variance / (variance + shrinkage))`, below 1.

    With `v = z − centre`, the squared distance to a patch is `‖v‖² − Σ (axis · v)²`.
    """

    centres: Array  # [classes, patches, width]
    axes: Array  # [rank, classes, patches, width]


@saved_as("distances.Patches")
class AffineMaps(NamedTuple):
    """`Patches` in the form that one product evaluates.

    With `t = z slopes − offsets`, the squared distance is `‖z‖² + t[0] − ‖t[1:]‖²`.
    The width comes first, or XLA would transpose all the slopes in every call.
    """

    slopes: Array  # [width, 1 + rank, classes, patches]
    offsets: Array  # [1 + rank, classes, patches]


def _leading(covariances: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Leading eigenvalues and vectors by subspace iteration, which is much quicker."""
    basis = np.linalg.qr(covariances[..., : rank + _SPARE_AXES]).Q
    for _ in range(_POWER_STEPS - 1):
        basis = np.linalg.qr(covariances @ basis).Q
    variances, turn = np.linalg.eigh(basis.mT @ covariances @ basis)
    return variances[:, -rank:].clip(0), basis @ turn[..., -rank:]


def _of_class(
    rows: np.ndarray, landmarks: np.ndarray, most: int, rank: int, fewest_rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """`most` centres and sets of axes. A class with few rows repeats its patches."""
    width = rows.shape[1]
    count = min(max(len(rows) // fewest_rows, 1), most)
    size = int(_OVERLAP * len(rows) / (count + _OVERLAP - 1))
    seeds = clustering.k_means(landmarks, count)
    blocks = np.split(seeds, range(_BLOCK, count, _BLOCK))
    distances = (clustering.shifted_distances(block, rows) for block in blocks)
    near = np.vstack([rows[np.argpartition(x, size - 1)[:, :size]] for x in distances])
    centres = near.mean(1)
    near -= centres[:, None]
    covariances = near.mT @ near / size
    variances, axes = _leading(covariances, min(rank, width))
    shrinkage = _SHRINK * np.trace(covariances, axis1=1, axis2=2) / width + 1e-20
    axes *= np.sqrt(variances / (variances + shrinkage[:, None]))[:, None]
    repeated = np.arange(most) % count
    return centres[repeated], axes[repeated].transpose(2, 0, 1)


def fit(
    groups: list[np.ndarray],
    most: int,
    rank: int,
    landmarks: list[np.ndarray] | None = None,
    fewest_rows: int = FEWEST_ROWS,
) -> Patches:
    """At most `most` patches of `rank` axes for each group of rows. None may be empty.

    The patches lie around the k-means centres of each group, or of its `landmarks`.
    """
    pairs = zip(groups, landmarks or groups, strict=True)
    found = (_of_class(*pair, most, rank, fewest_rows) for pair in pairs)
    centres, axes = zip(*found, strict=True)
    return Patches(np.stack(centres), np.stack(axes, 1))


def affine(patches: Patches) -> AffineMaps:
    """The same patches, ready for `squared_distances`."""
    xp, centres = patches.centres.__array_namespace__(), patches.centres[None]
    slopes = xp.concat([-2 * centres, patches.axes])
    offsets = (xp.concat([-centres, patches.axes]) * centres).sum(3)
    return AffineMaps(xp.moveaxis(slopes, 3, 0).copy(), offsets)


def squared_distances(patches: AffineMaps, rows: Array) -> Array:
    """From each of `rows`, `[n, width]`, to each class: `[n, classes]`."""
    xp, (slopes, offsets) = rows.__array_namespace__(), patches

    def measure(block: Array) -> Array:
        terms = matrices.product(block, slopes.reshape(len(slopes), -1))
        terms = (terms - offsets.reshape(1, -1)).reshape(-1, *offsets.shape)
        distances = (terms[:, 0] - xp.square(terms[:, 1:]).sum(1)).min(2)
        return xp.maximum(distances + xp.square(block).sum(1, keepdims=True), 0)

    return map_blocks(measure, rows, _BLOCK) if xp is jnp else measure(rows)
