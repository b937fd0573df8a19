"""The tests that need no labels: is some event commoner than in the held-out rows?

An event is that a row's score falls below one held-out order statistic, that a
regressor's output falls below or above one, or that the predicted class is, or is not,
a given one. Given the held-out rows, its chance is a fixed number. Half of a test's
false-alarm rate buys upper bounds on these chances, and the other half is for bets that
are fair at those bounds.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array, InputError
from jaxuq._detector.calibration.profile import Profile
from jaxuq._detector.calibration.record import Calibration
from jaxuq._detector.evaluation import Evaluation
from jaxuq._detector.feedback.record import Feedback
from jaxuq._detector.margins import lowered
from jaxuq._monitor import mix, wealth
from jaxuq._monitor.mix import Sets
from jaxuq._monitor.wealth import Terms

NAMES = "novelty", "errors", "classes", "predictions"
FRACTIONS = np.array([0.02, 0.08, 0.25], np.float32)  # Of the wealth, on each row
_TAILS = np.array([0.01, 0.03, 0.1, 0.3])  # The shares of held-out rows to bet on.
_SHARES = np.r_[_TAILS, 0.5, 0.7, 0.9]  # Likewise for outputs, whose tails may vanish.
_HARMLESS_FALL = 0.06  # In the accuracy that the latest labels show
_EXCUSED = 0.4  # Of each tail's share, which leaves room for a quantile of few audits


class Reading(NamedTuple):
    """What the tests read of some rows. Arrays are `[n, ...]`."""

    raw: Array
    values: dict[str, Array]  # By the test's name


def reading(found: Evaluation, names: tuple[str, ...]) -> Reading:
    values = {
        "novelty": found.raw("novelty"),
        "errors": found.raw("errors"),
        "classes": found.predicted_class,
        "predictions": found.verdict.prediction,
    }
    return Reading(found.scores.raw, {k: x for k, x in values.items() if k in names})


def _picked(log_gains: Array, won: Array) -> jax.Array:
    return jnp.where(won[:, None], log_gains[1], log_gains[0])


@saved_as("monitor.Tails")
class Tails(NamedTuple):
    """Bets that a score, or an output or its negative, is below one of some levels.

    Attributes:
      levels: `[events]`.
      log_gains: Without the event and with it, `[2, events, fractions]`.
      excused: For a score: a row whose raw score reaches this is no event, `[events]`.
    """

    terms: Terms
    levels: Array
    log_gains: Array
    excused: Array | None

    def log_total(self, logs: Array) -> jax.Array:
        return self.terms.log_mean(logs)

    def gains(self, value: Array, raw: Array) -> jax.Array:
        """The log gains of one row."""
        if self.excused is not None:
            return _picked(self.log_gains, (value < self.levels) & (raw < self.excused))
        value = jnp.repeat(jnp.concat([value, -value]), len(_SHARES))
        return _picked(self.log_gains, value < self.levels)


@saved_as("monitor.Classes")
class Classes(NamedTuple):
    """Bets that the predicted class is each one, and that it is not."""

    terms: Terms
    log_gains: Array  # [2, 2 × classes, fractions]

    def log_total(self, logs: Array) -> jax.Array:
        return self.terms.log_mean(logs)

    def gains(self, value: Array, raw: Array) -> jax.Array:
        """The log gains of one row."""
        is_class = value == jnp.arange(self.log_gains.shape[1] // 2)
        return _picked(self.log_gains, jnp.concat([is_class, ~is_class]))


Tests = dict[str, Tails | Classes | Sets]


def _bets(
    ranks: np.ndarray, rows: int, false_alarm: float, span: float, repeats: float
) -> tuple[Terms, np.ndarray]:
    """The terms and log gains of bets that are fair at Clopper and Pearson's bounds."""
    risk, shares = false_alarm / 2, np.full(len(ranks), 1 / len(ranks))
    below, rest = 1 + (ranks - 1) / span, (rows + 1 - ranks) / span
    bounds = np.where(rest > 0, special.betainccinv(below, rest, risk * shares), 1)
    wins = 1 - FRACTIONS + FRACTIONS / bounds[:, None]
    gains = np.log(np.broadcast_arrays(1 - FRACTIONS, wins)) / (repeats * span)
    terms = wealth.terms(shares, len(FRACTIONS), risk, repeats * span)
    return terms, np.asarray(gains, np.float32)


def _below(ascending: Array, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order statistics that have these `shares` below them, and their ranks."""
    ranks = np.ceil(shares * len(ascending)).astype(int)
    return np.asarray(ascending)[ranks - 1], ranks


def _profile(name: str, calibration: Calibration) -> Profile:
    if calibration.profile is None:
        raise InputError(
            f"Release 0.1 kept too little of the held-out rows to watch {name!r}. Call "
            "jaxuq.calibrate on this detector again."
        )
    return calibration.profile


def _levels(name: str, calibration: Calibration) -> tuple[np.ndarray, np.ndarray]:
    """`Tails.levels`, and for each its rank among the held-out rows."""
    if name == "novelty":
        return _below(np.sort(calibration.thresholds.novelty.scores), _TAILS)
    held_out = _profile(name, calibration)
    if name == "errors":
        return _below(lowered(np.asarray(held_out.scores["errors"])), _TAILS)
    if held_out.predictions is None:
        raise InputError(
            "'predictions' needs a regressor that this release has calibrated. Call "
            "jaxuq.calibrate on it again, or for a classifier watch 'classes'."
        )
    outputs = np.asarray(held_out.predictions)
    signed = np.hstack([outputs, -outputs[::-1]]).T
    levels, each = zip(*(_below(lowered(x), _SHARES) for x in signed), strict=True)
    return np.concatenate(levels), np.concatenate(each)


def _excused(calibration: Calibration) -> np.ndarray:
    """The tails of the traffic that `update` has seen, if that was answered well."""
    feedback, held_out = calibration.feedback, calibration.profile
    none = np.full(len(_TAILS), np.inf, np.float32)
    if not (isinstance(feedback, Feedback) and feedback.seen and held_out):
        return none
    assert held_out.accuracy is not None  # It had labels, or it could not learn.
    if not feedback.recent.is_harmless_drift(held_out.accuracy - _HARMLESS_FALL):
        return none
    raw = feedback.recent.raw
    pooled = raw._replace(counts=raw.counts.sum(0, keepdims=True))
    return np.concatenate([pooled.quantile(_EXCUSED * x) for x in _TAILS])


def _of_classes(
    calibration: Calibration, false_alarm: float, span: float, repeats: float
) -> Tests:
    if (counts := _profile("classes", calibration).classes) is None:
        raise InputError(
            "'classes' needs a classifier's logits. Leave it out of `on`, or for a "
            "regressor watch 'predictions'."
        )
    found: Tests = {}
    if len(counts) >= mix.FEWEST_CLASSES:
        false_alarm /= 2
        found[mix.NAME] = mix.test(np.asarray(counts), false_alarm, repeats * span)
    ranks = 1 + np.append(counts, counts.sum() - counts)
    bets = _bets(ranks, calibration.rows, false_alarm, span, repeats)
    return found | {"classes": Classes(*bets)}


def tests(
    name: str, calibration: Calibration, false_alarm: float, repeats: float
) -> Tests:
    """For one of the `NAMES`, against a calibration on the host."""
    span = calibration.profile.span(name) if calibration.profile else 1
    if name == "classes":
        return _of_classes(calibration, false_alarm, span, repeats)
    levels, ranks = _levels(name, calibration)
    terms, log_gains = _bets(ranks, calibration.rows, false_alarm, span, repeats)
    excused = None if name == "predictions" else _excused(calibration)
    return {name: Tails(terms, levels, log_gains, excused)}
