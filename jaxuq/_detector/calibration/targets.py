"""Step 6, for a regressor: weights from some targets, and quantiles from the others."""

from typing import NamedTuple

import jax
import numpy as np

from jaxuq._core import checks
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector.calibration.cells import Cells, Pooling
from jaxuq._detector.calibration.held_out import HeldOut
from jaxuq._detector.calibration.split import Roles
from jaxuq._numerics import conformal
from jaxuq._numerics.conformal import Ranked

_MARGIN = 5e-5  # Keeps rounding from uncovering rows that tie.
_ROWS_FOR_95 = conformal.fewest_rows(0.95)
_STEPS = 60
_LEAST_ERROR = 1e-3  # Of the mean. With errors of zero the likelihood has no maximum.


@saved_as("calibration.ScaledErrors")
class ScaledErrors(NamedTuple):
    """What a regressor's held-out targets give. Infinities pad the shorter columns."""

    weights: Array  # [outputs, terms], of an error's expected size, from other rows
    each: Ranked  # Errors over that size. Every array has a last axis of outputs.
    joint: Ranked | None = None  # One column: the odds of a row's most of any total
    totals: Array | None = None  # [outputs], of those rows' scaled errors
    own_term: Array | None = None  # [1], which term is the model's `scale`, if any
    signed: Ranked | None = None


def laplace_weights(terms: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The weights, none negative, under which `terms @ weights` is the likeliest scale.

    The `errors` are taken for the sizes of Laplace draws, which tolerates outliers.
    Each multiplicative step raises the likelihood (Févotte and Idier, 2011). With no
    error to learn from, every weight is 1.
    """
    if not errors.any():
        return np.ones(terms.shape[1])
    errors = errors + _LEAST_ERROR * errors.mean()
    used, weights = terms.any(0), np.zeros(terms.shape[1])
    terms = terms[:, used].astype(np.float64)
    found = errors.mean() / terms.mean(0) / used.sum()
    for _ in range(_STEPS):
        inverse = 1 / (terms @ found)
        found *= np.sqrt((errors * inverse**2) @ terms / (inverse @ terms))
    weights[used] = found
    return weights


def _side_by_side(*columns: np.ndarray) -> np.ndarray:
    """Only columns of scores differ in length."""
    rows = max(map(len, columns))
    padded = (np.r_[x, np.full(rows - len(x), np.inf)].astype(x.dtype) for x in columns)
    return np.stack([*padded], 1)


def _ranked(scores: np.ndarray, used: np.ndarray, cells: Cells, fewest: int) -> Ranked:
    """The `used` scores of each column, pooled where a cell has under the `fewest`."""
    pools = [cells.pooling(cells.group[rows], fewest) for rows in used.T]

    def column(scores: np.ndarray, used: np.ndarray, pool: Pooling) -> Ranked:
        widened = (scores[used] * (1 + _MARGIN)).astype(np.float32)
        own = conformal.ranked(widened, cells.group[used], cells.size, np.asarray)
        return conformal.pooled(own, *pool) if has_pools else own

    has_pools = cells.size > 1 and any(x.small.any() for x in pools)
    return jax.tree.map(_side_by_side, *map(column, scores.T, used.T, pools))


def _joint_odds(scaled: np.ndarray, whole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's largest share of an output's total error, as odds, and those totals.

    Totals put the outputs on one footing. To be exchangeable with these rows, a new one
    would count in them. That could only lower these shares, and its own is at most `q`
    if its error is at most `q / (1 − q)` of the totals without it. So odds are kept.
    """
    totals = scaled.sum(0, where=whole & np.isfinite(scaled))
    shares = (scaled / np.where(totals > 0, totals, 1)).max(1, keepdims=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        return shares / (1 - shares).clip(0), totals.astype(np.float32)


def _warn_of_sparse(counts: np.ndarray) -> None:
    for k in np.flatnonzero(counts < _ROWS_FOR_95):
        if counts[k] < counts.max():
            return checks.warn(
                f"Output {k} has only {counts[k]} held-out targets, so its intervals "
                f"are infinite above a coverage of {counts[k]}/{counts[k] + 1}. Add "
                "rows that have it."
            )


def fit(
    held_out: HeldOut,
    roles: Roles,
    terms: np.ndarray,
    fewest: int,
) -> ScaledErrors:
    """Weighs the terms of the errors' scale, and ranks the other errors over it.

    Args:
      held_out: With errors.
      roles: Of its rows.
      terms: From `intervals.scale.terms`.
      fewest: Cells with fewer targets of an output pool them.
    """
    errors, cells = held_out.errors, held_out.cells
    assert errors is not None
    terms = np.where(errors[..., None] > 0, terms[:, :, 1], terms[:, :, 0])
    signs, errors = np.sign(errors), np.abs(errors)
    known, scored = (
        held_out.known & ~roles.searching[:, None],
        np.isfinite(terms).all(2),
    )
    tuning = roles.tuning & known & (terms.shape[2] > 1)  # One term needs no weight.
    weights = np.array(
        [
            laplace_weights(terms[chosen, k], errors[chosen, k])
            for k, chosen in enumerate((tuning & scored).T)
        ],
        np.float32,
    )
    # A row that cannot be scored has infinite ends, so is covered at any quantile.
    scaled = np.where(scored, errors / (terms * weights).sum(2), 0)
    used = known & ~tuning
    _warn_of_sparse(used.sum(0))
    whole = np.asarray(used.all(1, keepdims=True))
    odds, totals = _joint_odds(scaled, whole)
    return ScaledErrors(
        weights,
        _ranked(scaled, used, cells, fewest),
        _ranked(odds, whole, cells, fewest),
        totals,
        signed=_ranked(signs * scaled, used, cells, fewest),
    )
