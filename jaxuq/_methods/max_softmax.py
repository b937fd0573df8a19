"""The largest softmax probability."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxuq._checks import Signature
from jaxuq._methods.base import Evidence, Method, Trust
from jaxuq._stream import Stream
from jaxuq._types import Activations, PyTree


@dataclasses.dataclass(frozen=True)
class MaxSoftmax(Method):
    """Scores a row by its largest softmax probability. It reads the logits alone.

    The raw score is that probability's log-odds, which does not round to a tie.

    References:
      Hendrycks and Gimpel, A Baseline for Detecting Misclassified and
      Out-of-Distribution Examples in Neural Networks, 2017.
    """

    _passes = 1

    def _fit(self, stream: Stream) -> PyTree:
        for _ in stream:  # Nothing is learnt, but bad rows are refused as ever.
            pass
        return {}

    def _shapes(self, signature: Signature) -> PyTree:
        return {}

    def _evaluate(self, state: PyTree, activations: Activations) -> Evidence:
        logits = activations.logits
        winner = jax.nn.one_hot(logits.argmax(-1), logits.shape[-1], dtype=bool)
        gaps = logits - logits.max(-1, keepdims=True)
        raw = -jax.nn.logsumexp(jnp.where(winner, -jnp.inf, gaps), axis=-1)
        score = jax.nn.sigmoid(raw)
        return Evidence(Trust(score, {"logits": score}), Trust(raw, {"logits": raw}))
