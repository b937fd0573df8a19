"""Three uncertainty methods for a regressor trained without a region of inputs."""

import math
from typing import NamedTuple

import jax
import numpy as np
import optax
import pandas as pd

import jaxuq
from jaxuq import InputError
from jaxuq_studies.annotations import PyTree
from jaxuq_studies.data.tabular import Table
from jaxuq_studies.models import small_sets
from jaxuq_studies.models.model import MLP, activations
from jaxuq_studies.reporting.measures import COVERAGES, listed

COVERAGE = 0.9
_FEWEST_FAMILIAR = 50  # A fifth of them calibrate, and 90% intervals need nine.
_SEEN_ROWS = 4096


class Settings(NamedTuple):
    steps: int = 2000
    members: int = 10
    passes: int = 100


class Region(NamedTuple):
    """Rows whose `column` lies between two of its percentiles, ends included."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}"

    def rows(self, table: Table) -> np.ndarray:
        low, high = np.percentile(table.column, self)
        inside = (low <= table.column) & (table.column <= high)
        if not inside.any() or (~inside).sum() < _FEWEST_FAMILIAR:
            raise InputError(
                f"The region {self} holds {inside.sum()} of {len(inside)} rows. It "
                f"must hold one, and leave {_FEWEST_FAMILIAR}. Add rows, or change "
                "--regions or --column."
            )
        return inside


def standardised(x: np.ndarray, train: np.ndarray) -> np.ndarray:
    spread = np.where(np.ptp(x[train], axis=0) > 0, x[train].std(0), 1)
    return ((x - x[train].mean(0)) / spread).astype(np.float32)


def half_widths(scale: np.ndarray, errors: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Of split-conformal intervals in proportion to `scale`, set on the rows `held`."""
    ratios = np.sort(errors[held] / scale[held], 0)
    rank = math.ceil(round(COVERAGE * (len(ratios) + 1), 6))
    return scale * ratios[rank - 1]


def _power(spread: np.ndarray, errors: np.ndarray) -> float:
    """The power of `spread` that `errors` follow, from 0.2 to 1."""
    logs = np.log(errors / errors.mean() + 0.1)
    centred = np.log(spread) - np.log(spread).mean(dtype=float)
    return float(np.clip(centred @ logs / (centred @ centred + 1e-12), 0.2, 1))


def _sampled(draws: PyTree, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The absolute error of the mean of several predictions, and their spread."""
    draws = np.asarray(draws)
    return np.abs(draws.mean(0) - targets), draws.std(0) + 1e-9


def _risks(scores: np.ndarray, errors: np.ndarray) -> str:
    """The mean error of the most trusted rows, at each of `COVERAGES`."""
    totals = np.cumsum(errors[np.argsort(-scores, kind="stable")].mean(1))
    counts = np.ceil(COVERAGES * len(scores)).astype(int)
    return listed(totals[counts - 1] / counts, ".4g")


def run(table: Table, region: Region, seed: int, settings: Settings) -> pd.DataFrame:
    """A row for each method. Errors and widths are in the targets' standard deviations.

    Familiar rows are split 3 : 1 : 1 to train, calibrate and test.
    """
    inside = region.rows(table)
    order = np.random.default_rng(seed).permutation(np.flatnonzero(~inside))
    train, rest = np.split(order, [len(order) * 3 // 5])
    x = np.hstack([standardised(table.numbers, train), table.flags], dtype=np.float32)
    y = standardised(table.targets, train)

    model = MLP(3, 64, y.shape[1], rate=0.1)
    schedule = small_sets.Schedule(optax.squared_error, settings.steps, 128, 3e-3)
    mask_key, *keys = jax.random.split(jax.random.key(seed), settings.members + 1)
    members = [
        small_sets.train(model, schedule, key, x[train], y[train], len(x))
        for key in keys
    ]
    forward = jaxuq.capture(model, members[0], call=lambda model, x: model(x).logits)
    detector = jaxuq.fit(forward(x[train]), y[train], jaxuq.LatentRegression())

    seen_x, seen_y = x[train[:_SEEN_ROWS]], y[train[:_SEEN_ROWS]]
    evaluated = np.concatenate([rest, np.flatnonzero(inside)])
    x, y = x[evaluated], y[evaluated]
    held, known, novel = np.split(np.arange(len(x)), [len(rest) // 2, len(rest)])
    rows = jax.device_get(forward(x))
    detector = jaxuq.calibrate(detector, rows[held], keep=0.9, labels=y[held])
    low, high = jax.device_get(jaxuq.interval(detector, rows, COVERAGE))
    scores = np.asarray(jaxuq.score(detector, rows, raw=True))
    errors = np.abs(rows.logits - y)
    found = {"latent": (errors, scores, (low <= y) & (y <= high), high - low)}
    flat = half_widths(np.ones_like(errors), errors, held)
    at_random = np.random.default_rng(seed).random(len(x))
    found["constant"] = errors, at_random, errors <= flat, 2 * flat
    for method, sample in {
        "mc_dropout": lambda x: small_sets.thinned(
            model, members[0], x, mask_key, settings.passes
        ),
        "ensemble": lambda x: [activations(model, p, x).logits for p in members],
    }.items():
        errors, spread = _sampled(sample(x), y)
        # Widths follow the power that training rows' errors do.
        seen_errors, seen_spread = _sampled(sample(seen_x), seen_y)
        powers = np.array([*map(_power, seen_spread.T, seen_errors.T)], np.float32)
        half = half_widths(spread**powers, errors, held)
        found[method] = errors, -spread.mean(1), errors <= half, 2 * half

    both = np.concatenate([known, novel])
    return pd.DataFrame(
        {
            "table": table.name,
            "region": str(region),
            "seed": seed,
            "method": method,
            "auroc": jaxuq.metrics.auroc(scores[known], scores[novel]),
            "coverage": covered[known].mean(),
            "width": width[known].mean(),
            "coverage_novel": covered[novel].mean(),
            "width_novel": width[novel].mean(),
            "risk_known": _risks(scores[known], errors[known]),
            "risk_all": _risks(scores[both], errors[both]),
        }
        for method, (errors, scores, covered, width) in found.items()
    )
