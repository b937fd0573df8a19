"""What a regressor says of its own errors: a `scale`, or `quantiles`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import checks
from jaxuq._core.sharding import to_host
from jaxuq._core.types import Array, InputError, native

NAMES = "scale", "quantiles"
Quantiles = Array | Sequence[Array] | None


def _array(x: Any) -> Array:
    return x if isinstance(x, jax.Array) else np.asarray(native(x))


def conform_scale(scale: Any, given: Array, logits: Array) -> Array:
    """A `scale` for each output as `given`, or each row, in the shape of `logits`."""
    scale, leading = _array(scale), logits.shape[:-1]
    shapes = given.shape, logits.shape, leading, (*leading, 1)
    if scale.shape not in shapes or not checks.is_real(scale.dtype):
        raise InputError(
            f"`scale` is {scale.dtype} of shape {scale.shape}, but the predictions are "
            f"{given.shape}. Give a standard deviation for each, or for each row."
        )
    scale = checks.for_jax(scale)
    scale = scale.reshape(*leading, math.prod(scale.shape[len(leading) :]))
    xp = jnp if isinstance(logits, jax.core.Tracer) else scale.__array_namespace__()
    return xp.broadcast_to(scale, logits.shape)


def conform_quantiles(quantiles: Any, given: Array, logits: Array) -> Array:
    """The least and the greatest quantile of each output, `[*logits.shape, 2]`.

    They come as a tuple of arrays, or along a last axis. Crossed ones are put in order.
    """
    shapes = given.shape, logits.shape
    if isinstance(quantiles, tuple | list):
        heads = [*map(_array, quantiles)]
        if len({x.shape for x in heads}) == 1 and heads[0].shape in shapes:
            on_device = any(isinstance(x, jax.Array) for x in heads)
            quantiles = (jnp if on_device else np).stack(heads, -1)
        else:
            raise _misshapen(f"has the shapes {[x.shape for x in heads[:3]]}", given)
    found = _array(quantiles)
    fits = found.ndim and found.shape[:-1] in shapes and found.shape[-1] > 1
    if not fits or not checks.is_real(found.dtype):
        raise _misshapen(f"is {found.dtype} of shape {found.shape}", given)
    found = checks.for_jax(found).reshape(*logits.shape, found.shape[-1])
    xp = jnp if isinstance(logits, jax.core.Tracer) else found.__array_namespace__()
    return xp.stack([found.min(-1), found.max(-1)], axis=-1)


def _misshapen(fault: str, given: Array) -> InputError:
    return InputError(
        f"`quantiles` {fault}, but the predictions are {given.shape}. Give a pair "
        "(low, high) of that shape, or one array with a further last axis for them."
    )


def check_values(
    scale: Array | None,
    quantiles: Array | None,
    logits: Array,
    mask: Array | None,
    numbering: checks.Numbering,
) -> None:
    """Refuses unusable values in flat rows, beside a real and finite prediction."""
    if scale is None and quantiles is None:
        return
    real = np.isfinite(checks.as_float32(to_host(logits)))
    if mask is not None:
        real &= to_host(mask)[:, None] != 0
    if scale is not None:
        scale = checks.as_float32(to_host(scale))
        for row, column in np.argwhere(~((scale > 0) & np.isfinite(scale)) & real):
            raise InputError(
                f"`scale` must be positive and finite, but is {scale[row, column]:g} "
                f"in {checks.row_name(numbering, row)}, counting from 0. Pass standard "
                "deviations, not their logarithms, and add a small floor to any zeros."
            )
    if quantiles is not None:
        finite = np.isfinite(checks.as_float32(to_host(quantiles))).all(2)
        for row, _ in np.argwhere(~finite & real):
            raise InputError(
                "`quantiles` holds NaN or infinity in "
                f"{checks.row_name(numbering, row)}, counting from 0. Mend or drop "
                "that row."
            )
