"""Layers read from a program's products with weights, where no module names them."""

import heapq
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxuq._capture.program import equations
from jaxuq._capture.program.graph import Graph, Node, Value

_PLAIN = ("dot_general", "conv_general_dilated", "gather")
_CONTROL = ("scan", "while", "cond")


class Layer(NamedTuple):
    """A value, and the axes that hold its features if a product shows them."""

    value: Value
    features: tuple[int, ...] | None = None

    @property
    def width(self) -> int:
        return math.prod(self.value.shape[axis] for axis in self.features or ())


class Product(NamedTuple):
    """A matrix product, convolution or table lookup that combines data with a weight.

    Attributes:
      node: The operation.
      weight: The weight's path.
      input: The data that it reads.
      output: Its bare result.
    """

    node: Node
    weight: str
    input: Layer
    output: Layer


def product_at(node: Node, side: int) -> Product:
    """Reads `node`, whose operand at `side` is the data."""
    data, other, result = node.operands[side], node.operands[1 - side], node.results[0]
    numbers, last = node.params["dimension_numbers"], len(result.shape) - 1
    read: tuple[int, ...]
    if node.name == "conv_general_dilated":
        read, written = (numbers.lhs_spec[1],), numbers.out_spec[1]
    elif node.name == "dot_general":
        read = tuple(numbers[0][side])  # The left operand's free axes come first.
        free = len(data.shape) - len(read) - len(numbers[1][side])
        written = last - free if side else last
    else:
        read, written = (), last
    has_features = len(other.shape) > len(read)  # A product with a vector has none.
    output = Layer(result, (written,) if has_features else ())
    return Product(node, other.weight or "", Layer(data, read), output)


def with_weights(graph: Graph) -> Iterator[Product]:
    """The products of data and weights that the forward pass needs, in order."""
    for node in graph.live:
        if node.backward or node.name not in _PLAIN:
            continue
        for side in (1,) if node.name == "gather" else (0, 1):
            data, other = node.operands[side], node.operands[1 - side]
            is_table = len(other.shape) == 2 and other.is_float
            is_layer = is_table or node.name != "gather"
            if is_layer and data.is_data and other.weight is not None:
                yield product_at(node, side)


def named(graph: Graph) -> list[Product]:
    """All the products that can stand for a layer, in order."""
    found = [*with_weights(graph), *_enclosed(graph)]
    return sorted(found, key=lambda product: product.node.index)


def weights_of(node: Node) -> list[Value]:
    """The matrices and kernels among its operands."""
    return [x for x in node.operands if x.weight is not None and len(x.shape) > 1]


def _enclosed(graph: Graph) -> Iterator[Product]:
    """Finds the products of experts, and those inside kernels such as Pallas's."""
    for node in graph.live:
        if node.backward or node.name in _PLAIN + _CONTROL or not node.products:
            continue
        data = [x for x in node.operands if x.is_data and x.is_float]
        if not (data and (weights := weights_of(node))):
            continue
        read = max(data, key=lambda x: x.depth or 0)
        if node.name == equations.RAGGED:
            results = _combined(graph, node)
        else:
            results = [x for x in node.results if x.is_float and graph.readers[x]]
        if results:
            yield Product(node, weights[0].weight or "", Layer(read), Layer(results[0]))


def _combined(graph: Graph, experts: Node) -> list[Value]:
    """Where the experts' results are back in order, and have rejoined the model."""
    later = graph.made_from(experts.results)
    values = [x for node in graph.live for x in node.results if x in later]
    main = trunk(graph, values)
    for value in values[1:]:
        assert value.source is not None
        if value.source.name == equations.RAGGED:  # Those stand for these.
            break
        if value in main and value.is_float and not value.grouped:
            return [value]
    return []


def settled(graph: Graph, product: Product) -> tuple[Layer, list[Node]]:
    """What a product's result has become when it is next multiplied or pooled.

    That is the last value of its shape through which all of its effect passes: after
    the bias, normalisation, activation and residual sum. Also gives the nodes between.
    """
    layer, between = product.output, 0
    passed: list[Node] = []
    unread = {layer.value: len(graph.readers[layer.value])}
    waiting = sorted({node.index for node in graph.readers[layer.value]})
    while waiting and not unread.keys() & graph.ends:
        node = graph.nodes[heapq.heappop(waiting)]
        if node.products or node.results[0].place.steps != layer.value.place.steps:
            break
        passed.append(node)
        for value in node.operands:
            if value in unread:
                unread[value] -= 1
        unread = {value: count for value, count in unread.items() if count}
        for value in node.results:
            unread[value] = len(graph.readers[value]) + (value in graph.ends)
            for index in {reader.index for reader in graph.readers[value]}:
                if index not in waiting:
                    heapq.heappush(waiting, index)
        if len(unread) == 1:
            following = _in_same_form(layer, next(iter(unread)), node)
            if following is None:
                break
            layer, between = following, len(passed)
    return layer, passed[:between]


def _in_same_form(layer: Layer, value: Value, node: Node) -> Layer | None:
    """`value` with the features of `layer`, unless it is pooled or cut up."""
    before, features = layer.value.shape, layer.features or ()
    if not value.is_float or value.is_complex != layer.value.is_complex:
        return None
    if node.name == "gather" or node.name.startswith("scatter-"):
        table, ids, *updates = node.operands
        if layer.value is [*updates, table][0] and (ids.depth, len(ids.shape)) == (
            0,
            2,
        ):
            return None  # From nodes to edges or back, though they may be as many.
    if node.name == "transpose":
        return Layer(value, tuple(map(node.params["permutation"].index, features)))
    if value.shape == before:
        return Layer(value, features)
    unfolds = node.name == "reshape" and len(value.shape) > len(before)
    if unfolds and features == (len(before) - 1,) and value.shape[-1] == before[-1]:
        return Layer(value, (len(value.shape) - 1,))
    return None


def trunk(graph: Graph, values: Iterable[Value]) -> set[Value]:
    """Those of `values` that nothing bypasses, such as a residual stream's."""
    wanted, found, reach = set(values), set(), -1
    earlier = [x for node in graph.live for x in node.operands if x.source is None]
    for node in graph.live:
        if reach <= node.index:
            found.update(wanted.intersection(node.results))
        for value in (*node.results, *earlier):
            if value.is_data and value.is_float and graph.readers[value]:
                last = graph.readers[value][-1]
                # An embedding bypasses a block by a residual sum. A mask does not.
                if value.depth or last.results[0].shape == value.shape:
                    reach = max(reach, last.index)
        earlier = []
    return found
