"""What judging some rows gives."""

from typing import Literal, NamedTuple

import jax

from jaxuq._core.types import Array
from jaxuq._methods.protocol import Scores

Detect = Literal["both", "errors", "novelty"]


class Verdict(NamedTuple):
    """For each input: the prediction, its `score`, and whether to `accept` it."""

    prediction: jax.Array
    score: jax.Array
    accepted: jax.Array


jax.export.register_namedtuple_serialization(Verdict, serialized_name="jaxuq.Verdict")


class Learnt(NamedTuple):
    """A classifier's probabilities after `update`. They are zeros before it."""

    p_correct: jax.Array
    logs: jax.Array  # [n, ..., outcomes]


class Evaluation(NamedTuple):
    """Everything that one evaluation of some rows gives. See also `Standing`."""

    verdict: Verdict
    scores: Scores  # With the lowest scores for rows that are not `valid`.
    valid: jax.Array
    p_value: jax.Array | None
    own_raw: jax.Array
    predicted_class: Array
    novel: Array
    usual: Array
    junk: Array
    likeness: Array
    learnt: Learnt | None = None

    def raw(self, detect: Detect) -> jax.Array:
        """The raw score for one question. The method's only one may stand in for it."""
        found = self.scores.raw if detect == "both" else getattr(self.scores, detect)
        return self.own_raw if found is None else found
