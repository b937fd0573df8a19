"""Sequential tests by betting, whose false-alarm rate holds for a stream of any length.

A test is a table of bets, each of which wagers one fraction of its wealth on one event.
While nothing has changed, each bet's wealth is a supermartingale, and so is their mean.
By Ville's inequality, that ever reaches `1 / risk` with probability at most `risk`.

New bets open at every step, with stakes that sum to 1 over all time, so a long quiet
stretch leaves little to win back. This is the Shiryaev–Roberts statistic with a prior
on the time of the change, whose posterior mean says when that was.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array

_CARRY = 2**30
_MEMORY, _CEILING = 1000, 1.5  # Of recent evidence: in steps, and in log goals
# Of the replicas' mean, and of their product. The rest covers the stakes yet to open.
_MERGED_SHARE = 0.4


@saved_as("monitor.Terms")
class Terms(NamedTuple):
    """What every test has."""

    log_shares: Array  # [events], the weight of each of an event's bets
    log_goal: Array  # [], the total wealth that raises the alarm
    repeats: Array  # [], how many steps count as one

    def weighted(self, logs: Array) -> jax.Array:
        return jnp.asarray(logs + self.log_shares[..., None])

    def log_mean(self, logs: Array) -> jax.Array:
        """Over all bets."""
        return jax.nn.logsumexp(self.weighted(logs), (-2, -1))


def terms(shares: np.ndarray, fractions: int, risk: float, repeats: float) -> Terms:
    """For events with these `shares` of the stakes, each at so many `fractions`."""
    found = np.log(shares / fractions), -np.log(risk), repeats
    return Terms(*(np.asarray(x, np.float32) for x in found))


class Test(Protocol):
    @property
    def terms(self) -> Terms: ...

    def log_total(self, logs: Array) -> jax.Array:
        """The wealth that is held against the goal, from each bet's."""


@saved_as("monitor.Wealth")
class Wealth(NamedTuple):
    """Of one test. The tables are `[events, fractions]`."""

    logs: Array
    openings: Array  # The mean row at which each bet's wealth was staked
    lately: Array  # Page's CUSUM of each bet's log gains, which fades and has a ceiling
    log_peak: Array  # [], the greatest total so far
    began: Array  # [], the mean of the `openings` at that peak


def broke(test: Test, fractions: int) -> Wealth:
    """Before any bet has opened."""
    zeros = np.zeros((len(test.terms.log_shares), fractions), np.float32)
    return Wealth(zeros - np.inf, zeros, zeros, *np.array([-np.inf, 0], np.float32))


def counted(count: Array, more: Array | int) -> jax.Array:
    """A count, `[2]` in base `_CARRY` since int32 would overflow, after some `more`."""
    carry, low = jnp.divmod(count[1] + more, _CARRY)
    return jnp.stack([count[0] + carry, low])


def as_number(count: Array) -> Array:
    """An int64, or under `jit` a float32."""
    exact = not isinstance(count, jax.core.Tracer)
    count = np.asarray(count, np.int64) if exact else jnp.float32(count)
    return count[..., 0] * _CARRY + count[..., 1]


def as_count(number: int) -> np.ndarray:
    return np.array(divmod(number, _CARRY), np.int32)


def unstaked(steps: Array) -> Array:
    """What the bets that open from here on will stake."""
    return 1 / np.log(steps + math.e)


def log_stake(step: Array, steps: int = 1) -> jax.Array:
    """The fall in `unstaked` over so many `steps`, in a form that float32 keeps."""
    t = step + math.e
    return jnp.log(jnp.log1p(steps / t) / (jnp.log(t) * jnp.log(t + steps)))


def with_peak(test: Test, wealth: Wealth) -> Wealth:
    """With the present total as its peak, if that is the greater."""
    total, weighted = test.log_total(wealth.logs), test.terms.weighted(wealth.logs)
    began = jnp.round(jnp.sum(wealth.openings * jax.nn.softmax(weighted, None)))
    return wealth._replace(
        log_peak=jnp.maximum(total, wealth.log_peak),
        began=jnp.where(total > wealth.log_peak, began, wealth.began),
    )


def settled(
    test: Test, before: Wealth, stake: Array, row: Array, log_gains: Array
) -> Wealth:
    """After new bets have opened at this `row`, and all have won or lost."""
    logs = jnp.logaddexp(before.logs, stake)
    faded = before.lately * (1 - 1 / (_MEMORY * test.terms.repeats))
    after = before._replace(
        logs=logs + log_gains,
        openings=before.openings + jnp.exp(stake - logs) * (row - before.openings),
        lately=jnp.clip(faded + log_gains, 0, _CEILING * test.terms.log_goal),
    )
    return with_peak(test, after)


def _evidence(test: Test, log_total: Array) -> jax.Array:
    return jax.nn.softplus(log_total) / jax.nn.softplus(test.terms.log_goal)


def greatest(test: Test, wealth: Wealth) -> jax.Array:
    """The most evidence so far. It is 0 with no wealth, and 1 at the goal."""
    return _evidence(test, wealth.log_peak)


def recent(test: Test, wealth: Wealth) -> jax.Array:
    """Likewise the present evidence, as far as it was won lately."""
    log_total = test.log_total(jnp.minimum(wealth.logs, wealth.lately))
    return _evidence(test, jnp.minimum(log_total, wealth.log_peak))


def merged(
    test: Test,
    replicas: Sequence[Wealth],
    steps: Sequence[int],
    independent: bool,
    schedule: Callable[[Array], Array] = unstaked,
) -> Wealth:
    """One wealth, from those of replicas that have taken so many `steps`. On the host.

    With its stakes yet to open, a replica's wealth is a supermartingale that starts at
    1. So is the replicas' mean, which keeps a change that only one of them saw. If they
    are `independent`, so is their product, which adds up what each saw of one change.
    """
    each = Wealth(*(np.array(x, np.float64) for x in zip(*replicas, strict=True)))
    share = math.log((_MERGED_SHARE if independent else 1) / len(replicas))
    logs = special.logsumexp(each.logs, 0) + share
    if independent:
        unopened = np.log(schedule(np.array(steps)))[:, None, None]
        product = np.logaddexp(each.logs, unopened).sum(0)
        with np.errstate(divide="ignore"):
            product += np.log(-np.expm1(np.minimum(unopened.sum() - product, 0)))
        logs = np.logaddexp(logs, product + math.log(_MERGED_SHARE))
    # A replica's rows lie evenly among those of all.
    stretch = sum(steps) / np.maximum(steps, 1) if independent else np.ones(len(steps))
    richest, first = np.argmax(each.logs, 0)[None], each.log_peak.argmax()
    lately = each.lately.sum(0) if independent else each.lately.max(0)
    found = (
        logs,
        np.take_along_axis(each.openings * stretch[:, None, None], richest, 0)[0],
        lately.clip(max=_CEILING * float(test.terms.log_goal)),
        each.log_peak[first] + share,
        np.round(each.began[first] * stretch[first]),
    )
    return with_peak(test, Wealth(*(np.asarray(x, np.float32) for x in found)))
