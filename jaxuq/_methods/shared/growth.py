"""How a regressor's interval widens as a row leaves the training rows."""

from typing import NamedTuple

from jaxuq._core.types import Array


class Growth(NamedTuple):
    """A factor on each error's expected size, and how near it comes to a guess's.

    Attributes:
      factor: `[n, outputs]`.
      reach: From the prediction down and up to the ends of a 90% interval that rests
        on the training targets alone, `[n, outputs, 2]`.
      by_distance: The share of the way there that the logarithm of a size goes, `[n]`.
      by_input: The share of the rest that the size itself goes, `[n]`. An input past
        its limits can make a model useless, however small its usual errors.
    """

    factor: Array
    reach: Array
    by_distance: Array
    by_input: Array

    def widened(self, sizes: Array) -> Array:
        """The `sizes`, which have the `factor`, on their way to the `reach`."""
        xp = sizes.__array_namespace__()
        farthest, share = xp.maximum(self.reach, sizes), self.by_distance[:, None, None]
        sizes = sizes ** (1 - share) * farthest**share
        return sizes + self.by_input[:, None, None] * (farthest - sizes)
