"""From a centre, its errors' expected sizes and their factors to an interval's ends."""

from typing import Literal

from jaxuq._core.types import Array

Side = Literal["both", "lower", "upper"]
_SNAP = 0.05  # Of the width. Saved detectors are scored with this.


def placed(
    centres: Array, sizes: Array, factors: Array, limits: Array | None
) -> tuple[Array, Array]:
    """The low and high ends, which are infinite unless size and factor are finite.

    An end that passes a limit, or all but reaches it, is put there, since many targets
    may be. A limit does not cut an interval that lies wholly beyond it.
    """
    xp = factors.__array_namespace__()
    sizes = xp.where(factors < 0, sizes[..., ::-1], sizes)
    below, above = xp.unstack(factors * sizes, axis=2)
    low, high = centres - below, centres + above
    if limits is not None:
        least, most = limits[None, :, 0], limits[None, :, 1]
        within = (high >= least) & (low <= most)
        near = _SNAP * xp.nan_to_num(high - low, posinf=0)
        low = xp.where(within & (low < least + near), least, low)
        high = xp.where(within & (high > most - near), most, high)
    low = xp.where(xp.isfinite(below), low, -xp.inf)
    return low, xp.where(xp.isfinite(above), high, xp.inf)
