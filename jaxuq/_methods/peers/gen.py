"""The generalized entropy of the softmax."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxuq._core.types import Activations, InputError, PyTree
from jaxuq._methods.peers.logit_scores import logit_gaps
from jaxuq._methods.protocol import Method, Scores
from jaxuq._methods.registry import register_method
from jaxuq._methods.shared import settings

_LEAST_GAP = -1e4  # For masked classes. Rounding at -1e30 would overflow the sum.


@register_method("gen")
@dataclasses.dataclass(frozen=True)
class GEN(Method):
    """Minus `G = Σ (p (1 − p))^γ` over the largest probabilities. Raw, minus `log G`.

    Attributes:
      gamma: `γ`. A small one gives weight to small probabilities.
      top: How many of the largest probabilities to sum over, the paper's `M`.

    References:
      Liu, Lochman and Zach, GEN: Pushing the Limits of Softmax-Based
      Out-of-Distribution Detection, 2023.
    """

    _: dataclasses.KW_ONLY
    gamma: float = 0.1
    top: int = 100

    needs_layers = False
    needs_logits = "differences"
    tunable = ("gamma", "top")

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.check_count(self, "top")
        if not 0 < self.gamma < math.inf:
            raise InputError(f"`gamma` must be above zero, not {self.gamma:g}.")
        object.__setattr__(self, "gamma", float(self.gamma))

    def evaluate(self, state: PyTree, activations: Activations) -> Scores:
        gaps = jnp.maximum(logit_gaps(jnp.asarray(activations.logits)), _LEAST_GAP)
        # The winner's 1 − p is the losers' sum, which does not round to zero.
        log_rest = jax.nn.logsumexp(gaps, axis=1, keepdims=True)
        log_total = jax.nn.softplus(log_rest)
        log_p = jax.lax.top_k(gaps, min(self.top, gaps.shape[1]) - 1)[0] - log_total
        terms = [log_rest - 2 * log_total, log_p + jnp.log1p(-jnp.exp(log_p))]
        raw = -jax.nn.logsumexp(self.gamma * jnp.hstack(terms), axis=1)
        score = -jnp.exp(-raw)
        return Scores(raw, {"logits": raw}, score, {"logits": score})
