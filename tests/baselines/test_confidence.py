import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from scipy import special

import jaxuq


def reference(probs, eps=2.0**-126):
    """The definition, in float64."""
    probs = np.sort(np.asarray(probs, np.float64), 1)
    n, scale = probs.shape[1], -np.log2(eps)
    c = np.log2(n - 1) - np.log2(n) - np.log2(np.maximum(probs[:, :-1].sum(1), eps))
    u = -np.log2(n) - np.log2(np.maximum(probs[:, 0], eps)) - c
    return np.stack([c / scale, (2 ** (u / scale) - 1) / (2 ** (u / scale) + 1)], 1)


class AgainstFloat64(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(0.1, 3, 20, 200)
    def test_both_forms(self, scale):
        logits = np.random.default_rng(0).normal(0, scale, (300, 10)).astype(np.float32)
        probs = special.softmax(logits.astype(np.float64), 1)
        from_logits = self.variant(jaxuq.confidence_uncertainty_from_logits)(logits)
        from_probs = self.variant(jaxuq.confidence_uncertainty)(
            probs.astype(np.float32)
        )
        np.testing.assert_allclose(from_logits, reference(probs), atol=1e-5)
        np.testing.assert_allclose(from_probs, reference(probs), atol=1e-5)
        assert from_logits[:, 1].max() <= 1 / 3


def test_by_hand():
    found = jaxuq.confidence_uncertainty([[0.7, 0.2, 0.1], [1 / 3] * 3], eps=0.5**8)
    odds = 1.5 ** (1 / 8)
    expected = [[np.log2(20 / 9) / 8, (odds - 1) / (odds + 1)], [0, 0]]
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert jaxuq.confidence_uncertainty([[0.9, 0.1]])[0, 1] == pytest.approx(
        0, abs=1e-7
    )


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
def test_one_hot_rows_in_any_precision(dtype):
    probs = jnp.array([[1, 0, 0], [0.5, 0.25, 0.25]], dtype)
    expected = reference(probs, float(jnp.finfo(dtype).tiny))
    np.testing.assert_allclose(jaxuq.confidence_uncertainty(probs), expected, atol=1e-5)
    logits = jnp.array([[6e4, -6e4, -jnp.inf]], dtype)
    found = jaxuq.confidence_uncertainty_from_logits(logits)
    np.testing.assert_allclose(found, expected[:1], atol=1e-5)
    chex.assert_tree_all_finite(
        jax.grad(lambda p: jaxuq.confidence_uncertainty(p).sum())(probs)
    )


@pytest.mark.parametrize(
    "row", [[2, 1, 0], [1.2, -0.2, 0], [0.2, 0.2, 0.2], [np.nan, 1, 0]]
)
def test_rows_that_are_not_probabilities(row):
    with pytest.raises(ValueError, match=r"Row 1.*not probabilities.*from_logits"):
        jaxuq.confidence_uncertainty(np.array([[0.5, 0.5, 0], row]))


def test_other_bad_input():
    with pytest.raises(ValueError, match="at least two classes"):
        jaxuq.confidence_uncertainty(np.ones((3, 1)))
    with pytest.raises(ValueError, match="`eps`"):
        jaxuq.confidence_uncertainty([[0.5, 0.5]], eps=0)
    with pytest.raises(ValueError, match=r"Row 0.*no softmax"):
        jaxuq.confidence_uncertainty_from_logits([[np.nan, 0]])


def test_one_logit_is_a_binary_classifier():
    z = np.float32([[-3], [0], [0.5], [40]])
    expected = reference(special.expit(np.hstack([-z, z], dtype=np.float64)))
    found = jaxuq.confidence_uncertainty_from_logits(z)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.warns(
        jaxuq.InputWarning, match=r"one row of 4 classes.*logits\[:, None\]"
    ):
        jaxuq.confidence_uncertainty_from_logits(z[:, 0])


@pytest.mark.parametrize("dtype", ["<f8", ">f8"])
def test_float64_is_not_rounded_first(dtype):
    logits = np.random.default_rng(0).normal(0, 3, (20, 4))
    found = jaxuq.confidence_uncertainty_from_logits((logits + 1e9).astype(dtype))
    np.testing.assert_allclose(found, reference(special.softmax(logits, 1)), atol=1e-6)
    probs = np.array([[1, 1e-60, 1e-90], [1, 0, 0]], dtype)
    found = jaxuq.confidence_uncertainty(probs, eps=1e-300)
    np.testing.assert_allclose(found, reference(probs, 1e-300), atol=1e-6)


def test_probabilities_given_as_logits_are_pointed_out():
    with pytest.warns(jaxuq.InputWarning, match="looks like probabilities"):
        jaxuq.confidence_uncertainty_from_logits([[0.7, 0.2, 0.1]])
