"""Is the input junk: outside the support of the training rows, in any one layer?"""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._methods.distances.geometry import Distances
from jaxuq._numerics import weighted

_LEVELS = 0.5, 0.9, 0.99  # A tail runs from the second of these quantiles to the third.
# Bounds on a tail's length, over the gap from the median to its start. A normal
# distribution has the first.
_TAIL_RATIOS = 0.8, 2
_LEAST_TAIL = 0.02
_FAMILIAR_SHARE = 0.996  # Of the validation rows, which the support should hold.
_LIMITS = 1.5, 2.5  # Bounds on the support's limit, in lengths of the tail.


@saved_as("distances.Tails")
class Support(NamedTuple):
    """The upper tail of each of the `_statistics`, among the validation rows."""

    starts: Array  # [2, layers]
    lengths: Array  # [2, layers]
    limit: Array  # [1], the greatest `outlyingness` within the support


def _statistics(distances: Distances) -> Array:
    """Each layer's log distance, at unit length and at the row's own: `[n, 2, L]`."""
    nearest, log_lengths = distances.to_nearest, distances.log_lengths
    return nearest.__array_namespace__().stack(
        [nearest, nearest + 2 * log_lengths], axis=1
    )


def outlyingness(support: Support, distances: Distances) -> Array:
    """How many lengths each statistic is past the start of its tail, `[n, 2, L]`."""
    return (_statistics(distances) - support.starts[None]) / support.lengths[None]


def fit(distances: Distances, labels: np.ndarray, weights: np.ndarray) -> Support:
    """Finds each statistic's upper tail among validation rows, and the support's limit.

    Each class weighs as much as one of its rows, so that a small class cannot fill the
    tail. Few rows understate a tail, and junk overstates it, so its length is bounded.
    """
    weights = weights / np.bincount(labels)[labels]
    median, start, end = np.apply_along_axis(
        weighted.quantile, 0, _statistics(distances), _LEVELS, weights
    ).astype(np.float32)
    bounds = (ratio * (start - median) for ratio in _TAIL_RATIOS)
    lengths = np.clip(end - start, *bounds) + _LEAST_TAIL
    support = Support(start, lengths, np.zeros(1, np.float32))
    farthest = outlyingness(support, distances).max((1, 2))
    limit = weighted.quantile(farthest, [_FAMILIAR_SHARE], weights).clip(*_LIMITS)
    return support._replace(limit=limit.astype(np.float32))
