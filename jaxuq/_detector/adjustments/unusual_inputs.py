"""Lowers the scores of rows whose input is past the training inputs' limits."""

import jax
import jax.numpy as jnp

from jaxuq._core.types import INPUT_LAYER, Array
from jaxuq._inputs.limits import Excess
from jaxuq._inputs.record import Inputs
from jaxuq._methods.protocol import Method, Scores, with_raw, zeroed_for_gradients
from jaxuq._methods.shared.growth import Growth

# Saved detectors are scored with these, so they never change.
_SLOPE = 3  # Of the raw score, in the excess
_FALLBACK = 0.08  # The rate at which an interval tends to the spread of the targets
_GROWTH = 0.5  # Likewise of an error's logarithm, for a method that gives no `Growth`


def _excess(inputs: Inputs, x: Array) -> tuple[Excess, jax.Array]:
    """Also which rows are finite. The compiler merges the two evaluations."""
    valid = jnp.isfinite(inputs.limits.excess(jax.lax.stop_gradient(x)).unusual)
    found = inputs.limits.excess(zeroed_for_gradients(x, valid))
    return jax.tree.map(lambda excess: jnp.where(valid, excess, 0), found), valid


def _lowered(raw: jax.Array, excess: jax.Array) -> jax.Array:
    """Below 0, which is the fit's own threshold, wherever there is an excess."""
    return jnp.where(excess > 0, jnp.minimum(raw, 0) - _SLOPE * excess, raw)


def _parts(scores: Scores, raw: jax.Array) -> dict[str, jax.Array]:
    """The input gets the mean part, and so is the least only by what it takes off."""
    finite = jnp.isfinite(scores.raw)
    share = jnp.where(finite, scores.raw, 0) / (len(scores.parts) + 1)
    parts = {name: x - share / len(scores.parts) for name, x in scores.parts.items()}
    return parts | {INPUT_LAYER: share + jnp.where(finite, raw - scores.raw, 0)}


def _growth(
    scores: Scores, guess: Array | None, excess: jax.Array
) -> jax.Array | Growth | None:
    """The farther out the input, the nearer the interval comes to that of a guess."""
    growth, terms = scores.error_growth, scores.error_terms
    if isinstance(growth, Growth):
        return growth._replace(by_input=-jnp.expm1(-_FALLBACK * excess))
    if guess is None or terms is None:
        return growth
    growth = jnp.ones(()) if growth is None else growth
    size = terms.sum(2) if terms.ndim == 3 else terms.sum(3).mean(2)
    shortfall = jnp.maximum(guess[None] / (growth * size), 1)
    return growth * shortfall ** -jnp.expm1(-_GROWTH * excess)[:, None]


def judged(method: Method, scores: Scores, inputs: Inputs, x: Array) -> Scores:
    """The `scores` of rows with the inputs `x`. Those within all limits keep theirs."""
    (unusual, junk), valid = _excess(inputs, x)
    raw, support = _lowered(scores.raw, unusual), -junk
    if scores.support is not None:
        support = jnp.where(junk > 0, scores.support.clip(max=support), scores.support)
    found = scores._replace(
        raw=raw,
        parts=_parts(scores, raw),
        novelty=None if scores.novelty is None else _lowered(scores.novelty, unusual),
        support=support,
        error_growth=_growth(scores, inputs.guess_error, unusual),
    )
    return with_raw(method, found, jnp.where(valid, raw, -jnp.inf))
