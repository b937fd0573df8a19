"""Pooling maps and sequences to one vector a row."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._capture import arrays
from jaxuq._core.checks import check_mask, warn
from jaxuq._core.types import Array, InputError, is_remote, is_tensor

Shape = tuple[int, ...]
# From `[n, positions, width]`, zero where padded, and `[n, positions]` to `[n, width]`.
PoolFunction = Callable[[jax.Array, jax.Array], jax.Array]


# These four also take PyTorch's tensors, which are then pooled on their own device.
def _mean(x: jax.Array, real: jax.Array) -> jax.Array:
    return x.sum(1) / real.sum(1, keepdims=True, dtype=x.dtype).clip(min=1)


def _max(x: jax.Array, real: jax.Array) -> jax.Array:
    xp = arrays.namespace(x)
    largest = xp.amax(xp.where(real[..., None], x, -math.inf), 1)
    return xp.where(real.any(1, keepdims=True), largest, 0)


def _first(x: jax.Array, real: jax.Array) -> jax.Array:
    xp = arrays.namespace(x)
    take = jnp.take_along_axis if xp is jnp else xp.take_along_dim
    return take(x, xp.where(real, 1, 0).argmax(1)[:, None, None], 1)[:, 0]


def _last(x: jax.Array, real: jax.Array) -> jax.Array:
    flip = arrays.namespace(x).flip
    return _first(flip(x, (1,)), flip(real, (1,)))


_POOLS: dict[str, PoolFunction] = {
    "mean": _mean,
    "max": _max,
    "first": _first,
    "last": _last,
}
PLAIN = (None, *_POOLS.values())
FIRST = _first


def resolve(pool: str | PoolFunction) -> PoolFunction:
    """The function that `pool` is or names."""
    if callable(pool):
        return pool
    if not isinstance(pool, str) or pool not in _POOLS:
        raise InputError(
            f"The pooling must be one of {list(_POOLS)}, or a function of (x, mask), "
            f"not {pool!r}."
        )
    return _POOLS[pool]


def pool(
    x: Array,
    mask: Array | None = None,
    *,
    how: str | PoolFunction = "mean",
    channel_axis: int | None = None,
) -> jax.Array:
    """Pools a map or a sequence, `[n, ..., width]`, to float32 `[n, width]`.

    This is what `capture` does to each layer. Whatever the padding holds is ignored,
    NaN included, and a row of padding alone gives zeros, with a warning. Complex
    numbers give their real parts and then their imaginary parts.

    Args:
      x: One layer. One of `[n, width]` is kept as it is.
      mask: `[n, positions]`, true for real tokens and false for padding.
      how: As `pool` in `capture`.
      channel_axis: The axis with the features, by default the last. Give it for a
        PyTorch tensor, unless `mask` shows it: 1 for `[n, channels, ...]`.

    Examples:
      >>> pool(jnp.array([[[1.0], [3.0], [jnp.nan]]]), jnp.array([[1, 1, 0]])).tolist()
      [[2.0]]
      >>> pool(jnp.ones((4, 64, 8, 8)), channel_axis=1).shape
      (4, 64)
    """
    masks = [] if mask is None else [jnp.asarray(arrays.plain(mask))]
    function, layer = resolve(how), _channels_last(x, channel_axis, masks)
    check_masks({"x": layer.shape}, masks)
    for given in masks:
        check_mask(given)
        warn_of_blank_rows(blank_rows(given))
    return pool_layer("x", layer, function, masks)


def _channels_of_tensor(shape: Shape, masks: Sequence[jax.Array]) -> int:
    """PyTorch has them first in a map and last in a sequence. A mask tells which."""
    for mask in masks:
        if mask.shape == shape[:-1]:
            return -1
        if mask.shape == (shape[0], *shape[2:]):
            return 1
    message = (
        f"Say where the channels of this PyTorch map, {shape}, are: pass "
        "channel_axis=1 for [n, channels, ...], or -1 if they are last, as a "
        "transformer's are."
    )
    if len(shape) > 3:
        raise InputError(message)
    if not masks:
        warn(f"{message} The last axis is taken for them.")
    return -1


def _channels_last(x: Any, axis: int | None, masks: Sequence[jax.Array]) -> jax.Array:
    if not arrays.is_array(x) and (
        isinstance(x, Mapping) or any(map(arrays.is_array, jax.tree.leaves(x)))
    ):
        raise InputError(
            f"`x` must be one layer, not a {type(x).__name__} of {len(x)}. Pool each: "
            "{f'layer{i}': jaxuq.pool(x, mask) for i, x in enumerate(hidden_states)}."
        )
    layer = jnp.asarray(arrays.plain(x))
    if layer.ndim < 2:
        raise InputError(f"`x` has shape {layer.shape}, but must be [n, ..., width].")
    if axis is None:
        is_in_doubt = is_tensor(x) and layer.ndim > 2
        axis = _channels_of_tensor(layer.shape, masks) if is_in_doubt else -1
    if not isinstance(axis, int | np.integer) or not 0 < abs(axis) < layer.ndim:
        raise InputError(
            f"`channel_axis` must be an axis of {layer.shape} other than the first, "
            f"which has the rows, not {axis!r}."
        )
    return jnp.moveaxis(layer, axis, -1)


def blank_rows(mask: jax.Array) -> jax.Array:
    """Which rows of a mask have no real position."""
    return ~mask.any(tuple(range(1, mask.ndim)))


def warn_of_blank_rows(blank: Array) -> None:
    """Warns of rows that are pooled from nothing, where they can be read."""
    if is_remote(blank):
        return
    if len(rows := np.flatnonzero(blank)):
        warn(
            f"The mask has no real position in {len(rows)} of {len(blank)} rows, the "
            f"first being row {rows[0]}, so they are pooled to zeros. A mask is true "
            "at real positions and false at padding. Invert it, or drop those rows."
        )


def as_real(x: jax.Array) -> jax.Array:
    """`x` in float32. Complex features become real parts and then imaginary parts."""
    xp = arrays.namespace(x)
    if "complex" in str(x.dtype):
        x = xp.concatenate([x.real, x.imag], -1)
    return xp.asarray(x, dtype=xp.float32)


def check_masks(shapes: Mapping[str, Shape], masks: Sequence[jax.Array]) -> None:
    """Refuses a mask that would have no effect on layers of these shapes."""
    for mask in masks:
        if not any(fits(mask.shape, shape) for shape in shapes.values()):
            raise InputError(
                f"The mask has shape {mask.shape}, which fits none of the layers "
                f"{shapes}. It must be [n, positions] for a layer [n, positions, "
                "width]. Reshape it, choose other layers, or drop `mask`."
            )


def is_covered(shape: Shape, masks: Sequence[jax.Array]) -> bool:
    """Whether a layer of this shape has the mask that it needs, if it needs one."""
    return (
        len(shape) == 2 or not masks or any(fits(mask.shape, shape) for mask in masks)
    )


def fits(mask: Shape, shape: Shape) -> bool:
    """Whether a mask of one shape covers positions of a layer of the other."""
    return 1 < len(mask) < len(shape) and mask == shape[: len(mask)]


def real_positions(name: str, shape: Shape, masks: Sequence[jax.Array]) -> jax.Array:
    """Which positions of a layer of this shape are not padding."""
    if not masks:
        return jnp.ones(shape[:-1], bool)
    fitting = [mask for mask in masks if fits(mask.shape, shape)]
    if not fitting:
        raise InputError(
            f"Layer {name!r} has shape {shape}, which no mask of "
            f"{[mask.shape for mask in masks]} fits, so its padding would be pooled. "
            f"Have `mask` return a list that also holds one of shape {shape[:-1]}, "
            "or choose other layers."
        )
    mask, *others = sorted(fitting, key=lambda x: -x.ndim)
    if others and others[0].ndim == mask.ndim:
        raise InputError(
            f"Two masks of shape {mask.shape} fit layer {name!r}, so either could be "
            "meant. Capture each sequence's layers separately, with its own mask."
        )
    real = (mask != 0).reshape(*mask.shape, *[1] * (len(shape) - 1 - mask.ndim))
    return arrays.namespace(mask).broadcast_to(real, shape[:-1])


def pool_layer(
    name: str, x: jax.Array, pool: PoolFunction, masks: Sequence[jax.Array]
) -> jax.Array:
    """Pools `[n, ..., width]` to float32 `[n, width]`, with the mask that fits it."""
    x = as_real(x)
    if x.ndim == 2:
        return x
    rows, positions, width = x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]
    xp, shape, x = (
        arrays.namespace(x),
        tuple(x.shape),
        x.reshape(rows, positions, width),
    )
    if masks:
        real = real_positions(name, shape, masks).reshape(rows, positions)
        x = xp.where(real[..., None], x, 0)
    else:
        real = xp.ones_like(x[..., 0], dtype=bool)
    pooled = pool(x, real)
    if pooled.ndim != 2 or pooled.shape[0] != rows:
        raise InputError(
            f"`pool` turned layer {name!r}, {x.shape}, into {pooled.shape}. It must "
            f"give [{rows}, width]."
        )
    return pooled


def pool_segments(
    name: str, x: jax.Array, pool: PoolFunction, ids: jax.Array, rows: int
) -> jax.Array:
    """Pools `[nodes, ..., width]` into the rows that `ids` name, if there are such."""
    if pool not in PLAIN:  # It is shown every node for each row, and which are its own.
        every = jnp.broadcast_to(x, (rows, *x.shape))
        return pool_layer(name, every, pool, [ids == jnp.arange(rows)[:, None]])
    x = pool_layer(name, x, pool, [])
    counts = jax.ops.segment_sum(jnp.ones_like(x[:, :1]), ids, rows)
    if pool is _mean:
        pooled = jax.ops.segment_sum(x, ids, rows) / jnp.maximum(counts, 1)
    elif pool is _max:
        pooled = jax.ops.segment_max(x, ids, rows)
    else:
        end = jax.ops.segment_min if pool is _first else jax.ops.segment_max
        pooled = x[end(jnp.arange(len(x)), ids, rows)]
    return jnp.where(counts > 0, pooled, 0)
