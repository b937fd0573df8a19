"""What the library asks of a kind of output. No other code tells the kinds apart."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import checks, outputs
from jaxuq._core.types import Activations, Array, InputError

Request = Literal[
    "assess",
    "label_set",
    "interval",
    "estimate_accuracy",
    "per_class",
    "max_error",
    "amend",
    "Combined",
]
Table = dict[str, np.ndarray]  # Columns, by their names
Change = Callable[[Array], Array]

NO_INTERVALS = (
    "Intervals need a detector fitted with method=jaxuq.LatentRegression(), "
    "then jaxuq.calibrate(detector, held_out, labels=held_out_targets)."
)
NOT_COMBINED = "Combined is for classifiers. Use any other alone."


@dataclasses.dataclass(frozen=True)
class Output(abc.ABC):
    """The reading of `Activations.logits`, which have so many `columns`.

    A kind works on plain arrays and returns plain data. An `Array` may be NumPy's or
    JAX's. Each default is that of a kind that has no such thing.

    Attributes:
      columns: What its columns are called.
      link: What turns them into the model's own probabilities.
      refused: What cannot be asked of it, each with the message that says so.
      ignores: Whether a label of -100 marks padding.
      gaps: Whether a row may lack some of its labels, which are then NaN.
      any_rank: Whether a row's outputs may have several axes.
      masks: Whether -∞ rules a column out. Otherwise it is a fault.
      shifts: Whether a constant may be added to a row's outputs, to no effect.
      marks_errors: Whether a fit on its labels learns errors, and nothing of novelty.
      has_parts: Whether each column is a part of the answer, with outcomes of its own.
    """

    columns: ClassVar[str]
    refused: ClassVar[Mapping[Request, str]]
    link: ClassVar[str] = "softmax"
    ignores: ClassVar[bool] = True
    gaps: ClassVar[bool] = False
    any_rank: ClassVar[bool] = False
    masks: ClassVar[bool] = True
    shifts: ClassVar[bool] = False
    marks_errors: ClassVar[bool] = False
    has_parts: ClassVar[bool] = False

    def require(self, request: Request) -> None:
        """Raises if the request is `refused`."""
        if request in self.refused:
            raise InputError(self.refused[request])

    # Reading the outputs

    def width(self, columns: int) -> int:
        """How many columns `canonical` gives."""
        return columns

    def canonical(self, logits: Array) -> Array:
        """Float32 outputs as methods get them. A row that is not finite is invalid."""
        return outputs.with_finite_masks(logits) if self.masks else logits

    @abc.abstractmethod
    def predict(self, logits: Array) -> Array:
        """The prediction, as a `Verdict` has it, for each row of `canonical` logits."""

    def classes(self, columns: int) -> int:
        """How many classes its predictions fall into. Each may get a threshold."""
        return 0

    def classify(self, logits: jax.Array) -> jax.Array:
        """Which of the `classes` each row of `canonical` logits falls into, `[n]`."""
        return jnp.zeros(logits.shape[0], jnp.int32)

    def check_range(self, logits: np.ndarray) -> None:
        """Refuses training rows whose outputs it would misread."""
        return

    def quantities(self, prediction: Array) -> Array | None:
        """A prediction's real numbers, `[n, columns]`, whose drift can be watched."""
        return None

    def forms(self, logits: Array) -> Array:
        """The `outputs.forms` of each row, where they would change how it is read."""
        return logits.__array_namespace__().zeros((len(logits), outputs.FORMS), bool)

    def check_form(self, fitted: Array, logits: Array, mask: Array | None) -> None:
        """Warns if new rows lack the `forms` that all the `fitted` rows had."""
        return

    # Checking the labels

    @abc.abstractmethod
    def labels(
        self, labels: Array, rows: int, columns: int, first_row: checks.Numbering = 0
    ) -> np.ndarray:
        """The true answers, checked, in the form of the `answers`."""

    def answers(self, prediction: Array) -> Array:
        """The label that each prediction claims."""
        return prediction

    def check_agreement(self, labels: np.ndarray, answers: np.ndarray) -> None:
        """Warns if the labels seem not to belong with the answers."""
        return

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Each row's group, at most `columns`, over which a sample is balanced."""
        return np.zeros(len(labels), np.int32)

    def correct(self, logits: Array, labels: Array) -> Array:
        """Whether each answer is right. It means nothing without `outcomes`."""
        return self.agrees(self.answers_to(logits), labels)

    def agrees(self, answers: Array, labels: Array) -> Array:
        """Whether each of the `answers` is right, `[n]`."""
        return answers == labels

    def answers_to(self, logits: Array) -> Array:
        """The `answers` of outputs as they were given, and not yet `canonical`."""
        return self.answers(self.predict(logits))

    # What held-out labels add. Probabilities have a last axis of `outcomes`.

    def outcomes(self, columns: int) -> int:
        """How many values a label can take. If any, each gets a probability."""
        return 0

    def log_probabilities(
        self, logits: jax.Array, raw: jax.Array, stated: jax.Array | None
    ) -> jax.Array | None:
        """Of the `outcomes`, from a method's `raw` score or those that it `stated`.

        With None, they are the softmax of the `canonical` logits.
        """
        return None if stated is None else jax.nn.log_softmax(stated)

    def as_logits(self, logs: Array) -> Array:
        """`canonical` logits that predict the likeliest of the `outcomes`."""
        return logs

    def base_rates(self, labels: np.ndarray) -> np.ndarray | None:
        """The probabilities of the `outcomes` for junk, unless they are all equal."""
        return None

    def of_columns(self, probabilities: jax.Array) -> jax.Array:
        """Probabilities or their logarithms as users get them, `[n, columns]`."""
        return probabilities

    def least_true(self, logs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The highest bound on `of_columns(logs)` at which a set covers each row."""
        return np.take_along_axis(logs, labels[:, None], 1)[:, 0]

    def always_covered(self, labels: np.ndarray) -> np.ndarray:
        """Which rows even an empty set covers."""
        return np.zeros(len(labels), bool)

    def widened(self, sets: jax.Array, logs: jax.Array, junk: jax.Array) -> jax.Array:
        """Label sets with any further members, which cannot void their guarantee."""
        return sets

    def errors(self, logits: Array, labels: Array) -> np.ndarray | None:
        """Each target less its output, both as they were given, or NaN in a gap."""
        return None

    # What a report shows

    def tabulated(
        self, name: str, answers: Array, columns: int, class_names: np.ndarray
    ) -> Table:
        """Predictions, labels or an interval's ends, as columns called `name`."""
        return {}

    def class_names(self, column_names: np.ndarray) -> np.ndarray:
        """Of the `classes`."""
        return column_names

    def baselines(self, logits: Array, columns: int) -> Table:
        """The model's own confidence, to show beside the detector's."""
        return {}

    # What `check_method` tries

    @abc.abstractmethod
    def example(self, rows: int, seed: int) -> tuple[Activations, np.ndarray]:
        """Synthetic familiar rows, and their labels."""

    def training_example(self, rows: int) -> tuple[Activations, np.ndarray]:
        """Synthetic rows to fit on, and their labels."""
        return self.example(rows, 0)

    def other_units(self, offset: float, factor: float) -> tuple[Change, Change]:
        """Changes to the outputs and to the labels that must change no verdict."""
        return lambda logits: logits + offset, lambda labels: labels


def no_prediction(logits: Array) -> Array:
    """What stands for a prediction where there are no logits."""
    return logits.__array_namespace__().full(logits.shape[:-1], -1)
