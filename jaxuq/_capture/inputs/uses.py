"""Which inputs a model reads as they are, and whether as columns, a map or a set.

A model that takes differences, norms, slices or masks of an input before any weight
reads it may be built to ignore a change, such as a molecule's rotation. That change
must not show in the layer, so such an input is left out. One counts if it is only
reshaped, joined, padded, resized for a convolution, or rescaled by constants, a
logarithm or a root.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import jax.numpy as jnp

from jaxuq._capture.batch import Batch
from jaxuq._capture.program import axes
from jaxuq._capture.program.graph import Graph, Node, Value

_MOVING = {"reshape", "squeeze", "transpose", "broadcast_in_dim", "copy"}
_RESCALING = {"add", "sub", "mul", "div", "log", "log1p", "sqrt"}
_PASSING = {"convert_element_type", "pad"}
_CONVOLUTION = "conv_general_dilated"
_MOST_COLOURS = 4

Path = list[Node]  # From an input to the first product with a weight, which ends it


class Use(NamedTuple):
    """How the model reads one input.

    Attributes:
      number: Its place among the array arguments.
      kind: Columns have a weight each, a map's positions have neighbours, and a set's
        have no order.
      shape: A row's shape, once the model has unflattened it.
      channels: The axis of `shape` with the features of a position, if there is one.
      rows: The input's axis with the rows.
    """

    number: int
    kind: Literal["columns", "map", "set"]
    shape: tuple[int, ...]
    channels: int | None
    rows: int


def _is_plain(batch: Batch, node: Node, value: Value) -> bool:
    """Whether the node keeps all that `value` holds of each row, and only that row."""
    if not node.results or not node.results[0].is_a(jnp.floating):
        return False
    if node.name == "concatenate":
        return node.params["dimension"] not in batch.axes(value.shape)
    is_alone = [x for x in node.operands if x.is_data] == [value]
    is_resizing = node.name == "dot_general"
    return is_alone and (is_resizing or node.name in _MOVING | _RESCALING | _PASSING)


def _paths(batch: Batch, value: Value, seen: set[Node]) -> Iterator[Path]:
    for node in batch.graph.readers[value]:
        if node in seen:
            continue
        seen.add(node)
        if node.products and _weights(node):
            yield [node]
        elif _is_plain(batch, node, value):
            yield from ([node, *x] for x in _paths(batch, node.results[0], seen))


def _weights(node: Node) -> set[str]:
    return {x.weight for x in node.operands if x.weight is not None}


def _shares_weights(graph: Graph, product: Node) -> bool:
    """Whether its weights also read other inputs, as in `f(x) + f(-x)`."""
    named = _weights(product) - {""}
    return any(
        node is not product and node.products and named & _weights(node)
        for node in graph.live
        if any(x.depth == 0 for x in node.operands)
    )


def _feature_axis(product: Node, operand: Value) -> int | None:
    """The one axis of its `operand` that the product sums over."""
    if product.name == _CONVOLUTION:
        return product.params["dimension_numbers"].lhs_spec[1]
    if product.name != "dot_general":  # A scan over time
        return len(operand.shape) - 1
    summed = product.params["dimension_numbers"][0][product.operands.index(operand)]
    return summed[0] if len(summed) == 1 else None


def _colour_axis(shape: tuple[int, ...]) -> int | None:
    """Where the channels of an image are, if the model does not show it."""
    ends = (len(shape) - 1, 0) if len(shape) > 2 else ()
    return next((i for i in ends if shape[i] <= _MOST_COLOURS), None)


def _use(batch: Batch, number: int, path: Path) -> Use | None:
    *steps, product = path
    values = [batch.graph.inputs[number], *(node.results[0] for node in steps)]
    view, operand, (rows,) = values[0], values[-1], batch.axes(values[0].shape)
    is_map = product.name == _CONVOLUTION
    if not is_map and any(node.products for node in steps):
        return None  # It may be a projection, such as one that centres.
    if steps and steps[0].name == "reshape" and len(view.shape) == 2 and rows == 0:
        view = values[1] if values[1].shape[:1] == view.shape[:1] else view
    others = [i for i in range(len(view.shape)) if i != rows]
    shape = tuple(view.shape[i] for i in others)
    summed = _feature_axis(product, operand)
    is_flat = summed is not None and operand.size == batch.size * operand.shape[summed]
    # A sequence that happens to have one position is still a sequence.
    if is_flat and not is_map and min(len(values[0].shape), len(operand.shape)) < 3:
        return Use(number, "columns", shape, None, rows)
    family = axes.Families(steps).of
    read = None if summed is None else family((operand, summed))
    channels = next(
        (k for k, i in enumerate(others) if family((view, i)) == read), None
    )
    if is_map or (channels is None and len(shape) > 2):  # The latter is cut in patches.
        colours = _colour_axis(shape) if channels is None else channels
        return Use(number, "map", shape, colours, rows)
    is_set = len(shape) > 1 and channels == len(shape) - 1
    return Use(number, "set", shape, channels, rows) if is_set else None


def find(batch: Batch, kind: type) -> list[Use]:
    """The uses of the inputs of this `kind` of number that are read as they are."""
    uses = []
    for number, value in enumerate(batch.graph.inputs):
        rows = batch.axes(value.shape)
        if not value.is_a(kind) or [value.shape[i] for i in rows] != [batch.size]:
            continue
        paths = _paths(batch, value, set())
        alone = (x for x in paths if not _shares_weights(batch.graph, x[-1]))
        if use := next(filter(None, (_use(batch, number, x) for x in alone)), None):
            uses.append(use)
    return uses
