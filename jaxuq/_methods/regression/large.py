"""Keeps the rows with the largest predictions from seeming novel.

Where targets are skewed, those rows lie far apart and have the largest errors. So an
error is judged beside its prediction's size, and their landmarks reach farther.
"""

from collections.abc import Callable

import numpy as np

from jaxuq._core.types import Array
from jaxuq._numerics import weighted
from jaxuq._numerics.matrices import TINY

_FEWEST_ROWS, _MOST_ROWS = 12, 128  # That a band's distances are measured on
_KEPT, _KEPT_OF_ALL = 0.9, 0.95
# A band is left alone unless it loses this share of its rows, or lies out in a tail
# that is heavier than a Gaussian's.
_MOST_LOST, _HEAVY_TAIL = 0.3, 5
_MOST_ROUNDS, _TOLERANCE = 10, 0.05  # The second is of a log squared distance.


def magnitudes(predictions: np.ndarray) -> np.ndarray:
    """How far each row's predictions lie from the median, over the mean of that."""
    gaps = np.abs(predictions.astype(np.float64) - np.median(predictions, 0))
    return np.sqrt(np.square(gaps / (gaps.mean(0) + TINY)).mean(1))


def discounts(
    magnitudes: np.ndarray,
    usable: np.ndarray,
    log_distances: Callable[[np.ndarray, np.ndarray], Array],
) -> np.ndarray:
    """For each row, the factor on squared distances to it, which is at most 1.

    The rows fall into bands: the smaller half, the next quarter, and so on. If many
    rows of a band are beyond the distance that 95% of all rows keep, its factor brings
    nine in ten within it.

    Args:
      magnitudes: Of the training rows.
      usable: A mask of those to measure.
      log_distances: From some rows, by index, to the landmarks other than themselves,
        under the given factors.
    """
    rows = np.flatnonzero(usable)
    rows = rows[np.argsort(-magnitudes[rows], kind="stable")]
    halvings = np.arange(int(np.log2(max(len(rows) / _FEWEST_ROWS, 1))), 0, -1)
    bands = np.split(rows, len(rows) >> halvings)[::-1]
    measured = [x[:: -(-len(x) // _MOST_ROWS)] for x in bands]
    counts = [*map(len, measured)]
    weights = np.repeat(np.divide([*map(len, bands)], counts), counts)
    centres = [np.median(magnitudes[x]) for x in bands]
    excess, found = np.zeros(len(bands)), np.ones(len(magnitudes), np.float32)
    needy = np.array(centres) > _HEAVY_TAIL
    for _ in range(_MOST_ROUNDS):  # A row's nearest landmark may lie in another band.
        distances = [log_distances(x, found) for x in measured]
        limit = weighted.quantile(np.concatenate(distances), _KEPT_OF_ALL, weights)
        ends = np.array([np.quantile(x, _KEPT) for x in distances])
        needy |= [np.mean(x > limit) > _MOST_LOST for x in distances]
        beyond = needy * np.maximum(ends - max(limit, ends[0]), 0)
        if beyond.max() < _TOLERANCE:
            break
        excess = np.maximum.accumulate(excess + beyond)
        found = np.exp(-np.interp(magnitudes, centres, excess)).astype(np.float32)
    return found
