"""A bounded number of training rows that stand for all, and the distances to them.

Sorting them by distance would cost far more than measuring it. So they are dealt into
folds, and the nearest of a fold is about as far as the neighbour of that rank: with 64
folds, the 64th. The mean over folds is then the radius of a kernel.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._methods.familiarity import DISTANCE_FLOOR
from jaxuq._numerics import clustering
from jaxuq._numerics.matrices import product

_FEWEST, _MOST = 512, 4096
_MOST_TARGETS = 2**17  # Landmarks times outputs, which bounds the time and the file.
_NEIGHBORS, _FEWEST_FOLDS = 64, 8  # The first counts training rows.


@saved_as("regression.Landmarks")
class Landmarks(NamedTuple):
    """They repeat to fill the folds. Their methods take NumPy's arrays or JAX's."""

    slopes: Array  # [axes, folds, size], minus twice their coordinates
    offsets: Array  # [folds, size], their squared lengths
    well_predicted: Array  # [folds, size], and false for a repeat

    def squared_distances(self, points: Array) -> Array:
        """From each of the `points` to every landmark, `[n, folds, size]`."""
        xp = points.__array_namespace__()
        squared = product(points, self.slopes.reshape(len(self.slopes), -1))
        squared += self.offsets.reshape(1, -1) + xp.square(points).sum(1)[:, None]
        return xp.maximum(squared, 0).reshape(-1, *self.offsets.shape)

    def to_well_predicted(self, squared: Array, k: int) -> Array:
        """The `k`-th least of each row's `squared` distances to those, `[n]`."""
        xp = squared.__array_namespace__()
        squared = xp.where(self.well_predicted[None], squared, xp.inf)
        squared = squared.reshape(-1, self.offsets.size)
        if k == 1:
            return squared.min(1)
        if isinstance(squared, np.ndarray):
            return np.partition(squared, k - 1)[:, k - 1]
        return -jax.lax.top_k(-squared, k)[0].min(1)


def kernel(squared: Array) -> jax.Array:
    """Each landmark's weight, `[n, landmarks]`, from its `squared` distances.

    It follows the inverse distance, as Shepard (1968) interpolates, and falls to zero
    at the radius. That has twice the floor, so that many copies of a row still count.
    """
    radius = squared.min(2).mean(1)[:, None, None] + 2 * DISTANCE_FLOOR
    weights = jnp.sqrt(radius) * jax.lax.rsqrt(squared + DISTANCE_FLOOR) - 1
    return jax.lax.collapse(jax.nn.relu(weights), 1)


def fit(
    points: np.ndarray, held: np.ndarray, well_predicted: np.ndarray, outputs: int
) -> tuple[Landmarks, np.ndarray, np.ndarray]:
    """The landmarks, their indices in `points`, and the one nearest each point.

    The rows that are `held` out become landmarks only if there is room to spare.
    """
    count = min(int(np.clip(_MOST_TARGETS // outputs, _FEWEST, _MOST)), len(points))
    used, spare = np.flatnonzero(~held), np.flatnonzero(held)
    cells = np.full(len(points), -1)
    if len(used) > count:
        drawn, cells[used] = clustering.cover(points[used], count)
        chosen = used[drawn]
    else:
        chosen = np.append(used, spare)[:count]
    cells[chosen] = np.arange(count)
    if (left := cells < 0).any():
        cells[left] = clustering.nearest_centres(points[left], points[chosen])

    folds = max(_NEIGHBORS * count // len(points), _FEWEST_FOLDS)
    size = -(-count // folds)
    slots = np.arange(size * folds).reshape(size, folds).T
    rows = chosen[slots % count]
    found = Landmarks(
        np.ascontiguousarray(np.moveaxis(-2 * points[rows], 2, 0)),
        np.square(points[rows]).sum(2),
        well_predicted[rows] & (slots < count),
    )
    return found, rows, cells % folds * size + cells // folds
