"""Applying each class's own function to its rows, with static shapes.

Evaluating every class and selecting costs `classes` times too much, and so does
`jax.lax.ragged_dot` on a CPU. Here rows are dealt into fixed-size blocks of one class.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxuq._types import PyTree

_BLOCK_COST = 32  # Fetching a class's matrix takes about as long as this many rows.
_LARGEST_BLOCK = 512
_SYMBOLIC_BLOCK = 32


def _layout(rows: int, classes: int) -> tuple[int, int]:
    """A block size that balances padding with fetching, and the most blocks needed."""
    if jax.export.is_symbolic_dim(rows):
        return _SYMBOLIC_BLOCK, rows // _SYMBOLIC_BLOCK + classes
    size = 8 * math.ceil(math.sqrt(_BLOCK_COST * rows / classes) / 8)
    size = max(1, min(size, rows, _LARGEST_BLOCK))
    return size, min(rows, (rows + classes * (size - 1)) // size)


def map_by_class(
    function: Callable[[PyTree, jax.Array], PyTree],
    rows: PyTree,
    label: jax.Array,
    classes: int,
) -> PyTree:
    """Row `i` of the result is row `i` of `function(rows, label[i])`.

    Args:
      function: Maps a block of rows and their one class to a result for each row.
      rows: Arrays with a leading axis of `n`, or one row without that axis.
      label: Each row's class, `[n]`, or a scalar for a lone row.
      classes: The number of classes.
    """
    if label.ndim == 0:
        # A lone row comes from `vmap`, where fetching its class's matrix would copy
        # one matrix for each row. Visiting every class is slower but small.
        block = jax.tree.map(lambda x: x[None], rows)
        every = jax.lax.map(lambda k: function(block, k), jnp.arange(classes))
        return jax.tree.map(lambda x: x[label, 0], every)

    n = label.shape[0]
    size, blocks = _layout(n, classes)
    counts = jnp.bincount(label, length=classes)
    spans = -(-counts // size)
    ends = jnp.cumsum(spans)
    padding_before = (ends - spans) * size - (jnp.cumsum(counts) - counts)
    order = jnp.argsort(label)
    slots = jnp.arange(n) + padding_before[label[order]]
    row_of_slot = jnp.zeros(blocks * size, order.dtype).at[slots].set(order)
    slot_of_row = jnp.zeros(n, slots.dtype).at[order].set(slots)
    members = row_of_slot.reshape(blocks, size)

    def run(block: jax.Array) -> PyTree:
        return function(jax.tree.map(lambda x: x[block], rows), label[block[0]])

    results = jax.lax.map(run, members)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[slot_of_row], results)
