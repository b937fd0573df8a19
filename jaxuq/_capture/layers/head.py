"""Finding the classifier, and the features that it reads."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxuq._capture.layers import branches
from jaxuq._capture.layers.products import (
    Layer,
    Product,
    product_at,
    settled,
    trunk,
    with_weights,
)
from jaxuq._capture.program.axes import Families
from jaxuq._capture.program.graph import Graph, Node, Value

_MOST_WIDENING = 4  # A last product that widens more is a vocabulary's head.


class Head(NamedTuple):
    """How a model ends.

    Attributes:
      features: What the classifier reads, if that can be reached: one part, or one for
        each of several heads.
      depth: The depth of the logits.
      logits: The results of several heads, some of which may be shallower.
      products: The products with weights among which it was chosen, if it was.
    """

    features: tuple[Layer, ...]
    depth: int
    logits: frozenset[Value] = frozenset()
    products: Sequence[Product] = ()

    def hides(self, value: Value) -> bool:
        """Whether `value` is a hidden layer, which lies before the logits."""
        return (value.depth or 0) < self.depth and value not in self.logits


def find(graph: Graph) -> Head:
    """Finds the classifier: the last products, unless they belong to a block."""
    if not graph.has_logits:
        return Head((), graph.depth + 1)
    multiplying = [
        node
        for node in graph.live
        if node.products and node.results[0].is_data and not _only_pools(graph, node)
    ]
    if not multiplying:  # The logits are themselves features, or are constant.
        features = [Layer(x) for x in graph.ends if x.is_data]
        depths = [x.depth or 0 for node in graph.nodes for x in node.results]
        return Head(tuple(features[:1]), max(depths, default=0) + 1)
    last = max(reversed(multiplying), key=lambda node: node.results[0].depth or 0)
    weighted = [p for p in with_weights(graph) if p.node.products]
    if before := _before_propagation(graph, weighted, last):
        return of_last_product(graph, before)
    if last.name == "dot_general" and all(x.is_data for x in last.operands):
        if not last.params["dimension_numbers"][1][0]:  # Rows against class vectors.
            return Head((product_at(last, 0).input,), graph.depth)
    elif last.name not in ("dot_general", "conv_general_dilated"):
        data = [x for x in last.operands if x.is_data and x.is_float]
        if last.name in ("scan", "while") or last.products > 1 or not data:
            return Head((), graph.depth)
        return Head((Layer(max(data, key=lambda x: x.depth or 0)),), graph.depth)
    if not weighted:
        return Head((), graph.depth)
    head = _of_branches(graph, weighted) or of_last_product(graph, weighted)
    return head._replace(products=weighted)


def _before_propagation(
    graph: Graph, weighted: list[Product], last: Node
) -> list[Product]:
    """If `last` only mixes rows, the products up to the one that gives the classes.

    A graph convolution `A @ (H @ W)` ends so: its classifier is `W`, and not `A`.
    """
    if last.name != "dot_general" or last.params["dimension_numbers"][1][0]:
        return []
    end = graph.ends[0]
    if len(last.results[0].shape) != 2 or len(end.shape) != 2:
        return []
    family, feeding = Families(graph.live).of, set(graph.needed_by(last.operands))
    classes = family((end, 1))
    summed = zip(last.operands, last.params["dimension_numbers"][0], strict=True)
    kept = [
        (x, i) for x, axes in summed for i in range(2) if x.is_data and i not in axes
    ]
    if classes not in map(family, kept):
        return []
    for count in range(len(weighted), 0, -1):
        node, _, _, (value, features) = weighted[count - 1]
        if node in feeding and any(
            family((value, i)) == classes for i in features or ()
        ):
            return weighted[:count]
    return []


def of_last_product(graph: Graph, weighted: Sequence[Product]) -> Head:
    """The head of a model that has only one."""
    product = deepest(weighted)
    layer = settled(graph, product)[0]
    if gives_logits(graph, product) or layer.width == 1:
        product = first_factor(graph, weighted, product)
        return Head((_of_all_members(graph, product),), product.output.value.depth or 0)
    return Head((layer,), graph.depth + 1)


def _of_all_members(graph: Graph, product: Product) -> Layer:
    """A head's input. For heads stacked by `vmap`, all their inputs side by side."""
    value, features = product.input
    if product.node.name != "dot_general" or len(graph.ends[0].shape) > 2:
        return product.input
    members = product.node.params["dimension_numbers"][1][
        product.node.operands.index(value)
    ]
    return Layer(value, (*members, *(features or ())))


def deepest(products: Sequence[Product]) -> Product:
    """The deepest product, or in a tie the last."""
    return max(reversed(products), key=lambda p: p.output.value.depth or 0)


def _only_pools(graph: Graph, node: Node) -> bool:
    """Whether it sums nodes into their graphs, by a product with one-hot ids."""
    return node.name == "dot_general" and any(map(graph.is_one_hot, node.operands))


def _of_branches(graph: Graph, weighted: list[Product]) -> Head | None:
    """The head of a model whose logits join several products, if they are heads."""
    last = branches.last_products(graph, weighted)
    if len(last) < 2:
        return None
    heads, gates, are_linear = branches.heads_and_gates(graph, last)
    main = deepest(heads)
    are_apart = not any(branches.feeds(graph, p, main) for p in heads)
    if not (
        gives_logits(graph, main)
        or main.output.width == 1
        or (are_linear and are_apart and not _is_measured(graph, main))
    ):
        return None
    heads = [p._replace(input=first_factor(graph, weighted, p).input) for p in heads]
    features, depth = branches.features(graph, weighted, heads, gates)
    before = {x for n in graph.needed_by(x.value for x in features) for x in n.results}
    logits = graph.made_from(p.output.value for p in last) - before
    return Head(tuple(features), depth, frozenset(logits))


def _is_affine(nodes: list[Node]) -> bool:
    return all(
        node.name in branches.AFFINE and sum(bool(x.depth) for x in node.operands) == 1
        for node in nodes
    )


def first_factor(graph: Graph, weighted: Sequence[Product], last: Product) -> Product:
    """The first product of a head of two factors, or else `last`."""
    return next((p for p in weighted if _is_factor(graph, p, last)), last)


def _is_factor(graph: Graph, first: Product, last: Product) -> bool:
    """Whether `first` only narrows the features inside a head, as in LoRA."""
    outer, inner, rank = first.input.value, last.input.value, last.input.width
    if first.output.value.depth != inner.depth or rank >= first.input.width:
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
    return in_module or inner not in main or rank < last.output.width


def _is_measured(graph: Graph, product: Product) -> bool:
    """Whether the logits are sums over its features, as distances to prototypes are."""
    shape = *graph.ends[0].shape, product.output.width
    for node in graph.live:
        if node.index > product.node.index and node.name == "reduce_sum":
            terms = node.operands[0]
            over_last = tuple(node.params["axes"]) == (2,) and terms.channel_axis != 1
            if over_last and terms.shape == shape:
                return True
    return False


def gives_logits(graph: Graph, product: Product) -> bool:
    """Whether a last product is a classifier, and not the end of an encoder."""
    layer, between = settled(graph, product)
    if graph.is_gradient:  # An energy is one number, however it is summed.
        return True
    if _is_measured(graph, product):
        return False
    if layer.value.size == graph.ends[0].size:
        return True
    # The result is pooled or sliced: it is either logits by position, or features.
    return _is_affine(between) or layer.width > _MOST_WIDENING * product.input.width
