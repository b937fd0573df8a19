"""MC-dropout and ensembles on models with batch normalisation and dropout."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import softmax

import jaxuq

KEY = jax.random.key(0)
WIDTH, CLASSES = 16, 3
X = np.random.default_rng(0).normal(size=(25, 4)).astype(np.float32)
MEAN = np.linspace(-1, 1, WIDTH, dtype=np.float32)
VAR = np.linspace(0.5, 2, WIDTH, dtype=np.float32)


class Network(NamedTuple):
    """Linear, batch norm, relu, dropout, linear. Neither linear layer has a bias."""

    init: Callable  # key -> params, with running statistics MEAN and VAR
    sample: Callable  # (params, x, key) -> logits, with dropout on
    apply: Callable  # (params, x) -> logits, with dropout off
    arrays: Callable  # params -> both kernels, the running mean and variance


def linen_network(rate):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, dropout=False):
            x = nn.BatchNorm(True, name="norm")(nn.Dense(WIDTH, False)(x))
            return nn.Dense(CLASSES, False)(nn.Dropout(rate)(nn.relu(x), not dropout))

    def init(key):
        statistics = {"norm": {"mean": MEAN.copy(), "var": VAR.copy()}}
        return {**Model().init(key, X), "batch_stats": statistics}

    def sample(variables, x, key):
        return Model().apply(variables, x, dropout=True, rngs={"dropout": key})

    def arrays(variables):
        kernels = [variables["params"][f"Dense_{i}"]["kernel"] for i in range(2)]
        norm = variables["batch_stats"]["norm"]
        return *kernels, norm["mean"], norm["var"]

    return Network(init, sample, Model().apply, arrays)


def nnx_network(rate):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.hidden = nnx.Linear(4, WIDTH, use_bias=False, rngs=rngs)
            self.norm = nnx.BatchNorm(WIDTH, rngs=rngs)
            self.drop = nnx.Dropout(rate, rngs=rngs)
            self.head = nnx.Linear(WIDTH, CLASSES, use_bias=False, rngs=rngs)

        def __call__(self, x):
            return self.head(self.drop(nnx.relu(self.norm(self.hidden(x)))))

    def init(key):
        model = Model(nnx.Rngs(key))
        model.norm.mean[...], model.norm.var[...] = MEAN, VAR
        return model

    def sample(model, x, key):
        model = nnx.clone(model)
        model.set_attributes(deterministic=False, use_running_average=True)
        nnx.reseed(model, default=key)
        return model(x)

    def apply(model, x):
        return nnx.view(model, deterministic=True, use_running_average=True)(x)

    def arrays(m):
        return [
            v[...] for v in (m.hidden.kernel, m.head.kernel, m.norm.mean, m.norm.var)
        ]

    return Network(init, sample, apply, arrays)


def equinox_network(rate):
    def make(key):
        first, second = jax.random.split(key)
        return eqx.nn.Sequential(
            [
                eqx.nn.Linear(4, WIDTH, use_bias=False, key=first),
                eqx.nn.BatchNorm(WIDTH, "batch", mode="ema"),
                eqx.nn.Lambda(jax.nn.relu),
                eqx.nn.Dropout(rate),
                eqx.nn.Linear(WIDTH, CLASSES, use_bias=False, key=second),
            ]
        )

    static = eqx.filter(eqx.nn.make_with_state(make)(KEY), eqx.is_array, inverse=True)

    def init(key):
        model, state = eqx.nn.make_with_state(make)(key)
        state = state.set(model[1].ema_state_index, (MEAN, VAR))
        return eqx.filter((model, state), eqx.is_array)

    def is_norm(node):
        return isinstance(node, eqx.nn.BatchNorm)

    def sample(params, x, key):
        model, state = eqx.combine(params, static)
        model = jax.tree.map(
            lambda m: eqx.nn.inference_mode(m) if is_norm(m) else m,
            model,
            is_leaf=is_norm,
        )
        return jax.vmap(lambda row: model(row, state, key=key)[0])(x)

    def apply(params, x):
        model, state = eqx.combine(params, static)
        return jax.vmap(lambda row: eqx.nn.inference_mode(model)(row, state)[0])(x)

    def arrays(params):
        model, state = params
        return (
            model[0].weight.T,
            model[4].weight.T,
            *state.get(model[1].ema_state_index),
        )

    return Network(init, sample, apply, arrays)


@pytest.fixture(params=[linen_network, nnx_network, equinox_network])
def make_network(request):
    return request.param


def inference_logits(first, second, mean, var):
    first, second = np.asarray(first), np.asarray(second)
    return np.maximum((X @ first - mean) / np.sqrt(var + 1e-5), 0) @ second


def test_mc_dropout_uses_the_running_statistics_and_leaves_them(make_network):
    network = make_network(rate=0.0)
    params = network.init(KEY)
    with pytest.warns(jaxuq.InputWarning, match="do not depend on the key"):
        votes = jaxuq.mc_dropout(network.sample, params, X, KEY, passes=3)
    first, second, mean, var = network.arrays(params)
    expected = softmax(inference_logits(first, second, MEAN, VAR), axis=1)
    np.testing.assert_allclose(votes.probabilities, expected, atol=1e-5)
    np.testing.assert_array_equal((mean, var), (MEAN, VAR))


def test_passes_differ_and_rows_are_independent(make_network):
    network = make_network(rate=0.5)
    params = network.init(KEY)

    @jax.jit
    def vote(x):
        return jaxuq.mc_dropout(network.sample, params, x, KEY, passes=40)

    votes = jax.device_get(vote(X))
    np.testing.assert_array_equal(votes.counts.sum(1), 40)
    assert (votes.confidence < 1).any()

    rows = np.array([1, 4])
    moved = jax.device_get(vote(np.vstack([100 * X[2:], X[rows]])))
    np.testing.assert_array_equal(moved.counts[-2:], votes.counts[rows])
    np.testing.assert_allclose(
        moved.probabilities[-2:], votes.probabilities[rows], atol=1e-6
    )


def test_ensemble_equals_a_loop_over_members(make_network):
    network = make_network(rate=0.5)
    stacked = jaxuq.init_ensemble(network.init, KEY, members=5)
    votes = jaxuq.ensemble(network.apply, stacked, X)
    members = [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(5)]
    logits = np.stack([inference_logits(*network.arrays(m)) for m in members])
    assert not np.allclose(logits[0], logits[1])
    counts = np.eye(CLASSES, dtype=int)[logits.argmax(-1)].sum(0)
    np.testing.assert_array_equal(votes.counts, counts)
    expected = softmax(logits, axis=-1).mean(0)
    np.testing.assert_allclose(votes.probabilities, expected, atol=1e-5)
