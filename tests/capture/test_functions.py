"""Plain functions, whose layers are found in the program, and `tap`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from networks import (
    close,
    init,
    names,
    normal,
)

import jaxuq
from jaxuq._core.types import InputError

X = normal(5, 4)
MLP = [{"w": normal(a, b), "b": normal(b)} for a, b in [(4, 6), (6, 5), (5, 7), (7, 3)]]


def perceptron(params, x, product=lambda x, w: x @ w):
    for layer in params[:-1]:
        x = jax.nn.gelu(product(x, layer["w"]) + layer["b"])
    return product(x, params[-1]["w"]) + params[-1]["b"]


def by_column(params, x):
    return perceptron(params, x, lambda x, w: w.T @ x)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(
    "apply", [perceptron, jax.jit(perceptron), jax.vmap(by_column, (None, 0))]
)
def test_layers_are_named_after_weights_and_taken_after_the_activation(apply, rows):
    x = X[:rows]
    assert list(jaxuq.list_layers(apply, MLP, inputs=x)) == ["0/w", "1/w", "2/w", "3/w"]
    found = jaxuq.capture(apply, MLP)(x)
    assert set(found.layers) == {"0/w", "1/w", "2/w", "logits:input", "input"}
    for i, layer in enumerate(MLP[:-1]):
        x = np.asarray(jax.nn.gelu(x @ layer["w"] + layer["b"]))
        close(found.layers[f"{i}/w"], x)
    close(found.layers["logits:input"], x)
    close(found.logits, x @ MLP[-1]["w"] + MLP[-1]["b"])


def test_a_function_may_close_over_its_weights():
    layers = jaxuq.capture(lambda x: perceptron(MLP, x))(X).layers
    assert set(layers) == {"dot#0", "dot#1", "dot#2", "logits:input", "input"}
    close(layers["dot#1"], jaxuq.capture(perceptron, MLP)(X).layers["1/w"])


def test_a_transformers_default_is_its_residual_stream():
    def stream(params, tokens):
        h, real = params["words"][tokens], (tokens != 0)[:, None, None, :]
        for p in params["blocks"]:
            x = jax.nn.standardize(h)
            q, k, v = ((x @ p[name]).reshape(*x.shape[:2], 2, 2) for name in "qkv")
            mixed = jax.nn.dot_product_attention(q, k, v, mask=real)
            yield (h := h + mixed.reshape(h.shape) @ p["out"])
            yield (h := h + jax.nn.gelu(jax.nn.standardize(h) @ p["up"]) @ p["down"])

    def apply(params, tokens):
        return [*stream(params, tokens)][-1][:, 0] @ params["head"]

    block = dict.fromkeys(["q", "k", "v", "out"], normal(4, 4) / 2)
    block |= {"up": normal(4, 8), "down": normal(8, 4) / 3}
    params = {"words": normal(9, 4), "blocks": [block] * 3, "head": normal(4, 3)}
    tokens = np.array([[1, 2, 3, 0], [4, 5, 6, 7]])
    layers = jaxuq.capture(apply, params, mask=lambda t: t != 0)(tokens).layers
    states = jax.jit(lambda: list(stream(params, tokens)))()
    expected = {
        f"blocks/{i}/down": states[2 * i + 1].mean(1, where=tokens[..., None] != 0)
        for i in range(3)
    }
    jax.tree.map(close, layers, {**expected, "logits:input": states[-1][:, 0]})
    assert next(iter(jaxuq.list_layers(apply, params, inputs=tokens))) == "words"


def test_channels_are_where_the_convolution_put_them():
    def apply(params, x):
        maps = jax.nn.relu(jax.lax.conv(x, params["conv"], (1, 1), "SAME"))
        return maps.reshape(len(x), -1) @ params["head"]

    params, x = {"conv": normal(4, 4, 1, 1), "head": normal(64, 3)}, normal(4, 4, 4, 4)
    layers = jaxuq.capture(apply, params)(x).layers
    maps = np.maximum(np.einsum("nchw,oc->nohw", x, params["conv"][..., 0, 0]), 0)
    close(layers["conv"], maps.mean((2, 3)))
    close(layers["logits:input"], maps.reshape(4, 64))


def marked(params, x):
    def step(x, w):
        return jaxuq.tap("step", jnp.tanh(x @ w)), None

    x = jax.jit(jax.vmap(lambda row: jaxuq.tap("doubled", 2 * row)))(x)
    return jax.lax.scan(step, x, params)[0] @ params[0]


def test_tap_names_a_layer_anywhere():
    w = normal(2, 4, 4)
    logits = marked(w, X)  # Leaves traces without taps in the cache.
    rows = jaxuq.capture(marked, w, layers=["doubled", "step@*"])(X)
    close(rows.layers["doubled"], 2 * X)
    close(rows.layers["step@0"], np.tanh(2 * X @ w[0]))
    close(rows.layers["step@1"] @ w[0], logits)
    assert names(jaxuq.capture(marked, w), X) == {
        "step@0",
        "step@1",
        "logits:input",
        "input",
    }


def test_tap_in_a_module_adds_to_the_default():
    model = nn.Sequential([nn.Dense(6), lambda x: jaxuq.tap("x2", 2 * x), nn.Dense(3)])
    layers = jaxuq.capture(model, init(model, X))(X).layers
    close(layers["x2"], 2 * layers["layers_0"])


def test_tap_leaves_no_trace_outside_a_capture():
    assert jaxuq.tap("x", X) is X
    jaxuq.capture(marked, normal(2, 4, 4))(X)
    assert "tap" not in str(jax.make_jaxpr(marked)(normal(2, 4, 4), X))


@pytest.mark.parametrize("arguments", [(X, "x"), ("", X), ("x:input", X)])
def test_tap_needs_a_name(arguments):
    with pytest.raises(InputError, match="name first"):
        jaxuq.tap(*arguments)
