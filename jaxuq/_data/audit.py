"""Faults that no single row shows: the kind of output, labels' order, and precision."""

from collections.abc import Callable

import numpy as np
from scipy import special

from jaxuq._core import checks, outputs
from jaxuq._core.types import Activations, Array
from jaxuq._data import fingerprints

_HEAD, _COLUMNS = 256, 4096  # The rows and columns that precision is measured on.
_TOLERATED_ROUNDING = 0.02  # Of the standard deviation.
_LEAST_SCALE = 1e-12  # Squares of smaller differences near float32's floor.
_MOST_ANSWERS = 2**15  # The evenly spaced rows that the labels' order is tested on.
_MOST_CONFUSED = 5 / 7  # A weak model may give this share of a class to one rival.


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
        self._classifies = output == outputs.CLASSES
        self._answers = np.zeros((2, 0), np.int32)  # Labels and predictions
        self._stride = 1

    def update(self, given: Activations, labels: np.ndarray | None) -> None:
        """Takes NumPy rows in the types that the user gave them, and checked labels."""
        if self._classifies and labels is not None:
            self._keep_answers(given.logits, labels)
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

    def _keep_answers(self, logits: Array, labels: np.ndarray) -> None:
        """Of every so many rows, so that data sorted by class show every class."""
        due = slice(-self._rows % self._stride, None, self._stride)
        predicted = outputs.CLASSES.predict(checks.as_float32(logits[due]))
        found = np.stack([labels[due], predicted]).astype(np.int32)
        self._answers = np.hstack([self._answers, found])
        while self._answers.shape[1] > _MOST_ANSWERS:
            self._answers, self._stride = self._answers[:, ::2], 2 * self._stride

    def finish(
        self, rows: int, columns: int, everywhere: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """Refuses or warns. `everywhere` joins flags over all processes' `rows`."""
        outputs.check_form(everywhere(self.forms), rows, columns, self._needs_logits)
        for name, parts in self._head.items():
            _check_precision(name, np.concatenate(parts))
        if self._answers.size:
            check_label_order(*self._answers)


def check_label_order(labels: np.ndarray, predicted: np.ndarray) -> None:
    """Warns if the labels look like a permutation of the logits' columns.

    Half of the rows propose it, by matching each label with the column that it is most
    taken for. A binomial test on the other half must confirm it.
    """
    classes = int(max(labels.max(initial=0), predicted.max(initial=0))) + 1
    half = np.random.default_rng([classes, len(labels)]).random(len(labels)) < 0.5
    pairs = labels[half].astype(np.int64) * classes + predicted[half]
    pairs, counts = np.unique(pairs, return_counts=True)
    sizes = np.bincount(labels[half])
    shares = counts / (sizes[pairs // classes] + 4)  # Less for a class of few rows.
    true, taken = np.divmod(pairs[np.argsort(-shares, kind="stable")], classes)
    mutual = np.intersect1d(np.unique(true, True)[1], np.unique(taken, True)[1])
    moves = {k: j for k, j in zip(true[mutual], taken[mutual], strict=True) if k != j}
    # A hard class may always be taken for another. So few moves must form cycles.
    is_few = 2 * len(moves) <= np.count_nonzero(sizes)
    while is_few and not moves.keys() >= {*moves.values()}:
        moves = {k: j for k, j in moves.items() if j in moves}
    columns = np.arange(classes)
    columns[list(moves)] = list(moves.values())
    before, after = (predicted == x for x in (labels, columns[labels]))
    gained, lost = np.sum(after & ~before & ~half), np.sum(before & ~after & ~half)
    if gained and special.bdtrc(gained - 1, gained + lost, _MOST_CONFUSED) < 0.01:
        listed = [f"label {k} is column {moves[k]}" for k in sorted(moves)[:10]]
        checks.warn(
            "The labels seem to be in another order than the columns of `logits`: "
            f"{', '.join(listed)}{', and so on' * (len(moves) > 10)}. With that "
            f"permutation the model is {after.mean():.0%} right, not "
            f"{before.mean():.0%}. Number the classes as the model does."
        )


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
