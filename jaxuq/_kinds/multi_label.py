"""A multi-label classifier's output: a yes or a no for each label."""

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import checks, padding
from jaxuq._core.checks import IGNORED
from jaxuq._core.sharding import to_host
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._kinds import agreement, synthetic
from jaxuq._kinds.forms import first_rows
from jaxuq._kinds.output import (
    NO_INTERVALS,
    NOT_COMBINED,
    Change,
    Output,
    Request,
    Table,
)
from jaxuq._numerics import logistic
from jaxuq._numerics.conformal import LOWEST

WIDEST_LOGIT = 30.0  # Beyond it, a label is as good as ruled in or out.
_NONE = "(none)"
_TINY, _NEARLY_ONE = float(np.finfo(np.float32).tiny), 1 - 2.0**-24
_FEWEST_VALUES = 8  # Fewer distinct logits may lie from 0 to 1 by chance.
_FEWEST_ROWS, _MOST_COLUMNS = 32, 512  # That the labels' order is tested on.


def are_sigmoids(outputs: np.ndarray) -> bool:
    """Whether all lie from 0 to 1. As logits, they would give every row every label."""
    return bool(outputs.size) and not ((outputs < 0) | (outputs > 1)).any()


def no_and_yes(log_odds: Array) -> jax.Array:
    """The log-probabilities of both answers for each label, `[n, labels, 2]`."""
    return jax.nn.log_sigmoid(jnp.stack([-log_odds, log_odds], 2))


@dataclasses.dataclass(frozen=True)
class MultiLabel(Output):
    """A logit for each label, which the model gives to a row if that is positive.

    An answer is right if it agrees with every label that is known. Its class, by which
    rare answers are protected and traffic is compared, is the label that it gives with
    least confidence, or one past the last if it gives none.

    Attributes:
      sigmoid: Whether the model's outputs have been through their sigmoids.
    """

    sigmoid: bool = False

    columns = "labels"
    link = "sigmoid"
    gaps = True
    has_parts = True
    refused: ClassVar[Mapping[Request, str]] = {
        "interval": NO_INTERVALS,
        "per_class": (
            "A multi-label answer has no one class, so leave `per_class` out. For a "
            "guarantee on the rows that get a label, pass logits[:, k] > 0 as `groups`."
        ),
        "Combined": NOT_COMBINED,
    }

    def canonical(self, logits: Array) -> Array:
        if not self.sigmoid:
            return super().canonical(logits)
        xp, given = logits.__array_namespace__(), logits.astype(np.float32)
        sound = (given >= 0) & (given <= 1)
        p = xp.clip(xp.where(sound, given, 0.5), _TINY, _NEARLY_ONE)
        return xp.where(sound, xp.log(p / (1 - p)), np.nan)

    def predict(self, logits: Array) -> Array:
        return logits > 0

    def classes(self, columns: int) -> int:
        return columns + 1

    def classify(self, logits: jax.Array) -> jax.Array:
        given = logits > 0
        weakest = jnp.where(given, logits, jnp.inf).argmin(1)
        return jnp.where(given.any(1), weakest, logits.shape[1])

    def check_range(self, logits: np.ndarray) -> None:
        if fault := self._misread(logits):
            raise InputError(f"{fault} Fit with method={self._other_method}.")

    def check_form(self, fitted: Array, logits: Array, mask: Array | None) -> None:
        if not padding.is_local((logits, mask)):
            return
        x = first_rows(logits, mask)
        if fault := self._misread(x[np.isfinite(x).all(1)]):
            checks.warn(
                f"{fault} Give them in the form that the detector was fitted on, or "
                f"fit again with method={self._other_method}."
            )

    @property
    def _other_method(self) -> str:
        return f"jaxuq.LatentMultiLabel({'' if self.sigmoid else 'sigmoid=True'})"

    def _misread(self, x: np.ndarray) -> str:
        """What shows that these outputs are in the other form, if anything does."""
        if self.sigmoid:
            if x.size and not are_sigmoids(x):
                return "`logits` has values outside 0 to 1, which no sigmoid gives."
        elif are_sigmoids(x) and len(np.unique(x)) >= _FEWEST_VALUES:
            return "`logits` lies from 0 to 1, so it holds the outputs of sigmoids."
        return ""

    def labels(
        self, labels: Array, rows: int, columns: int, first_row: checks.Numbering = 0
    ) -> np.ndarray:
        """As int8 `[rows, columns]`: 1, 0, or -100 where that is not known."""
        values = to_host(labels)
        fits = (rows, columns) in (values.shape, (*values.shape, 1))
        if not (fits and checks.is_real(values.dtype)):
            raise InputError(
                f"Labels are {values.dtype}{list(values.shape)}, but a multi-label "
                f"model takes [{rows}, {columns}] zeros and ones, with a column for "
                "each of its logits. sklearn's MultiLabelBinarizer makes them."
            )
        values = checks.as_float32(values).reshape(rows, columns)
        values = np.where(np.isnan(values), IGNORED, values)
        if not (sound := np.isin(values, [0, 1, IGNORED])).all():
            row, column = np.argwhere(~sound)[0]
            raise InputError(
                f"{checks.row_name(first_row, row).capitalize()} has "
                f"{values[row, column]:g} for label {column}, but each is 1, 0, or "
                f"{IGNORED} if it is not known. For soft labels, pass labels > 0.5."
            )
        return values.astype(np.int8)

    def check_agreement(self, labels: np.ndarray, answers: np.ndarray) -> None:
        known = labels[:, :_MOST_COLUMNS] != IGNORED
        true, given = (known & (x[:, :_MOST_COLUMNS] == 1) for x in (labels, answers))
        if len(labels) < _FEWEST_ROWS or not true.any():
            return
        if fault := _other_count(true, given):
            checks.warn(fault)
        else:
            agreement.check_tags(true, given)

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """One more than a row's last label, or 0 if it has none."""
        return ((labels == 1) * np.arange(1, labels.shape[1] + 1, dtype="i4")).max(1)

    def answers_to(self, logits: Array) -> Array:
        return logits > 0.5 * self.sigmoid

    def agrees(self, answers: Array, labels: Array) -> Array:
        return ((answers == labels) | (labels == IGNORED)).all(1)

    def outcomes(self, columns: int) -> int:
        return 2

    def log_probabilities(
        self, logits: jax.Array, raw: jax.Array, stated: jax.Array | None
    ) -> jax.Array:
        if stated is None:
            return no_and_yes(logits)
        return jax.nn.log_sigmoid(stated - stated[..., ::-1])

    def as_logits(self, logs: Array) -> Array:
        return logs[..., 1] - logs[..., 0]

    def base_rates(self, labels: np.ndarray) -> np.ndarray:
        counts = np.stack([(labels == x).sum(0) + 0.5 for x in (0, 1)], 1)
        return (counts / counts.sum(1, keepdims=True)).astype(np.float32)

    def of_columns(self, probabilities: jax.Array) -> jax.Array:
        return probabilities[..., 1]

    def least_true(self, logs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return logs[..., 1].min(1, where=labels == 1, initial=0)

    def always_covered(self, labels: np.ndarray) -> np.ndarray:
        return (labels != 1).all(1)

    def widened(self, sets: jax.Array, logs: jax.Array, junk: jax.Array) -> jax.Array:
        """Where most rows have no label, empty sets alone would give the coverage."""
        return sets | (logs > math.log(0.5)) | junk[:, None]

    def tabulated(
        self, name: str, answers: Array, columns: int, class_names: np.ndarray
    ) -> Table:
        names = class_names.astype(str)
        listed = [" | ".join(names[row]) or _NONE for row in np.asarray(answers) == 1]
        return {name: np.array(listed, object)}

    def class_names(self, column_names: np.ndarray) -> np.ndarray:
        return np.append(column_names.astype(str), _NONE)

    def baselines(self, logits: Array, columns: int) -> Table:
        """The log-odds that every sigmoid is right, in the reports' column for it."""
        with np.errstate(all="ignore"):
            margins = np.abs(self.canonical(checks.as_float32(logits)))
            odds = logistic.joint_log_odds(margins.clip(max=2 * WIDEST_LOGIT))
        return {"softmax": np.where(np.isfinite(odds), odds, LOWEST)}

    def example(self, rows: int, seed: int) -> tuple[Activations, np.ndarray]:
        found, labels = synthetic.tags(rows, seed)
        if self.sigmoid:
            found = Activations(found.layers, 1 / (1 + np.exp(-found.logits)))
        return found, labels

    def other_units(self, offset: float, factor: float) -> tuple[Change, Change]:
        """None: a logit's sign is the answer."""
        return lambda logits: logits, lambda labels: labels


MULTI_LABEL = MultiLabel()


def _other_count(true: np.ndarray, given: np.ndarray) -> str:
    """What is amiss if the model gives far more labels than rows have, or none."""
    has, gets = true.sum(1), given.sum(1)
    many = gets.mean() > max(3 * has.mean(), true.shape[1] / 3)
    if not (many or (has.max() == 1 and np.mean(gets > 1) > 0.25) or not gets.any()):
        return ""
    return (
        f"The model gives a row {gets.mean():.3g} labels on average, and a row has "
        f"{has.mean():.3g}. A label counts as given where its logit is positive, so "
        "subtract any other threshold from the logits. If they have been through "
        "sigmoids, use LatentMultiLabel(sigmoid=True). If the model has one class for "
        f"each row, give class indices, with {IGNORED} for a row that has none."
    )
