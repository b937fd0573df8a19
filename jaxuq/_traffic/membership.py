"""Growing a ball into a cluster of any shape, by kernel ridge regression."""

import numpy as np
from scipy import stats

from jaxuq._detector.adjustments.clusters import Membership
from jaxuq._numerics import knn, nystrom, pca
from jaxuq._traffic.scan import Pool

EDGE = 0.125  # The membership at which a cluster stops growing.
_SHARPNESS = 2  # Over the median squared distance between rows
_RIDGE = 3.0
_JITTER = 1e-5  # For each centre
_ROUNDS = 10
_CONTROL_ROWS, _CONTROL_LEVEL = 200, 0.01


def _centres(pool: Pool, seeds: np.ndarray, count: int) -> np.ndarray:
    """Up to half are seeds, and the others are the rows nearest to those."""
    inside = pca.thinned(np.flatnonzero(seeds), count // 2)
    outside = np.flatnonzero(~seeds)
    k = min(count, len(outside))
    ranked = knn.nearest_rows(pool.points[inside], pool.points[outside], k).T.ravel()
    _, first = np.unique(ranked, return_index=True)
    beside = outside[ranked[np.sort(first)[: count - len(inside)]]]
    return pool.points[np.concatenate([inside, beside])]


def basis(points: np.ndarray, centres: np.ndarray) -> nystrom.Basis:
    """With a bandwidth that follows the typical distance between the `points`."""
    shuffled = np.random.default_rng(0).permutation(points)
    typical = np.median(np.square(np.diff(shuffled, axis=0)).sum(1))
    return nystrom.basis(centres, float(_SHARPNESS / typical), _JITTER * len(centres))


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


def grown(pool: Pool, seeds: np.ndarray, centres: int) -> tuple[Membership, np.ndarray]:
    """The membership of the cluster around the `seeds`, and the pool's values of it.

    Within the cluster a row of the traffic has the target 1, and a held-out row cancels
    as many as it stands for. So the regression estimates the share of new rows there
    (du Plessis, Niu and Sugiyama, 2014), and the cluster grows until they run out.
    """
    landmarks = _centres(pool, seeds, centres)
    span = basis(pool.points, landmarks)
    fit = nystrom.smoother(span, pool.points, _RIDGE)
    targets = np.where(pool.is_traffic, 1, -_local_odds(pool, seeds))
    weights, values = fit(seeds)
    inside, unfamiliar = seeds | (values >= 2 * EDGE), ~pool.is_familiar()
    for _ in range(_ROUNDS):
        weights, values = fit(inside * targets)
        inside = unfamiliar & (values >= EDGE)
    sharpness = np.array([span.sharpness], np.float32)
    return Membership(landmarks, sharpness, weights), values
