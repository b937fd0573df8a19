"""Keeps the rows with the largest predictions from seeming novel.

Where targets are skewed, those rows lie far apart and have the largest errors. So an
error is judged beside its prediction's size, and a distance gets an allowance for it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics import pca, weighted
from jaxuq._numerics.matrices import TINY

_FEWEST_ROWS, _MOST_ROWS = 12, 128  # That a band's distances are measured on
_KEPT = 0.95
# A band is left alone unless it loses this share of its rows, or lies out in a tail
# that is heavier than a Gaussian's.
_MOST_LOST, _HEAVY_TAIL = 0.2, 5
_ROUNDS = 4
_RIDGE = 1e-3  # Of the features' mean variance


@saved_as("regression.Allowance")
class Allowance(NamedTuple):
    """What is taken off a log squared distance, by the size of the prediction.

    That size is estimated from the row's point, since the prediction itself may change
    where the layers do not, as under a rotation.
    """

    slopes: Array  # [2 axes], from the `_features` to the size, up to a constant
    knots: Array  # [bands + 1], of that, ascending
    excess: Array  # [bands + 1], at those

    def of(self, points: Array) -> Array:
        sizes = (_features(points) * self.slopes[None]).sum(1)
        return points.__array_namespace__().interp(sizes, self.knots, self.excess)


def _features(points: Array) -> Array:
    return points.__array_namespace__().concat([points, abs(points)], axis=1)


def magnitudes(predictions: np.ndarray) -> np.ndarray:
    """How far each row's predictions lie from the median, over the mean of that."""
    gaps = np.abs(predictions.astype(np.float64) - np.median(predictions, 0))
    return np.sqrt(np.square(gaps / (gaps.mean(0) + TINY)).mean(1))


def _slopes(points: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
    rows = pca.thinned(np.arange(len(points)))
    x = np.asarray(_features(points[rows]), np.float64)
    x -= x.mean(0)
    gram = x.T @ x
    ridge = (_RIDGE * gram.diagonal().mean() + TINY) * np.eye(len(gram))
    return np.linalg.solve(gram + ridge, magnitudes[rows] @ x).astype(np.float32)


def fit(
    points: np.ndarray,
    magnitudes: np.ndarray,
    usable: np.ndarray,
    log_distances: Callable[[np.ndarray], Array],
) -> Allowance:
    """From the `usable` training rows, and their `log_distances`, by index, to others.

    The rows fall into bands: the smaller half, the next quarter, and so on. If many
    rows of a band are beyond the distance that 95% of all rows keep, its allowance
    brings as many of its own within it.
    """
    slopes = _slopes(points, magnitudes)
    sizes = _features(points) @ slopes
    rows = np.flatnonzero(usable)
    rows = rows[np.argsort(-sizes[rows], kind="stable")]
    halvings = np.arange(int(np.log2(max(len(rows) / _FEWEST_ROWS, 1))), 0, -1)
    bands = np.split(rows, len(rows) >> halvings)[::-1]
    measured = [x[:: -(-len(x) // _MOST_ROWS)] for x in bands]
    counts = [*map(len, measured)]
    weights = np.repeat(np.divide([*map(len, bands)], counts), counts)
    plain = [np.asarray(log_distances(x)) for x in measured]
    knots, excess = np.array([np.median(sizes[x]) for x in bands]), np.zeros(len(bands))
    needy = np.array([np.median(magnitudes[x]) for x in bands]) > _HEAVY_TAIL
    for _ in range(_ROUNDS):  # The limit falls as the allowances grow.
        allowed = (np.interp(sizes[x], knots, excess) for x in measured)
        distances = [*map(np.subtract, plain, allowed)]
        limit = weighted.quantile(np.concatenate(distances), _KEPT, weights)
        ends = np.array([np.quantile(x, _KEPT) for x in distances])
        needy |= [np.mean(x > limit) > _MOST_LOST for x in distances]
        beyond = needy * np.maximum(ends - max(limit, ends[0]), 0)
        excess = np.maximum.accumulate(excess + beyond)
    # Too few rows lie past the last band's middle to measure. There, a squared distance
    # is taken to grow as the size does.
    top = magnitudes[bands[-1]].clip(1)
    knots = np.append(knots, sizes[rows[0]])
    excess = np.append(
        excess, excess[-1] + needy[-1] * np.log(top.max() / np.median(top))
    )
    return Allowance(slopes, knots.astype(np.float32), excess.astype(np.float32))
