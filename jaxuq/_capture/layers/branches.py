"""Logits that join several products: heads side by side, and gates that weigh them."""

import collections
from collections.abc import Hashable, Iterable

from jax.extend import core

from jaxuq._capture.layers.products import Layer, Product
from jaxuq._capture.program.graph import Graph, Value

AFFINE = {"add", "sub", "mul", "div", "select_n", "convert_element_type"}
AFFINE |= {"transpose", "reshape", "copy", "neg", "reduce_precision"}
_LINEAR = AFFINE | {"squeeze", "slice", "broadcast_in_dim", "reduce_sum"}
_MOST_HIDDEN = 2  # The hidden layers of a small network inside a head.


def last_products(graph: Graph, weighted: list[Product]) -> list[Product]:
    """The products whose results reach the output through no other weight."""
    by_node, reached, last = {p.node: p for p in weighted}, set(graph.ends), []
    for node in reversed(graph.live):
        if reached.isdisjoint(node.results):
            continue
        if node in by_node:
            last.append(by_node[node])
        elif not node.products or node.name == "dot_general":
            reached.update(x for x in node.operands if x.is_float)
    return last[::-1]


def heads_and_gates(
    graph: Graph, last: list[Product]
) -> tuple[list[Product], list[Product], bool]:
    """Sorts the last products into heads and gates, and says if heads join linearly.

    A gate gives one number where a head gives several, or passes through a function,
    such as a sigmoid, before it meets a head that does not.
    """
    behind: dict[Value, set[Value]] = collections.defaultdict(set)
    behind.update({p.output.value: {p.output.value} for p in last})
    for node in graph.live:
        for result in node.results:
            behind[result].update(*(behind[x] for x in node.operands))

    def is_linear(value: Value) -> bool:
        for node in graph.readers[value]:
            result = node.results[0]
            if behind[result] != behind[value]:
                if node.name != "div" or node.operands[0] is value:
                    return True
            elif node.name in _LINEAR and is_linear(result):
                return True
        return value in graph.ends

    ranks = {p: (p.output.width > 1, is_linear(p.output.value)) for p in last}
    best = max(ranks.values())
    heads = [p for p in last if ranks[p] == best]
    return heads, [p for p in last if ranks[p] != best], best[1]


def feeds(graph: Graph, first: Product, second: Product) -> bool:
    """Whether `second` reads what is made from the result of `first`."""
    return first.node in graph.needed_by([second.input.value])


def _multiplies(graph: Graph, first: Product, second: Product) -> bool:
    """Whether their results first meet in a multiplication."""
    made = [graph.made_from([p.output.value]) for p in (first, second)]
    meetings = (n for n in graph.live if all(n.results[0] in x for x in made))
    return next((n.name for n in meetings), None) in ("mul", "div", "dot_general")


class _Equals:
    """Tells values that are computed alike, as two calls of `h.mean(1)` are."""

    def __init__(self, graph: Graph) -> None:
        self._first: dict[Value, Value] = {}
        known: dict[Hashable, Value] = {}
        for node in graph.live:
            if node.equation is not None and not node.products:
                operands = tuple(map(self._key, node.operands))
                for i, result in enumerate(node.results):
                    recipe = node.name, str(node.params), operands, i
                    self._first[result] = known.setdefault(recipe, result)

    def _key(self, value: Value) -> Hashable:
        if isinstance(value.variable, core.Literal) and not value.shape:
            return str(value.variable.val)
        return self._first.get(value, value)

    def same(self, first: Layer, second: Layer) -> bool:
        return self._key(first.value) == self._key(second.value)

    def follows(self, layer: Layer, sources: Iterable[Layer]) -> bool:
        """Whether `layer` depends on the model's inputs through `sources` alone."""
        seen, waiting = {self._key(x.value) for x in sources}, [layer.value]
        while waiting:
            if (key := self._key(value := waiting.pop())) not in seen:
                if value.source is None:
                    return False
                seen.add(key)
                waiting += [x for x in value.source.operands if x.is_data]
        return True


def _depth(layer: Layer) -> int:
    return layer.value.depth or 0


def features(
    graph: Graph, weighted: list[Product], heads: list[Product], gates: list[Product]
) -> tuple[list[Layer], int]:
    """All that the heads and gates read, with nothing twice, and the heads' depth."""
    equals = _Equals(graph)

    def corrects(side: Product, head: Product) -> bool:
        """Whether `side` ends a small network of the features or logits of `head`."""
        hidden = _depth(side.input) - _depth(head.input)
        if not (_depth(head.input) and 0 < hidden <= _MOST_HIDDEN + 1):
            return False
        is_small = hidden <= _MOST_HIDDEN and side.input.width < head.input.width
        return equals.follows(side.input, [head.input]) and (
            is_small or feeds(graph, head, side) or _multiplies(graph, side, head)
        )

    heads = [p for p in heads if not any(corrects(p, other) for other in heads)]
    blocks = set(graph.needed_by(p.input.value for p in heads))  # Of a residual stream.
    read: list[Layer] = []
    for head in heads:
        if head.node not in blocks and not any(
            equals.same(head.input, x) for x in read
        ):
            read.append(head.input)
    depth = max(map(_depth, read)) + 1
    shared = set(graph.needed_by(p.output.value for p in heads))
    for gate in gates:
        if gate.node in shared or equals.follows(gate.input, read):
            continue
        own = set(graph.needed_by([gate.output.value])) - shared
        start = min((p.input for p in weighted if p.node in own), key=_depth)
        if _depth(start) and _depth(gate.input) - _depth(start) <= _MOST_HIDDEN:
            # The head begins where its gate does.
            near = (x for x in read if _depth(x) - _depth(start) <= 1)
            inside = [x for x in near if equals.follows(x, [start])]
            read = [*(x for x in read if x not in inside), start]
        else:
            read.append(gate.input)
    return read, depth
