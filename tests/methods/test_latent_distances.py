import jax
import numpy as np
import pytest
from scipy import linalg, optimize, special
from sklearn.decomposition import PCA
from support import blobs, copied

import jaxuq
from jaxuq._detector.scoring import evaluate
from jaxuq._methods import familiarity
from jaxuq._methods.distances import (
    gaussians,
    geometry,
    method,
    novelty,
    stacking,
    support,
)
from jaxuq._methods.shared import normalized_pca
from jaxuq._numerics import local_pca, logistic, newton, pca

TRAIN, LABELS = blobs(4200)
TEST, TEST_LABELS = blobs(2048, seed=1)
RIGHT = TEST.logits.argmax(1) == TEST_LABELS
QUESTIONS = ("errors", "novelty", "both")


@pytest.fixture(scope="module")
def detector():
    return jaxuq.fit(TRAIN, LABELS)


def raw(detector, rows, detect="both"):
    return np.asarray(jaxuq.score(detector, rows, raw=True, detect=detect))


def with_logits(rows, logits):
    return jaxuq.Activations(rows.layers, logits)


def test_it_is_the_default_and_each_score_keeps_95_of_100_right_answers(detector):
    assert detector.method == jaxuq.LatentDistances(rare_classes="warn")
    for detect in QUESTIONS:
        accepted = raw(detector, TEST, detect) > 0
        assert accepted[RIGHT].mean() == pytest.approx(0.95, abs=0.025)
        # A wrong answer is no sign that the input is novel.
        assert accepted[~RIGHT].mean() == pytest.approx(
            int(detect == "novelty"), abs=0.1
        )


def sample_of(rows, labels):
    order = np.argsort(labels, kind="stable")
    return jaxuq.extend.Sample(rows[order], labels[order], np.ones(len(order), "f4"))


def polar_of(rows):
    typical = np.median(np.linalg.norm(rows, axis=1))

    def polar(x):
        length = np.hypot(np.linalg.norm(x, axis=1, keepdims=True), typical / 1000)
        return np.hstack([x / length, np.log(length / typical) / 4])

    return polar


@pytest.mark.parametrize("array", [np.asarray, jax.numpy.asarray])
@pytest.mark.parametrize("count", [300, 15], ids=["many rows", "fewer than units"])
def test_rows_are_projected_by_pca_of_directions_and_log_lengths(count, array):
    rows = np.random.default_rng(0).normal(3, np.arange(1, 41), (320, 40)).astype("f4")
    found = normalized_pca.project(
        normalized_pca.fit(rows[:count], 5), array(rows[300:])
    )
    polar = polar_of(np.float64(rows[:count]))
    fitted, queries = (
        PCA(5, svd_solver="full").fit(polar(rows[:count])),
        polar(rows[300:]),
    )
    expected = fitted.transform(queries)
    np.testing.assert_allclose(abs(found.coordinates), abs(expected), atol=1e-4)
    off = np.square(queries - fitted.inverse_transform(expected)).sum(1)
    np.testing.assert_allclose(*(x / x[0] for x in (found.residual, off)), 1e-3)
    np.testing.assert_allclose(found.log_length, 4 * queries[:, -1], atol=1e-5)


def squared_hull_distances(rows, queries):
    """The least `‖x − mean − Xᵀw‖² + n σ² ‖w‖²`, for the centred rows `X`."""
    centred = rows - rows.mean(0)
    penalty = np.sqrt(len(rows) * 0.5 * centred.var(0).mean()) * np.eye(len(rows))
    targets = np.vstack(
        [(queries - rows.mean(0)).T, np.zeros((len(rows), len(queries)))]
    )
    return np.linalg.lstsq(np.vstack([centred.T, penalty]), targets)[1]


def squared_mahalanobis(mean, covariance, queries):
    return np.sum((queries - mean) * linalg.solve(covariance, (queries - mean).T).T, 1)


def test_the_axes_of_a_wide_layer_are_nearly_the_exact_ones():
    random = np.random.default_rng(0)
    rows = (random.normal(size=(1200, 1150)) / np.arange(1, 1151)).astype("f4")
    found, exact = pca.fit(rows, 20), PCA(20, svd_solver="full").fit(rows)
    np.testing.assert_allclose(found.variances, exact.explained_variance_, 0.01)
    assert np.abs(np.sum(found.axes.T * exact.components_, 1)).min() > 0.999


def test_the_pooled_covariance_shrinks_to_a_sphere():
    rows, queries = TRAIN.layers["b"][:90], TEST.layers["b"][:20]
    groups = [rows[LABELS[:90] == k] - rows.mean(0) for k in range(3)]
    found = gaussians.squared_distances(gaussians.fit(groups), queries)
    scatter = sum(len(x) * np.cov(x.T, bias=True) for x in groups)
    variance, means = np.trace(scatter) / 900, [x.mean(0) for x in groups]
    pooled = (scatter + 2.5 * variance * np.eye(10)) / 92.5
    ridge = 3e-4 * (variance + np.square(means).mean()) * np.eye(10)
    for k in range(3):
        expected = squared_mahalanobis(means[k], pooled + ridge, queries)
        np.testing.assert_allclose(found[:, k], expected, 1e-3)


def test_the_joined_space_adds_the_layers_by_their_weights(monkeypatch):
    """With one patch a class, and fewer units than axes, nothing is approximated."""
    sample, weights = sample_of(TRAIN[:600], LABELS[:600]), {"a": 0.3, "b": 0.7}
    monkeypatch.setattr(geometry, "_layer_weights", lambda *_: [*weights.values()])
    layers = {k: x[:, :4] for k, x in sample.activations.layers.items()}
    logits = sample.activations.logits
    sample = sample._replace(activations=jaxuq.Activations(layers, logits))
    queries = {k: x[:50, :4] for k, x in TEST.layers.items()}
    space, coordinates = geometry.fit_space(sample, np.ones(600, bool))
    fitted = geometry.fit(space, coordinates, logits, sample.labels, 1)
    found = geometry.measure(fitted, queries)

    spaces = []
    for name, x in layers.items():
        polar = polar_of(np.float64(x))
        y = PCA().fit(polar(x)).transform(polar(np.vstack([x, queries[name]])))
        deviations = np.sqrt(y[:600].var(0) + 0.01 * y[:600].var(0).mean())
        spaces.append(y * np.sqrt(weights[name] / deviations / deviations.sum()))
    joined = np.hstack(spaces)
    for k in range(3):
        expected = squared_hull_distances(
            joined[:600][sample.labels == k], joined[600:]
        )
        np.testing.assert_allclose(found.to_classes[:, 0, k], expected + 1e-3, 2e-3)
    nearest = np.log(found.to_classes[:, 1:].min(2))
    np.testing.assert_allclose(found.to_nearest, nearest, atol=1e-2)
    on_device = jax.jit(geometry.measure)(fitted, queries)
    for a, b in zip(on_device, found, strict=True):
        np.testing.assert_allclose(a, b, 1e-3, 1e-2)


def test_the_scores_are_those_of_the_manual(detector):
    state, rows = jax.device_get(detector._state), TEST[:128]
    squared, far, log_lengths, to_all = geometry.measure(state.geometry, rows.layers)
    *weights, of_logits = state.classifier.coefficients
    second = of_logits * rows.logits - np.einsum("m,nmk->nk", weights, np.log(squared))
    p = special.softmax(np.float64(second), 1)

    def log_odds(answers):
        own = np.eye(3, dtype=bool)[answers]
        return np.log(p[own] / p.sum(1, where=~own))

    errors = log_odds(rows.logits.argmax(1))
    patches, by_layer = np.split(squared, [1], 1)
    starts, lengths, limit = state.support
    outlying = (np.stack([far, far + 2 * log_lengths], 1) - starts) / lengths
    margin = limit - outlying.max((1, 2))
    _, layer_weights, _, gains, thresholds = state.novelty
    terms = [
        -np.log(patches.min((1, 2))),
        log_odds(p.argmax(1)),
        (np.minimum(to_all, by_layer.mean(2)) - by_layer.min(2)) @ layer_weights,
        special.logsumexp(rows.logits, 1) - rows.logits.mean(1),
        -outlying[:, 0].mean(1),
    ]
    familiar = gains @ terms - thresholds[patches[:, 0].argmin(1)]
    junk = state.joint.gains[2] * margin
    scaled = np.stack([errors / 2, familiar, junk], 1) + state.joint.offsets
    expected = (
        errors - state.classifier.threshold,
        -np.logaddexp(-familiar, -junk),
        -special.logsumexp(-scaled, 1),
    )
    for detect, scores in zip(QUESTIONS, expected, strict=True):
        np.testing.assert_allclose(
            raw(detector, TEST, detect)[:128], scores, 2e-3, 5e-3
        )


def test_scoring_reads_no_constant_but_those_in_the_state(detector, monkeypatch):
    rows = jaxuq.Activations(
        {k: x[:8] * 2 for k, x in TEST.layers.items()}, TEST.logits[:8]
    )
    state = jax.device_get(detector._state)
    before = state.evaluate(rows)
    for module in (gaussians, geometry, method, novelty, stacking, support):
        for name in [x for x in vars(module) if x.isupper()]:
            monkeypatch.delattr(module, name)
    jax.tree.map(np.testing.assert_array_equal, state.evaluate(rows), before)


def test_a_layer_that_tells_no_classes_apart_has_no_say_in_the_relative_distance():
    noise = np.random.default_rng(0).normal(size=(len(LABELS), 10))
    rows = jaxuq.Activations({"b": TRAIN.layers["b"], "noise": noise}, TRAIN.logits)
    strong, weak = jaxuq.fit(rows, LABELS)._state.novelty.layer_weights
    assert strong == 1
    assert weak < 1e-4


def distances_to(rows, queries, most):
    fitted = local_pca.affine(local_pca.fit([np.float32(rows)], most, rank=15))
    return local_pca.squared_distances(fitted, np.float32(queries))[:, 0]


def test_a_patch_finds_the_leading_axes_of_a_wide_class():
    random = np.random.default_rng(0)
    rows = random.normal(size=(320, 12)) @ random.normal(size=(12, 100))
    rows += 0.1 * random.normal(size=rows.shape)
    queries = rows[300:] + 0.3 * random.normal(size=(20, 100))
    expected = squared_hull_distances(rows[:300], queries)
    np.testing.assert_allclose(distances_to(rows[:300], queries, 1), expected, 0.01)


def test_patches_are_densest_about_their_landmarks():
    line = np.linspace(0, 1, 1200, dtype=np.float32)[np.arange(1200) * 487 % 1200, None]
    patches = local_pca.fit([line], 8, 1, landmarks=[line[line[:, 0] < 0.5]])
    assert (patches.centres < 0.5).all()


@pytest.mark.parametrize("dimensions", [1, 3, 8])
def test_the_dimensions_that_rows_fill_are_their_participation_ratio(dimensions):
    rows = np.vstack([np.eye(dimensions, 8), -np.eye(dimensions, 8)]).astype("f4")
    used = np.ones(len(rows), bool)
    layer = familiarity.fit_layers({"a": rows}, used, axes=8)["a"]
    # Every variance has a floor of a hundredth of their mean.
    np.testing.assert_allclose(
        [layer.variance, layer.dimensions], [1, dimensions], 0.02
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_stack_has_the_most_probable_coefficients(seed):
    random = np.random.default_rng(seed)
    labels, weights = random.integers(7, size=200), random.uniform(0, 2, 200)
    signal = np.array([2, 1, 0, -1])[:, None, None] * np.eye(7)[labels]
    scales = 10 ** random.uniform(-1, 1, (4, 1, 1))
    measures = scales * (signal + random.normal(size=(4, 200, 7)))
    prior, precisions = random.uniform(0, 3, 4), random.uniform(0.1, 5, 4)

    def loss(w):
        logs = special.log_softmax(np.tensordot(w, measures, 1), 1)
        return (
            precisions @ (w - prior) ** 2 / 2 - weights @ logs[np.arange(200), labels]
        )

    expected = optimize.minimize(loss, prior, bounds=[(0, None)] * 4, tol=1e-13).x
    leaning = newton.Prior(prior, precisions, nonnegative=True)
    found = logistic.multinomial(measures.swapaxes(0, 1), labels, weights, leaning)
    np.testing.assert_allclose(found, expected, 1e-3, 1e-3)
    assert found[3] == 0


def test_a_class_left_out_of_the_fit_is_novel():
    (train, labels), (test, truth) = (blobs(1500, seed, classes=6) for seed in (0, 1))
    train, test = (with_logits(x, x.logits[:, :5]) for x in (train, test))
    found = raw(jaxuq.fit(train[labels < 5], labels[labels < 5]), test, "novelty")
    assert jaxuq.metrics.auroc(found[truth < 5], found[truth == 5]) > 0.99


@pytest.mark.parametrize(
    ("draw", "tail"),
    [
        ("uniform", 0.8 * 0.4),  # As long as a normal tail, at the least
        ("exponential", np.log(10)),
        ("standard_cauchy", 2 * np.tan(0.4 * np.pi)),  # Junk cannot stretch it further
    ],
)
def test_a_tail_runs_from_the_90th_percentile_to_the_99th_within_bounds(draw, tail):
    far = getattr(np.random.default_rng(0), draw)(size=(100_000, 1)).astype("f4")
    distances = geometry.Distances(None, far, 0 * far, None)
    found = support.fit(distances, np.zeros(len(far), int), np.ones(len(far)))
    np.testing.assert_allclose(found.starts, np.quantile(far, 0.9), 1e-3)
    np.testing.assert_allclose(found.lengths, tail + 0.02, 0.03)
    outlying = (np.quantile(far, 0.996) - found.starts[0]) / found.lengths[0]
    np.testing.assert_allclose(found.limit, outlying.clip(1.5, 2.5), 1e-3)


def is_junk(detector, rows):
    return jax.device_get(detector._state).evaluate(rows).support < 0


def test_a_small_class_is_not_taken_for_junk():
    (train, labels), (test, truth) = (blobs(8000, s, classes=8) for s in (0, 1))
    rows = (labels > 0) | (np.arange(8000) % 25 == 0)
    detector = jaxuq.fit(train[rows], labels[rows])
    assert is_junk(detector, test[truth == 0]).mean() < 0.1


def test_a_few_blank_training_rows_leave_the_test_for_junk_in_force():
    train = copied(TRAIN)
    for layer in train.layers.values():
        layer[::50] = 0
    detector = jaxuq.fit(train, LABELS)
    longer = jaxuq.Activations({k: 10 * x for k, x in TEST.layers.items()}, TEST.logits)
    assert is_junk(detector, longer).mean() > 0.99
    assert is_junk(detector, TEST).mean() < 0.02


def test_a_true_class_that_is_ruled_out_leaves_the_logits_their_weight(detector):
    train = copied(TRAIN)
    train.logits[np.arange(0, 4200, 50), LABELS[::50]] = -np.inf
    found = jaxuq.fit(train, LABELS)._state.classifier.coefficients[-1]
    np.testing.assert_allclose(found, detector._state.classifier.coefficients[-1], 0.2)


def test_useless_layers_get_no_share_of_the_joined_space():
    noise = np.random.default_rng(0).normal(size=(4200, 10)).astype("f4")
    layers = {"b": TRAIN.layers["b"], "noise": noise, "ones": 0 * noise + 1}
    rows = jaxuq.Activations({**layers, "zeros": 0 * noise}, TRAIN.logits)
    used = np.arange(4200) % 4 > 0
    space, coordinates = geometry.fit_space(sample_of(rows, LABELS), used)
    parts = zip(coordinates, np.split(space.joining, 4), strict=True)
    useful, *useless = (np.square(y @ joining).sum(1).mean() for y, joining in parts)
    assert useful > 9 * sum(useless)
    accepted = jaxuq.accept(jaxuq.fit(rows, LABELS), rows[:512])
    right = TRAIN.logits[:512].argmax(1) == LABELS[:512]
    assert accepted[right].mean() == pytest.approx(0.95, abs=0.03)


@pytest.fixture(scope="module")
def often_wrong():
    """A guard for a model that errs on a third of its rows, blatantly too."""
    held_out, labels = blobs(2048, seed=2, noise=5)
    detector = jaxuq.fit(*blobs(4200, noise=5))
    return jaxuq.calibrate(detector, held_out, keep=0.95, labels=labels)


JUNK = {
    "zeros": lambda x: 0 * x,
    "times 1000": lambda x: 1000 * x,
    "a thousandth": lambda x: x / 1000,
    "noise": lambda x: 30 * np.random.default_rng(0).random(x.shape, np.float32),
}


@pytest.mark.parametrize("changed", ["a", "ab"], ids=["one layer", "both"])
@pytest.mark.parametrize("kind", JUNK)
def test_junk_is_rejected_as_novel_however_sure_the_model_is(
    often_wrong, kind, changed
):
    layers = {k: JUNK[kind](x) if k in changed else x for k, x in TEST.layers.items()}
    rows = jaxuq.Activations(layers, 10 * TEST.logits)
    found = jaxuq.assess(often_wrong, rows)
    assert np.mean(found.reason == jaxuq.Reason.NOVEL) > 0.99
    assert found.p_correct.mean() < 1 / 3 + 0.15
    assert np.quantile(found.p_correct, 0.99) < 1 / 3 + 0.15
    assert found.probabilities.max(1).mean() < 1 / 3 + 0.15
    assert (jaxuq.label_set(often_wrong, rows).sum(1) != 1).all()


def test_p_correct_falls_with_no_step_as_a_row_leaves_the_support(often_wrong):
    rows = TEST[
        np.repeat(np.flatnonzero(RIGHT & (raw(often_wrong, TEST) > 1))[:4], 512)
    ]
    scales = np.tile(np.geomspace(1, 1000, 512, dtype="f4"), 4)[:, None]
    layers = {name: scales * x for name, x in rows.layers.items()}
    found = jaxuq.assess(often_wrong, jaxuq.Activations(layers, rows.logits))
    p = np.reshape(found.p_correct, (4, 512))
    assert p[:, 0].min() > 0.95
    assert p[:, -1].max() < 1 / 3 + 0.01
    assert -0.03 < np.diff(p).min() < np.diff(p).max() < 0.001


def test_rows_that_are_unusual_but_right_keep_a_high_p_correct(detector):
    """One layer has moved, as under a greeting, and the answers have not."""
    held_out, labels = blobs(2048, seed=2)
    guard = jaxuq.calibrate(detector, held_out, labels=labels)
    moved = jaxuq.Activations({**TEST.layers, "b": 1.6 * TEST.layers["b"]}, TEST.logits)
    found = jaxuq.assess(guard, moved)
    assert np.median(found.familiarity) < 0.05
    assert found.p_correct.mean() == pytest.approx(RIGHT.mean(), abs=0.15)


def test_a_guess_for_junk_leaves_out_the_classes_that_are_ruled_out(often_wrong):
    layers = {name: 0 * x for name, x in TEST.layers.items()}
    rows = jaxuq.Activations(layers, TEST.logits - np.float32([0, 0, np.inf]))
    found = jaxuq.assess(often_wrong, rows).probabilities
    np.testing.assert_allclose(found, np.tile([0.5, 0.5, 0], (2048, 1)), atol=0.02)
    assert not found[:, 2].any()


def test_at_most_1_in_100_familiar_rows_is_taken_for_junk(detector):
    """Even where new rows lie farther out than training rows, as after overfitting."""
    noise = np.random.default_rng(0).normal(0, 2, (2, 2048, 10)).astype("f4")
    held_out, test = (
        jaxuq.Activations({**TEST.layers, "b": TEST.layers["b"] + x}, TEST.logits)
        for x in noise
    )
    assert np.mean(detector.method.evaluate(detector._state, test).support < 0) > 0.05
    guard = jaxuq.calibrate(detector, held_out, labels=TEST_LABELS)
    found = (
        evaluate(guard, test).scores.support < guard._calibration.labelled.doubt.onset
    )
    assert found.mean() == pytest.approx(0.01, abs=0.008)


def test_with_no_useful_layer_errors_follow_the_logits():
    noise = np.random.default_rng(0).normal(size=(4200, 10))
    detector = jaxuq.fit(jaxuq.Activations({"b": noise}, TRAIN.logits), LABELS)
    found = raw(detector, TEST, "errors")
    softmax = special.softmax(TEST.logits, 1).max(1)
    aurocs = [jaxuq.metrics.auroc(x[RIGHT], x[~RIGHT]) for x in (found, softmax)]
    assert aurocs[0] > aurocs[1] - 0.02


def test_the_changed_layer_is_blamed(detector):
    rows = copied(TEST)
    rows.layers["a"][:] *= -1
    parts = jaxuq.explain(detector, rows, raw=True)
    assert np.mean(parts["a"] < parts["b"]) > 0.95


def test_a_longer_row_in_a_familiar_direction_is_rejected(detector):
    longer = jaxuq.Activations({k: 20 * x for k, x in TEST.layers.items()}, TEST.logits)
    assert jaxuq.accept(detector, longer).mean() < 0.05
    assert np.mean(raw(detector, longer, "novelty") > 0) < 0.05


@pytest.mark.parametrize("end", [special.softmax, special.log_softmax])
def test_a_model_may_end_in_a_softmax(detector, end):
    train, test = (with_logits(x, end(x.logits, 1)) for x in (TRAIN, TEST))
    other = jaxuq.fit(train, LABELS)
    expected = raw(detector, TEST, "errors")
    np.testing.assert_allclose(raw(other, test, "errors"), expected, atol=1e-2)
    # Only the level of the logits is lost, which has a small part in novelty.
    assert np.mean(jaxuq.accept(other, test) != jaxuq.accept(detector, TEST)) < 0.01


def test_labels_teach_the_weight_of_the_logits(detector):
    """Where the layers are noise, the posterior is softmax(5 / 1.5² logits)."""
    order = np.random.default_rng(0).permutation(2048)
    rows = with_logits(TEST[order], TEST.logits)
    found = detector.method.learn(detector._state, rows, TEST_LABELS)["classifier"]
    assert found.coefficients[:-1].max() < 0.1
    assert 1.2 < found.coefficients[-1] < 5 / 1.5**2  # The prior holds it back.


def test_a_few_labels_with_no_error_change_little(detector):
    rows = np.flatnonzero(RIGHT & (TEST_LABELS > 0))[:30]
    state = detector._state
    learnt = detector.method.learn(state, TEST[rows], TEST_LABELS[rows])["classifier"]
    for found, before in zip(learnt, state.classifier, strict=True):
        np.testing.assert_allclose(found, before, rtol=0.05, atol=0.01)


def test_repeated_rows_do_not_tighten_the_threshold():
    rows = np.arange(4200) % 840
    accepted = jaxuq.accept(jaxuq.fit(TRAIN[rows], LABELS[rows]), TEST)[RIGHT]
    assert accepted.mean() == pytest.approx(0.95, abs=0.04)


def test_20_rows_a_class_in_64_dimensions():
    with pytest.warns(jaxuq.InputWarning, match=r"only 5\d training rows.*calibrate"):
        detector = jaxuq.fit(*blobs(60, widths=(64,)))
    test, labels = blobs(512, seed=1, widths=(64,))
    assert jaxuq.accept(detector, test)[test.logits.argmax(1) == labels].mean() > 0.8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "size", "rows"), [(20, 60_000, 24_000), (130, 200_000, 2**16)]
)
def test_a_large_varied_class_sets_the_threshold_by_its_share(classes, size, rows):
    def draw(size, seed):
        random = np.random.default_rng(seed)
        others = random.integers(1, classes, size)
        labels = np.where(random.random(size) < 0.5, 0, others)
        noise = np.where(labels, 1, 1.3)[:, None] * random.normal(size=(size, 32))
        centres = 2 * np.random.default_rng(9).normal(size=(classes, 32))
        logits = 0.1 * random.standard_normal((size, classes), "f4")
        logits[np.arange(size), labels] += 5
        return jaxuq.Activations({"a": centres[labels] + noise}, logits), labels

    detector = jaxuq.fit(*draw(size, 0), jaxuq.LatentDistances(rows=rows, patches=1))
    accepted = jaxuq.accept(detector, draw(8192, 1)[0])
    assert accepted.mean() == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize(
    ("model_errors", "patch_errors", "log_odds", "expected"),
    [(0, 19, 9, np.log(20)), (0, 19, 0.5, 1.5), (0, 19, -3, 0), (9, 4, 9, 0)],
)
def test_log_odds_are_optimistic_where_the_model_errs_less_than_the_patches(
    model_errors, patch_errors, log_odds, expected
):
    def answers(errors):
        return np.eye(2, dtype="f4")[(np.arange(100) < errors).astype(int)]

    rows = jaxuq.Activations({}, answers(model_errors))
    aside = jaxuq.extend.Sample(rows, np.zeros(100, int), np.ones(100))
    measures = answers(patch_errors)[:, None]
    found = method._optimism(np.full(100, log_odds, "f4"), measures, aside)
    assert found == pytest.approx(expected, abs=2e-3)


def test_a_huge_constant_unit_changes_no_ranking():
    train, test = copied(TRAIN), copied(TEST)
    for layer in (*train.layers.values(), *test.layers.values()):
        layer[:, 0] = 10_000
    found = raw(jaxuq.fit(train, LABELS), test)
    assert np.mean(found[RIGHT] > 0) == pytest.approx(0.95, abs=0.025)
    assert jaxuq.metrics.auroc(found[RIGHT], found[~RIGHT]) > 0.99


def test_five_rows_a_class_rank_errors_as_well_as_the_softmax():
    """The layers are noisy, so that a classifier of so few rows is the worse one."""

    def noisy(rows, seed):
        found, labels = blobs(rows, seed, widths=(32, 32), classes=10)
        noise = np.random.default_rng(seed).normal(0, 12, (rows, 32))
        layers = {k: x + noise for k, x in found.layers.items()}
        return jaxuq.Activations(layers, found.logits), labels

    with pytest.warns(jaxuq.InputWarning, match="rests on only"):
        detector = jaxuq.fit(*noisy(50, 0))
    test, labels = noisy(2048, 1)
    right, softmax = test.logits.argmax(1) == labels, special.softmax(test.logits, 1)
    ours, theirs = (
        jaxuq.metrics.auroc(x[right], x[~right])
        for x in (raw(detector, test, "errors"), softmax.max(1))
    )
    assert ours > theirs - 0.005


def test_a_plain_fit_names_a_class_with_no_rows_and_trusts_the_logits_for_it():
    with pytest.warns(jaxuq.InputWarning, match="class 1 has 0"):
        detector = jaxuq.fit(TRAIN[LABELS != 1], LABELS[LABELS != 1])
    rare = TEST.logits.argmax(1) == 1
    odds = special.logit(special.softmax(np.float64(TEST.logits), 1)[:, 1])
    assert np.ptp((raw(detector, TEST, "errors") - odds)[rare]) < 1e-3
    accepted = np.asarray(jaxuq.accept(detector, TEST))
    assert accepted[RIGHT & rare].mean() < 0.05  # Its rows are of a novel class.
    assert accepted[RIGHT & ~rare].mean() == pytest.approx(0.95, abs=0.04)


def test_a_class_that_the_model_never_predicts_is_still_recognised():
    train, test = (with_logits(x, x.logits - [0, 50, 0]) for x in (TRAIN, TEST))
    with pytest.warns(jaxuq.InputWarning, match="class 1 has 0"):
        detector = jaxuq.fit(train, LABELS)
    assert jaxuq.accept(detector, test)[TEST_LABELS == 1].mean() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 1])
def test_a_rare_class_is_refused_or_rejected_if_asked(count):
    right = np.flatnonzero((LABELS == 1) & (TRAIN.logits.argmax(1) == 1))
    rows = np.append(np.flatnonzero(LABELS != 1)[:1999], right[:count])
    with pytest.raises(ValueError, match=f'class 1 has {count}.*rare_classes="reject"'):
        jaxuq.fit(TRAIN[rows], LABELS[rows], jaxuq.LatentDistances())
    rejecting = jaxuq.LatentDistances(rare_classes="reject")
    detector = jaxuq.fit(TRAIN[rows], LABELS[rows], rejecting)
    accepted, rare = (
        np.asarray(jaxuq.accept(detector, TEST)),
        TEST.logits.argmax(1) == 1,
    )
    assert not accepted[rare].any()
    assert accepted[RIGHT & ~rare].mean() == pytest.approx(0.95, abs=0.04)
    assert np.isfinite(
        rejecting.evaluate(detector._state, TEST).log_probabilities
    ).all()
