"""Limits for a table: inputs whose columns each have a range of their own.

A column's *usual* values are all but the outermost 0.05% of a sample. A value is past
its limit if it lies half the usual span beyond those, and also a tenth of the range
beyond the column's extremes. A whole row is past its limit if its mean squared
standardised column is four times the most that is usual.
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

_SLACK = 0.5  # How far a limit lies beyond the usual values, as a share of their span
_TOLERANCE = 0.1  # How far it lies beyond the extremes, as a share of the range
_FAMILIAR = 0.99  # The least share of left-out rows within every column's limits
_RADIUS_SLACK = 4


@saved_as("inputs.Table")
class Table(NamedTuple):
    """A limit on either side of each column, and one on the whole row."""

    centre: Array  # [columns]
    below: Array  # [columns], how far each limit is from the centre
    above: Array  # [columns]
    unit: Array  # [columns]
    radius_limit: Array  # [1]

    def ratios(self, x: Array) -> jax.Array:
        """How far each column lies towards its limit, which is at 1, `[n, columns]`."""
        offsets = x - self.centre[None]
        return jnp.maximum(offsets / self.above[None], -offsets / self.below[None])

    def excess(self, x: Array) -> Excess:
        """One odd column makes a row unusual but not junk: the model may be right."""
        radius = limits.radius(x, self.centre, self.unit)
        junk = limits.past(radius / self.radius_limit)
        return Excess(jnp.maximum(junk, limits.past(self.ratios(x).max(1))), junk)


def _spans(ends: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Each column's range. One that seldom varies borrows the least of the others'."""
    spans, varies = ends[1] - ends[0], usual[1] > usual[0]
    lenders = spans[varies] if varies.any() else spans[spans > 0]
    borrowed = np.maximum(min(lenders, default=1), np.abs(ends).max(0))
    return np.where(varies, spans, np.maximum(spans, borrowed))


def _reach(centre: np.ndarray, ends: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """The distances from the centre to the lower and upper limits, `[2, columns]`."""
    usual, sides = usual.clip(*ends), np.array([[-1], [1]])
    by_ends = sides * (ends - centre) + _TOLERANCE * _spans(ends, usual)
    by_usual = sides * (usual - centre) + _SLACK * (usual[1] - usual[0])
    return np.maximum(by_ends, by_usual).clip(TINY)


def fit(x: np.ndarray, least: np.ndarray, greatest: np.ndarray) -> Table:
    """Fits limits to a sample `x`, and each column's two outermost values at each end.

    The second outermost values give leave-one-out limits. If over 1% of the rows break
    those, as with rare words, all limits are widened until only 1% do.
    """
    ends, inner_ends = np.stack([least, greatest], 1).astype(np.float64)
    low, centre, high = np.quantile(x, [limits.RARE, 0.5, 1 - limits.RARE], axis=0)
    usual = np.stack([low, high])
    below, above = _reach(centre, inner_ends, usual)
    left_out = np.maximum((x - centre) / above, (centre - x) / below).max(1)
    widening = max(np.quantile(left_out, _FAMILIAR), 1)
    below, above = widening * _reach(centre, ends, usual)
    inner = usual.clip(*inner_ends)
    unit = np.where(inner[1] > inner[0], high - low, _spans(ends, inner))
    unit = unit.clip(TINY)
    limit = limits.radius_limit(x, centre, unit, _RADIUS_SLACK)
    return Table(*(a.astype(np.float32) for a in (centre, below, above, unit, limit)))
