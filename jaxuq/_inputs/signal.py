"""Inputs whose neighbouring columns are alike, as a flattened image's pixels are.

A single pixel says little: slight noise lights corners that were always dark. So only
the whole row is judged, against the limits of what is usual in training. It is rejected
at twice the mean squared standardised column, at half the correlation between
neighbours, as in noise, or at a hundredth of their squared difference, as when flat.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._inputs import limits
from jaxuq._inputs.limits import Excess
from jaxuq._numerics.matrices import TINY

_FEWEST_COLUMNS = 128
_MOST_CHANNELS = 4
_ALIKE = 0.5  # The least median correlation of neighbours, over columns and over rows
_SEAM = 0.75  # A pair with under this share of the median straddles two image lines.
_VARIANCE_FLOOR = 0.25  # Of the mean variance
_RADIUS_SLACK, _CORRELATION_SLACK, _ROUGHNESS_SLACK = 2, 2, 100

# Saved detectors are scored with these, so they never change.
_NO_STRUCTURE = 5  # The excess of white noise, and of a flat row
_LEAST_CORRELATION = 0.1


@saved_as("inputs.Signal")
class Signal(NamedTuple):
    """Limits on how far out, how noisy and how flat a row may be."""

    centre: Array  # [columns]
    unit: Array  # [columns]
    radius_limit: Array  # [1]
    pairs: Array  # [columns − lag], of each column and its neighbour. They sum to 1.
    least_correlation: Array  # [1]
    least_roughness: Array  # [1]

    def ratios(self, x: Array) -> jax.Array:
        """Each column's offset, `[n, columns]`. At the limit their mean square is 1."""
        scale = self.unit * jnp.sqrt(self.radius_limit)
        return jnp.abs(x - self.centre[None]) / scale[None]

    def excess(self, x: Array) -> Excess:
        far = limits.past(limits.radius(x, self.centre, self.unit) / self.radius_limit)
        roughness, correlation = _texture(x, self.pairs)
        shortfall = self.least_correlation - correlation
        noisy = shortfall / jnp.maximum(self.least_correlation, _LEAST_CORRELATION)
        flat = (self.least_roughness - roughness) / (self.least_roughness + TINY)
        junk = jnp.maximum(far, _NO_STRUCTURE * jnp.maximum(noisy, flat).clip(0))
        return Excess(junk, junk)


def _texture(x: Array, pairs: Array) -> tuple[Array, Array]:
    """Within each row, neighbours' mean squared difference, and their correlation."""
    lag = x.shape[1] - len(pairs)
    # On a CPU, a product is ten times as quick here as a weighted sum.
    roughness = (x[:, lag:] - x[:, :-lag]) ** 2 @ pairs
    variance = x.var(1)
    share = roughness / (2 * x.__array_namespace__().where(variance > 0, variance, 1))
    return roughness, (1 - share).clip(0)


def _correlations(centred: np.ndarray, variance: np.ndarray, lag: int) -> np.ndarray:
    """Of each column with the one `lag` after it, and 0 where both are constant."""
    products = np.einsum("nd,nd->d", centred[:, lag:], centred[:, :-lag]) / len(centred)
    return 2 * products / (variance[lag:] + variance[:-lag] + TINY)


@np.errstate(over="ignore", invalid="ignore")  # Rows too large to square are a table.
def fit(x: np.ndarray) -> Signal | None:
    """Fits limits to a sample, or gives None if neighbouring columns are not alike."""
    if x.shape[1] < _FEWEST_COLUMNS:
        return None
    centre = x.mean(0, np.float64).astype(np.float32)
    centred = x - centre
    variance = np.square(centred).mean(0)
    lags = range(1, _MOST_CHANNELS + 1)
    by_lag = {lag: _correlations(centred, variance, lag) for lag in lags}
    # At a lag short of the channels, one pair in each pixel reaches into the next.
    lag = max(lags, key=lambda k: np.quantile(by_lag[k], 1 / (_MOST_CHANNELS + 1)))
    if not np.median(by_lag[lag]) > _ALIKE:
        return None
    floored = variance + _VARIANCE_FLOOR * variance.mean()
    shares = (variance[lag:] + variance[:-lag]) / (floored[lag:] + floored[:-lag])
    alike = 1 - shares * (1 - by_lag[lag])  # Columns that hardly vary are alike.
    pairs = (alike > _SEAM * np.median(alike)).astype(np.float32)
    pairs /= pairs.sum()
    roughness, correlation = _texture(x, pairs)
    if np.median(correlation) < _ALIKE:
        return None
    unit = np.sqrt(floored)
    found = (
        limits.radius_limit(x, centre, unit, _RADIUS_SLACK),
        pairs,
        np.quantile(correlation, [limits.RARE], method="lower") / _CORRELATION_SLACK,
        np.quantile(roughness, [limits.RARE], method="lower") / _ROUGHNESS_SLACK,
    )
    return Signal(centre, unit, *(a.astype(np.float32) for a in found))
