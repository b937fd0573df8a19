"""Choosing a module's layers, once for each kind of call."""

from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from jaxuq._capture import forward, masks, pooling
from jaxuq._capture.adapters.pytorch import Runner
from jaxuq._capture.inputs.uses import Use
from jaxuq._capture.layers.catalogue import catalogue
from jaxuq._capture.layout import Layout
from jaxuq._capture.program.graph import Value
from jaxuq._capture.pytorch import tracing
from jaxuq._capture.pytorch.arguments import Arguments
from jaxuq._capture.pytorch.tracing import Pass
from jaxuq._capture.pytorch.watching import Address, tensors
from jaxuq._capture.reading import Part, Reader
from jaxuq._capture.segments import Segments
from jaxuq._capture.taps import INPUT
from jaxuq._core.types import InputError


class Wanted(NamedTuple):
    """A layer, or one of its parts, or the output.

    Attributes:
      name: The layer's.
      address: Where a pass has it. The output has none.
      shape: Its shape in the trace.
      layout: How it became `[n, ..., width]` there.
      turned: The axes of that which run backwards.
      is_padded: Whether it is made from an input that an `attention_mask` covers.
    """

    name: str
    address: Address | None
    shape: tuple[int, ...]
    layout: Layout
    turned: list[int]
    is_padded: bool


class Plan(NamedTuple):
    """What to read from each pass.

    Attributes:
      layers: The parts of the chosen layers, in order.
      output: The logits, if there are any.
      leading: How many axes the result has before its features.
      rows: The input and the axis that count the rows, if the trace showed them.
      uses: What the layer `input` holds. An empty shape stands for the input's own.
      paths: The submodules to watch.
      weights: The names of the weights that the pass reads.
    """

    layers: list[Wanted]
    output: Wanted | None
    leading: int
    rows: tuple[int, int] | None
    uses: list[Use]
    paths: set[str]
    weights: set[str]


def given_masks(mask: Any, arguments: Arguments) -> masks.Masks:
    """What the user's `mask` returns, as tensors, sorted by what each covers."""
    found = masks.Masks([], [], [])
    if mask is not None:
        args, kwargs = arguments.unpacked()
        for x in jax.tree.leaves(mask(*args, **kwargs)):
            given: Any = x if isinstance(x, torch.Tensor) else torch.tensor(np.array(x))
            is_flags = given.ndim == 1 and given.dtype == torch.bool
            (found.rows if is_flags else found.positions).append(given)
    return found


def trace(runner: Runner, arguments: Arguments) -> forward.Trace:
    """One traced pass."""
    return tracing.trace(runner, *arguments.unpacked(), arguments.inputs)


def _address(graph: Pass, name: str, value: Value) -> Address:
    """Where later passes find a value: at its own module, at another, or between."""
    if not (found := graph.addresses.get(value)):
        raise InputError(
            f"Layer {name!r} lies inside one of PyTorch's operations. Choose others."
        )

    def rank(address: Address) -> tuple[bool, bool, bool]:
        event, is_at_event = address.event, address.operation is None
        is_own = event is not None and name.startswith(event.path) and bool(event.path)
        is_start = event is not None and event.is_start
        return is_at_event, is_at_event and is_own, is_start == name.endswith(INPUT)

    best = max(found, key=rank)
    return best if best.operation is None else found[0]


def _wanted(graph: Pass, name: str, part: Part, address: Address | None) -> Wanted:
    read = (graph.inputs[number].shape for number in part.probed.inputs)
    covered = {shape for _, shape in graph.attention_masks}
    is_padded = any(shape[:2] in covered for shape in read)
    return Wanted(name, address, part.probed.shape, part.layout, part.turned, is_padded)


def _with_any_shape(use: Use, inputs: list[Any]) -> Use:
    own = tuple(n for i, n in enumerate(inputs[use.number].shape) if i != use.rows)
    return use._replace(shape=()) if use.shape == own else use


def plan(
    settings: forward.Settings,
    options: forward.Options,
    runner: Runner,
    arguments: Arguments,
) -> Plan:
    """Traces the module on these arguments and on a probe, as `capture` does in JAX."""
    settings, shapes = settings.under(options), arguments.shapes
    if any(0 in x.shape[:1] for x in shapes):
        raise InputError("The first batch must have rows, which show the layers.")
    if not tensors(arguments.inputs):  # The probe must pad texts to the same length.
        shapes = [x.update(shape=(min(x.shape[0], 2),)) for x in shapes]
        arguments = arguments.resized(shapes)
    real = trace(runner, arguments.resized(shapes))
    rows = forward.find_batch(
        lambda probe: trace(runner, arguments.resized(probe)).graph,
        shapes,
        real,
        settings.adapter.advice,
    )
    if options.batch_size:
        forward.check_rows_are_first(rows)
    # Only the probe is read. Its layers' addresses hold for any number of rows.
    rows, graph = rows._replace(rows=rows.size), rows.graph
    assert isinstance(graph, Pass)
    known, segments = catalogue(graph), Segments(graph, rows.rows)
    reader = Reader(known, known, rows, segments, "first", settings.widths)
    forward.check_patterns(known, settings.patterns)
    given = given_masks(settings.mask, arguments.resized(rows.inputs))
    probe = forward.Trace(None, real.output, graph)
    found = forward.planned(settings, options, probe, reader, given)
    own = {shape for _, shape in graph.attention_masks}
    covering: list[Any] = given.positions or [np.ones(shape, bool) for shape in own]
    if not covering and settings.pool is not pooling.FIRST:
        masks.warn_of_padding(
            rows, {k: x.positions for (k, _), x in found.parts.items()}
        )
    uses = []
    if tensors(arguments.inputs):
        uses = forward.input_uses(settings.patterns, found, rows.inputs, covering)
    layers = [
        _wanted(graph, name, part, _address(graph, name, part.probed))
        for (name, _), part in found.parts.items()
    ]
    events = (x.address.event for x in layers if x.address)
    values = [*graph.outputs, *(part.probed for part in found.parts.values())]
    read = {x for node in graph.needed_by(values) for x in node.operands}
    places = ((i, a) for i, x in enumerate(rows.inputs) for a in rows.axes(x.shape))
    return Plan(
        layers,
        found.output and _wanted(graph, "logits", found.output, None),
        len(found.leading),
        next(places, None),
        [_with_any_shape(use, rows.inputs) for use in uses],
        {*(x.path for x in events if x), *(path for path, _ in graph.attention_masks)},
        {name for name, value in graph.weights.items() if value in read},
    )
