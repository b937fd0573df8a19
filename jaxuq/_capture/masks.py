"""Which rows and positions are padding: by the user's masks, or the model's own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxuq._capture import arrays
from jaxuq._capture.batch import Batch
from jaxuq._capture.program import axes, graph
from jaxuq._capture.program.axes import Axis
from jaxuq._capture.program.graph import Node, Value
from jaxuq._capture.segments import Segments
from jaxuq._core import checks

_APPLYING = {"select_n", "mul", "dot_general"}
_RESHAPING = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "copy"}
_PASSING = _RESHAPING | {"convert_element_type", "select_n", "mul", "sub", "and", "not"}


class Masks(NamedTuple):
    """The user's masks, each true where the input is real.

    Attributes:
      positions: `[n, positions]`, in the order of the inputs.
      rows: `[n]`.
      nodes: `[nodes]` or `[edges]`, for graphs joined in one batch.
    """

    positions: list[jax.Array]
    rows: list[jax.Array]
    nodes: list[jax.Array]


def given(
    mask: Callable[..., Any] | None,
    arguments: arrays.Skeleton,
    inputs: list[jax.Array],
    batch: Batch,
    segments: Segments,
) -> Masks:
    """What `mask` returns for these arguments, sorted by what each array covers."""
    found = Masks([], [], [])
    if mask is None:
        return found

    def masks(inputs: list[jax.Array]) -> list[jax.Array]:
        args, kwargs = arguments.fill(inputs)
        return [jnp.asarray(x) for x in jax.tree.leaves(mask(*args, **kwargs))]

    traced = graph.build(jax.make_jaxpr(masks)(batch.inputs), []).outputs
    for x, probed in zip(masks(inputs), traced, strict=False):
        # Elsewhere, a number for each row is more likely its length than a flag.
        is_flags = x.ndim == 1 and (x.dtype == bool or segments)
        if is_flags and len(x) == batch.rows:
            found.rows.append(x)
        elif is_flags and len(x) in segments.lengths:
            found.nodes.append(x)
        else:
            rows = batch.axes(probed.shape)[:1]
            turned = [i for i in range(x.ndim) if axes.is_reversed(probed, i)]
            x = jnp.flip(x, [i for i in turned if i not in rows])
            found.positions.append(jnp.moveaxis(x, rows[0], 0) if rows else x)
    return found


def reversed_along(mask: jax.Array, turned: Sequence[int]) -> jax.Array:
    """The mask of a layer that has these axes in reverse."""
    return arrays.namespace(mask).flip(mask, [i for i in turned if i < mask.ndim])


def warn_of_padding(batch: Batch, positions: Mapping[str, Sequence[Axis]]) -> None:
    """Warns if the model leaves out some of the positions of these unmasked layers."""
    if not any(positions.values()) or not (padded := list(_padded_axes(batch))):
        return
    family = axes.Families(batch.graph.nodes).of
    known = set(map(family, padded))
    if names := [k for k, own in positions.items() if known & set(map(family, own))]:
        checks.warn(
            "The model seems to leave out padding, by lengths or a mask, but the "
            f"layers {names} include it, so they change with the padded length. Say "
            "which positions are real with `mask`, such as mask=lambda x, lengths: "
            "jnp.arange(x.shape[1]) < lengths[:, None]. If all are, return ones."
        )


def skips_padding(batch: Batch) -> bool:
    """Whether the model seems to leave out some positions, by lengths or a mask."""
    return any(_padded_axes(batch))


def _other_axes(batch: Batch, value: Value) -> list[Axis] | None:
    """For a value with rows, its other axes that are longer than 1."""
    if len(rows := batch.axes(value.shape)) != 1:
        return None
    return [(value, i) for i, n in enumerate(value.shape) if n != 1 and i not in rows]


def _padded_axes(batch: Batch) -> Iterator[Axis]:
    """The axes along which the inputs say, row by row, what the model is to read."""
    flags: dict[Value, list[Axis]] = {}  # What may be a mask, and its positions.

    def note(values: Sequence[Value]) -> None:
        for x in values:
            if len(others := _other_axes(batch, x) or []) == 1:
                flags[x] = others

    note(batch.graph.inputs)
    for node in batch.graph.live:
        data = [x for x in node.operands if x.is_data]
        masks = [x for x in data if x in flags]
        is_weighed = any(x.weight for x in node.operands)
        if any(x.depth and x.is_float for x in data):
            for x in masks:
                is_additive = node.name == "add" and batch.graph.is_discrete(x)
                if node.name in _APPLYING or is_additive:
                    yield from flags[x]
        elif masks and masks == data and node.name in _PASSING and not is_weighed:
            flags[node.results[0]] = [a for x in masks for a in flags[x]]
        note([x for x in node.results if x.depth == 0 and x.is_a(jnp.bool_)])
        yield from _read_by_length(batch, node)


def _read_by_length(batch: Batch, node: Node) -> Iterator[Axis]:
    """The axis of a masked scan, or one that each row reverses or takes its last of."""
    given = [x for x in node.operands if x.depth == 0 and not x.is_float]
    if node.name == "gather" and node.operands[1] in given:
        table, index = node.operands
        picked = node.params["dimension_numbers"].start_index_map
        others = _other_axes(batch, index)
        if table.depth and batch.axes(table.shape) and others is not None:
            counts = [index.shape[i] for _, i in others if i < len(index.shape) - 1]
            yield from ((table, i) for i in picked if counts in ([], [table.shape[i]]))
    elif node.name == "scan" and any(
        x.is_a(jnp.bool_) or _other_axes(batch, x) == [] for x in given
    ):
        length = node.params["length"]
        yield from ((x, 0) for x in node.results if x.shape[:1] == (length,))
