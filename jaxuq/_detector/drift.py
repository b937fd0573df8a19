"""Sequential tests for drift, whose false-alarm rate holds for a stream of any length.

Each bet wagers a part of its wealth on an event: that a row's score falls below one
held-out order statistic, that a regressor's output falls below or above one, or that
the predicted class is, or is not, a given one. Given the held-out rows, the chance of
that is a fixed number, and half of a test's false-alarm rate buys upper bounds on these
chances. Under those bounds the wealth is a supermartingale, so by Ville's inequality it
ever reaches `2 / rate` with at most the other half.

New bets open at every row, with stakes that sum to 1 over all time, so a long quiet
stretch leaves little to win back. This is the Shiryaev–Roberts statistic with a prior
on the time of the change, whose posterior mean says when that was.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxuq._core import checks, padding
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._detector import path
from jaxuq._detector.calibration.record import Calibration
from jaxuq._detector.detector import Detector, check_detector
from jaxuq._detector.margins import lowered
from jaxuq._detector.scoring import readings

_TESTS = "novelty", "errors", "classes", "predictions"
_TAILS = np.array([0.01, 0.03, 0.1, 0.3])  # The shares of held-out rows to bet on.
_SHARES = np.r_[_TAILS, 0.5, 0.7, 0.9]  # Likewise for outputs, whose tails may vanish.
_FRACTIONS = np.array([0.02, 0.08, 0.25])  # Of the wealth, wagered on each row.
_FEWEST_ROWS = 50
_CARRY = 2**30


@saved_as("monitor.Bets")
class Bets(NamedTuple):
    thresholds: (
        Array  # [events], of the score, each output and its negative, or a class
    )
    log_gains: Array  # [2, events, fractions], without the event and with it
    log_goal: Array  # [], the total wealth that raises the alarm


@saved_as("monitor.Progress")
class Progress(NamedTuple):
    """Of one test."""

    log_wealth: Array  # [events, fractions]
    seen: Array  # [2], the count of rows in base `_CARRY`, since int32 would overflow
    alarm: Array  # []
    openings: Array  # Like the wealth: the mean row at which that was staked
    log_peak: Array  # [], the greatest total wealth so far
    began: Array  # [], the mean of the `openings` at that peak


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Monitor:
    """What `watch` returns: a pytree of arrays, to pass to `observe` and `save`.

    Attributes:
      detector: The calibrated detector whose scores are watched.
    """

    detector: Detector
    _bets: dict[str, Bets]
    _progress: dict[str, Progress]

    @property
    def alarm(self) -> Array:
        """Whether the traffic has drifted, a scalar bool. Once true, it stays so."""
        alarms = (test.alarm for test in self._progress.values())
        return functools.reduce(operator.or_, alarms)

    @property
    def seen(self) -> Array:
        """How many rows have counted: an int64, or under `jit` a float32."""
        seen = next(iter(self._progress.values())).seen
        exact = not isinstance(seen, jax.core.Tracer)
        return _total(np.asarray(seen, np.int64) if exact else jnp.float32(seen))

    @property
    def evidence(self) -> dict[str, Array]:
        """For each name in `on`, the most evidence so far. At 1 it raises the alarm."""
        return {
            name: jax.nn.softplus(self._progress[name].log_peak - math.log(size))
            / jax.nn.softplus(bets.log_goal - math.log(size))
            for name, bets in self._bets.items()
            for size in [math.prod(bets.log_gains.shape[-2:])]
        }

    @property
    def began(self) -> Array:
        """About how many rows came before the change. It means little with no alarm."""
        evidence = self.evidence
        rows = [self._progress[name].began for name in evidence]
        return jnp.choose(jnp.stack([*evidence.values()]).argmax(0), rows, mode="clip")

    def __repr__(self) -> str:
        return f"Monitor({self.detector}, on={(*self._bets,)}, alarm={self.alarm})"


def _total(seen: Array) -> Array:
    return seen[..., 0] * _CARRY + seen[..., 1]


def opened(bets: Bets, log_wealth: Array, seen: Array, alarm: Array) -> Progress:
    """A test's progress, as if every bet had opened just now."""
    now = _total(jnp.float32(seen))
    least = jnp.where(alarm, bets.log_goal, -jnp.inf)
    peak = jnp.maximum(jax.nn.logsumexp(log_wealth), least)
    return Progress(log_wealth, seen, alarm, jnp.full(log_wealth.shape, now), peak, now)


def _below(ascending: Array, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order statistics that have these `shares` below them, and their ranks."""
    ranks = np.ceil(shares * len(ascending)).astype(int)
    return np.asarray(ascending)[ranks - 1], ranks


def _events(name: str, calibration: Calibration) -> tuple[np.ndarray, np.ndarray]:
    """A test's `Bets.thresholds`, and for each its rank among the held-out rows."""
    if name == "novelty":
        return _below(np.sort(calibration.thresholds.novelty.scores), _TAILS)
    if (held_out := calibration.profile) is None:
        raise InputError(
            f"Release 0.1 kept too little of the held-out rows to watch {name!r}. Call "
            "jaxuq.calibrate on this detector again."
        )
    if name == "errors":
        return _below(lowered(np.asarray(held_out.scores["errors"])), _TAILS)
    if name == "classes":
        if held_out.classes is None:
            raise InputError(
                "'classes' needs a classifier's logits. Leave it out of `on`, or for a "
                "regressor watch 'predictions'."
            )
        counts = np.asarray(held_out.classes)
        ranks = 1 + np.append(counts, counts.sum() - counts)  # For Clopper–Pearson
        return np.tile(np.arange(len(counts), dtype=np.int32), 2), ranks
    if held_out.predictions is None:
        raise InputError(
            "'predictions' needs a regressor that this release has calibrated. Call "
            "jaxuq.calibrate on it again, or for a classifier watch 'classes'."
        )
    outputs = np.asarray(held_out.predictions)
    signed = np.hstack([outputs, -outputs[::-1]]).T
    levels, each = zip(*(_below(lowered(x), _SHARES) for x in signed), strict=True)
    return np.concatenate(levels), np.concatenate(each)


def _bets(
    name: str, calibration: Calibration, false_alarm: float, repeats: int
) -> Bets:
    """Bets that are fair if each event is as likely as the held-out rows allow."""
    rows, (levels, ranks) = calibration.rows, _events(name, calibration)
    rest, risk = rows + 1 - ranks, false_alarm / 2 / len(ranks)
    bounds = np.where(rest > 0, special.betainccinv(ranks, rest, risk), 1)[:, None]
    gains = np.broadcast_arrays(1 - _FRACTIONS, 1 - _FRACTIONS + _FRACTIONS / bounds)
    goal = 2 / false_alarm * gains[0].size  # Every bet has stakes of 1 in all.
    return Bets(
        levels, (np.log(gains) / repeats).astype("f4"), np.log(goal).astype("f4")
    )


def watch(
    detector: Detector,
    false_alarm: float = 0.01,
    *,
    on: Collection[str] = ("novelty",),
    repeats: int = 1,
) -> Monitor:
    """A monitor that raises an alarm when the traffic drifts from the held-out rows.

    If rows are independent draws from the distribution of the held-out rows, the chance
    that the alarm is ever raised is at most `false_alarm`.

    Args:
      detector: From `calibrate`. More held-out rows reveal smaller drifts.
      false_alarm: That chance, over the held-out rows, the stream and all the tests.
      on: What to test for: `"novelty"`, too many unfamiliar inputs; `"errors"`, too
        many answers that look wrong; `"classes"`, another mix of predicted classes;
        `"predictions"`, another distribution of any of a regressor's outputs.
      repeats: The most times that one input is expected to come. Each row counts as
        that fraction of one, so a drift takes that many times the rows to show.

    References:
      Podkopaev and Ramdas, Tracking the Risk of a Deployed Model and Detecting Harmful
      Distribution Shifts, 2022, which likewise splits the rate between a bound from
      held-out rows and a sequential test.
    """
    check_detector(detector)
    checks.check_share("false_alarm", false_alarm)
    names = [on] if isinstance(on, str) else on
    if not (
        isinstance(names, Collection) and names and all(x in _TESTS for x in names)
    ):
        raise InputError(f"`on` takes one or more of {_TESTS}, not {on!r}.")
    if not isinstance(repeats, int | np.integer) or repeats < 1:
        raise InputError(f"`repeats` must be a positive whole number, not {repeats!r}.")
    calibration = detector._calibration
    if calibration is None or calibration.rows < _FEWEST_ROWS:
        raise InputError(
            f"A monitor compares rows with at least {_FEWEST_ROWS} held-out ones. Call "
            "jaxuq.calibrate(detector, held_out) with that many first."
        )
    if (inputs := calibration.sizes.inputs) is not None:
        raise InputError(
            f"The held-out rows are positions of {inputs[0]} inputs, and a "
            "monitor needs independent ones. Calibrate with a `mask` that keeps one "
            "random position of each input."
        )
    share = false_alarm / len(set(names))
    bets = {name: _bets(name, calibration, share, repeats) for name in sorted(names)}
    bets, progress = jax.tree.map(jnp.asarray, bets), {}
    for name, test in bets.items():
        broke = jnp.full(test.log_gains.shape[1:], -jnp.inf, jnp.float32)
        progress[name] = opened(test, broke, jnp.zeros(2, jnp.int32), jnp.array(False))
    return Monitor(detector, bets, progress)


def _log_stake(row: Array) -> jax.Array:
    """`1 / log(t + e) − 1 / log(t + 1 + e)`, which sums to 1 over the rows `t`."""
    t = row + math.e
    return jnp.log(jnp.log1p(1 / t) / (jnp.log(t) * jnp.log1p(t)))


def _won(name: str, levels: Array, value: Array) -> jax.Array:
    """Which of the `_events` a row's reading is."""
    if name == "classes":
        return jnp.equal(value, levels) == (jnp.arange(len(levels)) < len(levels) // 2)
    if name == "predictions":
        value = jnp.repeat(jnp.concat([value, -value]), len(_SHARES))
    return jnp.less(value, levels)


def _settled(name: str, bets: Bets, before: Progress, value: Array) -> Progress:
    """One test, after one more row."""
    won = _won(name, bets.thresholds, value)
    now = _total(jnp.float32(before.seen))
    stake = _log_stake(now)
    wealth = jnp.logaddexp(before.log_wealth, stake)
    openings = before.openings + jnp.exp(stake - wealth) * (now - before.openings)
    wealth += jnp.where(won[:, None], bets.log_gains[1], bets.log_gains[0])
    total = jax.nn.logsumexp(wealth)
    began = jnp.round(jnp.average(openings, weights=jnp.exp(wealth - total)))
    carry, low = jnp.divmod(before.seen[1] + 1, _CARRY)
    return Progress(
        log_wealth=wealth,
        seen=jnp.stack([before.seen[0] + carry, low]),
        alarm=before.alarm | (total >= bets.log_goal),
        openings=openings,
        log_peak=jnp.maximum(total, before.log_peak),
        began=jnp.where(total > before.log_peak, began, before.began),
    )


def _advance(
    name: str, bets: Bets, progress: Progress, values: Array, real: Array
) -> Progress:
    def step(before: Progress, row: tuple[Array, Array]) -> tuple[Progress, None]:
        value, counts = row
        after = _settled(name, bets, before, value)
        return jax.tree.map(lambda x, y: jnp.where(counts, x, y), after, before), None

    rows = values, real
    if (mesh := jax.typeof(values).sharding.mesh).explicit_axes:  # Order matters here.
        rows = jax.reshard(rows, jax.NamedSharding(mesh, jax.P()))
    return jax.lax.scan(step, progress, rows)[0]


@jax.jit
def _observed(monitor: Monitor, rows: path.Rows, count: int) -> dict[str, Progress]:
    """Every test after the first `count` rows, in one compiled program."""
    values, real = path.answer(readings, monitor.detector, rows, (*monitor._bets,))
    real &= jnp.arange(real.shape[0]) < count
    return {
        name: _advance(name, bets, monitor._progress[name], values[name], real)
        for name, bets in monitor._bets.items()
    }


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
    for chunk, count in padding.chunks(rows):
        before = monitor._progress
        real = chunk.logits.shape[0] if count is None else count
        progress = _observed(monitor, chunk, real)
        monitor = Monitor(monitor.detector, monitor._bets, progress)
        if count is not None:
            jax.block_until_ready(before)  # Or chunks would pile up in memory.
    return monitor
