"""The paper's method against SciPy, and its hard cases."""

import dataclasses
import functools
import warnings

import chex
import jax
import numpy as np
import pytest
from absl.testing import parameterized
from scipy import stats
from support import Reference, blobs, copied, ramp

import jaxuq
from jaxuq._numerics import quantile_sketch


@functools.cache
def fitted(covariance, widths):
    train, labels = blobs(3600, widths=widths)
    method = jaxuq.LatentGaussian(3, 50, covariance=covariance)
    test, _ = blobs(seed=1, widths=widths)
    with warnings.catch_warnings(action="ignore" if max(widths) > 99 else "error"):
        detector = jaxuq.fit(train, labels, method)
    return detector, Reference(train, labels, method), test


# A width of 140 is cut into uneven panels.
CASES = ("full", (6, 10)), ("shared", (6, 10)), ("full", (140,))


class AgainstScipy(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(*CASES)
    def test_log_densities(self, *case):
        detector, reference, test = fitted(*case)
        found = self.variant(jaxuq.log_density)(detector, test)
        chex.assert_trees_all_close(found, reference.log_density(test), rtol=2e-3)

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(0, 0.01, 3, 50, 90, 100)
    def test_percentiles(self, percent):
        detector, reference, _ = fitted(*CASES[0])
        percentile = self.variant(
            functools.partial(quantile_sketch.percentile, percent=percent)
        )
        for name, quantiles in detector._state.quantiles.items():
            peaks = [normal.logpdf(normal.mean) for normal in reference.normals[name]]
            expected = [
                stats.scoreatpercentile(x, percent) for x in reference.fitted[name]
            ]
            np.testing.assert_allclose(
                percentile(quantiles) + np.array(peaks), expected, atol=5e-3
            )

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(*CASES)
    def test_scores(self, *case):
        detector, reference, test = fitted(*case)
        found = self.variant(jaxuq.score)(detector, test)
        np.testing.assert_allclose(found, reference.score(test), atol=5e-3)

    @chex.variants(with_jit=True, without_jit=True)
    def test_smoothstep(self):
        t = np.linspace(-0.5, 1.5, 201, dtype=np.float32)
        np.testing.assert_allclose(
            self.variant(jaxuq.smoothstep)(t), ramp(t), atol=1e-6
        )


def test_smoothstep_by_hand():
    found = jaxuq.smoothstep(np.array([-np.inf, 0, 1 / np.pi, 0.5, 1, np.inf]))
    half_way = (1 + np.tanh(np.pi / 2 - 1)) / 2
    np.testing.assert_allclose(found, [0, 0, 0.5, half_way, 1, 1], rtol=1e-6)
    slopes = jax.vmap(jax.grad(jaxuq.smoothstep))(np.array([-1, 0, 1e-30, 1, 2.0]))
    np.testing.assert_array_equal(slopes, 0)


def test_retuning_equals_a_new_fit():
    detector, _, test = fitted(*CASES[0])
    reference = Reference(*blobs(3600), jaxuq.LatentGaussian(0.1, 90))
    found = jaxuq.score(detector.retune(alpha=0.1, beta=90), test)
    np.testing.assert_allclose(found, reference.score(test), atol=1e-3)
    with pytest.raises(ValueError, match=r"`ridge` cannot change.*Fit again"):
        detector.retune(ridge=1)
    with pytest.raises(ValueError, match="void this detector's calibration"):
        jaxuq.calibrate(detector, test).retune(alpha=1)


def test_parts_multiply_to_the_score_and_name_the_odd_layer():
    detector, reference, test = fitted(*CASES[0])
    parts = jaxuq.explain(detector, test)
    np.testing.assert_allclose(
        parts["a"] * parts["b"], jaxuq.score(detector, test), atol=1e-7
    )
    positions = jaxuq.explain(detector, test, raw=True)
    chex.assert_trees_all_close(
        positions, reference.positions(test), atol=1e-3, rtol=1e-3
    )
    odd = jaxuq.Activations({**test.layers, "b": test.layers["b"] + 50}, test.logits)
    blamed = jaxuq.explain(detector, odd)
    np.testing.assert_array_equal(blamed["a"], parts["a"])
    np.testing.assert_array_equal(blamed["b"], 0)


def test_raw_score_is_the_score_without_its_ties():
    detector, _, test = fitted(*CASES[0])
    score, raw = (jaxuq.score(detector, test, raw=raw) for raw in (False, True))
    assert min((score == 0).sum(), (score == 1).sum()) > 10
    assert len(np.unique(raw)) == len(raw)
    np.testing.assert_allclose(ramp(raw), score, atol=1e-5)


def test_features_far_from_zero_rank_as_in_float64():
    def far(rows, seed):
        near, labels = blobs(rows, seed)
        x = near.layers["a"].astype(np.float64)
        x[:, 1] = x[:, 0] + 0.01 * x[:, 1]
        layers = {"a": (x + 10_000).astype(np.float32), "b": near.layers["b"]}
        return jaxuq.Activations(layers, near.logits), labels

    (train, labels), (test, _) = far(3600, 0), far(200, 1)
    detector = jaxuq.fit(train, labels, jaxuq.LatentGaussian())
    expected = Reference(train, labels, detector.method).positions(test)["a"]
    found = jaxuq.explain(detector, test, raw=True)["a"]
    np.testing.assert_allclose(found, expected, atol=2e-3, rtol=2e-3)
    assert stats.spearmanr(found, expected).statistic > 0.9999


@pytest.mark.parametrize("covariance", ["full", "shared"])
def test_few_rows_warn_and_the_remedy_works(covariance):
    sample = functools.partial(blobs, widths=(64,), noise=0)
    with pytest.warns(
        jaxuq.InputWarning, match=r"only 20 .* layer 'a'.*jaxuq\.calibrate"
    ) as seen:
        detector = jaxuq.fit(*sample(60), jaxuq.LatentGaussian(covariance=covariance))
    assert seen[0].filename == __file__
    fresh = sample(1500, 2)[0]
    assert np.isfinite(jaxuq.score(detector, fresh)).all()
    detector = jaxuq.calibrate(detector, sample(1500, 1)[0], keep=0.9)
    assert jaxuq.accept(detector, fresh).mean() == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("covariance", ["full", "shared"])
@pytest.mark.parametrize("count", [0, 1])
def test_a_rare_class_is_named_and_can_be_rejected(covariance, count):
    train, labels = blobs(3600, noise=0)
    train.logits[np.flatnonzero(labels == 2)[count:], 0] = 99
    method = jaxuq.LatentGaussian(covariance=covariance)
    with pytest.raises(ValueError, match=f'class 2 has {count}.*rare_classes="reject"'):
        jaxuq.fit(train, labels, method)

    detector = jaxuq.fit(
        train, labels, dataclasses.replace(method, rare_classes="reject")
    )
    test, _ = blobs(seed=1)
    rare = test.logits.argmax(1) == 2
    for guard in (detector, jaxuq.calibrate(detector, test, 0.9, per_class=True)):
        accepted = np.asarray(jaxuq.accept(guard, test))
        assert not accepted[rare].any()
        assert accepted[~rare].mean() > 0.6
    with pytest.raises(ValueError, match=r"always rejected.*per_class=True"):
        jaxuq.calibrate(detector, test, keep=0.95)


@pytest.mark.slow
def test_the_warning_follows_the_harm_and_not_the_rows_per_unit():
    """Both have eight rows for each unit, but only the wide one rejects too much."""
    narrow, wide = (
        functools.partial(blobs, 24 * d, widths=(d,), noise=0) for d in (8, 200)
    )

    def kept(rows):
        detector = jaxuq.fit(*rows(), jaxuq.LatentGaussian())
        return jaxuq.accept(detector, rows(seed=1)[0]).mean()

    with warnings.catch_warnings(action="error"):
        assert kept(narrow) > 0.7
    with pytest.warns(jaxuq.InputWarning, match="too tight"):
        assert kept(wide) < 0.7


def test_a_layer_that_never_varies_trusts_only_its_one_value():
    train, labels = blobs(3600)
    train.layers["a"][:] = 0.1
    test = copied(blobs(seed=1)[0])
    test.layers["a"][:] = 0.1
    test.layers["a"][100:, 0] = 0.2
    part = jaxuq.explain(jaxuq.fit(train, labels, jaxuq.LatentGaussian()), test)["a"]
    np.testing.assert_array_equal(part, np.arange(200) < 100)


def test_a_singular_covariance_with_no_ridge_is_an_error():
    train, labels = blobs(3600)
    train.layers["b"][:, 0] = 0
    with pytest.raises(ValueError, match=r"layer 'b' cannot be factored.*`ridge`"):
        jaxuq.fit(train, labels, jaxuq.LatentGaussian(ridge=0))


@pytest.mark.parametrize(
    "settings",
    [
        {"alpha": 50, "beta": 3},
        {"beta": 101},
        {"alpha": np.nan},
        {"ridge": -1},
        {"covariance": "tied"},
        {"rare_classes": "skip"},
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        jaxuq.LatentGaussian(**settings)
