"""A layer's principal axes, to detect rows that come from another network.

Units of two networks have no common order, so the rows of one lie along the axes of the
other no more than along random ones. Shifted inputs to the same network stay near them.
"""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array

ROWS = 512  # That they are fitted on, and tested on.
_FEWEST_ROWS, _NARROWEST, _MOST_AXES = 64, 16, 16
_POWER_ITERATIONS = 3
_LEAST_EXCESS = 0.1  # A layer whose rows favour their axes less tells nothing.


@saved_as("identity.Axes")
class Axes(NamedTuple):
    """The leading axes of a layer's standardised rows."""

    basis: Array  # [width, axes], orthonormal
    excess: Array  # [1], the `_excess` of training rows that had no part in the basis


def _standardized(x: np.ndarray) -> np.ndarray:
    """Unit rows with a mean of zero: all ReLU layers share the direction of ones."""
    x = x[np.isfinite(x).all(1)].astype(np.float64)
    x = x[np.ptp(x, axis=1) > 0]
    x -= x.mean(1, keepdims=True)
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def _excess(basis: Array, rows: np.ndarray) -> float:
    """The rows' mean squared length along the basis, less that along a random one."""
    width, axes = basis.shape
    return float(np.square(rows @ basis).sum(1).mean() - axes / (width - 1))


def fit(x: np.ndarray) -> Axes | None:
    """From random training rows. None if they are too few, narrow or evenly spread."""
    rows, width = _standardized(x), x.shape[1]
    if len(rows) < _FEWEST_ROWS or width < _NARROWEST:
        return None
    aside, rows = np.split(rows, [len(rows) // 4])
    basis = np.random.default_rng(0).normal(size=(width, min(width // 8, _MOST_AXES)))
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
    excess = _excess(basis, aside)
    return Axes(basis, np.array([excess])) if excess > _LEAST_EXCESS else None


def alignment(axes: Axes, x: Array) -> float:
    """About 1 for rows like the training rows, and 0 for those of another network."""
    rows = _standardized(np.asarray(x))
    return _excess(axes.basis, rows) / float(axes.excess[0]) if len(rows) else 1.0
