"""Telling that a layer feeds a head which is not affine, as a cosine head is not."""

import numpy as np
from scipy import linalg

_DEGREE, _COLUMNS, _SPARE_ROWS = 7, 16, 64
_GAIN = 4  # Undoing a link must leave residuals this many times smaller.


def _scales(x: np.ndarray) -> np.ndarray:
    """What a cosine head or RMS norm, and a layer norm, divide each row by."""
    return np.stack([np.sqrt(np.square(x).mean(1)), x.std(1)], 1)


def _error_after_link(y: np.ndarray, powers: np.ndarray, left: np.ndarray) -> float:
    """The residual of the polynomial in `y` that is most nearly affine, in its units.

    `left` is what an affine fit leaves of each of the `powers`, `[n, k, degree]`.
    """
    centred = (powers - powers.mean(0)).reshape(-1, _DEGREE)
    left = left.reshape(-1, _DEGREE)
    total = centred.T @ centred
    total += 1e-12 * np.trace(total) * np.eye(_DEGREE)
    ridge = 1e-12 * np.trace(total) * np.eye(_DEGREE)
    link = linalg.eigh(left.T @ left + ridge, total)[1][:, 0]
    slopes = np.polynomial.Polynomial([0, *link]).deriv()(y.ravel())
    return float(np.median(np.abs(left @ link) / np.maximum(np.abs(slopes), 1e-30)))


def is_behind_link(x: np.ndarray, y: np.ndarray) -> bool:
    """Whether `y` is affine in `x` only once rows are scaled or a curve is undone."""
    if len(x) < x.shape[1] + _SPARE_ROWS or not np.ptp(y[:, :_COLUMNS], axis=0).any():
        return False
    x, y = x.astype(np.float64), y[:, :_COLUMNS].astype(np.float64)
    y = (y - y.mean()) / np.abs(y - y.mean()).max()
    scales = _scales(x)
    x = np.hstack([x, scales])
    x -= x.mean(0)
    gram = x.T @ x
    gram[np.diag_indices_from(gram)] *= 1 + 1e-9
    gram[np.diag_indices_from(gram)] += 1e-14 * gram.diagonal().max()
    factor = linalg.cho_factor(gram.T, overwrite_a=True, check_finite=False)

    def residuals(z: np.ndarray) -> np.ndarray:
        flat = (z - z.mean(0)).reshape(len(z), -1)
        return (flat - x @ linalg.cho_solve(factor, x.T @ flat)).reshape(z.shape)

    powers = y[..., None] ** np.arange(1, _DEGREE + 1)
    left = residuals(powers)
    errors = [_error_after_link(y, powers, left)]
    for scale in scales.T[..., None]:
        if np.median(scale) > 0:
            errors.append(np.median(np.abs(residuals(y * scale))) / np.median(scale))
    return bool(_GAIN * min(errors) < np.median(np.abs(left[..., 0])))
