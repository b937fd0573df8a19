"""A traced model as one flat graph of arrays, with its stacks of blocks unrolled.

The graph is only read. What runs is the traced program, whose scans stay loops.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives

from jaxuq._capture.program import channels, equations
from jaxuq._capture.taps import INPUT, MASK, TAPS, Site

_MOST_TIED_STEPS = 256  # A longer loop over the same weights is a solver, not a stack.
_SLICES = (primitives.dynamic_slice_p, primitives.gather_p)


class Place(NamedTuple):
    """Where in the program something is computed.

    Attributes:
      path: The index of each enclosing `jit`, `remat` and `scan`, outermost first.
      steps: The step of each enclosing stack.
    """

    path: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """An array, with what the program says about it.

    Attributes:
      variable: Its variable in the jaxpr at `place`.
      place: Where it is computed.
      depth: The matrix products and convolutions on the longest way to it from the
        model's inputs, or `None` if it does not depend on them.
      inputs: The numbers of the model's inputs that it depends on.
      channel_axis: Where the channels that the last product wrote are now.
      convolved: Whether it depends on a convolution.
      grouped: Whether its rows are sorted by expert, as `ragged_dot` needs them.
      mask: The model's own mask of real positions, from it or the values before it.
      weight: For a value that does not depend on the inputs, the path of the weight
        that it is made from, if any. A constant's is empty.
      source: The node that computes it.
    """

    variable: Any
    place: Place
    depth: int | None = None
    inputs: frozenset[int] = frozenset()
    channel_axis: int = channels.UNKNOWN
    convolved: bool = False
    grouped: bool = False
    mask: "Value | None" = None
    weight: str | None = None
    source: "Node | None" = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.variable.aval, "shape", ())

    @property
    def size(self) -> int:
        """The number of elements, with an empty batch counted as one row."""
        return math.prod(1 if length == 0 else length for length in self.shape)

    @property
    def is_data(self) -> bool:
        """Whether it depends on the model's inputs."""
        return self.depth is not None

    @property
    def is_float(self) -> bool:
        """Whether its elements are floats, real or complex."""
        return self.is_a(jnp.inexact)

    @property
    def is_complex(self) -> bool:
        return self.is_a(jnp.complexfloating)

    def is_a(self, kind: Any) -> bool:
        """Whether its elements are of a kind, such as `jnp.integer`."""
        dtype = getattr(self.variable.aval, "dtype", None)
        return dtype is not None and jnp.issubdtype(dtype, kind)

    @property
    def origin(self) -> "Value":
        """The value of which it is a mere copy or transpose, or else itself."""
        node = self.source
        if node is not None and node.name in ("copy", "transpose"):
            return node.operands[0].origin
        return self


@dataclasses.dataclass(eq=False, repr=False)  # One would spell out every path to it.
class Node:
    """One operation. Copies, and those at a stack's borders, have no equation."""

    name: str
    index: int
    operands: list[Value]
    results: list[Value]
    equation: core.JaxprEqn | None = None
    products: int = 0
    differentiated: bool = False  # Whether it lies under a derivative.
    backward: bool = False  # Whether it computes the derivative, and not the value.

    @property
    def params(self) -> dict[str, Any]:
        return {} if self.equation is None else self.equation.params


class Call(NamedTuple):
    """A call of a module, and those of its arrays that depend on the model's inputs.

    Attributes:
      site: What was called.
      place: Where, with the tap's own index at the end of the path.
      input: Its first array argument.
      outputs: What it returned, by the suffix of the name.
      order: The number of nodes before it, which gives the order of computation.
    """

    site: Site
    place: Place
    input: Value | None
    outputs: dict[str, Value]
    order: int


class Graph:
    """The nodes and calls of a program, in order.

    Attributes:
      nodes: The operations, with `jit`, `remat` and stacks opened up.
      calls: What the taps saw.
      steps: Each step of each stack, as a call that returns the carry.
      inputs: The model's array arguments.
      outputs: What the program returns. If that is nothing, the last of its deepest
        features, which is an embedding model's result.
      ends: What the forward pass ends in: the outputs, or the energy whose gradient
        they are.
      has_logits: Whether it returns anything.
      taps: The primitives that record a call.
    """

    taps: tuple[core.Primitive, ...] = TAPS

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.calls: list[Call] = []
        self.steps: list[Call] = []
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.ends: list[Value] = []
        self.has_logits = True

    def transforms(self, equation: core.JaxprEqn) -> set[str]:
        """The derivatives under which an equation lies."""
        return equations.transforms(equation)

    @property
    def is_gradient(self) -> bool:
        """Whether the outputs come from a backward pass, as forces do."""
        return self.ends != self.outputs

    @property
    def is_differentiated(self) -> bool:
        """Whether it takes a derivative anywhere."""
        return any(node.differentiated or node.backward for node in self.nodes)

    @property
    def depth(self) -> int:
        return max((value.depth or 0 for value in self.ends), default=0)

    @functools.cached_property
    def live(self) -> list[Node]:
        """The nodes that the forward pass needs."""
        return self.needed_by(self.ends)

    @functools.cached_property
    def readers(self) -> dict[Value, list[Node]]:
        """The live nodes that read each value."""
        readers = collections.defaultdict(list)
        for node in self.live:
            for operand in node.operands:
                readers[operand].append(node)
        return readers

    def needed_by(self, values: Iterable[Value]) -> list[Node]:
        """The nodes from which `values` are computed, in order."""
        needed, nodes = set(values), []
        for node in reversed(self.nodes):
            if needed.intersection(node.results):
                needed.update(node.operands)
                nodes.append(node)
        return nodes[::-1]

    def made_from(self, values: Iterable[Value]) -> set[Value]:
        """`values`, and all that is computed from any of them."""
        made = set(values)
        for node in self.nodes:
            if made.intersection(node.operands):
                made.update(node.results)
        return made

    def is_discrete(self, value: Value) -> bool:
        """Whether it is made from integer or boolean inputs alone, with no product."""
        return not (value.depth or any(self.inputs[i].is_float for i in value.inputs))

    def is_from_lists(self, value: Value) -> bool:
        """Whether it is made from lists of integers alone, such as sizes and ids."""
        are_lists = all(len(self.inputs[i].shape) <= 1 for i in value.inputs)
        return are_lists and self.is_discrete(value)

    def is_one_hot(self, value: Value) -> bool:
        """Whether it is a matrix made by comparing a list of ids with their range."""
        if len(value.shape) != 2 or value.weight or not self.is_from_lists(value):
            return False
        return value.source is not None and any(
            x.name == "eq" for x in self.needed_by([value])
        )


def build(
    program: Any, weights: Sequence[str], graph_type: type[Graph] = Graph
) -> Graph:
    """The graph of a closed jaxpr, whose first arguments are the named `weights`."""
    jaxpr, _ = equations.opened(program)
    graph, top, variables = graph_type(), Place(), jaxpr.invars
    graph.inputs = [
        Value(variable, top, depth=0, inputs=frozenset([number]))
        for number, variable in enumerate(variables[len(weights) :])
    ]
    arguments = [
        *(Value(v, top, weight=w) for v, w in zip(variables, weights, strict=False)),
        *graph.inputs,
    ]
    finish(graph, _walk(graph, jaxpr, arguments, top))
    return graph


def finish(graph: Graph, outputs: list[Value]) -> None:
    """Ends a graph in what the model returned, which may be nothing."""
    graph.outputs = outputs
    if not graph.outputs:
        values = (x for node in graph.nodes for x in node.results if len(x.shape) > 1)
        features = [x for x in values if x.is_data and x.is_float]
        graph.outputs = sorted(features, key=lambda x: x.depth or 0)[-1:]
        graph.has_logits = False
    if not any(node.backward for node in graph.nodes):
        _mark_tangents(graph)
    graph.ends = _energy(graph) or graph.outputs


def _mark_tangents(graph: Graph) -> None:
    """In forward mode, a product's derivative is the next product with its weight."""
    last: list[Value] = []
    for node in graph.nodes:
        if node.products and node.differentiated:
            weights = [x for x in node.operands if x.weight is not None]
            node.backward = bool({*weights} & {*last})
            last = [] if node.backward else weights


def _energy(graph: Graph) -> list[Value]:
    """The forward pass's last value, if the last product is a backward pass's."""
    products = [node for node in graph.needed_by(graph.outputs) if node.products]
    if not (products and products[-1].backward):
        return []
    later = graph.made_from(x for n in graph.nodes if n.backward for x in n.results)
    values = (x for node in graph.nodes for x in node.results if x not in later)
    forward = [x for x in values if x.is_data and x.is_float]
    return sorted(forward, key=lambda x: x.depth or 0)[-1:]


def call_of(graph: Graph, site: Site, place: Place, operands: Sequence[Value]) -> Call:
    """The call that a tap on `operands` would record."""
    pairs = zip(site.suffixes, operands, strict=True)
    outputs = {suffix: value for suffix, value in pairs if value.is_data}
    first = outputs.pop(INPUT, None)
    for suffix in [x for x in outputs if x.endswith(MASK)]:
        mask = outputs.pop(suffix)
        if masked := outputs.get(suffix.removesuffix(MASK)):
            masked.mask = mask
    for x in outputs.values():  # An unrolled loop has cut it up and joined it again.
        if first and not x.mask and len(x.shape) > 2 and x.shape[:2] == first.shape[:2]:
            x.mask = first.mask
    main = [suffix for suffix, x in outputs.items() if not x.is_complex] or [*outputs]
    if len(main) == 1:
        outputs = {"": outputs.pop(main[0])} | outputs
    return Call(site, place, first, outputs, len(graph.nodes))


def _walk(
    graph: Graph, jaxpr: core.Jaxpr, arguments: list[Value], place: Place
) -> list[Value]:
    known = {v: Value(v, place, weight="") for v in jaxpr.constvars}
    known.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Value:
        if isinstance(atom, core.Literal):
            return Value(atom, place, weight="" if jnp.ndim(atom.val) else None)
        return known[atom]

    for index, equation in enumerate(jaxpr.eqns):
        operands = [read(atom) for atom in equation.invars]
        inside = Place((*place.path, index), place.steps)
        if equation.primitive in TAPS:
            site = equation.params["site"]
            if equation.primitive in graph.taps:
                graph.calls.append(call_of(graph, site, inside, operands))
            continue
        nodes, calls, steps = len(graph.nodes), len(graph.calls), len(graph.steps)
        if inline := equations.inlined(equation):
            results = _walk(graph, inline[0], operands, inside)
        elif equation.primitive is primitives.scan_p and _is_stack(equation, operands):
            results = _unroll(graph, equation, operands, place, index)
        elif copied := equations.copied(equation):
            pairs = zip(equation.outvars, copied, strict=True)
            results = [_copy(graph, v, operands[i], place) for v, i in pairs]
        else:
            products = equations.count_products(equation)
            results = add(graph, equation, operands, place, products)
        transforms = graph.transforms(equation)
        if "transpose" in transforms:
            del graph.calls[calls:], graph.steps[steps:]  # What `remat` runs again.
        for node in graph.nodes[nodes:] if transforms else ():
            node.differentiated |= "jvp" in transforms
            node.backward |= "transpose" in transforms
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _result(
    variable: Any, place: Place, operands: Sequence[Value], multiplies: bool = False
) -> Value:
    if data := [x for x in operands if x.is_data]:
        result = Value(
            variable,
            place,
            depth=max(x.depth or 0 for x in data) + multiplies,
            inputs=frozenset().union(*(x.inputs for x in data)),
            convolved=any(x.convolved for x in data),
            grouped=any(x.grouped for x in data),
        )
        if len(result.shape) > 2:
            result.mask = next((x.mask for x in data if x.mask), None)
        result.channel_axis = _stream(result, data).channel_axis
        return result
    weights = [x for x in operands if x.weight is not None]
    main = max(weights, key=lambda x: (bool(x.weight), len(x.shape)), default=None)
    return Value(variable, place, weight=None if main is None else main.weight)


def _stream(result: Value, data: list[Value]) -> Value:
    """The operand whose channels `result` keeps: in a residual sum, the stream."""

    def rank(x: Value) -> tuple[bool, bool, bool, int]:
        is_whole = x.shape == result.shape
        return not x.is_float, not is_whole, not x.convolved, x.depth or 0

    return min(data, key=rank)


def _append(
    graph: Graph, name: str, operands: list[Value], results: list[Value]
) -> Node:
    node = Node(name, len(graph.nodes), operands, results)
    graph.nodes.append(node)
    for result in results:
        result.source = node
    return node


def _copy(graph: Graph, variable: Any, operand: Value, place: Place) -> Value:
    result = _result(variable, place, [operand])
    _append(graph, "copy", [operand], [result])
    return result


def add(
    graph: Graph, equation: Any, operands: list[Value], place: Place, products: int
) -> list[Value]:
    """Adds an operation that holds this many `products`, and gives its results."""
    results = [_result(v, place, operands, products > 0) for v in equation.outvars]
    node = _append(graph, equation.primitive.name, operands, results)
    node.equation, node.products = equation, products
    if node.name == equations.RAGGED:
        operands[0].grouped = results[0].grouped = True
    elif node.name == "gather" or node.name.startswith("scatter"):
        results[0].grouped = False  # It puts the rows back.
    data = [x for x in operands if x.is_data]
    for result in results if data else ():
        stream = _stream(result, data)
        result.convolved |= equation.primitive is primitives.conv_general_dilated_p
        if equation.primitive is primitives.dot_general_p:
            side = operands.index(stream) if len(data) == 1 else None
            result.channel_axis = channels.multiplied(
                equation, side, stream.channel_axis
            )
        else:
            result.channel_axis = channels.moved(
                equation, stream.channel_axis, stream.shape
            )
    return results


def _step(
    graph: Graph, scan: core.JaxprEqn, operands: list[Value], place: Place
) -> tuple[list[Value], list[Value]]:
    """Adds one step of a scan. Gives the slices that it reads, and its results."""
    jaxpr = equations.body(scan)[0]
    constants, carry, stacked = equations.scan_operands(scan, operands)
    variables = equations.scan_operands(scan, list(jaxpr.invars))[2]
    slices = []
    for variable, whole in zip(variables, stacked, strict=True):
        slices.append(_result(variable, place, [whole]))
        _append(graph, "step", [whole], slices[-1:])
    return slices, _walk(graph, jaxpr, [*constants, *carry, *slices], place)


def _is_stack(scan: core.JaxprEqn, operands: list[Value]) -> bool:
    """Whether a scan runs over blocks, rather than over time or rows.

    Each step of a stack multiplies by weights of its own. If the steps share their
    weights, they must neither read the inputs piece by piece nor emit a sequence.
    """
    length, carry = scan.params["length"], equations.scan_operands(scan, operands)[1]
    if not isinstance(length, int) or not length:
        return False
    trial = Graph()
    slices, results = _step(trial, scan, operands, Place())
    carried, emitted = results[: len(carry)], results[len(carry) :]
    if not any(x.is_data and x.is_float for x in carried):
        return False
    counters = [x for x in carry if x.is_a(jnp.integer) and not x.is_data]
    varying = {*slices, *counters}
    in_pieces = any(x.is_data for x in (*slices, *emitted))
    for node in trial.nodes:
        moving = [x for x in node.operands if x in varying and not x.is_data]
        if not any(x.is_data for x in node.operands):
            varying.update(node.results if moving else ())
        elif node.products and any(x.weight is not None for x in moving):
            return True
        elif moving and node.equation and node.equation.primitive in _SLICES:
            in_pieces = True
    multiplies = any(node.products for node in trial.nodes)
    return multiplies and not in_pieces and length <= _MOST_TIED_STEPS


def _unroll(
    graph: Graph, scan: core.JaxprEqn, operands: list[Value], place: Place, index: int
) -> list[Value]:
    constants, carry, stacked = equations.scan_operands(scan, operands)
    emitted = []
    for step in range(scan.params["length"]):
        inside = Place((*place.path, index), (*place.steps, step))
        results = _step(graph, scan, [*constants, *carry, *stacked], inside)[1]
        carry = results[: len(carry)]
        emitted.append(results[len(carry) :])
        hidden = [x for x in carry if x.is_data and x.is_float]
        site = Site("scan", tuple(f".{i}" for i in range(len(hidden))))
        graph.steps.append(call_of(graph, site, inside, hidden))
    sources = [[x] for x in carry] + [list(xs) for xs in zip(*emitted, strict=True)]
    results = []
    for position, (variable, parts) in enumerate(
        zip(scan.outvars, sources, strict=True)
    ):
        result = _result(variable, place, parts)
        _append(graph, "copy" if position < len(carry) else "steps", parts, [result])
        results.append(result)
    return results
