"""`LatentRegression` and `interval`."""

import dataclasses

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from scipy import linalg
from scipy.spatial import distance
from support import DATA, blobs, copied, curve, joint_score

import jaxuq
from jaxuq._data import reservoir
from jaxuq._data.source import Source
from jaxuq._data.stream import Stream
from jaxuq._detector.scoring import evaluate
from jaxuq._methods.regression import large
from jaxuq._methods.shared import validation

METHOD = jaxuq.LatentRegression()
TRAIN, TARGETS = curve(2000)
HELD_OUT, HELD_OUT_TARGETS = curve(399, seed=1)
TEST, TEST_TARGETS = curve(200, seed=2)


@pytest.fixture(scope="module")
def detector():
    return jaxuq.fit(TRAIN, TARGETS, METHOD)


@pytest.fixture(scope="module")
def guard(detector):
    return jaxuq.calibrate(detector, HELD_OUT, labels=HELD_OUT_TARGETS)


def raw(detector, rows):
    return np.asarray(jaxuq.score(detector, rows, raw=True))


def drawn(targets):
    """The sample that a fit draws, and which of its rows are not set aside."""
    stream = Stream(Source(lambda: [(TRAIN, targets)]), output=METHOD.output)
    sample, _ = reservoir.draw(stream, 2000)
    return sample, ~validation.split(sample, METHOD.output)


def squared_distances(fitted, rows):
    """From `TEST` to `rows`, with each layer of the `fitted` rows half whitened."""
    squared = total = 0
    for name, layer in fitted.layers.items():
        covariance, size = np.cov(layer.T, bias=True), layer.shape[1]
        floor = 0.01 * np.trace(covariance) / (size + 1)  # The length is a feature.
        covariance += floor * np.eye(size)
        root, variances = linalg.sqrtm(covariance), linalg.eigvalsh(covariance)
        weight = (variances.sum() + 2 * floor) ** 2 / np.square(variances).sum()
        metric = weight * linalg.inv(root) / (np.trace(root) + floor**0.5)
        pair = TEST.layers[name], rows.layers[name]
        squared += distance.cdist(*pair, "mahalanobis", VI=metric) ** 2
        total += weight
    return squared / total


@pytest.mark.parametrize("k", [1, 3])
def test_scores_are_scipys_distances_to_the_well_predicted_rows(k, monkeypatch):
    def constant(points, *_):
        slopes, knots = np.zeros(2 * points.shape[1], "f4"), np.float32([-1, 1])
        return large.Allowance(slopes, knots, np.float32([0, 1]))

    monkeypatch.setattr(large, "fit", constant)
    (rows, targets, _), rest = drawn(TARGETS)
    gaps = np.abs(rows.logits - np.median(rows.logits, 0))
    magnitudes = np.linalg.norm(gaps / gaps.mean(0), axis=1) / 2**0.5
    errors = np.abs(targets - rows.logits) / magnitudes.clip(1)[:, None]
    loss = np.square(errors / errors.mean(0)).sum(1)
    good = rest & (loss <= np.quantile(loss[rest], 0.9))
    squared = squared_distances(rows[rest], rows[good])
    squared = (np.sort(squared)[:, k - 1] + 1e-3) * np.exp(
        -0.5
    ) - 1e-3  # With the floor
    detector = jaxuq.fit(TRAIN, TARGETS, jaxuq.LatentRegression(k))
    found = evaluate(detector, TEST).scores
    expected = joint_score(detector._state.familiarity.joint, squared, found.support)
    np.testing.assert_allclose(found.raw, expected, atol=0.02)


def test_familiar_rows_are_accepted_and_distant_ones_are_not(detector):
    assert jaxuq.accept(detector, HELD_OUT).mean() == pytest.approx(0.95, abs=0.04)
    assert jaxuq.accept(detector, curve(200, shift=6)[0]).mean() < 0.05
    parts = jaxuq.explain(detector, TEST, raw=True)
    np.testing.assert_allclose(sum(parts.values()), raw(detector, TEST), atol=1e-5)


def test_rows_that_are_badly_predicted_vouch_for_nothing():
    far, far_targets = curve(100, seed=3, shift=6)
    # They are well under the 5% of rows that the threshold leaves out, in any fold.
    train, targets = curve(4000)
    rows = jax.tree.map(lambda *xs: np.concatenate(xs), train, far)
    accepted = [
        jaxuq.accept(jaxuq.fit(rows, np.vstack([targets, y]), METHOD), far).mean()
        for y in (far.logits, far_targets + 50)
    ]
    assert accepted[0] > 0.8
    assert accepted[1] < 0.05


def test_a_rotated_prediction_of_the_same_layers_is_not_novel(detector):
    rotated = jaxuq.Activations(TEST.layers, TEST.logits @ [[0, 1], [-1, 0]])
    np.testing.assert_array_equal(raw(detector, rotated), raw(detector, TEST))


def test_the_expected_error_follows_the_prediction_without_a_jump(guard):
    def sweep(steps):
        rows = copied(TEST[np.zeros(steps + 1, int)])
        rows.logits[:, 0] += np.linspace(-3, 3, steps + 1)
        return np.asarray(evaluate(guard, rows).scores.error_terms[:, 0].sum(2).mean(1))

    coarse, fine = sweep(400), sweep(4000)
    assert coarse[200] + 2 < min(coarse[0], coarse[-1])
    assert np.abs(np.diff(fine)).max() < 0.15 * np.abs(np.diff(coarse)).max()


def test_junk_is_outside_the_support(detector):
    noise = np.random.default_rng(0).normal(0, 4, TEST.layers["a"].shape)
    junk = jaxuq.Activations({**TEST.layers, "a": noise}, TEST.logits)
    assert np.mean(evaluate(detector, junk).scores.support < -1) > 0.9
    assert np.mean(evaluate(detector, TEST).scores.support > 0) > 0.98


def test_rounding_does_not_decide_the_score_on_a_line_in_a_wide_layer():
    weights, biases = np.random.default_rng(0).normal(size=(2, 256))

    def network(x):
        hidden = np.maximum(x[:, None] * weights + biases, 0)
        return jaxuq.Activations({"hidden": hidden}, np.sin(x))

    x = np.linspace(-3, 3, 5000)
    detector = jaxuq.fit(network(x), np.sin(x), METHOD)
    assert np.ptp(raw(detector, network(2 + 1e-7 * np.arange(50)))) < 0.01


@pytest.mark.slow
def test_intervals_cover_the_share_asked_for(detector):
    rows, targets = curve(399 + 200, seed=4)
    covered = []
    for seed in range(100):
        held, new = np.split(np.random.default_rng(seed).permutation(599), [399])
        guard = jaxuq.calibrate(detector, rows[held], labels=targets[held])
        ends = (jaxuq.interval(guard, rows[new], share) for share in (0.5, 0.9))
        covered.append([((a <= targets[new]) & (targets[new] <= b)) for a, b in ends])
    np.testing.assert_allclose(
        np.mean(covered, (0, 2)), [[0.5] * 2, [0.9] * 2], atol=0.01
    )


def test_exactly_the_conformal_count_of_held_out_rows_is_covered(detector):
    rows, targets = HELD_OUT[:99], HELD_OUT_TARGETS[:99]  # Too few to spare any.
    low, high = jaxuq.interval(jaxuq.calibrate(detector, rows, labels=targets), rows)
    np.testing.assert_array_equal(((low <= targets) & (targets <= high)).sum(0), 90)


def test_intervals_widen_as_trust_falls(guard):
    rows, _ = curve(200, shift=2)
    low, high = jaxuq.interval(guard, rows)
    assert np.all((low < rows.logits) & (rows.logits < high))
    widths = np.asarray(high - low)[np.argsort(raw(guard, rows))]
    by_fifth = widths.reshape(5, 40, 2).mean(1)
    assert (np.diff(by_fifth, axis=0) < 0).all()
    assert (by_fifth[0] > 2 * by_fifth[-1]).all()


def test_error_terms_are_scipys_weighted_means_over_the_targets_that_exist():
    gaps = np.random.default_rng(0).random(TARGETS.shape) < [0.9, 0]
    targets = np.where(gaps, np.nan, TARGETS)
    detector = jaxuq.fit(TRAIN, targets, METHOD)
    (rows, targets, _), rest = drawn(targets)
    order = np.argsort(~rest, kind="stable")
    squared = squared_distances(rows[rest], rows[order])
    targets, errors = targets[order], (targets - rows.logits)[order]
    folds = squared[:, np.arange(2048) % 2000].reshape(200, 32, 64)
    radii = folds.min(1).mean(1, keepdims=True) + 2e-3
    kernel = np.maximum(np.sqrt(radii / (squared + 1e-3)) - 1, 0)
    guess = 2**0.5 * np.nanstd(targets, 0)
    means = np.zeros((4, 200, 2, 1))
    priors = guess, np.nanmean(np.abs(errors), 0), [0, 0], [0, 0]
    for row, weights in enumerate(kernel):
        gaps = targets - TEST.logits[row]
        for k, term in enumerate([np.abs(gaps), np.abs(errors), gaps, errors]):
            values = np.ma.masked_invalid(np.vstack([term, priors[k]]))
            means[k, row, :, 0] = np.ma.average(values, 0, np.r_[weights, 0.05])
    gap, error, offset, bias = means
    offset, bias = offset * [-1, 1], bias * [-1, 1]
    size = np.abs(TEST.logits) * priors[1] / np.abs(TRAIN.logits).mean(0)
    expected = np.broadcast_arrays(
        gap + 0.3 * offset,
        error,
        0.02 * guess[:, None],
        offset.clip(0),
        bias.clip(0),
        size[..., None],
    )
    found = evaluate(detector, TEST).scores.error_terms[..., :6]
    np.testing.assert_allclose(found, np.stack(expected, 3), rtol=2e-3, atol=3e-4)


def test_landmarks_hold_the_errors_of_many_rows():
    (train, y), (held, z), (new, truth) = map(curve, (9000, 1000, 1000), range(3))
    detector = jaxuq.fit(train, y, METHOD)
    counts, _, errors, *_ = detector._state.errors
    assert counts.shape[1] < 4200
    np.testing.assert_array_equal(counts.sum(1), 9000)
    total = np.abs(y - train.logits).sum(0)
    np.testing.assert_allclose((counts * errors).sum(1), total, rtol=1e-4)
    low, high = jaxuq.interval(jaxuq.calibrate(detector, held, labels=z), new)
    assert np.mean((low <= truth) & (truth <= high)) == pytest.approx(0.9, abs=0.03)
    assert np.mean(high - low) < 0.9 * 2 * np.quantile(np.abs(z - held.logits), 0.9)


def test_a_network_that_memorised_its_targets_gets_intervals_that_follow_the_noise():
    def noisy(rows, seed):
        found, _ = curve(rows, seed)
        deviation = np.where(found.logits[:, ::-1] > 0, 2, 0.1)
        draws = np.random.default_rng(seed + 9).normal(size=(rows, 2))
        return found, found.logits + deviation * draws, deviation

    (train, y, _), (held, z, _), (new, truth, deviation) = map(
        noisy, (2000, 399, 500), range(3)
    )
    memorised = jaxuq.Activations(train.layers, y.astype(np.float32))
    guard = jaxuq.calibrate(jaxuq.fit(memorised, y, METHOD), held, labels=z)
    low, high = np.asarray(jaxuq.interval(guard, new))
    assert np.mean((low <= truth) & (truth <= high)) == pytest.approx(0.9, abs=0.04)
    widths = high - low
    assert np.median(widths[deviation > 1]) > 3 * np.median(widths[deviation < 1])


def test_jit_vmap_grad_and_export(guard):
    def everything(guard, rows):
        uses = jaxuq.score, jaxuq.accept, jaxuq.p_value, jaxuq.interval
        return jax.tree.map(jnp.float32, [use(guard, rows) for use in uses])

    expected = everything(guard, TEST)
    with jax.numpy_rank_promotion("raise"):
        for changed in (everything, jax.vmap(everything, (None, 0))):
            found = jax.jit(changed)(guard, TEST)
            chex.assert_trees_all_close(found, expected, atol=3e-3)
    chex.assert_tree_all_finite(jax.grad(lambda x: jaxuq.score(guard, x).sum())(TRAIN))

    def ends(x):
        rows = jaxuq.Activations({"a": x[:, :6], "b": x[:, 6:16]}, x[:, 16:])
        return jaxuq.interval(guard, rows)

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 18"), jnp.float32)
    found = jax.export.export(jax.jit(ends))(shape).call(
        np.hstack(jax.tree.leaves(TEST))
    )
    np.testing.assert_allclose(found, expected[-1], atol=1e-3)


@pytest.mark.filterwarnings("ignore::jaxuq.InputWarning")  # The model is untrained.
@pytest.mark.usefixtures("untuned_intervals")
def test_a_captured_model_with_one_flat_output():
    model = nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(1), jnp.ravel])
    x, y = TRAIN.layers["a"], TARGETS[:, 0]
    forward = jaxuq.capture(model, model.init(jax.random.key(0), x))
    train, held = forward(x[:1600]), forward(x[1600:])
    guard = jaxuq.calibrate(jaxuq.fit(train, y[:1600], METHOD), held, labels=y[1600:])
    low, high = jaxuq.interval(guard, held)
    assert low.shape == (400,)
    assert (
        np.sum((low <= y[1600:]) & (y[1600:] <= high)) == 362
    )  # The 20th from each end
    by_row = jax.vmap(jaxuq.interval, (None, 0))(guard, held)
    np.testing.assert_allclose(by_row, (low, high), atol=1e-3)
    verdict = jax.jit(jaxuq.guard(forward, guard))(x[1600:])
    np.testing.assert_allclose(verdict.prediction, held.logits, atol=1e-6)

    columns = jaxuq.Activations(train.layers, train.logits[:, None])
    for targets in (y[:1600], y[:1600, None]):
        chex.assert_trees_all_equal(
            jaxuq.fit(columns, targets, METHOD)._state, guard._state
        )
    with pytest.raises(ValueError, match=r"has the label.*LatentRegression"):
        jaxuq.fit(train, y[:1600])


@pytest.mark.parametrize("size", [7, 1500])
def test_batches_give_the_same_detector(size):
    method = dataclasses.replace(METHOD, rows=1000)
    batches = (
        (TRAIN[i : i + size], TARGETS[i : i + size]) for i in range(0, 2000, size)
    )
    chex.assert_trees_all_equal(
        jaxuq.fit_batches(batches, method), jaxuq.fit(TRAIN, TARGETS, method)
    )


def test_the_units_of_the_targets_do_not_matter(detector):
    def scaled(rows):
        return jaxuq.Activations(rows.layers, rows.logits * [1e6, 1e-6])

    other = jaxuq.fit(scaled(TRAIN), TARGETS * [1e6, 1e-6], METHOD)
    np.testing.assert_allclose(raw(other, scaled(TEST)), raw(detector, TEST), atol=0.01)


def test_saving_keeps_everything(detector, guard, tmp_path):
    for original in (detector, jaxuq.calibrate(detector, HELD_OUT), guard):
        jaxuq.save(original, tmp_path / "guard")
        loaded = jaxuq.load(tmp_path / "guard")
        assert jax.tree.structure(loaded) == jax.tree.structure(original)
        chex.assert_trees_all_equal(loaded, original)
    with jax.enable_x64():
        wide = jaxuq.fit(TRAIN, TARGETS, METHOD)
        wide = jaxuq.calibrate(wide, HELD_OUT, labels=HELD_OUT_TARGETS)
        jaxuq.save(wide, tmp_path / "guard")
    found = jaxuq.interval(jaxuq.load(tmp_path / "guard"), TEST)
    np.testing.assert_allclose(found, jaxuq.interval(guard, TEST), atol=1e-3)


def test_a_file_of_version_1_still_opens():
    """These files were written once, by the first release. Never write them again."""
    data = DATA
    rows = safetensors.numpy.load_file(data / "v1_regression_rows.safetensors")
    test = jaxuq.Activations({"a": rows["a"], "b": rows["b"]}, rows["logits"])
    guard = jaxuq.load(data / "v1_regression.safetensors")
    np.testing.assert_allclose(jaxuq.score(guard, test), rows["score"], atol=1e-4)
    np.testing.assert_array_equal(jaxuq.accept(guard, test), rows["accept"])
    np.testing.assert_allclose(jaxuq.interval(guard, test), rows["interval"], atol=1e-3)


def test_a_file_of_version_3_keeps_its_intervals_even_if_saved_again(tmp_path):
    """Release 0.2 wrote these, with three small groups that pool their rows."""
    rows = safetensors.numpy.load_file(DATA / "v3_regression_rows.safetensors")
    test = jaxuq.Activations({"a": rows["a"], "b": rows["b"]}, rows["logits"])
    jaxuq.save(jaxuq.load(DATA / "v3_regression.safetensors"), tmp_path / "again")
    guard, groups = jaxuq.load(tmp_path / "again"), rows["groups"]
    found = evaluate(guard, test, groups)
    np.testing.assert_allclose(found.scores.raw, rows["raw"], 1e-4, 1e-4)
    np.testing.assert_array_equal(found.verdict.accepted, rows["accept"])
    found = jaxuq.interval(guard, test, groups=groups)
    np.testing.assert_allclose(found, rows["interval"], 1e-4, 1e-4)
    with pytest.raises(ValueError, match=r"earlier release.*calibrate"):
        jaxuq.interval(guard, test, groups=groups, joint=True)
    with pytest.raises(ValueError, match="calibrate on it again"):
        jaxuq.watch(guard, on="predictions")


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_a_row_that_cannot_be_scored(guard, value):
    rows = copied(TEST)
    rows.layers["a"][5, 0] = rows.logits[9, 1] = value
    valid = ~np.isin(np.arange(200), [5, 9])
    found, expected = (np.array(jaxuq.interval(guard, x)) for x in (rows, TEST))
    np.testing.assert_array_equal(found[:, valid], expected[:, valid])
    np.testing.assert_array_equal(found[:, 5], [[-np.inf] * 2, [np.inf] * 2])
    assert not np.isnan(found).any()
    assert not jaxuq.accept(guard, rows)[~valid].any()
    assert jaxuq.interval(guard, TEST[:0])[0].shape == (0, 2)


def test_a_dead_unit_that_wakes_loses_trust():
    train, asleep = copied(TRAIN), copied(TEST)
    awake = copied(asleep)
    train.layers["a"][:, 2] = asleep.layers["a"][:, 2] = 0
    awake.layers["a"][:, 2] = 5
    detector = jaxuq.fit(train, TARGETS, METHOD)
    assert np.all(
        (raw(detector, awake) < raw(detector, asleep)) & (raw(detector, awake) > -99)
    )


def test_far_fewer_rows_than_units():
    (rows, targets), (new, _), (far, _) = (
        curve(n, seed, shift, widths=(256,))
        for n, seed, shift in ((24, 0, 0), (200, 1, 0), (200, 2, 6))
    )
    with pytest.warns(jaxuq.InputWarning, match="only 6 training rows.*calibrate"):
        detector = jaxuq.fit(rows, targets, METHOD)
    assert jaxuq.metrics.auroc(raw(detector, new), raw(detector, far)) > 0.95
    assert jaxuq.accept(detector, new).mean() > 0.6


def test_perfect_and_constant_predictions():
    rows = jaxuq.Activations(TRAIN.layers, np.ones((2000, 2), np.float32))
    detector = jaxuq.fit(rows[:1600], rows.logits[:1600], METHOD)
    guard = jaxuq.calibrate(detector, rows[1600:], labels=rows.logits[1600:])
    np.testing.assert_array_equal(jaxuq.interval(guard, rows[1800:]), 1)


def test_bad_input_is_named(detector, guard):
    holed = np.where(np.arange(2000)[:, None] == 17, np.inf, TARGETS)
    few = jaxuq.calibrate(detector, TEST[:19], labels=TEST_TARGETS[:19])
    classifier = jaxuq.calibrate(jaxuq.fit(*blobs(), jaxuq.Margin()), blobs(seed=1)[0])
    faults = {
        "target in row 17": lambda: jaxuq.fit(TRAIN, holed, METHOD),
        r"shape \(2000,\).*Pass \[2000, 2\]": lambda: jaxuq.fit(
            TRAIN, holed[:, 0], METHOD
        ),
        "Output 1 has no target": lambda: jaxuq.fit(
            TRAIN, TARGETS * [1, np.nan], METHOD
        ),
        "For a regressor": lambda: jaxuq.fit(TRAIN, TARGETS),
        "8 distinct training rows": lambda: jaxuq.fit(TRAIN[:3], TARGETS[:3], METHOD),
        "Lower `k`": lambda: jaxuq.fit(TRAIN, TARGETS, jaxuq.LatentRegression(1999)),
        "`well_predicted` must lie": lambda: jaxuq.LatentRegression(well_predicted=90),
        "Combined is for classifiers": lambda: jaxuq.Combined([METHOD]),
        "are for classifiers": lambda: jaxuq.calibrate(detector, TEST, per_class=True),
        r"Pass \[200, 2\]": lambda: jaxuq.calibrate(detector, TEST, labels=TARGETS),
        "labels=held_out_targets": lambda: jaxuq.interval(detector, TEST),
        "fitted with method": lambda: jaxuq.interval(classifier, blobs()[0]),
        "at least 99 held-out rows": lambda: jaxuq.interval(few, TEST, 0.99),
        "`keep` must be one number": lambda: jaxuq.calibrate(guard, TEST, TEST_TARGETS),
        "static under jit": lambda: jax.jit(jaxuq.interval)(guard, TEST, 0.9),
        "between 0 and 1": lambda: jaxuq.interval(guard, TEST, 90),
    }
    for message, fault in faults.items():
        with pytest.raises(ValueError, match=message):
            fault()


@pytest.mark.parametrize("factor", [0, 1e-3, 1000])
def test_zeros_and_a_change_of_scale_are_rejected_where_the_mean_row_is_zero(factor):
    rows = np.random.default_rng(0).normal(size=(1200, 8)).astype(np.float32)
    train, targets = jaxuq.Activations({"a": rows}, rows[:, :1]), rows[:, 0]
    detector = jaxuq.fit(train[:1000], targets[:1000], jaxuq.LatentRegression())
    assert jaxuq.accept(detector, train[1000:]).mean() > 0.9
    changed = jaxuq.Activations({"a": factor * rows[1000:]}, rows[1000:, :1])
    assert not jaxuq.accept(detector, changed).any()
