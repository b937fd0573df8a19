"""The tests on labels, and what a monitor does with replicas and updated detectors."""

import functools

import chex
import jax
import numpy as np
import pytest
from scipy import stats

import jaxuq
from jaxuq import InputError, InputWarning
from jaxuq._monitor import harm

ROWS = 512
USUAL = 0.1  # The error rate of `answered` rows, with no harm


def answered(count, seed, harm=0.0):
    """Rows that err with a chance of `0.4 (1 − margin)³`, and `harm` more in all."""
    random = np.random.default_rng(seed)
    margin = random.random(count)
    chance = 0.4 * (1 - margin) ** 3
    wrong = random.random(count) < chance + harm * (1 - chance) / (1 - USUAL)
    logits = np.stack([2 + margin, 0 * margin], 1, dtype=np.float32)
    return jaxuq.Activations({}, logits), wrong.astype(int)


@functools.cache
def detector(max_error=None):
    held_out, labels = answered(2048, 0)
    fitted = jaxuq.fit(held_out[:9], None, jaxuq.Margin())
    return jaxuq.calibrate(fitted, held_out, labels=labels, max_error=max_error)


def watched(false_alarm=0.01, max_error=None, **options):
    return jaxuq.watch(detector(max_error), false_alarm, on="accuracy", **options)


def reviewed(seed, harm=0.0, max_error=None, count=ROWS, **amount):
    rows, labels = answered(count, [seed, 1], harm)
    review = jaxuq.review(detector(max_error), rows, jax.random.key(0), **amount)
    return {"review": review, "labels": labels[review.rows]}


def after(monitor, seeds, **options):
    for seed in seeds:
        monitor = jaxuq.observe(monitor, **reviewed(seed, **options))
    return monitor


def with_gaps(given, gaps):
    return given | {"labels": np.where(gaps, -100, given["labels"])}


def is_accepted(given):
    return given["review"].chances < 1


pytestmark = pytest.mark.slow


def test_the_ladder_spends_just_the_false_alarm_rate():
    """Summed exactly over the held-out errors, at each of some true error rates."""
    for true in (0.005, 0.1, 0.4):
        spent = 0
        for wrong in range(300):
            bounds, shares = harm._ladder(wrong, 500, 0.01)
            fair = np.flatnonzero(bounds >= true)
            risk = 0.01 * shares[fair[0]] if len(fair) else 1
            spent += stats.binom.pmf(wrong, 500, true) * risk
        assert spent <= 0.01
    assert spent > 0.008


def test_the_stakes_sum_to_one():
    labels = np.arange(100_000, dtype=np.float32)
    staked = np.exp(harm.log_stake(labels), dtype=float).cumsum()
    np.testing.assert_allclose(staked + harm.unstaked(labels + 1), 1, atol=1e-5)


@pytest.mark.parametrize("amount", [{"budget": 64}, {"audit": 0.2}])
def test_a_fall_is_caught_and_dated_and_a_recovery_shows(amount):
    quiet = after(watched(), range(4), **amount)
    assert quiet.evidence["accuracy"] < 0.5
    fallen = after(quiet, range(4, 10), harm=0.2, **amount)
    assert fallen.alarm
    assert 1 < fallen.recent["accuracy"] <= fallen.evidence["accuracy"]
    assert fallen.began == pytest.approx(4 * ROWS, abs=400)
    recovered = after(fallen, range(10, 22), **amount)
    assert recovered.alarm
    assert recovered.recent["accuracy"] < 0.7
    assert recovered.evidence["accuracy"] >= fallen.evidence["accuracy"]


def test_a_fall_within_the_tolerance_raises_no_alarm():
    assert not after(watched(tolerance=0.2), range(10), harm=0.2, budget=64).alarm


def test_a_broken_goal_is_named():
    monitor = watched(max_error=0.05, tolerance=0.5)
    assert not after(monitor, range(8), max_error=0.05, audit=0.2).alarm
    found = after(monitor, range(8), harm=0.15, max_error=0.05, audit=0.2).evidence
    assert found["max_error"] > 1 > found["accuracy"]


@pytest.mark.parametrize("count", [1, 32, ROWS])
@pytest.mark.parametrize("answers", [(1, 1), (1, 0.3), (0.3, 1)])
def test_labels_are_weighted_so_that_no_bet_is_favoured(monkeypatch, count, answers):
    """Rejected rows err four times as often, and each side has its own `answers`."""
    read = []
    monkeypatch.setattr(
        "jaxuq._monitor.labels._advanced",
        lambda _, state, labels, real: (
            read.append(np.array(labels[:2])[:, :real]) or state
        ),
    )
    monkeypatch.setattr("jaxuq._monitor.labels._warn_of_a_skipped_side", lambda *_: 0)
    monitor, random = watched(max_error=0.05), np.random.default_rng(0)
    monitor = jaxuq.Monitor(
        monitor.detector,
        monitor._plan._replace(
            of_labels={"accuracy": monitor._plan.of_labels["accuracy"]}
        ),
        monitor._rows,
        monitor._labels,
    )
    for seed in range({1: 300, 32: 100, ROWS: 30}[count]):
        given = reviewed(seed, max_error=0.05, count=count, audit=0.2)
        rates = np.take(answers, is_accepted(given).astype(int))
        monitor = jaxuq.observe(
            monitor, **with_gaps(given, random.random(len(rates)) > rates)
        )
    wrong, weight = np.hstack(read)
    excess = weight * (wrong - USUAL)
    deviations = excess.sum() / np.linalg.norm(excess)
    assert deviations < 2.5
    assert deviations > -3 or count < ROWS


def test_a_label_counts_once_however_it_comes(tmp_path):
    given = reviewed(0, harm=0.2, audit=0.2)
    whole = jaxuq.observe(watched(), **given)
    assert whole.labelled == len(given["labels"])
    jaxuq.save(whole, tmp_path / "monitor")
    again = jaxuq.observe(jaxuq.load(tmp_path / "monitor"), **given)
    chex.assert_trees_all_equal(again, whole)
    with pytest.warns(InputWarning, match="accepted rows has a label"):
        early = jaxuq.observe(watched(), **with_gaps(given, is_accepted(given)))
    assert early.labelled <= 2
    late = jaxuq.observe(early, **given)
    assert late.labelled == pytest.approx(whole.labelled, abs=5)


def test_wrong_labels_are_allowed_for():
    monitors = watched(), watched()
    for seed in range(8):
        given = reviewed(seed, budget=128)
        given["labels"] ^= np.random.default_rng(seed).random(128) < 0.15
        monitors = [
            jaxuq.observe(x, **given, noise=noise)
            for x, noise in zip(monitors, (0, 0.15), strict=True)
        ]
    assert [x.alarm for x in monitors] == [True, False]


def test_replicas_add_up_what_none_shows_alone():
    replicas = [after(watched(), [seed], harm=0.17, budget=64) for seed in range(8)]
    replicas = [x for x in replicas if not x.alarm]
    merged = replicas[0].merge(*replicas[1:])
    assert merged.alarm
    assert merged.labelled == 64 * len(replicas)
    chex.assert_trees_all_equal_shapes_and_dtypes(merged, replicas[0])
    quiet = [after(watched(), [seed], budget=64) for seed in range(8)]
    merged = quiet[0].merge(*quiet[1:])
    assert merged.evidence["accuracy"] < 0.3
    chex.assert_trees_all_equal(after(merged, range(8), budget=64), merged)


def test_what_replicas_share_counts_once():
    one = after(watched(), [0], harm=0.17, budget=64)
    logs = one._labels.wealth["accuracy"].logs
    with pytest.warns(InputWarning, match="same rows or reviews"):
        merged = one.merge(*[one] * 7)
    chex.assert_trees_all_close(merged._labels.wealth["accuracy"].logs, logs, rtol=1e-5)
    assert merged.evidence["accuracy"] <= one.evidence["accuracy"]
    assert merged.labelled == one.labelled
    with pytest.raises(InputError, match="other tests, settings"):
        one.merge(watched(tolerance=0.05))


def test_an_update_leaves_the_tests_of_labels_alone():
    given = reviewed(0, harm=0.4, budget=128)
    monitor = jaxuq.observe(watched(), **given)
    updated = jaxuq.update(detector(), *given.values())
    assert monitor.alarm
    assert monitor.with_detector(updated).evidence == monitor.evidence
    assert monitor.with_detector(updated).detector is updated
    other_goal = monitor.with_detector(detector(0.05))
    assert other_goal.evidence == {"accuracy": 0, "max_error": 0}


def test_bad_input_is_named():
    given = reviewed(0)
    for call, message in [
        (lambda: jaxuq.observe(jaxuq.watch(detector()), **given), "on='accuracy'"),
        (lambda: jaxuq.observe(watched(), given["review"]), "by name"),
        (lambda: jaxuq.observe(watched(), review=given["review"]), "by name"),
        (lambda: jaxuq.observe(watched()), "Give some `activations`"),
        (lambda: jaxuq.observe(watched(), **given | {"labels": [0]}), "one for each"),
        (lambda: jaxuq.observe(watched(), **given, noise=5), "`noise` is a share"),
        (lambda: watched(tolerance=2), "`tolerance` is a share"),
        (lambda: watched().merge(detector()), "Expected a monitor"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    unlabelled = jaxuq.calibrate(detector(), answered(ROWS, 0)[0])
    with pytest.raises(InputError, match="held-out labels"):
        jaxuq.watch(unlabelled, on="accuracy")
