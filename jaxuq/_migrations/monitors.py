"""Monitors up to format 4, which took no labels and kept none of their settings."""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector.detector import Detector
from jaxuq._monitor import drift, wealth
from jaxuq._monitor.rows import Observed
from jaxuq._monitor.watching import DEFAULT_TOLERANCE, Monitor, Plan


@saved_as("monitor.Bets")
class Bets(NamedTuple):
    """Its goal is for the sum of the bets' wealth, and not for their mean."""

    thresholds: Array
    log_gains: Array
    log_goal: Array


@saved_as("monitor.Progress")
class Progress(NamedTuple):
    """Release 0.1 had one test, of novelty, and dated no change."""

    log_wealth: Array
    seen: Array
    alarm: Array
    openings: Array | None = None
    log_peak: Array | None = None
    began: Array | None = None


def _test(name: str, bets: Bets) -> drift.Tails | drift.Classes:
    events, fractions = bets.log_gains.shape[1:]
    risk = events * fractions / np.exp(np.float64(bets.log_goal))
    repeats = np.round(np.log1p(-drift.FRACTIONS[0]) / bets.log_gains[0, 0, 0])
    terms = wealth.terms(np.full(events, 1 / events), fractions, risk, repeats)
    if name == "classes":
        return drift.Classes(terms, bets.log_gains)
    excused = None if name == "predictions" else np.full(events, np.inf, np.float32)
    return drift.Tails(terms, bets.thresholds, bets.log_gains, excused)


def _wealth(terms: wealth.Terms, progress: Progress) -> wealth.Wealth:
    logs, seen, alarm, openings, log_peak, began = progress
    if log_peak is None:
        began = wealth.as_number(seen)
        openings, log_peak = np.full(logs.shape, began), special.logsumexp(logs)
    peak = max(log_peak + terms.log_shares[0], terms.log_goal if alarm else -np.inf)
    found = logs, openings, logs.clip(0), peak, began
    return wealth.Wealth(*(np.asarray(x, np.float32) for x in found))


def upgraded(detector: Detector, *parts: Any) -> Monitor:
    """The monitor in a file of any format."""
    if isinstance(parts[0], Plan):
        return Monitor(detector, *parts)
    bets, progress = jax.device_get(parts)
    if isinstance(bets, Bets):
        bets, progress = {"novelty": bets}, {"novelty": progress}
    tests: drift.Tests = {name: _test(name, x) for name, x in bets.items()}
    found = {name: _wealth(tests[name].terms, x) for name, x in progress.items()}
    terms, seen = next(iter(tests.values())).terms, next(iter(progress.values())).seen
    false_alarm = 2 * len(tests) * np.exp(-terms.log_goal)
    settings = np.array([false_alarm, DEFAULT_TOLERANCE, terms.repeats], np.float32)
    # Copies of one file have the same wealth, which stands in for their first row.
    origin = np.nan_to_num(next(iter(found.values())).logs.sum())
    state = Plan(tests, {}, settings), Observed(found, seen, origin, None), None
    return Monitor(detector, *jax.device_put(state))
