"""Novelty with no logits and no labels."""

import chex
import jax
import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from sklearn.preprocessing import normalize
from support import blobs, joint_score

import jaxuq
from jaxuq._detector.scoring import evaluate

TRAIN, LABELS = blobs(3000)
BARE, TEST = (jaxuq.Activations(x.layers) for x in (TRAIN, blobs(1000, seed=1)[0]))


@pytest.fixture(scope="module")
def detector():
    return jaxuq.fit(BARE)


def polar(rows):
    """At unit length, beside a quarter of the log length."""
    lengths = np.linalg.norm(rows.astype(float), axis=1)
    return np.c_[normalize(rows.astype(float)), np.log(lengths) / 4]


def test_scores_are_scipys_distances(detector):
    assert detector.method == jaxuq.LatentNeighbors()
    fitted, squared, variance = detector._state.familiarity, 0, 0
    for name, scale in zip("ab", np.asarray(fitted.frame.scales)[[0, -1]], strict=True):
        x, queries = (scale * polar(rows.layers[name]) for rows in (BARE, TEST))
        squared += cdist(queries, x, "sqeuclidean")
        variance += x.var(0).sum()
    assert variance == pytest.approx(1, rel=0.02)
    found = evaluate(detector, TEST).scores
    expected = joint_score(fitted.joint, squared.min(1), found.support)
    np.testing.assert_allclose(found.raw, expected, atol=5e-3)
    assert jaxuq.accept(detector, TEST).mean() == pytest.approx(0.95, abs=0.03)


def test_patches_stand_for_many_rows_and_rank_as_well_as_those_do():
    def sheet(rows, seed, noise=0.02):
        random = np.random.default_rng(seed)
        x = random.uniform(-2, 2, (rows, 3)) @ np.random.default_rng(9).normal(
            size=(3, 24)
        )
        return random.normal(np.sin(x), noise)

    train, known, novel = sheet(9000, 0), sheet(500, 1), sheet(500, 2, noise=0.06)
    detector = jaxuq.fit(jaxuq.Activations({"a": train}))
    assert detector._state.patches.slopes.size < train.size / 2
    ours, exact = [], []
    for rows in (known, novel):
        ours.append(jaxuq.score(detector, jaxuq.Activations({"a": rows}), raw=True))
        exact.append(-cdist(normalize(rows), normalize(train)).min(1))
    assert jaxuq.metrics.auroc(*ours) >= jaxuq.metrics.auroc(*exact) > 0.6
    assert np.mean(ours[0] > 0) == pytest.approx(0.95, abs=0.04)


def test_layers_that_do_not_cluster_only_show_junk():
    random = np.random.default_rng(0)
    centres = random.normal(size=(40, 32))[np.arange(2000) % 40]
    layers = {
        "clusters": random.normal(centres, 0.2),
        "noise": random.normal(size=(2000, 32)),
        "table": random.normal(size=(50, 32))[random.integers(50, size=2000)],
        "constant": np.ones((2000, 4)),
    }
    rows = jaxuq.Activations(layers)
    detector = jaxuq.fit(rows)
    others = {name: x[::-1] for name, x in layers.items() if name != "clusters"}
    before, after = (
        detector.method.embed(detector._state, jaxuq.Activations(layers | changed))
        for changed in ({}, others)
    )
    assert np.square(after - before).sum() < 0.05 * np.square(before).sum()

    junk = jaxuq.Activations(layers | {"noise": layers["noise"] + 3})
    assert not jaxuq.accept(detector, junk).any()
    assert (evaluate(detector, junk).scores.support < -1).all()
    parts = jaxuq.explain(detector, junk, raw=True)
    assert min(parts, key=lambda name: parts[name].mean()) == "noise"


def test_a_small_cluster_that_lies_apart_is_not_junk():
    def rows(count, seed):
        x = np.random.default_rng(seed).normal(3, 1, size=(count, 12))
        x[::100, :3] *= -1
        return jaxuq.Activations({"a": x})

    train, test = rows(6000, 0), rows(6000, 1)
    found = evaluate(jaxuq.fit(train), test[::100])
    assert np.mean(found.scores.support > -1) >= 0.95
    exact, _ = KDTree(normalize(train.layers["a"])).query(normalize(test.layers["a"]))
    kept = np.mean(exact[::100] < np.quantile(exact, 0.95))
    assert found.verdict.accepted.mean() >= kept - 0.1


def test_it_streams_calibrates_saves_and_guards(detector, tmp_path):
    found = jaxuq.fit_batches(BARE[i : i + 700] for i in range(0, 3000, 700))
    chex.assert_trees_all_equal(found, detector)
    jaxuq.save(jaxuq.calibrate(detector, TEST[:999], keep=0.9), tmp_path / "guard")
    guard = jaxuq.load(tmp_path / "guard")
    guarded = jax.jit(jaxuq.guard(jaxuq.Activations, guard))
    prediction, _, accepted = guarded(TEST[:999].layers)
    assert accepted.sum() == 900
    np.testing.assert_array_equal(prediction, -1)
    found = jaxuq.assess(guard, TEST[:999])
    np.testing.assert_array_equal(found.reason == jaxuq.Reason.NOVEL, ~accepted)
    with_logits = jaxuq.Activations(TEST.layers, TRAIN.logits[:1000])
    np.testing.assert_array_equal(*(jaxuq.score(guard, x) for x in (TEST, with_logits)))


@pytest.mark.parametrize(
    "method", [jaxuq.NearestNeighbors(), jaxuq.ViM(), jaxuq.Energy()]
)
def test_methods_that_read_no_labels_need_none(method):
    scores = (
        jaxuq.score(jaxuq.fit(TRAIN, y, method), TRAIN[:50]) for y in (None, LABELS)
    )
    np.testing.assert_allclose(*scores, 1e-3, 1e-3)


def test_what_is_missing_is_named(detector):
    faults = {
        "Mahalanobis needs labels": lambda: jaxuq.fit(TRAIN, None, jaxuq.Mahalanobis()),
        "Energy needs logits": lambda: jaxuq.fit(BARE, None, jaxuq.Energy()),
        "leave the labels out.*Probe": lambda: jaxuq.fit(BARE, LABELS),
        "no logits": lambda: jaxuq.calibrate(detector, BARE, labels=LABELS),
        "`per_class` needs": lambda: jaxuq.calibrate(detector, BARE, per_class=True),
        "Only some batches": lambda: jaxuq.fit_batches([TRAIN, (TRAIN, LABELS)]),
        "are empty": lambda: jaxuq.fit(jaxuq.Activations({})),
        "has 0 columns": lambda: jaxuq.score(jaxuq.fit(TRAIN), BARE),
    }
    for message, fault in faults.items():
        with pytest.raises(ValueError, match=message):
            fault()


@pytest.mark.parametrize("factor", [0, 1e-3, 20, 1000])
def test_zeros_and_a_change_of_scale_are_rejected(detector, factor):
    layers = {name: factor * x for name, x in TEST.layers.items()}
    assert not jaxuq.accept(detector, jaxuq.Activations(layers)).any()


@pytest.mark.slow
def test_points_far_out_in_two_standardised_features_are_rejected():
    rng = np.random.default_rng(0)
    train, test = rng.normal(size=(2, 2000, 2)).astype(np.float32)
    angles = rng.uniform(0, 2 * np.pi, 500)
    far = 10 * np.column_stack([np.cos(angles), np.sin(angles)])
    detector = jaxuq.fit(jaxuq.Activations({"x": train}))
    assert jaxuq.accept(detector, jaxuq.Activations({"x": test})).mean() > 0.9
    assert not jaxuq.accept(detector, jaxuq.Activations({"x": far})).any()
