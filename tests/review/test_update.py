"""A guard that learns from the labels that come back."""

import functools

import chex
import jax
import numpy as np
import pytest
import streams
from streams import BATCH, GOAL, HARMFUL, HARMLESS, batches, calibrated, drawn, followed

import jaxuq
from jaxuq import Activations, InputError, InputWarning, Reason
from jaxuq._detector.feedback import debt

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)


@functools.cache
def drifted(**options):
    return followed(calibrated(**options), batches(50, HARMFUL))


def frozen(stream, **options):
    rows = Activations.concatenate([rows for rows, _ in stream])
    answers, _, accepted = streams.verdict(calibrated(**options), rows)
    return accepted, answers != np.concatenate([labels for _, labels in stream])


def test_the_bound_holds_where_a_frozen_guard_breaks_it():
    accepted, wrong = frozen(batches(50, HARMFUL))
    assert wrong[accepted].mean() > 2 * GOAL
    assert drifted().error() < 1.2 * GOAL
    assert drifted().accepted[25:].mean() > 0.5


@pytest.mark.parametrize("amend", [False, True])
def test_the_bound_holds_within_a_half_where_rows_come_in_bursts(amend):
    tenfold = np.arange(BATCH) // 10
    stream = [(rows[tenfold], y[tenfold]) for rows, y in batches(50, HARMFUL)]
    run = followed(calibrated(amend=amend), stream)
    assert run.error() < 1.5 * GOAL
    assert run.accepted[25:].mean() > 0.25


def test_without_drift_it_accepts_as_many_as_a_frozen_guard():
    run = followed(calibrated(), batches(50))
    assert run.accepted.mean() >= frozen(batches(50))[0].mean() - 0.01
    assert run.error() < GOAL


def test_only_a_guard_that_amends_changes_an_answer():
    rows, labels = drawn(2000, 9, HARMFUL)
    own, amended = (
        streams.verdict(x.detector, rows).prediction
        for x in (drifted(), drifted(amend=True))
    )
    np.testing.assert_array_equal(own, rows.logits.argmax(1))
    assert np.mean(amended == labels) > np.mean(own == labels) + 0.1
    assert drifted(amend=True).error() < 1.2 * GOAL
    assert drifted(amend=True).accepted.mean() > drifted().accepted.mean() + 0.05


def test_amending_costs_no_accuracy_without_drift():
    run = followed(calibrated(amend=True), batches(30))
    assert run.wrong.mean() <= frozen(batches(30))[1].mean() + 0.01


def test_it_closes_when_the_labels_flip_and_opens_when_they_flip_back():
    stream = batches(130)
    stream[20:50] = [(rows, (y + 1) % streams.CLASSES) for rows, y in stream[20:50]]
    run = followed(calibrated(), stream)
    assert run.accepted[25:50].mean() < 0.05
    assert run.accepted[100:].mean() > 0.8
    assert run.error() < 1.5 * GOAL


def test_three_errors_close_together_press_and_scattered_ones_do_not():
    def after(wrong):
        found, one = debt.started(GOAL, np.zeros(1)), np.ones(1, bool)
        for x in wrong:
            found = debt.charged(
                found, GOAL, np.zeros(1, int), one * 0.05, one, one * x
            )
        return found.is_pressing()

    assert after([1, 0, 1, 0, 1])
    assert not after([1, *[0] * 9] * 3)


def test_probabilities_and_sets_follow():
    rows, labels = drawn(2000, 9, HARMFUL)
    right = rows.logits.argmax(1) == labels
    before, after = (
        np.mean((jaxuq.assess(x, rows).p_correct - right) ** 2)
        for x in (calibrated(), drifted().detector)
    )
    assert after < 0.6 * before
    p_correct = jaxuq.assess(drifted().detector, rows).p_correct
    assert p_correct.mean() == pytest.approx(right.mean(), abs=0.04)
    sets = np.asarray(jaxuq.label_set(drifted().detector, rows, 0.9))
    assert sets[np.arange(2000), labels].mean() == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("max_error", [None, GOAL])
def test_rows_that_prove_right_are_no_longer_novel_and_junk_still_is(max_error):
    detector, rows = calibrated(max_error), drawn(2000, 9, HARMLESS)[0]
    assert np.mean(jaxuq.assess(detector, rows).reason == Reason.NOVEL) > 0.3
    detector = followed(detector, batches(30, HARMLESS)).detector
    assessed = jaxuq.assess(detector, rows)
    assert np.mean(assessed.reason == Reason.NOVEL) < 0.07
    usual = jaxuq.accept(calibrated(max_error), drawn(2000, 9)[0]).mean()
    assert np.mean(assessed.reason == Reason.ACCEPTED) > usual - 0.05
    assert jaxuq.accept(detector, streams.junk(2000)).mean() < 0.02


@pytest.mark.parametrize("marked", [False, True])
def test_junk_that_gets_labels_stays_rejected(marked):
    random, stream = np.random.default_rng(0), []
    for rows, labels in batches(20):
        noise = streams.network(8 * random.normal(size=(BATCH, 12)))
        guesses = np.where(marked, jaxuq.OTHER, random.integers(4, size=BATCH))
        rows = Activations.concatenate([rows[30:], noise[:30]])
        stream.append((rows, np.r_[labels[30:], guesses[:30]]))
    detector = followed(calibrated(None), stream).detector
    assert jaxuq.accept(detector, streams.junk(2000)).mean() < 0.02
    assert jaxuq.accept(detector, drawn(2000, 9)[0]).mean() > 0.92


def test_a_harmless_trait_is_learnt_from_fewer_labels_than_classes():
    random = np.random.default_rng(0)
    centres = random.normal(size=(70, 24))

    def tickets(count, footers=0.0, spread=0.9):
        labels = random.integers(70, size=count)
        x = centres[labels] + spread * random.normal(size=(count, 24))
        footer = 8 * (random.random(count) < footers) + random.normal(size=count)
        logits = (x @ centres.T - np.square(centres).sum(1) / 2) / 0.81
        rows = Activations({"a": np.c_[x, footer], "b": x}, logits)
        return jax.tree.map(np.float32, rows), labels

    detector, (rows, labels) = jaxuq.fit(*tickets(3000)), tickets(2000)
    detector = jaxuq.calibrate(detector, rows, labels=labels, max_error=GOAL)
    assert jaxuq.accept(detector, tickets(2000, 1)[0]).mean() < 0.02
    rows, labels = tickets(2000, 0.4)
    review = jaxuq.review(detector, rows, KEY, budget=69)
    detector = jaxuq.update(detector, review, labels[review.rows])
    assert jaxuq.accept(detector, tickets(2000, 1)[0]).mean() > 0.85
    assert jaxuq.accept(detector, tickets(2000, 1, 4)[0]).mean() < 0.02


def test_labels_of_known_classes_let_in_no_more_of_an_unknown_one():
    x = np.random.default_rng(0).normal(
        2.8 * np.eye(12)[0] + HARMLESS / 2, size=(2000, 12)
    )
    updated = followed(calibrated(), batches(20)).detector
    before, after = (
        jaxuq.accept(d, streams.network(x)).mean() for d in (calibrated(), updated)
    )
    assert after < before + 0.05


def test_keep_follows_within_each_group():
    rows, labels = drawn(2000, 1)
    groups = np.arange(2000) % 2
    detector = jaxuq.calibrate(streams.fitted(), rows, labels=labels, groups=groups)
    shift = groups[:, None] * HARMFUL
    for step in range(40):
        rows, labels = drawn(100, step, shift[:100])
        review = jaxuq.review(detector, rows, KEY, groups=groups[:100])
        detector = jaxuq.update(detector, review, labels[review.rows])
    accepted = jaxuq.accept(detector, drawn(2000, 9, shift)[0], groups=groups)
    for group in (0, 1):
        assert accepted[groups == group].mean() == pytest.approx(0.95, abs=0.035)


def test_labels_may_be_late_and_have_gaps():
    random = np.random.default_rng(0)

    def told(labels):
        return np.where(random.random(len(labels)) < 0.3, -100, labels)

    run = followed(calibrated(), batches(80, HARMFUL), told, lag=3)
    assert run.error() < 1.2 * GOAL
    assert run.accepted[40:].mean() > 0.5


@pytest.mark.parametrize(
    ("goal", "noise", "accepted"), [(GOAL, 0.05, 0.4), (0.1, 0, 0.4), (GOAL, 0, 0.1)]
)
def test_labels_may_be_wrong(goal, noise, accepted):
    """Unless `noise` is given they count as errors, and can use up the whole goal."""
    random = np.random.default_rng(0)

    def told(labels):
        slip = (random.random(len(labels)) < 0.05) * random.integers(1, 4, len(labels))
        return (labels + slip) % streams.CLASSES

    run = followed(calibrated(goal), batches(80, HARMFUL), told, noise=noise)
    assert run.error() < 1.2 * goal
    assert run.accepted[40:].mean() > accepted


def test_reviews_of_several_replicas_may_come_in_any_order():
    detector, random, found = calibrated(), np.random.default_rng(0), []
    stream = batches(60, HARMFUL)
    for start in range(0, 60, 3):
        waiting = []
        for rows, labels in stream[start : start + 3]:
            answers, _, accepted = streams.verdict(detector, rows)
            found += [*(answers != labels)[accepted]]
            review = jaxuq.review(detector, rows, KEY)
            waiting.append((review, labels[review.rows]))
        for i in random.permutation(3):
            detector = jaxuq.update(detector, *waiting[i])
    assert np.mean(found) < 1.2 * GOAL
    assert len(found) > 2500


def test_a_label_counts_once():
    rows, labels = drawn(100, 9, HARMFUL)
    review = jaxuq.review(calibrated(), rows, KEY)
    labels = labels[review.rows]
    once = jaxuq.update(calibrated(), review, labels)
    chex.assert_trees_all_equal(jaxuq.update(once, review, labels), once)
    half = np.where(np.arange(len(labels)) % 2, labels, -100)
    in_parts = jaxuq.update(jaxuq.update(calibrated(), review, half), review, labels)
    assert in_parts._calibration.feedback.seen == len(labels)


def test_one_large_review_is_learnt():
    rows, labels = drawn(2000, 8, HARMFUL)
    review = jaxuq.review(calibrated(), rows, KEY)
    detector = jaxuq.update(calibrated(), review, labels[review.rows])
    rows, labels = drawn(2000, 9, HARMFUL)
    answers, _, accepted = streams.verdict(detector, rows)
    assert (answers != labels)[accepted].mean() < 1.2 * GOAL
    assert accepted.mean() > 0.4


def test_a_few_labels_of_many_rows_upset_nothing():
    (rows, labels), (tested, truth) = drawn(2000, 7), drawn(2000, 8)
    usual = jaxuq.accept(calibrated(), tested).mean()
    for seed in range(20):
        review = jaxuq.review(calibrated(), rows, jax.random.key(seed), budget=30)
        few = np.where(np.arange(30) % 10 * (seed % 2), -100, labels[review.rows])
        detector = jaxuq.update(calibrated(), review, few)
        assert jaxuq.accept(detector, tested).mean() > usual - 0.01
        sets = np.asarray(jaxuq.label_set(detector, tested, 0.99))
        assert sets[np.arange(2000), truth].mean() > 0.96


def test_one_mistaken_mark_costs_few_rows():
    (rows, labels), tested = drawn(2000, 7), drawn(2000, 8)[0]
    review = jaxuq.review(calibrated(), rows, KEY)
    usual = jaxuq.accept(calibrated(), tested).mean()
    for row in review.rows[[0, 50, 100]]:
        marked = np.where(review.rows == row, jaxuq.OTHER, labels[review.rows])
        detector = jaxuq.update(calibrated(), review, marked)
        assert jaxuq.accept(detector, tested).mean() > usual - 0.03


def test_a_jitted_guard_compiles_nothing_for_an_updated_detector():
    accept = jax.jit(chex.assert_max_traces(jaxuq.accept, n=1))
    rows, labels = drawn(100, 9, HARMFUL)
    review = jaxuq.review(drifted().detector, rows, KEY)
    labels = np.where(review.rows % 2, labels[review.rows], jaxuq.OTHER)
    marked = jaxuq.update(drifted().detector, review, labels)
    for detector in (calibrated(), drifted().detector, marked):
        expected = jaxuq.accept(detector, rows)
        np.testing.assert_array_equal(accept(detector, rows), expected)


def test_a_detector_and_its_review_go_on_from_files(tmp_path):
    detector, (rows, labels) = drifted().detector, drawn(100, 9, HARMFUL)
    review = jaxuq.review(detector, rows, KEY)
    jaxuq.save(detector, tmp_path / "detector")
    jaxuq.save(review, tmp_path / "review")
    loaded = jaxuq.load(tmp_path / "detector"), jaxuq.load(tmp_path / "review")
    found, expected = (
        jaxuq.update(*x, labels[review.rows]) for x in (loaded, (detector, review))
    )
    chex.assert_trees_all_equal(jaxuq.assess(found, rows), jaxuq.assess(expected, rows))


def test_adapt_keeps_what_was_learnt_and_calibrate_says_that_it_does_not():
    held_out, labels = drawn(2000, 1)
    adapted = jaxuq.adapt(drifted().detector, held_out, held_out, [], labels=labels)
    rows = drawn(2000, 9, HARMFUL)[0]
    found, expected = (jaxuq.accept(x, rows) for x in (adapted, drifted().detector))
    np.testing.assert_array_equal(found, expected)
    with pytest.warns(InputWarning, match="replaces what this detector has learnt"):
        jaxuq.calibrate(adapted, held_out, labels=labels)


def tagged(count, seed, shift=0.0):
    """Three labels, each of which is on where its feature is positive."""
    random = np.random.default_rng([seed, count])
    labels = random.integers(2, size=(count, 3))
    x = random.normal(size=(count, 12)) + np.pad(4 * labels - 2, ((0, 0), (0, 9)))
    x += shift
    return Activations(streams.network(x).layers, np.float32(4 * x[:, :3])), labels


@pytest.mark.parametrize("amend", [False, True])
def test_a_multi_label_model_is_followed(amend):
    rows, labels = tagged(2000, 1)
    detector = jaxuq.fit(*tagged(3000, 0))
    detector = jaxuq.calibrate(
        detector, rows, labels=labels, max_error=GOAL, amend=amend
    )
    stream = [tagged(100, 9 + i, 0.8 * HARMFUL) for i in range(50)]
    rows, labels = tagged(2000, 2, 0.8 * HARMFUL)
    answers, _, accepted = streams.verdict(detector, rows)
    assert (answers != labels).any(1)[accepted].mean() > 2 * GOAL
    run = followed(detector, stream)
    assert run.error() < 1.2 * GOAL
    assert run.accepted[25:].mean() > (0.62 if amend else 0.4)
    assert (run.wrong[25:].mean() < 0.15) == amend  # The model errs on 0.3.


def test_a_multi_label_row_counts_once_it_is_whole():
    rows, labels = tagged(2000, 1)
    detector = jaxuq.calibrate(jaxuq.fit(*tagged(3000, 0)), rows, labels=labels)
    rows, labels = tagged(100, 2)
    review = jaxuq.review(detector, rows, KEY, audit=1)
    with pytest.warns(InputWarning, match="100 of this review's rows lack"):
        early = jaxuq.update(detector, review, np.where([1, 0, 0], labels, -100))
    early = jaxuq.update(early, review, [-100] * 100)
    assert early._calibration.feedback.seen == 0
    late = jaxuq.update(early, review, [jaxuq.OTHER, *labels[1:].tolist()])
    assert late._calibration.feedback.seen == 100
    assert late._others.is_active


def test_a_probe_is_followed():
    def marked(rows, labels):
        return Activations(rows.layers), rows.logits.argmax(1) == labels

    detector = jaxuq.fit(*marked(*drawn(3000, 0, HARMFUL / 2)), jaxuq.Probe())
    rows, right = marked(*drawn(2000, 1, HARMFUL / 2))
    detector = frozen = jaxuq.calibrate(detector, rows, labels=right, max_error=0.1)
    found = []
    for batch in batches(60, 2.5 * np.eye(12)[1]):
        rows, right = marked(*batch)
        found.append([jaxuq.accept(x, rows) for x in (frozen, detector)] + [right])
        review = jaxuq.review(detector, rows, KEY)
        detector = jaxuq.update(detector, review, right[review.rows])
    before, after, right = np.concatenate(found, axis=1)
    assert 1 - right[before].mean() > 0.2
    assert 1 - right[after].mean() < 0.12
    assert after[3000:].mean() > 0.3  # From 0.32 to 0.41, by the seed


def test_faults_are_named():
    rows, labels = drawn(100, 9, HARMFUL)
    review = jaxuq.review(calibrated(), rows, KEY, audit=1)
    for arguments, message in [
        ((calibrated(), review, labels[:5]), r"one for each of review\.rows"),
        ((calibrated(), labels, review), "order of the arguments"),
        ((calibrated(amend=True), review, labels), "another fit, or with other"),
        ((streams.fitted(), review, labels), "needs held-out ones"),
        ((calibrated(), review, labels + 4), "index the classes"),
    ]:
        with pytest.raises(InputError, match=message):
            jaxuq.update(*arguments)
    skipped = np.where(jaxuq.accept(calibrated(), rows), -100, labels)
    with pytest.warns(InputWarning, match="accepted rows has a label"):
        jaxuq.update(calibrated(), review, skipped)
