"""The distance to the decision boundaries."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial import distance

from jaxuq._core import outputs
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, Array
from jaxuq._data import reservoir
from jaxuq._data.reservoir import Sample
from jaxuq._methods.protocol import Method
from jaxuq._methods.registry import register_method
from jaxuq._methods.shared import linear_head, settings
from jaxuq._numerics import matrices, weighted


@saved_as("fdbd.Boundaries")
class Boundaries(NamedTuple):
    mean: Array  # [width], of the training rows
    inverse_norms: Array  # [classes, classes], 1 / ‖wᵢ − wⱼ‖, or 0 for equal weights


@register_method("fdbd")
@dataclasses.dataclass(frozen=True)
class FDBD(Method):
    """The mean distance to the decision boundaries, over that to the training mean.

    The boundary between the prediction `y` and a class `c` is at the distance
    `(logit_y − logit_c) / ‖w_y − w_c‖`. Masked classes have none. The output layer's
    weights `w` are recovered from the logits by least squares. That is exact for the
    layer that feeds it, but for directions in which no training row varies: name that
    layer in `layers`. With several, their scores are added.

    Attributes:
      rows: The most training rows to sample.

    References:
      Liu and Qin, Fast Decision Boundary based Out-of-Distribution Detector, 2024.
    """

    _: dataclasses.KW_ONLY
    rows: int = reservoir.ROWS

    needs_logits = "differences"

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.check_count(self, "rows")

    def fit(self, sample: Sample) -> dict[str, Boundaries]:
        def boundaries(layer: Array) -> Boundaries:
            weights, _ = linear_head.recover(layer, sample.activations.logits)
            norms = distance.squareform(distance.pdist(weights.T))
            inverse = 1 / np.where(norms > 0, norms, np.inf)
            mean = weighted.mean(layer, sample.weights)
            return Boundaries(mean, inverse.astype(np.float32))

        return {name: boundaries(x) for name, x in sample.activations.layers.items()}

    def evaluate(
        self, state: dict[str, Boundaries], activations: Activations
    ) -> dict[str, jax.Array]:
        logits = jnp.asarray(activations.logits)
        predicted, masked = self.output.predict(logits), outputs.masked(logits)
        rivals = (~masked).sum(1) - 1
        # With every other class masked, the boundaries are as far as the mask is.
        counted = ~masked | (rivals == 0)[:, None]
        gaps = jnp.minimum(logits.max(1, keepdims=True) - logits, -outputs.MASKED)
        gaps = jnp.where(counted, gaps, 0) / jnp.maximum(rivals, 1)[:, None]

        def part(boundaries: Boundaries, rows: Array) -> jax.Array:
            spread = matrices.lengths(rows - boundaries.mean[None])
            return (gaps * boundaries.inverse_norms[predicted]).sum(1) / spread

        return {name: part(x, activations.layers[name]) for name, x in state.items()}
