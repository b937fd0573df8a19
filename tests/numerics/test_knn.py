import jax
import numpy as np
import pytest
from scipy import spatial

from jaxuq._numerics import knn


@pytest.mark.parametrize("k", [1, 7, 50])
def test_the_host_and_jax_agree_with_scipy(k):
    points, queries = np.float32(np.random.default_rng(0).normal(size=(2, 50, 4)))
    _, expected = spatial.KDTree(points).query(queries, range(1, k + 1))
    np.testing.assert_array_equal(knn.nearest_rows(queries, points, k), expected)
    search = jax.jit(knn.nearest_usable, static_argnums=3)
    spoilt = np.vstack([points, queries[:3]])
    np.testing.assert_array_equal(
        search(queries, spoilt, np.arange(53) < 50, k), expected
    )
