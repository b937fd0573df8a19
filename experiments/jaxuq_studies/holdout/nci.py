"""NCI, a peer for novelty: how well a row points along its class's weights."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxuq import Activations
from jaxuq.extend import Method, Sample
from jaxuq_studies.holdout import linear_head
from jaxuq_studies.holdout.linear_head import LinearHead


@dataclasses.dataclass(frozen=True)
class NCI(Method):
    """`w · (h − μ) / ‖h − μ‖ + alpha ‖h‖₁`, for features `h`.

    `μ` is their training mean, and `w` the output layer's weights for the predicted
    class. With several layers, their scores are added.

    Attributes:
      alpha: The weight of the norm.

    References:
      Liu and Qin, Detecting Out-of-Distribution through the Lens of Neural Collapse,
      2025.
    """

    alpha: float = 1e-4

    needs_logits = "values"
    tunable = ("alpha",)

    def fit(self, sample: Sample) -> dict[str, LinearHead]:
        return linear_head.recover(sample)

    def evaluate(
        self, state: dict[str, LinearHead], activations: Activations
    ) -> jax.Array:
        return sweep(state, activations, [self.alpha])[0]


def sweep(
    state: dict[str, LinearHead], activations: Activations, alphas: Sequence[float]
) -> jax.Array:
    """The scores at each alpha, `[alphas, n]`."""
    predicted = activations.logits.argmax(1)

    def part(name: str) -> jax.Array:
        head, rows = state[name], jnp.asarray(activations.layers[name])
        centred = rows - head.mean[None]
        lengths = jnp.sqrt(jnp.square(centred).sum(1) + 1e-30)
        along = (jnp.asarray(head.kernel).T[predicted] * centred).sum(1) / lengths
        return along[None] + jnp.outer(jnp.array(alphas), jnp.abs(rows).sum(1))

    return jnp.stack([part(name) for name in state]).sum(0)
