"""Published intervals that follow a stream, from one output's errors alone.

Each takes the held-out errors, then the stream's in batches, with NaN where no target
comes back. It yields each batch's low and high ends, less the predictions, before it
reads that batch's errors.
"""

import importlib
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxuq_studies.regression.study import COVERAGE

_MISSES = 1 - COVERAGE
_SEASONS = 24
_SATURATION = 1.0  # Of the integrator


class Batch(NamedTuple):
    errors: np.ndarray  # [n]
    hours: np.ndarray  # [n], of the day


Ends = Iterator[np.ndarray]  # Each is [2, n].


def _latest(earlier: np.ndarray, errors: np.ndarray, window: int) -> np.ndarray:
    return np.r_[earlier, errors[~np.isnan(errors)]][-window:]


def aci(
    held_out: np.ndarray, batches: Iterable[Batch], rate: float, window: int
) -> Ends:
    """Adaptive conformal inference (Gibbs and Candès, 2021) on absolute errors.

    Where it asks for an infinite interval, it gets the largest error of its window.
    """
    sizes, level = np.abs(held_out)[-window:], _MISSES
    for errors, _ in batches:
        half = np.quantile(sizes, np.clip(1 - level, 0, 1))
        yield np.outer([-half, half], np.ones(len(errors)))
        known = np.abs(errors[~np.isnan(errors)])
        level += rate * np.sum(_MISSES - (known > half))
        sizes = _latest(sizes, known, window)


def pid(
    held_out: np.ndarray, batches: Iterable[Batch], rate: float, smoothing: float
) -> Ends:
    """Conformal PID control (Angelopoulos, Candès and Tibshirani, 2023), on each side.

    The step is `rate` times the range of the latest errors. The scorecaster smooths the
    errors of each hour of the day exponentially, and a `smoothing` of 0 leaves it out.
    """
    sides, recent = np.array([[-1], [1]]), held_out[-100:]
    tracked = np.quantile(sides * held_out, 1 - _MISSES / 2, axis=1)
    forecasts, excess, count = np.zeros(_SEASONS), np.zeros(2), 0
    for errors, hours in batches:
        angle = excess * math.log(count + 1) / (_SATURATION * (count + 1))
        integral = np.abs(held_out).max() * np.tan(angle.clip(-1.5, 1.5))
        ends = forecasts[hours] + sides * (tracked + integral)[:, None]
        yield np.sort(ends, axis=0)
        known = ~np.isnan(errors)
        missed = np.sum((sides * errors > sides * ends)[:, known] - _MISSES / 2, axis=1)
        recent = _latest(recent, errors, len(recent))
        tracked = tracked + rate * np.ptp(recent) * missed
        excess, count = excess + missed, count + known.sum()
        for hour, error in zip(hours[known], errors[known], strict=True):
            forecasts[hour] += smoothing * (error - forecasts[hour])


def mapie(
    held_out: np.ndarray, batches: Iterable[Batch], rate: float, window: int
) -> Ends:
    """MAPIE's `TimeSeriesRegressor`: EnbPI's window, and with a `rate` also its ACI.

    It wraps a model that predicts 0, so that the errors are its targets.
    """
    regression, dummy = map(
        importlib.import_module, ("mapie.regression", "sklearn.dummy")
    )
    zeros, errors = np.zeros((len(held_out), 1)), held_out[-window:]
    model = dummy.DummyRegressor(strategy="constant", constant=0).fit(zeros, held_out)
    method = "aci" if rate else "enbpi"
    found = regression.TimeSeriesRegressor(model, method=method, cv="prefit")
    found.fit(zeros[: len(errors)], errors)
    level = {"confidence_level": COVERAGE}
    for errors, _ in batches:
        _, ends = found.predict(
            zeros[: len(errors)], **level, allow_infinite_bounds=True
        )
        scores = found.conformity_scores
        yield ends[..., 0].T.clip(scores.min(), scores.max())
        if len(known := errors[~np.isnan(errors)]):
            if rate:
                found.adapt_conformal_inference(
                    zeros[: len(known)], known, rate, **level
                )
            with warnings.catch_warnings(action="ignore"):  # It warns at every call.
                found.update(zeros[: len(known)], known)
