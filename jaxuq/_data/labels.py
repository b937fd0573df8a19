"""Which positions are real, and their labels as the kind of output has checked them."""

import sys
from typing import Any, NamedTuple

import numpy as np

from jaxuq._core.checks import IGNORED, OTHER, is_real
from jaxuq._core.positions import flattened
from jaxuq._core.sharding import to_host
from jaxuq._core.types import Array, InputError
from jaxuq._kinds import Output


class Real(NamedTuple):
    """The positions that are not padding, and whose label is known."""

    flat: np.ndarray  # [rows], their indices among all positions
    numbering: np.ndarray  # [rows, axes], for messages
    labels: np.ndarray | None  # Checked
    given_labels: np.ndarray | None  # In the form and precision that they came in
    others: np.ndarray = np.zeros(0, int)  # The indices of those marked `OTHER`


def with_missing(labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """The labels on the host, and which are masked or pandas' `NA`. Those become 0."""
    if isinstance(labels, np.ma.MaskedArray):
        return to_host(labels.filled(0)), np.ma.getmaskarray(labels)
    if hasattr(labels, "isna") and np.asarray(labels.isna()).any():
        # NaN is not among them: it may come from a fault, and is left to the kind.
        boxed, absent = np.asarray(labels.astype(object)), sys.modules["pandas"].NA
        missing = np.array([x is absent for x in boxed.flat]).reshape(boxed.shape)
        return to_host(np.where(missing, 0, boxed)), missing
    labels = to_host(labels)
    return labels, np.zeros(labels.shape, bool)


def real_positions(
    shape: tuple[int, ...],
    columns: int,
    mask: Array | None,
    labels: Array | None,
    output: Output,
    first_row: int = 0,
    *,
    others: bool = False,
) -> Real:
    """Finds the real positions of logits `[*shape, columns]`, on the host.

    With `others`, those marked `OTHER` are set apart. Otherwise that is a bad label.
    """
    marked = np.zeros(0, int)
    keep = (np.ones(shape, bool) if mask is None else to_host(mask) != 0).ravel()
    if labels is not None:
        labels, missing = with_missing(labels)
        if labels.shape[: len(shape)] != shape:
            if len(shape) == 1:
                output.labels(labels, shape[0], columns)  # Says which shapes it takes.
            raise InputError(
                f"Labels have shape {labels.shape}, but the activations have positions "
                f"{list(shape)}. Give one for each position, or {IGNORED} for none."
            )
        labels, missing = flattened((labels, missing), shape)
        of_row = tuple(range(1, missing.ndim))
        if output.gaps and is_real(labels.dtype):
            labels = np.where(missing, np.nan, labels) if missing.any() else labels
            keep &= ~np.isnan(labels).all(of_row)
        else:
            keep &= ~missing.any(of_row)
        if output.ignores and labels.size:
            keep &= (labels != IGNORED).any(of_row)
            marked = np.flatnonzero(others & keep & (labels == OTHER).any(of_row))
            keep[marked] = False
    flat = np.flatnonzero(keep)
    index = np.stack(np.unravel_index(flat, shape), 1)
    index[:, 0] += first_row
    if labels is None:
        return Real(flat, index, None, None)
    labels = labels[flat]
    if not len(flat) and labels.ndim == 1 and (output.has_parts or output.gaps):
        labels = labels.reshape(0, columns)  # No row is left to show their shape.
    checked = output.labels(labels, len(flat), columns, index)
    return Real(flat, index, checked, labels, marked)
