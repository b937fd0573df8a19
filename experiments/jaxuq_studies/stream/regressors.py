"""Intervals of a regressor through a stream, with targets after each batch."""

import importlib.util
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

import jaxuq
from jaxuq import InputError
from jaxuq_studies.regression.materials import interval_scores
from jaxuq_studies.regression.study import COVERAGE
from jaxuq_studies.stream import problems, trackers
from jaxuq_studies.stream.problems import Stream

OTHER_COVERAGES = 0.5, 0.8, 0.99
WINDOW = 500  # Rows, in which the least coverage is measured

_BEFORE, _BATCH = 8645, 24  # The hours of 2011, and of a day
_BLOCK = 20 * _BATCH  # Rows that share a line of the results
# Our names for the columns of UCI's `hour.csv`. Either name is read.
_COLUMNS = {
    "hr": "hour",
    "workingday": "working_day",
    "holiday": "holiday",
    "weathersit": "weather",
    "temp": "temperature",
    "hum": "humidity",
    "windspeed": "wind",
    "cnt": "count",
}
# Each peer gets the best of these settings, in hindsight.
_PEERS: dict[str, tuple[Callable[..., trackers.Ends], list[tuple[float, float]]]] = {
    "aci": (trackers.aci, [*itertools.product((0.001, 0.005, 0.02), (300, 1250))]),
    "pid": (
        trackers.pid,
        [*itertools.product((0.001, 0.005, 0.01, 0.05, 0.1), (0, 0.1, 0.3, 0.6))],
    ),
    "mapie": (trackers.mapie, [(0, 100), (0, 300), (0, 1250), (0.005, 300)]),
}


class Series(NamedTuple):
    """Rows in the order of time."""

    inputs: np.ndarray
    targets: np.ndarray  # [n, 1]
    hours: np.ndarray


def bikes(path: Path) -> Series:
    """Hourly rentals, from the weather and the calendar."""
    rows = problems.numbers(path, "holiday", skip=("date", "dteday"))
    rows = rows.rename(columns=_COLUMNS)
    for theirs, ours in _COLUMNS.items():
        if [*rows].count(ours) != 1:
            raise InputError(
                f"{path} needs one column named {theirs!r} or {ours!r}. Give hour.csv "
                "of UCI's Bike Sharing data."
            )
    problems.check_length(path, len(rows), _BEFORE + WINDOW)
    rows, hours = rows[[*_COLUMNS.values()]], rows["hour"].to_numpy()
    targets, angles = rows.pop("count").to_numpy(), hours * np.pi / 12
    inputs = np.c_[rows.to_numpy(), np.sin(angles), np.cos(angles)]
    return Series(inputs, targets[:, None], hours.astype(int) % 24)


def _batches(count: int) -> list[np.ndarray]:
    return np.split(np.arange(count), range(_BATCH, count, _BATCH))


def _ours(
    detector: jaxuq.Detector, stream: Stream, returned: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The answers, and the ends at each coverage. With no targets, it stays frozen."""
    traffic, answers, ends = stream.traffic.activations, [], []
    for rows in _batches(len(stream.traffic.labels)):
        batch = traffic[rows]
        answers.append(jaxuq.guard(lambda x: x, detector)(batch).prediction)
        coverages = COVERAGE, *OTHER_COVERAGES
        ends.append([jaxuq.interval(detector, batch, x) for x in coverages])
        if returned is not None:
            review = jaxuq.review(detector, batch, jax.random.key(0), audit=1)
            detector = jaxuq.update(detector, review, returned[rows][review.rows])
    return np.concatenate(answers)[:, 0], np.concatenate(ends, axis=2)[..., 0]


def _at_its_best(
    name: str, stream: Stream, returned: np.ndarray, hours: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As `_ours`, for a peer and at one coverage."""
    held_out = (stream.held_out.labels - stream.held_out.activations.logits)[:, 0]
    predictions = np.asarray(stream.traffic.activations.logits)[:, 0]
    y = stream.traffic.labels[:, 0]
    errors, (peer, settings) = returned[:, 0] - predictions, _PEERS[name]
    batches = [trackers.Batch(errors[x], hours[x]) for x in _batches(len(y))]
    tried = (predictions + np.hstack([*peer(held_out, batches, *x)]) for x in settings)
    best = min(tried, key=lambda ends: interval_scores(ends[0], ends[1], y).mean())
    return predictions, best[None]


def _blocks(answers: np.ndarray, ends: np.ndarray, y: np.ndarray) -> pd.DataFrame:
    """Means over each block of rows, and the least coverage of a window up to there."""
    covered, names = (ends[:, 0] <= y) & (y <= ends[:, 1]), OTHER_COVERAGES
    rows = pd.DataFrame(
        {
            "score": interval_scores(ends[0, 0], ends[0, 1], y),
            "error": np.abs(y - answers),
            "coverage": covered[0],
        }
        | {f"coverage_{k}": x for k, x in zip(names, covered[1:], strict=False)}
    )
    start = rows.index // _BLOCK * _BLOCK
    least = rows["coverage"].rolling(WINDOW).mean().bfill().groupby(start).min()
    blocks = rows.groupby(start)
    found = blocks.mean().assign(least=least, rows=blocks.size())
    return found.rename_axis("start").reset_index()


def peers() -> list[str]:
    """MAPIE is among them if it is installed."""
    return [x for x in _PEERS if x != "mapie" or importlib.util.find_spec(x)]


def run(series: Series, seed: int) -> Iterator[pd.DataFrame]:
    """The blocks of each method: with all targets, a tenth of them, and no drift.

    For the last, the hours of both years are shuffled. Errors and scores are in the
    training targets' standard deviations.
    """
    random, count = np.random.default_rng(seed), len(series.hours)
    cases = [
        (np.arange(count), {"all": 1.0, "tenth": 0.1}),
        (random.permutation(count), {"shuffled": 1.0}),
    ]
    for order, shares in cases:
        x, y, hours = (part[order] for part in series)
        stream = problems.deployed(x, y, _BEFORE, None, seed)
        detector = jaxuq.fit(*stream.train, jaxuq.LatentRegression())
        held_out, targets = stream.held_out
        detector = jaxuq.calibrate(detector, held_out, labels=targets, amend=True)
        y, frozen = stream.traffic.labels, _ours(detector, stream, None)
        for case, share in shares.items():
            returned = np.where(random.random(y.shape) < share, y, np.nan)
            found = {"frozen": frozen}
            for name in peers():
                found[name] = _at_its_best(name, stream, returned, hours[_BEFORE:])
            found["update"] = _ours(detector, stream, returned)
            for method, results in found.items():
                blocks = _blocks(*results, y[:, 0])
                yield blocks.assign(case=case, seed=seed, method=method)
