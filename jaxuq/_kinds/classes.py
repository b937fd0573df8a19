"""A classifier's output."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxuq._core import checks, outputs
from jaxuq._core.sharding import to_host
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._kinds import agreement, synthetic
from jaxuq._kinds.forms import check_same_form
from jaxuq._kinds.output import NO_INTERVALS, Output, Request, Table, no_prediction
from jaxuq._numerics.conformal import LOWEST


@dataclasses.dataclass(frozen=True)
class Classes(Output):
    """A classifier's logits: one for each class, or the log-odds of class 1 of two."""

    columns = "classes"
    refused: ClassVar[Mapping[Request, str]] = {"interval": NO_INTERVALS}
    shifts = True

    def width(self, columns: int) -> int:
        return 2 if columns == 1 else columns

    def canonical(self, logits: Array) -> Array:
        xp = logits.__array_namespace__()
        if logits.shape[-1] == 1:
            return xp.concat([-logits / 2, logits / 2], axis=-1)
        return super().canonical(logits)

    def predict(self, logits: Array) -> Array:
        if not logits.shape[-1]:
            return no_prediction(logits)
        if logits.shape[-1] == 1:
            logits = self.canonical(logits)
        return logits.argmax(-1)

    def classes(self, columns: int) -> int:
        return self.width(columns)

    def classify(self, logits: jax.Array) -> jax.Array:
        return jnp.asarray(self.predict(logits))

    def forms(self, logits: Array) -> Array:
        return outputs.forms(logits)

    def check_form(self, fitted: Array, logits: Array, mask: Array | None) -> None:
        check_same_form(fitted, logits, mask)

    def labels(
        self, labels: Array, rows: int, columns: int, first_row: checks.Numbering = 0
    ) -> np.ndarray:
        """Labels given as `[rows]`, `[rows, 1]` or one-hot, as int32 `[rows]`."""
        if not columns:
            raise InputError(
                "Labels index the columns of `logits`, and there are no logits. To "
                "detect novel inputs alone, leave the labels out. " + checks.FOR_MARKS
            )
        return _indices(to_host(labels), rows, columns, first_row)

    def check_agreement(self, labels: np.ndarray, answers: np.ndarray) -> None:
        agreement.check_label_order(labels, answers)

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def outcomes(self, columns: int) -> int:
        return self.width(columns)

    def widened(self, sets: jax.Array, logs: jax.Array, junk: jax.Array) -> jax.Array:
        """Junk never gets one confident class."""
        overconfident, rest = junk & (sets.sum(1) == 1), jnp.where(sets, -jnp.inf, logs)
        return sets | (overconfident[:, None] & (rest == rest.max(1, keepdims=True)))

    def tabulated(
        self, name: str, answers: Array, columns: int, class_names: np.ndarray
    ) -> Table:
        return {name: class_names[answers]} if columns else {}

    def baselines(self, logits: Array, columns: int) -> Table:
        return {"softmax": _softmax_log_odds(logits)} if columns else {}

    def example(self, rows: int, seed: int) -> tuple[Activations, np.ndarray]:
        return synthetic.blobs(rows, seed)


CLASSES = Classes()


def _indices(
    labels: np.ndarray, rows: int, columns: int, first_row: checks.Numbering
) -> np.ndarray:
    classes = CLASSES.width(columns)
    if not checks.is_real(labels.dtype):
        raise InputError(
            f"Labels must be numbers that index the columns of `logits`, not "
            f"{labels.dtype}. Replace each name by its column, and None by -100."
        )
    if labels.shape not in ((rows,), (rows, 1), (rows, classes)):
        raise InputError(
            f"Labels have shape {labels.shape}, but there are {rows} rows of "
            f"{classes} classes. Pass [{rows}] indices or [{rows}, {classes}] one-hot."
        )
    if labels.shape == (rows, classes):
        one_hot = ((labels == 1).sum(1) == 1) & ((labels != 0).sum(1) == 1)
        if not one_hot.all():
            where = checks.row_name(first_row, one_hot.argmin())
            raise InputError(
                f"The label in {where} is not one-hot. If the row has no one class, "
                "fill it with -100 to ignore it. For a multi-label model, give "
                "zeros and ones, and fit with method=jaxuq.LatentMultiLabel(). For "
                f"soft labels, pass labels.argmax(-1). {checks.FOR_REGRESSORS}"
            )
        labels = labels.argmax(1)
    labels = labels.reshape(rows)
    known = np.isin(labels.astype(np.float64), np.arange(classes))
    if not known.all():
        row, values = known.argmin(), labels[np.isfinite(labels)]
        are_targets = (values % 1).any() or (columns == 1 and len({*values}) > 3)
        for_classes = (
            "If it marks a missing label, make it -100. If it marks a new class, which "
            "the model cannot predict, drop a training row, and give any other the "
            f"label jaxuq.OTHER, which is {checks.OTHER}. If labels start at 1, "
            "subtract 1."
        )
        where = checks.row_name(first_row, row).capitalize()
        raise InputError(
            f"{where} has the label {labels[row]}, but "
            f"labels index the classes: whole numbers from 0 to {classes - 1}. "
            + (checks.FOR_REGRESSORS if are_targets else for_classes)
        )
    return labels.astype(np.int32)


def _softmax_log_odds(logits: Array) -> np.ndarray:
    """Of the largest probability. They rank as it does, with no ties at 1."""
    logits = np.asarray(logits, np.float64)
    with np.errstate(all="ignore"):
        valid = np.isfinite(logits.max(1))
        if logits.shape[1] > 1 and outputs.are_probabilities(logits[valid]):
            logits = np.log(logits)
        ranked = np.sort(CLASSES.canonical(logits), 1)
        odds = ranked[:, -1] - special.logsumexp(ranked[:, :-1], 1)
    return np.where(np.isfinite(odds), odds, LOWEST)
