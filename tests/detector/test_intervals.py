"""Intervals with a model's own scale, gaps, groups and several outputs at once."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from support import blobs, curve

import jaxuq
from jaxuq import extend
from jaxuq._detector.calibration.targets import laplace_weights

UNITS = np.array([1, 1e3, 1e-3])


@dataclasses.dataclass(frozen=True)
class Stated(extend.Method):
    """Its error terms are the columns of a layer, so it compiles in no time."""

    output = extend.REGRESSION

    def evaluate(self, state, activations):
        x = activations.layers["terms"]
        shape = (*activations.logits.shape, x.shape[1])
        terms = jnp.broadcast_to(x[:, None], shape)
        return extend.Scores(-x[:, 0], {"terms": -x[:, 0]}, error_terms=terms)


def problem(rows, seed):
    """Rows, targets and the noise's true deviation, of which the layer knows a part."""
    random = np.random.default_rng(seed)
    terms = random.lognormal(size=(rows, 2))
    deviation = terms[:, :1] * random.lognormal(size=(rows, 3)) * UNITS
    predictions = (50 * random.normal(size=(rows, 3)) * UNITS).astype(np.float32)
    targets = predictions + deviation * random.normal(size=(rows, 3))
    return jaxuq.Activations({"terms": terms}, predictions), targets, deviation


HELD_OUT, TARGETS, DEVIATION = problem(400, 0)
NEW, TRUTH, NEW_DEVIATION = problem(2048, 1)


@pytest.fixture(scope="module")
def detector():
    return jaxuq.fit(*problem(400, 2)[:2], Stated())


def covered(ends, truth=TRUTH):
    low, high = np.asarray(ends)
    return (low <= truth) & (truth <= high)


def interval_score(ends):
    low, high = np.asarray(ends)
    misses = np.maximum(low - TRUTH, 0) + np.maximum(TRUTH - high, 0)
    return np.mean((high - low + 20 * misses) / UNITS)


def test_the_weights_are_scipys_maximum_of_the_laplace_likelihood():
    random = np.random.default_rng(0)
    terms = random.lognormal(size=(500, 2, 4)) * [1, 1e4, 1, 0]
    below, above = (terms @ [2, 1e-4, 0, 0]).T
    is_above = random.random(500) < above / (below + above)
    errors = np.where(is_above, above, -below) * random.exponential(size=500)

    def loss(weights):
        below, above = (terms @ weights).T
        scale, kappa = np.sqrt(below * above), np.sqrt(below / above)
        return -stats.laplace_asymmetric.logpdf(errors, kappa, scale=scale).mean()

    best = optimize.minimize(lambda logs: loss(np.exp(logs)), [0, -9, 0, 0])
    found = laplace_weights(terms, errors)
    assert loss(found) == pytest.approx(best.fun, abs=1e-3)
    np.testing.assert_allclose(found[:2], np.exp(best.x[:2]), rtol=0.05)


@pytest.mark.parametrize("rows", [40, 400])
def test_a_good_scale_narrows_intervals_and_a_useless_one_costs_little(detector, rows):
    useless = np.random.default_rng(9).lognormal(9, size=(2, 2048, 3))
    scores = []
    for seed in range(3, 13):
        held, y, deviation = problem(rows, seed)
        pairs = (None, None), (deviation / 7, NEW_DEVIATION / 7), useless
        for scale, new_scale in pairs:
            scale = None if scale is None else scale[:rows]
            guard = jaxuq.calibrate(detector, held, labels=y, scale=scale)
            scores.append(interval_score(jaxuq.interval(guard, NEW, scale=new_scale)))
    plain, good, bad = np.reshape(scores, (-1, 3)).mean(0)
    assert good < 0.65 * plain
    assert bad < 1.1 * plain


def test_weights_take_no_rows_from_the_quantile_so_coverage_is_exact(detector):
    """Of 39 rows, 9 tune. The other 30 have the rank 28, which covers 28 in 31."""
    found = []
    for seed in range(150):
        held, y, deviation = problem(39, seed + 3)
        guard = jaxuq.calibrate(detector, held, labels=y, scale=deviation)
        found.append(covered(jaxuq.interval(guard, NEW, scale=NEW_DEVIATION)).mean())
    assert len(guard._calibration.labelled.each.scores) == 30
    assert np.mean(found) == pytest.approx(28 / 31, abs=0.008)


@pytest.mark.parametrize(
    ("sizes", "left"),
    [
        ([98], [98]),
        ([130], [99]),
        ([12, 22, 60, 100, 200], [12, 19, 45, 99, 150]),
        ([4] * 50, [150]),
    ],
)
@pytest.mark.filterwarnings("ignore::jaxuq.InputWarning")  # Of small groups
def test_tuning_leaves_each_group_the_coverages_that_it_had(detector, sizes, left):
    groups, rows = np.repeat(np.arange(len(sizes)), sizes), slice(sum(sizes))
    guard = jaxuq.calibrate(
        detector, HELD_OUT[rows], labels=TARGETS[rows], groups=groups
    )
    counts = np.asarray(guard._calibration.labelled.each.counts)[:, 0]
    np.testing.assert_array_equal(counts.reshape(len(left), -1).sum(1), left)


def test_the_positions_of_an_input_all_tune_or_none_do(detector):
    def by_tens(x):
        return x[:390].reshape(39, 10, -1)

    held, y = jax.tree.map(by_tens, (HELD_OUT, TARGETS))
    errors = jaxuq.calibrate(detector, held, labels=y)._calibration.labelled
    np.testing.assert_array_equal(errors.each.counts, [[300] * 3])  # Not 390 − 97


def test_joint_intervals_hold_whole_rows_in_any_units(detector):
    whole, each = [], []
    for seed in range(40):
        held, y, _ = problem(400, seed + 3)
        guard = jaxuq.calibrate(detector, held, labels=y)
        found = covered(jaxuq.interval(guard, NEW, joint=True))
        whole.append(found.all(1).mean())
        each.append(found.mean(0))
    assert 0.895 < np.mean(whole) < 0.912
    np.testing.assert_allclose(np.mean(each, 0), 0.9 ** (1 / 3), atol=0.01)


@pytest.mark.usefixtures("untuned_intervals")
def test_each_output_of_each_group_is_calibrated_on_the_targets_that_it_has(detector):
    groups = np.arange(200) % 2
    gaps = np.random.default_rng(0).random((200, 3)) < [0, 1 / 3, 0.6]
    held, y = HELD_OUT[:200], np.where(gaps, np.nan, TARGETS[:200])
    guard = jaxuq.calibrate(detector, held, labels=y, groups=groups)
    found = covered(jaxuq.interval(guard, held, groups=groups), y)
    together = covered(jaxuq.interval(guard, held, 0.5, groups=groups, joint=True), y)
    for group in (groups == 0, groups == 1):
        expected = np.ceil(0.9 * ((~gaps[group]).sum(0) + 1) - 1e-9)
        np.testing.assert_array_equal(found[group].sum(0), expected)
        least = np.ceil(0.5 * ((~gaps[group]).all(1).sum() + 1))
        assert least <= together[group].all(1).sum() <= least + 2


@pytest.mark.usefixtures("untuned_intervals")
def test_small_groups_with_gaps_pool_their_targets(detector):
    groups = np.r_[np.zeros(60, int), np.arange(40) % 8 + 1]
    gaps = np.random.default_rng(0).random((100, 3)) < [0, 0.2, 0.4]
    held, y = HELD_OUT[:100], np.where(gaps, np.nan, TARGETS[:100])
    with pytest.warns(jaxuq.InputWarning, match="A shared threshold"):
        guard = jaxuq.calibrate(detector, held, labels=y, groups=groups)
    found = covered(jaxuq.interval(guard, held, groups=groups), y)[60:]
    expected = np.ceil(0.9 * ((~gaps[60:]).sum(0) + 1) - 1e-9)
    np.testing.assert_array_equal(found.sum(0), expected)


def test_a_scale_under_jit_and_vmap_and_for_whole_rows(detector):
    guard = jaxuq.calibrate(detector, HELD_OUT, labels=TARGETS, scale=DEVIATION[:, 0])
    rows, scale = NEW[:32], NEW_DEVIATION[:32, 0].copy()

    def ends(rows, scale):
        return jaxuq.interval(guard, rows, scale=scale, joint=True)

    expected = np.array(ends(rows, pd.Series(scale)))
    scale[3], expected[:, 3] = -1, [[-np.inf], [np.inf]]
    with jax.numpy_rank_promotion("raise"):
        for changed in (ends, jax.vmap(ends)):
            np.testing.assert_allclose(jax.jit(changed)(rows, scale), expected, 1e-4)


def test_faults_are_named(detector):
    def calibrated(labels=TARGETS, **more):
        return jaxuq.calibrate(detector, HELD_OUT, labels=labels, **more)

    plain, scaled = calibrated(), calibrated(scale=DEVIATION)
    zero = np.where(np.arange(400)[:, None] == 17, 0, DEVIATION)
    no_whole = np.where(np.arange(400)[:, None] % 3 == np.arange(3), np.nan, TARGETS)
    classifier = jaxuq.fit(*blobs(), jaxuq.Margin())
    faults = {
        "positive and finite, but is 0 in row 17": lambda: calibrated(scale=zero),
        "is nan in row 0": lambda: calibrated(scale=DEVIATION * np.nan),
        "is 0 in row 17": lambda: jaxuq.interval(scaled, HELD_OUT, scale=zero),
        r"shape \(3,\), but the predictions": lambda: calibrated(scale=UNITS),
        "Pass the targets": lambda: calibrated(None, scale=DEVIATION),
        "calibrated with a `scale`": lambda: jaxuq.interval(scaled, NEW),
        "has no `scale`": lambda: jaxuq.interval(plain, NEW, scale=NEW_DEVIATION),
        "Intervals need": lambda: jaxuq.calibrate(classifier, blobs()[0], scale=zero),
        r"every target.*had 0.*coverage=0.9667": lambda: jaxuq.interval(
            calibrated(no_whole), NEW, joint=True
        ),
        "watch 'classes'": lambda: jaxuq.watch(
            jaxuq.calibrate(classifier, blobs(seed=1)[0]), on="predictions"
        ),
    }
    for message, fault in faults.items():
        with pytest.raises(ValueError, match=message):
            fault()
    sparse = np.where(np.arange(400)[:, None] < [400, 400, 5], TARGETS, np.nan)
    with pytest.warns(jaxuq.InputWarning, match="Output 2 has only 5 held-out targets"):
        low, _ = jaxuq.interval(calibrated(sparse), NEW)
    np.testing.assert_array_equal(np.isinf(low).all(0), [False, False, True])


def forecasts(rows, seed):
    """Three steps of two quantities from one hidden row, with gaps in the targets."""
    found, targets = curve(rows, seed, widths=[6])
    steps = np.arange(1, 4, dtype=np.float32)[:, None]
    gaps = np.random.default_rng(seed).random((rows, 3, 2)) < 0.1
    targets = np.where(gaps, np.nan, targets[:, None] * steps)
    return jaxuq.Activations(found.layers, found.logits[:, None] * steps), targets


def test_outputs_of_several_axes_with_gaps_from_arrays_and_from_files(
    command, tmp_path
):
    (train, y), (held, z) = forecasts(500, 0), forecasts(300, 1)
    method = jaxuq.LatentRegression()
    guard = jaxuq.calibrate(jaxuq.fit(train, y, method), held, labels=z)
    low, high = jaxuq.interval(guard, held)
    assert low.shape == (300, 3, 2)
    shares = np.mean(covered((low, high), z), 0, where=~np.isnan(z))
    np.testing.assert_allclose(shares, 0.9, atol=0.04)
    np.testing.assert_array_equal(jaxuq.interval(guard, held[:0])[0].shape, (0, 3, 2))
    verdict = jaxuq.guard(lambda x: x, guard)(held)
    np.testing.assert_array_equal(verdict.prediction, held.logits)
    assert verdict.accepted.shape == (300,)
    with pytest.raises(ValueError, match=r"\(300, 2, 3\), but the predictions"):
        jaxuq.calibrate(guard, held, labels=z.swapaxes(1, 2))
    with pytest.raises(ValueError, match="leading axes"):
        jaxuq.fit(train, np.zeros(500, int))

    paths = [tmp_path / x for x in ("train.npz", "held.npz", "guard", "scores.csv")]
    for path, rows, labels in zip(paths, (train, held), (y, z), strict=False):
        np.savez(path, **rows.layers, logits=rows.logits, labels=labels)
    flags = "--method=regression", f"--held_out={paths[1]}", f"--out={paths[2]}"
    command("fit", paths[0], *flags)
    chex.assert_trees_all_equal(jaxuq.load(paths[2]), guard)
    command("score", paths[2], paths[1], f"--out={paths[3]}")
    table = pd.read_csv(paths[3])[[f"low:{k}" for k in range(6)]]
    np.testing.assert_allclose(table, low.reshape(300, 6), atol=1e-4)


def test_one_set_of_rows_with_several_axes_and_a_scale():
    def shaped(x):
        return x[:, :, None]

    rows = jaxuq.Activations(HELD_OUT.layers, shaped(HELD_OUT.logits))
    guard = jaxuq.fit_and_calibrate(
        rows, shaped(TARGETS), Stated(), scale=shaped(DEVIATION)
    )
    new = jaxuq.Activations(NEW.layers, shaped(NEW.logits))
    ends = jaxuq.interval(guard, new, scale=shaped(NEW_DEVIATION))
    assert covered(ends, shaped(TRUTH)).mean() == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("kept", [0.5, -0.5, 0.75])
def test_a_monitor_notices_a_change_in_one_outputs_predictions(detector, kept):
    monitor = jaxuq.watch(jaxuq.calibrate(detector, HELD_OUT), on="predictions")
    assert not jaxuq.observe(monitor, NEW).alarm
    signed = np.sign(kept) * NEW.logits[:, 2]
    sent = NEW[np.flatnonzero(signed > np.quantile(signed, 1 - abs(kept)))[:512]]
    assert jaxuq.observe(monitor, sent).alarm
