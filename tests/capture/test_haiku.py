"""Haiku's transformed functions."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from networks import (
    KEY,
    close,
    filled,
    init,
    normal,
)

import jaxuq
from jaxuq._core.types import InputError

X = normal(5, 4)


def dense(params, x):
    return x @ params["w"] + params["b"]


@pytest.mark.parametrize("wrap", [lambda f: f, hk.without_apply_rng])
def test_layers_have_haikus_names(wrap):
    model = wrap(hk.transform(lambda x: hk.nets.MLP([6, 5, 3])(x)))
    params = init(model, X)
    rows = jaxuq.capture(model, params)(X)
    assert set(rows.layers) == {
        "mlp/~/linear_0",
        "mlp/~/linear_1",
        "logits:input",
        "input",
    }
    close(rows.layers["mlp/~/linear_0"], dense(params["mlp/~/linear_0"], X))
    close(dense(params["mlp/~/linear_2"], rows.layers["logits:input"]), rows.logits)


def normalised(x, train=False, rate=0.0):
    x = hk.BatchNorm(False, False, 0.9, name="norm")(
        hk.Linear(6, name="hidden")(x), train
    )
    return hk.Linear(3)(hk.dropout(hk.next_rng_key(), rate, x))


@pytest.fixture(scope="module")
def stateful():
    model = hk.transform_with_state(normalised)
    params, state = filled(jax.eval_shape(lambda: model.init(KEY, X, True)))
    return model, (params, jax.tree.map(np.abs, state))


def test_state_is_used(stateful):
    params, state = stateful[1]
    mean, variance = (state[f"norm/~/{k}_ema"]["average"] for k in ("mean", "var"))
    expected = (dense(params["hidden"], X) - mean) / np.sqrt(variance + 1e-5)
    close(jaxuq.capture(*stateful)(X).layers["norm"], expected)


@pytest.mark.parametrize("flag", [{"train": True}, {"rate": 0.5}])
def test_training_mode_is_refused(stateful, flag):
    with pytest.raises(InputError, match="training mode"):
        jaxuq.capture(*stateful)(X, **flag)


def test_bad_input_names_the_fix(stateful):
    model, (params, _) = stateful
    with pytest.raises(InputError, match=r"\(params, state\)"):
        jaxuq.capture(model, params)
    with pytest.raises(InputError, match=r"hk\.transform itself"):
        jaxuq.capture(model.apply, params)


def test_a_layer_stack():
    def network(x):
        stack = hk.layer_stack(3)(lambda x: jnp.tanh(hk.Linear(4)(x)))
        return hk.Linear(3, name="head")(stack(x))

    model = hk.transform(network)
    params = init(model, X)
    layers, x = jaxuq.capture(model, params, layers="scan@*")(X).layers, X
    (stacked,) = (value for name, value in params.items() if name != "head")
    for i in range(3):
        x = np.tanh(x @ stacked["w"][i] + stacked["b"][i])
        close(layers[f"scan@{i}"], x)
