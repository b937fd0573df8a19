"""The names of a graph's layers."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator

from jaxuq._capture.layers import head, products
from jaxuq._capture.layers.products import Layer
from jaxuq._capture.program.graph import Call, Graph, Place, Value
from jaxuq._capture.taps import INPUT, Site

LOGITS_INPUT = "logits" + INPUT


@dataclasses.dataclass(frozen=True)
class Catalogue:
    """Everything in a graph that has a name.

    Attributes:
      graph: The graph.
      calls: The calls of modules and of `tap`, and the steps of stacks, by name.
      found: The layers that are named after their weights.
      outputs: All the layers in order, but for inputs.
      inputs: The layers whose names end in `:input`, but for the classifier's.
      head: The classifier.
    """

    graph: Graph
    calls: dict[str, Call]
    found: list[str]
    outputs: dict[str, Layer]
    inputs: dict[str, Layer]
    head: head.Head

    def parts(self, name: str) -> tuple[Layer, ...]:
        """What has exactly this name. Only the input of several heads has several."""
        layer = (self.inputs if name.endswith(INPUT) else self.outputs).get(name)
        if layer is None:
            return self.head.features if name == LOGITS_INPUT else ()
        return (layer,)


def catalogue(
    graph: Graph, find_head: Callable[[Graph], head.Head] = head.find
) -> Catalogue:
    """Names the layers of modules and taps, and finds others where those are few."""
    unnamed = list(_unnamed_steps(graph))
    found = list(_between(graph, [*graph.calls, *unnamed]))
    features: dict[Value, Layer] = {}
    calls = [*graph.calls, *unnamed]
    for product in found:
        layer, node = products.settled(graph, product)[0], product.node
        features |= {layer.value: layer}
        path, steps = node.results[0].place
        place = Place((*path, id(node.equation)), steps)
        site = Site(product.weight or node.name.partition("_")[0], ("",))
        calls.append(Call(site, place, None, {"": layer.value}, node.index + 1))
    names = _names(calls)
    first = len(calls) - len(found)
    outputs, inputs = {}, {}
    for position in sorted(
        range(len(calls)), key=lambda i: (calls[i].order, i < first)
    ):
        name, call = names[position], calls[position]
        if position >= first:
            outputs[name] = features[call.outputs[""]]
            read: Layer | None = found[position - first].input
        else:
            outputs.update({name + k: Layer(x) for k, x in call.outputs.items()})
            read = None if call.input is None else Layer(call.input)
        if read is not None and read.value.is_float:
            inputs[name + INPUT] = read
    named = dict(zip(names[:first], calls, strict=False))
    return Catalogue(graph, named, names[first:], outputs, inputs, find_head(graph))


def _unnamed_steps(graph: Graph) -> Iterator[Call]:
    """The steps of stacks whose carry no module returns."""
    named = {
        value.origin
        for call in graph.calls
        if call.place.steps and not call.site.marked
        for value in call.outputs.values()
    }
    for step in graph.steps:
        carried = {value.origin for value in step.outputs.values()}
        if not carried & named:
            named |= carried
            yield step


def _between(graph: Graph, calls: list[Call]) -> Iterable[products.Product]:
    """The products where no module ends for over half the depth: all, if none does."""
    modules = [call for call in graph.calls if not call.site.marked]
    if not modules:
        return products.named(graph)
    ends = {
        x.depth or 0 for c in calls if not c.site.marked for x in c.outputs.values()
    }
    for low, high in itertools.pairwise(sorted({0, graph.depth, *ends})):
        if 2 * (high - low) > graph.depth:
            return [
                product
                for product in products.named(graph)
                if low < (product.output.value.depth or 0) < high
            ]
    return []


def _names(calls: list[Call]) -> list[str]:
    """Each call's path, with `#k` for a module's repeated calls and `@k` for a step."""
    sites: dict[tuple[str, bool], dict[tuple[int, ...], int]]
    sites = collections.defaultdict(dict)
    for call in calls:
        numbers = sites[call.site.path, bool(call.place.steps)]
        numbers.setdefault(call.place.path, len(numbers))
    runs: collections.Counter[str] = collections.Counter()
    names = []
    for call in calls:
        numbers = sites[call.site.path, bool(call.place.steps)]
        number = f"#{numbers[call.place.path]}" if len(numbers) > 1 else ""
        name = call.site.path + number
        names.append(f"{name}@{runs[name]}" if call.place.steps else name)
        runs[name] += bool(call.place.steps)
    return names
