"""Finding the batch in a program.

An axis as long as the batch may as well be time or width. So the model is traced again
with a probe: a number of rows that divides no length in the first program. Any axis
that is then a multiple of the probe has grown with the batch.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxuq._capture.program import equations
from jaxuq._capture.program.graph import Graph, Value
from jaxuq._core.types import InputError

_MOST_PROBES = 16


class BatchAxis(NamedTuple):
    """Where a value holds the batch.

    Attributes:
      axis: The axis.
      folded: If that axis holds more, as frames folded into the batch do, the lengths
        that lie outside and inside the batch.
    """

    axis: int
    folded: tuple[int, int] = (1, 1)


class Batch(NamedTuple):
    """A trace of the model in which the batch can be told.

    Attributes:
      graph: The trace.
      inputs: The shapes that it was traced with.
      size: Its number of rows.
      rows: The number of rows in the real inputs.
      probed: False if the model takes one batch size alone: `graph` is the real one.
    """

    graph: Graph
    inputs: list[Any]
    size: int
    rows: int
    probed: bool = True

    def axes(self, shape: Sequence[int]) -> list[int]:
        """The axes of `shape` that grow with the batch."""
        if not self.probed:
            return [0] if shape and shape[0] == self.size else []
        return [i for i, length in enumerate(shape) if _divides(self.size, length)]

    @property
    def on_one_device(self) -> "Batch":
        """The same, with axes that show a device's share of the rows, or more."""
        share = self.size // jax.device_count() if self.probed else self.size
        return self._replace(size=share)

    def matches(self, probed: Sequence[int], real: Sequence[int]) -> bool:
        """Whether `real` is the shape `probed` with the real rows, perhaps squeezed."""
        axes = self.axes(probed) if self.probed else []
        lengths = [
            n // self.size * self.rows if i in axes else n for i, n in enumerate(probed)
        ]
        return [n for n in lengths if n != 1] == [n for n in real if n != 1]

    def locate(self, value: Value) -> BatchAxis | None:
        """Where `value` has one row for each input, if it does."""
        axes = self.axes(value.shape)
        if len(axes) != 1 or value.grouped:
            return None
        if not (self.probed or self._is_plain(value)):
            return None
        length = value.shape[axes[0]] // self.size if self.probed else 1
        outside = 1 if length == 1 else self._outside(value)
        return (
            None
            if outside is None
            else BatchAxis(axes[0], (outside, length // outside))
        )

    def _is_plain(self, value: Value) -> bool:
        """Whether, with no probe, no other axis could have taken the batch's place."""
        return self.size == 1 or (
            self.size not in value.shape[1:-1]
            or not any(
                node.name == "scan" or node.params.get("permutation", [0])[0] != 0
                for node in self.graph.needed_by([value])
            )
        )

    def _outside(self, value: Value) -> int | None:
        """The length outside the batch in a folded axis, from where it was folded."""
        (axis,) = self.axes(value.shape)
        if value.shape[axis] == self.size:
            return 1
        while (node := value.source) is not None:
            batched = [x for x in node.operands if len(self.axes(x.shape)) == 1]
            before = next((x for x in batched if x.is_data), None)
            if before is None:
                return None
            (was,) = self.axes(before.shape)
            if before.shape[was] == value.shape[axis]:
                value, axis = before, was
                continue
            if (outside := self._outside(before)) is None:
                return None
            if node.name == "reshape":
                outside *= math.prod(before.shape[:was])
                return outside // math.prod(value.shape[:axis]) or None
            if node.name == "concatenate" and before.shape[was] == self.size:
                is_even = all(x.shape == before.shape for x in node.operands)
                return len(node.operands) if is_even else None
            return None
        return None


def _divides(size: int, length: Any) -> bool:
    return isinstance(length, int) and length > 0 and length % size == 0


def _probe_size(graph: Graph) -> int:
    lengths = {
        length
        for node in graph.nodes
        for inner in (equations.nested(node.equation) if node.equation else ())
        for atom in (*inner.invars, *inner.outvars)
        for length in getattr(atom.aval, "shape", ())
    }
    primes = (n for n in itertools.count(11) if all(n % k for k in range(2, n)))
    prime = next(p for p in primes if not any(_divides(p, n) for n in lengths))
    return prime * jax.device_count()  # So that it can be sharded as the batch is.


def _guesses(inputs: Sequence[Any], rows: int) -> list[tuple[int | None, ...]]:
    """The ways in which the inputs could hold the batch, the most usual first."""
    options = [
        [*(axis for axis, length in enumerate(x.shape) if length == rows), None]
        for x in inputs
    ]

    def oddness(axes: tuple[int | None, ...]) -> tuple[int, int, int]:
        return axes.count(None), len(set(axes)), sum(axis or 0 for axis in axes)

    guesses = sorted(itertools.islice(itertools.product(*options), 4096), key=oddness)
    return [axes for axes in guesses if set(axes) - {None}][:_MOST_PROBES]


def _resized(x: Any, axis: int | None, size: int) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(x)
    shape = [size if i == axis else length for i, length in enumerate(kind.shape)]
    sharding = kind.sharding if any(kind.sharding.spec) else None
    return jax.ShapeDtypeStruct(
        shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type
    )


def _probes(
    trace: Callable[[list[Any]], Graph], inputs: list[Any], real: Graph
) -> Iterator[Batch]:
    """The traces in which the logits have a row for each row of the probe."""
    size, shape = _probe_size(real), real.outputs[0].shape
    # The logits of a single row may have been squeezed.
    for rows in dict.fromkeys([*shape[:1], 1]):
        for axes in _guesses(inputs, rows):
            probe = [_resized(x, a, size) for x, a in zip(inputs, axes, strict=True)]
            try:
                graph = trace(probe)
            except Exception:  # A wrong guess can fail in any way.
                continue
            batch, found = Batch(graph, probe, size, rows), graph.outputs[0].shape
            if (
                found[:1] == (size,)
                and batch.axes(found) == [0]
                and batch.matches(found, shape)
            ):
                yield batch


def find(
    trace: Callable[[list[Any]], Graph],
    inputs: list[Any],
    real: Graph,
    check: Callable[[Batch], None],
) -> Batch:
    """Finds the batch of `real`, which is `trace(inputs)` and has a single output."""
    faults = []
    for batch in _probes(trace, inputs, real):
        try:
            check(batch)
        except InputError as fault:  # A shared input may have been taken for rows.
            faults.append(fault)
        else:
            return batch
    if faults:
        raise faults[0]
    rows = math.prod(real.outputs[0].shape[:1])
    return Batch(real, inputs, rows, rows, probed=False)
