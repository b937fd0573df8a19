"""A penalty for rows far shorter or longer than the training rows, as zeros are."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics import matrices

_TAIL = 0.002  # The share of training rows, at each end, that the range leaves out.
_LEAST_SPREAD = 0.02  # Rounding moves the length of a normalised row by less.
_LARGEST_PENALTY = 40  # Saved detectors are scored with this, so it never changes.


@saved_as("lengths.Range")
class Range(NamedTuple):
    """Of the logarithms of the rows' lengths."""

    ends: Array  # [2]
    spread: Array  # [1]


def _log_lengths(rows: Array) -> Array:
    xp = rows.__array_namespace__()
    return xp.log(xp.square(rows).sum(1) + matrices.TINY) / 2


def fit(rows: np.ndarray) -> Range:
    """The range reaches one spread past nearly all rows. Outliers widen neither."""
    low, *quartiles, high = np.quantile(
        _log_lengths(rows), [_TAIL, 0.25, 0.75, 1 - _TAIL], method="nearest"
    )
    spread = np.ptp(quartiles) + _LEAST_SPREAD
    ends = np.array([low - spread, high + spread], np.float32)
    return Range(ends, np.array([spread], np.float32))


def beyond(usual: Range, rows: Array) -> jax.Array:
    """How many spreads above the range each row is. Below it, they are negative."""
    logs = _log_lengths(rows)
    return (logs - jnp.clip(logs, usual.ends[0], usual.ends[1])) / usual.spread


def penalty(usual: Range, rows: Array) -> jax.Array:
    """0 within the range. Past it, the squared distance in spreads, levelled off."""
    squared = jnp.square(beyond(usual, rows))
    return _LARGEST_PENALTY * jnp.tanh(squared / _LARGEST_PENALTY)
