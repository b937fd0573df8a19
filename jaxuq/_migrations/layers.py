"""The layers of guards that were saved when `capture` named or chose them otherwise."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from jaxuq._capture import forward
from jaxuq._capture.adapters.adapter import Run
from jaxuq._capture.layers import head, selection
from jaxuq._capture.layers.catalogue import LOGITS_INPUT, Catalogue
from jaxuq._capture.layers.products import Layer, settled
from jaxuq._capture.program.graph import Graph
from jaxuq._capture.taps import tap_p
from jaxuq._core.types import PyTree


class _GraphWithoutGradients(Graph):
    """Up to 0.2, a backward pass was more layers, and a derivative hid its modules."""

    taps = (tap_p,)

    def transforms(self, equation: Any) -> set[str]:
        return set()


def _sharing_traces(run: Run) -> Run:
    """In 0.1, equal blocks under `nn.jit` shared a trace, and the first one's name."""
    if (linen := sys.modules.get("flax.linen")) is None:
        return run

    def unflag(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if (scope := context.module.scope) is not None and "jaxuq" in scope.flags:
            scope.flags = scope.flags.pop("jaxuq")[0]
        return method(*args, **kwargs)

    def shared(*arguments: Any) -> PyTree:
        with linen.intercept_methods(unflag):
            return run(*arguments)

    return shared


def _with_former_names(
    settings: forward.Settings, layers: Catalogue
) -> forward.Settings | None:
    missing = selection.unmatched(layers, settings.patterns or ())
    if not any("#" in name or layers.graph.is_differentiated for name in missing):
        return None
    adapter = settings.adapter._replace(run=_sharing_traces(settings.adapter.run))
    return settings._replace(adapter=adapter, graph_type=_GraphWithoutGradients)


def _columns(*layers: Layer) -> int:
    return sum(x.width * (1 + x.value.is_complex) for x in layers)


def _head_of_width(width: int, graph: Graph) -> head.Head:
    """Earlier releases read one product's input, where several now make the head."""
    found = head.find(graph)
    if not (weighted := found.products):
        return found
    last = head.deepest(weighted)
    result = settled(graph, last)[0]
    if head.gives_logits(graph, last) or (result.width == 1 and width != 1):
        for product in (last, head.first_factor(graph, weighted, last)):
            if _columns(product.input) == width:
                return head.Head((product.input,), product.output.value.depth or 0)
        return head.of_last_product(graph, weighted)
    return head.Head((result,), graph.depth + 1)


def _with_former_head(
    settings: forward.Settings, layers: Catalogue
) -> forward.Settings | None:
    width = settings.widths.get(LOGITS_INPUT)
    if width is None or not layers.head.products:
        return None
    if width == _columns(*layers.head.features):
        return None
    return settings._replace(find_head=functools.partial(_head_of_width, width))


forward.FALLBACKS.extend([_with_former_names, _with_former_head])
