"""Faults that no single row shows: the kind of output, labels' order, and precision."""

from collections.abc import Callable

import numpy as np

from jaxuq._core import checks, outputs
from jaxuq._core.types import Activations, Array
from jaxuq._data import copies, projections
from jaxuq._kinds import Output
from jaxuq._kinds.forms import LogitsNeed, check_form

_HEAD, _COLUMNS = 256, 4096  # The rows and columns that precision is measured on.
_TOLERATED_ROUNDING = 0.02  # Of the standard deviation.
_LEAST_SCALE = 1e-12  # Squares of smaller differences near float32's floor.
_MOST_ANSWERS, _RUN = 2**15, 16  # Labels are tested on evenly spaced runs of rows.
_MOST_OUTPUTS = 64  # The columns of labels that it is tested on.


class Audit:
    """Watches the first pass over the rows, for a method with these needs."""

    def __init__(
        self,
        output: Output,
        needs_layers: bool,
        needs_logits: LogitsNeed,
    ) -> None:
        self._needs_layers, self._needs_logits = needs_layers, needs_logits
        self.forms = np.ones(outputs.FORMS, bool)
        self._head: dict[str, list[np.ndarray]] = {}
        self._rows, self.sketch = 0, copies.EMPTY
        self._sketches: list[projections.Sketch] = []
        self._waiting = 0  # Rows since the sketches were last merged.
        self._output = output
        self._answers: np.ndarray | None = None  # Labels and answers, [2, n, ...]
        self._stride = 1

    def update(self, given: Activations, labels: np.ndarray | None) -> None:
        """Takes NumPy rows in the types that the user gave them, and checked labels."""
        self._output.check_range(np.asarray(given.logits))
        if labels is not None:
            self._keep_answers(given.logits, labels)
        if self.forms[:2].any():
            with np.errstate(all="ignore"):
                logits = checks.as_float32(given.logits)
                self.forms &= self._output.forms(logits).all(0)
        if (room := _HEAD - self._rows) > 0:
            read = given if self._needs_layers else Activations({}, given.logits)
            for name, x in checks.named(read).items():
                self._head.setdefault(name, []).append(
                    np.array(x[:room, :_COLUMNS], np.float64)
                )
        self._rows += len(given.logits)
        found = copies.fingerprints(given.layers, given.logits)
        self.sketch = copies.merged(self.sketch, np.asarray(found).T)
        self._keep_rows(np.asarray(projections.columns(given.layers, given.logits)))

    def _keep_rows(self, rows: np.ndarray) -> None:
        """Small batches wait to be merged, since a merge copies the whole sketch."""
        self._sketches.append(projections.sketched(rows))
        self._waiting += len(rows)
        if self._waiting > projections.SIZE:
            self._sketches, self._waiting = [projections.merged(*self._sketches)], 0

    def sampled_rows(self, width: int) -> projections.Sketch:
        """The sketch of this process's rows, if it had any, with `width` columns."""
        empty = projections.sketched(np.zeros((0, width), np.float32))
        return projections.merged(empty, *self._sketches)

    def _keep_answers(self, logits: Array, labels: np.ndarray) -> None:
        """Keeps the labels and answers of evenly spaced runs, to span sorted classes.

        Within a run, labels that are one position off still show.
        """
        due = (self._rows + np.arange(len(labels))) // _RUN % self._stride == 0
        answers = self._output.answers_to(checks.as_float32(logits[due]))
        found = np.stack([labels[due], answers])
        if found.ndim > 2:
            found = found[..., :_MOST_OUTPUTS]
        if self._answers is not None:
            found = np.concatenate([self._answers, found], axis=1)
        while found.shape[1] > _MOST_ANSWERS:
            found = found[:, np.arange(found.shape[1]) // _RUN % 2 == 0]
            self._stride *= 2
        self._answers = found

    def typical_error(self) -> np.ndarray:
        """The median distance of a real-valued output from its target, or infinity."""
        if self._answers is None or self._output.quantities(self._answers[1]) is None:
            return np.array(np.inf)
        misses = np.abs(self._answers[0].astype(np.float64) - self._answers[1])
        return np.array(np.nanmedian(misses))

    def finish(
        self, rows: int, columns: int, everywhere: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """Refuses or warns. `everywhere` joins flags over all processes' `rows`."""
        check_form(everywhere(self.forms), rows, columns, self._needs_logits)
        for name, parts in self._head.items():
            _check_precision(name, np.concatenate(parts))
        if self._answers is not None:
            self._output.check_agreement(*self._answers)


def _check_precision(name: str, x: np.ndarray) -> None:
    if 0 < np.abs(x).max(initial=0) < _LEAST_SCALE:
        checks.warn(
            f"{name} has only values below {_LEAST_SCALE:g}, whose squares float32 "
            "cannot resolve. Scale it up."
        )
    # Masked logits are left out: they would pass for the spread.
    x = x[:, (x > outputs.MASKED).all(0) | (x <= outputs.MASKED).all()]
    x = x[:, np.isfinite(x).all(0)]
    rounding = np.square(x - checks.as_float32(x)).mean(0).sum()
    if rounding > _TOLERATED_ROUNDING**2 * x.var(0).sum() and np.ptp(x, axis=0).any():
        checks.warn(
            f"{name} lies so far from zero that float32, in which detectors work, "
            "rounds off much of its variation. Subtract an origin, such as its mean, "
            "here and wherever it is scored."
        )
