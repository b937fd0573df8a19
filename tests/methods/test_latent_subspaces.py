import functools

import jax
import numpy as np
import pytest
from support import blobs

import jaxuq
from jaxuq._numerics import local_pca

TRAIN, LABELS = blobs(4200)
TEST, TEST_LABELS = blobs(3000, seed=1)
fit = functools.partial(jaxuq.fit, method=jaxuq.LatentSubspaces())


@pytest.fixture(scope="module")
def detector():
    return fit(TRAIN, LABELS)


def test_it_keeps_95_of_100_right_answers(detector):
    accepted = np.asarray(jaxuq.accept(detector, TEST))
    right = TEST.logits.argmax(1) == TEST_LABELS
    assert accepted[right].mean() == pytest.approx(0.95, abs=0.025)
    assert accepted[~right].mean() < 0.02


def test_the_score_is_the_documented_one(detector):
    """The formulas of the saved state, row by row in float64."""
    state = jax.tree.map(lambda x: np.asarray(x, np.float64), detector._state)

    def terms(geometry, x, k):
        (live, typical, principal, *_), gaussians, patches = geometry
        length = np.hypot(np.linalg.norm(x * live), typical / 1000)
        polar = np.append(x / length, np.log(length / typical) / 4) - principal.mean
        y = polar @ principal.axes
        off = np.sum((polar - principal.axes @ y) ** 2) / principal.residual_variance[0]
        z = y / principal.variances**0.25 / np.sqrt(np.sqrt(principal.variances).sum())
        squared = np.sum(((z - gaussians.mean[k]) @ gaussians.whitener[k]) ** 2)
        step = z - patches.centres
        squares = (step**2).sum(-1) - ((patches.axes * step).sum(-1) ** 2).sum(0)
        squares = squares.min(1) + 0.001
        return -np.log1p(squared + off), np.log(
            np.delete(squares, k).min() / squares[k]
        )

    def raw(row):
        total = -state.threshold
        for name, (centre, spread, share) in state.weights.items():
            found = terms(state.geometry[name], row.layers[name], row.logits.argmax())
            total = total + share * state.gain @ ((found - centre) / spread)
        return total[0]

    expected = [raw(TEST[i]) for i in range(50)]
    found = jaxuq.score(detector, TEST, raw=True)[:50]
    np.testing.assert_allclose(found, expected, atol=1e-3)


def patches_of(rows, most):
    return local_pca.affine(local_pca.fit([rows], most, rank=15))


def test_one_patch_gives_the_distance_to_a_regularised_affine_hull():
    """It is the least `‖x − mean − Xᵀw‖² + n σ² ‖w‖²`, for the centred rows `X`."""
    rows, queries = TRAIN.layers["b"][:300], TEST.layers["b"][:20]
    centred = (rows - rows.mean(0)).astype(np.float64)
    penalty = np.sqrt(300 * 0.5 * centred.var(0).mean()) * np.eye(300)
    targets = np.vstack([(queries - rows.mean(0)).T, np.zeros((300, 20))])
    expected = np.linalg.lstsq(np.vstack([centred.T, penalty]), targets)[1]
    found = local_pca.squared_distances(patches_of(rows, 1), queries)[:, 0]
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_patches_follow_a_curved_class():
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 3000).astype(np.float32)
    ring = np.stack([np.cos(angles), np.sin(angles)], 1)
    queries = np.array([[0, 0], [0.6, 0.8]], np.float32)
    hole, on_it = local_pca.squared_distances(patches_of(ring, 32), queries)[:, 0]
    assert hole == pytest.approx(1, abs=0.1)
    assert on_it < 0.01


def test_a_longer_row_in_a_familiar_direction_is_rejected(detector):
    longer = jaxuq.Activations({k: 20 * x for k, x in TEST.layers.items()}, TEST.logits)
    assert jaxuq.accept(detector, longer).mean() < 0.1


def test_layers_of_noise_or_of_constants_are_left_out():
    noise = np.random.default_rng(0).normal(size=(4200, 10))
    layers = {"b": TRAIN.layers["b"], "noise": noise, "constant": 0 * noise}
    rows = jaxuq.Activations(layers, TRAIN.logits)
    parts = jaxuq.explain(fit(rows, LABELS), rows, raw=True)
    assert {name for name, part in parts.items() if part.any()} == {"b"}


def test_width_does_not_win_weight_for_noise_between_two_classes():
    random = np.random.default_rng(0)
    labels = np.arange(4000) % 2
    signal = random.normal(size=(4000, 16)) + 0.65 * labels[:, None]
    layers = {"signal": signal, "noise": random.normal(size=(4000, 256))}
    detector = fit(jaxuq.Activations(layers, np.eye(2)[labels]), labels)
    assert detector._state.weights["signal"].share == 1


def test_repeated_rows_do_not_tighten_the_threshold():
    rows = np.arange(4200) % 840
    detector = fit(TRAIN[rows], LABELS[rows])
    accepted = jaxuq.accept(detector, TEST)[TEST.logits.argmax(1) == TEST_LABELS]
    assert accepted.mean() == pytest.approx(0.95, abs=0.04)


def test_20_rows_a_class_in_64_dimensions():
    with pytest.warns(jaxuq.InputWarning, match=r"only 1\d training rows.*calibrate"):
        detector = fit(*blobs(60, widths=(64,)))
    test, labels = blobs(600, seed=1, widths=(64,))
    assert jaxuq.accept(detector, test)[test.logits.argmax(1) == labels].mean() > 0.8


def test_many_classes_share_a_covariance_and_the_patches():
    train, labels = blobs(6000, widths=(24,), classes=200, noise=0.5)
    detector = fit(train, labels)
    _, gaussians, patches = detector._state.geometry["a"]
    assert (len(gaussians.whitener), patches.centres.shape[1]) == (1, 1)
    test, _ = blobs(1000, seed=1, widths=(24,), classes=200, noise=0.5)
    assert jaxuq.accept(detector, test).mean() == pytest.approx(0.95, abs=0.04)


@pytest.mark.parametrize(
    "kind", [jaxuq.LatentSubspaces, jaxuq.GaussianMixture, jaxuq.Mahalanobis]
)
@pytest.mark.parametrize("count", [0, 1])
def test_a_rare_class(kind, count):
    right = np.flatnonzero((LABELS == 1) & (TRAIN.logits.argmax(1) == 1))
    rows = np.append(np.flatnonzero(LABELS != 1)[:1999], right[:count])
    rows = np.resize(rows, 2000)
    with pytest.raises(ValueError, match=f'class 1 has {count}.*rare_classes="reject"'):
        jaxuq.fit(TRAIN[rows], LABELS[rows], kind())
    detector = jaxuq.fit(TRAIN[rows], LABELS[rows], kind(rare_classes="reject"))
    guard = jaxuq.calibrate(detector, TEST, per_class=True)
    accepted, rare = np.asarray(jaxuq.accept(guard, TEST)), TEST.logits.argmax(1) == 1
    assert not accepted[rare].any()
    assert accepted[~rare].mean() == pytest.approx(0.95, abs=0.01)
