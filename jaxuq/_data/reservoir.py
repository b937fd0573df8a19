"""A bounded sample of the training rows, stratified by class.

Each row's priority is a hash of its position in the data, and each class keeps its rows
of lowest priority. So the sample needs no key, does not depend on batches or shards,
and two samples merge into the sample of their union.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxuq._core.checks import LARGEST_NORM
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._data.memory import free_bytes
from jaxuq._data.stream import Stream, TrainingRows
from jaxuq._kinds import CLASSES

Summarize = Callable[[Activations, np.ndarray], tuple[Activations, Array]]
Working = Callable[[int, int, int], int]  # Floats, by rows, layers and classes.

ROWS = 2**16  # The default size of a sample.
_SPARE = 2**13  # Rows that are taken in between evictions.


class Sample(NamedTuple):
    """Training rows in NumPy, sorted by class and shuffled within each.

    Where the data exceed the sample, every class gets an equal part of it, or all its
    rows if they are fewer.

    Attributes:
      activations: Finite float32 rows.
      labels: Their classes, `[n]`, a regressor's targets, `[n, outputs]`, or marks.
      weights: How many training rows each stands for, `[n]`. Weigh with these whatever
        is taken over several classes, such as a threshold.
    """

    activations: Activations
    labels: np.ndarray
    weights: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Sample":
        """Selects rows by slice, index array or mask."""
        return jax.tree.map(lambda x: x[rows], self)

    @property
    def correct(self) -> np.ndarray:
        """Whether a classifier is right about each row."""
        return np.asarray(CLASSES.correct(self.activations.logits, self.labels))


class _Slots(NamedTuple):
    """Rows that compete for the sample. An empty slot has the stratum -1."""

    activations: Activations
    labels: np.ndarray
    stratum: np.ndarray
    priority: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "_Slots":
        return jax.tree.map(lambda x: x[rows], self)

    def padded(self, size: int) -> "_Slots":
        def grown(x: np.ndarray) -> np.ndarray:
            larger = np.zeros((size, *x.shape[1:]), x.dtype)  # Takes no memory yet.
            larger[: len(x)] = x
            return larger

        slots = jax.tree.map(grown, self)
        slots.stratum[len(self.stratum) :] = -1
        return slots


def priority(rows: TrainingRows) -> np.ndarray:
    """A hash of each row's position, with MurmurHash3's last two multipliers."""
    hashed = rows.position.astype(np.uint32) + 1
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        hashed = (hashed ^ hashed >> 16) * np.uint32(factor)
    return hashed ^ hashed >> 16


def _slots(stream: Stream, summarize: Summarize, rows: TrainingRows) -> _Slots:
    kept, labels = jax.tree.map(np.asarray, summarize(rows.activations, rows.labels))
    strata = stream.output.strata(labels).astype(np.int32)
    return _Slots(kept, labels, strata, priority(rows))


def _best(slots: _Slots, size: int) -> np.ndarray:
    """The slots to keep: every class's first row, then every second, up to `size`."""
    order = np.lexsort((slots.priority, slots.stratum))
    order = order[slots.stratum[order] >= 0]
    strata = slots.stratum[order]
    rank = np.arange(len(order)) - np.searchsorted(strata, strata)
    return order[np.sort(np.lexsort((slots.priority[order], rank))[:size])]


def _merge(size: int, a: _Slots, b: _Slots) -> _Slots:
    both = jax.tree.map(lambda *xs: np.concatenate(xs), a, b)
    return both.take(_best(both, size))


def _check_memory(working: Working, free: float, slots: _Slots, size: int) -> None:
    widths = [x.shape[1] for x in slots.activations.layers.values()]
    classes, widest = slots.activations.logits.shape[1], max(widths, default=0)
    # The buffer and the sample, then copies of one layer, and its covariance.
    values = 2 * size * (sum(widths) + classes + widest) + 8 * widest**2
    needed = 4 * (values + working(size, len(widths), classes))
    if needed > free:
        raise InputError(
            f"A sample of {size} rows at widths {widths} needs about "
            f"{needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free. Lower the "
            "method's `rows`, or use fewer or narrower layers."
        )


def _check_norms(activations: Activations) -> None:
    for name, layer in activations.layers.items():
        with np.errstate(over="ignore"):
            longest = np.einsum("nd,nd->n", layer, layer).max(initial=0)
        if not longest < LARGEST_NORM**2:
            raise InputError(
                f"Layer {name!r} has rows longer than {LARGEST_NORM:g}, which float32 "
                "cannot square. Scale it down."
            )
        if longest < LARGEST_NORM**-2 and layer.any():
            raise InputError(
                f"Layer {name!r} has only rows shorter than {1 / LARGEST_NORM:g}, "
                "which float32 cannot square. Scale it up."
            )


def _whole(activations: Activations, labels: np.ndarray) -> tuple[Activations, Array]:
    return activations, labels


class Reservoir:
    """At most `size` of a stream's rows, which are shaped like the `example`.

    Memory follows the rows that came.
    """

    def __init__(
        self,
        stream: Stream,
        size: int,
        example: TrainingRows,
        summarize: Summarize = _whole,
        working: Working = lambda *_: 0,
    ) -> None:
        self._stream, self._size = stream, size
        self._slots = functools.partial(_slots, stream, summarize)
        free = free_bytes(stream, on_host=True)
        self._check_memory = functools.partial(_check_memory, working, free)
        self._held, self._free = self._slots(example).take(slice(0)), np.arange(0)
        self._seen = np.zeros(stream.signature.classes + 1, np.int64)  # By stratum
        self._check_memory(self._held, min(size, stream.known_rows or 0))

    def update(self, rows: TrainingRows) -> None:
        """Takes more of this process's rows."""
        waiting = self._slots(rows)
        self._seen += np.bincount(waiting.stratum, minlength=len(self._seen))
        if (
            not self._stream.distributed
        ):  # Processes must stop together, after the pass.
            self._check_memory(self._held, min(self._size, int(self._seen.sum())))
        while count := len(waiting.labels):
            if not len(self._free):
                self._make_room(count)
            slots, self._free = np.split(self._free, [count])
            for target, source in zip(
                *map(jax.tree.leaves, (self._held, waiting)), strict=True
            ):
                target[slots] = source[: len(slots)]
            waiting = waiting.take(slice(len(slots), None))

    def _make_room(self, count: int) -> None:
        held, most = self._held, self._size + _SPARE
        if (capacity := len(held.labels)) < most:
            wanted = self._stream.known_rows or 2 * capacity
            held = self._held = held.padded(min(max(wanted, capacity + count), most))
        self._free = np.setdiff1d(np.arange(len(held.labels)), _best(held, self._size))
        held.stratum[self._free] = -1

    def finish(self) -> tuple[Sample, np.ndarray]:
        """The rows, which are the same in every process, and their priorities."""
        stream, size, seen = self._stream, self._size, self._seen
        kept = self._held = self._held.take(_best(self._held, size))
        if stream.distributed:
            seen = stream.merge_processes(np.add, seen)
            self._check_memory(kept, min(size, int(seen.sum())))
            # Processes can exchange only arrays of one shape.
            most = int(stream.merge_processes(np.maximum, np.int32(len(kept.labels))))
            kept = stream.merge_processes(
                functools.partial(_merge, size), kept.padded(most)
            )
        weights = seen[kept.stratum] / np.bincount(kept.stratum)[kept.stratum]
        sample = Sample(kept.activations, kept.labels, weights.astype(np.float32))
        return sample, kept.priority


def draw(
    stream: Stream,
    size: int,
    summarize: Summarize = _whole,
    working: Working = lambda *_: 0,
) -> tuple[Sample, np.ndarray]:
    """At most `size` rows, from one pass, and their priorities."""
    reservoir = Reservoir(stream, size, stream.blank(), summarize, working)
    for rows in stream:
        reservoir.update(rows)
    sample, priorities = reservoir.finish()
    _check_norms(sample.activations)
    return sample, priorities
