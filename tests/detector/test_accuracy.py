"""`estimate_accuracy`, on rows whose accuracy is known."""

import dataclasses
import tracemalloc

import jax
import numpy as np
import pytest
from scipy import stats
from support import DATA, blobs

import jaxuq
from jaxuq._detector import accuracy

NEW, LABELS = blobs(2000, seed=2, noise=2.5)
RIGHT = NEW.logits.argmax(1) == LABELS


def calibrated(method):
    held_out, labels = blobs(1000, seed=1, noise=2.5)
    fitted = jaxuq.fit(*blobs(3600, noise=2.5), method)
    return jaxuq.calibrate(fitted, held_out, labels=labels)


@pytest.fixture(scope="module")
def default():
    return calibrated(None)


@pytest.fixture(scope="module")
def softmax():
    return calibrated(jaxuq.MaxSoftmax())


def holds(found, truth, within):
    return found.low <= truth <= found.high and abs(found.accuracy - truth) < within


@pytest.mark.parametrize("name", ["default", "softmax"])
def test_familiar_rows_keep_their_accuracy_in_any_mix_of_classes(name, request):
    detector = request.getfixturevalue(name)
    same = jaxuq.estimate_accuracy(detector, NEW)
    assert holds(same, RIGHT.mean(), 0.03)
    assert same.high - same.low < 0.08
    assert not same.shifted
    skewed = (LABELS == 0) | (np.arange(2000) % 5 == 0)
    found = jaxuq.estimate_accuracy(detector, dataclasses.replace(NEW, mask=skewed))
    assert found.accuracy == pytest.approx(RIGHT[skewed].mean(), abs=0.06)
    assert found.shifted


@pytest.mark.parametrize("junk", [30, np.nan])
def test_confident_junk_counts_as_wrong(default, junk):
    scale = np.float32(np.where(np.arange(2000) < 600, junk, 1))[:, None]
    found = jaxuq.estimate_accuracy(default, jax.tree.map(lambda x: scale * x, NEW))
    assert holds(found, RIGHT[600:].sum() / 2000, 0.05)
    assert found.shifted


def test_a_shift_of_all_rows_is_judged_by_the_harm_that_it_does(default):
    noisy, labels = blobs(2000, seed=3, noise=5)
    found = jaxuq.estimate_accuracy(default, noisy).accuracy
    assert found == pytest.approx(np.mean(noisy.logits.argmax(1) == labels), abs=0.06)
    harmless = jaxuq.Activations({k: 3 * x for k, x in NEW.layers.items()}, NEW.logits)
    assert jaxuq.assess(default, harmless).p_correct.mean() < 0.5
    assert holds(jaxuq.estimate_accuracy(default, harmless), RIGHT.mean(), 0.1)
    nothing = jaxuq.Activations(NEW.layers, NEW.logits * np.nan)
    assert jaxuq.estimate_accuracy(default, nothing).accuracy == 0


def test_padding_positions_and_files_change_nothing(softmax, tmp_path):
    jaxuq.save(softmax, tmp_path / "guard")
    rows = jax.tree.map(lambda x: x.reshape(400, 5, -1), NEW)
    rows = dataclasses.replace(rows, mask=np.arange(2000).reshape(400, 5) < 1234)
    found = jaxuq.estimate_accuracy(jaxuq.load(tmp_path / "guard"), rows)
    expected = jaxuq.estimate_accuracy(softmax, NEW[:1234])
    assert vars(found) == pytest.approx(vars(expected))


def test_a_million_rows_take_the_memory_of_a_chunk(softmax):
    rows = jax.tree.map(lambda x: np.tile(x, (500, 1)), NEW)
    expected = jaxuq.estimate_accuracy(softmax, rows[:2000])
    tracemalloc.start()
    found = jaxuq.estimate_accuracy(softmax, rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6  # Less than one number for each row
    assert found.accuracy == pytest.approx(expected.accuracy, abs=1e-3)


def test_a_change_is_called_where_fishers_test_calls_it(softmax):
    held_out, called = softmax._calibration.profile, set()
    for moved in range(0, 60, 4):
        counts = np.array([100 + moved, 100 - moved // 2, 100 - moved // 2])
        p = min(
            2 * stats.fisher_exact([[x, 300 - x], [y, 1000 - y]], side).pvalue
            for x, y in zip(counts, np.asarray(held_out.classes), strict=True)
            for side in ("less", "greater")
        )
        found = accuracy.changes(
            held_out, accuracy.Traffic(300, {"classes": counts}, 0, 0, 0)
        )
        assert bool(found) == (3 * p < 0.01)
        called.add(bool(found))
    assert called == {False, True}
    assert found["classes"][:2] == (0, 156 / 300)


def test_bad_input_is_named(softmax):
    released = jaxuq.load(DATA / "v2_default_labels.safetensors")
    for detector in (released, jaxuq.calibrate(softmax, NEW)):
        with pytest.raises(ValueError, match=r"held-out labels.*jaxuq.calibrate"):
            jaxuq.estimate_accuracy(detector, NEW)
    with pytest.raises(ValueError, match="regressor"):
        jaxuq.estimate_accuracy(jaxuq.load(DATA / "v2_regression.safetensors"), NEW)
    with pytest.raises(ValueError, match="no rows"):
        jaxuq.estimate_accuracy(softmax, NEW[:0])
    with pytest.raises(ValueError, match="estimate_accuracy runs on the host"):
        jax.jit(jaxuq.estimate_accuracy)(softmax, NEW)
    one = jaxuq.estimate_accuracy(softmax, NEW[0])
    assert one.high - one.low > 0.5
