import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

from jaxuq import metrics


@pytest.mark.parametrize("seed", range(30))
def test_against_scikit_learn_with_ties(seed):
    random = np.random.default_rng(seed)
    known, novel = (
        random.normal(mean, 1, random.integers(1, 80)).round(seed % 3)
        for mean in (1, 0)
    )
    scores = np.concatenate([known, novel])
    truth = np.arange(len(scores)) < len(known)
    assert metrics.auroc(known, novel) == pytest.approx(sk.roc_auc_score(truth, scores))
    assert metrics.aupr(known, novel) == pytest.approx(
        sk.average_precision_score(truth, scores)
    )
    fpr, tpr, _ = sk.roc_curve(truth, scores, drop_intermediate=False)
    np.testing.assert_allclose(metrics.roc(known, novel), (fpr, tpr))
    for level in (0.5, 0.95, 1):
        threshold = max(s for s in known if np.mean(known >= s) >= level)
        assert metrics.fpr_at_tpr(known, novel, level) == np.mean(novel >= threshold)
    by_row = [1 - truth[scores >= s].mean() for s in scores]
    assert metrics.aurc(scores, truth) == pytest.approx(np.mean(by_row))
    wrong, auroc = 1 - truth.mean(), sk.roc_auc_score(truth, scores)
    assert metrics.augrc(scores, truth) == pytest.approx(
        (1 - auroc) * wrong * (1 - wrong) + wrong**2 / 2
    )


def test_scores_are_never_squashed():
    assert metrics.auroc([103, 102], [101, 100]) == 1
    assert metrics.auroc([np.inf, 1e300], [1e299, -np.inf]) == 1
    assert metrics.auroc([1e9 + 1e-3, 2e-60], [1e9, 1e-60]) == 0.75


def test_equal_scores():
    assert metrics.auroc([1, 1, 1], [1, 1]) == 0.5
    assert metrics.fpr_at_tpr([1, 1, 1], [1, 1]) == 1


def test_risk_coverage_by_hand():
    coverage, risk = metrics.risk_coverage(
        [0.9, 0.5, 0.5, 0.1], [True, True, False, False]
    )
    np.testing.assert_allclose(coverage, [1 / 4, 3 / 4, 1])
    np.testing.assert_allclose(risk, [0, 1 / 3, 1 / 2])


def test_rates_by_hand():
    found = metrics.rates(
        accepted=[1, 1, 1, 0, 1, 0, 0, 0, 1],
        correct=[1, 1, 1, 1, 0, 0, 0, 1, 0],
        novel=[0, 0, 0, 0, 0, 0, 1, 1, 1],
    )
    assert found == (3 / 4, 1 / 2, 2 / 3)
    assert metrics.rates([True], [True], [False]) == (1, None, None)


@pytest.mark.parametrize(
    "metric",
    [
        metrics.auroc,
        metrics.aupr,
        metrics.fpr_at_tpr,
        metrics.roc,
        metrics.aurc,
        metrics.augrc,
        metrics.risk_coverage,
    ],
)
def test_nan_and_empty_input_are_refused(metric):
    with pytest.raises(ValueError, match="NaN in row 1"):
        metric([0, np.nan], [0, 1])
    with pytest.raises(ValueError, match="NaN"):
        metric([0, 1], [0, np.nan])
    with pytest.raises(ValueError, match="one or more scores"):
        metric([], [])


@pytest.mark.parametrize("seed", range(10))
def test_calibration_error_and_brier_against_loops_and_scikit_learn(seed):
    random = np.random.default_rng(seed)
    p = random.multinomial(20, random.dirichlet([0.5] * 4, 200)) / 20  # On bins' edges.
    labels = random.integers(4, size=200)
    top, right = p.max(1), p.argmax(1) == labels
    bins = [(top > i / 10) & (top <= (i + 1) / 10) for i in range(10)]
    gaps = [b.mean() * abs(top[b].mean() - right[b].mean()) for b in bins if b.any()]
    for given in (p, labels), (p, np.eye(4)[labels]), (top, right):
        assert metrics.calibration_error(*given, 10) == pytest.approx(sum(gaps))
    assert metrics.brier(p, labels) == pytest.approx(
        np.mean(
            [
                ((row - np.eye(4)[k]) ** 2).sum()
                for row, k in zip(p, labels, strict=True)
            ]
        )
    )
    for shape in (200,), (200, 1):
        assert metrics.brier(top.reshape(shape), right.reshape(shape)) == pytest.approx(
            sk.brier_score_loss(right, top)
        )


def test_probabilities_of_exactly_0_and_1():
    assert metrics.calibration_error([0, 1, 1, 0], [0, 1, 1, 1]) == 0.25


@pytest.mark.parametrize("metric", [metrics.calibration_error, metrics.brier])
@pytest.mark.parametrize(
    ("probabilities", "labels", "message"),
    [
        ([0.5, np.nan], [0, 1], "Row 1 .* no NaN"),
        ([[0.5, 0.5], [2, -1]], [0, 1], "Row 1 .* take the softmax"),
        ([[0.2, 0.2]], [0], "sum to 1"),
        ([0.5, 0.5], [0, 2], "row 1 is 2"),
        ([[0.5, 0.5]], [2], "label 2"),
        ([], [], r"must be \[n\]"),
    ],
)
def test_what_is_not_probabilities_is_refused(metric, probabilities, labels, message):
    with pytest.raises(ValueError, match=message):
        metric(probabilities, labels)


@pytest.mark.parametrize(
    "missing",
    [
        [True, pd.NA],
        [True, None],
        pd.Series([True, pd.NA], dtype="boolean"),
        pd.Series([1, pd.NA], dtype="Float64"),
        np.ma.array([1, 1], mask=[0, 1]),
    ],
)
def test_missing_values_are_refused(missing):
    with pytest.raises(ValueError, match=r"`correct`.*NaN"):
        metrics.aurc([1, 2], missing)
    with pytest.raises(ValueError, match=r"`accepted`.*NaN"):
        metrics.rates(missing, [1, 1], [0, 0])
    with pytest.raises(ValueError, match=r"`known`.*NaN"):
        metrics.auroc(missing, [1, 2])


def test_pandas_columns_without_missing_values_work():
    correct = pd.Series([False, True], dtype="boolean")
    assert metrics.aurc(pd.Series([1, 2], dtype="Float64"), correct) == 0.25


@pytest.mark.parametrize(
    "metric", [metrics.auroc, metrics.aupr, metrics.roc, metrics.fpr_at_tpr]
)
def test_labels_in_the_place_of_scores_get_a_message(metric):
    labels = np.arange(40) % 2
    scores = labels + np.linspace(0, 0.9, 40)
    for given in (labels, labels == 1, 2 * labels - 1, list(labels + 1)):
        for arguments in ((given, scores), (scores, given)):
            with pytest.raises(ValueError, match=r"labels.*scores\[is_known\]"):
                metric(*arguments)
    with pytest.warns(UserWarning, match="`known` looks like labels"):
        metric(labels.astype(float), scores)


def test_scores_of_two_values_are_no_labels():
    assert metrics.auroc([1, 1, 1, 0], [0, 0, 0, 1]) == 0.75
    assert metrics.auroc([1, 1, 1, 0], [0.5, 0.25]) == 0.75
