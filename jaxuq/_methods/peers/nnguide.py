"""The energy score, guided by a row's nearest neighbours."""

import dataclasses

import jax
import numpy as np
from scipy import special

from jaxuq._core.types import Activations, Array, InputError
from jaxuq._data import reservoir
from jaxuq._data.reservoir import Sample
from jaxuq._methods.peers.nearest_neighbors import check_rows
from jaxuq._methods.protocol import Method
from jaxuq._methods.registry import register_method
from jaxuq._methods.shared import settings
from jaxuq._numerics import matrices
from jaxuq._numerics.blockwise import map_blocks

_BLOCK = 256


@register_method("nnguide")
@dataclasses.dataclass(frozen=True)
class NNGuide(Method):
    """`E(x)` times the mean of the `k` largest `E(z) cos(x, z)` over training rows `z`.

    `E` is `log Σ exp(logit)`, and must be positive for the product to rank rows. As
    published, it reads the last hidden layer alone: pass `layers=["logits:input"]`.
    With several, their scores are added.

    Attributes:
      k: How many neighbours to average over.
      rows: The most training rows to keep.

    References:
      Park, Jung and Teoh, Nearest Neighbor Guidance for Out-of-Distribution Detection,
      2023.
    """

    k: int = 10
    _: dataclasses.KW_ONLY
    rows: int = reservoir.ROWS

    needs_logits = "values"

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.check_count(self, "k")
        settings.check_count(self, "rows", self.k)

    def fit(self, sample: Sample) -> dict[str, Array]:
        check_rows(sample, self.k)
        energy = special.logsumexp(sample.activations.logits, axis=1, keepdims=True)
        if (mean := np.average(energy[:, 0], weights=sample.weights)) <= 0:
            raise InputError(
                "NNGuide multiplies by the logits' log-sum-exp, which must be positive "
                f"on average, but is {mean:.3g}. Add one constant to all logits, here "
                "and wherever they are scored."
            )
        return {
            name: matrices.normalized(x) * energy.astype(np.float32)
            for name, x in sample.activations.layers.items()
        }

    def evaluate(
        self, state: dict[str, Array], activations: Activations
    ) -> dict[str, jax.Array]:
        def guidance(bank: Array, rows: Array) -> jax.Array:
            def largest(block: jax.Array) -> jax.Array:
                return jax.lax.top_k(matrices.dot(block, bank.T), self.k)[0]

            return map_blocks(largest, matrices.normalized(rows), _BLOCK).mean(1)

        energy = jax.nn.logsumexp(activations.logits, axis=1)
        return {
            name: energy * guidance(bank, activations.layers[name])
            for name, bank in state.items()
        }
