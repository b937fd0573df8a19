"""Step 2: gives each held-out row its role. Nothing else splits rows.

A row's values have a say only through its fingerprint, and its label has none. So the
rows of each role are independent draws, in whatever order they came.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxuq._core import checks, positions
from jaxuq._core.naming import saved_as
from jaxuq._core.sharding import to_host
from jaxuq._core.types import Activations, Array, InputError, PyTree
from jaxuq._data import copies
from jaxuq._detector.calibration import quantiles
from jaxuq._detector.calibration.cells import label_weights
from jaxuq._detector.calibration.held_out import HeldOut
from jaxuq._detector.calibration.request import Request
from jaxuq._methods import Method
from jaxuq._numerics import conformal

_FEWEST_TUNING_LABELS = 30
_FEWEST_LEFT = 100  # Enough for a monitor, and for sets that cover 0.99.
_SLACK = 16  # Times the fewest rows for a goal, as errors or small groups need more.
_TARGETS_SHARE, _MOST_TUNING_TARGETS = 0.25, 1024
# With fewer, weights of 1 do as well. But a model's own scale is in no known units.
_FEWEST_TUNING_TARGETS, _FEWEST_FOR_SCALE = 25, 7
_ROWS_FOR_95, _ROWS_FOR_99 = map(conformal.fewest_rows, (0.95, 0.99))
_COMMON = 5  # An input is common if it has so many times the usual number of copies.


@saved_as("calibration.Sizes")
class Sizes(NamedTuple):
    """Of the rows that the thresholds rest on."""

    labelled: Array  # [1], the effective number of their labels
    inputs: Array | None = None  # [1], that they came from, if any gave several


class Roles(NamedTuple):
    """Masks of the held-out rows. Those with neither role calibrate.

    Attributes:
      searching: They helped `adapt` to find clusters, `[n]`.
      tuning: They set weights, in the shape of `HeldOut.known`.
    """

    searching: np.ndarray
    tuning: np.ndarray

    @property
    def calibrating(self) -> np.ndarray:
        """In the shape of `tuning`."""
        return ~self.searching[:, None] & ~self.tuning


class _Quota(NamedTuple):
    """Of the labels in each column of `HeldOut.known`."""

    wanted: np.ndarray  # For tuning, from all groups together
    fewest: int  # Fewer are not worth taking
    left: tuple[int, ...]  # A group keeps the most of these that it has, or else all


def searching(keys: np.ndarray) -> np.ndarray:
    """The half of the held-out rows that may help to find clusters.

    A row's own values decide it, so the same row is in the same half every week.
    """
    return copies.tossed(keys)


def _for_labels(
    method: Method, state: PyTree, labels: int, request: Request, cells: int
) -> _Quota:
    """Within each predicted class, the rows left would not be independent draws."""
    wanted = 0 if request.per_class else method.rows_to_tune(state, labels)
    slack = 1 if request.max_error is None and cells == 1 else _SLACK
    left = max(slack * quantiles.fewest_rows(request, cells), _FEWEST_LEFT)
    return _Quota(np.array([wanted]), _FEWEST_TUNING_LABELS, (left,))


def _for_targets(targets: np.ndarray, request: Request) -> _Quota:
    """Groups keep a coverage of 0.95 and, with no `scale` to weigh, one of 0.99."""
    wanted = np.minimum(_TARGETS_SHARE * targets, _MOST_TUNING_TARGETS)
    if request.has_own_spread:
        return _Quota(wanted, _FEWEST_FOR_SCALE, (_ROWS_FOR_95,))
    return _Quota(wanted, _FEWEST_TUNING_TARGETS, (_ROWS_FOR_95, _ROWS_FOR_99))


def _tuning(
    known: np.ndarray, order: np.ndarray, group: np.ndarray, quota: _Quota
) -> np.ndarray:
    """In each group, the first rows in `order`, for as long as it can spare labels.

    Rows with no label go with them, or those left would have too few labelled ones.
    Groups that are of use only in a pool count as one.
    """
    pooled = np.bincount(group)[group] < _ROWS_FOR_95
    _, group = np.unique(np.where(pooled, -1, group), return_inverse=True)
    places, tuning = np.where(known, order[:, None], np.inf), np.zeros_like(known)
    for rows in conformal.members(order, group, 1):
        count = known[rows].sum(0)
        left = np.max([x * (count >= x) for x in quota.left], 0)
        share = quota.wanted * count // known.sum(0).clip(1)
        spare = np.minimum(share, count - left).astype(int) * (left > 0)
        first_left = np.take_along_axis(np.sort(places[rows], 0), spare[None], 0)
        tuning[rows] = (order[rows, None] < first_left) & (spare > 0)
    return tuning & (np.sum(tuning & known, 0) >= quota.fewest)


def roles(
    held_out: HeldOut,
    request: Request,
    method: Method,
    state: PyTree,
    spent: Array | None,
    has_marks: bool,
) -> Roles:
    """The roles. `spent` has the keys of the rows that `adapt` has learnt from.

    The same half helps to learn from any rows that are marked `OTHER`.
    """
    searched = searching(held_out.keys)
    is_spent = spent is not None and np.isin(held_out.keys[searched], spent).any()
    searched &= is_spent or has_marks
    rest, tuning = ~searched, np.zeros_like(held_out.known)
    known, keys, cells = held_out.known[rest], held_out.keys[rest], held_out.cells
    if held_out.known.any() and not known.any():
        raise InputError(
            "Every label is among the half of the held-out rows that found the "
            "clusters or learnt OTHER, so none is left to calibrate on. "
            "Label more rows."
        )
    if not known.any():
        return Roles(searched, tuning)
    if held_out.errors is None:
        quota = _for_labels(method, state, int(known.sum()), request, cells.size)
        order = copies.shuffled(keys)
    else:  # The positions of an input all tune, or none do.
        quota = _for_targets(known.sum(0), request)
        _, first, of_rows = np.unique(held_out.inputs[rest], True, True)
        order = copies.shuffled(keys[first])[of_rows]
    tuning[rest] = _tuning(known, order, cells.group[rest], quota)
    return Roles(searched, tuning)


def sizes(held_out: HeldOut, rows: np.ndarray, cell: np.ndarray) -> Sizes:
    """Of these `rows`, a mask, which are each in that `cell`."""
    inputs = len(np.unique(held_out.inputs))
    counts = label_weights(cell, held_out.labelled[rows]).sum().round(), inputs
    found = Sizes(*np.array(counts, np.int32)[:, None])
    return found if inputs < len(rows) else found._replace(inputs=None)


def _input_keys(rows: Activations, real: np.ndarray) -> np.ndarray:
    """A key for each input, which it shares with the copies that must stay with it."""
    masked = dataclasses.replace(rows, mask=real)
    found = copies.keys(positions.flattened(masked, real.shape))
    found, axes = found.reshape(real.shape), tuple(range(1, real.ndim))
    keys = found.sum(axes, np.int64, where=real)
    _, original, counts = np.unique(keys, return_inverse=True, return_counts=True)
    # Inputs that agree only in round numbers are no copies. Nor are those of a common
    # input, which is as common in new traffic, so that both halves need it.
    plain = np.all(found >= copies.PLAIN, axes, where=real)
    usual = np.median(counts) if len(counts) > 2 else 1
    alone = plain | (counts[original] >= _COMMON * usual)
    return keys + (copies.repeats(keys) * alone << 40)


def halves(activations: Activations, any_rank: bool) -> list[Activations]:
    """Rows to fit on and to hold out, as two masks, so messages count all rows."""
    given = checks.conform(activations, checks.signature_of(activations, any_rank))
    shape, rows = given.logits.shape[:-1], jax.tree.map(to_host, given)
    real = np.ones(shape, bool) if rows.mask is None else rows.mask != 0
    distinct, original = np.unique(_input_keys(rows, real), return_inverse=True)
    first = copies.chosen(distinct, len(distinct) // 2)[original]
    first = np.expand_dims(first, tuple(range(1, len(shape))))
    return [dataclasses.replace(activations, mask=real & x) for x in (first, ~first)]
