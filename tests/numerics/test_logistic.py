import numpy as np
import pytest
from scipy import optimize, special
from sklearn.linear_model import LogisticRegression

from jaxuq._numerics import logistic
from jaxuq._numerics.newton import Prior

RANDOM = np.random.default_rng(0)
X, WEIGHTS = RANDOM.normal(size=(300, 3)), RANDOM.uniform(0.5, 2, 300)
Y = RANDOM.random(300) < special.expit(X @ [2, -1, 0.5])


def test_a_prior_at_zero_gives_scikit_learns_ridge():
    expected = LogisticRegression(C=0.5, fit_intercept=False, tol=1e-10)
    expected.fit(X, Y, WEIGHTS)
    prior = Prior(np.zeros(3), np.full(3, 2.0))
    for found in (
        logistic.binary(X, Y, WEIGHTS, prior),
        logistic.multinomial(np.stack([0 * X, X], 2), Y.astype(int), WEIGHTS, prior),
    ):
        np.testing.assert_allclose(found, expected.coef_[0], atol=1e-4)


@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.parametrize("y", [Y, X[:, 0] > 0, np.ones(300, bool)])
def test_any_prior_gives_scipys_minimum(y, nonnegative):
    prior = Prior(np.array([30.0, 0, 1]), np.array([0.1, 1, 4]), nonnegative)

    def loss(w):
        penalty = prior.precisions @ np.square(w - prior.mean) / 2
        return penalty - WEIGHTS @ special.log_expit(np.where(y, 1, -1) * (X @ w))

    bounds = [(0 if nonnegative else None, None)] * 3
    expected = optimize.minimize(loss, prior.mean, bounds=bounds, tol=1e-14).x
    found = logistic.binary(X, y, WEIGHTS, prior)
    np.testing.assert_allclose(found, expected, 1e-3, 1e-3)
