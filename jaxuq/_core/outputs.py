"""What a model's output means: its prediction, its labels, and when it is right."""

import abc
import dataclasses
from typing import ClassVar, Literal

import numpy as np

from jaxuq._core import checks
from jaxuq._core.types import Array, InputError

LogitsNeed = Literal["nothing", "order", "differences", "values"]

MASKED = -1e9  # Stands for a logit of -∞.
FORMS = 3
_TOLERANCE = 0.02  # For sums of probabilities, which may have been bfloat16.
_FEWEST_ROWS = 8  # Fewer may have a form by chance.


@dataclasses.dataclass(frozen=True)
class Output(abc.ABC):
    """The reading of `Activations.logits`. Arrays are NumPy's or JAX's alike."""

    columns: ClassVar[str]  # What its columns are called.
    ignores: ClassVar[bool] = True  # Whether a label of -100 marks padding.

    def width(self, columns: int) -> int:
        """How many columns `canonical` gives."""
        return columns

    def canonical(self, logits: Array) -> Array:
        """Float32 outputs as methods get them. A row that is not finite is invalid."""
        return logits

    @abc.abstractmethod
    def predict(self, logits: Array) -> Array:
        """The model's answer for each row."""

    @abc.abstractmethod
    def labels(
        self, labels: Array, rows: int, columns: int, first_row: checks.Numbering = 0
    ) -> np.ndarray:
        """The true answers, checked, in the form of the predictions."""

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """The group of each row, over which a sample is balanced."""
        return np.zeros(len(labels), np.int32)


def _finite_masks(logits: Array) -> Array:
    xp = logits.__array_namespace__()
    # The maximum of a row with NaN would have NaN gradients.
    largest = xp.where(xp.isnan(logits), 0, logits).max(
        -1, keepdims=True, initial=-np.inf
    )
    return xp.where(logits == -np.inf, MASKED + 2 * xp.minimum(largest, 0), logits)


def _no_prediction(logits: Array) -> Array:
    return logits.__array_namespace__().full(logits.shape[:-1], -1)


@dataclasses.dataclass(frozen=True)
class Classes(Output):
    """A classifier's logits: one for each class, or the log-odds of class 1 of two."""

    columns = "classes"

    def width(self, columns: int) -> int:
        return 2 if columns == 1 else columns

    def canonical(self, logits: Array) -> Array:
        xp = logits.__array_namespace__()
        if logits.shape[-1] == 1:
            return xp.concat([-logits / 2, logits / 2], axis=-1)
        return _finite_masks(logits)

    def predict(self, logits: Array) -> Array:
        if not logits.shape[-1]:
            return _no_prediction(logits)
        if logits.shape[-1] == 1:
            logits = self.canonical(logits)
        return logits.argmax(-1)

    def correct(self, logits: Array, labels: Array) -> Array:
        """Whether each prediction is its label."""
        return self.predict(logits) == labels

    def labels(
        self, labels: Array, rows: int, columns: int, first_row: checks.Numbering = 0
    ) -> np.ndarray:
        if not columns:
            raise InputError(
                "Labels index the columns of `logits`, and there are no logits. To "
                "detect novel inputs alone, leave the labels out. " + checks.FOR_MARKS
            )
        return checks.class_indices(labels, rows, columns, first_row)

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels


@dataclasses.dataclass(frozen=True)
class Regression(Output):
    """A regressor's predictions, one for each target."""

    columns = "outputs"
    ignores = False

    def predict(self, logits: Array) -> Array:
        return logits

    def labels(
        self, labels: Array, rows: int, columns: int, first_row: checks.Numbering = 0
    ) -> np.ndarray:
        return checks.targets(labels, rows, columns, first_row)


@dataclasses.dataclass(frozen=True)
class Marked(Output):
    """Any logits or none, with labels that say whether each answer is right."""

    columns = "logits"

    def canonical(self, logits: Array) -> Array:
        return _finite_masks(logits)

    def predict(self, logits: Array) -> Array:
        return logits if logits.shape[-1] else _no_prediction(logits)

    def labels(
        self, labels: Array, rows: int, columns: int, first_row: checks.Numbering = 0
    ) -> np.ndarray:
        return checks.marks(labels, rows, first_row)


CLASSES, REGRESSION, MARKED = Classes(), Regression(), Marked()


def masked(logits: Array) -> Array:
    """Which logits rule their class out: -∞, or a stand-in such as -1e9."""
    return logits - logits.max(-1, keepdims=True) < MASKED / 10


def forms(logits: Array) -> Array:
    """Whether each row is probabilities, log-probabilities, or zeros and ones alone."""
    xp = logits.__array_namespace__()
    normalised = [
        (abs(x.sum(-1) - 1) < _TOLERANCE) | (logits.shape[-1] == 1)
        for x in (logits, xp.exp(logits))
    ]
    least, largest = logits.min(-1, initial=np.inf), logits.max(-1, initial=-np.inf)
    found = (
        normalised[0] & (least >= 0) & (largest <= 1),
        normalised[1] & (largest <= _TOLERANCE * (logits.shape[-1] > 1)),
        ((logits == 0) | (logits == 1)).all(-1),
    )
    return xp.stack(found, axis=-1)


def are_probabilities(logits: Array) -> bool:
    """Whether a classifier's rows all come from a softmax."""
    with np.errstate(over="ignore"):
        probabilities, _, binary = np.asarray(forms(logits).all(0))
    return bool(probabilities and not binary)


def check_form(shared: np.ndarray, rows: int, columns: int, need: LogitsNeed) -> None:
    """Refuses outputs that are not logits, given the `forms` that all `rows` share."""
    probabilities, log_probabilities, binary = shared
    if rows < _FEWEST_ROWS or not columns or need == "nothing":
        return
    if columns == 1 and probabilities:
        raise InputError(
            "`logits` has one column from 0 to 1, so it holds probabilities or never "
            "predicts class 0. Pass the value before the sigmoid, or log(p / (1 − p)). "
            + checks.FOR_REGRESSORS
        )
    if columns == 1 and log_probabilities:
        checks.warn(
            "`logits` has one column that is never positive, so class 1 is never "
            "predicted. If it holds log-probabilities, pass the value before the "
            "sigmoid."
        )
    elif probabilities and not binary and need in ("differences", "values"):
        raise InputError(
            "`logits` holds probabilities: every row sums to 1. This method would take "
            "them for logits. Pass the values before the softmax."
        )
    elif log_probabilities and need == "values":
        raise InputError(
            "This method needs logits, not log-probabilities, whose log-sum-exp is 0 "
            "in every row as it is here. Pass the values before log_softmax."
        )
