import dataclasses

import chex
import jax
import numpy as np
import pytest
from crowds import (
    DEFAULTS,
    NEW,
    OTHER,
    adapted,
    familiar,
    fitted,
    joined,
    of_classes,
    traffic,
)

import jaxuq
from jaxuq import InputError, Reason
from jaxuq._data import copies
from jaxuq._detector.calibration import split

HELD_OUT, LABELS = familiar(2000, 1)


def accepted(detector, label, kind="classifier"):
    return np.mean(jaxuq.accept(detector, of_classes([label] * 2000, 9, kind)[0]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", DEFAULTS)
def test_the_new_class_is_stopped_and_little_else_changes(kind):
    plain = jaxuq.calibrate(fitted(kind), familiar(2000, 1, kind)[0])
    assert accepted(plain, NEW, kind) > 0.1
    assert accepted(adapted(kind), NEW, kind) < accepted(plain, NEW, kind) / 2
    kept = jaxuq.accept(adapted(kind), familiar(8000, 5, kind)[0])
    assert np.mean(kept) == pytest.approx(0.95, abs=0.015)


def test_what_it_stops_is_novel():
    reason = jaxuq.assess(adapted(), of_classes([NEW] * 2000, 9)[0]).reason
    assert np.mean(reason[reason != Reason.ACCEPTED] == Reason.NOVEL) > 0.99


def test_label_sets_and_intervals_cover():
    rows, labels = familiar(8000, 5)
    sets = np.asarray(jaxuq.label_set(adapted(), rows, 0.9))
    assert sets[np.arange(8000), labels].mean() == pytest.approx(0.9, abs=0.025)
    rows, targets = familiar(8000, 5, "regressor")
    low, high = jaxuq.interval(adapted("regressor"), rows, 0.9)
    assert np.mean((low <= targets) & (targets <= high)) == pytest.approx(
        0.9, abs=0.025
    )


@pytest.mark.parametrize("clusters", [None, []])
def test_with_no_cluster_the_result_is_calibrates(clusters):
    rows = familiar(2000, 2)[0] if clusters is None else traffic(2000, 2)[0]
    found = jaxuq.adapt(fitted(), rows, HELD_OUT, clusters, keep=0.9)
    chex.assert_trees_all_equal(found, jaxuq.calibrate(fitted(), HELD_OUT, keep=0.9))


def test_only_the_clusters_that_are_passed_are_learnt():
    rows, labels = traffic(2000, 2, new=[(NEW, 0.1), (OTHER, 0.05)])
    clusters = jaxuq.discover(fitted(), rows, HELD_OUT)
    chosen = [x for x in clusters if labels[x.examples[0]] == OTHER]
    found, plain = (jaxuq.adapt(fitted(), rows, HELD_OUT, x) for x in (chosen, []))
    assert accepted(found, OTHER) < accepted(plain, OTHER) / 2
    assert accepted(found, NEW) > 0.8 * accepted(plain, NEW)


def test_next_week_keeps_what_was_learnt():
    week = traffic(2000, 3, new=[(OTHER, 0.05)])[0]
    held_out, labels = familiar(2000, 4)
    later = jaxuq.adapt(adapted(), week, held_out, labels=labels)
    assert accepted(later, OTHER) < accepted(adapted(), OTHER) / 2
    assert accepted(later, NEW) < accepted(adapted(), NEW) + 0.03


def test_a_cluster_that_is_known_is_not_learnt_again():
    later = jaxuq.adapt(adapted(), traffic(2000, 3)[0], HELD_OUT, labels=LABELS)
    chex.assert_trees_all_equal(later, adapted())


def searched(rows):
    return split.searching(copies.keys(rows))


def test_the_rows_that_set_the_threshold_have_no_part_in_what_is_learnt():
    half, spare = searched(HELD_OUT), familiar(2000, 6)[0]
    others = joined(HELD_OUT[half], spare[~searched(spare)])
    found = jaxuq.adapt(fitted(), traffic(2000, 2)[0], others, keep=0.9)
    chex.assert_trees_all_equal(found._adaptation, adapted()._adaptation)
    raw = np.sort(jaxuq.score(found, spare[~searched(spare)], raw=True))
    rank = int(0.1 * (len(raw) + 1))
    assert raw[rank - 2] < found.raw_threshold[0] <= raw[rank - 1]


def test_calibrating_again_leaves_out_just_the_rows_that_were_spent():
    def used(rows):
        return jaxuq.calibrate(adapted(), rows)._calibration.rows

    assert used(HELD_OUT[::-1]) == np.sum(~searched(HELD_OUT))
    assert used(familiar(2000, 6)[0]) == 2000


def test_a_common_input_is_in_both_halves():
    half = searched(joined(HELD_OUT, HELD_OUT[np.zeros(400, int)]))
    assert half[2000:].mean() == pytest.approx(0.5, abs=0.08)
    np.testing.assert_array_equal(half[:2000], searched(HELD_OUT))


def test_groups_and_max_error_are_passed_on():
    groups, rows = np.arange(2000) % 2, traffic(2000, 2)[0]
    found = jaxuq.adapt(
        fitted(), rows, HELD_OUT, labels=LABELS, groups=groups, max_error=0.05
    )
    assert found.raw_threshold.shape == (2,)
    assert found._calibration.request.max_error == 0.05
    with pytest.raises(InputError, match=r"Half of the held-out rows.*999"):
        jaxuq.adapt(fitted(), rows, HELD_OUT[:1200], keep=0.999)


def test_a_cluster_needs_no_second_pass_but_the_detector_that_found_it():
    once = iter([traffic(2000, 2)[0]])
    (cluster,) = jaxuq.discover(fitted(), once, HELD_OUT)
    found = jaxuq.adapt(fitted(), once, HELD_OUT, cluster, labels=LABELS)
    chex.assert_trees_all_equal(found, adapted())
    with pytest.raises(InputError, match="detector of another fit"):
        jaxuq.adapt(fitted("embeddings"), once, HELD_OUT, cluster)
    with pytest.raises(InputError, match=r"`keep`.*by name"):
        jaxuq.adapt(fitted(), once, HELD_OUT, 0.9)


def test_the_score_for_errors_stays():
    rows = of_classes([NEW] * 2000, 9, "embeddings")[0]
    before, after = (
        jaxuq.score(x("embeddings"), rows, raw=True, detect="errors")
        for x in (fitted, adapted)
    )
    np.testing.assert_allclose(before, after, atol=1e-4)


def test_it_is_an_ordinary_detector(tmp_path):
    rows = traffic(32, 8, new=[(NEW, 0.5)])[0]
    expected = jaxuq.score(adapted(), rows, raw=True)
    parts = jaxuq.explain(adapted(), rows, raw=True)
    np.testing.assert_allclose(sum(parts.values()), expected, atol=1e-4)
    jaxuq.save(adapted(), tmp_path / "adapted")
    chex.assert_trees_all_equal(jaxuq.load(tmp_path / "adapted"), adapted())
    guarded = jaxuq.guard(jaxuq.Activations, adapted())
    shapes = jax.export.symbolic_args_specs((rows.layers, rows.logits), "n, _")
    exported = jax.export.export(jax.jit(guarded))(*shapes)
    verdict = exported.call(rows.layers, rows.logits)
    np.testing.assert_allclose(verdict.score, jax.nn.sigmoid(expected), atol=1e-4)


@pytest.mark.slow
def test_a_monitor_and_gradients_work():
    monitor = jaxuq.observe(jaxuq.watch(adapted()), familiar(512, 8)[0])
    assert not monitor.alarm
    assert jaxuq.observe(monitor, traffic(512, 8, new=[(NEW, 0.5)])[0]).alarm
    rows = traffic(32, 8, new=[(NEW, 0.5)])[0]
    rows.layers["a"][0] = np.nan

    def total(layers):
        return jaxuq.score(adapted(), dataclasses.replace(rows, layers=layers)).sum()

    chex.assert_tree_all_finite(jax.grad(total)(rows.layers))
