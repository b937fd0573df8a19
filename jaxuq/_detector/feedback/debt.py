"""Holds the error rate among accepted answers, whatever the probabilities say.

A cell's *debt* `D` is the Horvitz–Thompson estimate of its wrong accepted answers, less
`max_error` for each accepted one: the sum of `(wrong − max_error) / chance` over their
labels. It acts in two ways.

- It moves the predicted error rate that the threshold aims at, by integral control.
- Past a ceiling, it closes the cell. The `k`-th closure ends once `50 k` labels have
  come, and the ceiling is then `100 + 3 √V` above the debt, where
  `V = Σ max_error / chance²` bounds the debt's variance at the goal.

The second gives the guarantee. After `L` labels, at most `k = 1 + √(L / 25)` closures
have begun. `√V` grows by at most `√(max_error L) / chance` over all of them. Otherwise,
from the end of one to that of the next, `D` grows by at most 100, and what the labels
in flight add, which is bounded if they come within a bounded number of rows. So `D` is
`O(√L)`. Audits are drawn without regard to the labels, so `D` differs from the true
excess by a martingale, which is `O(√N)` for `N` accepted rows by Azuma's inequality.
Hence the error rate is at most `max_error + O(√L / N)`, for any sequence of labels.
"""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector.feedback import weighting

_MARGIN, _DEVIATIONS, _CLOSURE_LABELS = 100, 3, 50
_AIM = 0.7  # Of `max_error`. A few audits cannot tell a rate to a fifth of itself.
_SPREAD_ROWS = 1000  # A debt is paid off over about so many accepted rows.
_LOG_FACTORS = -5, 0.3  # Above 0 it is credit, which does not raise the aim.
_SURGE, _SURGE_NATS = 8, 4  # The factor on the odds of an error, and the evidence
_RELAXATION = 3000  # In rows. Without it, a cell that accepts nothing would stay so.


@saved_as("feedback.Debt")
class Debt(NamedTuple):
    """Every array is `[cells]`."""

    usual_aim: Array  # The predicted error rate that is accepted with no debt
    log_factor: Array  # On that
    since: Array  # The growth of the debt since the last closure ended
    variance: Array  # `V`
    forgiven: Array  # `3 √V` at that time, which the ceiling does not count again
    closures: Array
    wait: Array  # Labels until the cell opens again
    surge: Array  # Page's CUSUM of the audits, for an error rate far above the goal

    def is_pressing(self) -> Array:
        """Whether errors surge or have quartered the aim, as stray ones do not."""
        return (self.surge > _SURGE_NATS) | (self.aim() < self.usual_aim / 4)

    def aim(self) -> Array:
        """The predicted error rate to accept now, which is 0 for a closed cell."""
        return (self.wait <= 0) * self.usual_aim * np.exp(self.log_factor.clip(max=0))


def started(max_error: float, held_out_rates: np.ndarray) -> Debt:
    """It aims no lower than the predicted error rates that `calibrate` accepted."""
    aim = held_out_rates.clip(_AIM * max_error, max_error).astype(np.float32)
    zeros = np.zeros_like(aim)
    return Debt(aim, zeros + _LOG_FACTORS[1], *[zeros] * 6)


def charged(
    debt: Debt,
    max_error: float,
    cell: np.ndarray,
    chances: np.ndarray,
    accepted: np.ndarray,
    wrong: np.ndarray,
) -> Debt:
    """After the labels of one review's rows, each of which had one of the `chances`."""

    def total(values: Array | None) -> np.ndarray:
        return np.bincount(cell, values, len(debt.since))

    stands_for = accepted / chances
    excess = total(stands_for * (wrong - max_error))
    rows = weighting.tempered(stands_for)
    step = total(rows * (wrong - max_error)) / (
        max_error * (total(rows) + _SPREAD_ROWS)
    )
    relaxed = debt.log_factor / (1 + np.minimum(total(~accepted) / _RELAXATION, 0.5))
    log_factor = np.clip(relaxed - np.minimum(step, 1.5), *_LOG_FACTORS)

    log_ratios = wrong * np.log(_SURGE) - np.log1p((_SURGE - 1) * max_error)
    surge = np.clip(debt.surge + total(accepted * log_ratios), 0, 3 * _SURGE_NATS)

    since = debt.since + excess
    variance = debt.variance + max_error * total(stands_for**2)
    allowance = _DEVIATIONS * np.sqrt(variance)
    closes = (debt.wait <= 0) & (since > _MARGIN + allowance - debt.forgiven)
    closures, is_closed = debt.closures + closes, closes | (debt.wait > 0)
    wait = np.where(closes, _CLOSURE_LABELS * closures, debt.wait) - total(None)
    found = (
        debt.usual_aim,
        log_factor,
        np.where(is_closed, 0, since),
        variance,
        np.where(is_closed, allowance, debt.forgiven),
        closures,
        wait.clip(0),
        surge,
    )
    return Debt(*(x.astype(np.float32) for x in found))
