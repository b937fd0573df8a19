"""The user's batches, which can be looked at before they are read."""

import collections
import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

from jaxuq._core.types import Activations, Array, InputError, is_tensor, native

Batch = tuple[Activations, Array | None]
Batches = Iterable[Batch | Activations]

_PREVIEW_ROWS = 1024


class Source:
    """Yields `(activations, labels or None)`, from the start at each iteration."""

    def __init__(self, batches: Callable[[], Batches]) -> None:
        self._batches, self._mesh = batches, jax.sharding.get_mesh()
        self._held: collections.deque[Batch] = collections.deque()
        self._rest: Iterator[Batch] = iter(())  # Of the pass that gave those held
        self._listed: Batches | None = None

    def peek(self) -> Batch:
        """The first batch, which the next iteration still gives."""
        if not self._held:
            self._rest = self._afresh()
            if (first := next(self._rest, None)) is None:
                raise InputError("There are no batches to fit on. Pass at least one.")
            self._held.append(first)
        return self._held[0]

    def preview(self) -> Iterator[Batch]:
        """All of a list, or else the first batches, which the next iteration gives too.

        Those are held until then, so that none is computed twice.
        """
        batch: Batch | None = self.peek()
        if self._listed is not None:
            yield from map(_pair, self._listed)
            return
        rows = 0
        while batch is not None:
            yield batch
            rows += math.prod(batch[0].logits.shape[:-1])
            if rows >= _PREVIEW_ROWS:
                return
            self._held[-1] = _copied(batch)  # A loader may refill its arrays.
            if (batch := next(self._rest, None)) is not None:
                self._held.append(batch)

    def __iter__(self) -> Iterator[Batch]:
        if not self._held:
            yield from self._afresh()
            return
        held, self._held = self._held, collections.deque()
        while held:  # `itertools.chain` would hold these for the whole pass.
            yield held.popleft()
        yield from self._rest

    def _afresh(self) -> Iterator[Batch]:
        """Runs the user's code for each batch under the mesh that they had set."""
        with jax.set_mesh(self._mesh):
            given = self._batches()
            batches = iter(given)
        self._listed = given if isinstance(given, list | tuple) else None
        while True:
            with jax.set_mesh(self._mesh):
                try:
                    batch = next(batches)
                except StopIteration:
                    return
            yield _pair(batch)


def _copied(batch: Batch) -> Batch:
    def copied(x: Any) -> Any:
        if is_tensor(x):
            return native(x)
        return x if isinstance(x, jax.Array) else copy.deepcopy(x)

    rows, labels = batch
    layers = {name: copied(x) for name, x in rows.layers.items()}
    return Activations(layers, copied(rows.logits), copied(rows.mask)), copied(labels)


def _pair(batch: Any) -> Batch:
    if isinstance(batch, Activations):
        return batch, None
    if not isinstance(batch, Sequence) or len(batch) != 2:
        raise InputError(
            f"Each batch must be a pair (activations, labels), not "
            f"{type(batch).__name__}. For a single pair, use jaxuq.fit."
        )
    return batch[0], batch[1]
