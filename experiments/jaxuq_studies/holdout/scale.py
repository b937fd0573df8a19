"""SCALE, a peer for novelty: the energy after a row's features are scaled up."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxuq import Activations
from jaxuq.extend import Method, Sample
from jaxuq_studies.holdout import linear_head
from jaxuq_studies.holdout.linear_head import LinearHead

_LARGEST_EXPONENT = 64  # So that float32 holds the scaled logits.


@dataclasses.dataclass(frozen=True)
class SCALE(Method):
    """`log Σ exp(W h exp(r) + b)`, where `r` is the sum of `h` over that of its top.

    It was made for features `h` that a ReLU gives. With several layers, their scores
    are added.

    Attributes:
      percentile: A row's top is its features above this percentile, at least one.

    References:
      Xu, Chen, Franchi and Yao, Scaling for Training Time and Post-hoc
      Out-of-distribution Detection Enhancement, 2024.
    """

    percentile: float = 85

    needs_logits = "values"
    tunable = ("percentile",)

    def fit(self, sample: Sample) -> dict[str, LinearHead]:
        return linear_head.recover(sample)

    def evaluate(
        self, state: dict[str, LinearHead], activations: Activations
    ) -> jax.Array:
        return sweep(state, activations, [self.percentile])[0]


def sweep(
    state: dict[str, LinearHead], activations: Activations, percentiles: Sequence[float]
) -> jax.Array:
    """The scores at each percentile, `[percentiles, n]`, from one sort."""

    def part(name: str) -> jax.Array:
        sums = jnp.sort(activations.layers[name], descending=True).cumsum(1).T
        width, bias = len(sums), jnp.asarray(state[name].bias)[None, None]
        counts = [max(width - round(width * x / 100), 1) for x in percentiles]
        tops = sums[jnp.array(counts) - 1]
        ratios = sums[-1:] / jnp.where(tops == 0, 1, tops)
        gains = jnp.exp(jnp.minimum(ratios, _LARGEST_EXPONENT))[..., None]
        return jax.nn.logsumexp(gains * (activations.logits[None] - bias) + bias, 2)

    return jnp.stack([part(name) for name in state]).sum(0)
