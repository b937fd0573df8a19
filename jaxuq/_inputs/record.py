"""The statistics that a detector keeps of its training inputs, found in one pass."""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import INPUT_LAYER, Activations, Array
from jaxuq._data import reservoir
from jaxuq._data.stream import Stream, TrainingRows
from jaxuq._inputs import signal, table
from jaxuq._inputs.signal import Signal
from jaxuq._inputs.table import Table

_ROWS = 8192
_FEWEST_ROWS = 32  # Fewer give no reliable limits, and the extremes would reveal them.


@saved_as("inputs.Inputs")
class Inputs(NamedTuple):
    """Statistics of the training inputs. They hold no row."""

    limits: Table | Signal
    guess_error: Array | None  # [outputs], the targets' standard deviation


def _least_two(*parts: np.ndarray) -> np.ndarray:
    """Each column's least value and the next, `[2, columns]`."""
    return np.sort(np.concatenate(parts), 0)[:2]


def _extremes(x: np.ndarray, outermost: np.ufunc, none: float) -> np.ndarray:
    """Each column's outermost value and the next, `[2, columns]`, without sorting."""
    first = outermost.reduce(x, 0)
    is_inner = x != first
    second = outermost.reduce(np.where(is_inner, x, np.float32(none)), 0)
    return np.stack([first, np.where(is_inner.sum(0) < len(x) - 1, first, second)])


class Watcher:
    """Samples a stream's inputs and tracks their extremes, however they are batched."""

    def __init__(self, stream: Stream) -> None:
        self._stream, width = stream, dict(stream.given.widths)[INPUT_LAYER]
        example = _with_input(stream.blank(), np.zeros((1, width), np.float32))
        self._sample = reservoir.Reservoir(stream, _ROWS, example)
        # The least values, and beside them the greatest ones' negatives.
        self._extremes = np.full((2, 2 * width), np.inf, np.float32)
        stream.divert_input(self._update)

    def _update(self, rows: TrainingRows, x: np.ndarray) -> None:
        self._sample.update(_with_input(rows, x))
        found = _extremes(x, np.minimum, np.inf), -_extremes(x, np.maximum, -np.inf)
        self._extremes = _least_two(self._extremes, np.hstack(found))

    def finish(self) -> Inputs | None:
        """The record of all processes' rows, or None if they are too few."""
        sample, _ = self._sample.finish()
        extremes = self._stream.merge_processes(_least_two, self._extremes)
        x = np.asarray(sample.activations.layers[INPUT_LAYER])
        if len(x) < _FEWEST_ROWS:
            return None
        least, negated = np.hsplit(extremes, 2)
        limits = signal.fit(x) or table.fit(x, least, -negated)
        if self._stream.output.quantities(sample.labels) is None:
            return Inputs(limits, None)
        spread = np.ma.masked_invalid(sample.labels.astype(np.float64)).std(0).filled(0)
        return Inputs(limits, spread.astype(np.float32))


def _with_input(rows: TrainingRows, x: np.ndarray) -> TrainingRows:
    return rows._replace(activations=Activations({INPUT_LAYER: x}, x[:, :0]))
