"""Batches of any size through a jitted function that compiles for only a few."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxuq._core.types import Array, InputError, PyTree, is_table, is_tensor, native

T = TypeVar("T")

SIZES = 1, 32, 128, 512, 2048
_MOST_VALUES = 2**24  # The most in a chunk, unless a single row is larger.
_MOST_COPIED = 2**26  # Bytes from an accelerator, to spare it a compilation.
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


def _is_on_cpu(x: jax.Array) -> bool:
    return all(device.platform == "cpu" for device in x.devices())


def _on_host(tree: T) -> tuple[T, Callable[[Any], Any]]:
    """The arrays in NumPy where that is cheap, and what puts others in their place.

    XLA would compile a program for each shape that it cuts or joins. A CPU's arrays
    are viewed, and an accelerator's copied, unless they are very large.
    """
    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
    if not (arrays and is_local(arrays)) or (
        sum(x.nbytes for x in arrays if not _is_on_cpu(x)) > _MOST_COPIED
    ):
        return tree, lambda changed: changed
    device = next((x.sharding for x in arrays if x.committed), None)
    return jax.device_get(tree), lambda changed: jax.device_put(changed, device)


def rearrange(change: Callable[[Any], T], tree: PyTree) -> T:
    """`change(tree)`, which only cuts, joins or reshapes, on the arrays' own device."""
    fetched, put_back = _on_host(tree)
    return put_back(change(fetched))


def _cut(start: int, size: int, rows: T) -> T:
    def of_array(x: Array) -> Array:
        if start + size <= len(x):
            return x[start : start + size]
        return x[np.minimum(np.arange(start, start + size), len(x) - 1)]

    return jax.tree.map(of_array, rows)


def _join(count: int | None, parts: list[T]) -> T:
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
    if size == count:
        yield jax.device_put(rows) if on_host else rows, None
        return
    fetched, put_back = _on_host(rows)
    for start in range(0, count, size):
        chunk = put_back(_cut(start, size, fetched))
        yield jax.device_put(chunk) if on_host else chunk, min(size, count - start)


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


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class _Opened:
    """Lets JAX see into a `UserDict`, such as a tokenizer's output, and rebuild it."""

    mapping: collections.UserDict

    def tree_flatten(self) -> tuple[list[Any], type]:
        return [self.mapping.data], type(self.mapping)

    @staticmethod
    def tree_unflatten(kind: type, children: Any) -> Any:
        return kind(*children)


def _is_listed(x: Any) -> bool:
    """Whether it is a list of objects, such as texts or pictures."""
    if not (isinstance(x, list) and x and jax.tree_util.all_leaves(x)):
        return False
    return not any(hasattr(y, "shape") or isinstance(y, int | float) for y in x)


def flatten(arguments: PyTree) -> tuple[list[Any], Any, dict[int, Any]]:
    """The leaves of a call's arguments, their structure, and those that may hold rows.

    Those are the arrays, tensors and tables, or if there are none, lists of objects.
    """
    opened = jax.tree.map(
        lambda x: _Opened(x) if isinstance(x, collections.UserDict) else x, arguments
    )
    leaves, structure = jax.tree.flatten(opened, is_leaf=_is_listed)
    rows = {
        index: x
        for index, x in enumerate(leaves)
        if (isinstance(x, Array) or is_tensor(x) or is_table(x)) and x.shape
    }
    listed = {index: x for index, x in enumerate(leaves) if _is_listed(x)}
    return leaves, structure, rows or listed


def like(result: T, layers: PyTree, arguments: PyTree) -> T:
    """`result` in NumPy, if the `layers` are, or if the `arguments` hold a tensor.

    PyTorch can index by NumPy's arrays and compare with them, but not with JAX's.
    """
    is_ours = any(isinstance(x, jax.Array) for x in jax.tree.leaves(layers))
    if is_ours and not any(map(is_tensor, flatten(arguments)[0])):
        return result
    return (
        jax.tree.map(np.array, jax.device_get(result)) if is_local(result) else result
    )


def _is_numeric(x: Any) -> bool:
    """Whether it is an array that JAX can hold."""
    return isinstance(x, Array) and getattr(x.dtype, "kind", "") not in ("O", "S", "U")


def _check_lengths(rows: dict[int, Any]) -> None:
    if len({len(x) for x in rows.values()}) != 1:
        shapes = [tuple(getattr(x, "shape", [len(x)])) for x in rows.values()]
        raise InputError(f"{ROWS_FIRST} The shapes are {shapes}.")


def slices(rows: dict[int, Any], most: int) -> Iterator[dict[int, Any]]:
    """At most `most` rows at a time, unpadded and each of the type that it has."""
    _check_lengths(rows)
    for start in range(0, len(next(iter(rows.values()))) or 1, most):
        yield {k: getattr(x, "iloc", x)[start : start + most] for k, x in rows.items()}


def call_in_chunks(
    function: Callable[..., T], most: int | None, /, *args: Any, **kwargs: Any
) -> T:
    """`function(*args, **kwargs)`, on at most `most` rows of its arguments at a time.

    Traced, sharded and empty batches pass whole, as does any if `most` is None.
    Tensors, tables and texts are cut but not padded, and keep their types.
    """
    if most is None:
        return function(*args, **kwargs)
    leaves, structure, rows = flatten((args, kwargs))
    rows = {index: x if is_tensor(x) else native(x) for index, x in rows.items()}
    if is_local(rows):
        _check_lengths(rows)

    def call(chunk: dict[int, Any]) -> T:
        filled = [chunk.get(i, x) for i, x in enumerate(leaves)]
        args, kwargs = jax.tree.unflatten(structure, filled)
        return function(*args, **kwargs)

    if all(map(_is_numeric, rows.values())) or not is_local(rows):
        return in_chunks(call, rows, most)
    parts = [call(chunk) for chunk in slices(rows, most)]
    return rearrange(functools.partial(_join, None), parts)
