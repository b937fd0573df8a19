"""Batches of any size through a jitted function that compiles for only a few."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxuq._core.types import Array, InputError, PyTree, native

T = TypeVar("T")

SIZES = 1, 32, 128, 512, 2048
_MOST_VALUES = 2**24  # In a chunk, unless one row has more.
ROWS_FIRST = (
    "With `batch_size`, every array argument must have the batch as its first axis. "
    "Transpose the others, or supply what all rows share, inside `call`."
)


def is_local(tree: PyTree) -> bool:
    """Whether all arrays are concrete, on the host or one device, with no mesh set."""
    return jax.sharding.get_abstract_mesh().empty and not any(
        isinstance(x, jax.core.Tracer)
        or (isinstance(x, jax.Array) and len(x.sharding.device_set) > 1)
        for x in jax.tree.leaves(tree)
    )


def rearrange(change: Callable[[Any], T], tree: PyTree) -> T:
    """`change(tree)`, which only cuts, joins or reshapes, on the arrays' own device.

    On a CPU it gets NumPy views of their memory, since XLA would compile each shape.
    """
    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
    devices = (device for x in arrays for device in x.devices())
    if not (arrays and is_local(arrays) and all(d.platform == "cpu" for d in devices)):
        return change(tree)
    device = next((x.sharding for x in arrays if x.committed), None)
    return jax.device_put(change(jax.device_get(tree)), device)


def _cut(start: int, size: int, rows: T) -> T:
    def of_array(x: Array) -> Array:
        if start + size <= len(x):
            return x[start : start + size]
        return x[np.minimum(np.arange(start, start + size), len(x) - 1)]

    return jax.tree.map(of_array, rows)


def _join(count: int, parts: list[T]) -> T:
    def of_arrays(*xs: Array) -> Array:
        return (xs[0].__array_namespace__().concat(xs) if xs[1:] else xs[0])[:count]

    return jax.tree.map(of_arrays, *parts)


def chunks(rows: T, most: int = SIZES[-1]) -> Iterator[tuple[T, int | None]]:
    """Chunks of one of the `SIZES`, or of `most` rows, and how many of each are real.

    The last is padded with copies of its last row. Traced, sharded and empty batches
    come whole, as do those of such a size already, and their count is None.
    """
    leaves = jax.tree.leaves(rows)
    if not is_local(leaves) or not (count := len(leaves[0])):
        yield rows, None
        return
    fitting = _MOST_VALUES * count // max(sum(x.size for x in leaves), 1)
    sizes = [x for x in (*SIZES, most) if x <= min(most, max(fitting, 1))]
    size = next((x for x in sizes if x >= count), sizes[-1])
    on_host = any(isinstance(x, np.ndarray) for x in leaves)
    for start in range(0, count, size):
        chunk, real = rows, None
        if size != count:
            chunk = rearrange(functools.partial(_cut, start, size), rows)
            real = min(size, count - start)
        yield jax.device_put(chunk) if on_host else chunk, real


def in_chunks(function: Callable[[Any], T], rows: PyTree, most: int = SIZES[-1]) -> T:
    """`function(rows)`, for arrays with a leading axis of rows that do not interact."""
    parts: list[T] = []
    count = 0
    for chunk, real in chunks(rows, most):
        if real is None:
            return function(chunk)
        parts.append(function(chunk))
        jax.block_until_ready(parts[-2:-1])  # Or chunks would pile up in memory.
        count += real
    return rearrange(functools.partial(_join, count), parts)


def check_batch_size(batch_size: int | None) -> None:
    """Refuses a `batch_size` that is neither None nor a positive whole number."""
    is_whole = isinstance(batch_size, int | np.integer) and batch_size is not True
    if batch_size is not None and not (is_whole and batch_size > 0):
        raise InputError(
            f"`batch_size` must be a positive whole number, or None: {batch_size!r}."
        )


def call_in_chunks(
    function: Callable[..., T], most: int | None, /, *args: Any, **kwargs: Any
) -> T:
    """`function(*args, **kwargs)`, on at most `most` rows of its arrays at a time.

    Traced, sharded and empty batches pass whole, as does any if `most` is None.
    """
    if most is None:
        return function(*args, **kwargs)
    leaves, structure = jax.tree.flatten(jax.tree.map(native, (args, kwargs)))
    rows = {
        index: x
        for index, x in enumerate(leaves)
        if isinstance(x, jax.Array | np.ndarray) and x.ndim
    }
    if is_local(rows) and len({len(x) for x in rows.values()}) != 1:
        raise InputError(
            f"{ROWS_FIRST} The shapes are {[x.shape for x in rows.values()]}."
        )

    def call(chunk: dict[int, Any]) -> T:
        filled = [chunk.get(i, x) for i, x in enumerate(leaves)]
        args, kwargs = jax.tree.unflatten(structure, filled)
        return function(*args, **kwargs)

    return in_chunks(call, rows, most)
