"""Guarantees within each group, of which each predicted class is a case."""

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special
from support import blobs, curve

import jaxuq


def draw(size, seed):
    """A tenth of the rows are of group 7, where the model is as sure but errs more."""
    random = np.random.default_rng(seed)
    groups = np.where(random.random(size) < 0.1, 7, -3)
    logits = random.normal(0, 5, (size, 3)).astype(np.float32)
    truth = special.softmax(logits * np.where(groups == 7, 0.4, 2)[:, None], 1)
    labels = (random.random((size, 1)) > truth.cumsum(1)[:, :2]).sum(1)
    logits[groups == 7] *= 0.8
    return jaxuq.Activations({}, logits), labels, groups


DETECTOR = jaxuq.fit(*draw(100, 1000)[:2], jaxuq.MaxSoftmax())
HELD_OUT, LABELS, GROUPS = draw(2048, 1001)
NEW, NEW_LABELS, NEW_GROUPS = draw(2**14, 1002)
TEST, TEST_GROUPS = NEW[:128], NEW_GROUPS[:128]


@pytest.fixture(scope="module")
def guard():
    return jaxuq.calibrate(DETECTOR, HELD_OUT, 0.9, labels=LABELS, groups=GROUPS)


def answers(guard, rows, groups):
    return (
        jaxuq.accept(guard, rows, groups=groups),
        jaxuq.p_value(guard, rows, groups=groups),
        jaxuq.assess(guard, rows, groups=groups).familiarity,
        jaxuq.label_set(guard, rows, groups=groups),
    )


def covered(guard, **groups):
    sets = np.asarray(jaxuq.label_set(guard, NEW, **groups))
    return sets[np.arange(len(sets)), NEW_LABELS]


def test_keep_and_coverage_hold_in_each_group_by_simulation():
    shares = []
    for seed in range(60):
        rows, labels, groups = draw(2048, seed)
        guard = jaxuq.calibrate(DETECTOR, rows, 0.9, labels=labels, groups=groups)
        accepted = np.asarray(jaxuq.accept(guard, NEW, groups=NEW_GROUPS))
        both = np.stack([accepted, covered(guard, groups=NEW_GROUPS)])
        shares.append([both[:, k == NEW_GROUPS].mean(1) for k in (7, -3)])
    np.testing.assert_allclose(np.mean(shares, 0), 0.902, atol=0.02)
    pooled = jaxuq.calibrate(DETECTOR, HELD_OUT, labels=LABELS)
    assert covered(pooled)[NEW_GROUPS == 7].mean() < 0.75


def test_the_error_bound_holds_in_each_group_by_simulation():
    wrong, risks = NEW.logits.argmax(1) != NEW_LABELS, []
    for seed in range(40):
        rows, labels, groups = draw(2**13, seed)
        guard = jaxuq.calibrate(
            DETECTOR, rows, labels=labels, max_error=0.2, groups=groups
        )
        accepted = np.asarray(jaxuq.accept(guard, NEW, groups=NEW_GROUPS))
        risks.append([wrong[accepted & (k == NEW_GROUPS)].mean() for k in (7, -3)])
    assert np.mean(np.max(risks, 1) > 0.2) <= 0.05
    pooled = jaxuq.calibrate(DETECTOR, rows, labels=labels, max_error=0.2)
    assert wrong[np.asarray(jaxuq.accept(pooled, NEW)) & (NEW_GROUPS == 7)].mean() > 0.2


@pytest.mark.parametrize("per_class", [False, True])
def test_a_group_gets_what_its_rows_alone_would_give(per_class):
    asked = {"keep": 0.9, "per_class": per_class}
    guard = jaxuq.calibrate(DETECTOR, HELD_OUT, labels=LABELS, groups=GROUPS, **asked)
    own = GROUPS == 7
    alone = jaxuq.calibrate(DETECTOR, HELD_OUT[own], labels=LABELS[own], **asked)
    chex.assert_trees_all_close(answers(guard, TEST, 7), answers(alone, TEST, None))


def test_per_class_is_the_predicted_classes_as_groups():
    by_class = jaxuq.calibrate(DETECTOR, HELD_OUT, per_class=True)
    by_group = jaxuq.calibrate(DETECTOR, HELD_OUT, groups=HELD_OUT.logits.argmax(1))
    np.testing.assert_array_equal(by_class.raw_threshold, by_group.raw_threshold)


def test_one_small_group_takes_the_threshold_of_all_rows():
    names = np.where(np.arange(2048) < 5, "Frisian", "Dutch")
    with pytest.warns(
        jaxuq.InputWarning, match=r"shared.*in group 'Frisian' \(5 held out\).*least 19"
    ):
        guard = jaxuq.calibrate(DETECTOR, HELD_OUT, labels=LABELS, groups=names)
    *found, sets = answers(guard, TEST, "Frisian")
    plain = jaxuq.calibrate(DETECTOR, HELD_OUT, labels=LABELS)
    chex.assert_trees_all_close(found, [*answers(plain, TEST, None)[:3]], atol=1e-3)
    assert sets.all()
    assert jaxuq.accept(guard, TEST, groups=pd.Series(["Dutch"] * 128)).mean() > 0.9


@pytest.mark.parametrize("per_class", [False, True])
def test_small_cells_get_what_their_rows_together_would_give(per_class):
    """Beside one of 200 rows, 56 classes or groups have about five each."""
    random = np.random.default_rng(0)
    cell = np.r_[np.zeros(200, int), np.arange(280) % 56 + 1, np.arange(512) % 56 + 1]
    logits = np.abs(random.normal(0, 3, (992, 1))) * np.eye(57)[cell]
    rows = jaxuq.Activations({}, logits - random.random((992, 57)) * (logits == 0))
    detector = jaxuq.fit(rows[480:], cell[480:], jaxuq.MaxSoftmax())
    asked = {"per_class": True} if per_class else {"groups": cell[:480]}
    with pytest.warns(jaxuq.InputWarning, match="shared threshold.*and 36 more"):
        guard = jaxuq.calibrate(detector, rows[:480], labels=cell[:480], **asked)
    together = jaxuq.calibrate(detector, rows[200:480], labels=cell[200:480])
    found = jax.jit(answers)(guard, rows[480:], None if per_class else cell[480:])
    expected = answers(together, rows[480:], None)
    chex.assert_trees_all_close(found[:3], expected[:3], atol=0.01)
    assert np.mean(found[0]) == pytest.approx(0.95, abs=0.03)
    assert np.mean(found[3][:, 1:] != expected[3][:, 1:]) < 0.001


def test_small_groups_share_an_error_bound():
    groups = np.arange(2**14) % 300
    with pytest.warns(jaxuq.InputWarning, match="shared threshold"):
        guard = jaxuq.calibrate(
            DETECTOR, NEW, labels=NEW_LABELS, max_error=0.05, groups=groups
        )
    accepted = np.asarray(jaxuq.accept(guard, HELD_OUT, groups=groups[:2048]))
    assert accepted.mean() > 0.5
    assert np.mean(HELD_OUT.logits.argmax(1)[accepted] != LABELS[accepted]) < 0.05


@pytest.mark.parametrize(
    ("known", "asked"),
    [("en", "EN"), ("en", "en "), (0, "0"), ("0", 0), (0, 2**31 - 1)],
)
def test_an_unknown_group_is_named_and_gets_the_cautious_answer(known, asked, tmp_path):
    guard = jaxuq.calibrate(DETECTOR, HELD_OUT, labels=LABELS, groups=known)
    jaxuq.save(guard, tmp_path / "guard")
    guard = jaxuq.load(tmp_path / "guard")
    message = f"unknown groups {asked!r} is.*calibrated on {known!r}"
    guarded = jaxuq.guard(lambda x: jaxuq.Activations({}, x), guard)
    with pytest.warns(jaxuq.InputWarning, match=message) as warned:
        accepted, p_values, _, sets = answers(guard, TEST, asked)
    assert len(warned) == 4
    assert sets.all()
    assert not accepted.any()
    np.testing.assert_array_equal(p_values, 1)
    with pytest.warns(jaxuq.InputWarning, match=message):
        assert not guarded(TEST.logits, groups=asked).accepted.any()
    with pytest.warns(jaxuq.InputWarning, match=message):
        reason = jaxuq.assess(guard, TEST, groups=asked).reason
    np.testing.assert_array_equal(reason, jaxuq.Reason.UNKNOWN_GROUP)


def test_the_group_of_padding_is_not_unknown(guard, recwarn):
    real = np.arange(128) < 100
    padded = jaxuq.Activations({}, TEST.logits, real)
    found = jaxuq.assess(guard, padded, groups=np.where(real, TEST_GROUPS, -1))
    np.testing.assert_array_equal(found.reason == jaxuq.Reason.INVALID, ~real)
    assert not recwarn


@pytest.mark.parametrize("rare", [5, 36])
def test_a_rare_class_never_stops_per_class(rare, recwarn):
    rows, labels = blobs(3100, seed=1, noise=0.5)
    used = np.r_[
        np.flatnonzero(labels < 2)[: 2000 - rare], np.flatnonzero(labels == 2)[:rare]
    ]
    detector = jaxuq.fit(*blobs(900), jaxuq.MaxSoftmax())
    guard = jaxuq.calibrate(detector, rows[used], per_class=True, labels=labels[used])
    assert guard._calibration.thresholds.scores.counts[2] == rare
    assert jaxuq.label_set(guard, rows[:128])[:, 2].all() == (rare == 5)
    assert any("class 2 (5 held out)" in str(x.message) for x in recwarn) == (rare == 5)


def test_transforms_positions_and_files_change_nothing(guard, tmp_path):
    expected = answers(guard, TEST, TEST_GROUPS)
    jaxuq.save(guard, tmp_path / "guard")
    loaded = jaxuq.load(tmp_path / "guard")
    chex.assert_trees_all_equal(loaded, guard)
    with jax.numpy_rank_promotion("raise"):
        for changed in (answers, jax.vmap(answers, (None, 0, 0))):
            found = jax.jit(changed)(loaded, TEST, TEST_GROUPS)
            chex.assert_trees_all_close(found, expected)
    sequences = jaxuq.Activations({}, TEST.logits.reshape(2, 64, 3))
    found = jaxuq.p_value(guard, sequences, groups=[7, -3])
    by_row = jaxuq.p_value(guard, TEST, groups=np.repeat([7, -3], 64)[:, None])
    np.testing.assert_array_equal(found.ravel(), by_row)
    np.testing.assert_array_equal(jaxuq.score(guard, TEST), jaxuq.score(DETECTOR, TEST))


def test_a_guard_takes_groups(guard):
    def forward(x, groups=1):
        return jaxuq.Activations({}, x * groups)

    expected = jaxuq.accept(guard, TEST, groups=TEST_GROUPS)
    whole, chunked = (jaxuq.guard(forward, guard, batch_size=x) for x in (None, 50))
    for found in (
        jax.jit(whole)(TEST.logits, groups=TEST_GROUPS),
        chunked(TEST.logits, groups=TEST_GROUPS.tolist()),
    ):
        np.testing.assert_array_equal(found.accepted, expected)
    with pytest.raises(ValueError, match="calibrated by group"):
        whole(TEST.logits)
    # With no groups in the calibration, the keyword is the model's.
    plain = jaxuq.guard(forward, jaxuq.calibrate(DETECTOR, HELD_OUT))
    found = plain(TEST.logits, groups=-1).prediction
    np.testing.assert_array_equal(found, TEST.logits.argmin(1))


@pytest.mark.usefixtures("untuned_intervals")
def test_intervals_follow_each_group():
    detector = jaxuq.fit(*curve(1000), jaxuq.LatentRegression())
    rows, targets = curve(2048, seed=1)
    groups = np.r_[np.arange(2043) % 2, [2] * 5]
    targets = (
        targets.T + (groups == 1) * np.random.default_rng(3).normal(0, 5, 2048)
    ).T
    with pytest.warns(jaxuq.InputWarning, match="in group 2"):
        guard = jaxuq.calibrate(detector, rows, labels=targets, groups=groups)
    low, high = jax.jit(jaxuq.interval)(guard, rows, groups=groups)
    inside = np.asarray((low <= targets) & (targets <= high))
    # Each end leaves out ⌊0.05 (n + 1)⌋ − 1 = 50 of a group's 1022 or 1021 rows.
    for group, rank in enumerate((922, 921)):
        np.testing.assert_array_equal(inside[groups == group].sum(0), rank)
    assert np.isposinf(high[-5:]).all()
    with pytest.warns(jaxuq.InputWarning, match="unknown groups 9"):
        assert np.isneginf(jaxuq.interval(guard, rows, groups=9)[0]).all()

    groups = np.arange(2048) % 400
    with pytest.warns(jaxuq.InputWarning, match="shared threshold"):
        guard = jaxuq.calibrate(detector, rows, labels=targets, groups=groups)
    together = jaxuq.calibrate(detector, rows, labels=targets)
    chex.assert_trees_all_close(
        jaxuq.interval(guard, rows, groups=groups), jaxuq.interval(together, rows)
    )


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (None, "calibrated by group"),
        (np.full(5, 7), r"shape \(5,\), but the rows have \(128,\)"),
        (np.zeros(128), "holds float64"),
        (np.full(128, 2**32 + 7), "fit in 32 bits"),
        ([None] * 128, "holds object"),
        (["plumless", "buckeroo"] * 64, "same id"),  # They share a CRC-32.
    ],
)
@pytest.mark.parametrize(
    "ask", [jaxuq.accept, jaxuq.p_value, jaxuq.assess, jaxuq.label_set]
)
def test_bad_groups(guard, ask, groups, message):
    with pytest.raises(ValueError, match=message):
        ask(guard, TEST, groups=groups)


def test_groups_need_a_calibration_by_group():
    with pytest.raises(ValueError, match="has no groups"):
        jaxuq.accept(jaxuq.calibrate(DETECTOR, HELD_OUT), TEST, groups=TEST_GROUPS)
