"""How much a row belongs with some others: a kernel ridge regression that `adapt` and
`update` both learn by.
"""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics import knn, nystrom, pca

_JITTER = 1e-5  # For each centre


@saved_as("adaptation.Membership")
class Membership(NamedTuple):
    """It is near 1 among the rows that it was fitted to, and 0 elsewhere."""

    centres: Array  # [centres, dimensions]
    sharpness: Array  # [1]
    weights: Array  # [centres]

    def of(self, points: Array) -> Array:
        kernel = nystrom.kernel(points, self.centres.T, self.sharpness[0])
        return (kernel * self.weights[None]).sum(1)


class Regression(NamedTuple):
    """On some points, which are factored once for any targets."""

    centres: np.ndarray
    sharpness: float
    smoother: nystrom.Smoother

    def fit(self, targets: np.ndarray) -> tuple[Membership, np.ndarray]:
        """The membership, and each point's value of it had that point been left out."""
        weights, left_out = self.smoother(targets)
        sharpness = np.array([self.sharpness], np.float32)
        return Membership(self.centres, sharpness, weights), left_out


def _centres(points: np.ndarray, seeds: np.ndarray, count: int) -> np.ndarray:
    """Up to half are seeds, and the others are the rows nearest to those."""
    inside = pca.thinned(np.flatnonzero(seeds), count // 2)
    outside = np.flatnonzero(~seeds)
    k = min(count, len(outside))
    ranked = knn.nearest_rows(points[inside], points[outside], k).T.ravel()
    _, first = np.unique(ranked, return_index=True)
    beside = outside[ranked[np.sort(first)[: count - len(inside)]]]
    return points[np.concatenate([inside, beside])]


def regression(
    points: np.ndarray, seeds: np.ndarray, count: int, sharpness: float, ridge: float
) -> Regression:
    """With at most `count` centres, at and around the `seeds`, a mask of the points."""
    centres = _centres(points, seeds, count)
    span = nystrom.basis(centres, sharpness, _JITTER * len(centres))
    return Regression(centres, sharpness, nystrom.smoother(span, points, ridge))
