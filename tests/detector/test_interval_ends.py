"""Ends that follow the errors on each side, one-sided bounds and quantile heads."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import DATA, curve

import jaxuq
from jaxuq import extend
from jaxuq._detector import path
from jaxuq._detector.intervals.ends import error_sizes
from jaxuq._detector.scoring import judge

NOISE = stats.expon(-1)


@dataclasses.dataclass(frozen=True)
class Flat(extend.Method):
    """It expects one size of error everywhere."""

    output = extend.REGRESSION

    def evaluate(self, state, activations):
        return -activations.layers["x"][:, 0]


def problem(rows, seed, flips=False):
    """Rows, targets, and true quantiles. Skewed noise may change its side by row."""
    random = np.random.default_rng(seed)
    predictions = np.float32(30 * random.normal(size=(rows, 2)))
    factor = random.choice([-1, 1], (rows, 2)) if flips else np.ones((rows, 2))
    targets = predictions + factor * NOISE.rvs((rows, 2), random)
    quantiles = predictions[..., None] + factor[..., None] * NOISE.ppf([0.05, 0.95])
    found = jaxuq.Activations({"x": random.normal(size=(rows, 1))}, predictions)
    return found, targets, quantiles


HELD_OUT, TARGETS, QUANTILES = problem(2000, 0)
NEW, TRUTH, _ = problem(2048, 1)


@pytest.fixture(scope="module")
def detector():
    return jaxuq.fit(*problem(100, 2)[:2], Flat())


@pytest.fixture(scope="module")
def guard(detector):
    return jaxuq.calibrate(detector, HELD_OUT, labels=TARGETS)


def test_each_end_is_the_conformal_quantile_of_its_side(guard):
    errors = np.sort(TARGETS - HELD_OUT.logits, 0)
    ends = np.array(jaxuq.interval(guard, NEW)) - NEW.logits
    np.testing.assert_allclose(ends[:, 0], errors[[99, -100]], atol=1e-3)
    np.testing.assert_allclose(ends.mean((1, 2)), NOISE.ppf([0.05, 0.95]), atol=0.15)


@pytest.mark.parametrize("coverage", [0.3, 0.9])
def test_a_one_sided_bound_may_lie_on_either_side_of_the_prediction(guard, coverage):
    rank = int(np.ceil(coverage * 2001))
    low, high = np.array(jaxuq.interval(guard, HELD_OUT, coverage, side="upper"))
    assert np.isneginf(low).all()
    np.testing.assert_array_equal(np.sum(high >= TARGETS, 0), rank)
    low, high = np.array(jaxuq.interval(guard, HELD_OUT, coverage, side="lower"))
    assert np.isposinf(high).all()
    np.testing.assert_array_equal(np.sum(low <= TARGETS, 0), rank)


@pytest.mark.slow
@pytest.mark.parametrize("side", ["lower", "upper"])
def test_one_sided_bounds_hold_jointly_and_within_groups(detector, side):
    groups, new_groups = np.arange(2000) % 2, np.arange(2048) % 2
    targets = HELD_OUT.logits + (TARGETS - HELD_OUT.logits) * (1 + 4 * groups[:, None])
    truth = NEW.logits + (TRUTH - NEW.logits) * (1 + 4 * new_groups[:, None])
    guard = jaxuq.calibrate(detector, HELD_OUT, labels=targets, groups=groups)
    low, high = jaxuq.interval(guard, NEW, side=side, groups=new_groups, joint=True)
    covered = np.all((low <= truth) & (truth <= high), 1)
    np.testing.assert_allclose(covered.reshape(-1, 2).mean(0), 0.9, atol=0.035)


@pytest.mark.slow
def test_quantile_heads_give_each_row_its_own_skew(detector):
    (held, y, heads), (new, truth, new_heads) = (problem(2000, k, True) for k in (3, 4))

    def score(ends):
        low, high = np.array(ends)
        assert np.mean((low <= truth) & (truth <= high)) == pytest.approx(0.9, abs=0.02)
        return np.mean(
            high - low + 20 * ((low - truth).clip(0) + (truth - high).clip(0))
        )

    guard = jaxuq.calibrate(detector, held, labels=y, quantiles=heads)
    ends = jaxuq.interval(guard, new, quantiles=new_heads)
    plain = jaxuq.interval(jaxuq.calibrate(detector, held, labels=y), new)
    assert score(ends) < 1.03 * score(np.sort(new_heads).transpose(2, 0, 1))
    assert score(ends) < 0.88 * score(plain)  # The true quantiles reach 0.85.

    def of_pair(rows, low, high):
        return jaxuq.interval(guard, rows, quantiles=(low, high))

    pair = new_heads[:32, :, 0], new_heads[:32, :, 1]
    with jax.numpy_rank_promotion("raise"):
        for changed in (of_pair, jax.jit(of_pair), jax.jit(jax.vmap(of_pair))):
            found = changed(new[:32], *pair)
            np.testing.assert_allclose(found, np.array(ends)[:, :32], atol=1e-4)
    low, high = jax.jit(of_pair)(new[:32], pair[0] * jnp.nan, pair[1])
    assert np.isinf([low, high]).all()


@pytest.mark.slow
def test_the_record_holds_signed_errors_over_their_expected_sizes(untuned_intervals):
    (train, y), (held, z) = curve(500), curve(60, seed=1)
    guard = jaxuq.calibrate(
        jaxuq.fit(train, y, jaxuq.LatentRegression()), held, labels=z
    )
    sizes = path.run(lambda d, rows: error_sizes(d, judge(d, rows), rows), guard, held)
    errors = z - held.logits
    assert np.all(sizes > 0)
    expected = np.sort(errors / np.where(errors > 0, sizes[..., 1], sizes[..., 0]), 0)
    np.testing.assert_allclose(
        guard._calibration.labelled.signed.scores, expected, atol=1e-3
    )


def test_faults_are_named(detector, guard):
    def calibrated(quantiles):
        return jaxuq.calibrate(detector, HELD_OUT, labels=TARGETS, quantiles=quantiles)

    holed = np.where(np.arange(2000)[:, None, None] == 17, np.nan, QUANTILES)
    old = jaxuq.load(DATA / "v1_regression.safetensors")
    faults = {
        "`side` is one of": lambda: jaxuq.interval(guard, NEW, side="up"),
        "has no `quantiles`": lambda: jaxuq.interval(guard, NEW, quantiles=QUANTILES),
        "calibrated with `quantiles`": lambda: jaxuq.interval(
            calibrated(QUANTILES), NEW
        ),
        "NaN or infinity in row 17": lambda: calibrated(holed),
        r"shape \(2000, 2\), but the predictions": lambda: calibrated(TARGETS),
        r"has the shapes \[\(\), \(\)\]": lambda: calibrated((0.05, 0.95)),
        "earlier release.*`side`": lambda: jaxuq.interval(old, NEW, side="upper"),
    }
    for message, fault in faults.items():
        with pytest.raises(ValueError, match=message):
            fault()
