"""The tests that need no labels: is some event commoner than in the held-out rows?

An event is that a row's score falls below one held-out order statistic, that a
regressor's output falls below or above one, or that the predicted class is one of a
set. Given the held-out rows, its chance is a fixed number. Half of a test's false-alarm
rate buys upper bounds on these chances, and the other half is for bets that are fair at
those bounds.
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
from jaxuq._monitor import wealth
from jaxuq._monitor.wealth import Terms

NAMES = "novelty", "errors", "classes", "predictions"
FRACTIONS = np.array([0.02, 0.08, 0.25], np.float32)  # Of the wealth, on each row
_TAILS = np.array([0.01, 0.03, 0.1, 0.3])  # The shares of held-out rows to bet on.
_SHARES = np.r_[_TAILS, 0.5, 0.7, 0.9]  # Likewise for outputs, whose tails may vanish.
_HARMLESS_FALL = 0.05  # In the accuracy that an updated detector expects
_EXCUSED = 0.4  # Of each tail's share, which leaves room for a quantile of few audits

_FEWEST_CLASSES = 4  # With fewer, every set is one class or all but one.
_GROWTHS = np.array([0.6, 1.2, 1.7], np.float32)  # At which a class joins each set
_ROWS_A_CLASS = 16  # That the recent counts reach back
_SETS_RISK, _SETS_STAKE = 0.1, 0.5  # Their shares of those of the test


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
    return Reading(found.scores.raw, {name: values[name] for name in names})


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

    def gains(self, value: Array, raw: Array, counts: Array | None) -> jax.Array:
        """The log gains of one row."""
        if self.excused is not None:
            return _picked(self.log_gains, (value < self.levels) & (raw < self.excused))
        value = jnp.repeat(jnp.concat([value, -value]), len(_SHARES))
        return _picked(self.log_gains, value < self.levels)


@saved_as("monitor.Sets")
class Sets(NamedTuple):
    """The classes that have lately grown by each of the `_GROWTHS`, taken together.

    Many small classes that grow together show in none alone. The sets change with the
    traffic, so the bounds hold for all sets at once, by a union of Chernoff's bounds.

    Attributes:
      shares: Of the held-out rows, `[classes]`.
      radii: For a set of each size, how far its chance may lie from its share, as a
        Kullback–Leibler divergence, `[classes + 1]`.
    """

    shares: Array
    radii: Array

    def after(self, counts: Array, predicted: Array) -> jax.Array:
        """The recent `counts` of the classes, with one more row."""
        classes = len(self.shares)
        fading = 1 - 1 / (_ROWS_A_CLASS * classes)
        return fading * counts + jax.nn.one_hot(predicted, classes)

    def bounds(self, members: Array) -> jax.Array:
        """From `KL(share, p) ≥ (p − share)² / 2v`, for any variance `v` between."""
        share = jnp.where(members, self.shares[None], 0).sum(1)
        r = jnp.take(self.radii, members.sum(1))
        root = jnp.sqrt(r * r + 2 * r * share * (1 - share).clip(0))
        wilson, pinsker = (share + r + root) / (1 + 2 * r), share + jnp.sqrt(r / 2)
        return jnp.where(wilson < 0.5, wilson, pinsker)

    def gains(self, predicted: Array, counts: Array) -> jax.Array:
        expected = counts.sum() * self.shares
        members = counts[None] > _GROWTHS[:, None] * expected[None] + 1
        won = jnp.take(members, predicted, 1) / self.bounds(members)
        return jnp.log1p(FRACTIONS[None] * (won[:, None] - 1))


@saved_as("monitor.Mix")
class Mix(NamedTuple):
    """Bets that the predicted class is each one, is not each one, or is in a set."""

    terms: Terms
    log_gains: Array  # [2, 2 × classes, fractions]
    sets: Sets | None

    def log_total(self, logs: Array) -> jax.Array:
        return self.terms.log_mean(logs)

    def gains(self, value: Array, raw: Array, counts: Array | None) -> jax.Array:
        """The log gains of one row, after those that made up the recent `counts`."""
        is_class = value == jnp.arange(self.log_gains.shape[1] // 2)
        found = _picked(self.log_gains, jnp.concat([is_class, ~is_class]))
        if self.sets is None or counts is None:
            return found
        return jnp.concat([found, self.sets.gains(value, counts) / self.terms.repeats])


def _log_gains(
    ranks: np.ndarray, rows: int, risk: float, span: float, repeats: float
) -> np.ndarray:
    """Of bets that are fair at Clopper and Pearson's bounds, which share the `risk`."""
    below, rest = 1 + (ranks - 1) / span, (rows + 1 - ranks) / span
    bounds = np.where(rest > 0, special.betainccinv(below, rest, risk / len(ranks)), 1)
    wins = 1 - FRACTIONS + FRACTIONS / bounds[:, None]
    gains = np.log(np.broadcast_arrays(1 - FRACTIONS, wins)) / (repeats * span)
    return np.asarray(gains, np.float32)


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
    odds, raw = feedback.recent.odds, feedback.recent.raw
    right = special.expit(odds.lower_edges()) @ odds.counts.sum(0)
    if right <= (held_out.accuracy - _HARMLESS_FALL) * odds.counts.sum():
        return none
    pooled = raw._replace(counts=raw.counts.sum(0, keepdims=True))
    return np.concatenate([pooled.quantile(_EXCUSED * x) for x in _TAILS])


def _sets(counts: np.ndarray, risk: float, span: float) -> Sets:
    """Each size of set has an equal part of the `risk`."""
    classes, sizes = len(counts), np.arange(len(counts) + 1)
    log_sets = -special.betaln(sizes + 1, classes - sizes + 1)  # Of all sizes, as many
    radii = (log_sets - np.log(risk)) * span / counts.sum()
    return Sets(*(x.astype(np.float32) for x in (counts / counts.sum(), radii)))


def _mix(calibration: Calibration, risk: float, span: float, repeats: float) -> Mix:
    if (counts := _profile("classes", calibration).classes) is None:
        raise InputError(
            "'classes' needs a classifier's logits. Leave it out of `on`, or for a "
            "regressor watch 'predictions'."
        )
    ranks = 1 + np.append(counts, counts.sum() - counts)
    shares, sets, own_risk = np.full(len(ranks), 1 / len(ranks)), None, risk
    if len(counts) >= _FEWEST_CLASSES:
        sets = _sets(np.asarray(counts), _SETS_RISK * risk, span)
        own_risk = (1 - _SETS_RISK) * risk
        of_sets = np.full(len(_GROWTHS), _SETS_STAKE / len(_GROWTHS))
        shares = np.append((1 - _SETS_STAKE) * shares, of_sets)
    terms = wealth.terms(shares, len(FRACTIONS), risk, repeats * span)
    gains = _log_gains(ranks, calibration.rows, own_risk, span, repeats)
    return Mix(terms, gains, sets)


def test(
    name: str, calibration: Calibration, false_alarm: float, repeats: float
) -> Tails | Mix:
    """One of the `NAMES`, against a calibration on the host."""
    risk = false_alarm / 2
    span = calibration.profile.span(name) if calibration.profile else 1
    if name == "classes":
        return _mix(calibration, risk, span, repeats)
    levels, ranks = _levels(name, calibration)
    shares = np.full(len(ranks), 1 / len(ranks))
    return Tails(
        wealth.terms(shares, len(FRACTIONS), risk, repeats * span),
        levels,
        _log_gains(ranks, calibration.rows, risk, span, repeats),
        None if name == "predictions" else _excused(calibration),
    )
