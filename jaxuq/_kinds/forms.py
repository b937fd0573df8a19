"""Checks on the form of a classifier's output: logits, or what a softmax left."""

from typing import Literal

import jax
import numpy as np

from jaxuq._core import checks, outputs, padding
from jaxuq._core.types import Array, InputError

LogitsNeed = Literal["nothing", "order", "differences", "values"]

_FEWEST_ROWS = 8  # Fewer may have a form by chance.
_HEAD = 16  # The rows of a batch that are looked at.
_FORMS = "probabilities", "log-probabilities", "zeros and ones", "logits"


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


def _form(forms: Array) -> np.ndarray:
    """The index in `_FORMS` of each row of `outputs.forms`."""
    probabilities, logs, binary = np.asarray(forms).T
    return np.select([binary, probabilities, logs], [2, 0, 1], 3)


def first_rows(logits: Array, mask: Array | None, count: int = _HEAD) -> np.ndarray:
    """The real ones among the first few, of arrays that are `padding.is_local`."""
    given = logits, mask
    head = padding.rearrange(lambda xs: jax.tree.map(lambda x: x[:count], xs), given)
    x = checks.as_float32(head[0])
    return x if mask is None else x[np.asarray(head[1]) != 0]


def check_same_form(shared: Array, logits: Array, mask: Array | None) -> None:
    """Warns if the first rows lack the form that the fitted rows `shared`."""
    given = logits, mask
    if not (logits.shape[1] and padding.is_local((shared, given))):
        return
    if len(logits) < _FEWEST_ROWS:
        return
    x = first_rows(logits, mask)
    with np.errstate(all="ignore"):
        fitted, found = _form(shared), _form(outputs.forms(x))
    telling = np.isfinite(x.max(1)) & (found != 2)
    x, found = x[telling], found[telling]
    if len(set(x.max(1))) < _FEWEST_ROWS or fitted == 2 or (found == fitted).any():
        return
    # A lone logit may stay near zero by chance, but a sigmoid's output spreads out.
    if x.shape[1] > 1 or (not found.any() and np.ptp(x) > 0.5):
        checks.warn(
            f"The detector was fitted on {_FORMS[fitted]}, but these rows have "
            f"{_FORMS[found[0]]}, which it may misread. Give `logits` in the same form "
            "everywhere, or fit again."
        )
