"""No class loses most of its rows to a plain `keep`, which holds all the same."""

import warnings

import chex
import jax
import numpy as np
import pytest
from perceptron import forward, initial, trained
from scipy import special, stats
from sklearn.datasets import make_classification

import jaxuq
from jaxuq import Reason
from jaxuq._core.groups import encoded
from jaxuq._detector.adjustments import rare_classes
from jaxuq._detector.calibration import quantiles
from jaxuq._detector.calibration.cells import Cells, KnownGroups
from jaxuq._detector.calibration.request import Request


def calibrated(scores, classes, count, request, groups=None, wrong=None):
    """The lift and the thresholds for bare scores."""
    groups = 0 * classes if groups is None else groups
    ids = np.arange(groups.max() + 1)
    cells = Cells(groups, KnownGroups(ids, encoded(ids.tolist())))
    rule = quantiles.Rule(request, cells, groups, classes >= 0, wrong, True)
    predicted = rare_classes.Classes(classes, count)
    lift, adjusted = rare_classes.fit(scores, scores, predicted, rule)
    return lift, quantiles.fit(adjusted, scores, rule)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxuq.InputWarning")  # Of classes with few rows
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("shares", "means", "keep", "rejected"),
    [
        ([0.85, 0.1, 0.03, 0.02], [0, -3, -6, -1], 0.95, 10),
        ([0.7, 0.3], [0, -9], 0.8, 40),
        ([0.05] * 20, np.linspace(-4, 0, 20), 0.95, 10),
    ],
)
def test_of_any_rows_the_conformal_number_is_rejected(
    shares, means, keep, rejected, count
):
    """Each of a group's 200 rows is the new one in turn, as exchangeability has it."""
    counts, p_values, groups = [], [], np.repeat(np.arange(count), 200)
    for random in map(np.random.default_rng, range(3)):
        classes = random.choice(len(shares), len(groups), p=shares)
        scores = np.float32(random.normal(np.take(means, classes) + groups / 2))
        counts.append(0)
        for new in np.eye(200, len(groups), dtype=bool):
            lift, thresholds = calibrated(
                scores[~new], classes[~new], len(shares), Request(keep), groups[~new]
            )
            [raw] = lift.raised(scores[new], classes[new])
            below = np.sum(thresholds.scores.scores[:199] <= raw)
            assert (raw < thresholds.least[0]) == (below < rejected)
            counts[-1] += int(below < rejected)
            p_values.append((1 + below) / 200)
    assert max(counts) == rejected
    assert np.mean(counts) >= rejected - 1
    for level in (0.02, 0.1, 0.3):
        assert np.mean(np.array(p_values) <= level) == pytest.approx(level, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("groups", [1, 2, 10])
@pytest.mark.parametrize(("rows", "failures"), [(24, 0.02), (60, 0.03)])
def test_a_rare_class_nearly_always_keeps_four_fifths(rows, failures, groups):
    classes, kept = np.repeat([0, 1], [2500, rows]), []
    of_rows = np.arange(len(classes)) % groups
    for random in map(np.random.default_rng, range(300)):
        scores = np.float32(random.normal(-4 * classes))
        lift, thresholds = calibrated(scores, classes, 2, Request(), of_rows)
        assert (thresholds.least <= lift.target).all()
        kept.append(stats.norm.sf(lift.starts[1] + 4))
    assert np.mean(np.array(kept) < 0.8) < failures
    assert np.mean(kept) < 0.97


def test_the_error_bound_holds_beside_a_raised_class_that_errs_often():
    """The bound binds: scores are normal, and the lower ones are wrong more often."""

    def draw(random, rows):
        classes = (random.random(rows) < 0.02).astype(int)
        scores = np.float32(random.normal(-3 * classes))
        return scores, classes, np.where(classes, 0.2, 0.1 * special.expit(-2 * scores))

    new, new_classes, chances = draw(np.random.default_rng(1000), 200_000)
    risks, kept = [], []
    for random in map(np.random.default_rng, range(200)):
        scores, classes, p = draw(random, 6000)
        wrong = random.random(6000) < p
        with warnings.catch_warnings(action="ignore", category=jaxuq.InputWarning):
            lift, thresholds = calibrated(
                scores, classes, 2, Request(max_error=0.05), wrong=wrong
            )
        accepted = lift.raised(new, new_classes) >= thresholds.least
        risks.append(chances[accepted].mean())
        kept.append(accepted[new_classes == 1].mean())
    assert np.mean(np.array(risks) > 0.05) <= 0.05
    assert np.mean(risks) > 0.035
    assert np.median(kept) > 0.8


def test_a_group_of_just_a_rare_class_does_not_raise_it_to_the_top():
    classes = np.repeat([0, 1], [3000, 80])
    scores = np.float32(np.random.default_rng(0).normal(-4 * classes))
    groups = (classes == 1) & (scores > np.quantile(scores[classes == 1], 0.7))
    lift, _ = calibrated(scores, classes, 2, Request(), groups * 1)
    assert lift.raised(scores, classes)[classes == 1].max() < -1


def test_a_rare_class_whose_errors_leave_no_room_is_named():
    random, classes = np.random.default_rng(0), np.repeat([0, 1], [5880, 120])
    scores = np.float32(random.normal(-4 * classes))
    wrong = random.random(6000) < np.where(classes, 0.6, 0.002)
    with pytest.warns(jaxuq.InputWarning, match=r"no room.*class 1 \(120 held out"):
        lift, _ = calibrated(scores, classes, 2, Request(max_error=0.01), wrong=wrong)
    np.testing.assert_array_equal(lift.raised(scores, classes), scores)


@pytest.mark.parametrize("rows", [0, 3, 9])
def test_a_rare_class_with_too_few_rows_is_named(rows):
    classes = np.repeat([0, 1], [500, rows])
    scores = np.float32(np.random.default_rng(0).normal(-4 * classes))
    with pytest.warns(
        jaxuq.InputWarning, match=rf"class 1 \({rows} held out.*Hold out"
    ):
        calibrated(scores, classes, 2, Request(), np.arange(len(classes)) % 2)


@pytest.fixture(scope="module")
def fraud():
    x, y = make_classification(
        30_000,
        20,
        n_informative=10,
        weights=[0.99],
        flip_y=0.002,
        class_sep=1.3,
        random_state=0,
    )
    x = np.float32(x / x.std())
    weights = trained(initial((20, 32, 32, 2), 0), x[:10_000], y[:10_000], 600)
    junk = np.float32(np.random.default_rng(0).normal(0, 30, (512, 20)))
    return forward(weights, x), y, forward(weights, junk)


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, jaxuq.LatentNeighbors(rows=2000)])
def test_caught_frauds_are_kept(fraud, method, tmp_path):
    rows, labels, junk = fraud
    detector = jaxuq.fit(rows[:10_000], labels[:10_000], method)
    held_out, new = rows[10_000:16_000], rows[16_000:]
    caught = (new.logits.argmax(1) == 1) & (labels[16_000:] == 1)
    for given in (labels[10_000:16_000], None):
        guard = jaxuq.calibrate(detector, held_out, labels=given)
        assert guard._calibration.rows == 6000  # None is spent on tuning.
        reason = np.asarray(jaxuq.assess(guard, new).reason)
        assert np.mean(reason == Reason.ACCEPTED) == pytest.approx(0.95, abs=0.01)
        assert np.mean(reason[caught] == Reason.ACCEPTED) >= 0.8
        assert np.mean(reason[caught] == Reason.NOVEL) <= 0.1
        assert np.mean(jaxuq.assess(guard, junk).reason == Reason.NOVEL) > 0.97
    assert jaxuq.accept(guard, held_out).sum() >= 5701

    raw, accepted = jaxuq.score(guard, new, raw=True), reason == Reason.ACCEPTED
    np.testing.assert_array_equal(raw >= guard.raw_threshold, accepted)
    np.testing.assert_array_equal(jaxuq.p_value(guard, new) > 0.05, accepted)
    np.testing.assert_allclose(jaxuq.score(guard, new), jax.nn.sigmoid(raw), atol=1e-6)
    parts = jaxuq.explain(guard, new, raw=True)
    np.testing.assert_allclose(sum(parts.values()), raw, 1e-4, 1e-3)
    jaxuq.save(guard, tmp_path / "guard")
    chex.assert_trees_all_equal(jaxuq.load(tmp_path / "guard"), guard)


@pytest.mark.parametrize("count", [2, 20])
def test_groups_leave_the_caught_frauds_their_share(fraud, count):
    rows, labels, _ = fraud
    detector, new = jaxuq.fit(rows[:10_000], labels[:10_000]), rows[16_000:]
    guard = jaxuq.calibrate(
        detector, rows[10_000:16_000], groups=np.arange(6000) % count
    )
    accepted = np.asarray(jaxuq.accept(guard, new, groups=np.arange(14_000) % count))
    assert accepted.mean() == pytest.approx(0.95, abs=0.01)
    assert accepted[(new.logits.argmax(1) == 1) & (labels[16_000:] == 1)].mean() >= 0.8


def test_corrupt_held_out_rows_do_not_open_a_rare_class_to_junk(fraud):
    rows, labels, junk = fraud
    junk = junk[junk.logits.argmax(1) == 1]
    held_out = jax.tree.map(lambda x, y: np.r_[x, y], rows[10_000:16_000], junk[:8])
    guard = jaxuq.calibrate(jaxuq.fit(rows[:10_000], labels[:10_000]), held_out)
    assert np.mean(jaxuq.assess(guard, junk[8:]).reason == Reason.NOVEL) > 0.97


def test_a_class_of_30_rows_among_a_hundred_keeps_four_fifths():
    """One threshold would take a quarter of it."""
    classes, kept = np.repeat(np.arange(100), [30] + [60] * 99), []
    for random in map(np.random.default_rng, range(60)):
        scores = np.float32(random.normal(-0.97 * (classes == 0)))
        lift, _ = calibrated(scores, classes, 100, Request())
        kept.append(stats.norm.sf(lift.starts[0] + 0.97))
    assert np.mean(np.array(kept) < 0.8) < 0.12
