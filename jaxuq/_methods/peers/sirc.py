"""The softmax-information-retaining combination, for errors and novelty together."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, Array
from jaxuq._data.reservoir import Sample
from jaxuq._methods.peers.logit_scores import logit_gaps
from jaxuq._methods.peers.vim import OnResiduals, Residual, ViM
from jaxuq._methods.registry import register_method
from jaxuq._numerics import matrices, weighted


@saved_as("sirc.State")
class State(NamedTuple):
    residuals: dict[str, Residual]
    means: dict[str, Array]  # [1] each, of minus the training rows' residuals
    deviations: dict[str, Array]  # Likewise


@register_method("sirc")
@dataclasses.dataclass(frozen=True)
class SIRC(OnResiduals):
    """The softmax's confidence, lowered only where `ViM`'s residual is unusually large.

    For the largest probability `p`, and a residual `z` standard deviations above the
    training rows' mean, the score is `−log(1 − p) − log(1 + exp(z − 3))`. This is the
    paper's pair (MSP, Residual), on the log scale of its code. As published, it reads
    the last hidden layer alone: pass `layers=["logits:input"]`. With several, each adds
    a term.

    Attributes:
      dimensions: Of the principal subspace. By default, half of a layer's width.
      rows: The most training rows to sample.

    References:
      Xia and Bouganis, Augmenting Softmax Information for Selective Classification with
      Out-of-Distribution Data, 2022.
    """

    def fit(self, sample: Sample) -> State:
        vim = ViM(dimensions=self.dimensions)
        state = State(vim.fit(sample), {}, {})
        parts = vim.evaluate(state.residuals, sample.activations).parts
        for name in state.residuals:
            column = np.asarray(parts[name])[:, None]
            state.means[name] = weighted.mean(column, sample.weights)
            state.deviations[name] = (
                weighted.std(column, sample.weights) + matrices.TINY
            )
        return state

    def evaluate(self, state: State, activations: Activations) -> dict[str, jax.Array]:
        secondary = ViM().evaluate(state.residuals, activations).parts
        parts = {
            name: -jax.nn.softplus(
                (mean - secondary[name]) / state.deviations[name] - 3
            )
            for name, mean in state.means.items()
        }
        log_odds = -jax.nn.logsumexp(
            logit_gaps(jnp.asarray(activations.logits)), axis=1
        )
        return parts | {"logits": jax.nn.softplus(log_odds)}
