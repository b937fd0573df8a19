"""What holds for every method."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import METHODS, blobs, copied, each_method

import jaxuq
from jaxuq import _methods
from jaxuq._contract import checks
from jaxuq._detector.scoring import evaluate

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
# The peers are left to the slow set.
OURS = "latent", "shared", "subspaces", "distances", "neighbors", "combined"
ABOUT = {"merging": "update", "learning": "learn"}


def raw(detector, rows):
    """From the program that the contract's checks have compiled."""
    return np.asarray(evaluate(detector, rows).scores.raw)


@pytest.fixture(scope="module", params=each_method(*OURS))
def method(request):
    return METHODS[request.param]


@pytest.fixture(scope="module")
def case(method):
    return checks.Case(method)


@pytest.fixture(scope="module")
def detector(case):
    return case.detector


# No method sees half precision, so the usual set tests it in `test_input.py` alone.
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name == "half_precision"))
        for name in checks.CHECKS
    ],
)
def test_the_public_contract(case, name):
    if case.method in [METHODS[key] for key in EXEMPT.get(name, [])]:
        pytest.skip("The method breaks this by its definition.")
    if name in ABOUT and not case.method.writes(ABOUT[name]):
        pytest.skip(f"The method has no `{ABOUT[name]}`.")
    checks.CHECKS[name](case)


def test_every_method_is_covered():
    apart = (
        jaxuq.LatentMultiLabel,
        jaxuq.LatentRegression,
        jaxuq.Probe,
    )  # Each has a file.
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
        expected = evaluate(detector, TEST).verdict.score > 0.5
        np.testing.assert_array_equal(jaxuq.accept(detector, TEST), expected)
        return
    with pytest.raises(ValueError, match=r"no threshold.*jaxuq\.calibrate"):
        jaxuq.accept(detector, TEST)
    with pytest.raises(ValueError, match="no threshold"):
        jaxuq.guard(lambda x: x, detector)


def test_the_parts_make_up_the_score(detector):
    scores = jax.device_get(evaluate(detector, TEST).scores)
    if isinstance(detector.method, jaxuq.LatentGaussian):
        whole, expected = np.prod([*scores.score_parts.values()], 0), scores.score
    else:
        whole, expected = np.sum([*scores.parts.values()], 0), scores.raw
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
    np.testing.assert_allclose(found, evaluate(detector, TEST).verdict.score, atol=1e-3)


def test_logits_masked_with_the_lowest_float_are_scored(detector):
    best = TEST.logits == TEST.logits.max(1, keepdims=True)
    lowest = np.finfo(np.float32).min
    masked = jaxuq.Activations(TEST.layers, np.where(best, TEST.logits, lowest))
    before, after = (raw(detector, x) for x in (TEST, masked))
    # An energy can lose log 3, which NNGuide multiplies by others in two layers.
    factor = 2 * TRAIN.logits.max() if type(detector.method) is jaxuq.NNGuide else 1
    assert (after > before - factor * np.log(3)).all()


def test_no_rank_is_promoted_implicitly(method):
    with jax.numpy_rank_promotion("raise"):
        detector = jaxuq.fit(TRAIN, LABELS, method)
        assert evaluate(detector, TEST).verdict.score.dtype == jnp.float32


def test_a_dead_unit_that_wakes_gains_no_trust(method):
    train, asleep = copied(TRAIN), copied(TEST)
    awake = copied(asleep)
    for name in TRAIN.layers:
        train.layers[name][:, 2] = asleep.layers[name][:, 2] = 0
        awake.layers[name][:, 2] = 5
    detector = jaxuq.fit(train, LABELS, method)
    before, after = (raw(detector, x) for x in (asleep, awake))
    assert np.isfinite(after).all()
    if not jax.tree.leaves(detector._state) or getattr(method, "relative", False):
        np.testing.assert_array_equal(after, before)
    elif isinstance(method, jaxuq.TrustScore):
        assert (after < before)[TEST.logits.argmax(1) == blobs(seed=1)[1]].all()
    else:
        assert (after < before).all()


def test_no_rows_give_an_empty_result(detector):
    found = evaluate(jaxuq.calibrate(detector, TEST), TEST[:0])
    assert {len(x) for x in jax.tree.leaves(found)} == {0}
    assert found.verdict.accepted.dtype == bool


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
    expected = evaluate(calibrated, test).verdict
    np.testing.assert_allclose(verdict.score, expected.score, atol=1e-4)
    np.testing.assert_array_equal(verdict.accepted, expected.accepted)


def test_minus_infinity_masks_a_class(method):
    def scores(mask):
        def masked(rows):
            worst = rows.logits == rows.logits.min(1, keepdims=True)
            worst[::2] = False
            logits = np.where(worst, np.float32(mask), rows.logits)
            return jaxuq.Activations(rows.layers, logits)

        detector = jaxuq.fit(masked(TRAIN), LABELS, method)
        detector = jaxuq.calibrate(detector, masked(TEST))
        found, lift = evaluate(detector, masked(TEST)), detector._adjustments[-1:]
        # A capped class has one more row that lies on the threshold.
        capped = sum(np.sum(x.starts < detector.raw_threshold) for x in lift)
        assert 191 <= np.sum(found.verdict.accepted) <= 191 + capped
        return found.scores.raw

    np.testing.assert_allclose(scores(-np.inf), scores(-1e9), 1e-5, 1e-5)
