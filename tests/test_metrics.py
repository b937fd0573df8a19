import numpy as np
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


def test_scores_are_never_squashed():
    assert metrics.auroc([103, 102], [101, 100]) == 1
    assert metrics.auroc([np.inf, 1e300], [1e299, -np.inf]) == 1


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
