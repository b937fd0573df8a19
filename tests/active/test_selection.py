"""`select`, and the choice of unlike points behind it."""

import tracemalloc

import jax
import numpy as np
import pytest
from scipy.spatial import distance
from support import blobs, copied, curve

import jaxuq
from jaxuq._active import diversity

POOL, _ = blobs(5000, seed=1)


@pytest.fixture(scope="module")
def detector():
    return jaxuq.fit(*blobs(1200), jaxuq.Mahalanobis())


def joined(*parts):
    return jax.tree.map(lambda *xs: np.concatenate(xs), *parts)


@pytest.mark.parametrize("seed", range(3))
def test_lazy_cover_is_plain_greedy_facility_location(seed):
    points = np.random.default_rng(seed).normal(size=(80, 5))
    squared = distance.cdist(points, points, "sqeuclidean")
    weights, nearest, expected = np.arange(80, 0, -1), np.full(80, squared.mean()), []
    for _ in range(12):
        expected.append((np.minimum(nearest, squared) @ weights).argmin())
        nearest = np.minimum(nearest, squared[expected[-1]])
    np.testing.assert_array_equal(diversity.facility_location(points, 12), expected)


def test_distinct_points_on_paper():
    points = np.array([[0.0], [0.9], [1.8], [5], [2.5], [7]])
    np.testing.assert_array_equal(diversity.distinct(points, 1, 9), [0, 2, 3, 5])
    np.testing.assert_array_equal(diversity.distinct(points, 1, 2), [0, 2])


def test_the_picks_are_little_trusted(detector):
    picked = jaxuq.select(detector, POOL, 20)
    rank = np.argsort(np.argsort(jaxuq.score(detector, POOL)))
    assert len(set(picked)) == 20
    assert rank[picked].max() < 250


@pytest.mark.parametrize("jitter", [0, 0.05])
@pytest.mark.parametrize("first", [True, False])
def test_a_flood_of_near_copies_is_picked_once_at_most(detector, jitter, first):
    random = np.random.default_rng(0)
    flood = jax.tree.map(
        lambda x: x + 9 + jitter * random.normal(size=x.shape),
        POOL[np.zeros(3000, int)],
    )
    pool = joined(flood, POOL) if first else joined(POOL, flood)
    picked = jaxuq.select(detector, pool, 20)
    assert np.sum(jaxuq.score(detector, pool)[picked] < -500) == 1


@pytest.mark.parametrize("row", [0, 2048])
def test_a_wild_row_does_not_end_diversity(detector, row):
    pool = copied(joined(POOL, POOL[np.zeros(100, int)]))
    pool.layers["a"][5000:] += 9
    pool.layers["a"][row] = 1e7
    picked = jaxuq.select(detector, pool, 20)
    assert row in picked
    assert np.sum(picked >= 5000) == 1


def test_a_few_rows_past_a_whole_block_change_little():
    detector = jaxuq.fit(*blobs(1200, widths=(2,)), jaxuq.Mahalanobis())
    pool, _ = blobs(4098, 1, widths=(2,))
    rank = np.argsort(np.argsort(jaxuq.score(detector, pool)))
    assert rank[jaxuq.select(detector, pool, 20)].max() < 1000


def test_copies_fill_in_where_nothing_else_is_left(detector):
    picked = jaxuq.select(detector, POOL[np.arange(300) % 3], 10)
    assert len(set(picked)) == 10
    assert set(picked[:3] % 3) == {0, 1, 2}
    assert sorted(jaxuq.select(detector, POOL[:40], 40)) == list(range(40))
    assert list(jaxuq.select(detector, POOL[:1], 1)) == [0]


def test_batches_change_nothing(detector):
    def batches(size):
        return (POOL[i : i + size] for i in range(0, 5000, size))

    def refilled():
        buffer = copied(POOL[:250])
        for batch in batches(250):
            jax.tree.map(np.copyto, buffer, batch)
            yield buffer

    expected = jaxuq.select(detector, POOL, 30)
    for pool in (refilled, batches(7), list(batches(3000)), lambda: batches(2048)):
        np.testing.assert_array_equal(jaxuq.select(detector, pool, 30), expected)


def test_memory_does_not_follow_the_pool(detector):
    def peak(batches):
        tracemalloc.start()
        jaxuq.select(detector, (blobs(4096, seed)[0] for seed in range(batches)), 20)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(40) < 1.25 * peak(4)


@pytest.mark.filterwarnings("ignore::jaxuq._core.types.FewRowsWarning")
def test_a_class_and_a_region_that_the_few_labels_lack():
    rows, labels = blobs(1200, widths=(128,), noise=0.5)
    few = np.flatnonzero(labels != 2)[:16]
    method = jaxuq.LatentSubspaces(rare_classes="reject")
    pool = np.flatnonzero((labels != 2) | (np.arange(1200) < 60))
    rows.logits[:, 2] = -9  # A network never predicts a class that it has not seen.
    picked = jaxuq.select(jaxuq.fit(rows[few], labels[few], method), rows[pool], 5)
    assert 2 in labels[pool][picked]

    detector = jaxuq.fit(*curve(16, widths=(128,)), jaxuq.LatentRegression())
    pool = joined(curve(980, 1, widths=(128,))[0], curve(20, 2, 6, (128,))[0])
    assert jaxuq.select(detector, pool, 5).max() >= 980


def test_logits_alone_will_do():
    rows, labels = blobs()
    bare = jaxuq.Activations({}, rows.logits)
    detector = jaxuq.fit(bare, labels, jaxuq.Margin())
    scores = np.asarray(jaxuq.score(detector, bare))
    assert scores[jaxuq.select(detector, bare, 3)].max() < np.median(scores)


def test_bad_input_is_named(detector):
    holed = copied(POOL)
    holed.layers["b"][4100, 0] = np.nan
    for pool, k, message in [
        (holed, 5, "Layer 'b' .* row 4100"),
        (POOL[:4], 5, "the pool's 4 rows"),
        ([], 5, "the pool's 0 rows"),
        (POOL, 0, "from 1 to 4096"),
        (POOL, 5000, "from 1 to 4096"),
        (POOL, 0.1, "whole number"),
        (POOL.logits, 5, "Expected jaxuq.Activations"),
        ([(POOL, None)], 5, "Expected jaxuq.Activations"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxuq.select(detector, pool, k)


@pytest.mark.parametrize("mask", [-np.inf, -1e9])
def test_masked_logits_alone_are_like_any_low_ones(mask):
    def rows(low):
        logits = POOL.logits.copy()
        logits[::2, 2] = low(logits[::2, :2].min(1))
        return jaxuq.Activations({}, logits)

    detector = jaxuq.fit(rows(np.array), POOL.logits.argmax(1), jaxuq.Energy())
    picked = jaxuq.select(detector, rows(lambda _: mask), 20)
    energy = jaxuq.score(detector, rows(lambda _: mask))
    assert len(set(picked)) == 20
    assert energy[picked].max() < np.quantile(energy, 0.2)
    np.testing.assert_array_equal(
        picked, jaxuq.select(detector, rows(lambda _: -1e30), 20)
    )


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_logit_picks_rows_near_zero_of_both_signs(shape):
    z = np.random.default_rng(0).normal(0, 5, 2000).astype(np.float32)
    rows = jaxuq.Activations({}, z.reshape(shape))
    picked = z[jaxuq.select(jaxuq.fit(rows, z > 0, jaxuq.MaxSoftmax()), rows, 10)]
    assert -2 < picked.min() < 0 < picked.max() < 2


@pytest.mark.parametrize(("scale", "offset"), [(2.0**-20, 0), (2.0**20, 0), (1, 1024)])
def test_the_units_of_a_layer_change_no_pick(scale, offset):
    def picked(scale, offset):
        layers = {k: np.round(64 * x) / 64 for k, x in POOL.layers.items()}
        rows = jaxuq.Activations(
            layers | {"a": layers["a"] * scale + offset}, POOL.logits
        )
        detector = jaxuq.fit(rows, rows.logits.argmax(1), jaxuq.Margin())
        return jaxuq.select(detector, rows, 20)

    np.testing.assert_array_equal(picked(scale, offset), picked(1, 0))
