"""A sequential test for drift, whose false-alarm rate holds for a stream of any length.

Each bet wagers a part of its wealth that a row's novelty score falls below one held-out
order statistic. Given the held-out rows, the chance of that is a fixed number with a
beta distribution, and half of the false-alarm rate buys upper bounds on these chances.
Under those bounds the wealth is a supermartingale, so by Ville's inequality it ever
reaches `2 / false_alarm` with at most the other half. New bets open at every row, with
stakes that sum to 1 over all time, so a long quiet stretch leaves little to win back.
This is the Shiryaev–Roberts statistic with a prior on the time of the change.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxuq._core import checks, padding
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._detector import path
from jaxuq._detector.detector import Detector, check_detector
from jaxuq._detector.scoring import judge

_TAILS = np.array([0.01, 0.03, 0.1, 0.3])  # The shares of held-out rows to bet on.
_FRACTIONS = np.array([0.02, 0.08, 0.25])  # Of the wealth, wagered on each row.
_FEWEST_ROWS = 50
_CARRY = 2**30


@saved_as("monitor.Bets")
class Bets(NamedTuple):
    thresholds: Array  # [tails], of the novelty score
    log_gains: Array  # [2, tails, fractions], for a score not below and below them
    log_goal: Array  # [], the total wealth that raises the alarm


@saved_as("monitor.Progress")
class Progress(NamedTuple):
    log_wealth: Array  # [tails, fractions]
    seen: Array  # [2], the count of rows in base `_CARRY`, since int32 would overflow
    alarm: Array  # []


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Monitor:
    """What `watch` returns: a pytree of arrays, to pass to `observe` and `save`.

    Attributes:
      detector: The calibrated detector whose novelty score is watched.
    """

    detector: Detector
    _bets: Bets
    _progress: Progress

    @property
    def alarm(self) -> Array:
        """Whether the traffic has drifted, a scalar bool. Once true, it stays so."""
        return self._progress.alarm

    def __repr__(self) -> str:
        return f"Monitor({self.detector}, alarm={self.alarm})"


def watch(detector: Detector, false_alarm: float = 0.01) -> Monitor:
    """A monitor that raises an alarm when too many inputs are unfamiliar.

    If rows are independent draws from the distribution of the held-out rows, the chance
    that the alarm is ever raised is at most `false_alarm`.

    Args:
      detector: From `calibrate`. More held-out rows reveal smaller drifts.
      false_alarm: That chance, over the held-out rows and the stream together.

    References:
      Podkopaev and Ramdas, Tracking the Risk of a Deployed Model and Detecting Harmful
      Distribution Shifts, 2022, which likewise splits the rate between a bound from
      held-out rows and a sequential test.
    """
    check_detector(detector)
    checks.check_share("false_alarm", false_alarm)
    calibration = detector._calibration
    if calibration is None or len(calibration.scores) < _FEWEST_ROWS:
        raise InputError(
            f"A monitor compares rows with at least {_FEWEST_ROWS} held-out ones. Call "
            "jaxuq.calibrate(detector, held_out) with that many first."
        )
    if calibration.inputs is not None:
        raise InputError(
            f"The held-out rows are positions of {calibration.inputs[0]} inputs, and a "
            "monitor needs independent ones. Calibrate with a `mask` that keeps one "
            "random position of each input."
        )
    novelty = calibration.scores if calibration.novelty is None else calibration.novelty
    scores = np.sort(np.asarray(novelty))
    ranks = np.ceil(_TAILS * len(scores)).astype(int)
    risk = false_alarm / 2 / len(_TAILS)
    bounds = special.betainccinv(ranks, len(scores) + 1 - ranks, risk)[:, None]
    gains = np.broadcast_arrays(1 - _FRACTIONS, 1 - _FRACTIONS + _FRACTIONS / bounds)
    goal = 2 / false_alarm * gains[0].size  # Every bet has stakes of 1 in all.
    bets = Bets(
        scores[ranks - 1], *(np.log(x).astype(np.float32) for x in (gains, goal))
    )
    broke = np.full(gains[0].shape, -np.inf, np.float32)
    progress = Progress(broke, np.zeros(2, np.int32), np.array(False))
    return Monitor(detector, *jax.tree.map(jnp.asarray, (bets, progress)))


def _log_stake(count: Array) -> jax.Array:
    """`1 / log(t + e) − 1 / log(t + 1 + e)`, which sums to 1 over the rows `t`."""
    t = jnp.float32(count[0]) * _CARRY + jnp.float32(count[1]) + math.e
    return jnp.log(jnp.log1p(1 / t) / (jnp.log(t) * jnp.log1p(t)))


def _novelty(detector: Detector, rows: path.Rows) -> tuple[Array, Array]:
    """Each row's novelty score, and whether it counts."""
    scores = judge(detector, rows).raw("novelty")
    return scores, jnp.ones(scores.shape, bool) if rows.mask is None else rows.mask


@jax.jit
def _advance(
    bets: Bets, progress: Progress, scores: Array, real: Array, count: int
) -> Progress:
    def step(before: Progress, row: tuple[Array, Array]) -> tuple[Progress, None]:
        score, counts = row
        below = (score < bets.thresholds)[:, None]
        wealth = jnp.logaddexp(before.log_wealth, _log_stake(before.seen))
        wealth += jnp.where(below, bets.log_gains[1], bets.log_gains[0])
        carry, low = jnp.divmod(before.seen[1] + 1, _CARRY)
        alarm = before.alarm | (jax.nn.logsumexp(wealth) >= bets.log_goal)
        after = Progress(wealth, jnp.stack([before.seen[0] + carry, low]), alarm)
        return jax.tree.map(lambda x, y: jnp.where(counts, x, y), after, before), None

    rows = scores, real & (jnp.arange(real.shape[0]) < count)
    if (mesh := jax.typeof(scores).sharding.mesh).explicit_axes:  # Order matters here.
        rows = jax.reshard(rows, jax.NamedSharding(mesh, jax.P()))
    return jax.lax.scan(step, progress, rows)[0]


def observe(monitor: Monitor, activations: Activations) -> Monitor:
    """The monitor after these rows, in their order. Batching does not matter.

    Rows that `mask` marks as padding do not count. One that cannot be scored counts as
    unfamiliar.
    """
    if not isinstance(monitor, Monitor):
        raise InputError(
            f"Expected a monitor, not {type(monitor).__name__}. Make one with "
            "jaxuq.watch(detector)."
        )
    rows, shape = path.admit(monitor.detector, activations)
    if len(shape) > 1:
        checks.warn(
            "The false-alarm rate assumes independent rows, and the positions of one "
            "input are not. Observe one random position of each."
        )
    progress = monitor._progress
    found = path.answer(_novelty, monitor.detector, rows)
    for (scores, real), count in padding.chunks(found):
        count = scores.shape[0] if count is None else count
        progress = _advance(monitor._bets, progress, scores, real, count)
    return dataclasses.replace(monitor, _progress=progress)
