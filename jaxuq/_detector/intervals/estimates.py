"""Estimates of each error's size below and above the prediction, and their sum."""

from typing import NamedTuple

from jaxuq._core.types import Array
from jaxuq._methods.shared.growth import Growth


class Estimates(NamedTuple):
    """They are NumPy's arrays or JAX's.

    Attributes:
      terms: `[n, outputs, 2, terms]`, with any factor for growth. They are NaN for a
        row that cannot be scored, and where the model's own spread is unusable.
      growth: If the method has one.
      predictions: `[n, outputs]`.
      limits: From `Method.target_limits`.
    """

    terms: Array
    growth: Growth | None
    predictions: Array
    limits: Array | None

    def sizes(self, weights: Array) -> Array:
        """Their weighted sums, widened far from the data, `[n, outputs, 2]`."""
        sums = (self.terms * weights[None, :, None]).sum(3)
        return sums if self.growth is None else self.growth.widened(sums)
