"""The monitor's false alarms and delays, by simulation."""

import dataclasses

import chex
import jax
import numpy as np
import pytest
from scipy import special, stats
from support import DATA, blobs

import jaxuq
from jaxuq._detector import dependence


def rows(scores, mask=None):
    """Rows whose `Margin` is `scores`."""
    logits = np.stack([scores + 2, np.zeros_like(scores)], -1, dtype=np.float32)
    return jaxuq.Activations({}, logits, mask)


EVERY = "novelty", "errors", "classes"
DETECTOR = jaxuq.fit(rows(np.arange(9.0)), None, jaxuq.Margin())


def monitor(seed, false_alarm=0.01, **options):
    held_out = rows(np.random.default_rng(seed).random(500))
    return jaxuq.watch(jaxuq.calibrate(DETECTOR, held_out), false_alarm, **options)


def drifted(size, seed):
    """One row in five is novel, and lies in the lowest twentieth."""
    random = np.random.default_rng(seed)
    return random.random(size) / np.where(random.random(size) < 0.2, 20, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("streams", "false_alarm"), [(40, 0.2), (500, 0.01)])
def test_false_alarms_on_long_streams(streams, false_alarm):
    observe, alarms = jax.jit(jaxuq.observe), []
    for seed in range(streams):
        traffic = rows(np.random.default_rng([seed, 1]).random(100_000))
        alarms.append(observe(monitor(seed, false_alarm), traffic).alarm)
    assert np.mean(alarms) <= false_alarm


def test_an_unlucky_held_out_set_raises_no_alarm():
    """Its lowest tenth holds 13% of the traffic, which plain p-values would show."""
    held_out = np.linspace(0.033, 1, 500)
    watched = jaxuq.watch(
        jaxuq.calibrate(DETECTOR, rows(np.r_[0.001:0.03:14j, held_out[14:]]))
    )
    traffic = np.random.default_rng(0).random(100_000)
    assert np.mean(traffic < held_out[49]) > 0.12
    assert not jaxuq.observe(watched, rows(traffic)).alarm


def test_the_bets_are_fair_at_the_beta_bounds():
    lose, win = np.exp(np.asarray(monitor(0)._plan.of_rows["novelty"].log_gains))
    ranks = np.array([5, 15, 50, 150])[:, None]
    chance = stats.beta.isf(0.01 / 8, ranks, 501 - ranks)
    np.testing.assert_allclose(chance * win + (1 - chance) * lose, 1, 1e-5)


@pytest.mark.parametrize(("quiet", "delay"), [(0, 250), (100_000, 500)])
def test_drift_is_found(quiet, delay):
    alarms = []
    for seed in range(9):
        before = rows(np.random.default_rng([seed, 1]).random(quiet))
        watched = jaxuq.observe(monitor(seed), before)
        assert not watched.alarm
        alarms.append(jaxuq.observe(watched, rows(drifted(delay, seed))).alarm)
    assert np.mean(alarms) > 0.5


def test_batches_padding_and_restarts_change_nothing(tmp_path):
    scores = drifted(300, 0)
    watched = monitor(0, on=EVERY)
    whole = jaxuq.observe(watched, rows(scores))
    for part in np.split(scores, [1, 40, 40, 200]):
        padded = np.r_[np.nan, part, np.zeros(200 - len(part))]
        mask = (np.arange(201) > 0) & (np.arange(201) <= len(part))
        jaxuq.save(
            jax.jit(jaxuq.observe)(watched, rows(padded, mask)), tmp_path / "state"
        )
        watched = jaxuq.load(tmp_path / "state")
    chex.assert_trees_all_close(watched, whole, rtol=1e-5)
    assert jax.jit(lambda x: x.seen)(watched) == watched.seen == 300
    assert jaxuq.observe(whole, rows(np.ones(5000))).alarm  # It stays on.


def test_the_count_of_rows_outlasts_int32():
    watched = monitor(0)
    late = watched._rows._replace(seen=np.int32([5, 2**30 - 3]))
    watched = dataclasses.replace(watched, _rows=late)
    watched = jaxuq.observe(watched, rows(drifted(1000, 0)))
    assert watched.seen == 6 * 2**30 + 997
    assert watched.alarm


def test_the_defaults_scores_tell_the_causes_apart():
    (held_out, labels), (new, _) = blobs(1000, 1), blobs(2000, 2)
    guard = jaxuq.calibrate(jaxuq.fit(*blobs(3600)), held_out, labels=labels)
    watched = jaxuq.observe(jaxuq.watch(guard, on=EVERY), new)
    assert not watched.alarm
    strange = jaxuq.Activations(
        jax.tree.map(lambda x: x[:, ::-1], new.layers), new.logits
    )
    novel = jaxuq.observe(watched, strange[:200]).evidence
    assert novel["novelty"] > 1 > novel["classes"]
    wrong = jaxuq.Activations(new.layers, np.roll(new.logits, 1, 1))
    errors = jaxuq.observe(watched, wrong[:200]).evidence
    assert errors["errors"] > max(1, errors["novelty"], errors["classes"])


def answers(count, seed, shares=(0.2, 0.3, 0.5)):
    """Rows whose predicted classes have these shares, and whose margins are uniform."""
    random = np.random.default_rng(seed)
    logits = np.eye(3)[random.choice(3, count, p=shares)] * (
        2 + random.random((count, 1))
    )
    return jaxuq.Activations({}, np.float32(logits))


def of_classes(seed, false_alarm=0.01, on=EVERY):
    detector = jaxuq.fit(answers(9, 0), None, jaxuq.Margin())
    return jaxuq.watch(
        jaxuq.calibrate(detector, answers(500, seed)), false_alarm, on=on
    )


def test_the_tests_share_the_false_alarm_rate():
    bets = of_classes(0)._plan.of_rows["classes"]
    counts = np.bincount(answers(500, 0).logits.argmax(1))
    chance = [
        stats.binomtest(k, 500, alternative="less").proportion_ci(1 - 0.01 / 36).high
        for k in (*counts, *(500 - counts))
    ]
    lose, win = np.exp(np.asarray(bets.log_gains)).transpose(0, 2, 1)
    np.testing.assert_allclose(chance * (win - lose) + lose, 1, 1e-5)
    assert np.exp(bets.terms.log_goal) == pytest.approx(6 / 0.01)
    assert 3 * np.exp(bets.terms.log_shares).sum() == pytest.approx(1)
    alarms = [
        jaxuq.observe(of_classes(seed, 0.2), answers(8192, [seed, 1])).alarm
        for seed in range(20)
    ]
    assert np.mean(alarms) <= 0.2


@pytest.mark.parametrize("shares", [(0, 0, 1), (0, 0.4, 0.6), (0.5, 0.2, 0.3)])
def test_another_mix_of_classes_is_named_and_dated(shares):
    stream = answers(2048, 1), answers(512, 2, shares), answers(2048, 3)
    plain, every = of_classes(0, on="novelty"), of_classes(0)
    assert every.evidence == dict.fromkeys(EVERY, 0)
    for part in stream:
        plain, every = jaxuq.observe(plain, part), jaxuq.observe(every, part)
    assert every.alarm
    assert not plain.alarm
    assert every.evidence["classes"] > 1 > every.evidence["errors"]
    assert every.began == pytest.approx(2048, abs=60)


def test_repeated_rows_have_two_remedies():
    alarms = []
    for seed in range(20):
        random = np.random.default_rng([seed, 1])
        ids, scores = np.repeat(np.arange(2048), 5), random.random(2048)
        ids = ids[np.argsort(ids + seed % 2 * random.uniform(0, 20, len(ids)))]
        first = np.isin(np.arange(len(ids)), np.unique(ids, return_index=True)[1])
        alarms.append(
            [
                jaxuq.observe(
                    monitor(seed, repeats=repeats), rows(scores[ids], mask)
                ).alarm
                for repeats, mask in ((1, None), (5, None), (1, first))
            ]
        )
    unguarded, *remedies = np.sum(alarms, 0)
    assert unguarded >= 10
    assert remedies == [0, 0]
    assert jaxuq.observe(monitor(0, repeats=5), rows(drifted(400, 0).repeat(5))).alarm


def test_a_released_monitor_counts_on_but_its_detector_is_refused_new_tests():
    old = jaxuq.load(DATA / "v2_monitor.safetensors")
    assert old.seen > 0
    assert 0 < old.evidence["novelty"] < 1
    with pytest.raises(
        ValueError, match=r"'classes'.*calibrate on this detector again"
    ):
        jaxuq.watch(old.detector, on=EVERY)


def test_bad_input_is_named():
    for on in ((), "drift", None, ["novelty", 1]):
        with pytest.raises(ValueError, match="`on` takes one or more of"):
            monitor(0, on=on)
    with pytest.raises(ValueError, match="`repeats` must be"):
        monitor(0, repeats=0.5)
    with pytest.raises(ValueError, match=r"at least 50 held-out.*calibrate"):
        jaxuq.watch(DETECTOR)
    with pytest.raises(ValueError, match="`false_alarm` must lie"):
        monitor(0, false_alarm=1)
    with pytest.raises(ValueError, match=r"Expected a monitor.*watch"):
        jaxuq.observe(DETECTOR, rows(np.ones(3)))
    with pytest.raises(
        ValueError, match=r"positions of 30 inputs.*one random position"
    ):
        jaxuq.watch(jaxuq.calibrate(DETECTOR, rows(np.ones((30, 4)))))
    with pytest.warns(jaxuq.InputWarning, match="independent rows"):
        jaxuq.observe(monitor(0), rows(np.ones((3, 4))))


def of_many(count, seed, grown=0.15):
    """Rows of 60 classes, of which the first nine make up this share."""
    random = np.random.default_rng(seed)
    shares = np.repeat([grown / 9, (1 - grown) / 51], [9, 51])
    logits = np.eye(60)[random.choice(60, count, p=shares)] * (
        2 + random.random((count, 1))
    )
    return jaxuq.Activations({}, np.float32(logits))


def of_many_classes(seed, false_alarm=0.01):
    detector = jaxuq.fit(of_many(9, 0), None, jaxuq.Margin())
    calibrated = jaxuq.calibrate(detector, of_many(512, seed))
    return jaxuq.watch(calibrated, false_alarm, on="classes")


@pytest.mark.slow
def test_small_classes_that_grow_together_show_and_are_dated():
    found = []
    for seed in range(10):
        quiet = jaxuq.observe(of_many_classes(seed, 0.1), of_many(512, [seed, 1]))
        changed = jaxuq.observe(quiet, of_many(900, [seed, 2], 0.42))
        assert [*changed.evidence] == ["classes"]
        assert not quiet.alarm
        found.append([changed.alarm, changed.began])
    assert np.sum(found, 0)[0] >= 9
    assert np.median(found, 0)[1] == pytest.approx(512, abs=130)
    assert changed.recent["classes"] > 1
    recovered = jaxuq.observe(changed, of_many(2000, 3))
    assert recovered.recent["classes"] < 0.5 < 1 < recovered.evidence["classes"]


@pytest.mark.slow
def test_a_sets_wealth_is_at_most_the_exact_likelihood_ratio():
    new = of_many(128, 1, 0.9)
    found = jaxuq.observe(of_many_classes(0), new)._rows.wealth["classes:sets"].logs[0]
    h, c = (np.bincount(x.logits.argmax(1), None, 60) for x in (of_many(512, 0), new))
    order = np.argsort(-(512 * c - 128 * h) / np.sqrt(h + c + 1e-9))
    a, b, size = h[order].cumsum()[:-1], c[order].cumsum()[:-1], np.arange(1, 60)
    apart = sum(
        special.betaln(x + 0.5, n - x + 0.5) - np.log(np.pi)
        for x, n in ((a, 512), (b, 128))
    )
    common = -640 * stats.bernoulli.entropy((a + b) / 640)
    prior = 2 / 61 / special.comb(60, size) * (1 - 1 / np.log(4 + np.e))
    exact = np.max(apart - common + np.log(prior))
    assert exact - 5 < found.item() <= exact


@pytest.mark.slow
def test_replicas_pool_their_counts_of_the_classes():
    new = of_many_classes(0)
    replicas = [jaxuq.observe(new, of_many(125, seed, 0.42)) for seed in range(1, 9)]
    assert not any(x.alarm for x in replicas)
    merged = new.merge(*replicas)
    assert merged.alarm
    assert merged.seen == 1000
    chex.assert_trees_all_equal_shapes_and_dtypes(merged, new)


@pytest.mark.slow
def test_merged_replicas_keep_the_false_alarm_rate_and_one_replicas_drift():
    alarms = []
    for seed in range(40):
        new, random = monitor(seed, 0.2), np.random.default_rng([seed, 1])
        replicas = [jaxuq.observe(new, rows(random.random(500))) for _ in range(6)]
        alarms.append(replicas[0].merge(*replicas[1:]).alarm)
    assert np.mean(alarms) <= 0.2
    drifting = jaxuq.observe(new, rows(drifted(500, 0)))
    assert drifting.merge(*replicas).recent["novelty"] > 1
    with pytest.warns(jaxuq.InputWarning, match="same rows"):
        assert drifting.merge(drifting).seen == 500


@pytest.mark.slow
def test_recent_evidence_falls_and_rises_again():
    watched, recent = monitor(0), []
    for scores in (drifted(2048, 0), np.random.default_rng(1).random(2048)) * 2:
        watched = jaxuq.observe(watched, rows(scores))
        recent.append(float(watched.recent["novelty"]))
    assert min(recent[::2]) > 1
    assert max(recent[1::2]) < 0.5
    assert watched.evidence["novelty"] > max(recent)


def smooth(count, seed):
    """Uniform scores of windows of 24 steps, whose steps correlate by 0.95."""
    shocks = np.random.default_rng(seed).normal(size=count + 200)
    window = np.convolve(0.95 ** np.arange(150), np.ones(24))
    means = np.convolve(shocks, window / np.linalg.norm(window), "valid")
    return special.ndtr(means[:count])


@pytest.mark.slow
@pytest.mark.parametrize("kept", [1, 3 / 8])
def test_windows_of_a_stationary_series_raise_no_alarm(kept):
    """Tuning and `adapt` together keep three held-out rows in eight."""
    alarms = []
    for seed in range(10):
        random, held_out = np.random.default_rng(seed), smooth(round(2048 / kept), seed)
        held_out = held_out[np.sort(random.choice(len(held_out), 2048, False))]
        aware, unaware = (
            jaxuq.watch(jaxuq.calibrate(DETECTOR, rows(x)))
            for x in (held_out, random.permutation(held_out))
        )
        stream = smooth(8192, [seed, 1])
        pairs = (aware, stream), (unaware, stream), (aware, stream / 100)
        alarms.append([jaxuq.observe(x, rows(y)).alarm for x, y in pairs])
    false, if_shuffled, true = np.sum(alarms, 0)
    assert (false, true) == (0, 10)
    assert if_shuffled >= 8


def test_dependence_shows_in_a_short_stretch():
    found = [dependence.spans({"": smooth(300, seed)}, None)[""] for seed in range(50)]
    assert min(found) > 10


def test_many_small_classes_with_errors_are_seen_to_be_sorted():
    for seed in range(20):
        random = np.random.default_rng(seed)
        true = np.sort(random.integers(60, size=400))
        classes = np.where(
            random.random(400) < 0.1, random.integers(60, size=400), true
        )
        scores = random.normal(random.normal(size=60)[true])
        assert dependence.spans({"": scores}, classes) == {"": 1, "classes": 1}


def test_sorting_is_no_dependence_but_runs_and_panels_are():
    random = np.random.default_rng(0)
    classes = random.integers(10, size=2000)
    scores = random.normal(random.normal(size=10)[classes])

    def spans(order):
        return dependence.spans({"score": scores[order]}, classes[order])

    assert spans(np.arange(2000)) == {"score": 1, "classes": 1}
    assert dependence.spans({"score": np.sort(scores)}, None) == {"score": 1}
    assert spans(np.argsort(classes)) == {"score": 1, "classes": 1}
    for repeated in (
        np.arange(2000) // 5,
        np.arange(2000) // 35 * 7 + np.arange(2000) % 7,
    ):
        # Five copies of each row have an autocorrelation time of 5.
        assert spans(repeated) == pytest.approx({"score": 7, "classes": 7}, rel=0.25)
