"""From the labels of a review to the weighted ones that the tests of harm bet on.

Gaps are taken to be random among a review's accepted rows, and among its rejected ones.
The accuracy needs both sides in their right proportion, so the side with more labels
gives only its share of them. The others count once that side has caught up.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import checks, padding
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector.feedback import ledger
from jaxuq._detector.feedback.learner import agrees
from jaxuq._detector.feedback.ledger import Ledger
from jaxuq._detector.feedback.memory import appended
from jaxuq._monitor import harm, wealth
from jaxuq._monitor.harm import Label, Limits
from jaxuq._monitor.wealth import Wealth
from jaxuq._review.labels import Returned
from jaxuq._review.reviewing import DEFAULT_AUDIT, Contents

_FEWEST_SKIPPED = 10  # Rows of one side without a label, that cannot be chance


@saved_as("monitor.Labelled")
class Labelled(NamedTuple):
    """What a monitor has had of reviews."""

    wealth: dict[str, Wealth]
    steps: dict[str, Array]  # For each test, a count of its labels
    rows: Array  # A count of the rows that were reviewed
    audit: Array  # [], the last chance that an accepted row had
    ledger: Ledger  # With an entry for each label and test


def started(tests: dict[str, Limits]) -> Labelled:
    return Labelled(
        {name: wealth.broke(x, len(harm.FRACTIONS)) for name, x in tests.items()},
        dict.fromkeys(tests, wealth.as_count(0)),
        wealth.as_count(0),
        np.array(DEFAULT_AUDIT, np.float32),
        ledger.empty(),
    )


def _rate(review: Contents, earlier_audit: float) -> float:
    """The review's `audit`, or else its `budget` over its rows.

    It sets the size of the bets, so it must not depend on which rows came. A review of
    a few rows may not show its `audit`, and then has that of the one before.
    """
    chances, accepted = np.asarray(review.chances), review.judged.accepted
    audits = chances[accepted]
    if np.sum(chances[~accepted] == 1) == review.counts[0]:
        if (audits == earlier_audit).all():
            return earlier_audit
        if (audits == audits[0]).all() and (len(audits) > 1 or audits[0] == 1):
            return float(audits[0])
    return float(min(len(chances) / review.counts.sum(), harm.HEAVIEST * chances.min()))


def _in_proportion(
    side: np.ndarray, new: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """As many `new` labels as keep the sides in proportion, and a weight for each."""
    picked, answered = np.bincount(side, None, 2), np.bincount(side, new, 2)
    wanted = picked * np.min(answered[picked > 0] / picked[picked > 0])
    counts = np.minimum(np.ceil(wanted - 1e-9), answered).astype(int)
    taken = np.zeros_like(new)
    for k, count in enumerate(counts):
        taken[random.choice(np.flatnonzero(new & (side == k)), count, False)] = True
    return taken, (wanted / counts.clip(1))[side]


def _stand_ins(side: np.ndarray, given: np.ndarray) -> np.ndarray:
    """One gap of each side, which counts as a right answer.

    Otherwise, reviews of a few rows would count only when their audits came back.
    """
    gaps = np.flatnonzero(~given)
    first = gaps[np.unique(side[gaps], return_index=True)[1]]
    return np.isin(np.arange(len(given)), first)


def _warn_of_a_skipped_side(side: np.ndarray, given: np.ndarray) -> None:
    for k, name in enumerate(("rejected", "accepted")):
        own = given[side == k]
        if len(own) >= _FEWEST_SKIPPED and given.any() and not own.any():
            checks.warn(
                f"None of this review's {len(own)} {name} rows has a label, so the "
                "others cannot show the accuracy. Label those too, and observe the "
                "review again with all of its labels."
            )


@jax.jit
def _advanced(
    test: Limits, before: tuple[Wealth, Array], labels: Label, count: int
) -> tuple[Wealth, Array]:
    """A test's wealth and steps, after the first `count` labels."""

    def step(i: Array, state: tuple[Wealth, Array]) -> tuple[Wealth, Array]:
        (found, steps), label = state, jax.tree.map(lambda x: x[i], labels)
        stake = harm.log_stake(wealth.as_number(steps))
        found = wealth.settled(test, found, stake, label.row, test.gains(label))
        return found, wealth.counted(steps, 1)

    return jax.lax.fori_loop(0, count, step, before)


def observed(
    tests: dict[str, Limits],
    before: Labelled,
    review: Contents,
    labels: Returned,
    noise: float,
) -> Labelled:
    """After those of the `labels` that have not counted yet, in their rows' order."""
    traffic, rows = int(review.counts.sum()), int(wealth.as_number(before.rows))
    if not len(review.rows):
        return before._replace(rows=jnp.asarray(wealth.as_count(rows + traffic)))
    accepted, given = np.asarray(review.judged.accepted), labels.given
    key = int(review.id[0])
    side, entries = accepted.astype(int), jax.device_get(before.ledger)
    _warn_of_a_skipped_side(side, given)
    _, (new, audits), is_first = ledger.entered(entries, key, np.stack([given] * 2))
    new |= is_first & _stand_ins(side, given)
    taken, shares = _in_proportion(side, new, np.random.default_rng(key))
    audits &= accepted
    entries, *_ = ledger.entered(entries, key, np.stack([taken & given, audits]))

    rate, rows = _rate(review, float(before.audit)), rows + is_first * traffic
    wrong = given & ~agrees(review.judged.details.answers, labels.labels, labels.other)
    places = max(rows - traffic, 0) + np.asarray(review.rows, float)
    used = {harm.NAME: (taken, shares), harm.GOAL: (audits, np.ones_like(shares))}
    found, steps = dict(before.wealth), dict(before.steps)
    for name, test in tests.items():
        chosen, share = used[name]
        columns = wrong, share * rate / review.chances, rate, noise, places
        read = Label(*np.array(np.broadcast_arrays(*columns), np.float32)[:, chosen])
        for chunk, count in padding.chunks(read) if chosen.any() else ():
            state, real = (found[name], steps[name]), count or len(chunk.row)
            found[name], steps[name] = _advanced(test, state, chunk, real)
    audit = np.append(before.audit, review.chances[accepted & is_first])[-1]
    after = Labelled(found, steps, wealth.as_count(rows), np.asarray(audit), entries)
    return jax.device_put(after)


def _joined(ledgers: list[Ledger]) -> Ledger:
    """With the latest entries of each."""
    keys, counted = (np.stack(x, 1).ravel()[::-1] for x in zip(*ledgers, strict=True))
    distinct, latest, entry = np.unique(keys, return_index=True, return_inverse=True)
    bits = np.zeros_like(distinct)
    np.bitwise_or.at(bits, entry, counted)
    order = np.argsort(-latest)
    order = order[distinct[order] > 0]
    return Ledger(*map(appended, ledger.empty(), (distinct[order], bits[order])))


def share_reviews(replicas: list[Labelled]) -> bool:
    """Whether one review was given to several of these, which are on the host."""
    keys = np.concatenate([x.ledger.keys[x.ledger.keys > 0] for x in replicas])
    return len(np.unique(keys)) < len(keys)


def merged(
    tests: dict[str, Limits], replicas: list[Labelled], independent: bool
) -> Labelled:
    """Of replicas on the host."""
    found, steps = {}, dict[str, Array]()
    total = sum if independent else max
    for name, test in tests.items():
        each = [int(wealth.as_number(x.steps[name])) for x in replicas]
        own = [x.wealth[name] for x in replicas]
        found[name] = wealth.merged(test, own, each, independent, harm.unstaked)
        steps[name] = wealth.as_count(total(each))
    rows = wealth.as_count(total(int(wealth.as_number(x.rows)) for x in replicas))
    entries = _joined([x.ledger for x in replicas])
    return Labelled(found, steps, rows, replicas[0].audit, entries)
