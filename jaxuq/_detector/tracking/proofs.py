"""Lets unfamiliar rows through, once rows just like them have proved right.

A row is right if its answer errs no more than a familiar row's may. A narrow Gaussian
process regresses that on the latest unfamiliar rows, and is 0 far from all of them.
"""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector.feedback.memory import appended
from jaxuq._detector.tracking.usual import Usual
from jaxuq._numerics import nystrom

# Saved detectors are scored with these, so they never change.
_SHARPNESS = 4
_ONSET, _WHOLLY = 0.2, 0.5  # Of the regression

_ROWS, _NOISE = 192, 0.3
_TOLERANCE = 2.5  # Of the usual error
_WORST_PENALTY = 20


@saved_as("tracking.Proofs")
class Proofs(NamedTuple):
    """The newest row is last. An empty place has the mark 0.

    Attributes:
      points: `[dimensions, rows]`.
      marks: `[rows]`, 1 for a right answer, and minus the `penalty` for a wrong one.
      weights: `[rows]`.
      penalty: `[1]`, so large that guesses have a mean mark of at most 0.
    """

    points: Array
    marks: Array
    weights: Array
    penalty: Array

    def proven(self, points: Array) -> Array:
        """From 0 to 1, `[n]`."""
        kernel = nystrom.kernel(points, self.points, _SHARPNESS)
        mean = (kernel * self.weights[None]).sum(1)
        return ((mean - _ONSET) / (_WHOLLY - _ONSET)).clip(0, 1)


def are_right(
    usual: Usual, predictions: np.ndarray, cell: np.ndarray, errors: np.ndarray
) -> np.ndarray:
    """By the mean over each row's `errors`, which are NaN in a gap."""
    sizes = usual.rough_sizes(predictions.clip(*usual.span.T), cell)
    return np.asarray(np.nansum(np.abs(errors) / sizes - _TOLERANCE, 1) < 0)


def started(dimensions: int, guessed_rightly: np.ndarray) -> Proofs:
    """With whether a constant answer would be right, for each held-out row."""
    odds = guessed_rightly.sum() / max(np.sum(~guessed_rightly), 1)
    penalty = np.array([np.clip(odds, 1, _WORST_PENALTY)], np.float32)
    zeros = np.zeros(_ROWS, np.float32)
    return Proofs(np.zeros((dimensions, _ROWS), np.float32), zeros, zeros, penalty)


def taught(proofs: Proofs, points: np.ndarray, right: np.ndarray) -> Proofs:
    """With more unfamiliar rows."""
    if not len(points):
        return proofs
    points = appended(proofs.points.T, points)
    marks = appended(proofs.marks, np.where(right, 1, -proofs.penalty))
    used, weights = marks != 0, np.zeros_like(marks)
    gram = nystrom.kernel(points[used], points[used].T, _SHARPNESS)
    weights[used] = np.linalg.solve(gram + _NOISE * np.eye(used.sum()), marks[used])
    return Proofs(np.ascontiguousarray(points.T), marks, weights, proofs.penalty)
