"""Single cases in which one option of `calibrate` could switch another off."""

import functools

import chex
import numpy as np
import pytest
from crowds import NEW, familiar, fitted, joined, of_classes, traffic
from perceptron import forward, initial, trained
from support import blobs, curve

import jaxuq
from jaxuq import InputError, InputWarning, Reason
from jaxuq._kinds.synthetic import tags
from jaxuq_studies.data import sources

HELD_OUT, LABELS = blobs(2048, 1, noise=2.5)
TEST, TEST_LABELS = blobs(8192, 2, noise=2.5)


@functools.cache
def classifier():
    return jaxuq.fit(*blobs(3600, noise=2.5))


@pytest.fixture(scope="module")
def digits():
    """A detector on MNIST; its held-out rows and labels; test rows; and noise."""
    (images, labels), *_ = sources.load("mnist")
    x, y = np.float32(images[:20_480]), labels[:20_480].astype(int)
    weights = trained(initial((784, 64, 64, 10), 0), x[:12_288], y[:12_288], 400)
    rows, noise = forward(weights, x), np.random.default_rng(0).random((4096, 784))
    detector = jaxuq.fit(rows[:12_288], y[:12_288])
    held_out = slice(12_288, 16_384)
    return detector, rows[held_out], y[held_out], rows[16_384:], forward(weights, noise)


@pytest.mark.slow
@pytest.mark.parametrize("goal", [{"max_error": 0.15}, {"keep": 0.995}], ids=str)
def test_junk_is_rejected_whatever_the_goal(digits, goal):
    detector, held_out, labels, test, noise = digits
    usual = jaxuq.calibrate(detector, held_out, labels=labels)
    guard = jaxuq.calibrate(detector, held_out, labels=labels, **goal)
    assert jaxuq.accept(guard, test).mean() > goal.get("keep", 0.95) - 0.015
    assert jaxuq.accept(guard, noise).mean() <= jaxuq.accept(usual, noise).mean() + 0.01


@pytest.mark.parametrize("method", [jaxuq.Mahalanobis(), jaxuq.LatentNeighbors()])
def test_under_max_error_any_novelty_detector_rejects_what_keep_would(method):
    detector = jaxuq.fit(*blobs(3600, noise=2.5), method)
    usual = jaxuq.calibrate(detector, HELD_OUT)
    guard = jaxuq.calibrate(detector, HELD_OUT, labels=LABELS, max_error=0.5)
    np.testing.assert_array_equal(guard.raw_threshold, usual.raw_threshold)


def reviewed(detector, rows, labels, missing=-100):
    """The labels of the rejected rows, and of 3% of the others."""
    accepted = np.asarray(jaxuq.accept(detector, rows))
    known = ~accepted | (np.random.default_rng(0).random(len(accepted)) < 0.03)
    return np.where(known, labels.T, missing).T


def test_labels_that_follow_the_score_are_named_and_keep_holds():
    labels = reviewed(jaxuq.calibrate(classifier(), HELD_OUT), HELD_OUT, LABELS)
    with pytest.warns(InputWarning, match="no random sample.*lower.*`p_correct`"):
        guard = jaxuq.calibrate(classifier(), HELD_OUT, labels=labels)
    assert jaxuq.accept(guard, TEST).mean() == pytest.approx(0.95, abs=0.015)
    with pytest.raises(InputError, match=r"no random sample.*`max_error`"):
        jaxuq.calibrate(classifier(), HELD_OUT, labels=labels, max_error=0.2)


def test_so_are_the_labels_of_accepted_rows_alone_and_a_regressors_targets():
    scores = np.asarray(jaxuq.score(classifier(), HELD_OUT))
    labels = np.where(scores > np.quantile(scores, 0.2), LABELS, -100)
    with pytest.warns(InputWarning, match="their scores are higher"):
        jaxuq.calibrate(classifier(), HELD_OUT, labels=labels)
    detector = jaxuq.fit(*curve(1000), jaxuq.LatentRegression())
    rows, targets = curve(2048, 1)
    with pytest.warns(InputWarning, match="no random sample.*intervals"):
        jaxuq.calibrate(
            detector, rows, labels=reviewed(detector, rows, targets, np.nan)
        )


def test_groups_may_have_their_own_shares_of_labels():
    groups = np.asarray(jaxuq.score(classifier(), HELD_OUT) > 0.9).astype(int)
    labels = np.where((groups == 0) | (np.arange(2048) % 8 == 0), LABELS, -100)
    guard = jaxuq.calibrate(classifier(), HELD_OUT, labels=labels, groups=groups)
    right = np.mean(TEST.logits.argmax(1) == TEST_LABELS)
    assert np.mean((HELD_OUT.logits.argmax(1) == LABELS)[labels >= 0]) < right - 0.1
    found = jaxuq.estimate_accuracy(guard, TEST).accuracy
    assert found == pytest.approx(right, abs=0.03)


def test_groups_with_few_labels_pool_them():
    groups, known = np.arange(2048) % 64, np.random.default_rng(0).random(2048) < 0.2
    labels, asked = np.where(known, LABELS, -100), np.arange(8192) % 64
    with pytest.warns(InputWarning, match=r"shared.*in group 0 \(\d+ labelled"):
        guard = jaxuq.calibrate(classifier(), HELD_OUT, labels=labels, groups=groups)
    sets = np.asarray(jaxuq.label_set(guard, TEST, groups=asked))
    assert sets[np.arange(8192), TEST_LABELS].mean() == pytest.approx(0.9, abs=0.04)
    detector = jaxuq.fit(*curve(1000), jaxuq.LatentRegression())
    rows, targets = curve(2048, 1)
    gaps = np.where(np.c_[known, known | True], targets, np.nan)
    with pytest.warns(InputWarning, match="intervals are shared"):
        guard = jaxuq.calibrate(detector, rows, labels=gaps, groups=groups)
    low, high = jaxuq.interval(guard, rows, groups=groups)
    assert np.mean((low <= targets) & (targets <= high)) == pytest.approx(0.9, abs=0.04)


def test_a_few_unfamiliar_rows_with_no_label_are_named():
    odd = np.arange(2048) < 60
    layers = {k: np.where(odd[:, None], -30 * x, x) for k, x in HELD_OUT.layers.items()}
    rows = jaxuq.Activations(layers, HELD_OUT.logits)
    with pytest.warns(InputWarning, match="no known class, give jaxuq.OTHER"):
        jaxuq.calibrate(classifier(), rows, labels=np.where(odd, -100, LABELS))


def test_a_row_with_no_label_and_no_finite_values_is_padding():
    rows = joined(HELD_OUT, jaxuq.Activations(TEST.layers, np.nan * TEST.logits)[:64])
    labels = np.r_[LABELS, [-100] * 64]
    chex.assert_trees_all_equal(
        jaxuq.calibrate(classifier(), rows, labels=labels),
        jaxuq.calibrate(classifier(), HELD_OUT, labels=LABELS),
    )
    with pytest.raises(InputError, match="No held-out row has a label"):
        jaxuq.calibrate(classifier(), HELD_OUT, labels=np.full(2048, -100))


def test_the_report_counts_rows_with_no_label(command, tmp_path):
    guard = jaxuq.calibrate(classifier(), HELD_OUT, labels=LABELS)
    rows, page = TEST[:900], tmp_path / "report.html"
    jaxuq.save(guard, tmp_path / "guard")
    labels = reviewed(guard, rows, TEST_LABELS[:900])
    np.savez(tmp_path / "rows", logits=rows.logits, labels=labels, **rows.layers)
    command("report", tmp_path / "guard", tmp_path / "rows.npz", f"--out={page}")
    text = page.read_text("utf-8")
    assert f"{jaxuq.accept(guard, rows).sum()} of 900 rows are accepted" in text
    assert f"Only {np.sum(labels >= 0)} of the 900 rows have a label" in text
    assert "no random sample" in text


@pytest.fixture(scope="module")
def crowd():
    """Held-out rows, their labels, and a cluster that they found."""
    rows, labels = familiar(2000, 1)
    return rows, labels, jaxuq.discover(fitted(), traffic(2000, 2)[0], rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "now", "goal"),
    [
        ({"max_error": 0.03}, {}, {"max_error": 0.03, "confidence": 0.95}),
        ({"keep": 0.9, "per_class": True}, {}, {"keep": 0.9}),
        ({"max_error": 0.03, "confidence": 0.9}, {"keep": 0.8}, {"keep": 0.8}),
        (
            {"max_error": 0.03, "confidence": 0.9},
            {"max_error": 0.04},
            {"max_error": 0.04, "confidence": 0.9},
        ),
        ({"keep": 0.9}, {"max_error": 0.04}, {"max_error": 0.04, "confidence": 0.95}),
    ],
)
def test_adapt_keeps_what_it_is_not_told_to_change(crowd, before, now, goal, tmp_path):
    rows, labels, clusters = crowd
    jaxuq.save(jaxuq.calibrate(fitted(), rows, labels=labels, **before), tmp_path / "a")
    guard = jaxuq.load(tmp_path / "a")
    adapted = jaxuq.adapt(guard, [], rows, clusters, labels=labels, **now)
    assert adapted._calibration.request.goal == goal
    assert adapted.raw_threshold.shape == guard.raw_threshold.shape
    reason = jaxuq.assess(adapted, of_classes([NEW] * 2000, 9)[0]).reason
    assert np.mean(reason == Reason.NOVEL) > 0.8


@pytest.mark.parametrize("lost", ["labels", "groups"])
def test_adapt_refuses_to_lose_an_array(crowd, lost):
    rows, labels, clusters = crowd
    arrays = {"labels": labels, "groups": np.arange(2000) % 2}
    guard = jaxuq.calibrate(fitted(), rows, **arrays)
    with pytest.raises(InputError, match=f"calibrated with `{lost}`"):
        jaxuq.adapt(guard, [], rows, clusters, **arrays | {lost: None})


def test_a_stopped_cluster_leaves_the_estimate_of_accuracy_alone(crowd):
    rows, labels, clusters = crowd
    guard = jaxuq.calibrate(fitted(), rows, labels=labels)
    adapted = jaxuq.adapt(guard, [], rows, clusters, labels=labels)
    week = traffic(2000, 5, new=[(NEW, 0.4)])[0]
    assert jaxuq.accept(adapted, week).mean() < jaxuq.accept(guard, week).mean() - 0.1
    before, after = (jaxuq.estimate_accuracy(x, week) for x in (guard, adapted))
    assert after.accuracy == pytest.approx(before.accuracy, abs=0.03)


def test_guarantees_are_for_the_true_labels_where_half_are_unknown():
    detector = jaxuq.fit(*tags(3000), jaxuq.LatentMultiLabel(landmarks=64))
    (held_out, labels), (rows, truth) = tags(2048, 1), tags(8192, 2)
    gaps = np.where(np.random.default_rng(0).random(labels.shape) < 0.5, np.nan, labels)
    with pytest.warns(InputWarning, match="unknown labels, so the guarantees rest on"):
        guard = jaxuq.calibrate(detector, held_out, labels=gaps)
    assert (jaxuq.label_set(guard, rows) >= truth).all(1).mean() > 0.87
    right = ((rows.logits > 0) == truth).all(1).mean()
    assert jaxuq.assess(guard, rows).p_correct.mean() == pytest.approx(right, abs=0.02)
    gaps[:, 0] = np.nan
    with pytest.warns(InputWarning, match="cover only the known ones"):
        jaxuq.calibrate(detector, held_out, labels=gaps)
    with pytest.raises(InputError, match="`max_error` would miss their errors"):
        jaxuq.calibrate(detector, held_out, labels=gaps, max_error=0.2)


def test_sets_cover_the_few_rows_that_have_a_label():
    """Nearly half of those labels leave no trace, so empty sets would cover 90%."""

    def draw(count, seed):
        rows, labels = tags(count, seed, (0.02,) * 3)
        return rows, labels | (
            np.random.default_rng([seed, 1]).random((count, 3)) < 0.018
        )

    detector = jaxuq.fit(*draw(3000, 0), jaxuq.LatentMultiLabel(landmarks=64))
    (held_out, labels), (rows, truth) = draw(2048, 1), draw(8192, 2)
    guard = jaxuq.calibrate(detector, held_out, labels=labels)
    covered = (np.asarray(jaxuq.label_set(guard, rows)) >= truth).all(1)
    assert np.mean(~truth.any(1)) == pytest.approx(0.89, abs=0.01)
    assert covered[truth.any(1)].mean() > 0.8
