"""Leading axes and masks give what the flattened real positions would."""

import dataclasses
import tracemalloc

import chex
import jax
import numpy as np
import pytest
from support import METHODS, blobs, curve

import jaxuq


def spread(rows, labels, shape, seed=0):
    """The same rows in order, among padding that holds NaN and a label of 77."""
    size = np.prod(shape)
    mask = np.random.default_rng(seed).permutation(size) < len(labels)

    def padded(x, fill):
        whole = np.full((size, *x.shape[1:]), fill, x.dtype)
        whole[mask] = x
        return whole.reshape(*shape, *x.shape[1:])

    arrays = jax.tree.map(lambda x: padded(x, np.nan), rows)
    found = jaxuq.Activations(arrays.layers, arrays.logits, mask.reshape(shape))
    return found, padded(labels, 77)


FLAT = blobs(3600), blobs(600, 1), blobs(200, 2)
SHAPES = (500, 12), (40, 4, 5), (25, 12)
TRAIN, HELD_OUT, TEST = (
    spread(*x, shape) for x, shape in zip(FLAT, SHAPES, strict=True)
)


def everything(guard, rows):
    uses = jaxuq.score, jaxuq.accept, jaxuq.assess, jaxuq.label_set, jaxuq.explain
    return [use(guard, rows) for use in uses]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["default", "latent", "mahalanobis", "combined"])
def test_positions_are_rows(name):
    method = METHODS.get(name)
    flat = jaxuq.calibrate(jaxuq.fit(*FLAT[0], method), FLAT[1][0], labels=FLAT[1][1])
    batches = [(TRAIN[0][x], TRAIN[1][x]) for x in (slice(7), slice(7, None))]
    for detector in (jaxuq.fit(*TRAIN, method), jaxuq.fit_batches(batches, method)):
        guard = jaxuq.calibrate(detector, HELD_OUT[0], labels=HELD_OUT[1])
        chex.assert_trees_all_equal(guard._state, flat._state)
        sizes = guard._calibration.sizes._replace(inputs=None)
        pooled = dataclasses.replace(guard._calibration, sizes=sizes)
        chex.assert_trees_all_equal(pooled, flat._calibration)

    rows = TEST[0]
    found, expected = everything(guard, rows), everything(flat, FLAT[2][0])
    real = jax.tree.map(lambda x: np.float32(x[rows.mask]), found)
    chex.assert_trees_all_close(real, jax.tree.map(np.float32, expected), atol=1e-3)
    chex.assert_tree_all_finite(found)
    assert not found[1][~rows.mask].any()
    assert (found[2].reason[~rows.mask] == jaxuq.Reason.INVALID).all()


def test_transforms_and_other_shapes():
    guard, rows = jaxuq.fit(*TRAIN, METHODS["latent"]), TEST[0]
    expected = jaxuq.score(guard, rows)
    by_input = jax.jit(jax.vmap(jaxuq.score, (None, 0)))(guard, rows)
    np.testing.assert_allclose(by_input, expected, atol=1e-4)
    chex.assert_tree_all_finite(
        jax.grad(
            lambda x: jaxuq.score(
                guard, jaxuq.Activations(x, rows.logits, rows.mask)
            ).sum()
        )(rows.layers)
    )
    assert jaxuq.score(guard, rows[:0]).shape == (0, 12)
    density = jaxuq.log_density(guard, rows)["a"]
    np.testing.assert_array_equal(np.isfinite(density).all(-1), rows.mask)
    with pytest.raises(ValueError, match="picks whole rows"):
        jaxuq.select(guard, rows, 3)


def test_labels_of_minus_100_are_ignored():
    rows, labels = TRAIN
    unmasked = jaxuq.Activations(rows.layers, rows.logits)
    found = jaxuq.fit(unmasked, np.where(rows.mask, labels, -100), METHODS["knn"])
    chex.assert_trees_all_equal(found, jaxuq.fit(*FLAT[0], METHODS["knn"]))


@pytest.mark.usefixtures("untuned_intervals")
def test_a_regressor_and_one_logit_at_each_position():
    def one_output(seed):
        rows, targets = curve(1000, seed)
        return jaxuq.Activations(rows.layers, rows.logits[:, 0]), targets[:, 0]

    def intervals(train, held_out):
        detector = jaxuq.fit(*train, jaxuq.LatentRegression())
        guard = jaxuq.calibrate(detector, held_out[0], labels=held_out[1])
        return jaxuq.interval(guard, train[0])

    train, held_out = one_output(0), one_output(1)
    flat, (rows, targets) = train[0], spread(*train, (300, 5))
    found = intervals((rows, targets), spread(*held_out, (300, 5)))
    expected = intervals(train, held_out)
    np.testing.assert_allclose(np.array(found)[:, rows.mask], expected, atol=1e-4)
    binary = jaxuq.fit(rows, targets > 0, jaxuq.MaxSoftmax())
    verdict = jaxuq.guard(lambda x: x, binary)(rows)
    np.testing.assert_array_equal(verdict.prediction[rows.mask], flat.logits > 0)


def test_faults_name_their_position():
    rows, labels = jax.tree.map(np.array, TRAIN)
    rows.mask[9, 3], labels[9, 3] = True, 5
    with pytest.raises(ValueError, match="Row 9 at position 3 has the label 5"):
        jaxuq.fit(rows, labels)
    labels[9, 3], rows.layers["a"][9, 3] = 0, np.inf
    with pytest.raises(ValueError, match=r"'a' holds NaN .* row 9 at position 3"):
        jaxuq.fit(rows, labels)
    with pytest.raises(ValueError, match=r"positions \[500, 12\].*-100"):
        jaxuq.fit(rows, labels[:, 0])
    with pytest.raises(ValueError, match=r"`mask` has shape \(500,\)"):
        jaxuq.fit(jaxuq.Activations(rows.layers, rows.logits, rows.mask[:, 0]), labels)


def correlated(inputs, seed):
    """Sequences of up to 20 positions, which share most of their margin and errors."""
    random = np.random.default_rng(seed)
    level = random.random((inputs, 1))
    margin = 2 + level + 0.05 * random.random((inputs, 20))
    logits = np.stack([margin, 0 * margin], -1)
    wrong = np.repeat(random.random((inputs, 1)) < (1 - level) / 2, 20, 1)
    mask = np.arange(20) < random.integers(5, 21, (inputs, 1))
    return jaxuq.Activations({}, logits, mask), wrong.astype(int)


@pytest.mark.slow
def test_the_guarantees_on_correlated_positions():
    new, truth = correlated(4000, 0)
    detector, shares, risks = jaxuq.fit(new, truth, jaxuq.Margin()), [], []
    margins, real = new.logits[new.mask][:, 0], truth[new.mask]
    for seed in range(1, 201):
        rows, labels = correlated(50, seed)
        rows.mask[:] = (
            np.arange(20) < 5 + np.arange(50)[:, None] % 16
        )  # One size compiles.
        guard = jaxuq.calibrate(detector, rows, 0.9, labels=labels)
        sets = np.asarray(jaxuq.label_set(guard, new, 0.9))[new.mask]
        covered = sets[np.arange(len(real)), real]
        shares.append([np.mean(margins >= guard.raw_threshold[0]), covered.mean()])

        rows, labels = correlated(1000, seed)
        one = np.broadcast_to(np.arange(20) == 0, (1000, 20))
        rows = jaxuq.Activations({}, rows.logits, one)
        guard = jaxuq.calibrate(detector, rows, labels=labels, max_error=0.2)
        risks.append(real[margins >= guard.raw_threshold[0]].mean())
    longest = 20 / 600
    assert (np.mean(shares, 0) > 0.9 - longest).all()
    assert (np.mean(shares, 0) < 0.9 + longest).all()
    assert np.mean(np.array(risks) > 0.2) <= 0.05
    rows, labels = correlated(4000, 201)
    with pytest.warns(
        jaxuq.InputWarning, match="assumes independent rows.*one random position"
    ):
        jaxuq.calibrate(detector, rows, labels=labels, max_error=0.2)


@pytest.mark.slow
def test_the_default_tuned_on_correlated_positions_keeps_its_shares():
    def sequences(inputs, seed):
        """Each input is one row of `blobs`, eight times over with a little noise."""
        rows, labels = blobs(inputs, seed, noise=2.5)
        random = np.random.default_rng(seed)
        rows = jax.tree.map(
            lambda x: random.normal(x[:, None], 0.1, (inputs, 8, x.shape[1])), rows
        )
        return rows, np.repeat(labels[:, None], 8, 1)

    detector, (new, truth), shares = jaxuq.fit(*FLAT[0]), sequences(250, 1), []
    for seed in range(2, 102):
        rows, labels = sequences(64, seed)
        guard = jaxuq.calibrate(detector, rows, 0.9, labels=labels)
        sets = np.asarray(jaxuq.label_set(guard, new, 0.9))
        covered = np.take_along_axis(sets, truth[..., None], -1)
        shares.append([np.mean(jaxuq.accept(guard, new)), covered.mean()])
    np.testing.assert_allclose(np.mean(shares, 0), 0.9, atol=2 / 64)


@pytest.mark.parametrize("method", [None, jaxuq.NearestNeighbors()])
def test_memory_does_not_follow_positions_times_vocabulary(method):
    random = np.random.default_rng(0)
    logits = random.standard_normal((4, 32, 49_152), np.float32)

    def batches():
        for _ in range(24):
            layers = {"h": random.normal(size=(4, 32, 16))}
            labels = np.where(layers["h"][..., 0] > 0, best, 0)
            yield jaxuq.Activations(layers, logits), labels

    best = logits.argmax(-1)
    tracemalloc.start()
    jaxuq.fit_batches(batches, method)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * logits.nbytes  # A third of all the logits.
