"""Gathers the estimates of an error's size: the method's, and the model's own."""

import jax
import jax.numpy as jnp

from jaxuq._core.types import Array
from jaxuq._detector.detector import Detector
from jaxuq._detector.evaluation import Evaluation
from jaxuq._detector.intervals.estimates import Estimates
from jaxuq._methods.shared.growth import Growth


@jax.jit
def estimates(
    detector: Detector, found: Evaluation, scale: Array | None, quantiles: Array | None
) -> Estimates:
    """Of the rows that were `found`. The model's own terms come last."""
    method, predictions = detector.method, found.verdict.prediction
    given, growth = found.scores.error_terms, found.scores.error_growth
    if given is None:
        given = method.error_scale(detector._state, found.own_raw)[..., None]
    each = [given if given.ndim == 4 else given[:, :, None]]
    if quantiles is not None:
        low, high = jnp.unstack(jnp.float32(quantiles), axis=2)
        sides = jnp.stack([predictions - low, high - predictions], axis=2)
        each.append(jnp.where(jnp.isfinite(sides), sides.clip(0), jnp.nan)[..., None])
    if scale is not None:
        each.append(jnp.where(scale > 0, jnp.float32(scale), jnp.nan)[..., None, None])
    shape = (*predictions.shape, 2)
    terms = jnp.concat(
        [jnp.broadcast_to(x, (*shape, x.shape[3])) for x in each], axis=3
    )
    if growth is not None:
        factor = growth.factor if isinstance(growth, Growth) else growth
        terms *= factor[..., None, None]
    return Estimates(
        jnp.where(found.valid[:, None, None, None], terms, jnp.nan),
        growth if isinstance(growth, Growth) else None,
        predictions,
        method.target_limits(detector._state),
    )
