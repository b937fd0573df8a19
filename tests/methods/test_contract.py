"""What holds for every method."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import METHODS, blobs, copied, guarded

import jaxuq
from jaxuq import _methods
from jaxuq._contract import checks

TRAIN, LABELS = blobs(4200)
TEST, _ = blobs(seed=1)
# By their definitions: rows of unit length, ViM's origin and scale, NNGuide's product
# of energies, and fDBD's division by the distance to the mean, which blends are near.
# A unit that wakes draws the trust score's ratio towards 1, from below too.
EXEMPT = {
    "feature_offset": [
        "distances",
        "subspaces",
        "neighbors",
        "mahalanobis",
        "knn",
        "vim",
        "nnguide",
        "sirc",
    ],
    "output_units": ["vim", "nnguide"],
    "ranking": ["fdbd"],
    "dead_units": ["trust"],
}


@pytest.fixture(scope="module", params=METHODS)
def method(request):
    return METHODS[request.param]


@pytest.fixture(scope="module")
def case(method):
    return checks.Case(method)


@pytest.fixture(scope="module")
def detector(case):
    return case.detector


@pytest.mark.parametrize("name", checks.CHECKS)
def test_the_public_contract(case, name):
    if case.method not in [METHODS[key] for key in EXEMPT.get(name, [])]:
        checks.CHECKS[name](case)


def test_every_method_is_covered():
    apart = jaxuq.LatentRegression, jaxuq.Probe  # Each has a file.
    covered = {*map(type, METHODS.values()), *apart}
    registered = _methods.METHODS.values()
    assert covered == {x for x in registered if x.__module__.startswith("jaxuq.")}


def test_the_default_needs_no_settings():
    assert jaxuq.accept(jaxuq.fit(TRAIN, LABELS), TEST).mean() > 0.7


def test_a_detector_is_a_pytree_of_arrays(detector):
    leaves = jax.tree.leaves(jaxuq.calibrate(detector, TEST))
    assert all(isinstance(leaf, jax.Array) for leaf in leaves)
    assert detector.layers == {"a": 6, "b": 10}


def test_an_uncalibrated_detector_accepts_above_a_half_or_says_to_calibrate(detector):
    if detector.method.bounded:
        expected = jaxuq.score(detector, TEST) > 0.5
        np.testing.assert_array_equal(jaxuq.accept(detector, TEST), expected)
        return
    with pytest.raises(ValueError, match=r"no threshold.*jaxuq\.calibrate"):
        jaxuq.accept(detector, TEST)
    with pytest.raises(ValueError, match="no threshold"):
        jaxuq.guard(lambda x: x, detector)


def test_the_parts_make_up_the_score(detector):
    paper = isinstance(detector.method, jaxuq.LatentGaussian)
    parts = list(jaxuq.explain(detector, TEST, raw=not paper).values())
    whole = np.prod(parts, 0) if paper else np.sum(parts, 0)
    expected = jaxuq.score(detector, TEST, raw=not paper)
    np.testing.assert_allclose(whole, expected, atol=1e-5, rtol=1e-5)


def test_a_choice_of_layers_is_as_if_there_were_no_others(method):
    chosen = jaxuq.fit(TRAIN, LABELS, dataclasses.replace(method, layers=["a"]))
    alone = jaxuq.Activations({"a": TRAIN.layers["a"]}, TRAIN.logits)
    assert chosen.layers == {"a": 6}
    chex.assert_trees_all_equal(chosen._state, jaxuq.fit(alone, LABELS, method)._state)
    with pytest.raises(ValueError, match=r"names 'c'.*\['a', 'b'\]"):
        jaxuq.fit(TRAIN, LABELS, dataclasses.replace(method, layers="c"))


def test_float64_mode_changes_nothing(method, detector, tmp_path):
    with jax.enable_x64():
        jaxuq.save(jaxuq.fit(TRAIN, LABELS, method), tmp_path / "guard")
        found = jaxuq.score(jaxuq.load(tmp_path / "guard"), TEST)
    assert found.dtype == jnp.float32
    np.testing.assert_allclose(found, jaxuq.score(detector, TEST), atol=1e-3)


def test_logits_masked_with_the_lowest_float_are_scored(detector):
    best = TEST.logits == TEST.logits.max(1, keepdims=True)
    lowest = np.finfo(np.float32).min
    masked = jaxuq.Activations(TEST.layers, np.where(best, TEST.logits, lowest))
    before, after = (jaxuq.score(detector, x, raw=True) for x in (TEST, masked))
    # An energy can lose log 3, which NNGuide multiplies by others in two layers.
    factor = 2 * TRAIN.logits.max() if type(detector.method) is jaxuq.NNGuide else 1
    assert (after > before - factor * np.log(3)).all()


def test_no_rank_is_promoted_implicitly(method):
    with jax.numpy_rank_promotion("raise"):
        detector = jaxuq.fit(TRAIN, LABELS, method)
        assert jaxuq.score(detector, TEST).dtype == jnp.float32


def test_a_dead_unit_that_wakes_gains_no_trust(method):
    train, asleep = copied(TRAIN), copied(TEST)
    awake = copied(asleep)
    for name in TRAIN.layers:
        train.layers[name][:, 2] = asleep.layers[name][:, 2] = 0
        awake.layers[name][:, 2] = 5
    detector = jaxuq.fit(train, LABELS, method)
    before, after = (jaxuq.score(detector, x, raw=True) for x in (asleep, awake))
    assert np.isfinite(after).all()
    if not jax.tree.leaves(detector) or getattr(method, "relative", False):
        np.testing.assert_array_equal(after, before)
    elif isinstance(method, jaxuq.TrustScore):
        assert (after < before)[TEST.logits.argmax(1) == blobs(seed=1)[1]].all()
    else:
        assert (after < before).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite(method, detector, value):
    train = copied(TRAIN)
    train.layers["b"][4100, 3] = value
    with pytest.raises(ValueError, match=r"Layer 'b' .* row 4100"):
        jaxuq.fit_batches(
            [(train[:4000], LABELS[:4000]), (train[4000:], LABELS[4000:])], method
        )

    test = copied(TEST)
    test.layers["a"][5, 0] = test.logits[9] = value
    valid = ~np.isin(np.arange(200), [5, 9])
    for guard in (guarded(detector), jaxuq.calibrate(detector, TEST)):
        np.testing.assert_array_equal(
            jaxuq.accept(guard, test), jaxuq.accept(guard, TEST) & valid
        )
    lowest = 0 if method.bounded else np.finfo(np.float32).min
    expected = np.where(valid, jaxuq.score(detector, TEST), lowest)
    np.testing.assert_allclose(jaxuq.score(detector, test), expected, atol=1e-6)
    raw = np.asarray(jaxuq.score(detector, test, raw=True))
    assert -np.inf < raw[~valid].max() < raw[valid].min()
    with pytest.raises(ValueError, match=r"Layer 'a' .* row 5"):
        jaxuq.calibrate(detector, test)


def test_layers_are_matched_by_name(detector):
    a, b = TEST.layers.values()

    def score(**layers):
        return jaxuq.score(detector, jaxuq.Activations(layers, TEST.logits))

    np.testing.assert_array_equal(score(b=b, spare=a, a=a), score(a=a, b=b))
    with pytest.raises(ValueError, match="Layer 'b' is missing"):
        score(a=a)
    with pytest.raises(ValueError, match=r"Layer 'b' is missing.*\['a', 'c'\]"):
        score(a=a, c=b)
    with pytest.raises(ValueError, match=r"Layer 'b' has width 6.*width 10"):
        score(a=a, b=a)
    with pytest.raises(ValueError, match=r"Layer 'b' has shape \(3, 10\)"):
        score(a=a, b=b[:3])
    with pytest.raises(ValueError, match="2 columns"):
        jaxuq.score(detector, jaxuq.Activations(TEST.layers, TEST.logits[:, :2]))


@pytest.mark.parametrize(
    "form", [np.eye(3)[LABELS], LABELS[:, None], jnp.asarray(LABELS), LABELS.tolist()]
)
def test_forms_of_labels(method, detector, form):
    chex.assert_trees_all_equal(jaxuq.fit(TRAIN, form, method), detector)


@pytest.mark.parametrize("value", [3, -1, 1.5, np.nan])
def test_a_label_out_of_range_is_named(method, value):
    labels = np.where(np.arange(len(LABELS)) == 17, value, LABELS)
    with pytest.raises(ValueError, match=f"Row 17 has the label {value}"):
        jaxuq.fit(TRAIN, labels, method)


def test_no_rows_give_an_empty_result(detector):
    assert jaxuq.score(detector, TEST[:0]).shape == (0,)
    assert jaxuq.accept(guarded(detector), TEST[:0]).dtype == bool
    assert jaxuq.p_value(jaxuq.calibrate(detector, TEST), TEST[:0]).shape == (0,)


def test_saving_keeps_a_threshold_for_each_class(detector, tmp_path):
    original = jaxuq.calibrate(detector, TEST, keep=0.9, per_class=True)
    jaxuq.save(original, tmp_path / "guard")
    loaded = jaxuq.load(tmp_path / "guard")
    assert jax.tree.structure(loaded) == jax.tree.structure(original)
    chex.assert_trees_all_equal(loaded, original)


def test_a_guard_runs_the_model_once_and_exports_for_any_batch(detector):
    calls = []

    def forward(x):
        calls.append(x)
        return jaxuq.Activations({"a": x[:, :6], "b": x[:, 6:16]}, x[:, 16:])

    calibrated = jaxuq.calibrate(detector, TEST)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 19"), jnp.float32)
    exported = jax.export.export(jax.jit(jaxuq.guard(forward, calibrated)))(shape)
    assert len(calls) == 1
    test, _ = blobs(seed=4)
    verdict = jax.export.deserialize(exported.serialize()).call(
        np.hstack(jax.tree.leaves(test))
    )
    np.testing.assert_array_equal(verdict.prediction, test.logits.argmax(1))
    np.testing.assert_allclose(verdict.score, jaxuq.score(detector, test), atol=1e-4)
    np.testing.assert_array_equal(verdict.accepted, jaxuq.accept(calibrated, test))
