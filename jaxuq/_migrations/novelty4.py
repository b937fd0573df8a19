"""The novelty score of release 0.3, so that its files score as they did.

It had no term for the logits, and its relative distance was to the mean over classes.
"""

from typing import NamedTuple

import jax.numpy as jnp

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._methods.distances import stacking
from jaxuq._methods.distances.novelty import Evidence


@saved_as("distances.Familiarity")
class Novelty(NamedTuple):
    coefficients: Array  # [2 + layers], of the stack, before any held-out labels
    gains: Array  # [4]
    thresholds: Array  # [classes]

    def score(self, rows: Evidence) -> Array:
        _, measures, outlying = rows
        second = stacking.stacked(self.coefficients, measures)
        mahalanobis = jnp.exp(-measures[:, 1:-1])
        terms = [
            measures[:, 0].max(1),
            stacking.log_odds(second, second.argmax(1)),
            -outlying[:, 0].mean(1),
            (mahalanobis.mean(2) - mahalanobis.min(2)).sum(1),
        ]
        total = (jnp.stack(terms, axis=1) * self.gains[None]).sum(1)
        return total - jnp.take(self.thresholds, measures[:, 0].argmax(1))
