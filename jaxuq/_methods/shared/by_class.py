"""What methods that model each class do about a class with too few rows."""

import dataclasses
from typing import ClassVar, Literal

import numpy as np

from jaxuq._core.checks import abridged, warn
from jaxuq._core.types import InputError, PyTree
from jaxuq._data.reservoir import Sample
from jaxuq._methods.protocol import Method

FEWEST_ROWS = 2


def rows_by_class(
    rows: np.ndarray, labels: np.ndarray, classes: int
) -> list[np.ndarray]:
    """Splits rows by their sorted `labels`. An empty class gets a placeholder row."""
    groups = np.split(rows, np.searchsorted(labels, np.arange(1, classes)))
    return [x if len(x) else rows[:1] for x in groups]


@dataclasses.dataclass(frozen=True)
class ByClass(Method):
    """A method whose state has `counts`: each class's rows of the kind `_counted`.

    Attributes:
      rare_classes: What to do about a class with fewer than two such rows: raise an
        `"error"`, or always `"reject"` predictions of it.
    """

    rare_classes: Literal["error", "reject", "warn"] = dataclasses.field(
        default="error", kw_only=True
    )

    _counted: ClassVar[str] = "correctly classified rows"
    _rare_choices: ClassVar[tuple[str, ...]] = ("error", "reject")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rare_classes not in self._rare_choices:
            choices = " or ".join(map(repr, self._rare_choices))
            raise InputError(f"`rare_classes` is {choices}, not {self.rare_classes!r}.")

    def _check_classes(self, counts: np.ndarray) -> None:
        rare = np.flatnonzero(counts < FEWEST_ROWS)
        if len(rare) == len(counts):
            raise InputError(
                f"No class has {FEWEST_ROWS} {self._counted} (class 0 has "
                f"{counts[0]}). Check that the labels index the columns of `logits`."
            )
        listed = abridged([f"class {k} has {counts[k]}" for k in rare])
        fault = f"Each class needs {FEWEST_ROWS} {self._counted}, but {listed}."
        remedy = (
            "Add rows, or always reject such a class with "
            f'method={type(self).__name__}(rare_classes="reject").'
        )
        if len(rare) and self.rare_classes == "error":
            raise InputError(f"{fault} {remedy}")
        if len(rare) and self.rare_classes == "warn":
            warn(f"{fault} Rows of such a class may look novel. {remedy}")

    def _correct_counts(self, sample: Sample, rows: int) -> np.ndarray:
        """Each class's count of correct rows in a sample of at most `rows`, checked."""
        classes = sample.activations.logits.shape[1]
        if rows < (least := 2 * FEWEST_ROWS * classes):
            raise InputError(
                f"rows={rows} is too few for {classes} classes. Raise it to at least "
                f"{least}."
            )
        counts = np.bincount(sample.labels[sample.correct], minlength=classes)
        self._check_classes(counts)
        return counts.astype(np.int32)

    def rejected_classes(self, state: PyTree) -> list[int]:
        rare = np.flatnonzero(np.asarray(state.counts) < FEWEST_ROWS).tolist()
        return [] if self.rare_classes == "warn" else rare
