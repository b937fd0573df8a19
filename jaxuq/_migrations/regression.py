"""A regressor's intervals up to release 0.2, which followed a power of the distance."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector.calibration.targets import ScaledErrors
from jaxuq._methods.protocol import Scores
from jaxuq._numerics.conformal import Ranked


@saved_as("regression.Outputs")
class Outputs(NamedTuple):
    """A `Standardization` that was also the error model."""

    mean: Array  # [outputs]
    spread: Array  # [outputs]
    slope: Array  # [outputs], of the log error against minus the raw score

    def added_to(self, scores: Scores, *_: object) -> Scores:
        """As `LocalErrors.added_to`."""
        scale = jnp.exp(-scores.raw[:, None] * self.slope[None])
        return scores._replace(error_terms=scale[..., None])


def scaled_errors(errors: Array, counts: Array) -> ScaledErrors:
    """From the bare array, in which every output had every row."""
    outputs = errors.shape[1]
    each = Ranked(errors, jnp.repeat(counts[:, None], outputs, 1))
    return ScaledErrors(jnp.ones((outputs, 1), jnp.float32), each)
