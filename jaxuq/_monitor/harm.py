"""The tests on labels: are more answers wrong than a limit allows?

A label whose row had the chance `π` multiplies a bet's wealth by
`1 + λ (wrong − limit) / π`, and a row that is not picked leaves it alone. Over the
draw that is `1 + λ (wrong − limit)`, whatever the chances, so the bet is fair at the
limit (Waudby-Smith and others, Anytime-valid off-policy inference, 2024).

For `max_error` the limit is known. For the accuracy it is the tolerance above the true
error rate of rows like the held-out ones, which is not. So there are bets against a
ladder of upper confidence bounds on it, and the alarm needs all rungs to reach their
goals. The first rung above the truth has fair bets. It is rung `j` with a known
probability `p[j]`, so the chance of a false alarm is `Σ p[j] / goal[j]`. An unlikely
rung thus needs little wealth, which spares most of what a single bound would cost.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array, InputError
from jaxuq._detector.calibration.record import Calibration
from jaxuq._monitor import wealth
from jaxuq._monitor.wealth import Terms

NAME, GOAL = "accuracy", "max_error"
FRACTIONS = np.array([0.025, 0.06, 0.15, 0.35], np.float32)  # Each suits such a fall.
HEAVIEST = 2.5  # A label's weight, at which no bet can lose all
_GOAL_SHARE = 0.2  # Of the false-alarm rate
_RUNGS, _ABOVE_THE_LADDER = 32, 0.03  # Likewise
_STEEPNESS, _STEEPEST = 55, 3  # Of the goals, over the root of the held-out labels
# Labels are dear, so most stakes open at once or within some hundreds. The rest are
# spread as a row's are. Each pair is a share, and the labels by which half of it opens.
_EARLY_STAKES, _LATE_SHARE = ((0.4, 2), (0.4, 600)), 0.2


def unstaked(labels: Array) -> Array:
    """What the bets that open after so many `labels` will stake."""
    early = sum(share * half / (half + labels) for share, half in _EARLY_STAKES)
    return early + _LATE_SHARE * wealth.unstaked(labels)


def log_stake(labels: Array) -> jax.Array:
    """The fall in `unstaked` at the next label."""
    early = sum(
        share * half / (half + labels) / (half + labels + 1)
        for share, half in _EARLY_STAKES
    )
    return jnp.log(early + _LATE_SHARE * jnp.exp(wealth.log_stake(labels)))


class Label(NamedTuple):
    """What a test reads of some labels. Arrays are `[n]`."""

    wrong: Array
    weight: Array  # In proportion to the rows that it stands for
    rate: Array  # The share of the rows that are picked
    noise: Array  # The share of labels that are wrong themselves
    row: Array  # Its place in the traffic


@saved_as("monitor.Limits")
class Limits(NamedTuple):
    """Bets that the error rate is above each rung of a ladder."""

    terms: Terms
    rates: Array  # [rungs]
    span: Array  # [], how many consecutive rows err together

    def log_total(self, logs: Array) -> jax.Array:
        return jax.nn.logsumexp(self.terms.weighted(logs), -1).min(-1)

    def gains(self, label: Label) -> jax.Array:
        """The log gains of one label. The sparser labels are, the less they depend."""
        limits = self.rates + label.noise * (1 - self.rates)
        excess = label.weight * (label.wrong / limits - 1)
        repeats = self.terms.repeats * (1 + (self.span - 1) * label.rate)
        return jnp.log1p(FRACTIONS[None] * excess[:, None]) / repeats


def _ladder(
    wrong: float, labels: float, false_alarm: float
) -> tuple[np.ndarray, np.ndarray]:
    """Clopper–Pearson bounds on the error rate, and `1 / (goal · false_alarm)`."""
    deviations = np.linspace(0, -special.ndtri(_ABOVE_THE_LADDER * false_alarm), _RUNGS)
    above = special.ndtr(-deviations)
    right = labels - wrong
    bounds = np.where(right > 0, special.betainccinv(wrong + 1, right, above), 1)
    shares = np.exp(min(_STEEPNESS / labels**0.5, _STEEPEST) * deviations)
    return bounds, (1 - _ABOVE_THE_LADDER) * shares / (
        -np.diff(above, prepend=1) @ shares
    )


def tests(
    calibration: Calibration, false_alarm: float, tolerance: float, repeats: float
) -> dict[str, Limits]:
    """Of the accuracy and of any `max_error`, against a calibration on the host."""
    held_out, goal = calibration.profile, calibration.request.max_error
    if held_out is None or held_out.errors is None:
        raise InputError(
            "'accuracy' needs a classifier with held-out labels, that this release has "
            "calibrated. Call jaxuq.calibrate(detector, held_out, labels=y), or for a "
            "regressor watch 'predictions'."
        )
    span = held_out.span(NAME)

    def limits(rates: np.ndarray, shares: np.ndarray, risk: float) -> Limits:
        terms = wealth.terms(shares, len(FRACTIONS), risk, repeats)
        return Limits(terms, *(np.asarray(x, np.float32) for x in (rates, span)))

    wrong, labels = held_out.errors.tolist()
    risk = false_alarm * (1 if goal is None else 1 - _GOAL_SHARE)
    bounds, shares = _ladder(wrong / span, labels / span, risk)
    found = {NAME: limits(np.minimum(bounds + tolerance, 1), shares, risk)}
    if goal is not None:
        found[GOAL] = limits(np.array([goal]), np.ones(1), false_alarm - risk)
    return found
