"""Applying a function to rows in blocks of one static shape."""

import math
import operator
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.types import Array, PyTree

T = TypeVar("T")

_LARGEST_BLOCK = _HOST_BLOCK = 512
_SYMBOLIC_BLOCK = 32
_FETCH = 32  # Rows that take about as long as starting on a block's matrix.


def map_blocks(function: Callable[[PyTree], T], rows: PyTree, size: int) -> T:
    """`function(rows)`, at most `size` rows at a time, which bounds its memory."""
    rows = jax.tree.map(jnp.asarray, rows)
    n = jax.tree.leaves(rows)[0].shape[0]
    steps = (n + size - 1) // size
    if not jax.export.is_symbolic_dim(n):
        if steps == 1:
            return function(rows)
        size = -(-n // steps)

    def of_block(block: jax.Array) -> T:
        return function(jax.tree.map(lambda x: x[block], rows))

    def joined(results: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(jax.lax.collapse(results, 0, 2), 0, n)

    blocks = jnp.minimum(jnp.arange(steps * size), n - 1).reshape(steps, size)
    return jax.tree.map(joined, jax.lax.map(of_block, blocks))


def map_host_blocks(function: Callable[[PyTree], T], rows: PyTree) -> T:
    """`function(rows)` for a pytree of NumPy arrays, in blocks that stay in cache."""
    found = [
        function(jax.tree.map(operator.itemgetter(slice(i, i + _HOST_BLOCK)), rows))
        for i in range(0, len(jax.tree.leaves(rows)[0]), _HOST_BLOCK)
    ]
    return jax.tree.map(lambda *blocks: np.concatenate(blocks), *found)


def sum_blocks(
    function: Callable[..., PyTree], arrays: tuple[Array, ...], blocks: int
) -> PyTree:
    """The sum of `function(*block)` over so many equal `blocks` of the arrays' rows."""
    if blocks == 1:
        return function(*arrays)

    def add(total: PyTree, block: list[Array]) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, total, function(*block)), None

    stacked = [x.reshape(blocks, -1, *x.shape[1:]) for x in arrays]
    shapes = jax.eval_shape(function, *(x[0] for x in stacked))
    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), stacked)[0]


def _layout(rows: int, classes: int) -> tuple[int, int]:
    """How many blocks are enough for any labels, and the rows in each."""
    if jax.export.is_symbolic_dim(rows):
        return rows // _SYMBOLIC_BLOCK + classes, _SYMBOLIC_BLOCK
    # This size balances the fetches of the classes' matrices against padding.
    size = 8 * math.ceil(math.sqrt(_FETCH * rows / classes) / 8)
    size = max(1, min(size, rows, _LARGEST_BLOCK))
    return min(rows, (rows + classes * (size - 1)) // size), size


@jax.custom_batching.custom_vmap
def _is_vmapped(label: jax.Array) -> jax.Array:
    """Whether this runs under `vmap`, as a constant, so the other branch is dropped."""
    return jnp.bool_(False)


_is_vmapped.def_vmap(lambda size, batched, label: (jnp.bool_(True), False))


def map_by_class(
    function: Callable[[jax.Array, jax.Array], jax.Array],
    rows: jax.Array,
    label: jax.Array,
    classes: int,
) -> jax.Array:
    """Row `i` of the result is row `i` of `function(rows, label[i])`.

    Evaluating every class and selecting costs `classes` times too much, and so does
    `jax.lax.ragged_dot` on a CPU. Here rows are dealt into blocks of one class.

    Args:
      function: Maps a block of rows and their one class to a number for each row.
      rows: `[n, width]`.
      label: Each row's class, `[n]`.
      classes: The number of classes.
    """
    n = label.shape[0]
    if not jax.export.is_symbolic_dim(n) and n == 1:
        # Under `vmap`, fetching the row's own class would copy one matrix for each row.
        # Visiting every class is slower but small.
        return jax.lax.cond(
            _is_vmapped(label),
            lambda: jax.lax.map(lambda k: function(rows, k), jnp.arange(classes))[
                label[0]
            ],
            lambda: function(rows, label[0]),
        )

    blocks, size = _layout(n, classes)
    counts = jnp.bincount(label, length=classes)
    spans = -(-counts // size)
    ends = jnp.cumsum(spans)
    padding_before = (ends - spans) * size - (jnp.cumsum(counts) - counts)
    order = jnp.argsort(label)
    slots = jnp.arange(n) + padding_before[label[order]]
    row_of_slot = jnp.zeros(blocks * size, order.dtype).at[slots].set(order)
    slot_of_row = jnp.zeros(n, slots.dtype).at[order].set(slots)

    def run(block: jax.Array) -> jax.Array:
        return function(rows[block], label[block[0]])

    def step(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        is_used, block = pair
        return jax.lax.cond(is_used, run, lambda _: jnp.zeros(size, rows.dtype), block)

    members = row_of_slot.reshape(blocks, size)
    results = jax.lax.map(step, (jnp.arange(blocks) < ends[-1], members))
    return jax.lax.collapse(results, 0, 2)[slot_of_row]
