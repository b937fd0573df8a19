"""One score from three: is the answer wrong, is the input new, is it junk?"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._methods.protocol import Scores
from jaxuq._methods.shared import validation
from jaxuq._numerics import weighted

_ERRORS_GAIN, _NOVELTY_OFFSET = 0.5, 0.6
_JUNK_ONSET = 0.25  # The support margin below which a usual row loses score.


@saved_as("distances.Joint")
class Joint(NamedTuple):
    """The joint score is a soft minimum of the three questions' scores, each scaled."""

    gains: Array  # [3], of the log-odds, the novelty score and the support margin
    offsets: Array  # [3]

    def score(self, errors: Array, familiar: Array, support_margin: Array) -> Array:
        scores = errors.__array_namespace__().stack([errors, familiar, support_margin])
        scaled = self.gains[:, None] * scores + self.offsets[:, None]
        return functools.reduce(_soft_minimum, scaled)

    def scores(
        self, errors: Array, familiar: Array, margins: Array, layers: Iterable[str]
    ) -> Scores:
        """With the support `margins`, `[n, layers]`, in the order of the names."""
        support_margin = margins.min(1)
        raw = self.score(errors, familiar, support_margin)
        # Each layer has an equal part, less how much farther out the row lies in it.
        parts = raw[:, None] / margins.shape[1] + margins - margins.mean(1)[:, None]
        familiar = _soft_minimum(familiar, self.gains[2] * support_margin)
        return Scores(
            jnp.asarray(raw),
            dict(zip(sorted(layers), parts.T, strict=True)),
            errors=jnp.asarray(errors),
            novelty=jnp.asarray(familiar),
            support=jnp.asarray(support_margin),
        )


def _soft_minimum(a: Array, b: Array) -> Array:
    """Nearly the log-odds that two independent events both happen."""
    return -a.__array_namespace__().logaddexp(-a, -b)


def fit(
    errors: Array,
    familiar: Array,
    support_margin: Array,
    right: np.ndarray,
    weights: np.ndarray,
    junk_drop: float = 0,
) -> Joint:
    """Scales the three scores, so that 95% of right answers have a joint score above 0.

    A row at the limit of the support scores just below the threshold, less `junk_drop`.
    It still outranks blatant errors, because a few familiar rows lie at that limit.
    """
    gains = np.array([_ERRORS_GAIN, 1, 0], np.float32)
    offsets = np.array([0, _NOVELTY_OFFSET, np.inf], np.float32)
    questions = errors, familiar, support_margin
    without_junk = np.asarray(Joint(gains, offsets).score(*questions))
    offsets[2] = validation.threshold(without_junk, weights)[0] - junk_drop
    median = weighted.quantile(without_junk[right], 0.5, weights[right])
    gains[2] = max(median - offsets[2], 1) / _JUNK_ONSET
    scores = np.asarray(Joint(gains, offsets).score(*questions))
    return Joint(gains, offsets - validation.threshold(scores[right], weights[right]))
