"""The published distance methods, against float64 SciPy and scikit-learn."""

import itertools

import jax
import numpy as np
import pytest
from scipy import linalg, special
from scipy.spatial.distance import cdist
from sklearn import mixture, neighbors, preprocessing
from support import blobs

import jaxuq

TRAIN, LABELS = blobs(3000, widths=(10,))
TEST, _ = blobs(600, seed=1, widths=(10,))


def scores(method, train=TRAIN, test=TEST, labels=LABELS):
    return np.asarray(jaxuq.score(jaxuq.fit(train, labels, method), test))


def features(rows, normalize=False):
    x = rows.layers["a"].astype(np.float64)
    return preprocessing.normalize(x) if normalize else x


def far_and_correlated(rows):
    """Near 10,000, with two almost equal columns."""
    x = rows.layers["a"].copy()
    x[:, 1] = x[:, 0] + x[:, 1] / 50
    return jaxuq.Activations({"a": x + 10_000}, rows.logits)


@pytest.mark.parametrize(
    ("relative", "normalize", "far"),
    [(0, 0, 0), (1, 0, 0), (0, 1, 0), (1, 1, 0), (0, 0, 1), (1, 0, 1)],
)
def test_mahalanobis(relative, normalize, far):
    train, test = map(far_and_correlated, (TRAIN, TEST)) if far else (TRAIN, TEST)
    method = jaxuq.Mahalanobis(relative=relative, normalize=normalize)
    x, queries = features(train, normalize), features(test, normalize)
    means = np.array([x[k == LABELS].mean(0) for k in range(3)])
    within, overall = (np.cov(rows.T, bias=True) for rows in (x - means[LABELS], x))
    ridge = method.ridge * np.diag(np.diag(within))

    def squared(centres, covariance):
        precision = linalg.inv(covariance + ridge)
        return cdist(queries, centres, "mahalanobis", VI=precision).min(1) ** 2

    expected = relative * squared([x.mean(0)], overall) - squared(means, within)
    found = scores(method, train, test)
    np.testing.assert_allclose(found, expected, atol=0.05 if far else 1e-3)


@pytest.mark.parametrize(
    ("k", "normalize", "rows", "far"),
    [(1, 1, 3000, 0), (50, 1, 3000, 0), (50, 0, 2999, 1), (50, 0, 50, 0)],
)
def test_nearest_neighbors(k, normalize, rows, far):
    train, test = map(far_and_correlated, (TRAIN, TEST)) if far else (TRAIN, TEST)
    search = neighbors.NearestNeighbors(n_neighbors=k, algorithm="kd_tree")
    search.fit(features(train[:rows], normalize))
    expected = -search.kneighbors(features(test, normalize))[0][:, -1]
    method = jaxuq.NearestNeighbors(k, normalize=normalize)
    found = scores(method, train[:rows], test, LABELS[:rows])
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize(("k", "rare"), [(1, 1), (2, 40)])
def test_trust_score_with_classes_of_unlike_sizes(k, rare):
    kept = np.flatnonzero((LABELS != 1) | (np.cumsum(LABELS == 1) <= rare))
    train, labels, predicted = TRAIN[kept], LABELS[kept], TEST.logits.argmax(1)
    distances = np.stack(
        [np.sort(cdist(features(TEST), features(train)[labels == c])) for c in (0, 2)]
    )[..., k - 1]
    middle = np.sort(cdist(features(TEST), features(train)[labels == 1]))[:, k - 1]
    distances = np.insert(distances, 1, middle if rare > 1 else np.inf, axis=0).T
    own = np.eye(3, dtype=bool)[predicted]
    expected = np.where(own, np.inf, distances).min(1) / distances[own]
    found = scores(jaxuq.TrustScore(k, rare_classes="reject"), train, TEST, labels)
    assert (expected == 0).any() == (rare == 1)
    np.testing.assert_allclose(np.exp(found), expected, rtol=1e-4)


@pytest.mark.parametrize("dimensions", [None, 3])
@pytest.mark.filterwarnings("ignore::jaxuq.InputWarning")  # The head is random.
def test_vim_recovers_the_output_layer(dimensions):
    random = np.random.default_rng(0)
    weights, bias = random.normal(size=(3, 10)), random.normal(size=3)
    x, queries = features(TRAIN), features(TEST)
    train, test = (
        jaxuq.Activations({"a": h}, h @ weights.T + bias) for h in (x, queries)
    )
    origin = -linalg.pinv(weights) @ bias
    null = linalg.svd(x - origin, full_matrices=False)[2][dimensions or 5 :].T

    def residual(rows):
        return linalg.norm((rows - origin) @ null, axis=1)

    alpha = train.logits.max(1).mean() / residual(x).mean()
    expected = special.logsumexp(test.logits, 1) - alpha * residual(queries)
    found = scores(jaxuq.ViM(dimensions=dimensions), train, test)
    np.testing.assert_allclose(found, expected, atol=1e-3)


WEIGHTS, BIAS = np.split(np.random.default_rng(0).normal(size=(11, 5)), [10])


def with_head(rows):
    """The same layer, under a linear head of five classes."""
    return jaxuq.Activations(rows.layers, features(rows) @ WEIGHTS + BIAS)


@pytest.mark.parametrize("k", [1, 10])
def test_nnguide(k):
    train, test = with_head(TRAIN), with_head(TEST)
    cosines = 1 - cdist(features(test), features(train), "cosine")
    guidance = np.sort(cosines * special.logsumexp(train.logits, 1))[:, -k:].mean(1)
    expected = guidance * special.logsumexp(test.logits, 1)
    np.testing.assert_allclose(scores(jaxuq.NNGuide(k), train, test), expected, 1e-4)


@pytest.mark.parametrize("classes", [5, 4])
def test_fdbd_is_the_distance_to_the_boundaries_of_unmasked_classes(classes):
    train, test = with_head(TRAIN), with_head(TEST)
    train.logits[:, classes:] = test.logits[:, classes:] = -np.inf
    expected = []
    for x, y in zip(features(test), test.logits.argmax(1), strict=True):
        planes = [
            (WEIGHTS[:, y] - WEIGHTS[:, c], BIAS[0, y] - BIAS[0, c])
            for c in set(range(classes)) - {y}
        ]
        mean = np.mean([abs(x @ w + b) / linalg.norm(w) for w, b in planes])
        expected.append(mean / linalg.norm(x - features(TRAIN).mean(0)))
    np.testing.assert_allclose(scores(jaxuq.FDBD(), train, test), expected, 1e-4)


@pytest.mark.parametrize(("gamma", "top"), [(0.1, 100), (0.5, 3), (2, 1)])
def test_gen_where_the_winner_rounds_to_one(gamma, top):
    train, test = with_head(TRAIN), jax.tree.map(lambda x: 2 * x, with_head(TEST))
    p = -np.sort(-special.softmax(test.logits, 1))
    assert (np.float32(p[:, 0]) == 1).any()
    others = p @ (1 - np.eye(5))
    expected = ((p * others)[:, :top] ** gamma).sum(1)
    detector = jaxuq.fit(train, LABELS, jaxuq.GEN(gamma=gamma, top=top))
    np.testing.assert_allclose(jaxuq.score(detector, test), -expected, 1e-4, 1e-30)
    raw = jaxuq.score(detector, test, raw=True)
    np.testing.assert_allclose(raw, -np.log(expected), 1e-5, 1e-4)


def test_sirc():
    shifted = jax.tree.map(lambda x: x + 3 * (np.arange(600) % 2)[:, None], TEST)
    train, test = with_head(TRAIN), with_head(shifted)
    origin = -BIAS @ linalg.pinv(WEIGHTS)
    null = linalg.svd(features(train) - origin, full_matrices=False)[2][4:].T
    usual, s2 = (
        -linalg.norm((features(x) - origin) @ null, axis=1) for x in (train, test)
    )
    a, b = usual.mean() - 3 * usual.std(), 1 / usual.std()
    assert 0.05 < np.mean(s2 < a) < 0.95
    rest = np.sort(special.softmax(test.logits, 1))[:, :-1].sum(1)
    expected = -np.log(rest * (1 + np.exp(-b * (s2 - a))))
    found = scores(jaxuq.SIRC(dimensions=4), train, test)
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_mixture_finds_the_components_that_scikit_learn_does():
    def in_two_lumps(rows):
        x = rows.layers["a"] + 30 * (np.arange(len(rows.logits)) % 3 == 0)[:, None]
        return jaxuq.Activations({"a": x}, rows.logits)

    train, test = in_two_lumps(TRAIN), in_two_lumps(TEST)
    found = scores(jaxuq.GaussianMixture(2, ridge=0), train, test)
    for k in range(3):
        right = (k == LABELS) & (train.logits.argmax(1) == k)
        theirs = mixture.GaussianMixture(2, reg_covar=0, random_state=0)
        theirs.fit(features(train[right]))
        mine = test.logits.argmax(1) == k
        expected = theirs.score_samples(features(test[mine]))
        np.testing.assert_allclose(found[mine], expected, rtol=1e-3)


def test_one_array_is_charged_only_for_the_rows_that_it_has():
    generous = scores(jaxuq.ViM(rows=10**12))
    np.testing.assert_array_equal(generous, scores(jaxuq.ViM()))


def test_a_stream_is_refused_once_its_sample_outgrows_the_memory(monkeypatch):
    monkeypatch.setattr("jaxuq._data.reservoir.free_bytes", lambda *_, **__: 1e6)
    method = jaxuq.ViM(rows=10**12)
    jaxuq.fit_batches([(TRAIN, LABELS)], method)
    with pytest.raises(ValueError, match=r"6000 rows.*Lower the method's `rows`"):
        jaxuq.fit_batches(itertools.repeat((TRAIN, LABELS)), method)


def test_layers_add_up():
    train, labels = blobs(3000)
    both, a, b = (
        scores(jaxuq.Mahalanobis(layers=chosen), train, train, labels)
        for chosen in (None, "a", "b")
    )
    np.testing.assert_allclose(both, a + b, rtol=1e-5)


@pytest.mark.parametrize(
    ("method", "rows", "message"),
    [
        (jaxuq.NearestNeighbors(), TRAIN[:49], "k=50 needs as many.*49"),
        (jaxuq.TrustScore(50), TRAIN[:99], "k=50 needs two or more classes"),
        (jaxuq.NNGuide(), TRAIN[:9], "k=10 needs as many.*9"),
        (jaxuq.NNGuide(), jax.tree.map(lambda x: x - 100, TRAIN), "Add one constant"),
        (jaxuq.ViM(), TRAIN[:4], "no residual. Lower `dimensions`"),
        (jaxuq.ViM(dimensions=10), TRAIN, "no residual"),
        (jaxuq.ViM(), jax.tree.map(lambda x: x * 1e20, TRAIN), "'a'.*Scale it down"),
        (jaxuq.ViM(), jax.tree.map(lambda x: x / 1e20, TRAIN), "'a'.*Scale it up"),
        (jaxuq.GaussianMixture(rows=4), TRAIN, "Raise it to at least 12"),
    ],
)
@pytest.mark.filterwarnings("ignore::jaxuq.InputWarning")  # Of the tiny values
def test_fits_that_cannot_work(method, rows, message):
    with pytest.raises(ValueError, match=message):
        jaxuq.fit_batches([(rows, LABELS[: len(rows.logits)])], method)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (jaxuq.NearestNeighbors, {"k": 0}),
        (jaxuq.NearestNeighbors, {"rows": 49}),
        (jaxuq.GaussianMixture, {"components": 2.5}),
        (jaxuq.Mahalanobis, {"ridge": np.nan}),
        (jaxuq.Mahalanobis, {"relative": "no"}),
        (jaxuq.NNGuide, {"rows": 9}),
        (jaxuq.TrustScore, {"k": 0}),
        (jaxuq.GEN, {"gamma": 0}),
        (jaxuq.GEN, {"top": 0}),
        (jaxuq.SIRC, {"dimensions": 0}),
        (jaxuq.LatentSubspaces, {"rare_classes": "skip"}),
    ],
)
def test_a_bad_setting_is_named(kind, settings):
    with pytest.raises(ValueError, match=f"`{next(iter(settings))}`"):
        kind(**settings)
