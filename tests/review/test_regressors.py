"""`review` and `update` for a regressor, whose intervals then follow the traffic."""

import dataclasses

import chex
import jax
import numpy as np
import pytest
from scipy import stats

import jaxuq
from jaxuq import extend
from jaxuq._detector.tracking import levels, stack, waiting
from jaxuq._numerics.newton import Prior

KEY, BATCH = jax.random.key(0), 50
RANDOM = np.random.default_rng(0)
WEIGHTS, BIASES = RANDOM.normal(size=(4, 24)), RANDOM.normal(size=24)
slow = pytest.mark.slow


@dataclasses.dataclass(frozen=True)
class Spaceless(extend.Method):
    """It expects one size of error everywhere, and cannot tell like rows."""

    output = extend.REGRESSION

    def evaluate(self, state, activations):
        return -activations.layers["hidden"][:, 0]


def problem(count, seed, outputs=1, shift=0):
    """Rows whose predictions are the true means, and standard normal noise."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 4)) + shift
    means = (x[:, :1] + np.sin(2 * x[:, 1:2])) * np.arange(1, outputs + 1)
    hidden = np.float32(np.maximum(x @ WEIGHTS + BIASES, 0))
    rows = jaxuq.Activations({"hidden": hidden}, np.float32(means))
    return rows, random.normal(size=means.shape)


def targets_of(rows, noise):
    return rows.logits + 0.2 * noise


def batches(count):
    return np.split(np.arange(count), count // BATCH)


def taught(detector, rows, targets, audit=1, **groups):
    review = jaxuq.review(detector, rows, KEY, audit=audit, **groups)
    return jaxuq.update(detector, review, targets[review.rows])


def followed(detector, rows, targets, ask, audit=1):
    """What `ask` gives for each batch before its targets, and the last detector."""
    found = []
    for batch in batches(len(targets)):
        found.append(np.array(ask(detector, rows[batch])))
        detector = taught(detector, rows[batch], targets[batch], audit)
    return np.concatenate(found, axis=-2), detector


def covers(ends, targets):
    return (ends[0] <= targets) & (targets <= ends[1])


def interval_score(ends, targets):
    misses = (ends[0] - targets).clip(0) + (targets - ends[1]).clip(0)
    return np.mean(ends[1] - ends[0] + 20 * misses)


def verdict(detector, rows):
    return jaxuq.guard(lambda x: x, detector)(rows)


HELD_OUT, NOISE = problem(1000, 1)
NEW = problem(BATCH, 9)[0]


@pytest.fixture(scope="module")
def fitted():
    rows, noise = problem(1000, 0)
    return jaxuq.fit(rows, targets_of(rows, noise), jaxuq.LatentRegression())


@pytest.fixture(scope="module")
def guard(fitted):
    labels = targets_of(HELD_OUT, NOISE)
    return jaxuq.calibrate(fitted, HELD_OUT, labels=labels, amend=True)


@pytest.fixture(scope="module")
def biased(guard):
    """After one review of 300 rows, whose targets are half as large again."""
    rows, noise = problem(300, 2)
    return taught(guard, rows, 1.5 * rows.logits + 1 + 0.2 * noise)


@pytest.fixture(scope="module")
def forecaster():
    """Three steps, and two groups."""
    rows, noise = problem(1200, 3, 3)
    targets = targets_of(rows, noise)
    fitted = jaxuq.fit(rows[:200], targets[:200], Spaceless())
    groups = np.arange(1000) % 2
    return jaxuq.calibrate(fitted, rows[200:], labels=targets[200:], groups=groups)


@slow
def test_every_coverage_holds_through_changes_of_level_and_spread(guard):
    (rows, noise), time = problem(3000, 4), np.arange(3000)[:, None]
    noise = np.where(time > 2000, 4 * stats.expon.ppf(stats.norm.cdf(noise)), noise)
    targets = targets_of(rows, noise) + (time > 700) * (2 - rows.logits)
    asked = [(0.9, "both"), (0.55, "both"), (0.97, "upper")]

    def ask(detector, rows):
        return [jaxuq.interval(detector, rows, x, side=side) for x, side in asked]

    ends, _ = followed(guard, rows, targets, ask)
    covered = [covers(x, targets)[:, 0] for x in ends]
    np.testing.assert_allclose(np.mean(covered, 1), [0.9, 0.55, 0.97], atol=0.02)
    assert np.convolve(covered[0], np.ones(500) / 500, "valid").min() >= 0.8
    assert np.all((ends[0, 0] <= ends[1, 0]) & (ends[1, 1] <= ends[0, 1]))
    assert covers(jaxuq.interval(guard, rows[-BATCH:]), targets[-BATCH:]).mean() < 0.3


@slow
def test_with_no_drift_it_is_no_worse_and_keeps_its_share(guard):
    rows, noise = problem(2000, 5)
    targets = targets_of(rows, noise)

    def ask(detector, rows):
        kept = verdict(detector, rows).accepted[:, None]
        return [*jaxuq.interval(detector, rows), kept]

    now, _ = followed(guard, rows, targets, ask)
    frozen = np.concatenate([ask(guard, rows[x]) for x in batches(2000)], axis=1)
    assert interval_score(now, targets) < 1.01 * interval_score(frozen, targets)
    assert -0.01 < now[2].mean() - frozen[2].mean() < 0.025


@slow
def test_one_review_corrects_the_prediction_only_with_amend(fitted, guard, biased):
    true = 1.5 * NEW.logits + 1
    np.testing.assert_array_equal(verdict(guard, NEW).prediction, NEW.logits)
    assert np.abs(verdict(biased, NEW).prediction - true).mean() < 0.2
    assert covers(jaxuq.interval(biased, NEW), true).mean() > 0.9

    plain = jaxuq.calibrate(fitted, HELD_OUT, labels=targets_of(HELD_OUT, NOISE))
    plain = taught(plain, NEW, true)
    assert plain._calibration.is_updated
    np.testing.assert_array_equal(verdict(plain, NEW).prediction, NEW.logits)


@slow
def test_a_random_audit_is_enough_where_rejected_rows_err_more(guard):
    rows, noise = problem(4000, 6)
    rejected = ~np.concatenate(
        [verdict(guard, rows[x]).accepted for x in batches(4000)]
    )
    targets = targets_of(rows, noise * np.where(rejected, 10, 2)[:, None])
    ends, _ = followed(guard, rows, targets, jaxuq.interval, audit=0.2)
    assert covers(ends, targets).mean() == pytest.approx(0.9, abs=0.025)


@slow
def test_late_steps_are_followed_each_on_its_own_jointly_and_by_group(forecaster):
    """Step `k` comes `2 k` batches late, and alone. One group's last step drifts."""
    (rows, noise), groups = problem(4000, 7, 3), np.arange(4000) % 2
    drifts = (groups == 1)[:, None] & (np.arange(3) == 2)
    targets = targets_of(rows, noise * (1 + 2 * drifts)) + drifts
    detector, pending, each, joint = forecaster, [], [], []
    for batch in batches(4000):
        now = {"groups": groups[batch]}
        each.append(jaxuq.interval(detector, rows[batch], **now))
        joint.append(jaxuq.interval(detector, rows[batch], 0.8, joint=True, **now))
        review = jaxuq.review(detector, rows[batch], KEY, audit=1, **now)
        pending = [(review, targets[batch]), *pending[:4]]
        for step, (review, known) in enumerate(pending[::2]):
            given = np.where(np.arange(3) == step, known, np.nan)
            detector = jaxuq.update(detector, review, given)

    each, joint = (np.concatenate(x, axis=1) for x in (each, joint))
    covered = covers(each, targets).reshape(-1, 2, 3).mean(0)
    np.testing.assert_allclose(covered, 0.9, atol=0.02)
    covered = covers(joint, targets).all(1).reshape(-1, 2).mean(0)
    np.testing.assert_allclose(covered, 0.8, atol=0.025)
    widths = (each[1] - each[0])[3000:].reshape(-1, 2, 3).mean(0)
    true = 0.2 * 2 * stats.norm.ppf(0.95) * (1 + 2 * drifts[:2])
    np.testing.assert_allclose(widths, true, rtol=0.15)
    with pytest.warns(jaxuq.InputWarning, match="unknown groups"):
        ends = jaxuq.interval(detector, rows[:BATCH], groups=groups[:BATCH] + 2)
    assert np.isinf(ends).all()


@slow
@pytest.mark.parametrize("name", ["scale", "quantiles"])
def test_a_models_own_spread_is_followed_through_files(name, tmp_path):
    """Only the model knows which rows are noisy. Then all of them err twice as much."""
    rows, noise = problem(3200, 12, 2)
    scale = np.random.default_rng(0).lognormal(-2, 0.8, noise.shape)
    targets = (
        rows.logits + scale * noise * np.where(np.arange(3200) < 1200, 1, 2)[:, None]
    )
    own = {
        "scale": scale,
        "quantiles": rows.logits[..., None] + scale[..., None] * [-1, 1],
    }[name]
    detector = jaxuq.fit(rows[:200], targets[:200], Spaceless())
    held_out = {"labels": targets[200:1200], name: own[200:1200]}
    detector, ends = jaxuq.calibrate(detector, rows[200:1200], **held_out), []
    for batch in batches(3200)[24:]:
        given = {name: own[batch]}
        ends.append(jaxuq.interval(detector, rows[batch], **given))
        review = jaxuq.review(detector, rows[batch], KEY, audit=1, **given)
        jaxuq.save(review, tmp_path / "review")
        review = jaxuq.load(tmp_path / "review")
        detector = jaxuq.update(detector, review, targets[batch])

    ends, targets, scale = np.concatenate(ends, axis=1), targets[1200:], scale[1200:]
    covered, is_noisy = covers(ends, targets), scale > np.quantile(scale, 0.8)
    assert covered.mean() == pytest.approx(0.9, abs=0.02)
    assert covered[is_noisy].mean() > 0.84
    best = rows.logits[1200:] + np.multiply.outer([-3.29, 3.29], scale)
    assert interval_score(ends, targets) < 1.1 * interval_score(best, targets)
    with pytest.raises(ValueError, match=f"calibrated with .*`{name}`"):
        jaxuq.review(detector, rows[batch], KEY)
    with pytest.raises(ValueError, match=f"`{name}` .* row 0"):
        jaxuq.review(detector, rows[batch], KEY, **{name: np.nan * own[batch]})


@slow
@pytest.mark.parametrize("are_right", [True, False])
def test_far_rows_pass_once_they_prove_right_and_junk_never(guard, are_right):
    shift = np.array([0, 0, 9, -9])
    (far, noise), (junk, _) = problem(300, 8, shift=shift), problem(BATCH, 9, 1, -shift)
    assert not verdict(guard, far[:BATCH]).accepted.any()
    targets = targets_of(far, noise if are_right else 20 * noise)
    detector = followed(guard, far[BATCH:], targets[BATCH:], jaxuq.interval)[1]
    accepted = verdict(detector, far[:BATCH]).accepted.mean()
    assert accepted > 0.8 if are_right else accepted < 0.1
    assert not verdict(detector, junk).accepted.any()
    assert verdict(detector, NEW).accepted.mean() > 0.85


@slow
def test_keep_follows_a_mild_shift_though_the_answers_are_wrong(guard):
    rows, noise = problem(1500, 10, shift=np.array([0, 0, 1.6, 0]))
    targets = targets_of(rows, 20 * noise)

    def ask(detector, rows):
        return verdict(detector, rows).accepted[:, None]

    assert np.mean([ask(guard, rows[x]) for x in batches(1500)]) < 0.87
    accepted, _ = followed(guard, rows, targets, ask, audit=0.1)
    assert accepted[750:].mean() == pytest.approx(0.95, abs=0.03)


@slow
def test_a_limit_goes_once_a_target_has_passed_it():
    rows, noise = problem(1000, 11)
    rows = dataclasses.replace(rows, logits=np.exp(rows.logits / 4))
    targets = rows.logits * np.exp(noise / 3)
    detector = jaxuq.fit(rows[:500], targets[:500], jaxuq.LatentRegression())
    detector = jaxuq.calibrate(detector, rows[500:], labels=targets[500:])
    np.testing.assert_array_equal(detector._calibration.feedback.limits, [[0, np.inf]])
    detector = taught(detector, rows[:BATCH], targets[:BATCH] - 1)
    assert np.isinf(detector._calibration.feedback.limits).all()


@slow
def test_a_review_counts_once_and_both_survive_a_file(biased, tmp_path):
    review, targets = jaxuq.review(biased, NEW, KEY, audit=1), NEW.logits + 3
    once = jaxuq.update(biased, review, targets)
    assert jaxuq.update(once, review, targets) is once
    chex.assert_trees_all_equal_shapes_and_dtypes(once, biased)

    jaxuq.save(biased, tmp_path / "detector")
    jaxuq.save(review, tmp_path / "review")
    detector, review = (jaxuq.load(tmp_path / x) for x in ("detector", "review"))
    chex.assert_trees_all_equal(jaxuq.update(detector, review, targets), once)


@slow
def test_a_jitted_guard_takes_the_updated_detector_without_compiling(guard, biased):
    @jax.jit
    @chex.assert_max_traces(1)
    def serve(detector, rows):
        return verdict(detector, rows).prediction, *jaxuq.interval(detector, rows)

    with jax.numpy_rank_promotion("raise"):
        before, after = (np.array(serve(x, NEW)) for x in (guard, biased))
    assert np.abs(after - before).mean() > 0.5
    np.testing.assert_allclose(after[1:], jaxuq.interval(biased, NEW), atol=1e-3)


@slow
def test_bad_rows_and_wild_targets_do_no_lasting_harm(biased):
    rows = dataclasses.replace(NEW, logits=NEW.logits.copy())
    targets = 1.5 * NEW.logits + 1 + 0.2 * NOISE[:BATCH]
    rows.logits[0], targets[1] = np.nan, np.nan
    without = taught(biased, rows, targets)
    detector = taught(biased, rows, np.nan_to_num(targets, nan=1e30))
    chex.assert_tree_all_finite(detector._calibration.feedback._replace(limits=None))
    before, after = (np.array(jaxuq.interval(x, rows)) for x in (without, detector))
    assert np.isinf(after[:, 0]).all()
    assert np.median(np.abs(after[:, 1:] - before[:, 1:])) < 0.15


@slow
def test_adapt_keeps_what_update_has_learnt(biased):
    labels = targets_of(HELD_OUT, NOISE)
    adapted = jaxuq.adapt(biased, NEW, HELD_OUT, [], labels=labels, keep=0.9)
    ends = (jaxuq.interval(x, NEW) for x in (adapted, biased))
    np.testing.assert_allclose(*ends, atol=1e-5)
    assert adapted.raw_threshold > biased.raw_threshold


@slow
def test_faults_are_named(fitted, guard, forecaster):
    review = jaxuq.review(guard, NEW, KEY, budget=20)
    np.testing.assert_allclose(review.chances, np.full(20, 0.4))
    unlabelled, targets = jaxuq.calibrate(fitted, HELD_OUT), NEW.logits[:20]
    faults = {
        "held-out ones": lambda: jaxuq.review(unlabelled, NEW, KEY),
        "has no `scale`": lambda: jaxuq.review(guard, NEW, KEY, scale=np.ones(BATCH)),
        "with nan for none": lambda: jaxuq.update(guard, review, NEW.logits),
        "is infinite": lambda: jaxuq.update(guard, review, targets + np.inf),
        "for classes": lambda: jaxuq.update(guard, review, targets, noise=0.1),
        "another fit": lambda: jaxuq.update(forecaster, review, targets),
        "no accuracy": lambda: jaxuq.estimate_accuracy(
            guard, NEW, review=review, labels=targets
        ),
    }
    for message, fault in faults.items():
        with pytest.raises(ValueError, match=message):
            fault()


def test_the_first_factors_are_the_held_out_quantiles():
    scaled = stats.expon(-1).ppf(np.arange(1, 5000) / 5000)[:, None]
    found, cell = levels.started(scaled, np.zeros(4999, int), 1), np.zeros(1, int)
    for side, shares in {"both": [0.1, 0.9], "upper": [0.2, 0.8]}.items():
        expected = stats.expon(-1).ppf(shares) * [-1, 1]
        factors = found.factors(cell, 0.8, side, False)
        np.testing.assert_allclose(factors[0, 0], expected, atol=0.015)


def test_tracking_alone_holds_the_coverage_when_errors_grow_and_shrink():
    random, cell = np.random.default_rng(0), np.zeros(20, int)
    now, misses = levels.started(random.normal(size=(20, 1)), cell, 1), []
    for size in np.repeat([3, 0.3, 1], 100):
        worst = levels.by_side(size * random.normal(size=(20, 1))).repeat(2, 1)
        beyond = np.tile(worst, 2)[:, :, None] > now.on_grid(cell)
        missed = np.stack([beyond[..., :2].any(3), beyond[..., 2], beyond[..., 3]], 3)
        now = levels.followed(now, now, cell, missed, np.ones((20, 2)))
        misses.append(missed[:, 0])
    usual = (levels.COVERAGES > 0.3) & (levels.COVERAGES < 0.95)
    gaps = np.mean(misses, (0, 1)) - (1 - levels.COVERAGES)[:, None]
    assert np.abs(gaps[usual]).max() < 0.01


def test_a_stack_is_least_squares_and_ignores_noise():
    random, prior = np.random.default_rng(0), Prior(np.zeros(3), np.ones(3))
    x, y = random.normal(size=(2000, 1, 3)).repeat(2, 1), random.normal(size=(2000, 2))
    y[:, 0] += x[:, 0] @ [1, -2, 0]
    lesson = np.ones(2000, int), x, y, np.ones_like(y)
    found = stack.taught(stack.empty(2, 2, prior), prior, np.ones((2, 2)), *lesson)
    expected = np.linalg.lstsq(x[:, 0], y[:, 0])[0]
    np.testing.assert_allclose(found.coefficients[1, 0], expected, atol=3e-3)
    assert np.abs(found.coefficients[1, 1]).max() < 0.02
    assert not found.coefficients[0].any()


def test_a_row_is_whole_once_its_last_target_has_come():
    keys, nan = np.uint32([7, 8]), np.nan
    first, second = map(np.array, ([[1, nan], [2, -3]], [[nan, -0.5]]))
    rows, worst, is_first = waiting.entered(
        waiting.empty(2), keys, levels.by_side(first)
    )
    np.testing.assert_array_equal(worst, [[nan, nan], [3, 2]])
    assert is_first.all()
    rows, worst, is_first = waiting.entered(rows, keys[:1], levels.by_side(second))
    np.testing.assert_array_equal(worst, [[0.5, 1]])
    assert not is_first.any()
    assert not rows.keys.any()


@slow
@pytest.mark.parametrize("mark", [-100, jaxuq.OTHER])
def test_a_classifiers_mark_is_no_target(mark):
    (train, noise), (rows, other_noise) = problem(1000, 0, 2), problem(500, 1, 2)
    detector = jaxuq.fit(train, targets_of(train, noise), jaxuq.LatentRegression())
    targets = targets_of(rows, other_noise)
    detector = jaxuq.calibrate(detector, rows, labels=targets)
    review = jaxuq.review(detector, rows, KEY, audit=1)
    targets[7] = mark
    with pytest.raises(jaxuq.InputError, match=r"Row 7 .* write NaN"):
        jaxuq.update(detector, review, targets)
    empty = jaxuq.review(detector, rows[:0], KEY)
    assert jaxuq.update(detector, empty, []) is detector
