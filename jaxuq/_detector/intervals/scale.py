"""An error's expected size: a weighted sum of the method's terms and the model's."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import checks
from jaxuq._core.sharding import to_host
from jaxuq._core.types import Array, InputError
from jaxuq._detector.detector import Detector
from jaxuq._detector.evaluation import Evaluation
from jaxuq._detector.path import Rows


def check_scale(rows: Rows, numbering: checks.Numbering = 0) -> None:
    """Refuses a `scale` that is not positive, beside a real and finite prediction."""
    if rows.scale is None:
        return
    scale, logits = (checks.as_float32(to_host(x)) for x in (rows.scale, rows.logits))
    bad = ~((scale > 0) & np.isfinite(scale)) & np.isfinite(logits)
    if rows.mask is not None:
        bad &= to_host(rows.mask)[:, None] != 0
    for row, column in np.argwhere(bad):
        raise InputError(
            f"`scale` must be positive and finite, but is {scale[row, column]:g} in "
            f"{checks.row_name(numbering, row)}, counting from 0. Pass standard "
            "deviations, not their logarithms, and add a small floor to any zeros."
        )


@jax.jit
def terms(detector: Detector, found: Evaluation, scale: Array | None) -> jax.Array:
    """What is weighed, `[n, outputs, terms]`. The model's own `scale` comes last.

    They are NaN for a row that cannot be scored, and where its `scale` is not positive.
    """
    each, growth = found.scores.error_terms, found.scores.error_growth
    if each is None:
        each = detector.method.error_scale(detector._state, found.own_raw)[..., None]
    each = jnp.broadcast_to(each, (*found.verdict.prediction.shape, each.shape[2]))
    if scale is not None:
        own = jnp.where(scale > 0, jnp.float32(scale), jnp.nan)
        each = jnp.concat([each, own[..., None]], axis=2)
    if growth is not None:
        each *= growth[..., None]
    return jnp.where(found.valid[:, None, None], each, jnp.nan)
