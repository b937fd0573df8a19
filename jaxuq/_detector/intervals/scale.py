"""Gathers the estimates of an error's size: the method's, and the model's own."""

import jax
import jax.numpy as jnp

from jaxuq._core.types import Array
from jaxuq._detector.detector import Detector
from jaxuq._detector.evaluation import Evaluation


@jax.jit
def estimates(
    detector: Detector, found: Evaluation, scale: Array | None, quantiles: Array | None
) -> jax.Array:
    """What is weighed, `[n, outputs, 2, terms]`, below and above the prediction."""
    prediction = found.verdict.prediction
    each, growth = found.scores.error_terms, found.scores.error_growth
    if each is None:
        each = detector.method.error_scale(detector._state, found.own_raw)[..., None]
    each = jnp.broadcast_to(each[:, :, None], (*prediction.shape, 2, each.shape[-1]))
    if quantiles is not None:
        own = jnp.abs(jnp.float32(quantiles) - prediction[..., None])
        each = jnp.concat([each, own[..., None]], axis=3)
    if scale is not None:
        own = jnp.where(scale > 0, jnp.float32(scale), jnp.nan)
        each = jnp.concat([each, jnp.stack([own, own], 2)[..., None]], axis=3)
    if growth is not None:
        each *= growth[..., None, None]
    return jnp.where(found.valid[:, None, None, None], each, jnp.nan)
