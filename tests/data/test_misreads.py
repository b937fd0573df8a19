"""Labels, masks and copies that would be misread without a word."""

import warnings

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from support import METHODS, blobs, each_method

import jaxuq
from jaxuq._data import copies
from jaxuq._data.reservoir import Sample
from jaxuq._kinds.agreement import check_label_order
from jaxuq._methods.shared import validation

ROWS, LABELS = blobs(1200, classes=4)
SOFTMAX = jaxuq.MaxSoftmax()


def answers(rows, classes, accuracy, seed=0):
    """Labels, and a model's answers, whose errors fall on a few rivals of each."""
    random = np.random.default_rng(seed)
    labels = np.arange(rows) % classes
    rivals = (labels + random.integers(1, min(classes, 4), rows)) % classes
    return labels, np.where(random.random(rows) < accuracy, labels, rivals)


@pytest.mark.parametrize("name", each_method("distances", "softmax"))
def test_fit_names_swapped_labels(name):
    swapped = np.array([0, 3, 2, 1])[LABELS]
    method = METHODS[name]
    with (
        warnings.catch_warnings(action="error", category=jaxuq.InputWarning),
        pytest.raises(UserWarning, match="1 is column 3, label 3 is column 1"),
    ):
        jaxuq.fit(ROWS, swapped, method)


def test_calibrate_names_swapped_labels():
    detector = jaxuq.fit(ROWS[:900], LABELS[:900], SOFTMAX)
    with pytest.warns(
        jaxuq.InputWarning, match="label 0 is column 1, label 1 is column 0"
    ):
        jaxuq.calibrate(
            detector, ROWS[900:], labels=np.array([1, 0, 2, 3])[LABELS[900:]]
        )


@pytest.mark.parametrize(
    ("rows", "columns", "message"),
    [
        (200, [1, 0], "label 0 is column 1"),
        (400, [0, 2, 3, 1], "label 1 is column 2, label 2 is column 3, label 3 is"),
        (750, sorted(range(150), key=str), "label 3 is column 100.*and so on"),
        (300, [0, 217, 482, 491, 497], "label 1 is column 217"),
        (15_000, [1, 0, *range(2, 150)], r"label 1 is column 0\. With"),
    ],
)
def test_other_orders_of_labels(rows, columns, message):
    labels, predicted = answers(rows, len(columns), 0.91)
    with pytest.warns(jaxuq.InputWarning, match=message):
        check_label_order(labels, np.array(columns)[predicted])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("classes", [3, 10, 150])
@pytest.mark.parametrize("rows", [0, 20, 300, 6000])
def test_weak_models_and_noisy_labels_raise_nothing(rows, classes):
    for seed in range(10):
        check_label_order(*answers(rows, classes, max(0.3, 1.6 / classes), seed))
        labels, predicted = answers(rows, classes, 0.9, seed)
        check_label_order(answers(rows, classes, 0.9, seed + 10)[1], predicted)
        check_label_order(labels, np.ones_like(labels))
        check_label_order(labels, np.where(labels == 1, 2, predicted))


@pytest.mark.parametrize(
    "form",
    [
        lambda y: pd.Series(y, dtype=object),
        lambda y: pd.get_dummies(y).convert_dtypes(),
        lambda y: pd.DataFrame({"y": y}, dtype="Int8"),
        lambda y: pd.Series(y, dtype="category"),
    ],
)
def test_labels_from_pandas(form):
    method = METHODS["knn"]
    found, expected = (jaxuq.fit(ROWS, y, method) for y in (form(LABELS), LABELS))
    chex.assert_trees_all_equal(found, expected)


def test_a_label_past_the_last_class_is_not_taken_for_a_target():
    with pytest.raises(ValueError, match=r"new class.*subtract 1\.$"):
        jaxuq.fit(ROWS, LABELS + 1, SOFTMAX)
    with pytest.raises(ValueError, match="regressor"):
        jaxuq.fit(ROWS, LABELS + 0.5, SOFTMAX)
    with pytest.raises(ValueError, match="regressor"):
        jaxuq.fit(jaxuq.Activations({}, ROWS.logits[:, 0]), np.arange(1200), SOFTMAX)


def uses_of_a_mask():
    rows = jax.tree.map(lambda x: x.reshape(300, 4, -1), ROWS)
    detector, hidden = jaxuq.fit(*blobs(classes=4, seed=1), SOFTMAX), rows.layers["a"]
    forward = jaxuq.capture(
        lambda w, x, mask: jaxuq.tap("h", x @ w).mean(1) @ w,
        np.eye(hidden.shape[-1]),
        mask=lambda x, mask: mask,
    )

    def masked(mask):
        return jaxuq.Activations(rows.layers, rows.logits, mask)

    return [
        lambda mask: jaxuq.fit(masked(mask), LABELS.reshape(300, 4), SOFTMAX),
        lambda mask: jaxuq.calibrate(detector, masked(mask)),
        lambda mask: jaxuq.score(detector, masked(jax.numpy.asarray(mask))),
        lambda mask: jaxuq.pool(hidden, mask),
        lambda mask: forward(hidden, mask),
    ]


def test_a_mask_is_boolean_or_zeros_and_ones():
    real = np.arange(1200).reshape(300, 4) % 7 > 0
    for use in uses_of_a_mask():
        for padding in (-1e9, -np.inf):
            with pytest.raises(ValueError, match=r"a mask is boolean.*mask == 0"):
                use(np.where(real, 0, padding))
        with pytest.warns(jaxuq.InputWarning, match="holds 2.*a mask is boolean"):
            use(2.0 * real)
        with warnings.catch_warnings(action="error"):
            use(1.0 * real)


def in_copies(rows, copies, noise):
    random = np.random.default_rng(0)

    def copied(x):
        x = np.repeat(x, copies, 0)
        return np.float32(x * (1 + noise * random.normal(size=x.shape)))

    return jax.tree.map(copied, rows)


@pytest.mark.parametrize("name", ["distances", "neighbors", "subspaces"])
def test_near_copies_do_not_tighten_the_threshold(name):
    """The threshold rests on about 220 distinct rows, so one fit can be 0.05 out."""
    new, new_labels = blobs(1000, seed=1)
    right, kept = new.logits.argmax(1) == new_labels, []
    for rows, labels in (blobs(900, seed) for seed in (0, 2, 3)):
        copies = in_copies(rows, 10, 1e-6), labels.repeat(10)
        detector = jaxuq.fit(*copies, type(METHODS[name])())
        kept.append(jaxuq.accept(detector, new)[right].mean())
    assert np.mean(kept) == pytest.approx(0.95, abs=0.03)


def folds_of(rows):
    count = len(rows.logits)
    return validation.folds(Sample(rows, np.zeros(count, int), np.ones(count)))


@pytest.mark.parametrize(
    ("copies", "noise"), [(10, 0), (3, 1e-4), (10, 1e-3), (50, 1e-5)]
)
def test_near_copies_share_a_fold(copies, noise):
    folds = folds_of(in_copies(ROWS, copies, noise)).reshape(-1, copies)
    assert np.mean(np.ptp(folds, axis=1) == 0) > (0.9 if noise == 1e-3 else 0.99)
    assert np.bincount(folds[1:, 0]).max() < 1200 / 3


@pytest.mark.parametrize("spread", [1, 1e-3])
def test_dense_rows_are_not_copies(spread):
    """On a curve, or collapsed onto three points, nearly every row is its own."""
    random = np.random.default_rng(0)
    t = random.random((6000, 1)) if spread == 1 else random.integers(3, size=(6000, 1))
    x = np.sin(t * np.arange(1, 5)) + (spread < 1) * spread * random.normal(
        size=(6000, 4)
    )
    rows = jaxuq.Activations({"a": np.float32(x)})
    assert len(set(copies.keys(rows, near_within=np.zeros(6000, int)))) > 5400


def test_a_jittered_row_is_a_near_copy_and_a_rounded_one_is_a_copy():
    random = np.random.default_rng(0)
    x = np.float32(random.normal(size=(300, 16)))
    jittered = x + np.float32(2e-3 * random.normal(size=x.shape))
    rounded = np.float32(x.astype(jax.numpy.bfloat16))
    for other, same in ((jittered, 0.0), (rounded, 1.0)):
        rows = jaxuq.Activations({"a": np.vstack([x, other])}, np.zeros((600, 0)))
        exact = copies.keys(rows).reshape(2, -1)
        near = copies.keys(rows, near_within=np.zeros(600, int)).reshape(2, -1)
        assert np.mean(exact[0] == exact[1]) == pytest.approx(same, abs=0.05)
        assert np.mean(near[0] == near[1]) > 0.95
        assert len(set(exact[0])) == len(set(near[0])) == 300
