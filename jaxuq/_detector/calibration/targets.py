"""Step 6, for a regressor: weights from some targets, and quantiles from the others."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxuq._core import checks
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector.calibration.cells import Cells, Pooling
from jaxuq._detector.calibration.held_out import HeldOut
from jaxuq._detector.calibration.split import Roles
from jaxuq._detector.intervals.estimates import Estimates
from jaxuq._numerics import conformal
from jaxuq._numerics.conformal import Ranked

MARGIN = 5e-5  # Keeps rounding from uncovering rows that tie.
_ROWS_FOR_95 = conformal.fewest_rows(0.95)
_STEPS = 100
_LEAST_ERROR = 1e-3  # Of the mean. With errors of zero the likelihood has no maximum.
_TO_90 = math.log(10)  # From Laplace's scale to the half-width of a 90% interval


@saved_as("calibration.ScaledErrors")
class ScaledErrors(NamedTuple):
    """What a regressor's held-out targets give. Infinities pad the shorter columns.

    A scaled error is the target less the prediction, over the expected size on that
    side. Every array of a `Ranked` has a last axis of columns.

    Attributes:
      weights: `[outputs, terms]`, of the expected sizes. Other rows set them.
      each: The absolute scaled errors of each output, plus a margin for rounding.
      joint: One column: the odds of a row's greatest share of any of the `totals`.
      totals: `[outputs]`, of the absolute scaled errors of rows with every target.
      own_term: `[1]`. Format 4 marked here that there was a `scale`.
      signed: As `each`, with their signs and no margin. Format 4 has none.
      joint_sides: As `joint`, in two columns: of the errors below, and of those above.
      limits: `[outputs, 2]`, which no training or held-out target has passed.
    """

    weights: Array
    each: Ranked
    joint: Ranked | None = None
    totals: Array | None = None
    own_term: Array | None = None
    signed: Ranked | None = None
    joint_sides: Ranked | None = None
    limits: Array | None = None


def on_side(sides: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Of `[*errors.shape, 2]`, the value for the side that each error is on."""
    return np.where(errors > 0, sides[..., 1], sides[..., 0])


def laplace_weights(terms: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The weights, none negative, that make `terms @ weights` the likeliest scales.

    The signed `errors` are taken for draws from a Laplace distribution, which tolerates
    outliers, with a scale for each side of the `terms`, `[n, 2, terms]`. Each
    multiplicative step raises the likelihood (Févotte and Idier, 2011).
    """
    used, weights = terms.any((0, 1)), np.zeros(terms.shape[2])
    terms = terms[..., used].astype(np.float64)
    own, both = on_side(terms.swapaxes(1, 2), errors[:, None]), terms.mean(1)
    sizes = np.abs(errors) + _LEAST_ERROR * np.abs(errors).mean()
    found = sizes.mean() / both.mean(0) / used.sum()
    for _ in range(_STEPS):
        found *= np.sqrt(sizes / (own @ found) ** 2 @ own / (1 / (both @ found) @ both))
    weights[used] = found
    return weights


def _weights(terms: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Those of a 90% interval, roughly. With no error to learn from, each is 1."""
    if not errors.any():
        return np.ones(terms.shape[2])
    return _TO_90 * laplace_weights(terms, errors)


def _side_by_side(*columns: np.ndarray) -> np.ndarray:
    """Only columns of scores differ in length."""
    rows = max(map(len, columns))
    padded = (np.r_[x, np.full(rows - len(x), np.inf)].astype(x.dtype) for x in columns)
    return np.stack([*padded], 1)


def _ranked(scores: np.ndarray, used: np.ndarray, cells: Cells, fewest: int) -> Ranked:
    """The `used` scores of each column, pooled where a cell has under the `fewest`."""
    pools = [cells.pooling(cells.group[rows], fewest) for rows in used.T]

    def column(scores: np.ndarray, used: np.ndarray, pool: Pooling) -> Ranked:
        chosen = scores[used].astype(np.float32)
        own = conformal.ranked(chosen, cells.group[used], cells.size, np.asarray)
        return conformal.pooled(own, *pool) if has_pools else own

    has_pools = cells.size > 1 and any(x.small.any() for x in pools)
    return jax.tree.map(_side_by_side, *map(column, scores.T, used.T, pools))


def _joint_odds(scaled: np.ndarray, whole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's largest share of an output's total error, as odds, and those totals.

    The three columns are of all its errors, of those below, and of those above.

    Totals put the outputs on one footing. To be exchangeable with these rows, a new one
    would count in them. That could only lower these shares, and its own is at most `q`
    if its error is at most `q / (1 − q)` of the totals without it. So odds are kept.
    """
    totals = np.abs(scaled).sum(0, where=whole & np.isfinite(scaled))
    signed = scaled / np.where(totals > 0, totals, 1)
    shares = np.stack([np.abs(signed), -signed, signed], 2).max(1, initial=0)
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


def unpassed(limits: Array | None, targets: Array) -> np.ndarray | None:
    """The `limits`, without those that one of the `targets` passes."""
    if limits is None:
        return None
    targets = targets.astype(np.float32)
    passed = np.stack([targets < limits[:, 0], targets > limits[:, 1]], 2).any(0)
    return np.where(passed, np.array([-np.inf, np.inf], np.float32), limits)


def fit(
    held_out: HeldOut, roles: Roles, expected: Estimates, fewest: int
) -> ScaledErrors:
    """Weighs the estimates of the errors' sizes, and ranks the other errors over them.

    Args:
      held_out: With errors.
      roles: Of its rows.
      expected: For those rows, in NumPy.
      fewest: Cells with fewer targets of an output pool them.
    """
    errors, cells, terms = held_out.errors, held_out.cells, np.asarray(expected.terms)
    assert errors is not None
    known = held_out.known & ~roles.searching[:, None]
    scored = np.isfinite(terms).all((2, 3))
    tuning = roles.tuning & known & (terms.shape[3] > 1)  # One term needs no weight.
    chosen = enumerate((tuning & scored).T)
    weights = np.array([_weights(terms[x, k], errors[x, k]) for k, x in chosen], "f4")

    # A row that cannot be scored has infinite ends, so is covered at any quantile.
    sizes = on_side(np.asarray(expected.sizes(weights)), errors)
    scaled, used = np.where(scored, errors / sizes, 0), known & ~tuning
    _warn_of_sparse(used.sum(0))
    whole = np.asarray(used.all(1, keepdims=True))
    odds, totals = _joint_odds(scaled, whole)
    odds *= 1 + MARGIN
    return ScaledErrors(
        weights,
        _ranked(np.abs(scaled) * (1 + MARGIN), used, cells, fewest),
        _ranked(odds[:, :1], whole, cells, fewest),
        totals,
        signed=_ranked(scaled, used, cells, fewest),
        joint_sides=_ranked(odds[:, 1:], whole.repeat(2, 1), cells, fewest),
        limits=unpassed(expected.limits, expected.predictions + errors),
    )
