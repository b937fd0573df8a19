"""Pooling maps and sequences to one vector a row."""

import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from jaxuq._capture import arrays
from jaxuq._core.checks import check_mask
from jaxuq._core.types import Array, InputError

Shape = tuple[int, ...]
# From `[n, positions, width]`, zero where padded, and `[n, positions]` to `[n, width]`.
Pool = Callable[[jax.Array, jax.Array], jax.Array]


def _mean(x: jax.Array, real: jax.Array) -> jax.Array:
    return x.sum(1) / jnp.maximum(real.sum(1, keepdims=True, dtype=x.dtype), 1)


def _max(x: jax.Array, real: jax.Array) -> jax.Array:
    largest = jnp.where(real[..., None], x, -jnp.inf).max(1)
    return jnp.where(real.any(1, keepdims=True), largest, 0)


def _first(x: jax.Array, real: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, real.argmax(1)[:, None, None], axis=1)[:, 0]


def _last(x: jax.Array, real: jax.Array) -> jax.Array:
    return _first(x[:, ::-1], real[:, ::-1])


_POOLS: dict[str, Pool] = {"mean": _mean, "max": _max, "first": _first, "last": _last}
PLAIN = (None, *_POOLS.values())


def resolve(pool: str | Pool) -> Pool:
    """The function that `pool` is or names."""
    if callable(pool):
        return pool
    if not isinstance(pool, str) or pool not in _POOLS:
        raise InputError(
            f"The pooling must be one of {list(_POOLS)}, or a function of (x, mask), "
            f"not {pool!r}."
        )
    return _POOLS[pool]


def pool(x: Array, mask: Array | None = None, *, how: str | Pool = "mean") -> jax.Array:
    """Pools a map or a sequence, `[n, ..., width]`, to float32 `[n, width]`.

    This is what `capture` does to each layer. Whatever the padding holds is ignored,
    NaN included, and a row of padding alone gives zeros.

    Args:
      x: A layer, with its channels last. One of `[n, width]` is kept as it is.
      mask: `[n, positions]`, true for real tokens and false for padding.
      how: As `pool` in `capture`.

    Examples:
      >>> pool(jnp.array([[[1.0], [3.0], [jnp.nan]]]), jnp.array([[1, 1, 0]])).tolist()
      [[2.0]]
    """
    function, x = resolve(how), jnp.asarray(arrays.plain(x))
    if x.ndim < 2:
        raise InputError(f"`x` has shape {x.shape}, but must be [n, ..., width].")
    masks = [] if mask is None else [jnp.asarray(arrays.plain(mask))]
    check_masks({"x": x.shape}, masks)
    check_mask(next(iter(masks), None))
    return pool_layer("x", x, function, masks)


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
    mask, *others = sorted(fitting, key=jnp.ndim, reverse=True)
    if others and others[0].ndim == mask.ndim:
        raise InputError(
            f"Two masks of shape {mask.shape} fit layer {name!r}, so either could be "
            "meant. Capture each sequence's layers separately, with its own mask."
        )
    return jax.lax.broadcast_in_dim(mask.astype(bool), shape[:-1], range(mask.ndim))


def pool_layer(
    name: str, x: jax.Array, pool: Pool, masks: Sequence[jax.Array]
) -> jax.Array:
    """Pools `[n, ..., width]` to float32 `[n, width]`, with the mask that fits it."""
    x = x.astype(jnp.float32)
    if x.ndim == 2:
        return x
    rows, positions, width = x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]
    real = real_positions(name, x.shape, masks).reshape(rows, positions)
    x = jnp.where(real[..., None], x.reshape(rows, positions, width), 0)
    pooled = pool(x, real)
    if pooled.ndim != 2 or pooled.shape[0] != rows:
        raise InputError(
            f"`pool` turned layer {name!r}, {x.shape}, into {pooled.shape}. It must "
            f"give [{rows}, width]."
        )
    return pooled
