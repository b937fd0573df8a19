"""Faults that no single row shows: the wrong kind of output, and lost precision."""

from collections.abc import Callable

import numpy as np

from jaxuq._core import checks, outputs
from jaxuq._core.types import Activations
from jaxuq._data import fingerprints

_HEAD, _COLUMNS = 256, 4096  # The rows and columns that precision is measured on.
_TOLERATED_ROUNDING = 0.02  # Of the standard deviation.
_LEAST_SCALE = 1e-12  # Squares of smaller differences near float32's floor.


class Audit:
    """Watches the first pass over the rows, for a method with these needs."""

    def __init__(
        self,
        output: outputs.Output,
        needs_layers: bool,
        needs_logits: outputs.LogitsNeed,
    ) -> None:
        self._needs_layers, self._needs_logits = needs_layers, needs_logits
        self.forms = np.full(outputs.FORMS, output == outputs.CLASSES)
        self._head: dict[str, list[np.ndarray]] = {}
        self._rows, self.sketch = 0, fingerprints.EMPTY

    def update(self, given: Activations) -> None:
        """Takes NumPy rows in the types that the user gave them."""
        if self.forms[:2].any():
            with np.errstate(all="ignore"):
                self.forms &= outputs.forms(checks.as_float32(given.logits)).all(0)
        if (room := _HEAD - self._rows) > 0:
            read = given if self._needs_layers else Activations({}, given.logits)
            for name, x in checks.named(read).items():
                self._head.setdefault(name, []).append(
                    np.array(x[:room, :_COLUMNS], np.float64)
                )
        self._rows += len(given.logits)
        found = fingerprints.of_rows(given.layers, given.logits)
        self.sketch = fingerprints.merged(self.sketch, np.asarray(found))

    def finish(
        self, rows: int, columns: int, everywhere: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """Refuses or warns. `everywhere` joins flags over all processes' `rows`."""
        outputs.check_form(everywhere(self.forms), rows, columns, self._needs_logits)
        for name, parts in self._head.items():
            _check_precision(name, np.concatenate(parts))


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
