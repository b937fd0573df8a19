"""Kernel ridge regression on a few landmarks (Williams and Seeger, 2001).

Its cost for a row does not grow with the training set, and hardly with the targets.
Fits run in NumPy. `kernel` and `predict` take NumPy's arrays or JAX's.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics.matrices import product

# From targets to the landmarks' weights, and each row's leave-one-out prediction.
Smoother = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_RIDGES = 0.003, 0.03, 0.3, 3
_JITTER = 1e-3  # Keeps the landmarks' kernel matrix within float32's reach.
_BLOCK = 4096


@saved_as("nystrom.Regressor")
class Regressor(NamedTuple):
    """A prediction for `x` is `intercept + Σ weights · exp(−‖x − landmark‖²)`."""

    landmarks: Array  # [width, landmarks]
    weights: Array  # [landmarks, targets]
    intercept: Array  # [targets]


class Basis(NamedTuple):
    """Features whose inner products approximate the kernel.

    A linear ridge regression on them is the kernel ridge regression.
    """

    landmarks: np.ndarray  # [width, landmarks]
    sharpness: float
    whitener: np.ndarray  # [landmarks, landmarks]

    def features(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(kernel(rows, self.landmarks, self.sharpness)) @ self.whitener


def kernel(rows: Array, landmarks: Array, sharpness: Array | float = 1.0) -> Array:
    """`exp(−sharpness ‖row − landmark‖²)`, for `[n, width]` and `[width, count]`."""
    xp = rows.__array_namespace__()
    lengths = xp.square(rows).sum(1)[:, None] + xp.square(landmarks).sum(0)[None]
    exponents = sharpness * (2 * product(rows, landmarks) - lengths)
    return xp.exp(xp.clip(exponents, -40, 0))  # Subnormal values would be slow.


def basis(landmarks: np.ndarray, sharpness: float, jitter: float) -> Basis:
    """The features of `[count, width]` landmarks. `jitter` adds to their diagonal."""
    # In float32, the matrix of landmarks that nearly coincide would be indefinite.
    centred = landmarks - landmarks.mean(0, np.float64)
    gram = kernel(centred, centred.T, sharpness) + jitter * np.eye(len(centred))
    whitener, _ = linalg.lapack.dtrtri(np.linalg.cholesky(gram).T)
    columns = np.ascontiguousarray(landmarks.T)
    return Basis(columns, sharpness, whitener.astype(np.float32))


def predict(fitted: Regressor, rows: Array) -> Array:
    """The targets of `rows`, `[n, width]`."""
    similarities = kernel(rows, fitted.landmarks)
    return product(similarities, fitted.weights) + fitted.intercept[None]


def _ridge_solve(gram: np.ndarray, right: np.ndarray, ridge: float) -> np.ndarray:
    return np.linalg.solve(gram + ridge * np.eye(len(gram)), right)


def smoother(span: Basis, rows: np.ndarray, ridge: float) -> Smoother:
    """Regression of any one target on these rows, which is factored only once."""
    x = span.features(rows).astype(np.float64)
    inverse = _ridge_solve(x.T @ x, np.eye(x.shape[1]), ridge)
    leverage = np.einsum("nd,nd->n", x @ inverse, x)

    def regress(targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        slopes = inverse @ (targets @ x)
        left_out = (x @ slopes - leverage * targets) / (1 - leverage)
        return (span.whitener @ slopes).astype(np.float32), left_out

    return regress


def fit(
    rows: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    landmarks: np.ndarray,
    sets: list[np.ndarray],
) -> tuple[Regressor, np.ndarray]:
    """The regressor whose ridge validates best, and its predictions in validation.

    Args:
      rows: `[n, width]`, in units of the kernel's bandwidth.
      targets: `[n, targets]`.
      weights: How many rows each counts as, `[n]`, with a mean near 1.
      landmarks: Some of the rows.
      sets: Disjoint masks of rows to leave out in turn. The predictions are theirs.
    """
    span, count = basis(landmarks, 1.0, _JITTER), len(landmarks)
    intercept = np.average(targets, 0, weights).astype(np.float32)

    def moments(mask: np.ndarray) -> np.ndarray:
        """The features' Gram matrix, and beside it their products with the targets."""
        total = np.zeros((count, count + len(intercept)))
        indices = np.flatnonzero(mask)
        for block in np.split(indices, range(_BLOCK, len(indices), _BLOCK)):
            root = np.sqrt(weights[block, None])
            x = root * span.features(rows[block])
            y = root * (targets[block] - intercept)
            total += np.hstack([x.T @ x, x.T @ y])
        return total

    def solved(sums: np.ndarray, ridge: float) -> np.ndarray:
        gram, cross = np.hsplit(sums, [count])
        return _ridge_solve(gram, cross, ridge).astype(np.float32)

    parts, aside = [*map(moments, sets)], [*map(np.flatnonzero, sets)]
    whole = moments(~np.any(sets, 0)) + sum(parts)
    inputs = [span.features(rows[chosen]) for chosen in aside]
    order = np.concatenate(aside)

    def validated(ridge: float) -> tuple[float, float, np.ndarray]:
        pairs = zip(inputs, parts, strict=True)
        found = intercept + np.vstack(
            [x @ solved(whole - own, ridge) for x, own in pairs]
        )
        return weights[order] @ np.square(found - targets[order]).sum(1), ridge, found

    _, ridge, found = min(map(validated, _RIDGES))
    in_kernel = span.whitener @ solved(whole, ridge)
    return Regressor(span.landmarks, in_kernel, intercept), found
