import jax
import numpy as np
import pytest
from scipy import spatial

from jaxuq._numerics import knn


@pytest.mark.parametrize("k", [1, 7, 50])
def test_the_host_and_jax_agree_with_scipy_far_from_the_origin(k):
    points, queries = np.float32(300 + np.random.default_rng(0).normal(size=(2, 50, 4)))
    _, expected = spatial.KDTree(points).query(queries, range(1, k + 1))
    np.testing.assert_array_equal(knn.nearest_rows(queries, points, k), expected)

    @jax.jit
    def search(points, usable):
        return knn.search(knn.masked_bank(points, usable, k), k, queries, 16)

    spoilt = np.vstack([points, np.full((3, 4), np.nan, np.float32)])
    np.testing.assert_array_equal(search(spoilt, np.arange(53) < 50), expected)
