"""How far rows resemble their neighbours, as sliding windows of a time series do.

A *span* is how many consecutive rows count as one independent row: 1 if they show no
dependence, and otherwise a multiple of the integrated autocorrelation time.

Held-out rows are often sorted, by class, target or source, while the traffic is not.
Sorting shows as one run of each class, or as a trend, and is no dependence.
"""

from collections.abc import Mapping

import numpy as np
from scipy import signal, special, stats

from jaxuq._core.checks import warn
from jaxuq._core.types import Array

_FEWEST_ROWS, _MOST_ROWS, _MOST_COLUMNS = 50, 2**15, 8
_STANDARD_ERRORS = 4.5  # Of an autocorrelation that counts
_PIECES = 6  # Of a trend
_MONOTONE = 0.98  # The correlation of a column with itself sorted
_SORTED, _SLACK = 0.6, 2  # The share of rows in runs, beyond chance; rows past an end
# For the error of the estimate, and since tuning and `adapt` thin the held-out rows.
_SAFETY = 1.5
_FEWEST_SPANS = 10


def _standardised(series: np.ndarray) -> np.ndarray:
    """A column that is constant becomes zeros."""
    return np.asarray((series - series.mean(0)) / series.std(0).clip(1e-6))


def _normal_scores(x: Array) -> np.ndarray:
    """`[n, columns]`, of unit variance."""
    x = np.asarray(x).reshape(len(x), -1)
    x = x[:, :: -(-x.shape[1] // _MOST_COLUMNS)]
    return _standardised(special.ndtri(stats.rankdata(x, axis=0) / (len(x) + 1)))


def _time(series: np.ndarray) -> float:
    """The columns' longest integrated autocorrelation time, from significant lags."""
    rows = len(series)
    power = np.abs(np.fft.rfft(series, 2 * rows, 0)) ** 2
    correlations = np.fft.irfft(power, axis=0)[1 : rows // 4] / rows
    correlations *= np.abs(correlations) > _STANDARD_ERRORS / rows**0.5
    return float(1 + 2 * correlations.cumsum(0).max(initial=0))


def _as_sorted(classes: np.ndarray) -> np.ndarray | None:
    """The classes had each come in one run, if most rows lie in such a run."""
    rows, sizes = len(classes), np.bincount(classes)
    members = np.split(np.argsort(classes, kind="stable"), sizes.cumsum()[:-1])
    middles = np.array([x[len(x) // 2] if len(x) else 0 for x in members])
    reach = sizes[classes] / 2 + _SLACK
    in_run = np.mean(np.abs(np.arange(rows) - middles[classes]) <= reach)
    chance, order = np.minimum(2 * reach / rows, 1).mean(), np.argsort(middles)
    is_sorted = in_run - chance > _SORTED * (1 - chance)
    return np.repeat(order, sizes[order]) if is_sorted else None


def _within(series: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Less each stratum's mean."""
    sums = np.zeros((strata.max() + 1, series.shape[1]))
    np.add.at(sums, strata, series)
    return np.asarray(series - sums[strata] / np.bincount(strata)[strata, None])


def _are_dependent(series: np.ndarray) -> bool:
    """Whether neighbours are alike beyond what a trend or sorting would explain."""
    rows = len(series)
    if rows < _FEWEST_ROWS:
        return False
    in_order = _normal_scores(np.arange(rows))[:, 0]
    if np.abs(in_order @ series).max() > _MONOTONE * rows:
        return False
    pieces = np.linspace(0, rows, _PIECES + 1, dtype=int)[1:-1]
    return _time(_standardised(signal.detrend(series, 0, bp=pieces))) > 1


def spans(values: Mapping[str, Array], classes: Array | None) -> dict[str, float]:
    """The span of each of the `values`, `[n, ...]`, and of any `"classes"`."""
    series = {name: _normal_scores(x[:_MOST_ROWS]) for name, x in values.items()}
    runs = None
    if classes is not None:
        classes = np.asarray(classes[:_MOST_ROWS])
        codes = np.random.default_rng(0).normal(size=(classes.max() + 1, 4))
        series["classes"], runs = _normal_scores(codes[classes]), _as_sorted(classes)
    if classes is not None and runs is not None:
        series = {k: _within(_within(x, classes), runs) for k, x in series.items()}
    if not _are_dependent(np.hstack([*series.values()])):
        return dict.fromkeys(series, 1.0)
    return {name: 1 + _SAFETY * (_time(x) - 1) for name, x in series.items()}


def warn_of_long_runs(rows: int, span: float) -> None:
    """If so many held-out rows are worth only a few independent ones."""
    if rows < _FEWEST_SPANS * span:
        warn(
            f"The {rows} held-out rows that are used resemble each other in runs of "
            f"about {span:.0f}, so only gross changes can show. Hold out a longer "
            "stretch. If they are sorted and the traffic is not, shuffle them."
        )
