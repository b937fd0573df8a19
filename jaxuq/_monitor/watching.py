"""`watch`, and the `Monitor` that it returns."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import checks
from jaxuq._core.naming import saved_as
from jaxuq._core.sharding import check_on_host, to_host
from jaxuq._core.types import Array, InputError
from jaxuq._detector import dependence
from jaxuq._detector.calibration.record import Calibration
from jaxuq._detector.detector import Detector, check_detector
from jaxuq._monitor import drift, harm, labels, mix, rows, wealth
from jaxuq._monitor.drift import Tails
from jaxuq._monitor.harm import Limits
from jaxuq._monitor.labels import Labelled
from jaxuq._monitor.rows import Observed
from jaxuq._monitor.wealth import Test, Wealth

DEFAULT_TOLERANCE = 0.01
_NAMES = *drift.NAMES, harm.NAME
_FEWEST_ROWS = 50
_SUSPECT = 0.5  # The evidence from which a test starts again, once its cause is excused


@saved_as("monitor.Plan")
class Plan(NamedTuple):
    """A monitor's tests, and the arguments of `watch` that they were made with."""

    of_rows: drift.Tests
    of_labels: dict[str, Limits]
    settings: Array  # [3]: `false_alarm`, `tolerance` and `repeats`

    @property
    def on(self) -> tuple[str, ...]:
        return tuple(sorted({*self.of_rows, *self.of_labels} - {harm.GOAL, mix.NAME}))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Monitor:
    """What `watch` returns: a pytree of arrays, to pass to `observe` and `save`.

    Attributes:
      detector: The calibrated detector whose scores are watched.
    """

    detector: Detector
    _plan: Plan
    _rows: Observed
    _labels: Labelled | None

    @property
    def _tests(self) -> dict[str, tuple[Test, Wealth]]:
        tests: dict[str, Test] = {**self._plan.of_rows, **self._plan.of_labels}
        found = self._rows.wealth | (self._labels.wealth if self._labels else {})
        return {name: (tests[name], found[name]) for name in sorted(tests)}

    def _by_name(self, measure: Callable[[Test, Wealth], Array]) -> dict[str, Array]:
        found = {name: measure(*x) for name, x in self._tests.items()}
        if mix.NAME in found:
            found["classes"] = jnp.maximum(found["classes"], found.pop(mix.NAME))
        return found

    @property
    def alarm(self) -> Array:
        """Whether any test has raised the alarm, a scalar bool. It then stays on."""
        alarms = (x.log_peak >= test.terms.log_goal for test, x in self._tests.values())
        return functools.reduce(operator.or_, alarms)

    @property
    def evidence(self) -> dict[str, Array]:
        """For each name in `on`, the most evidence so far. At 1 it raises the alarm.

        Beside `"accuracy"` is `"max_error"`, if the detector has that goal.
        """
        return self._by_name(wealth.greatest)

    @property
    def recent(self) -> dict[str, Array]:
        """Likewise the evidence of about the last thousand rows, or labels.

        It is never above `evidence`, and falls back below 1 once the traffic recovers.
        """
        return self._by_name(wealth.recent)

    @property
    def seen(self) -> Array:
        """How many rows have counted: an int64, or under `jit` a float32."""
        return wealth.as_number(self._rows.seen)

    @property
    def labelled(self) -> Array:
        """Likewise the labels for `"accuracy"`, with up to two gaps in each review."""
        labelled = self._labels
        return (
            wealth.as_number(labelled.steps[harm.NAME]) if labelled else 0 * self.seen
        )

    @property
    def began(self) -> Array:
        """About how many rows came before the change. It means little with no alarm.

        A change that labels have shown is dated by the rows that were reviewed.
        """
        tests = self._tests.values()
        strongest = jnp.stack([wealth.greatest(*x) for x in tests]).argmax(0)
        dates = [x.began for _, x in tests]
        return jnp.choose(strongest, dates, mode="clip")

    def with_detector(self, detector: Detector) -> "Monitor":
        """The monitor that goes on with this detector, as from `update` or `adapt`.

        If labels have shown the recent traffic to be answered about as well as the
        held-out rows, such rows no longer count for `"novelty"` or `"errors"`, and an
        alarm of those two is lifted. A test of the rows also starts again if the
        detector was calibrated anew. The tests of labels go on, unless the fit or the
        goal is another. After `update`, no shape changes. It runs on the host.
        """
        check_on_host("Monitor.with_detector", self, detector)
        old = jax.tree.map(to_host, self._plan)
        plan = _planned(detector, old.on, old.settings)
        blank = _started(detector, plan)
        fresh, before = blank._rows, self._rows
        kept = {
            name: x
            for name, x in before.wealth.items()
            if _goes_on(old.of_rows[name], x, plan.of_rows.get(name))
        }
        windows = before.windows if mix.NAME in kept else fresh.windows
        observed = before._replace(wealth=fresh.wealth | kept, windows=windows)
        if self._labels and _are_equal(_promise(detector), _promise(self.detector)):
            plan = plan._replace(of_labels=old.of_labels)
            return Monitor(detector, jax.device_put(plan), observed, self._labels)
        return dataclasses.replace(blank, _rows=observed)

    def merge(self, *others: "Monitor") -> "Monitor":
        """One monitor with the evidence of this one and of its replicas.

        They come from the same call of `watch`, and have each seen their own part of
        the traffic. The chance that any such merge ever raises a false alarm is at most
        `false_alarm`, so act on its alarm and not on each replica's. Let the replicas
        go on from their own monitors, and merge them all afresh whenever you like. The
        result has this one's detector. It runs on the host.
        """
        check_on_host("Monitor.merge", self, others)
        for other in others:
            check_monitor(other)
        if not others:
            return self
        parts = [(x._plan, x._rows, x._labels) for x in (self, *others)]
        parts = jax.tree.map(to_host, parts)
        plans, observed, labelled = map(list, zip(*parts, strict=True))
        if not all(_are_equal(_unexcused(x), _unexcused(plans[0])) for x in plans):
            raise InputError(
                "These monitors have other tests, settings or held-out rows. Start "
                "every replica from the same monitor, which jaxuq.save can share."
            )
        plan, of_labels = plans[0], None
        shared = (
            rows.share_rows(observed),
            self._labels and labels.share_reviews(labelled),
        )
        if any(shared):
            checks.warn(
                "These monitors may have had the same rows or reviews, or one is a "
                "merge, so their evidence is averaged and not added up. Give each "
                "replica a new monitor and its own reviews, and merge all in one call."
            )
        if self._labels:
            of_labels = labels.merged(plan.of_labels, labelled, not shared[1])
        found = rows.merged(plan.of_rows, observed, not shared[0]), of_labels
        return Monitor(self.detector, self._plan, *jax.device_put(found))

    def __repr__(self) -> str:
        return f"Monitor({self.detector}, on={self._plan.on}, alarm={self.alarm})"


def check_monitor(monitor: Monitor) -> None:
    if not isinstance(monitor, Monitor):
        raise InputError(
            f"Expected a monitor, not {type(monitor).__name__}. Make one with "
            "jaxuq.watch(detector)."
        )


def _are_equal(first: Any, second: Any) -> bool:
    if jax.tree.map(np.shape, first) != jax.tree.map(np.shape, second):
        return False
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(np.allclose(*x, 1e-5, 0) for x in pairs)


def _unexcused(tests: Any) -> Any:
    """Any tree of tests, without what `update` has learnt."""

    def of_test(x: Any) -> Any:
        if not isinstance(x, Tails) or x.excused is None:
            return x
        return x._replace(excused=np.full_like(x.excused, np.inf))

    return jax.tree.map(of_test, tests, is_leaf=lambda x: isinstance(x, Tails))


def _goes_on(old: Test, found: Wealth, new: Test | None) -> bool:
    """Whether a test of the rows keeps its wealth when it becomes the `new` one."""
    is_excused = not (_are_equal(new, _unexcused(new)) or _are_equal(new, old))
    is_lifted = is_excused and wealth.greatest(old, found) > _SUSPECT
    return _are_equal(_unexcused(new), _unexcused(old)) and not is_lifted


def _promise(detector: Detector) -> tuple[Any, ...]:
    """What the tests of labels are about: the fit, and the bound on its errors."""
    calibration = detector._calibration
    assert calibration is not None
    assert calibration.feedback is not None
    return to_host(calibration.feedback.stamp).view("u1"), calibration.request.max_error


def _calibration(detector: Detector) -> Calibration:
    """On the host, if rows can be compared with it."""
    check_detector(detector)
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
    return jax.tree.map(to_host, calibration)


def _planned(detector: Detector, on: Collection[str], settings: Array) -> Plan:
    """The tests share the false-alarm rate equally."""
    calibration = _calibration(detector)
    false_alarm, tolerance, repeats = settings.tolist()
    share = false_alarm / len(on)
    of_rows: drift.Tests = {}
    for name in sorted({*on} - {harm.NAME}):
        of_rows |= drift.tests(name, calibration, share, repeats)
    if harm.NAME not in on:
        return Plan(of_rows, {}, settings)
    return Plan(of_rows, harm.tests(calibration, share, tolerance, repeats), settings)


def _started(detector: Detector, plan: Plan) -> Monitor:
    labelled = labels.started(plan.of_labels) if plan.of_labels else None
    return Monitor(
        detector, *jax.device_put((plan, rows.started(plan.of_rows), labelled))
    )


def watch(
    detector: Detector,
    false_alarm: float = 0.01,
    *,
    on: Collection[str] = ("novelty",),
    tolerance: float = DEFAULT_TOLERANCE,
    repeats: int = 1,
) -> Monitor:
    """A monitor that raises an alarm when the traffic drifts, or the accuracy falls.

    If rows are independent draws from the distribution of the held-out rows, the chance
    that the alarm is ever raised is at most `false_alarm`. For `"accuracy"` alone, that
    holds under any drift that leaves the accuracy and the goal intact. If the held-out
    rows resemble their neighbours, as windows of a time series do, the traffic is taken
    to do so too, and each row counts for less.

    Args:
      detector: From `calibrate`. More held-out rows reveal smaller changes.
      false_alarm: That chance, over the held-out rows, the stream and all the tests.
      on: What to test for: `"novelty"`, too many unfamiliar inputs; `"errors"`, too
        many answers that look wrong; `"classes"`, another mix of predicted classes;
        `"predictions"`, another distribution of any of a regressor's outputs;
        `"accuracy"`, too many answers that the labels of reviews show to be wrong,
        among all rows or, under `max_error`, among the accepted.
      tolerance: The fall from the accuracy on held-out rows that is to raise no alarm.
      repeats: The most times that one input is expected to come. Each row counts as
        that fraction of one, so a drift takes that many times the rows to show.

    References:
      Podkopaev and Ramdas, Tracking the Risk of a Deployed Model and Detecting Harmful
      Distribution Shifts, 2022, which likewise joins a bound from held-out rows to a
      sequential test.
    """
    check_detector(detector)
    checks.check_share("false_alarm", false_alarm)
    names = [on] if isinstance(on, str) else on
    if not (
        isinstance(names, Collection) and names and all(x in _NAMES for x in names)
    ):
        raise InputError(f"`on` takes one or more of {_NAMES}, not {on!r}.")
    if not (isinstance(tolerance, int | float | np.number) and 0 <= tolerance < 1):
        raise InputError(
            f"`tolerance` is a share, such as 0.02 for two points, not {tolerance!r}."
        )
    if not isinstance(repeats, int | np.integer) or repeats < 1:
        raise InputError(f"`repeats` must be a positive whole number, not {repeats!r}.")
    settings = np.array([false_alarm, tolerance, repeats], np.float32)
    monitor = _started(detector, _planned(detector, {*names}, settings))
    if (calibration := _calibration(detector)).profile:
        span = max(map(calibration.profile.span, names))
        dependence.warn_of_long_runs(calibration.rows, span)
    return monitor
