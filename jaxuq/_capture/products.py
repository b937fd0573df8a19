"""Layers read from a program's products with weights, where no module names them."""

import heapq
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp

from jaxuq._capture.graph import Graph, Node, Value

_AFFINE = {"add", "sub", "mul", "div", "select_n", "convert_element_type"}
_AFFINE |= {"transpose", "reshape", "copy", "sharding_constraint"}
_MOST_WIDENING = 4  # A block's last product widens no more. A vocabulary's head does.


class Layer(NamedTuple):
    """A value, and the axes that hold its features if a product shows them."""

    value: Value
    features: tuple[int, ...] | None = None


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


def _product(node: Node, side: int) -> Product:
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
    """The products of data and weights that the output needs, in order."""
    for node in graph.live:
        if node.name not in ("dot_general", "conv_general_dilated", "gather"):
            continue
        for side in (1,) if node.name == "gather" else (0, 1):
            data, other = node.operands[side], node.operands[1 - side]
            is_table = len(other.shape) == 2 and other.is_a(jnp.floating)
            is_layer = is_table or node.name != "gather"
            if is_layer and data.is_data and other.weight is not None:
                yield _product(node, side)


def settled(graph: Graph, product: Product) -> tuple[Layer, list[Node]]:
    """What a product's result has become when it is next multiplied or pooled.

    That is the last value of its shape through which all of its effect passes: after
    the bias, normalisation, activation and residual sum. Also gives the nodes between.
    """
    layer, between = product.output, 0
    passed: list[Node] = []
    unread = {layer.value: len(graph.readers[layer.value])}
    waiting = sorted({node.index for node in graph.readers[layer.value]})
    while waiting and not unread.keys() & graph.outputs:
        node = graph.nodes[heapq.heappop(waiting)]
        if node.products or node.results[0].place.steps != layer.value.place.steps:
            break
        passed.append(node)
        for value in node.operands:
            if value in unread:
                unread[value] -= 1
        unread = {value: count for value, count in unread.items() if count}
        for value in node.results:
            unread[value] = len(graph.readers[value]) + (value in graph.outputs)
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
    if not value.is_a(jnp.floating):
        return None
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
            if value.is_data and value.is_a(jnp.floating) and graph.readers[value]:
                last = graph.readers[value][-1]
                # An embedding bypasses a block by a residual sum. A mask does not.
                if value.depth or last.results[0].shape == value.shape:
                    reach = max(reach, last.index)
        earlier = []
    return found


class Head(NamedTuple):
    """How a model ends.

    Attributes:
      features: What the classifier reads, if that can be reached.
      depth: The depth of the logits. Every shallower value is hidden.
    """

    features: Layer | None
    depth: int


def head(graph: Graph, width: int | None = None) -> Head:
    """Finds the classifier: the last product, unless that belongs to a block.

    A head of two factors is read whole, unless a saved detector has its inner `width`.
    """
    if not graph.has_logits:
        return Head(None, graph.depth + 1)
    multiplying = [n for n in graph.live if n.products and n.results[0].is_data]
    if not multiplying:  # The logits are themselves features, or are constant.
        features = next((Layer(x) for x in graph.outputs if x.is_data), None)
        depths = [x.depth or 0 for node in graph.nodes for x in node.results]
        return Head(features, max(depths, default=0) + 1)
    last = max(reversed(multiplying), key=lambda node: node.results[0].depth or 0)
    if last.name == "dot_general" and all(x.is_data for x in last.operands):
        if not last.params["dimension_numbers"][1][0]:  # Rows against class vectors.
            return Head(_product(last, 0).input, graph.depth)
    elif last.name not in ("dot_general", "conv_general_dilated"):
        data = [x for x in last.operands if x.is_data and x.is_a(jnp.floating)]
        if last.name in ("scan", "while") or last.products > 1 or not data:
            return Head(None, graph.depth)
        return Head(Layer(max(data, key=lambda x: x.depth or 0)), graph.depth)
    weighted = [p for p in with_weights(graph) if p.node.products]
    if not weighted:
        return Head(None, graph.depth)
    product = max(reversed(weighted), key=lambda p: p.output.value.depth or 0)
    layer, between = settled(graph, product)
    if _gives_logits(graph, product, layer, between):
        if width != _width(product.input):
            product = next(
                (p for p in weighted if _is_factor(graph, p, product)), product
            )
        return Head(product.input, product.output.value.depth or 0)
    return Head(layer, graph.depth + 1)


def _width(layer: Layer) -> int:
    return math.prod(layer.value.shape[axis] for axis in layer.features or ())


def _is_affine(nodes: list[Node]) -> bool:
    return all(
        node.name in _AFFINE and sum(bool(x.depth) for x in node.operands) == 1
        for node in nodes
    )


def _is_factor(graph: Graph, first: Product, last: Product) -> bool:
    """Whether `first` only narrows the features inside a head, as in LoRA."""
    outer, inner, rank = first.input.value, last.input.value, _width(last.input)
    if first.output.value.depth != inner.depth or rank >= _width(first.input):
        return False
    layer, between = settled(graph, first)
    if layer.value is not inner:
        return False
    main = trunk(graph, [outer, inner])
    if not _is_affine(between):  # An adapter beside the classifier.
        return main == {outer} and bool(outer.depth)
    modules = [x for x in graph.calls if x.input and not x.site.marked]
    ends = {x.depth for call in modules for x in call.outputs.values()}
    in_module = inner.depth not in ends and any(
        call.input and call.input.depth == outer.depth and last.node.index < call.order
        for call in modules
    )
    return in_module or inner not in main or rank < _width(last.output)


def _gives_logits(
    graph: Graph, product: Product, layer: Layer, between: list[Node]
) -> bool:
    """Whether the last product is a classifier, and not the end of an encoder."""
    logits = graph.outputs[0]
    for node in graph.live:  # Such as distances to prototypes, summed over features.
        if node.index > product.node.index and node.name == "reduce_sum":
            terms = node.operands[0]
            over_last = tuple(node.params["axes"]) == (2,) and terms.channel_axis != 1
            if over_last and terms.shape == (*logits.shape, _width(layer)):
                return False
    if layer.value.size == logits.size:
        return True
    # The result is pooled or sliced: it is either logits by position, or features.
    return _is_affine(between) or _width(layer) > _MOST_WIDENING * _width(product.input)
