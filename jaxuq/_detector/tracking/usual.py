"""The held-out errors' sizes, which later errors are measured in."""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector.calibration.targets import laplace_weights, on_side
from jaxuq._detector.tracking.stack import totals

_FLOOR = 0.3  # Under a scaled error's logarithm. Saved detectors depend on it.
_WINSORISED = 0.98
_POOLED_ROWS = 5  # That each cell borrows from all
_MOST_ROWS = 512  # That the sizes are regressed on
_LEAST_SIZE = 0.1  # Of the median
_LEAST_VARIANCE = 0.05


@saved_as("tracking.Usual")
class Usual(NamedTuple):
    """A *scaled error* is an error over its expected size, and near 1 on average.

    Attributes:
      units: `[cells, outputs]`, from the calibrated sizes to those expected sizes.
      span: `[outputs, 2]`, the least and the greatest prediction.
      slopes: `[outputs, 4]`, from `_distances` to the calibrated sizes.
      log_means: `[outputs, 2]`, of `log_sizes` below and above the prediction.
      log_variances: `[outputs]`, about those.
    """

    units: Array
    span: Array
    slopes: Array
    log_means: Array
    log_variances: Array

    def rough_sizes(self, predictions: Array, cell: Array) -> Array:
        """Expected sizes from the predictions alone, which a guard has at no cost."""
        sums = (_distances(predictions, self.span) * self.slopes[None]).sum(2)
        return self.units[cell] * sums


def log_sizes(scaled: np.ndarray) -> np.ndarray:
    """Logarithms that errors near zero cannot dominate."""
    return np.log(np.abs(scaled) + _FLOOR)


def _distances(predictions: Array, span: Array) -> Array:
    """A constant, and the distances from zero and from each end of the `span`."""
    xp, x = predictions.__array_namespace__(), predictions[..., None]
    return xp.concat([xp.ones_like(x), abs(x), abs(x - span[None])], axis=2)


def _units(ratios: np.ndarray, cell: np.ndarray, cells: int) -> np.ndarray:
    """Each cell's mean of one output's ratios, or 1 if those are all zero."""
    if not ratios.any():
        return np.ones(cells)
    ratios = ratios.clip(max=np.quantile(ratios[ratios > 0], _WINSORISED))
    sums, counts = totals(np.c_[ratios, np.ones(len(cell))], cell, cells).T
    return (sums + _POOLED_ROWS * ratios.mean()) / (counts + _POOLED_ROWS)


def _of_output(
    predictions: np.ndarray,
    errors: np.ndarray,
    sizes: np.ndarray,
    cell: np.ndarray,
    cells: int,
) -> tuple[np.ndarray, ...]:
    """The fields of `Usual`, from the rows that have this output's target."""
    if not len(errors):  # Its intervals are infinite, whatever these are.
        return np.ones(cells), np.zeros(2), np.eye(4)[0], np.zeros(2), np.ones(())
    ratios, span = errors / on_side(sizes, errors), np.quantile(predictions, [0, 1])
    units = _units(np.abs(ratios), cell, cells)

    some = slice(None, None, -(-len(errors) // _MOST_ROWS))
    terms = _distances(predictions[some, None], span[None]).repeat(2, axis=1)
    slopes = laplace_weights(np.asarray(terms), sizes[some].mean(1))
    slopes[0] += _LEAST_SIZE * np.median(sizes)

    logs, side = log_sizes(ratios / units[cell]), (errors > 0).astype(int)
    means = (np.bincount(side, logs, 2) + logs.mean()) / (
        np.bincount(side, None, 2) + 1
    )
    return units, span, slopes, means, np.var(logs - means[side]).clip(_LEAST_VARIANCE)


def fit(
    predictions: np.ndarray,
    errors: np.ndarray,
    sizes: np.ndarray,
    cell: np.ndarray,
    cells: int,
) -> Usual:
    """From held-out rows with these calibrated `sizes`. An error is NaN in a gap."""
    found = [
        _of_output(predictions[x, k], errors[x, k], sizes[x, k], cell[x], cells)
        for k, x in enumerate(~np.isnan(errors.T))
    ]
    units, *others = (np.array(x, np.float32) for x in zip(*found, strict=True))
    return Usual(np.ascontiguousarray(units.T), *others)
