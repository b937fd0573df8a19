"""A calibrated detector from one set of rows."""

import dataclasses
import warnings

import jax
import numpy as np

from jaxuq._core import checks, positions
from jaxuq._core.groups import Groups
from jaxuq._core.sharding import check_on_host, to_host
from jaxuq._core.types import Activations, Array, FewRowsWarning
from jaxuq._data import copies
from jaxuq._detector.calibration import calibrate, check_goal
from jaxuq._detector.detector import Detector
from jaxuq._detector.fitting import fit
from jaxuq._methods import Method
from jaxuq._methods.defaults import method_for

_COMMON = 5  # An input is common if it has so many times the usual number of copies.


def _keys(rows: Activations, real: np.ndarray) -> np.ndarray:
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


def _halves(activations: Activations, any_rank: bool) -> list[Activations]:
    """The same arrays under two masks, so that messages still count the user's rows."""
    given = checks.conform(activations, checks.signature_of(activations, any_rank))
    shape, rows = given.logits.shape[:-1], jax.tree.map(to_host, given)
    real = np.ones(shape, bool) if rows.mask is None else rows.mask != 0
    distinct, original = np.unique(_keys(rows, real), return_inverse=True)
    first = copies.chosen(distinct, len(distinct) // 2)[original]
    first = np.expand_dims(first, tuple(range(1, len(shape))))
    return [dataclasses.replace(activations, mask=real & x) for x in (first, ~first)]


def fit_and_calibrate(
    activations: Activations,
    labels: Array | None,
    method: Method | None = None,
    *,
    keep: float | None = None,
    per_class: bool = False,
    groups: Groups = None,
    scale: Array | None = None,
    max_error: float | None = None,
    confidence: float | None = None,
) -> Detector:
    """Calls `fit` on a random half of the inputs, and `calibrate` on the others.

    It is for a model whose training set you lack, and which has seen none of these
    rows. Copies of an input, and all its positions, stay on one side, unless it is far
    commoner than the others. The same rows give the same halves in any order. The
    arguments are those of the two functions.
    """
    check_on_host("fit_and_calibrate", activations, labels, scale)
    goal = check_goal(keep, labels is not None, max_error, confidence)
    method = method or method_for(activations, labels)  # A half may be one-hot.
    train, held_out = _halves(activations, method.output.any_rank)
    # The fit's own threshold is about to be replaced.
    with warnings.catch_warnings(action="ignore", category=FewRowsWarning):
        detector = fit(train, labels, method)
    return calibrate(
        detector,
        held_out,
        labels=labels,
        per_class=per_class,
        groups=groups,
        scale=scale,
        **goal,
    )
