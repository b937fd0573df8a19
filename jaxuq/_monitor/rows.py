"""Takes the tests of drift through the rows, one row at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._monitor import drift, mix, wealth
from jaxuq._monitor.drift import Reading, Tests
from jaxuq._monitor.mix import Sets, Windows
from jaxuq._monitor.wealth import Wealth


@saved_as("monitor.Observed")
class Observed(NamedTuple):
    """What a monitor has had of the rows.

    Attributes:
      wealth: Of each test.
      seen: A count of the rows.
      origin: The first row's raw score, by which copies of one monitor are known, `[]`.
        It is infinite after a merge.
      windows: For `Sets`.
    """

    wealth: dict[str, Wealth]
    seen: Array
    origin: Array
    windows: Windows | None


def started(tests: Tests) -> Observed:
    found, windows = {}, None
    for name, test in tests.items():
        if isinstance(test, Sets):
            found[name], windows = wealth.broke(test, 1), mix.closed(test)
        else:
            found[name] = wealth.broke(test, len(drift.FRACTIONS))
    return Observed(found, wealth.as_count(0), np.zeros((), np.float32), windows)


def _after(tests: Tests, before: Observed, row: Reading) -> Observed:
    now, windows, found = wealth.as_number(before.seen), before.windows, {}
    stake = wealth.log_stake(now)
    for name, test in tests.items():
        own = before.wealth[name]
        if isinstance(test, Sets):
            assert windows is not None
            predicted = row.values["classes"]
            found[name], windows = mix.after(test, own, windows, before.seen, predicted)
        else:
            gains = test.gains(row.values[name], row.raw)
            found[name] = wealth.settled(test, own, stake, now, gains)
    origin = jnp.where(now > 0, before.origin, row.raw)
    return Observed(found, wealth.counted(before.seen, 1), origin, windows)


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
    if len(replicas := [x for x in replicas if x.seen.any()] or replicas[:1]) == 1:
        return replicas[0]
    steps, found, windows = [int(wealth.as_number(x.seen)) for x in replicas], {}, None
    distinct = replicas if independent else [replicas[np.argmax(steps)]]
    for name, test in tests.items():
        each = [x.wealth[name] for x in replicas]
        if isinstance(test, Sets):
            joined = [x.windows for x in distinct if x.windows]
            found[name], windows = mix.merged(test, each, joined)
        else:
            found[name] = wealth.merged(test, each, steps, independent)
    seen = wealth.as_count(sum(steps) if independent else max(steps))
    return Observed(found, seen, np.array(np.inf, np.float32), windows)
