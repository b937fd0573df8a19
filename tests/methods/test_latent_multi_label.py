"""A multi-label model, from `fit` to the commands."""

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.kernel_ridge import KernelRidge

import jaxuq
from jaxuq._detector.scoring import evaluate
from jaxuq._kinds.synthetic import tags
from jaxuq._methods.multi_label import method
from jaxuq._numerics import nystrom
from jaxuq.metrics import auroc

RATES = 0.3, 0.2, 0.1, 0.03, 0  # The fourth label is rare, and no row has the fifth.
SMALL = jaxuq.LatentMultiLabel(landmarks=64)
SIZE = 1024  # Every batch has this size, so that each question compiles once.


def tagged(rows, seed, rates=RATES):
    """The model is unsure of the rare label even where it is right."""
    found, labels = tags(rows, seed, rates)
    found.logits[:, 3] /= np.where(labels[:, 3], 8, 0.5)
    return found, labels


TRAIN, LABELS = tagged(2100, 0)
HELD_OUT, HELD_OUT_LABELS = tagged(SIZE, 1)
TESTS = [tagged(SIZE, seed) for seed in (2, 3, 4)]
TEST, TEST_LABELS = jax.tree.map(lambda *x: np.concatenate(x), *TESTS)
RIGHT = ((TEST.logits > 0) == TEST_LABELS).all(1)
JUNK = jaxuq.Activations(
    {
        k: np.random.default_rng(0).permuted(x, axis=1)
        for k, x in HELD_OUT.layers.items()
    },
    np.full_like(HELD_OUT.logits, -9),  # A confident "no label"
)


def over_tests(question, detector, **settings):
    found = [jax.device_get(question(detector, x, **settings)) for x, _ in TESTS]
    return jax.tree.map(lambda *x: np.concatenate(x), *found)


@pytest.fixture(scope="module")
def fitted():
    return jaxuq.fit(TRAIN, LABELS, SMALL)


@pytest.fixture(scope="module")
def detector(fitted):
    return jaxuq.calibrate(fitted, HELD_OUT, labels=HELD_OUT_LABELS)


def test_the_regression_is_scikit_learns_if_every_row_is_a_landmark(monkeypatch):
    monkeypatch.setattr(nystrom, "_RIDGES", [0.3])
    monkeypatch.setattr(nystrom, "_JITTER", 1e-5)
    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 60, 3)).astype(np.float32)
    weights, aside = random.uniform(0.5, 1.5, 60).astype(np.float32), np.arange(60) < 20
    regressor, left_out = nystrom.fit(x, y, weights, x, [aside])
    mean = np.average(y, 0, weights)
    for found, used in ((nystrom.predict(regressor, x[:20]), ...), (left_out, ~aside)):
        exact = KernelRidge(0.3, kernel="rbf", gamma=1)
        exact.fit(x[used], y[used] - mean, weights[used])
        np.testing.assert_allclose(found, exact.predict(x[:20]) + mean, atol=5e-4)


def test_an_answer_of_a_size_that_no_row_has_is_doubted():
    labels = np.tile(np.eye(2), (50, 1))
    offsets = method._size_offsets(0 * labels, labels, np.ones(100))
    np.testing.assert_allclose(np.exp(offsets), [1 / 26, 101 / 51, 1 / 26, 1], 1e-5)


def test_wrong_answers_are_ranked_better_than_by_the_least_logit(detector):
    errors = over_tests(evaluate, detector).scores.errors
    least = np.abs(TEST.logits).min(1)
    assert auroc(errors[RIGHT], errors[~RIGHT]) > 0.98
    assert auroc(least[RIGHT], least[~RIGHT]) < 0.9


def test_the_share_is_kept_and_a_rare_label_keeps_most_of_its_rows(detector):
    verdict = over_tests(evaluate, detector).verdict
    np.testing.assert_array_equal(verdict.prediction, TEST.logits > 0)
    assert verdict.accepted.mean() == pytest.approx(0.95, abs=0.02)
    assert verdict.accepted[RIGHT & (TEST_LABELS[:, 3] == 1)].mean() > 0.8


def test_junk_is_stopped_and_gets_the_base_rates_and_every_label(detector):
    found = jaxuq.assess(detector, JUNK)
    assert np.mean(found.reason == jaxuq.Reason.NOVEL) > 0.97
    np.testing.assert_allclose(np.median(found.probabilities, 0), RATES, atol=0.06)
    assert np.mean(jaxuq.label_set(detector, JUNK).all(1)) > 0.9


def test_probabilities_are_calibrated(detector):
    found = over_tests(jaxuq.assess, detector)
    assert jaxuq.metrics.calibration_error(found.p_correct, RIGHT) < 0.02
    stated, rates = found.probabilities.mean(0), TEST_LABELS.mean(0)
    np.testing.assert_allclose(stated[:4], rates[:4], atol=0.005)
    ours, models = (
        np.square(p - TEST_LABELS).mean()
        for p in (found.probabilities, special.expit(TEST.logits))
    )
    assert ours < models / 2


def test_a_set_holds_every_label_though_the_layers_cannot_tell_them(fitted):
    def with_misses(labels):
        """A third of the rows have a second label that nothing shows."""
        return labels | np.outer(np.arange(len(labels)) % 3 == 0, [0, 1, 0, 0, 0])

    calibrated = jaxuq.calibrate(fitted, HELD_OUT, labels=with_misses(HELD_OUT_LABELS))
    sets = over_tests(jaxuq.label_set, calibrated)
    covered = (sets >= with_misses(TEST_LABELS)).all(1)
    assert covered.mean() == pytest.approx(0.9, abs=0.025)


def test_a_set_has_every_likely_label(detector):
    sets = over_tests(jaxuq.label_set, detector)
    assert (sets == TEST_LABELS).all(1).mean() > 0.98


def test_a_row_that_cannot_be_scored(detector):
    rows = jax.tree.map(np.array, HELD_OUT)
    rows.logits[0, 1] = np.nan
    found = jax.device_get(jaxuq.assess(detector, rows))
    assert (found.reason[0], found.p_correct[0]) == (jaxuq.Reason.INVALID, 0)
    np.testing.assert_allclose(found.probabilities[0], 0.5)
    assert jaxuq.label_set(detector, rows)[0].all()


def test_the_model_alone_judges_a_label_that_no_training_row_had(fitted):
    assert fitted._state.labeller.shares[4] == 0
    rows = jaxuq.Activations(HELD_OUT.layers, np.array(HELD_OUT.logits))
    rows.logits[:, 4] = 2
    scores = SMALL.evaluate(jax.device_get(fitted._state), rows[:4])
    np.testing.assert_allclose(
        scores.log_probabilities[:, 4, 1], special.log_expit(2), 1e-5
    )


@pytest.mark.filterwarnings("ignore::jaxuq._core.types.FewRowsWarning")
def test_a_first_batch_that_is_one_hot_by_chance(monkeypatch):
    rows, labels = TRAIN[:300], LABELS[:300]
    order = np.argsort(labels.sum(1) != 1, kind="stable")
    batches = [(rows[x], labels[x]) for x in np.split(order, [20])]
    whole = jaxuq.fit(rows[order], labels[order])
    chex.assert_trees_all_equal(jaxuq.fit_batches(batches), whole)
    chex.assert_trees_all_equal(jaxuq.fit_batches(lambda: iter(batches)), whole)
    chex.assert_trees_all_equal(jaxuq.fit_batches(iter(batches)), whole)
    monkeypatch.setattr("jaxuq._data.source._PREVIEW_ROWS", 20)
    chex.assert_trees_all_equal(jaxuq.fit_batches(batches), whole)
    with pytest.raises(ValueError, match=r"row \d+ is not one-hot.*LatentMultiLabel"):
        jaxuq.fit_batches(iter(batches))


def test_unknown_labels_and_ignored_rows(fitted):
    more = jax.tree.map(lambda *x: np.concatenate(x), TRAIN, JUNK)
    ignored = np.vstack([LABELS, np.full((SIZE, 5), -100)])
    chex.assert_trees_all_equal(jaxuq.fit(more, ignored, SMALL)._state, fitted._state)

    def hidden(labels):
        unknown = np.random.default_rng(7).random(labels.shape) < 0.3
        return np.where(unknown, -100, labels)

    partly = jaxuq.fit(TRAIN, hidden(LABELS), SMALL)
    with pytest.warns(jaxuq.InputWarning, match="unknown labels"):
        partly = jaxuq.calibrate(partly, HELD_OUT, labels=hidden(HELD_OUT_LABELS))
    found = over_tests(jaxuq.assess, partly)
    assert ((found.probabilities > 0.5) == TEST_LABELS).all(1).mean() > 0.95


def test_what_a_multi_label_model_lacks_is_named(fitted):
    with pytest.raises(ValueError, match=r"leave `per_class` out.*`groups`"):
        jaxuq.calibrate(fitted, HELD_OUT, per_class=True)
    squashed = jaxuq.Activations(HELD_OUT.layers, special.expit(HELD_OUT.logits))
    with pytest.warns(jaxuq.InputWarning, match="outputs of sigmoids"):
        jax.eval_shape(lambda: jaxuq.score(fitted, squashed))


def test_the_commands(command, detector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, (test, labels) = np.array([*"vwxyz"]), TESTS[0]
    labels = np.where(np.arange(SIZE)[:, None] < 24, -100, labels)
    files = {"train": (TRAIN, LABELS), "held": (HELD_OUT, HELD_OUT_LABELS > 0)}
    for name, (x, y) in (files | {"test": (test, labels)}).items():
        np.savez(name, logits=x.logits, labels=y, class_names=names, **x.layers)
    command("fit", "train.npz", "--held_out=held.npz", "--landmarks=64", "--out=guard")
    chex.assert_trees_all_equal(jaxuq.load("guard"), detector)

    command("score", "guard", "test.npz")
    table = pd.read_csv("scores.csv", keep_default_na=False)
    listed = [" | ".join(names[row]) or "(none)" for row in test.logits > 0]
    assert table["prediction"].tolist() == listed
    sets = np.asarray(jaxuq.label_set(detector, test))
    assert table["label_set"].tolist() == [" | ".join(names[row]) for row in sets]

    command("report", "guard", "test.npz")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert f"of {np.sum(~RIGHT[24:SIZE])} wrong answers" in page
    assert "the sigmoid stops" in page
    assert "softmax" not in page


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxuq.InputWarning")  # Logits near 300
def test_the_public_contract():
    jaxuq.extend.check_method(SMALL, skip=["feature_offset"])  # Rows get unit length.


@pytest.mark.slow
def test_sigmoids_give_what_their_logits_do(detector):
    train, held_out, test = (
        jaxuq.Activations(x.layers, special.expit(x.logits))
        for x in (TRAIN, HELD_OUT, TESTS[0][0])
    )
    found = jaxuq.fit(train, LABELS, jaxuq.LatentMultiLabel(sigmoid=True, landmarks=64))
    found = jaxuq.calibrate(found, held_out, labels=HELD_OUT_LABELS)
    verdict = jax.jit(jaxuq.guard(lambda x: x, found))(test)
    expected = evaluate(detector, TESTS[0][0]).verdict
    np.testing.assert_array_equal(verdict.prediction, expected.prediction)
    np.testing.assert_allclose(verdict.score, expected.score, atol=1e-2)


@pytest.mark.slow
def test_errors_are_bounded_in_each_group():
    rows, labels = tagged(2 * SIZE + 100, 5)
    groups = np.arange(len(labels)) % 2
    with pytest.warns(jaxuq.InputWarning, match="no room for the errors of a rare"):
        found = jaxuq.fit_and_calibrate(
            rows, labels, SMALL, max_error=0.05, groups=groups
        )
    accepted = over_tests(jaxuq.accept, found, groups=groups[:SIZE])
    assert 1 - RIGHT[accepted].mean() <= 0.05 < 1 - RIGHT.mean()
    assert accepted[RIGHT].mean() > 0.9


@pytest.mark.slow
def test_traffic_is_watched_and_its_accuracy_estimated(detector):
    usual, other = TESTS[0][0], tagged(SIZE, 6, (0.05, 0.6, 0.1, 0.03, 0))[0]
    estimate = jaxuq.estimate_accuracy(detector, usual)
    assert estimate.accuracy == pytest.approx(RIGHT[:SIZE].mean(), abs=0.03)
    assert not estimate.shifted
    assert jaxuq.estimate_accuracy(detector, other).shifted
    monitor = jaxuq.observe(jaxuq.watch(detector, on=["novelty", "classes"]), usual)
    assert not monitor.alarm
    assert jaxuq.observe(monitor, JUNK).evidence["novelty"] > 1
    assert jaxuq.observe(monitor, other).evidence["classes"] > 1


@pytest.mark.slow
def test_hundreds_of_labels_with_hardly_an_answer_right():
    rows, labels = tags(1600, 0, 0.5 / np.arange(2, 302))
    found = jaxuq.fit_and_calibrate(rows[:1200], labels[:1200], SMALL)
    new, true = rows[1200:], labels[1200:]
    assessed = jaxuq.assess(found, new)
    assert np.mean(assessed.reason == jaxuq.Reason.ACCEPTED) > 0.9
    assert assessed.p_correct.mean() < 0.02
    ours, models = (
        np.square(p - true).mean()
        for p in (assessed.probabilities, special.expit(new.logits))
    )
    assert ours < models


@pytest.mark.slow
def test_a_new_kind_of_input_is_learnt_from_traffic(fitted, detector):
    def moved(rows, share):
        """A topic that no label stands for moves some of the rows a little."""
        new = (np.arange(SIZE) < share * SIZE)[:, None]
        layers = {
            k: x + 1.2 * new * (-1) ** np.arange(x.shape[1])
            for k, x in rows.layers.items()
        }
        return jaxuq.Activations(jax.tree.map(np.float32, layers), rows.logits)

    traffic, new = moved(TESTS[0][0], 0.2), moved(TESTS[1][0], 1)
    adapted = jaxuq.adapt(fitted, traffic, HELD_OUT, labels=HELD_OUT_LABELS)
    before, after = (
        evaluate(x, new).verdict.accepted.mean() for x in (detector, adapted)
    )
    assert before > 0.1
    assert after < before / 2
    kept = evaluate(adapted, TESTS[2][0]).verdict.accepted
    assert kept.mean() == pytest.approx(0.95, abs=0.03)


@pytest.mark.slow
def test_a_report_on_unlabelled_traffic(command, detector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, _ = tagged(SIZE, 6, (0.05, 0.05, 0.05, 0.03, 0))
    np.savez("traffic", logits=rows.logits, **rows.layers)
    jaxuq.save(detector, "guard")
    command("report", "guard", "traffic.npz")
    assert "are “(none)”, against" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.filterwarnings("ignore::jaxuq._core.types.FewRowsWarning")
def test_positions_are_rows():
    rows, labels = jax.tree.map(lambda x: x[:400].reshape(100, 4, -1), (TRAIN, LABELS))
    real = np.arange(400) % 4 < 3
    padded = jaxuq.Activations(rows.layers, rows.logits, real.reshape(100, 4))
    flat = jaxuq.fit(TRAIN[:400][real], LABELS[:400][real])
    chex.assert_trees_all_equal(jaxuq.fit(padded, labels), flat)


def test_the_command_tells_sigmoids_and_is_told_of_one_hot_labels(
    command, refusal, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name, kept in (("some", ...), ("one", LABELS.sum(1) == 1)):
        rows, labels = TRAIN[kept][:400], LABELS[kept][:400]
        np.savez(name, logits=special.expit(rows.logits), labels=labels, **rows.layers)
    chosen = "--method=multi_label"
    assert "Fit with --sigmoid" in refusal("fit", "one.npz", chosen)
    for arguments in (["some.npz"], ["one.npz", chosen, "--sigmoid"]):
        assert "sigmoid=True" in command("fit", *arguments, "--landmarks=8").out
