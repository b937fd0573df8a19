"""Junk lies far outside the training rows' support, and is the first to be rejected."""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector.adjustments.standing import Embed, Standing
from jaxuq._detector.calibration.quantiles import Rule
from jaxuq._numerics.conformal import LOWEST

_LIMIT = -1  # A support that even the rows of a rare class exceed.


@saved_as("calibration.Junk")
class Junk(NamedTuple):
    """Lowers the score of junk to below every cell's threshold."""

    limit: Array  # [1], a row with less `Scores.support` is junk
    ceiling: Array  # [1], the raw score of a row at that limit

    def lowered(self, raw: Array, support: Array) -> Array:
        """The farther out a row lies, the lower it goes."""
        xp, excess = raw.__array_namespace__(), self.limit - support
        return xp.where(excess > 0, xp.minimum(raw, self.ceiling - excess), raw)

    def adjusted(self, rows: Standing, embed: Embed) -> Standing:
        raw, support = rows.scores.raw, rows.scores.support
        assert support is not None
        junk = support < self.limit
        rows = rows.with_raw(self.lowered(raw, support))
        return rows._replace(junk=junk, novel=rows.novel | junk)


def fit(raw: np.ndarray, support: np.ndarray, rule: Rule) -> Junk:
    """The ceiling is the lowest threshold, once the held-out junk is ranked last."""
    sound = (support >= _LIMIT) & (raw > LOWEST)
    last = raw[sound].min() if sound.any() else np.float32(0)
    least = rule.conformal(np.where(sound, raw, np.minimum(raw, last))).least
    ceiling = max(least.min(), last - 1) if np.isfinite(least).any() else last
    return Junk(*np.array([[_LIMIT], [ceiling]], np.float32))
