"""Growing a ball into a cluster of any shape, by kernel ridge regression."""

import numpy as np
from scipy import stats

from jaxuq._detector.adjustments.membership import Membership, regression
from jaxuq._numerics import knn
from jaxuq._traffic.scan import Pool

EDGE = 0.125  # The membership at which a cluster stops growing.
_SHARPNESS = 2  # Over the median squared distance between rows
_RIDGE = 3.0
_ROUNDS = 10
_CONTROL_ROWS, _CONTROL_LEVEL = 200, 0.01


def _sharpness(points: np.ndarray) -> float:
    """The bandwidth follows the typical distance between the `points`."""
    shuffled = np.random.default_rng(0).permutation(points)
    return float(_SHARPNESS / np.median(np.square(np.diff(shuffled, axis=0)).sum(1)))


def _local_odds(pool: Pool, seeds: np.ndarray) -> float:
    """The pool's odds of traffic, unless the classes nearby are plainly commoner."""
    familiar = pool.take(pool.is_familiar())
    count = min(_CONTROL_ROWS, len(familiar.points))
    centroid = pool.points[seeds].mean(0)
    control = knn.nearest_rows(centroid[None], familiar.points, count)
    held_out = np.sum(~familiar.is_traffic[control])
    if stats.binom.cdf(held_out, count, 1 / (1 + pool.odds())) > _CONTROL_LEVEL:
        return pool.odds()
    return (count - held_out) / max(held_out, 1)


def grown(
    pool: Pool, seeds: np.ndarray, free: np.ndarray, centres: int
) -> tuple[Membership, np.ndarray]:
    """The membership of the cluster around the `seeds`, and the pool's values of it.

    Within the cluster a row of the traffic has the target 1, and a held-out row cancels
    as many as it stands for. So the regression estimates the share of new rows there
    (du Plessis, Niu and Sugiyama, 2014), and the cluster grows until they run out.
    It grows only into `free` rows, and not into an earlier cluster that it touches.
    """
    fit = regression(pool.points, seeds, centres, _sharpness(pool.points), _RIDGE).fit
    targets = np.where(pool.is_traffic, 1, -_local_odds(pool, seeds))
    found, values = fit(seeds)
    inside, unfamiliar = seeds | free & (values >= 2 * EDGE), free & ~pool.is_familiar()
    for _ in range(_ROUNDS):
        found, values = fit(inside * targets)
        inside = unfamiliar & (values >= EDGE)
    return found, values
