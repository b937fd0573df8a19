"""What tables and signals share: how limits are set, and how far a row is past them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.types import Array

RARE = 5e-4  # A smaller share of the training rows does not move a limit.
_GAIN = 3  # Saved detectors are scored with this, so it never changes.


class Excess(NamedTuple):
    """How far each row is past a limit, `[n]`, in the units of `Scores.support`.

    Attributes:
      unusual: Past any limit. It is 0 within all of them.
      junk: Past those on the whole row, where the model's answer means little.
    """

    unusual: jax.Array
    junk: jax.Array


def past(ratio: Array) -> jax.Array:
    """The excess of a statistic that is `ratio` times its limit."""
    return _GAIN * jnp.log(jnp.maximum(ratio, 1))


def radius(x: Array, centre: Array, unit: Array) -> Array:
    """Each row's mean squared standardised column."""
    return (((x - centre[None]) * (1 / unit)[None]) ** 2).mean(1)


def radius_limit(
    x: np.ndarray, centre: np.ndarray, unit: np.ndarray, slack: float
) -> np.ndarray:
    """`slack` times the `radius` of all but the rarest rows, `[1]`."""
    usual = np.quantile(radius(x, centre, unit), [1 - RARE], method="higher")
    return np.maximum(slack * usual, 1 / x.shape[1])
