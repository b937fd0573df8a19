import numpy as np
import pytest
from scipy import stats
from support import KINDS, METHODS, blobs, each_method

import jaxuq

POOL, POOL_LABELS = blobs(4000, seed=1, noise=2.5)


@pytest.fixture(scope="module", params=each_method(*KINDS))
def detector(request):
    return jaxuq.fit(*blobs(3600), METHODS[request.param])


def margins(values):
    """A softmax detector, and two-class rows whose raw scores are `values`."""
    rows = jaxuq.Activations({}, np.stack([values, np.zeros(len(values))], 1))
    train = jaxuq.Activations({}, np.array([[-7.0, -8]] * 2))
    return jaxuq.fit(train, np.zeros(2), jaxuq.MaxSoftmax()), rows


def check_share_kept(detector, keep, per_class):
    kept = []
    for seed in range(60):
        order = np.random.default_rng(seed).permutation(4000)
        guard = jaxuq.calibrate(detector, POOL[order[:2000]], keep, per_class=per_class)
        test = POOL[order[2000:]]
        accepted, predicted = (
            np.asarray(jaxuq.accept(guard, test)),
            test.logits.argmax(1),
        )
        kept.append(
            [accepted[predicted == k].mean() for k in range(3)]
            if per_class
            else accepted.mean()
        )
    np.testing.assert_allclose(np.mean(kept, axis=0), keep, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("keep", [0.2, 0.95])
@pytest.mark.parametrize("per_class", [False, True])
def test_the_share_holds_for_every_method_and_class(detector, keep, per_class):
    check_share_kept(detector, keep, per_class)


@pytest.mark.parametrize("keep", [0.2, 0.95])
@pytest.mark.parametrize("per_class", [False, True])
def test_the_share_holds_among_scores_of_exactly_1_and_0(keep, per_class):
    check_share_kept(jaxuq.fit(*blobs(3600), METHODS["latent"]), keep, per_class)


def test_threshold_and_p_values_by_hand():
    detector, rows = margins(np.arange(1.0, 20))
    guard = jaxuq.calibrate(detector, rows, keep=0.9)  # ⌊0.1 × 20⌋ = 2 exactly.
    np.testing.assert_allclose(guard.raw_threshold, [2], rtol=1e-3)
    _, queries = margins(np.array([0.5, 1.5, 2, 7.5, 19, 99]))
    np.testing.assert_array_equal(jaxuq.accept(guard, queries), [0, 0, 1, 1, 1, 1])
    expected = np.array([1, 2, 3, 8, 20, 20]) / 20
    np.testing.assert_allclose(jaxuq.p_value(guard, queries), expected, rtol=1e-6)


def test_p_values_count_within_the_predicted_class(detector):
    held_out, test = POOL[:2000], POOL[2000:]
    guard = jaxuq.calibrate(detector, held_out, keep=0.9, per_class=True)
    old, new = (np.asarray(jaxuq.score(guard, x, raw=True)) for x in (held_out, test))
    peers = test.logits.argmax(1)[:, None] == held_out.logits.argmax(1)
    margin = 1e-4 * np.ptp(old)  # For rounding.
    least, most = (
        (1 + (peers & (old <= x[:, None])).sum(1)) / (1 + peers.sum(1))
        for x in (new, new + margin)
    )
    found = np.asarray(jaxuq.p_value(guard, test))
    assert ((least - 1e-6 <= found) & (found <= most + 1e-6)).all()
    np.testing.assert_array_equal(jaxuq.accept(guard, test), found > 0.1 + 1e-7)
    with pytest.raises(ValueError, match=r"jaxuq\.calibrate"):
        jaxuq.p_value(detector, test)


def test_equal_scores_are_all_kept():
    detector, rows = margins(np.ones(19))
    guard = jaxuq.calibrate(detector, rows)
    _, rounded_otherwise = margins(1 + np.linspace(-1e-5, 1e-5, 19))
    assert jaxuq.accept(guard, rounded_otherwise).all()
    np.testing.assert_array_equal(jaxuq.p_value(guard, rounded_otherwise), 1)


def test_too_few_rows_say_how_many_are_needed():
    detector, rows = margins(np.arange(1.0, 20))
    with pytest.raises(ValueError, match="at least 99 held-out rows, but there are 19"):
        jaxuq.calibrate(detector, rows, keep=0.99)
    with pytest.raises(ValueError, match="99 held-out rows predicted as class 0, but"):
        jaxuq.calibrate(detector, rows, 0.99, per_class=True)
    with pytest.warns(
        jaxuq.InputWarning, match="19 held-out rows predicted as class 1, but"
    ):
        jaxuq.calibrate(detector, rows, per_class=True)
    # 0.9⁶² < 0.05 / 32 < 0.9⁶¹, and one more row marks the threshold.
    with pytest.raises(ValueError, match="at least 63 held-out rows"):
        jaxuq.calibrate(detector, rows, labels=np.zeros(19), max_error=0.1)
    detector, rows = margins(np.arange(1.0, 64))
    guard = jaxuq.calibrate(detector, rows, labels=np.zeros(63), max_error=0.1)
    assert jaxuq.accept(guard, rows).sum() == 62


def test_an_error_bound_accepts_rows_that_tie_at_the_lowest_score():
    detector, rows = margins(np.r_[np.full(450, 2.0), np.arange(3.0, 53)])
    guard = jaxuq.calibrate(detector, rows, labels=np.zeros(500), max_error=0.05)
    assert jaxuq.accept(guard, rows).all()
    assert not jaxuq.accept(guard, margins(np.array([0.5]))[1]).any()


@pytest.mark.slow
def test_the_error_bound_holds_and_is_not_idle():
    """Scores are uniform and wrong with chance (1 − s) / 2: above t, (1 − t) / 4."""
    risks = []
    for seed in range(200):
        random = np.random.default_rng(seed)
        scores = random.random(4000)
        wrong = random.random(4000) < (1 - scores) / 2
        detector, rows = margins(scores)
        guard = jaxuq.calibrate(
            detector, rows, labels=wrong, max_error=0.1, confidence=0.9
        )
        risks.append((1 - guard.raw_threshold.item()) / 4)
    assert np.mean(np.array(risks) > 0.1) <= 0.1
    assert np.mean(risks) > 0.065


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize("detector", ["latent", "softmax", "subspaces"], indirect=True)
def test_accepted_rows_pass_an_exact_binomial_test(detector, per_class):
    guard = jaxuq.calibrate(
        detector, POOL, labels=POOL_LABELS, max_error=0.08, per_class=per_class
    )
    predicted, accepted = POOL.logits.argmax(1), np.asarray(jaxuq.accept(guard, POOL))
    groups = [predicted == k for k in range(3)] if per_class else [True]
    for group in groups:
        wrong = (predicted != POOL_LABELS)[accepted & group]
        assert stats.binom.cdf(wrong.sum(), len(wrong), 0.08) <= 0.05 / 32 / len(groups)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keep": 0.9, "confidence": 0.99}, "either `keep`"),
        ({"keep": 95}, "`keep` must lie between 0 and 1"),
        ({"max_error": 0.1}, "both `labels` and `max_error`"),
        ({"labels": np.ones(200), "max_error": 0.1, "keep": 0.9}, "either `keep`"),
        ({"labels": np.ones(200), "max_error": 0.1, "confidence": 1}, "`confidence`"),
        ({"labels": np.arange(200) % 3 == 0, "max_error": 0.1}, "No threshold bounds"),
        ({"per_class": np.arange(200) % 2}, "Pass an array as `groups`"),
    ],
)
def test_impossible_requests(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxuq.calibrate(*margins(np.arange(1.0, 201)), **arguments)
