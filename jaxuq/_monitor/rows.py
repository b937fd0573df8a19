"""Takes the tests of drift through the rows, one row at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._monitor import drift, wealth
from jaxuq._monitor.drift import Mix, Reading, Sets, Tails
from jaxuq._monitor.wealth import Wealth

Tests = dict[str, Tails | Mix]


@saved_as("monitor.Observed")
class Observed(NamedTuple):
    """What a monitor has had of the rows.

    Attributes:
      wealth: Of each test.
      seen: A count of the rows.
      origin: The first row's raw score, by which copies of one monitor are known, `[]`.
        It is infinite after a merge.
      counts: The recent ones of each class, for `Sets`, `[classes]`.
    """

    wealth: dict[str, Wealth]
    seen: Array
    origin: Array
    counts: Array | None


def _sets(tests: Tests) -> Sets | None:
    return next((x.sets for x in tests.values() if isinstance(x, Mix)), None)


def started(tests: Tests) -> Observed:
    sets = _sets(tests)
    return Observed(
        {name: wealth.broke(x, len(drift.FRACTIONS)) for name, x in tests.items()},
        wealth.as_count(0),
        np.zeros((), np.float32),
        None if sets is None else np.zeros_like(sets.shares),
    )


def _after(tests: Tests, before: Observed, row: Reading) -> Observed:
    now, counts, found = wealth.as_number(before.seen), before.counts, {}
    stake = wealth.log_stake(now)
    for name, test in tests.items():
        gains = test.gains(row.values[name], row.raw, counts)
        found[name] = wealth.settled(test, before.wealth[name], stake, now, gains)
    if (sets := _sets(tests)) is not None and counts is not None:
        counts = sets.after(counts, row.values["classes"])
    origin = jnp.where(now > 0, before.origin, row.raw)
    return Observed(found, wealth.counted(before.seen, 1), origin, counts)


def observed(tests: Tests, before: Observed, rows: Reading, real: Array) -> Observed:
    """After the rows that are `real`. For use in `jit`."""

    def step(state: Observed, row: tuple[Reading, Array]) -> tuple[Observed, None]:
        after = _after(tests, state, row[0])
        return jax.tree.map(lambda x, y: jnp.where(row[1], x, y), after, state), None

    each = rows, real
    if (mesh := jax.typeof(rows.raw).sharding.mesh).explicit_axes:  # Order matters.
        each = jax.reshard(each, jax.NamedSharding(mesh, jax.P()))
    return jax.lax.scan(step, before, each)[0]


def share_rows(replicas: list[Observed]) -> bool:
    """Whether any two of these, which are on the host, may have seen the same rows."""
    origins = [float(x.origin) for x in replicas if x.seen.any()]
    return len(origins) > 1 and (len({*origins}) < len(origins) or np.inf in origins)


def merged(tests: Tests, replicas: list[Observed], independent: bool) -> Observed:
    """Of replicas on the host."""
    each = [int(wealth.as_number(x.seen)) for x in replicas]
    found = {
        name: wealth.merged(test, [x.wealth[name] for x in replicas], each, independent)
        for name, test in tests.items()
    }
    seen = wealth.as_count(sum(each) if independent else max(each))
    counts = jax.tree.map(lambda *x: np.mean(x, 0), *(x.counts for x in replicas))
    return Observed(found, seen, np.array(np.inf, np.float32), counts)
