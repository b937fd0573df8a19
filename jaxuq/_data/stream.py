"""Training rows, checked and dealt into blocks of one shape."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxuq._core import checks, positions, sharding
from jaxuq._core.types import (
    INPUT_LAYER,
    Activations,
    Array,
    InputError,
    PyTree,
    fingerprint_of,
)
from jaxuq._data.audit import Audit
from jaxuq._data.labels import Real, real_positions
from jaxuq._data.origin import weights
from jaxuq._data.source import Source
from jaxuq._kinds import CLASSES, Output

T = TypeVar("T")
_SLICE = 2**24  # Values of a large batch that are converted and checked at a time.


class TrainingRows(NamedTuple):
    """Finite float32 rows and their labels or targets in NumPy, and where they were."""

    activations: Activations
    labels: np.ndarray
    position: np.ndarray  # Among all processes' rows.
    device: Any

    def take(self, rows: np.ndarray) -> "TrainingRows":
        chosen = self.activations[rows], self.labels[rows], self.position[rows]
        return TrainingRows(*chosen, self.device)


Watch = Callable[[TrainingRows, np.ndarray], None]  # Takes rows, and their inputs.


class Block(NamedTuple):
    """Rows of one group and device. The first `filled` are real, the rest zeros."""

    arrays: PyTree
    filled: int
    group: int
    device: Any


class Stream:
    """This process's training rows, as often as a method asks for them.

    Iterating gives batches with `activations` and `labels`, checked and in NumPy.

    Attributes:
      output: What the model's output is.
      given: The shape of a row, taken from the first batch's chosen `layers`.
      signature: Its shape as methods get it, where one logit has become two, and
        without an input that is diverted.
      devices: How many of this process's devices hold rows.
      distributed: Whether other processes hold rows too.
      known_rows: How many rows there are at most, where that is known in advance.
      fingerprint: That of the model's weights, once a batch has carried one.
    """

    def __init__(
        self,
        batches: Source,
        layers: Sequence[str] | None = None,
        one_batch: bool = False,
        output: Output = CLASSES,
        audit: Audit | None = None,
    ) -> None:
        self._batches, self._audit, self.output = batches, audit, output
        activations, labels = first = batches.peek()
        self.given = checks.signature_of(activations, output.any_rank).narrowed(layers)
        self.signature = self.given._replace(classes=output.width(self.given.classes))
        self.devices = sharding.local_device_count(first)
        self.distributed = sharding.spans_processes(first)
        self._labelled = labels is not None
        self.known_rows = len(self._real(*first)[1].flat) if one_batch else None
        self._rows: int | None = None
        self.fingerprint: weights.Fingerprint | None = None
        self._watch: Watch | None = None

    def divert_input(self, watch: Watch) -> None:
        """Shows the layer `input` to `watch` in the first pass, and to nothing else."""
        self._watch, self.signature = watch, self.signature.without(INPUT_LAYER)

    def _hidden(self, rows: Activations) -> Activations:
        """With just the layers that methods get."""
        layers = {name: rows.layers[name] for name, _ in self.signature.widths}
        return Activations(layers, rows.logits)

    def _check_weights(self, activations: Activations, first_row: int) -> None:
        found = fingerprint_of(activations)
        if weights.differ(self.fingerprint, found):
            raise InputError(
                f"The model has changed: the batch at row {first_row} comes from other "
                "weights than those before it. Compute all rows after training ends."
            )
        self.fingerprint = self.fingerprint or found

    def _real(
        self, activations: Activations, labels: Array | None, first_row: int = 0
    ) -> tuple[Activations, Real]:
        """A batch's checked arrays, and which of their positions are real."""
        given = checks.conform(activations, self.given)
        shape, columns = given.logits.shape[:-1], self.given.classes
        checks.check_target_axes(labels, activations.logits, len(shape))
        real = real_positions(
            shape, columns, given.mask, labels, self.output, first_row
        )
        return Activations(given.layers, given.logits), real

    def __iter__(self) -> Iterator[TrainingRows]:
        inputs = seen = 0
        for activations, labels in self._batches:
            if sharding.spans_processes((activations, labels)) != self.distributed:
                raise InputError(
                    "Some batches are global arrays and some belong to one process. "
                    "Make them all global; a short one can be replicated."
                )
            if (labels is not None) != self._labelled:
                raise InputError("Only some batches have labels. Give all or none.")
            self._check_weights(activations, inputs)
            activations, real = self._real(activations, labels, inputs)
            yield from self._checked(activations, real, seen)
            inputs, seen = inputs + len(activations.logits), seen + len(real.flat)
        if self._rows not in (None, seen):
            raise InputError(
                f"The batches held {self._rows} rows on the first pass and {seen} on "
                "the next. Pass a list, or a function that starts them afresh."
            )
        if not seen:
            raise InputError("There are no rows to fit on. Pass the training set.")
        if self._audit and self._rows is None:
            everywhere = functools.partial(self.merge_processes, np.logical_and)
            self._audit.finish(seen, self.given.classes, everywhere)
        self._rows = seen

    def _checked(
        self, activations: Activations, real: Real, seen: int
    ) -> Iterator[TrainingRows]:
        each = math.prod(activations.logits.shape[1:-1])  # Positions of an input.
        fault = None
        try:
            for device, first, shard in sharding.local_shards(activations):
                rows = positions.flattened(shard, shard.logits.shape[:-1])
                yield from self._sliced(rows, real, first * each, device, seen)
        except InputError as error:
            fault = error
        # Every process must stop, or the others would wait for this one for ever.
        if self.merge_processes(np.logical_or, np.bool_(fault is not None)):
            raise fault or InputError("Another process has bad rows: see its error.")

    def _sliced(
        self,
        shard: Activations,
        real: Real,
        first: int,
        device: Any,
        seen: int,
    ) -> Iterator[TrainingRows]:
        """The real rows of a shard that begins at the flat position `first`."""
        begin, end = np.searchsorted(real.flat, [first, first + len(shard.logits)])
        step = max(1, _SLICE // sum(x.shape[1] for x in jax.tree.leaves(shard)))
        for start in range(begin, end, step):
            part = slice(start, min(start + step, end))
            chosen = real.flat[part] - first
            unbroken = chosen[-1] - chosen[0] < len(chosen)  # A slice copies nothing.
            given = shard[slice(chosen[0], chosen[-1] + 1) if unbroken else chosen]
            rows = jax.tree.map(checks.as_float32, given)
            labels = None if real.labels is None else real.labels[part]
            if self._rows is None:
                checks.check_finite(rows, real.numbering[part], masks=self.output.masks)
                if self._audit:
                    self._audit.update(self._hidden(given), labels)
            rows = Activations(rows.layers, self.output.canonical(rows.logits))
            if labels is None:
                labels = np.zeros(len(chosen), np.int32)
            position = seen + np.arange(part.start, part.stop)
            found = TrainingRows(self._hidden(rows), labels, position, device)
            if self._watch and self._rows is None:
                self._watch(found, np.asarray(rows.layers[INPUT_LAYER]))
            yield found

    def blank(self) -> TrainingRows:
        """One row of zeros."""
        widths, columns = self.signature.widths, self.signature.classes
        layers = {name: np.zeros((1, width), np.float32) for name, width in widths}
        logits, labels = np.zeros((1, columns), np.float32), np.zeros(1, np.int32)
        if self._labelled:
            answers = self.output.answers(self.output.predict(logits))
            labels = np.zeros_like(self.output.labels(answers, 1, columns))
        return TrainingRows(Activations(layers, logits), labels, np.arange(1), None)

    def mapped(
        self,
        change: Callable[[TrainingRows], TrainingRows],
        signature: checks.Signature | None = None,
    ) -> "Stream":
        """These rows after `change`, which may give them another `signature`."""
        return _Mapped(self, change, signature or self.signature)

    def merge_processes(self, merge: Callable[[T, T], T], local: T) -> T:
        """Merges a statistic over the processes that share these rows, if any do."""
        return sharding.merge_processes(merge, local) if self.distributed else local

    def blocks(
        self, choose: Callable[[TrainingRows], tuple[PyTree, np.ndarray]], size: int
    ) -> Iterator[Block]:
        """One pass, in blocks of `size` rows. `choose` gives arrays and their groups.

        Rows wait in their group's block until it is full. So every block has one shape
        and compiles once, and the blocks do not depend on how the rows were batched.
        Rows of group -1 are left out.
        """
        waiting: dict[tuple[int, Any], Block] = {}
        for rows in self:
            arrays, groups = choose(rows)
            for group, members in members_by_group(groups):
                key = group, rows.device
                while len(members):
                    if not (block := waiting.pop(key, None)):
                        block = Block(_room(arrays, size), 0, *key)
                    taken, members = np.split(members, [size - block.filled])
                    block = _extended(block, arrays, taken)
                    if block.filled == size:
                        yield block
                    else:
                        waiting[key] = block
        for block in waiting.values():
            for x in jax.tree.leaves(block.arrays):
                x[block.filled :] = 0
            yield block


class _Mapped(Stream):
    def __init__(
        self,
        source: Stream,
        change: Callable[[TrainingRows], TrainingRows],
        shape: checks.Signature,
    ) -> None:
        self._source, self._change, self.signature = source, change, shape
        self.devices, self.distributed = source.devices, source.distributed
        self.known_rows, self.output = source.known_rows, source.output
        self._labelled = source._labelled

    def __iter__(self) -> Iterator[TrainingRows]:
        return map(self._change, self._source)


def members_by_group(groups: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each group but -1, with its rows' indices in their order."""
    order = np.argsort(groups, kind="stable")
    names, starts = np.unique(groups[order], return_index=True)
    for name, members in zip(names, np.split(order, starts)[1:], strict=True):
        if name >= 0:
            yield int(name), members


def _extended(block: Block, arrays: PyTree, taken: np.ndarray) -> Block:
    end = block.filled + len(taken)
    for x, target in zip(*map(jax.tree.leaves, (arrays, block.arrays)), strict=True):
        # Any mode but "raise" writes straight to `out`. All indices are in range.
        np.take(x, taken, 0, target[block.filled : end], mode="clip")
    return block._replace(filled=end)


def _room(arrays: PyTree, rows: int) -> PyTree:
    """Unset rows on a 64-byte boundary, which JAX on a CPU reads without a copy."""

    def like(x: np.ndarray) -> np.ndarray:
        size = rows * x[0].nbytes
        spare = np.empty(size + 64, np.uint8)
        aligned = spare[-spare.ctypes.data % 64 :][:size]
        return aligned.view(x.dtype).reshape(rows, *x.shape[1:])

    return jax.tree.map(like, arrays)
