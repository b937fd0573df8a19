"""Refusing programs whose rows depend on each other or on chance, as in training."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxuq._capture import segments
from jaxuq._capture.batch import Batch
from jaxuq._capture.program import equations
from jaxuq._capture.program.graph import Node, Value
from jaxuq._core import checks
from jaxuq._core.types import InputError

_DRAWS = ("random_bits", "threefry2x32", "rng_bit_generator", "random_gamma")
_REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_prod"}
_REDUCTIONS |= {"argmax", "argmin"}
_CUMULATIVE = {"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"}
_ALONG_AN_AXIS = dict.fromkeys([*_CUMULATIVE, "top_k"], "axis") | {"sort": "dimension"}
_COLLECTIVES = ("psum", "pmax", "pmin")
_SPREADING = ("add", "sub", "mul", "div", "dot_general", "broadcast_in_dim")


def warn_if_in_doubt(batch: Batch, values: list[Value], has_segments: bool) -> None:
    """Warns if the batch was not found, or if `values` depend on counts over it."""
    has_adjacency = any(x.shape == (batch.rows,) * 2 for x in batch.graph.inputs)
    if not (batch.probed or has_segments or has_adjacency):  # A graph has one size.
        checks.warn(
            f"The model runs on {batch.rows} rows but on no other number, so each "
            "layer's first axis is taken for the batch, and rows are not checked to be "
            "independent. Have the model read the batch size from its inputs."
        )
    elif batch.probed and (operation := _counting(batch, values)):
        checks.warn(
            "A row's result seems to depend on the other rows of its batch, through "
            f"{operation!r} on integers, as when experts have a capacity. Run each row "
            "alone: call=lambda model, x: jax.vmap(lambda r: model(r[None])[0])(x)."
        )


def check(batch: Batch, values: list[Value], advice: str) -> None:
    """Refuses `values` that depend on chance, or on other rows of the batch."""
    nodes = _needed(batch, values)
    if _is_random(batch, nodes):
        raise InputError(
            "The model is in training mode: it draws random numbers, as dropout does. "
            + advice
        )
    if batch.probed and (operation := next(_mixing(batch, nodes), None)):
        raise mixed(operation, advice)


def mixed(operation: str, advice: str) -> InputError:
    """The error for rows that depend on each other."""
    return InputError(
        "A row's result depends on the other rows of its batch, through "
        f"{operation!r}, as when batch normalisation is in training mode. {advice}"
    )


def _needed(batch: Batch, values: list[Value]) -> dict[Node, list[Any]]:
    """The nodes behind `values`, with the equations that they are sure to need."""
    nodes = batch.graph.needed_by(values)
    read = {*values, *(x for node in nodes for x in node.operands)}
    return {
        node: list(equations.nested(node.equation, [x in read for x in node.results]))
        if node.equation and node.name != "cond"
        else []
        for node in nodes
    }


def _is_random(batch: Batch, nodes: dict[Node, list[Any]]) -> bool:
    """Whether they make a random mask, or noise by row. A fixed projection is fine."""
    random: set[Value] = set()
    for node, inside in nodes.items():
        draws = any(equation.primitive.name in _DRAWS for equation in inside)
        if draws and any(x.is_data or batch.axes(x.shape) for x in node.results):
            return True
        if draws or random.intersection(node.operands):
            random.update(x for x in node.results if not x.is_data)
    return any(x.is_a(jnp.bool_) for x in random)


def _mixing(batch: Batch, nodes: dict[Node, list[Any]]) -> Iterator[str]:
    """The operations that run along the batch, or spread some rows over all."""
    picked: set[Value] = set()  # Made from some of the rows, as `x[0]` is.
    moving = {link.node for link in segments.links(batch.graph)}
    for node, inside in nodes.items():
        # The atoms of one molecule act on each other in pairs.
        in_pairs = any(len(batch.axes(x.shape)) > 1 for x in node.operands)
        if (node in moving and node.products) or (in_pairs and batch.graph.is_gradient):
            continue
        data = [x for x in node.operands if x.is_data and x.is_float]
        if any(x.is_data for x in node.operands):
            along = (x for x in inside if _along(batch, x))
            yield from (x.primitive.name for x in along if _is_float(x))
        for result in node.results:
            if batch.axes(result.shape):
                if node.name in _SPREADING and picked.intersection(data):
                    yield node.name
            elif any(x in picked or batch.axes(x.shape) for x in data):
                picked.add(result)


def _counting(batch: Batch, values: list[Value]) -> str | None:
    """An operation on all rows' integers, unless it only says where to put the rows.

    Experts that drop no token sort and count them, and then undo that order. A batch
    of graphs counts their sizes, to tell which graph each node is in.
    """
    causes: dict[Value, str] = {}
    has_graphs = any(
        link.pools and batch.graph.is_from_lists(link.ids)
        for link in segments.links(batch.graph)
    )
    for node, inside in _needed(batch, values).items():
        if has_graphs and all(batch.graph.is_from_lists(x) for x in node.results):
            continue
        is_data = any(x.is_data for x in node.operands)
        along = [x.primitive.name for x in inside if is_data and _along(batch, x)]
        if ranks := _CUMULATIVE.intersection(along):
            return min(ranks)
        for result in node.results:
            # Integers that give floats are indices or sizes, unless they are converted.
            indexes = result.is_float and node.name != "convert_element_type"
            read = (x for x in node.operands if not (indexes and x.is_a(jnp.integer)))
            found = [causes[x] for x in read if x in causes]
            if found or (along and not indexes):
                causes[result] = [*found, *along][0]
    return next((causes[x] for x in values if x in causes), None)


def _along(batch: Batch, equation: Any) -> bool:
    name, params = equation.primitive.name, equation.params
    batch = batch.on_one_device  # As shapes are inside `shard_map`
    rows = [batch.axes(getattr(x.aval, "shape", ())) for x in equation.invars]
    if name == "shard_map":
        return _adds_shards(batch, equation, rows)
    if name == "scan":
        return bool(
            batch.axes([params["length"]]) and equations.count_carried(equation)
        )
    if name == "scatter-add":  # As in `bincount`.
        return bool(rows[1] and not rows[0]) and not _is_float(equation)
    if name in _REDUCTIONS:
        axes = params["axes"]
    elif name in _ALONG_AN_AXIS:
        axes = [params[_ALONG_AN_AXIS[name]]]
    elif name == "rev":
        axes = params["dimensions"]
    elif name == "dot_general":
        axes = params["dimension_numbers"][0][0]
    else:
        return False
    return bool({*axes} & {*rows[0]})


def _adds_shards(batch: Batch, shard_map: Any, rows: list[list[int]]) -> bool:
    """Whether it reduces floats with rows over the devices that share the batch."""
    specs = zip(shard_map.params["in_specs"], rows, strict=True)
    named = [x for spec, axes in specs for i, x in enumerate(spec) if i in axes]
    devices = set(jax.tree.leaves(named))
    return any(
        inner.primitive.name.startswith(_COLLECTIVES)
        and not devices.isdisjoint(inner.params["axes"])
        and batch.axes(getattr(inner.invars[0].aval, "shape", ()))
        and _is_float(inner)
        for inner in equations.nested(shard_map)
    )


def _is_float(equation: Any) -> bool:
    """Whether it works on floats: in its first operand, or in a scan's carry."""
    if equation.primitive.name == "shard_map":
        return True
    atoms = equation.invars[:1]
    if equation.primitive.name == "scan":
        atoms = equation.outvars[: equations.count_carried(equation)]
    return any(jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in atoms)
