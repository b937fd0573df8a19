"""An input as at most a few thousand columns, which padding and size do not change."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._capture import pooling
from jaxuq._capture.inputs.uses import Use

# Saved guards compute their layer with these, so they never change.
_WIDEST = 4096
_PERIOD, _RUN = 12, 252  # Runs keep the order of up to four interleaved channels.
_LEAST_CORRELATION = 0.01
_ROUNDING = 1e-3  # Of a channel's mean. A smaller spread about it counts as flat.
_TINY = 1e-30


def _arranged(use: Use, x: jax.Array) -> jax.Array:
    """`[n, positions..., channels]` in float32."""
    x = jnp.moveaxis(x, use.rows, 0).reshape(x.shape[use.rows], *use.shape)
    x = x.astype(jnp.float32)
    return (
        x[..., None] if use.channels is None else jnp.moveaxis(x, use.channels + 1, -1)
    )


def _mean(x: jax.Array, real: jax.Array) -> jax.Array:
    """Over the real positions, `[n, channels]`."""
    positions = tuple(range(1, x.ndim - 1))
    count = real.sum(positions, dtype=x.dtype)
    return jnp.where(real, x, 0).sum(positions) / jnp.maximum(count, 1)


def _roughness(x: jax.Array, real: jax.Array) -> jax.Array:
    """The mean squared distance between real neighbours, `[n]`."""

    def along(axis: int) -> jax.Array:
        first = jax.lax.slice_in_dim(real, 0, -1, axis=axis)
        pairs = first & jax.lax.slice_in_dim(real, 1, None, axis=axis)
        squares = jnp.where(pairs, jnp.square(jnp.diff(x, axis=axis)), 0)
        flat = jax.lax.collapse(squares, 1)
        # On a CPU, a product is several times as quick here as a sum.
        total = jnp.dot(flat, jnp.ones(flat.shape[1], x.dtype), precision="highest")
        return total / jnp.maximum(pairs.sum(tuple(range(1, x.ndim)), dtype=x.dtype), 1)

    each = [along(axis) for axis in range(1, x.ndim - 1) if x.shape[axis] > 1]
    return sum(each, jnp.zeros((), x.dtype)) / max(len(each), 1)


def summarized(use: Use, x: jax.Array, masks: Sequence[jax.Array]) -> jax.Array:
    """A table's columns, or else each channel's mean and then its standard deviation.

    A map also gets the logarithm of its neighbours' correlation, which contrast and
    brightness do not change. It is low for noise, and for a flat map.
    """
    x = _arranged(use, x)
    if use.kind == "columns":
        return x.reshape(x.shape[0], math.prod(use.shape))
    real = pooling.real_positions("input", x.shape, masks)[..., None]
    x = jnp.where(real, x, 0)
    mean = _mean(x, real)
    offsets = x - jnp.expand_dims(mean, range(1, x.ndim - 1))
    variance = _mean(jnp.square(offsets), real)
    columns = [mean, jnp.sqrt(variance + _TINY)]
    if use.kind == "map":
        total = (variance + jnp.square(_ROUNDING * mean)).sum(1)
        shared = variance.sum(1) - _roughness(x, real) / 2
        correlation = shared / jnp.where(total > 0, total, 1)
        columns.append(jnp.log(jnp.maximum(correlation, _LEAST_CORRELATION))[:, None])
    return jnp.hstack(columns)


def is_covered(use: Use, x: jax.Array, masks: Sequence[jax.Array]) -> bool:
    """Whether just one of the `masks` marks the input's padding."""
    shape = jax.eval_shape(lambda x: _arranged(use, x), x).shape
    return sum(pooling.fits(mask.shape, shape) for mask in masks) == 1


def bounded(x: jax.Array) -> jax.Array:
    """Thins a wide row to evenly spaced runs of columns, keeping neighbours joined."""
    if x.shape[1] <= _WIDEST:
        return x
    starts = np.linspace(0, x.shape[1] - _RUN, _WIDEST // _RUN).astype(int)
    starts -= starts % _PERIOD
    return jnp.hstack([x[:, start : start + _RUN] for start in starts])
