"""A regressor's output."""

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from jaxuq._core import checks
from jaxuq._core.sharding import to_host
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._kinds import agreement, synthetic
from jaxuq._kinds.output import NOT_COMBINED, Change, Output, Request, Table

_TOLERATED_WIDENING = 1.05
_ONLY_KEEP = (
    "`per_class`, `max_error` and `confidence` are for classifiers. For a "
    "regressor give `keep`, and the targets as `labels` for jaxuq.interval."
)


@dataclasses.dataclass(frozen=True)
class Regression(Output):
    """A regressor's predictions, one for each target."""

    columns = "outputs"
    refused: ClassVar[Mapping[Request, str]] = {
        "assess": "assess is for classifiers. A regressor has jaxuq.interval.",
        "label_set": "label_set is for classifiers. A regressor has jaxuq.interval.",
        "estimate_accuracy": (
            "A regressor has no accuracy to estimate. See jaxuq.interval."
        ),
        "per_class": _ONLY_KEEP,
        "max_error": _ONLY_KEEP,
        "Combined": NOT_COMBINED,
    }
    ignores = False
    gaps = True
    any_rank = True
    masks = False

    def predict(self, logits: Array) -> Array:
        return logits

    def quantities(self, prediction: Array) -> Array:
        return prediction

    def labels(
        self, labels: Array, rows: int, columns: int, first_row: checks.Numbering = 0
    ) -> np.ndarray:
        """The targets, as float32 `[rows, columns]`, with NaN in a gap."""
        values = to_host(labels)
        if not checks.is_real(values.dtype):
            raise InputError(f"Targets must be real numbers, not {values.dtype}.")
        if values.shape[:1] != (rows,) or math.prod(values.shape[1:]) != columns:
            raise InputError(
                f"Targets have shape {values.shape}, but there are {rows} rows of "
                f"{columns} predictions. Pass [{rows}, {columns}]."
            )
        values = checks.as_float32(values).reshape(rows, columns)
        for row in np.flatnonzero(np.isinf(values).any(1)):
            raise InputError(
                f"The target in {checks.row_name(first_row, row)}, counting from 0, is "
                "infinite (as float32). Mend it, or make it NaN if it is not known."
            )
        return values

    def check_agreement(self, labels: np.ndarray, answers: np.ndarray) -> None:
        agreement.check_targets(labels, answers)

    def errors(self, logits: Array, labels: Array) -> np.ndarray:
        """Each reaches to the first float32 at or past its target, as an end must."""
        given, targets = to_host(logits).astype(np.float64), to_host(labels)
        near = self.labels(targets, *given.shape)
        exact = targets.astype(np.float64).reshape(given.shape)
        predicted = checks.as_float32(given)
        outwards = np.where(exact > predicted, np.float32(np.inf), np.float32(-np.inf))
        short = np.where(exact > predicted, near < exact, near > exact)
        reached = np.where(short, np.nextafter(near, outwards), near)
        errors = reached.astype(np.float64) - predicted
        for k, known in enumerate(~np.isnan(exact.T)):
            if known.any():
                sizes = np.abs(errors[known, k])
                _check_resolution(k, sizes, exact[known, k], given[known, k])
        return errors

    def tabulated(
        self, name: str, answers: Array, columns: int, class_names: np.ndarray
    ) -> Table:
        """One column, or `name:0`, `name:1` and so on for several outputs."""
        each = np.asarray(answers).T
        if len(each) == 1:
            return {name: each[0]}
        return {f"{name}:{k}": column for k, column in enumerate(each)}

    def example(self, rows: int, seed: int) -> tuple[Activations, np.ndarray]:
        return synthetic.curve(rows, seed)

    def other_units(self, offset: float, factor: float) -> tuple[Change, Change]:
        def converted(x: Array) -> Array:
            return (x + offset) * factor

        return converted, converted


REGRESSION = Regression()


def _check_resolution(
    output: int, errors: np.ndarray, targets: np.ndarray, predictions: np.ndarray
) -> None:
    true, origin = np.abs(targets - predictions).mean(), targets.mean()
    if errors.mean() <= _TOLERATED_WIDENING * true:
        return
    fault = (
        f"Output {output} has errors near {true:.3g}, which float32 cannot resolve "
        f"beside targets near {np.abs(targets).mean():.7g}."
    )
    if abs(origin) > 10 * targets.std() and true:
        raise InputError(
            f"{fault} Subtract an origin, such as {origin:.7g}, from predictions and "
            "targets, and fit again."
        )
    checks.warn(f"{fault} Its intervals are valid, but wider than they need be.")
