"""The graph of one pass of a module, with the address of each of its values."""

import collections
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import torch
from torch.utils.weak import WeakIdKeyDictionary

from jaxuq._capture import taps
from jaxuq._capture.adapters.pytorch import Runner
from jaxuq._capture.forward import Trace
from jaxuq._capture.program import graph
from jaxuq._capture.program.graph import Graph, Place, Value
from jaxuq._capture.pytorch import weights
from jaxuq._capture.pytorch.operations import Writer, variable
from jaxuq._capture.pytorch.watching import Address, Event, Watcher, tensors
from jaxuq._capture.taps import INPUT, Site


class Pass(Graph):
    """A graph, and what else its pass showed.

    Attributes:
      addresses: Everywhere that each value appeared, in order.
      attention_masks: The path of each submodule that was given one, and its shape.
      weights: The value of each of the module's own tensors, by its name.
    """

    def __init__(self) -> None:
        super().__init__()
        self.addresses: dict[Value, list[Address]] = collections.defaultdict(list)
        self.attention_masks: list[tuple[str, tuple[int, ...]]] = []
        self.weights: dict[str, Value] = {}


class _Tracer(Watcher):
    """Writes all that it sees into a graph.

    If the arguments are no tensors, as texts are not, the inputs are the tensors that
    appear from nowhere. Otherwise those are constants.
    """

    def __init__(self, module: torch.nn.Module, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.graph = Pass()
        self._writer = Writer(self.graph)
        self._values: Any = WeakIdKeyDictionary()  # Each tensor's, as it is now
        self._bases: Any = WeakIdKeyDictionary()  # The tensor that each view shows
        self._open: list[Value | None] = []  # The input of each call under way
        self._recurrent: list[Value] | None = None  # What the present RNN has read
        self._finds_inputs = not any(isinstance(x, torch.Tensor) for x in inputs)
        for name, x in weights.named(module).items():
            value = Value(variable(x), Place(), weight=name.replace(".", "/"))
            self._values[x] = self.graph.weights[name] = value
        for x in inputs:
            if isinstance(x, torch.Tensor):
                self._values[x] = self._new_input(x)

    def _new_input(self, x: torch.Tensor) -> Value:
        numbers = frozenset([len(self.graph.inputs)])
        self.graph.inputs.append(Value(variable(x), Place(), depth=0, inputs=numbers))
        return self.graph.inputs[-1]

    def value(self, x: Any) -> Any:
        """A tensor's value, a list with values for its tensors, or else `x`."""
        if isinstance(x, list | tuple):
            return [self.value(y) for y in x]
        if not isinstance(x, torch.Tensor):
            return x
        if x not in self._values:
            constant = Value(variable(x), Place(), weight="" if x.ndim else None)
            is_input = self._finds_inputs and x.ndim
            self._values[x] = self._new_input(x) if is_input else constant
        return self._values[x]

    def on_operation(
        self, operation: Any, arguments: Any, results: Mapping[Address, torch.Tensor]
    ) -> None:
        (args, kwargs), name = arguments, operation.overloadpacket.__name__
        names = (x.name for x in operation._schema.arguments)
        given = dict(zip(names, args, strict=False), **kwargs)
        if self._recurrent is not None:
            read = (self._values.get(x) for x in tensors(given).values())
            self._recurrent += [x for x in read if x and x not in self._recurrent]
            return
        if not results:
            return
        values = {key: self.value(x) for key, x in given.items() if key != "out"}
        variables = [variable(x) for x in results.values()]
        written = self._writer.write(name.removesuffix("_"), values, variables)
        for (address, x), value in zip(results.items(), written, strict=True):
            self._values[x] = value
            self.graph.addresses[value].append(address)
            if operation.is_view and x is not args[0]:
                self._bases[x] = self._bases.get(args[0], args[0])
            elif (base := self._bases.get(x)) is not None:  # It wrote through a view.
                operands = [self.value(base), value]
                (self._values[base],) = self._writer.node(
                    "aten.written", operands, [variable(base)]
                )

    def on_event(
        self, module: torch.nn.Module, event: Event, found: Mapping[str, torch.Tensor]
    ) -> None:
        is_recurrent = isinstance(module, torch.nn.RNNBase)
        if is_recurrent and not event.is_start:
            self._end_recurrence(list(found.values()))
        values = {suffix: self.value(x) for suffix, x in found.items()}
        for suffix, value in values.items():
            self.graph.addresses[value].append(Address(event, suffix))
        if event.is_start:
            self._open.append(values.get(INPUT))
            if is_recurrent:
                self._recurrent = list(values.values())
            return
        first = self._open.pop()
        if event.path:
            self._add_call(event.path, first, values)

    def _end_recurrence(self, outputs: list[torch.Tensor]) -> None:
        """A recurrent module is one layer, however many steps and products it ran."""
        read, self._recurrent = self._recurrent or [], None
        new = [x for x in outputs if x not in self._values]
        results = self._writer.node("aten.rnn", read, [*map(variable, new)], products=1)
        for x, value in zip(new, results, strict=True):
            self._values[x] = value

    def _add_call(
        self,
        path: str,
        first: Value | None,
        outputs: Mapping[str, Value],
        marked: bool = False,
    ) -> None:
        operands = {suffix: x for suffix, x in outputs.items() if x.is_float}
        is_idle = list(operands.values()) == [first]
        operands |= {} if first is None else {INPUT: first}
        site = Site(path, tuple(operands), is_idle, marked)
        place = Place((len(self.graph.calls),))
        call = graph.call_of(self.graph, site, place, list(operands.values()))
        self.graph.calls.append(call)

    def tap(self, name: str, tree: Any) -> None:
        """Hears a call of `jaxuq.tap`."""
        outputs = {suffix: self.value(x) for suffix, x in tensors(tree).items()}
        self._add_call(name, None, outputs, marked=True)


def trace(runner: Runner, args: Any, kwargs: Any, inputs: Sequence[Any]) -> Trace:
    """Runs a module that is `held`. `inputs` are the arguments that may hold rows."""
    tracer = _Tracer(runner.module, inputs)
    with contextlib.ExitStack() as stack:
        stack.callback(taps.listener.reset, taps.listener.set(tracer.tap))
        stack.enter_context(tracer.watching(runner.module, None, operations=True))
        output = runner([], args, kwargs)
    found = tracer.graph
    graph.finish(found, [tracer.value(x) for x in tensors(output).values()])
    found.attention_masks = [(k, tuple(x.shape)) for k, x in tracer.attention_masks]

    def shape(x: Any) -> Any:
        return variable(x).aval if isinstance(x, torch.Tensor) else x

    return Trace(None, jax.tree.map(shape, output), found)
