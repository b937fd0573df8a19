"""The test for classes that grow or shrink together, each too little to show alone.

Take a set of classes and a window of the traffic, and count the rows inside the set,
there and among the held-out rows. Their likelihood with a chance for each side, under
Jeffreys' prior, over that with the best common chance, is at most a martingale
(Wasserman, Ramdas and Balakrishnan, Universal inference, 2020). So is its mean under
a prior on all sets and all starts of the window. Any one set's term is a lower bound on
that mean, so the set may be chosen with hindsight, and no rows go to learning it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from scipy import special

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._monitor import wealth
from jaxuq._monitor.wealth import Terms, Wealth

NAME = "classes:sets"
FEWEST_CLASSES = 4  # With fewer, every set is one class or all but one.
_WINDOWS, _LEAST_SPACING = 12, 128
_STEPS = 4  # Of the stakes' clock, for each window
_DEVIATIONS = np.array([-1.5, -0.5, 0.5, 1.3], np.float32)  # That put a class in a set
_MERGED_SHARE = 0.25  # As in `wealth.merged`, but the stakes yet to open are greater.


@saved_as("monitor.Windows")
class Windows(NamedTuple):
    """They all end at the present row, and the shortest comes first."""

    counts: Array  # [windows, classes]
    log_stakes: Array  # [windows]
    starts: Array  # [windows]


@saved_as("monitor.Sets")
class Sets(NamedTuple):
    terms: Terms
    held_out: Array  # [classes], their counts
    log_priors: Array  # [classes + 1], of a set of each size

    @property
    def spacing(self) -> int:
        """The rows from the start of one window to that of the next."""
        return max(_LEAST_SPACING, 1 << len(self.held_out).bit_length())

    def log_total(self, logs: Array) -> jax.Array:
        return self.terms.log_mean(logs)


def test(counts: np.ndarray, false_alarm: float, repeats: float) -> Sets:
    """Every size of set is as likely, and a set stands for its complement too."""
    sizes = np.arange(len(counts) + 1)
    log_priors = special.betaln(sizes + 1, len(counts) - sizes + 1) + math.log(2)
    terms = wealth.terms(np.ones(_WINDOWS), 1, false_alarm, repeats)
    return Sets(terms, *(x.astype(np.float32) for x in (counts, log_priors)))


def closed(sets: Sets) -> Windows:
    zeros = np.zeros((_WINDOWS, len(sets.held_out)), np.float32)
    return Windows(zeros, zeros[:, 0] - np.inf, zeros[:, 0])


def _log_likelihood(inside: Array, rows: Array) -> jax.Array:
    """At the chance that suits the count best."""
    share = inside / rows
    return xlogy(inside, share) + xlogy(rows - inside, (rows - inside) / rows)


def _valued(sets: Sets, windows: Windows, before: Wealth) -> Wealth:
    """With each window's wealth, from the best of a few sets."""
    held_out, counts = sets.held_out[None], windows.counts
    n, t = held_out.sum(), counts.sum(1, keepdims=True).clip(1)
    excess, spread = n * counts - t * held_out, jnp.sqrt(n * t * (held_out + counts))
    members = excess[:, None] > _DEVIATIONS[None, :, None] * spread[:, None]
    a, b = (jnp.where(members, x[:, None], 0).sum(2) for x in (held_out, counts))
    gain = _log_likelihood(a, n) + _log_likelihood(b, t) - _log_likelihood(a + b, n + t)
    regret = jnp.log(4 * jnp.sqrt(n * t))  # At most (Krichevsky and Trofimov, 1981)
    terms = gain / sets.terms.repeats + jnp.take(sets.log_priors, members.sum(2))
    logs = terms.max(1, keepdims=True) - regret + windows.log_stakes[:, None]
    after = before._replace(logs=logs, openings=windows.starts[:, None], lately=logs)
    return wealth.with_peak(sets, after)


def after(
    sets: Sets, before: Wealth, windows: Windows, seen: Array, predicted: Array
) -> tuple[Wealth, Windows]:
    """After one more row, which follows so many `seen`."""
    now, is_due = wealth.as_number(seen), seen[1] % sets.spacing == 0
    stake = wealth.log_stake(now // sets.spacing * _STEPS, _STEPS)
    windows = jax.tree.map(
        lambda x, new: jnp.where(is_due, jnp.concat([new[None], x[:-1]]), x),
        windows,
        Windows(jnp.zeros_like(sets.held_out), stake, now),
    )
    row = jax.nn.one_hot(predicted[None], len(sets.held_out), dtype=jnp.float32)
    windows = windows._replace(counts=windows.counts + row)
    return _valued(sets, windows, before), windows


def merged(
    sets: Sets, replicas: Sequence[Wealth], windows: Sequence[Windows]
) -> tuple[Wealth, Windows]:
    """With the replicas' greatest wealth, and these `windows` joined by their age."""
    best = max(replicas, key=lambda x: x.log_peak)
    share = np.float32(math.log(_MERGED_SHARE))
    best = best._replace(
        log_peak=best.log_peak + share - np.float32(np.log(len(replicas)))
    )
    joined = Windows(*(np.sum(x, 0) for x in zip(*windows, strict=True)))
    joined = joined._replace(log_stakes=joined.log_stakes + share)
    return _valued(sets, joined, best), joined
