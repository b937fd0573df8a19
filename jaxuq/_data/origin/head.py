"""A model's output layer, recovered from its rows, to detect a change of weights.

The outputs are an affine function of the last hidden layer. No change of the inputs
alters that function, and training does. All of this runs on the host, in NumPy.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy import linalg

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._data.origin.links import is_behind_link

WIDEST = 8192  # The Gram matrix of a wider layer costs too much.
_WIDE, _SCREENED_ROWS = 1024, 384  # Of wider layers only the likeliest is solved.
_COLUMNS, _DRAWS = 64, 16
_FEWEST_ROWS, _VALIDATION_ROWS = 32, 128
_BFLOAT16, _FLOAT16, _FLOAT32 = 2.0**-8, 2.0**-11, 2.0**-13  # The last is only a ridge.
_ROUNDING = 0.0025  # The standard deviation of two roundings to bfloat16.
_EXACT = 0.01  # A smaller misfit is float32's own.
_LENGTH_RATIO = 10  # Rows that are so much longer or shorter than usual are not judged.


@saved_as("identity.Head")
class Head(NamedTuple):
    """Some columns of the outputs as an affine function of one layer."""

    columns: Array  # [k], indices into the outputs
    mean: Array  # [width], of the layer
    weights: Array  # [width, k]
    intercept: Array  # [k], the outputs at the mean
    weight_errors: Array  # [width, draws], from the distribution of their error
    noise: Array  # [1], the standard deviation of a training row's residual
    length: Array  # [1], the root mean square of the rows' norms
    outputs: Array | None = None  # [1], how many the model has


def sampled_columns(outputs: int) -> np.ndarray:
    """All of a few columns, or one at random from each stretch of a vocabulary."""
    edges = np.linspace(0, outputs, min(outputs, _COLUMNS) + 1).astype(int)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def rows_needed(width: int) -> int:
    """How many training rows determine the head of a layer this wide."""
    return width + min(4 * width, 768) + 2 * _VALIDATION_ROWS


def roundoff(x: np.ndarray) -> float:
    """The unit roundoff of the narrowest type that holds these float32 values."""
    unmasked = x[np.abs(x) < 1e8]
    bits = np.bitwise_or.reduce(unmasked.view(np.uint32), initial=0)
    if not bits & 0xFFFF:
        return _BFLOAT16
    return _FLOAT32 if bits & 0x1FFF else _FLOAT16


def _rms(x: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(x).mean(-1))


def _magnitude(head: Head, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For each row, the size of the terms that are rounded on the way to an output."""
    bias = head.intercept - head.mean @ head.weights
    products = np.square(x) @ np.square(head.weights).mean(1)
    return np.sqrt(products + np.square(bias).mean() + np.square(y).mean(1))


def _solved(
    x: np.ndarray, y: np.ndarray, columns: np.ndarray, unit: float
) -> tuple[Head, float]:
    """Ridge regression, and its validation error over the most that rounding explains.

    The ridge is the layer's rounding noise. In directions where the rows vary less,
    such as a unit that is always zero, a weight's error is as large as a usual weight.
    """
    aside = min(_VALIDATION_ROWS, len(x) // 4)
    (new_x, x), (new_y, y) = (np.split(z.astype(float), [aside]) for z in (x, y))
    mean, intercept = x.mean(0), y.mean(0)
    x, y = x - mean, y - intercept
    gram = x.T @ x
    variances = gram.diagonal() / len(x)
    squares = variances + np.square(mean)
    ridge = len(x) * unit**2 * (squares + np.median(squares[squares > 0]) / 100)
    gram[np.diag_indices_from(gram)] += ridge
    factor = linalg.cho_factor(gram.T, overwrite_a=True, check_finite=False)
    weights = linalg.cho_solve(factor, x.T @ y, check_finite=False)
    length = np.sqrt(squares.sum(keepdims=True))

    residuals = _rms(new_y - intercept - (new_x - mean) @ weights)
    noise, random = np.median(residuals), np.random.default_rng(0)
    usual_weight = _rms(weights[variances > 0].ravel())
    bias = usual_weight * ridge[:, None] * random.normal(size=(len(mean), _DRAWS))
    scatter = noise * x.T @ random.normal(size=(len(x), _DRAWS))
    errors = linalg.cho_solve(factor, bias + scatter, check_finite=False)
    head = Head(columns, mean, weights, intercept, errors, np.array([noise]), length)
    explained = np.minimum(1.5 * _magnitude(head, new_x, new_y), 8 * _rms(y.ravel()))
    misfit = np.median(residuals / explained) / max(unit, _FLOAT16)
    return head, float(misfit)


def _screening_error(x: np.ndarray, y: np.ndarray) -> float:
    """The leave-one-out error of a linear fit to a few rows, from their Gram matrix."""
    x, y = (z[:_SCREENED_ROWS].astype(np.float64) for z in (x, y))
    x, y = x - x.mean(0), y - y.mean(0)
    kernel = x @ x.T
    ridge = 1e-6 * kernel.diagonal().mean() * np.eye(len(x))
    inverse = np.linalg.inv(kernel + kernel.diagonal().mean() + ridge)
    return float(np.median(_rms(inverse @ y) / inverse.diagonal()))


def _candidates(
    layers: Mapping[str, np.ndarray], outputs: np.ndarray, centre: bool
) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
    """Each layer that a head may read: its name, rows, outputs and their columns."""
    visible = np.isfinite(outputs)
    columns = np.argsort(-visible.sum(0), kind="stable")
    while len(columns) > 2 and visible[:, columns].all(1).mean() < 0.75:
        columns = columns[:-1]
    rows = np.flatnonzero(visible[:, columns].all(1))
    # Copies would let a fit that only interpolates pass its validation.
    rows = rows[np.sort(np.unique(outputs[rows][:, columns], True, axis=0)[1])]
    y = outputs[rows][:, columns]
    y = y - y.mean(1, keepdims=True) if centre else y
    if len(y) < _FEWEST_ROWS or not np.ptp(y, axis=0).any():
        return
    layers = {name: x[rows] for name, x in layers.items()}
    layers = {name: x for name, x in layers.items() if (x != x[0]).any()}
    wide = [name for name, x in layers.items() if x.shape[1] > _WIDE]
    if len(wide) > 1:
        wide.sort(key=lambda name: _screening_error(layers[name], y))
    for name in sorted(layers.keys() - wide[1:]):
        x = layers[name][: rows_needed(layers[name].shape[1])]
        yield name, x, y[: len(x)], columns


def find(
    layers: Mapping[str, np.ndarray], outputs: np.ndarray, unit: float, centre: bool
) -> dict[str, Head]:
    """The layer of which the outputs are an affine function, if any, with its head.

    Args:
      layers: Random training rows, in float32.
      outputs: Some columns of theirs, with NaN for those that are masked.
      unit: The `roundoff` of the outputs.
      centre: Whether only the differences between a row's outputs count.
    """
    found, least = {}, 1.0
    coarse = []
    for name, x, y, columns in _candidates(layers, outputs, centre):
        coarsest = max(unit, roundoff(x[:_FEWEST_ROWS]))
        head, misfit = _solved(x, y, columns, coarsest)
        if misfit < least:
            # A slight curve, as of capped logits, grows with the outputs of new rows.
            is_inexact = coarsest == _FLOAT32 and misfit > _EXACT
            if not (is_inexact and is_behind_link(x, y)):
                found, least = {name: head}, misfit
        elif coarsest < _BFLOAT16 and misfit < _BFLOAT16 / _FLOAT16:
            coarse.append((name, x, y, columns))
    # A TPU multiplies in bfloat16 and returns float32, whose bits do not show it.
    for name, x, y, columns in [] if found else coarse:
        head, misfit = _solved(x, y, columns, _BFLOAT16)
        if misfit < least and not is_behind_link(x, y):
            found, least = {name: head}, misfit
    return found


def behind_link(
    layers: Mapping[str, np.ndarray], outputs: np.ndarray, centre: bool
) -> str | None:
    """The layer that a head reads which is not affine, if any. See `find`."""
    candidates = _candidates(layers, outputs, centre)
    return next((name for name, x, y, _ in candidates if is_behind_link(x, y)), None)


def misfits(
    head: Head, x: Array, outputs: np.ndarray, centre: bool, least_size: float
) -> np.ndarray:
    """Each row's residual, over what half precision and the fit's own error explain.

    Rows that are masked, clipped, not finite, or of an unusual length get NaN.

    Args:
      head: From `find`.
      x: Rows of its layer.
      outputs: The head's `columns`, with NaN for those that are masked.
      centre: As for `find`, which need not have had it.
      least_size: Outputs are rounded at least as coarsely as a number of this size.
    """
    x, y = (np.asarray(z, np.float64) for z in (x, outputs))
    values, counts = np.unique(y[np.isfinite(y)], return_counts=True)
    if len(values) < 2:
        return np.full(len(y), np.nan)
    ends = [0, -1]  # Outputs tie there if they are clipped, or masked by a constant.
    y = np.where(np.isin(y, values[ends][counts[ends] > 1]), np.nan, y)
    residuals = y - head.intercept - (x - head.mean) @ head.weights
    if centre:
        residuals -= residuals.mean(1, keepdims=True)
    rounding = _ROUNDING * np.hypot(_magnitude(head, x, y), least_size)
    rounding = np.hypot(rounding, np.diff(values).min() / np.sqrt(12))  # As in text
    error = np.hypot(_rms((x - head.mean) @ head.weight_errors), head.noise)
    ratios = np.linalg.norm(x, axis=1) / head.length
    usual = (ratios > 1 / _LENGTH_RATIO) & (ratios < _LENGTH_RATIO)
    # A mean over several outputs strays less far from its expected size than one does.
    deviations = 1.5 + 3 / np.sqrt(max(y.shape[1] - centre, 1))
    tolerance = deviations * np.hypot(rounding, error)
    return np.where(usual, _rms(residuals) / tolerance, np.nan)
