import functools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxuq

WEIGHTS = np.random.default_rng(0).normal(size=(5, 8, 3)).astype(np.float32)
INPUTS = np.random.default_rng(1).normal(size=(25, 8)).astype(np.float32)


def thinned(weights, x, key):
    return (x * jax.random.bernoulli(key, 0.7, x.shape)) @ weights


def compiled(function, *args):
    """`function(*args)` as one program, where a new shape would compile each step."""
    return jax.device_get(jax.jit(lambda: function(*args))())


def check(votes, logits):
    counts = (logits.argmax(2)[..., None] == np.arange(3)).sum(0)
    np.testing.assert_array_equal(votes.counts, counts)
    np.testing.assert_array_equal(votes.prediction, counts.argmax(1))
    np.testing.assert_allclose(votes.confidence, counts.max(1) / len(logits), rtol=1e-6)
    np.testing.assert_allclose(
        votes.probabilities, special.softmax(logits, 2).mean(0), atol=1e-6
    )
    assert 0 < votes.confidence.min() < 1


class AgainstLoops(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_mc_dropout(self):
        key = jax.random.key(0)
        run = self.variant(lambda w, x: jaxuq.mc_dropout(thinned, w, x, key, passes=6))
        masks = [jax.random.bernoulli(k, 0.7, (1, 8)) for k in jax.random.split(key, 6)]
        check(run(WEIGHTS[0], INPUTS), (INPUTS * np.array(masks)) @ WEIGHTS[0])

    @chex.variants(with_jit=True, without_jit=True)
    def test_ensemble(self):
        run = self.variant(lambda w, x: jaxuq.ensemble(lambda w, x: x @ w, w, x))
        check(run(WEIGHTS, INPUTS), INPUTS @ WEIGHTS)


@pytest.mark.parametrize(
    ("votes", "passes", "accepted"),
    [
        (99, 100, False),
        (100, 100, True),
        (9, 10, False),
        (10, 10, True),
        (199, 200, True),
    ],
)
def test_acceptance_compares_whole_counts(votes, passes, accepted):
    counts = jnp.array([[votes, passes - votes]])
    assert jaxuq.Votes(counts, counts / passes, jnp.int32(passes)).accepted == accepted


def test_a_row_of_nan_is_rejected_and_no_rows_are_fine():
    inputs = np.where(np.arange(25)[:, None] == 3, np.nan, INPUTS)
    votes = jaxuq.mc_dropout(thinned, WEIGHTS[0], inputs, jax.random.key(0), passes=6)
    np.testing.assert_array_equal(
        votes.counts.sum(1), np.where(np.arange(25) == 3, 0, 6)
    )
    assert not votes.accepted[3]
    chex.assert_tree_all_finite(votes)
    assert jaxuq.mc_dropout(
        thinned, WEIGHTS[0], inputs[:0], jax.random.key(0)
    ).counts.shape == (0, 3)


def test_members_differ_and_do_not_depend_on_their_number():
    few, many = (
        jaxuq.init_ensemble(jax.random.normal, jax.random.key(0), n) for n in (2, 5)
    )
    np.testing.assert_array_equal(few, many[:2])
    assert len(np.unique(many)) == 5


def test_dropout_left_off_is_pointed_out():
    with pytest.warns(jaxuq.InputWarning, match="do not depend on the key"):
        jaxuq.mc_dropout(lambda w, x, key: x @ w, WEIGHTS[0], INPUTS, jax.random.key(0))


def linear(weights, x):
    return x @ weights


def check_by_sign(votes, z):
    np.testing.assert_array_equal(votes.counts.T, [(z <= 0).sum(0), (z > 0).sum(0)])
    np.testing.assert_allclose(
        votes.probabilities[:, 1], special.expit(z).mean(0), 1e-5
    )


@pytest.mark.parametrize("rows", [1, 8, 25])  # Eight is also the inputs' width.
@pytest.mark.parametrize("shaped", [jnp.asarray, jnp.ravel])
def test_one_logit_votes_by_its_sign(shaped, rows):
    weights, x, key = WEIGHTS[..., :1], INPUTS[:rows], jax.random.key(0)
    votes = compiled(jaxuq.ensemble, lambda w, x: shaped(x @ w), weights, x)
    check_by_sign(votes, (x @ weights)[..., 0])
    masks = [jax.random.bernoulli(k, 0.7, (1, 8)) for k in jax.random.split(key, 6)]
    votes = compiled(
        jaxuq.mc_dropout, lambda *a: shaped(thinned(*a)), weights[0], x, key, 6
    )
    check_by_sign(votes, (x * np.array(masks)) @ weights[0, :, 0])


@pytest.mark.parametrize("classes", [1, 3])
def test_a_squeezed_output_changes_nothing(classes):
    found, expected = (
        jaxuq.mc_dropout(apply, WEIGHTS[0, :, :classes], INPUTS, jax.random.key(0), 6)
        for apply in (lambda *a: thinned(*a).squeeze(), thinned)
    )
    chex.assert_trees_all_close(found, expected)


@pytest.mark.parametrize(("width", "classes"), [(8, 3), (3, 3), (8, 1)])
def test_under_vmap_a_lone_row_keeps_its_classes(width, classes):
    run = functools.partial(jaxuq.ensemble, linear, WEIGHTS[:, :width, :classes])
    x = INPUTS[:, :width]
    np.testing.assert_array_equal(compiled(jax.vmap(run), x).counts, run(x).counts)


def test_one_logit_for_rows_on_the_second_axis():
    votes = jaxuq.ensemble(lambda w, x: w @ x, WEIGHTS[..., 0], INPUTS.T)
    check_by_sign(votes, WEIGHTS[..., 0] @ INPUTS.T)


@pytest.mark.parametrize("mask", [-np.inf, -1e9])
def test_a_masked_class_gets_no_vote(mask):
    votes = jaxuq.ensemble(lambda w, x: (x @ w).at[:, 1].set(mask), WEIGHTS, INPUTS)
    check(votes, np.where(np.arange(3) == 1, -np.inf, INPUTS @ WEIGHTS))


def test_float64_logits_are_not_rounded():
    with jax.enable_x64():
        run = jax.jit(functools.partial(jaxuq.ensemble, lambda w, x: x @ w + 1e9))
        votes = jax.device_get(run(WEIGHTS, np.float64(INPUTS)))
        check(votes, INPUTS @ WEIGHTS)


def test_log_probabilities_work_and_probabilities_are_pointed_out():
    votes = jaxuq.ensemble(lambda w, x: jax.nn.log_softmax(x @ w), WEIGHTS, INPUTS)
    check(votes, INPUTS @ WEIGHTS)
    with pytest.warns(jaxuq.InputWarning, match="gives probabilities"):
        found = jaxuq.ensemble(lambda w, x: jax.nn.softmax(x @ w), WEIGHTS, INPUTS)
    np.testing.assert_array_equal(found.counts, votes.counts)


@pytest.mark.parametrize(
    ("apply", "params", "message"),
    [
        (lambda w, x: jax.nn.sigmoid(x @ w[:, 0]), WEIGHTS, "before the sigmoid"),
        (lambda w, x: (x @ w).argmax(1), WEIGHTS, "logits, not classes"),
        (lambda w, x: (x @ w, {}), WEIGHTS, "not a tuple"),
        (lambda w, x: x.reshape(25, 8) @ w[:, 0], WEIGHTS, "rows or classes"),
        (linear, [WEIGHTS[0], WEIGHTS[0, 0]], "Stack the members"),
    ],
)
def test_what_cannot_vote_is_refused(apply, params, message):
    with pytest.raises(ValueError, match=message):
        jaxuq.ensemble(apply, params, INPUTS)


def test_an_equinox_ensemble():
    def init(key):
        return eqx.nn.MLP(8, 3, 16, 1, key=key)

    key = jax.random.key(0)
    keys = jax.random.split(key, 5)
    expected = np.array([jax.vmap(init(k))(INPUTS) for k in keys])
    for members in eqx.filter_vmap(init)(keys), jaxuq.init_ensemble(init, key, 5):
        for run in jaxuq.ensemble, eqx.filter_jit(jaxuq.ensemble):
            check(run(lambda model, x: jax.vmap(model)(x), members, INPUTS), expected)
