"""Which rows are picked, and what their labels tell of the accuracy."""

import jax
import numpy as np
import pytest
from scipy import stats
from streams import HARMFUL, calibrated, drawn

import jaxuq
from jaxuq import Activations, InputError
from jaxuq._review import estimation, sampling

KEY = jax.random.key(0)


def test_each_row_is_drawn_as_often_as_its_chance_says():
    random = np.random.default_rng(0)
    p = random.beta(0.5, 0.5, 40)
    chances = sampling.for_budget(p, np.arange(40) >= 2, 33)
    assert chances.sum() == pytest.approx(33)
    assert chances.max() == 1
    assert not chances[:2].any()
    draws = np.array([sampling.drawn(chances, (p,), random) for _ in range(2000)])
    np.testing.assert_allclose(np.bincount(draws.ravel()) / 2000, chances, atol=0.04)


def test_a_sample_never_varies_more_than_independent_draws():
    """A systematic sample takes either all of these or none."""
    random, every_fourth = np.random.default_rng(0), np.arange(400) % 4 == 0
    arguments = np.full(400, 0.25), (np.arange(400),), random
    means = [every_fourth[sampling.drawn(*arguments)].mean() for _ in range(300)]
    assert np.var(means) == pytest.approx(0.25 * 0.75 / 100, rel=0.25)


@pytest.mark.parametrize("right", [10, 50, 90])
def test_the_range_of_a_plain_sample_is_nearly_clopper_and_pearsons(right):
    sample = np.arange(100) < right, np.full(100, 0.5), np.full(100, 1e6)
    found = estimation.share(*sample, 0.5)
    expected = stats.binomtest(right, 100).proportion_ci(0.9)
    np.testing.assert_allclose(found, [right / 100, *expected], atol=0.005)


@pytest.mark.parametrize("right", [False, True])
def test_a_range_reaches_the_end_that_every_label_is_at(right):
    sample = np.full(3, right), np.array([0.4, 0.5, 0.6]), np.full(3, 4.0)
    found = estimation.share(*sample, 0.3 if right else 0.7)
    assert 0 < found.estimate < 1
    assert found.low <= right <= found.high


@pytest.mark.slow
def test_it_picks_the_rejected_rows_and_an_audit_of_the_others():
    rows = drawn(2000, 9, HARMFUL)[0]
    accepted = np.asarray(jaxuq.accept(calibrated(), rows))
    review = jaxuq.review(calibrated(), rows, KEY, audit=0.1)
    assert set(np.flatnonzero(~accepted)) < set(review.rows)
    assert accepted[review.rows].sum() == pytest.approx(0.1 * accepted.sum(), abs=1)
    np.testing.assert_allclose(review.chances, np.where(accepted, 0.1, 1)[review.rows])


@pytest.mark.slow
def test_a_budget_is_spent_exactly_and_never_on_padding():
    rows = drawn(2000, 9)[0]
    padded = Activations(rows.layers, rows.logits, np.arange(2000) < 150)
    assert len(jaxuq.review(calibrated(), rows, KEY, budget=100).rows) == 100
    assert jaxuq.review(calibrated(), padded, KEY, budget=500).rows.tolist() == [
        *range(150)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "options", "message"),
    [
        (KEY, {"audit": 0.1, "budget": 5}, "not both"),
        (KEY, {"audit": 0}, "audit"),
        (KEY, {"budget": 0.5}, "positive whole number"),
        (0, {}, "PRNG key"),
    ],
)
def test_faults_are_named(key, options, message):
    with pytest.raises(InputError, match=message):
        jaxuq.review(calibrated(), drawn(100, 9)[0], key, **options)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["none", "inputs", "labels"])
def test_the_ranges_hold_under_any_shift(case):
    rows, labels = drawn(2000, 9, HARMFUL * (case == "inputs"))
    if case == "labels":  # The activations show nothing of it.
        labels = np.where(labels == 0, 1, labels)
    right = rows.logits.argmax(1) == labels
    error = 1 - right[np.asarray(jaxuq.accept(calibrated(), rows))].mean()
    found = []
    for seed in range(200):
        review = jaxuq.review(calibrated(), rows, jax.random.key(seed), budget=100)
        given = {"review": review, "labels": labels[review.rows]}
        found.append(jaxuq.estimate_accuracy(calibrated(), rows, **given))
    assert np.mean([x.low <= right.mean() <= x.high for x in found]) >= 0.9
    assert np.mean([x.error_low <= error <= x.error_high for x in found]) >= 0.9
    estimates = np.array([x.accuracy for x in found])
    assert estimates.mean() == pytest.approx(right.mean(), abs=0.015)
