"""What `jaxuq.adapt` adds to a method's scores: a penalty for lying in a cluster."""

from typing import NamedTuple

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics.matrices import product


def gaussian_kernel(points: Array, centres: Array, sharpness: Array) -> Array:
    """`exp(−sharpness ‖point − centre‖²)`, `[points, centres]`, in NumPy or JAX."""
    xp = points.__array_namespace__()
    squares = xp.square(points).sum(1)[:, None] + xp.square(centres).sum(1)[None]
    squared = xp.maximum(squares - 2 * product(points, centres.T), 0)
    return xp.exp(-sharpness[None] * squared)


@saved_as("adaptation.Membership")
class Membership(NamedTuple):
    """A kernel regression in the method's space: near 1 in a cluster, and 0 outside."""

    centres: Array  # [centres, dimensions]
    sharpness: Array  # [1]
    weights: Array  # [centres]

    def of(self, points: Array) -> Array:
        kernel = gaussian_kernel(points, self.centres, self.sharpness)
        return (kernel * self.weights[None]).sum(1)
