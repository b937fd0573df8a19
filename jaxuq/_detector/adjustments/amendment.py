"""Under `amend`, the method's own answer takes the place of the model's."""

import jax
import jax.numpy as jnp

from jaxuq._core.types import Array
from jaxuq._detector import probabilities
from jaxuq._methods.protocol import Method, Scores, with_raw

_GAIN = 0.5  # Of the raw score, in the log-odds. Saved detectors are scored with this.


def amended(method: Method, scores: Scores, logits: Array) -> tuple[Scores, jax.Array]:
    """The scores of the likeliest answer, and `canonical` logits that give it.

    A row that cannot be scored keeps the model's answer. The raw score gains with the
    answer's log-odds, but no further than the row's novelty score allows.
    """
    output, stated = method.output, scores.log_probabilities
    if stated is None:
        return scores, jnp.asarray(logits)
    logs = probabilities.log_softmax(stated)
    own = jnp.where(jnp.isfinite(scores.raw)[:, None], output.as_logits(logs), logits)
    before, after = (
        probabilities.log_odds(logs, output.answers(output.predict(x)))
        for x in (logits, own)
    )
    gain, raw = jnp.nan_to_num(after - before), scores.raw
    most = jnp.inf if scores.novelty is None else jnp.maximum(raw, scores.novelty)
    if scores.errors is not None:
        scores = scores._replace(errors=scores.errors + gain)
    return with_raw(method, scores, jnp.minimum(raw + _GAIN * gain, most)), own
