import dataclasses
import tracemalloc

import jax
import numpy as np
import pytest
from crowds import DEFAULTS, NEW, OTHER, familiar, fitted, joined, of_classes, traffic
from scipy import spatial, stats
from support import DATA

import jaxuq
from jaxuq import Activations, InputError
from jaxuq._numerics import nystrom
from jaxuq._traffic import scan

HELD_OUT = familiar(2000, 1)[0]


@pytest.mark.parametrize("kind", DEFAULTS)
def test_a_new_class_is_the_first_cluster(kind):
    rows, labels = traffic(2000, 2, kind)
    first, *_ = jaxuq.discover(fitted(kind), rows, familiar(2000, 1, kind)[0])
    assert np.mean(labels[first.rows] == NEW) >= 0.7
    assert np.isin(np.flatnonzero(labels == NEW), first.rows).mean() >= 0.5
    assert labels[first.examples].tolist() == [NEW] * 10
    assert np.isin(first.examples, first.rows).all()
    assert first.share == len(first.rows) / 2000
    assert first.p_value == 0.001


def test_two_new_classes_are_two_clusters_with_no_row_in_both():
    rows, labels = traffic(2000, 2, new=[(NEW, 0.1), (OTHER, 0.05)])
    found = jaxuq.discover(fitted(), rows, HELD_OUT)
    assert sorted(np.bincount(labels[x.rows]).argmax() for x in found) == [NEW, OTHER]
    assert not np.intersect1d(*(x.rows for x in found)).size


@pytest.mark.parametrize("share", [0.5, 1])
def test_a_new_class_is_found_where_it_is_most_of_the_traffic(share):
    rows, labels = traffic(500, 2, new=[(NEW, share)])
    first, *_ = jaxuq.discover(fitted(), rows, HELD_OUT)
    assert np.mean(labels[first.rows] == NEW) > 0.95
    assert first.share > 0.8 * share


def test_a_new_class_is_told_from_the_known_one_beside_it_that_became_commoner():
    rows, labels = traffic(1000, 2, new=[(NEW, 0.15)])
    rows, labels = joined(rows, of_classes([0] * 1000, 3)[0]), np.pad(labels, (0, 1000))
    (found,) = jaxuq.discover(fitted(), rows, HELD_OUT)
    assert np.mean(labels[found.rows] == NEW) >= 0.7


@pytest.mark.parametrize(
    ("kind", "count", "size"),
    [("classifier", 20, 1e6), ("regressor", 20, 1e4), ("regressor", 100, 5)],
)
def test_scattered_junk_hides_no_cluster_and_makes_none(kind, count, size):
    rows, labels = traffic(2000, 2, kind)
    for x in rows.layers.values():
        x[:count] = np.random.default_rng(0).normal(0, size, x[:count].shape)
    first, *others = jaxuq.discover(fitted(kind), rows, familiar(2000, 1, kind)[0])
    is_new = (labels == NEW) | (np.arange(2000) < count)
    assert all(is_new[x.rows].mean() >= 0.7 for x in (first, *others))
    assert any((labels[x.examples] == NEW).all() for x in (first, *others))


def test_p_values_are_uniform_or_larger_on_clean_pools():
    random, p_values = np.random.default_rng(0), []
    for _ in range(100):
        points = random.standard_t(3, (120, 4)).astype(np.float32)
        novelty, rows = -np.square(points).sum(1), np.arange(120)
        pool = scan.Pool(points, novelty, rows >= 50, 0 * rows, rows)
        p_values.append(scan.best_ball(pool, 39, random).p_value)
    assert stats.kstest(p_values, "uniform", alternative="greater").pvalue > 0.05
    assert np.mean(np.array(p_values) <= 0.5) > 0.1  # The test is not merely blind.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mix"),
    [
        ("classifier", None),
        ("classifier", (0.7, 0.1, 0.1, 0.1)),
        ("embeddings", (0.5, 0.5, 0, 0)),
        ("regressor", (0.7, 0.1, 0.1, 0.1)),
    ],
)
def test_familiar_traffic_in_any_mix_seldom_has_a_cluster(kind, mix):
    alarms = [
        jaxuq.discover(
            fitted(kind),
            familiar(500, 100 + seed, kind, mix)[0],
            familiar(500, 200 + seed, kind)[0],
        )
        for seed in range(20)
    ]
    assert sum(map(bool, alarms)) <= stats.binom.ppf(0.95, 20, 0.05)


def repeated(label, copies, jitter):
    random, one = np.random.default_rng(0), of_classes([label], 3)[0]
    return jax.tree.map(
        lambda x: np.float32(x * (1 + jitter * random.normal(size=x.shape))),
        one[np.zeros(copies, int)],
    )


@pytest.mark.parametrize(
    ("label", "copies", "jitter"), [(NEW, 300, 0), (0, 700, 3e-3), (NEW, 5000, 1e-6)]
)
def test_one_input_sent_many_times_is_a_flood_and_no_more(label, copies, jitter):
    rows = joined(familiar(700, 4)[0], repeated(label, copies, jitter))
    (flood,) = jaxuq.discover(fitted(), rows, HELD_OUT)
    assert flood.is_flood
    np.testing.assert_array_equal(flood.rows, 700 + np.arange(copies))
    assert len(flood.examples) == 1


def test_traffic_of_one_input_alone_is_a_flood():
    (flood,) = jaxuq.discover(fitted(), repeated(NEW, 500, 0), HELD_OUT)
    assert (flood.is_flood, flood.share) == (True, 1)


@pytest.mark.slow
def test_retries_and_an_input_that_was_always_common_are_no_flood():
    retried = familiar(400, 4)[0][np.arange(2000) // 5]
    assert jaxuq.discover(fitted(), retried, HELD_OUT) == []
    order = np.random.default_rng(0).permutation(2000)
    rows, held_out = (
        joined(familiar(1400, seed)[0], repeated(0, 600, 0))[order] for seed in (4, 1)
    )
    assert not any(x.is_flood for x in jaxuq.discover(fitted(), rows, held_out))


@pytest.mark.slow
def test_a_flood_hides_no_cluster_and_is_stopped_alone():
    rows, labels = traffic(1000, 2, new=[(NEW, 0.1)])
    rows = joined(rows, repeated(0, 1000, 3e-3))
    flood, crowd = jaxuq.discover(fitted(), rows, HELD_OUT)
    assert (flood.is_flood, crowd.is_flood) == (True, False)
    assert np.mean(labels[crowd.rows] == NEW) >= 0.7
    accepted = jaxuq.accept(jaxuq.adapt(fitted(), rows, HELD_OUT, flood), rows)
    assert not accepted[1000:].any()
    assert accepted[:1000][labels == 0].mean() > 0.9


@pytest.mark.slow
def test_a_rare_class_that_has_grown_is_no_cluster():
    """Its rows are all unfamiliar, since it was as rare in training."""
    rare, grown = ([x, *[(1 - x) / 3] * 3] for x in (0.014, 0.15))
    random = np.random.default_rng(0)
    for _ in range(3):
        sides = [random.choice(4, 1000, p=x) for x in (grown, rare)]
        classes, rows = np.concatenate(sides), np.arange(2000)
        points = np.float32(5 * np.eye(4)[classes] + random.normal(size=(2000, 4)))
        novelty = random.normal(-3 * (classes == 0))
        pool = scan.Pool(points, novelty, rows < 1000, classes, rows)
        assert scan.best_ball(pool, 99, random).p_value > 0.05
        as_new = pool._replace(classes=classes.clip(1))
        assert scan.best_ball(as_new, 99, random).p_value == 0.01


@pytest.mark.slow
def test_rows_that_come_in_runs_are_shuffled_in_runs():
    def runs(seed):
        random = np.random.default_rng(seed)
        rows, others = (
            familiar(100, seed)[0][np.arange(2000) // 20],
            familiar(2000, seed)[0],
        )
        others = others[random.permutation(2000)]
        return jax.tree.map(lambda x, y: 0.7 * x + 0.3 * y, rows, others)

    order, found = np.random.default_rng(0).permutation(2000), []
    for seed in range(8):
        rows, held_out = runs(10 + seed), runs(20 + seed)
        both = (jaxuq.discover(fitted(), rows, x) for x in (held_out, held_out[order]))
        found.append([*map(bool, both)])
    in_order, shuffled = np.sum(found, 0)
    assert in_order == 0
    assert shuffled >= 3  # By chance, under 1% of the time


def test_batches_give_the_clusters_of_one_array():
    rows, _ = traffic(2000, 2)
    (whole,) = jaxuq.discover(fitted(), rows, HELD_OUT)
    once = (rows[start:end] for start, end in [(0, 0), (0, 700), (700, 2000)])
    (found,) = jaxuq.discover(fitted(), once, HELD_OUT)
    np.testing.assert_array_equal(found.rows, whole.rows)
    np.testing.assert_array_equal(found.examples, whole.examples)


def test_padding_and_rows_that_are_not_finite_keep_their_numbers():
    rows, labels = traffic(2000, 2)
    rows.layers["a"][:200] = np.nan
    rows = dataclasses.replace(rows, mask=np.arange(2000) % 4 > 0)
    (found,) = jaxuq.discover(fitted(), rows, HELD_OUT)
    assert found.rows.min() >= 200
    assert (found.rows % 4 > 0).all()
    assert np.mean(labels[found.rows] == NEW) >= 0.7
    assert found.share == len(found.rows) / 1500


@pytest.mark.slow
def test_ten_times_the_traffic_takes_no_more_memory():
    def batches(count):  # The new class comes last.
        for seed in range(count):
            share = 0.5 * (seed >= 0.9 * count)
            yield traffic(2048, 10 + seed, new=[(NEW, share)])[0]

    peaks = []
    for count in (10, 100):
        tracemalloc.start()
        first, *_ = jaxuq.discover(fitted(), batches(count), HELD_OUT)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert np.mean(first.rows >= 0.9 * count * 2048) > 0.9
        assert first.share == pytest.approx(0.05, abs=0.015)
    assert peaks[1] < 1.3 * peaks[0]


def test_leave_one_out_values_are_those_of_exact_kernel_ridge_regression():
    random = np.random.default_rng(0)
    points = random.normal(size=(60, 5)).astype(np.float32)
    members = points[:, 0] > 1
    found = nystrom.basis(points, 0.2, 1e-5 * len(points))
    _, left_out = nystrom.smoother(found, points, 3)(members)
    kernel = np.exp(-found.sharpness * spatial.distance.cdist(points, points) ** 2)
    np.testing.assert_allclose(
        nystrom.kernel(points, points.T, found.sharpness), kernel, atol=1e-5
    )
    for row in range(5):
        rest = np.arange(60) != row
        weights = np.linalg.solve(kernel[rest][:, rest] + 3 * np.eye(59), members[rest])
        assert left_out[row] == pytest.approx(kernel[row, rest] @ weights, abs=2e-3)


def with_positions(rows):
    return jax.tree.map(lambda x: x.reshape(-1, 2, x.shape[1]), rows)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"traffic": HELD_OUT[:29]}, "`traffic` has 29 rows.*at least 30"),
        ({"traffic": []}, "`traffic` has 0 rows"),
        ({"held_out": HELD_OUT[:99]}, "`held_out` has 99 rows.*at least 100"),
        ({"traffic": np.zeros((50, 3))}, "Expected jaxuq.Activations"),
        ({"traffic": with_positions(HELD_OUT)}, "positions.*Pool them"),
        (
            {"traffic": Activations({"c": HELD_OUT.layers["a"]}, HELD_OUT.logits)},
            "Layer 'a' is missing",
        ),
        ({"false_alarm": 5}, "false_alarm"),
        ({"false_alarm": 1e-6}, "at least 0.001"),
    ],
)
def test_bad_arguments_get_a_message(change, message):
    arguments = {"traffic": HELD_OUT, "held_out": HELD_OUT} | change
    with pytest.raises(InputError, match=message):
        jaxuq.discover(fitted(), **arguments)


@pytest.mark.parametrize("function", [jaxuq.discover, jaxuq.adapt, jaxuq.nearest])
def test_a_method_with_no_space_is_refused(function):
    detector = jaxuq.fit(*familiar(100, 0), jaxuq.MaxSoftmax())
    with pytest.raises(InputError, match=r"MaxSoftmax has no space.*no `method`"):
        function(detector, HELD_OUT, HELD_OUT)


def test_training_rows_as_held_out_rows_are_warned_of():
    with pytest.warns(jaxuq.InputWarning, match="fitted on about 100%"):
        jaxuq.discover(fitted(), HELD_OUT[:200], familiar(3000, 0)[0][:500])


def stored(name):
    detector, random = jaxuq.load(DATA / name), np.random.default_rng(0)
    layers = {k: random.normal(size=(9, x)) for k, x in detector.layers.items()}
    rows = Activations(layers, random.normal(size=(9, detector._signature.classes)))
    return detector, rows, rows


def test_the_default_of_release_0_2_has_a_space_and_that_of_0_1_says_to_fit_again():
    found, _ = jaxuq.nearest(*stored("v3_default_labels.safetensors"))
    assert found[:, 0].tolist() == [*range(9)]
    with pytest.raises(InputError, match="Fit it again"):
        jaxuq.nearest(*stored("v2_default.safetensors"))
