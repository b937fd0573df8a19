"""One call for a verdict and a monitor, and monitors of updated detectors."""

import functools

import chex
import jax
import numpy as np
import pytest
from crowds import NEW, familiar, fitted, joined, of_classes

import jaxuq

pytestmark = pytest.mark.slow
ROWS = 512


@functools.cache
def detector(kind="classifier"):
    held_out, labels = familiar(2000, 1, kind)
    return jaxuq.calibrate(fitted(kind), held_out, labels=labels)


def restyled(seed):
    """Two rows in five have an offset that changes no answer."""
    rows, labels = familiar(ROWS, seed)
    rows.layers["a"][np.arange(ROWS) % 5 < 2, :12] += 1.5
    return rows, labels


def harmed(seed):
    """Two rows in five are of a new class."""
    classes = np.where(np.arange(ROWS) % 5 < 2, NEW, familiar(ROWS, seed)[1])
    return of_classes(classes, seed)[0], np.where(classes == NEW, jaxuq.OTHER, classes)


def updated(traffic):
    found = detector()
    for seed in range(10, 14):
        rows, labels = traffic(seed)
        review = jaxuq.review(found, rows, jax.random.key(0))
        found = jaxuq.update(found, review, labels[review.rows])
    return found


def test_judge_gives_what_the_three_calls_do():
    rows, monitor = restyled(2)[0][:500], jaxuq.watch(detector())
    expected = (
        jaxuq.guard(jaxuq.Activations, detector())(rows.layers, rows.logits),
        jaxuq.assess(detector(), rows),
        jaxuq.observe(monitor, rows),
    )
    found = jaxuq.judge(monitor, rows)
    chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=1e-5)
    assert found[2].seen == 500


def test_judge_takes_groups_a_lone_row_and_a_regressor_under_jit():
    held_out, groups = familiar(ROWS, 1, "regressor")[0], np.arange(ROWS) % 2
    guard = jaxuq.calibrate(fitted("regressor"), held_out, groups=groups)
    monitor = jaxuq.watch(guard, on=("novelty", "predictions"))
    verdict, said, after = jax.jit(jaxuq.judge)(monitor, held_out[3], groups=1)
    np.testing.assert_allclose(verdict.prediction, held_out.logits[3])
    assert (verdict.accepted.shape, said, after.seen) == ((), None, 1)
    with pytest.raises(jaxuq.InputError, match="calibrated by group"):
        jaxuq.judge(monitor, held_out)


def test_what_labels_showed_harmless_raises_no_more_alarms():
    monitor = jaxuq.observe(jaxuq.watch(detector()), restyled(2)[0])
    assert monitor.alarm
    assert monitor.with_detector(detector()).alarm
    going_on = monitor.with_detector(updated(restyled))
    chex.assert_trees_all_equal_shapes_and_dtypes(going_on, monitor)
    for seed in range(20, 28):
        going_on = jaxuq.observe(going_on, restyled(seed)[0])
    assert not going_on.alarm
    assert going_on.seen == 9 * ROWS
    junk = jax.tree.map(lambda x: x[:, ::-1], familiar(ROWS // 4, 3)[0])
    assert jaxuq.observe(going_on, joined(restyled(4)[0][: -ROWS // 4], junk)).alarm


def test_what_labels_showed_harmful_still_does():
    monitor = jaxuq.watch(detector()).with_detector(updated(harmed))
    assert jaxuq.observe(monitor, harmed(2)[0]).alarm


def test_no_alarm_is_lifted_by_labels_of_junk_or_of_other_rows():
    def with_junk(seed):
        rows, labels = familiar(ROWS, seed)
        odd = jax.tree.map(lambda x: 9 * x[:, ::-1], rows[: ROWS // 2])
        marked = np.where(np.arange(ROWS) < ROWS // 2, jaxuq.OTHER, labels)
        return joined(odd, rows[ROWS // 2 :]), marked

    monitor = jaxuq.observe(jaxuq.watch(detector()), with_junk(2)[0])
    for traffic in (with_junk, functools.partial(familiar, ROWS)):
        assert monitor.with_detector(updated(traffic)).alarm


def test_a_new_calibration_starts_the_tests_again():
    monitor = jaxuq.observe(jaxuq.watch(detector()), restyled(2)[0])
    held_out = joined(*(restyled(seed)[0] for seed in range(3, 7)))[:2000]
    monitor = monitor.with_detector(jaxuq.calibrate(fitted(), held_out))
    assert not jaxuq.observe(monitor, restyled(8)[0]).alarm
