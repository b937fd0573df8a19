"""Moves the centre of each interval, and changes its size, by the latest targets.

The experts of the `Memory` regress each output's residuals, and the logarithms of its
errors' sizes. A `Stack` for each of the two weighs what the experts said of a row
before they had its target. `centres` and `sizes` take NumPy's arrays or JAX's.

The constants were chosen on other series, and on rows before the stream study's begin.
"""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector.calibration.targets import on_side
from jaxuq._detector.feedback import memory
from jaxuq._detector.feedback.memory import EXPERTS, Memory
from jaxuq._detector.tracking import stack
from jaxuq._detector.tracking.stack import Stack, totals
from jaxuq._detector.tracking.usual import Usual, log_sizes
from jaxuq._numerics.newton import Prior

_WIDEST_LOG = 20  # Of the factor on a size. Saved detectors are scored with this.

_CODE_AXES, _CODE_LENGTH = 16, 0.85
_SHIFTS = Prior(np.full(EXPERTS, 1 / EXPERTS), np.full(EXPERTS, 10.0))
_SIZES = Prior(np.r_[_SHIFTS.mean, [0] * 4], np.r_[_SHIFTS.precisions, [5] * 4])
_SHIFTS_HALF_LIFE, _SIZES_HALF_LIFE, _SURPRISE_HORIZON = 1000, 300, 32  # In targets
# Scaled errors are cut to these for the memory, where one row can sway its neighbours,
# and for the stack of sizes, which must follow a sudden change.
_OUTLIER, _WILD = 4, 30
_GAUSSIAN_VARIANCE, _DEGREES = np.pi / 2, 3  # Of scaled errors, and of their tails
_MOST_DEVIATIONS, _SURPRISING = 3, 4  # Of one target, and of the latest ones together


@saved_as("tracking.Learner")
class Learner(NamedTuple):
    usual: Usual
    codes: Array  # [cells, axes], which set the cells apart in the memory's space
    memory: Memory  # A column for each output's residual, then one for each size
    shifts: Stack
    log_factors: Stack
    surprise: Array  # [2, cells, outputs], a fading sum of deviations, and its variance

    def placed(self, points: Array, cell: Array) -> Array:
        """In the memory's space."""
        return points.__array_namespace__().concat([points, self.codes[cell]], axis=1)


@saved_as("tracking.Evidence")
class Evidence(NamedTuple):
    """What is known of some rows before their targets."""

    cell: Array  # [n]
    points: Array  # [n, dimensions]
    predictions: Array  # [n, outputs], the model's
    experts: Array  # From `Memory.predict`
    sizes: Array | None = None  # [n, outputs, 2], as calibrated


def started(usual: Usual, dimensions: int) -> Learner:
    """One that changes nothing."""
    cells, outputs = usual.units.shape
    codes = np.eye(cells)[:, : cells * (cells > 1)]
    if cells > _CODE_AXES:
        codes = np.random.default_rng(0).normal(size=(cells, _CODE_AXES))
        codes /= np.linalg.norm(codes, axis=1, keepdims=True)
    return Learner(
        usual,
        (_CODE_LENGTH * codes).astype(np.float32),
        memory.empty(dimensions + codes.shape[1], 2 * outputs),
        stack.empty(cells, outputs, _SHIFTS),
        stack.empty(cells, outputs, _SIZES),
        np.zeros((2, cells, outputs), np.float32),
    )


def _shift_inputs(usual: Usual, rows: Evidence) -> Array:
    """The residual that each expert predicts, `[n, outputs, EXPERTS]`."""
    residuals = rows.experts[..., : len(usual.span)].swapaxes(1, 2)
    return residuals * usual.rough_sizes(rows.predictions, rows.cell)[..., None]


def _size_inputs(usual: Usual, rows: Evidence) -> Array:
    """For each side, `[n, outputs, 2, inputs]`.

    After the experts come a constant, the side, and two that can undo the calibrated
    size: how far it is from the rough one, and how far it leans to this side.
    """
    assert rows.sizes is not None
    xp, rough = rows.sizes.__array_namespace__(), usual.rough_sizes
    logs = xp.log(rows.sizes * usual.units[rows.cell][..., None])
    mean = logs.mean(2, keepdims=True)
    inputs = (
        *xp.unstack(rows.experts[..., len(usual.span) :, None], axis=1),
        xp.ones_like(logs),
        np.array([[[-1, 1]]], np.float32),
        mean - xp.log(rough(rows.predictions, rows.cell))[..., None],
        logs - mean,
    )
    return xp.stack([xp.broadcast_to(x, logs.shape) for x in inputs], axis=3)


def _log_factors(learner: Learner, rows: Evidence) -> Array:
    coefficients = learner.log_factors.coefficients[rows.cell][:, :, None]
    found = (_size_inputs(learner.usual, rows) * coefficients).sum(3)
    return found.clip(-_WIDEST_LOG, _WIDEST_LOG)


def centres(learner: Learner, rows: Evidence) -> Array:
    """The corrected predictions, `[n, outputs]`."""
    coefficients = learner.shifts.coefficients[rows.cell]
    return rows.predictions + (_shift_inputs(learner.usual, rows) * coefficients).sum(2)


def sizes(learner: Learner, rows: Evidence) -> Array:
    """Each error's expected size below and above its centre, `[n, outputs, 2]`."""
    assert rows.sizes is not None
    factors = rows.sizes.__array_namespace__().exp(_log_factors(learner, rows))
    return rows.sizes * learner.usual.units[rows.cell][..., None] * factors


def _surprised(
    before: Array, deviations: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The new `Learner.surprise`, and by how many standard deviations it was too large.

    That excess is taken off it, so that it counts once.
    """
    fading = np.exp(-counts / _SURPRISE_HORIZON)
    total, variance = fading * before[0] + deviations, fading**2 * before[1] + counts
    spread = np.sqrt(variance).clip(1)
    kept = total.clip(-_SURPRISING * spread, _SURPRISING * spread)
    return np.array([kept, variance], np.float32), np.abs(total - kept) / spread


def _errors(learner: Learner, rows: Evidence, targets: np.ndarray) -> np.ndarray:
    """From the centres, or 0 in a gap."""
    return np.nan_to_num(targets.astype(float) - np.asarray(centres(learner, rows)))


def taught(
    learner: Learner, rows: Evidence, targets: np.ndarray, weights: np.ndarray
) -> tuple[Learner, np.ndarray]:
    """With its stacks refitted, and the memory's targets for these rows.

    The `targets` are NaN in a gap. When errors suddenly change in size, the stack of
    sizes forgets the rows before, since waiting for them to fade costs many misses.
    """
    usual, cell, known = learner.usual, np.asarray(rows.cell), ~np.isnan(targets)
    weights, counts = known * weights[:, None], totals(known, cell, len(usual.units))
    size = np.asarray(sizes(learner, rows), float)
    residuals = np.nan_to_num(targets.astype(float) - np.asarray(rows.predictions))

    # One step towards the likeliest shift, if errors have Student's distribution
    errors = _errors(learner, rows, targets)
    variances = _GAUSSIAN_VARIANCE * size.prod(2) + errors**2 / _DEGREES
    inputs = np.asarray(_shift_inputs(usual, rows), float)
    lesson = cell, inputs, residuals, weights / variances
    kept = 0.5 ** (counts / _SHIFTS_HALF_LIFE)
    learner = learner._replace(
        shifts=stack.taught(learner.shifts, _SHIFTS, kept, *lesson)
    )

    # And one towards the factor under which the errors left are as the held-out ones
    errors = _errors(learner, rows, targets)
    own_size = on_side(size, errors)
    log_factor = on_side(np.asarray(_log_factors(learner, rows)), errors)
    means = on_side(np.asarray(usual.log_means)[None], errors)
    cut, wild = ((errors / own_size).clip(-x, x) for x in (_OUTLIER, _WILD))
    deviations = (log_sizes(wild) - means) / np.sqrt(usual.log_variances)
    deviations = known * deviations.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
    deviations = totals(deviations, cell, len(counts))
    surprise, excess = _surprised(learner.surprise, deviations, counts)
    sides = np.asarray(_size_inputs(usual, rows), float).swapaxes(2, 3)
    inputs, logs = (
        on_side(sides, errors[..., None]),
        log_factor + log_sizes(wild) - means,
    )
    lesson = cell, inputs, logs, weights / np.asarray(usual.log_variances)
    kept = 0.5 ** (counts / _SIZES_HALF_LIFE) * np.exp(-excess / 2)
    log_factors = stack.taught(learner.log_factors, _SIZES, kept, *lesson)

    shift = np.asarray(centres(learner, rows) - rows.predictions)
    residuals = (shift + cut * own_size) / usual.rough_sizes(rows.predictions, cell)
    columns = np.c_[residuals, log_factor + log_sizes(cut) - means]
    learner = learner._replace(log_factors=log_factors, surprise=surprise)
    return learner, np.where(np.tile(known, 2), columns, np.nan)
