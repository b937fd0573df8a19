"""Multi-hot labels and sigmoids: how they are read, and what is refused."""

import numpy as np
import pytest
from scipy import special

import jaxuq
from jaxuq._data.labels import real_positions
from jaxuq._kinds.multi_label import MULTI_LABEL, MultiLabel
from jaxuq._kinds.synthetic import blobs, tags
from jaxuq._methods.defaults import method_for

ROWS, LABELS = tags(600)
SIGMOIDS = jaxuq.Activations(ROWS.layers, special.expit(ROWS.logits))
DEFAULT = jaxuq.LatentMultiLabel()


def test_an_answer_is_right_if_every_known_label_is():
    logits = np.float32([[2, -1, 3], [2, -1, 3], [2, -1, 3], [-1, -np.inf, 0]])
    labels = np.array([[1, 0, 1], [1, 1, 1], [1, -100, 1], [0, 0, 0]])
    expected = [True, False, True, True]
    assert MULTI_LABEL.correct(logits, labels).tolist() == expected
    squashed = special.expit(logits)
    assert MultiLabel(sigmoid=True).correct(squashed, labels).tolist() == expected


def test_an_answers_class_is_its_weakest_label():
    logits = np.float32([[2, -1, 3], [5, 4, -1], [-1, -2, 0]])
    assert MULTI_LABEL.classify(logits).tolist() == [0, 1, 3]


def test_sigmoids_are_undone():
    found = MultiLabel(sigmoid=True).canonical(np.float16([[0, 0.25, 1, 1.5, np.nan]]))
    assert found[0, 0] < -80
    assert 16 < found[0, 2] < 17
    np.testing.assert_allclose(found[0, [1, 3, 4]], [-np.log(3), np.nan, np.nan], 1e-6)


def test_the_baseline_is_the_product_of_the_sigmoids():
    odds = MULTI_LABEL.baselines(np.float32([[np.log(3), -np.log(4)]]), 2)["softmax"]
    np.testing.assert_allclose(special.expit(odds), [3 / 4 * 4 / 5], 1e-6)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_multi_hot_labels_choose_the_method(dtype):
    assert method_for(ROWS, LABELS.astype(dtype)) == DEFAULT
    assert method_for(SIGMOIDS, LABELS.astype(dtype)).sigmoid


def test_a_label_may_be_unknown_in_three_ways():
    given = np.array([[1, 1, 0], [0, -100, 1], [-100, -100, -100]])
    for labels in (
        given,
        np.where(given < 0, np.nan, given),
        np.ma.masked_array(given > 0, given < 0),
    ):
        assert method_for(ROWS[:3], labels) == DEFAULT
        real = real_positions((3,), 3, None, labels, MULTI_LABEL)
        np.testing.assert_array_equal(real.labels, given[:2])


def test_labels_that_could_be_one_hot_are_read_so():
    rows, classes = blobs(600)
    labels, first = np.eye(3, dtype=int)[classes], np.arange(600) == 0
    assert isinstance(method_for(rows, labels), jaxuq.LatentDistances)
    labels[0] = -100
    assert isinstance(method_for(rows, labels), jaxuq.LatentDistances)
    labels[0] = 0
    padded = jaxuq.Activations(rows.layers, rows.logits, ~first)
    assert isinstance(method_for(padded, labels), jaxuq.LatentDistances)
    assert isinstance(method_for(rows, labels), jaxuq.LatentDistances)
    with pytest.warns(
        jaxuq.InputWarning, match="one class for each row, give class indices"
    ):
        MULTI_LABEL.check_agreement(labels, rows.logits > 0)


@pytest.mark.parametrize("classes", [2, 3, 10])
@pytest.mark.parametrize(("faulty", "value"), [(1, 0), (5, 1), (60, 0), (60, 1)])
@pytest.mark.parametrize(
    "form", [np.asarray, lambda x: x - 30, lambda x: special.softmax(x, 1)]
)
def test_a_few_rows_that_are_not_one_hot_are_named(classes, faulty, value, form):
    rows, indices = blobs(2000, classes=classes)
    rows = jaxuq.Activations(rows.layers, form(rows.logits))
    labels, chosen = np.eye(classes)[indices], 1200 + np.arange(faulty)
    labels[chosen, (indices[chosen] + value) % classes] = value
    batches = [(rows[x], labels[x]) for x in np.split(np.arange(2000), 50)]
    message = r"row 1200 is not one-hot.*-100.*method=jaxuq.LatentMultiLabel\(\)"
    with pytest.raises(jaxuq.InputError, match=message):
        jaxuq.fit(rows, labels)
    with pytest.raises(jaxuq.InputError, match=message):
        jaxuq.fit_batches(iter(batches))


@pytest.mark.parametrize("form", [special.softmax, special.log_softmax])
def test_a_softmax_is_never_taken_for_a_multi_label_model(form):
    rows = jaxuq.Activations(ROWS.layers, form(ROWS.logits, 1))
    with pytest.raises(jaxuq.InputError, match="not one-hot"):
        jaxuq.fit(rows, LABELS)


@pytest.mark.parametrize("rates", [[0.001] * 3, [0.04] * 3, [0.9, 0.02], [0.02] * 60])
def test_sparse_labels_are_multi_label_however_weak_the_model(rates):
    rows, labels = tags(2000, rates=rates)
    assert method_for(rows, labels) == DEFAULT
    assert method_for(rows[::-1], labels) == DEFAULT


@pytest.mark.parametrize("rows", [ROWS, SIGMOIDS])
def test_rare_multi_hot_rows_count_if_the_model_has_learnt_them(rows):
    one_hot = LABELS.sum(1) == 1
    kept = np.append(np.tile(np.flatnonzero(one_hot), 4), np.flatnonzero(~one_hot)[:20])
    expected = jaxuq.LatentMultiLabel(sigmoid=rows is SIGMOIDS)
    assert method_for(rows[kept], LABELS[kept]) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ROWS, 0.9 * LABELS), "give zeros and ones"),
        ((ROWS, 0.9 * LABELS, DEFAULT), r"0\.9 for label.*labels > 0\.5"),
        ((ROWS, 2 * LABELS - 1, DEFAULT), "-1 for label.*-100 if it is not known"),
        ((ROWS, LABELS.argmax(1), DEFAULT), r"takes \[600, 3\] zeros and ones"),
        ((ROWS, LABELS, jaxuq.Mahalanobis()), r"method=jaxuq.LatentMultiLabel\(\)"),
        ((SIGMOIDS, LABELS, DEFAULT), r"from 0 to 1.*sigmoid=True"),
        ((ROWS, LABELS, jaxuq.LatentMultiLabel(sigmoid=True)), "outside 0 to 1"),
        ((ROWS[:2], [[0, 2], [1]]), "different numbers of labels"),
        ((ROWS[:9], LABELS[:9]), "needs 16 training rows"),
    ],
)
def test_faults_are_named(arguments, message):
    with pytest.raises(jaxuq.InputError, match=message):
        jaxuq.fit(*arguments)


@pytest.mark.parametrize(
    ("labels", "answers", "message"),
    [
        (LABELS[:, [1, 0, 2]], ROWS.logits > 0, "label 0 is column 1, label 1 is"),
        (LABELS[::-1], ROWS.logits > 0, "no better than chance"),
        (LABELS, special.log_expit(ROWS.logits) > 0, "gives a row 0 labels"),
        (LABELS, SIGMOIDS.logits > 0, "gives a row 3 labels"),
    ],
)
def test_labels_that_do_not_belong_are_noticed(labels, answers, message):
    with pytest.warns(jaxuq.InputWarning, match=message):
        MULTI_LABEL.check_agreement(labels, answers)


@pytest.mark.filterwarnings("error")
def test_a_weak_model_of_nested_and_rare_labels_is_let_be():
    for seed in range(40):
        random = np.random.default_rng(seed)
        severity = random.normal(size=(400, 1))
        cuts = np.array([0.5, 0.6, 1, 1.5, 2.5, 9])
        seen = severity + random.normal(0, seed / 30, (400, 6))
        MULTI_LABEL.check_agreement(np.int8(severity > cuts), seen > cuts)
