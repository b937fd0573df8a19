"""Units, offsets and rounding change no verdict, or are named."""

import contextlib

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from support import METHODS, blobs, copied, curve

import jaxuq

TRAIN, LABELS = blobs(3600)
TEST, _ = blobs(seed=1)


def with_layers(function, rows):
    return jaxuq.Activations(jax.tree.map(function, rows.layers), rows.logits)


def coverage(origin, noise, types=(np.float64, np.float64)):
    def rows(size, seed):
        found, _ = curve(size, seed)
        predictions = origin + 20 * noise * found.logits.astype(np.float64)
        targets = np.random.default_rng(seed + 9).normal(predictions, noise)
        activations = jaxuq.Activations(found.layers, predictions.astype(types[0]))
        return activations, targets.astype(types[1])

    detector = jaxuq.fit(*rows(2000, 0), jaxuq.LatentRegression())
    (held_out, targets), (test, truth) = rows(2000, 1), rows(2000, 2)
    guard = jaxuq.calibrate(detector, held_out, labels=targets)
    low, high = map(np.asarray, jaxuq.interval(guard, test))
    return np.mean((low <= truth) & (truth <= high))


@pytest.mark.parametrize(
    ("origin", "noise", "fit_warns"), [(2_460_000, 0.01, True), (1.7e9, 100, False)]
)
def test_intervals_that_float32_cannot_hold_are_refused(origin, noise, fit_warns):
    warned = pytest.warns(jaxuq.InputWarning, match="`logits` lies so far from zero")
    with (
        warned if fit_warns else contextlib.nullcontext(),
        pytest.raises(ValueError, match="Subtract an origin"),
    ):
        coverage(origin, noise)
    assert coverage(0, noise) == pytest.approx(0.9, abs=0.015)
    assert 0.885 < coverage(origin, noise, (np.float32, np.float32)) < 0.98


@pytest.mark.parametrize("predictions", [np.float32, np.float64])
def test_intervals_cover_targets_that_float32_only_rounds(predictions):
    found = coverage(2_460_000, 10, (predictions, np.float64))
    assert found == pytest.approx(0.9, abs=0.015)


@pytest.mark.parametrize("scale", [1e-5, 1e5])
def test_a_margin_follows_the_units_of_the_score(scale):
    def verdicts(factor):
        train, held_out, novel = (
            with_layers(lambda x: factor * x, rows)
            for rows in (TRAIN, TEST, with_layers(lambda x: x + 3, TEST))
        )
        detector = jaxuq.fit(train, LABELS, jaxuq.NearestNeighbors(10, normalize=False))
        return jaxuq.accept(jaxuq.calibrate(detector, held_out), novel)

    assert verdicts(1).mean() < 0.1
    np.testing.assert_array_equal(verdicts(scale), verdicts(1))


@pytest.mark.parametrize("name", ["latent", "shared", "mixture", "subspaces"])
@pytest.mark.parametrize("units", [2, slice(None)], ids=["one unit", "whole layer"])
def test_dead_units_wake_alike_at_any_scale(name, units):
    def accepted(scale):
        train, held_out, awake = copied(TRAIN), copied(TEST), copied(TEST)
        train.layers["a"][:, units] = held_out.layers["a"][:, units] = 0
        awake.layers["a"][:, units] = 5
        train, held_out, awake = (
            with_layers(lambda x: scale * x, x) for x in (train, held_out, awake)
        )
        detector = jaxuq.calibrate(jaxuq.fit(train, LABELS, METHODS[name]), held_out)
        return jaxuq.accept(detector, awake)

    np.testing.assert_array_equal(accepted(1e-6), accepted(1))


@pytest.mark.parametrize("k", [1, 10])
def test_neighbours_in_tight_clusters(k):
    random = np.random.default_rng(0)
    labels = np.arange(2200) % 4
    x = random.normal(random.normal(size=(4, 64))[labels], 0.001).astype(np.float32)
    rows = jaxuq.Activations({"x": x}, np.eye(4)[labels])
    method = jaxuq.NearestNeighbors(k, normalize=False)
    detector = jaxuq.fit(rows[:2000], labels[:2000], method)
    expected = -np.sort(cdist(x[2000:], x[:2000]))[:, k - 1]
    np.testing.assert_allclose(jaxuq.score(detector, rows[2000:]), expected, 1e-3)
    np.testing.assert_allclose(jaxuq.score(detector, rows[-1:]), expected[-1:], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["subspaces", "latent", "mahalanobis", "knn", "vim"])
def test_identical_rows_get_one_verdict_at_any_batch_size(name):
    def massive(x):  # One unit near 10,000, as in transformers.
        return x + np.float32(1e4) * (np.arange(x.shape[1]) == 0)

    train, labels = blobs(3600, widths=(64,))
    detector = jaxuq.fit(with_layers(massive, train), labels, METHODS[name])
    for seed in range(60):
        rows = with_layers(massive, blobs(200, seed + 1, widths=(64,))[0])
        lowish = np.argsort(np.asarray(jaxuq.score(detector, rows, raw=True)))[5]
        rows = rows[np.where(np.arange(200) < 40, lowish, np.arange(200))]
        guard = jaxuq.calibrate(detector, rows, keep=0.9)
        assert jaxuq.accept(guard, rows)[:40].all()
        assert jaxuq.accept(guard, rows[:1]).all()


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">i2", np.int64])
def test_byte_orders_and_wide_integers(dtype):
    factor = 10**10 if dtype == np.int64 else 100
    native = [jax.tree.map(lambda x: np.rint(factor * x), x) for x in (TRAIN, TEST)]
    other = jax.tree.map(lambda x: x.astype(dtype), native)
    expected, found = (
        jaxuq.score(jaxuq.fit(train, LABELS, jaxuq.Mahalanobis()), test)
        for train, test in (native, other)
    )
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.astype(np.float64) + 1e8, "far from zero.*Subtract an origin"),
        (lambda x: x * 1e-14, "only values below.*Scale it up"),
    ],
)
def test_features_that_float32_cannot_hold_are_named(change, message):
    rows = with_layers(change, TRAIN)
    with pytest.warns(jaxuq.InputWarning, match=f"Layer '.' .*{message}") as seen:
        jaxuq.fit(rows, LABELS, jaxuq.Mahalanobis())
    assert seen[0].filename == __file__
