"""Newton's method for the most probable coefficients under a normal prior.

It runs in NumPy, and for a few coefficients ends before JAX would have compiled.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

# Gives the gradient and the Hessian, which cost more than the loss itself.
Derivatives = Callable[[], tuple[np.ndarray, np.ndarray]]
Loss = Callable[[np.ndarray], tuple[float, Derivatives]]

_MOST_STEPS, _MOST_HALVINGS = 50, 40
_TOLERANCE = 1e-6  # Of the loss, that a step may still promise at the end.


class Prior(NamedTuple):
    """Independent normal distributions, cut off at zero if `nonnegative`."""

    mean: np.ndarray
    precisions: np.ndarray
    nonnegative: bool = False


class Solution(NamedTuple):
    coefficients: np.ndarray
    previous: np.ndarray  # Where the last step began
    root: np.ndarray  # The upper Cholesky factor of the Hessian there


def _step(
    root: np.ndarray, gradient: np.ndarray, at: np.ndarray, nonnegative: bool
) -> np.ndarray:
    """The step that minimises the quadratic model, within the prior's bounds."""
    whitened = linalg.solve_triangular(root, gradient, trans="T")
    if nonnegative:
        return optimize.nnls(root, root @ at - whitened)[0] - at
    return -linalg.solve_triangular(root, whitened)


def minimize(
    loss: Loss, prior: Prior, start: np.ndarray | None = None, unit: float = 1.0
) -> Solution:
    """Minimises `loss + Σ precision · (coefficient − mean)² / 2`.

    Args:
      loss: A convex negative log-likelihood, which is never negative.
      prior: What the coefficients lean towards.
      start: The first guess. By default, the prior's mean.
      unit: A gain of a millionth of this is not worth a step, however small the loss.
    """

    def objective(at: np.ndarray) -> tuple[float, Derivatives]:
        value, derivatives = loss(at)
        return value + prior.precisions @ np.square(at - prior.mean) / 2, derivatives

    found = np.asarray(prior.mean if start is None else start, np.float64)
    value, derivatives = objective(found)
    for _ in range(_MOST_STEPS):
        previous = found
        gradient, hessian = derivatives()
        gradient = gradient + prior.precisions * (found - prior.mean)
        root = linalg.cholesky(hessian + np.diag(prior.precisions))
        step = _step(root, gradient, found, prior.nonnegative)
        if -gradient @ step < _TOLERANCE * (value + unit):
            found = found + step
            break
        for length in 0.5 ** np.arange(_MOST_HALVINGS):
            lower, derivatives = objective(found + length * step)
            if lower < value:
                break
        else:  # Rounding hides any further gain.
            break
        found, value = found + length * step, lower
    return Solution(found.clip(0) if prior.nonnegative else found, previous, root)
