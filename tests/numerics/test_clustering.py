import numpy as np
from scipy.spatial.distance import cdist

from jaxuq._numerics import clustering


def test_a_cover_reaches_a_small_cluster_and_knows_each_rows_nearest():
    rows = np.random.default_rng(0).normal(size=(3000, 4))
    rows[:5] += 100
    chosen, cells = clustering.cover(rows, 20)
    assert len(set(chosen)) == 20
    assert chosen.min() < 5
    np.testing.assert_array_equal(cells, cdist(rows, rows[chosen]).argmin(1))


def test_a_cover_of_copies_draws_each_row_once():
    chosen, _ = clustering.cover(np.ones((10, 2)), 10)
    assert sorted(chosen) == [*range(10)]
