"""Operations that hide a layer, or seem to be one, are read by what they compute."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas
from networks import close, names, normal
from support import ROOT

import jaxuq

X, TOKENS = normal(7, 4), normal(5, 6, 4)
W = {"a": normal(4, 6) / 2, "b": normal(6, 5) / 2, "head": normal(5, 3)}
A = np.abs(normal(7, 7)) / 7
PROPAGATIONS = {
    "once": lambda a, h, w: a @ (h @ w),
    "twice": lambda a, h, w: jax.nn.log_softmax(a @ (a @ (h @ w + 1))),
    "transposed": lambda a, h, w: ((h @ w).T @ a.T).T,
    "with a loop": lambda a, h, w: a @ (h @ w) + h @ w,
    "attention": lambda a, h, w: jax.nn.softmax(a * (h @ w @ w[0])) @ (h @ w),
}


@pytest.mark.parametrize("form", PROPAGATIONS)
def test_a_dense_graph_convolution_reads_the_nodes_features(form):
    def apply(w, x, a):
        return PROPAGATIONS[form](a, jnp.tanh(a @ (x @ w["a"]) @ w["b"]), w["head"])

    expected = np.tanh(A @ X @ W["a"] @ W["b"])
    close(jaxuq.capture(apply, W)(X, A).layers["logits:input"], expected)


def test_so_does_one_whose_adjacency_is_fixed():
    forward = jaxuq.capture(
        lambda w, x: A @ (jnp.tanh(x @ w["a"] @ w["b"]) @ w["head"]), W
    )
    with pytest.warns(jaxuq.InputWarning, match="on no other number"):
        close(forward(X).layers["logits:input"], np.tanh(X @ W["a"] @ W["b"]))


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))
IDENTITIES = {
    "stop_gradient": jax.lax.stop_gradient,
    "barrier": lambda x: jax.lax.optimization_barrier((2 * TOKENS, x))[1],
    "name": lambda x: checkpoint_name(x, "logits"),
    "device_put": jax.device_put,
    "custom_vjp": reversed_gradient,
    "reshard": lambda x: jax.sharding.reshard(x, jax.P("devices")),
}


@pytest.mark.parametrize("name", IDENTITIES)
def test_an_identity_between_logits_and_their_mean_changes_nothing(name):
    def apply(w, x):
        return IDENTITIES[name](jnp.tanh(x @ w["a"] @ w["b"]) @ w["head"]).mean(1)

    explicit = (jax.sharding.AxisType.Explicit,)
    mesh = jax.make_mesh((1,), ("devices",), explicit, devices=jax.devices()[:1])
    with jax.set_mesh(mesh if name == "reshard" else None):
        found = jaxuq.capture(apply, W)(TOKENS).layers["logits:input"]
    close(np.asarray(found), np.tanh(TOKENS @ W["a"] @ W["b"]).mean(1))


def with_custom_gradient(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *x: jax.vjp(function, *x), lambda pull, g: pull(g))
    return wrapped


def in_a_kernel(x, w):
    def kernel(x, w, result):
        result[...] = x[...] @ w[...]

    shape = jax.ShapeDtypeStruct((len(x), w.shape[1]), x.dtype)
    return pallas.pallas_call(kernel, shape, interpret=True)(x, w)


PRODUCTS = {
    "custom_vjp": with_custom_gradient(jnp.dot),
    "pallas_call": in_a_kernel,
    "composite": jax.lax.composite(lambda x, w: x @ w, "test.dense"),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_inside_another_operation_is_a_layer(name):
    def apply(w, x):
        for key in "ab":
            x = jnp.tanh(PRODUCTS[name](x, w[key]))
        return x @ w["head"]

    rows = jaxuq.capture(apply, W)(X)
    assert set(rows.layers) == {"a", "b", "logits:input", "input"}
    close(rows.layers["a"], np.tanh(X @ W["a"]))


def experts(w, x):
    """One expert for each row, with the rows sorted by expert and put back."""
    chosen = (x @ w["router"]).argmax(1)
    order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=3)
    hidden = jnp.tanh(jax.lax.ragged_dot(x[order], w["up"], sizes))
    return x + jax.lax.ragged_dot(hidden, w["down"], sizes)[jnp.argsort(order)]


def test_experts_are_read_once_their_rows_are_back_in_order():
    block = {"router": normal(4, 3), "up": normal(3, 4, 6), "down": normal(3, 6, 4) / 2}
    weights = {"blocks": [block, dict(block)], "head": normal(4, 3)}

    def apply(w, x):
        return experts(w["blocks"][1], experts(w["blocks"][0], x)) @ w["head"]

    chosen = (X @ block["router"]).argmax(1)
    hidden = np.tanh(np.einsum("ni,nij->nj", X, block["up"][chosen]))
    expected = X + np.einsum("nj,nji->ni", hidden, block["down"][chosen])
    assert (np.diff(chosen) < 0).any()
    rows = jaxuq.capture(apply, weights)(X)
    assert {"blocks/0/down", "blocks/1/down"} < set(rows.layers)
    close(rows.layers["blocks/0/down"], expected)
    with pytest.raises(jaxuq.InputError, match="a row for each input"):
        names(jaxuq.capture(apply, weights, layers="blocks/0/down:input"), X)


def block(w, x):
    return jnp.tanh(jnp.tanh(x @ w) @ w)


def over_time(w, x):
    def step(h, x):
        return (jnp.tanh(x + h @ w),) * 2

    return jax.lax.scan(step, x[:, 0], x.swapaxes(0, 1))[1].swapaxes(0, 1)


UNSEEN = {
    "custom_vjp": with_custom_gradient(lambda w, x: block(w, block(w, x))),
    "several conds": lambda w, x: functools.reduce(
        lambda x, _: jax.lax.cond(w[0, 0] > 0, jnp.dot, lambda x, w: x, x, w),
        range(4),
        x,
    ),
    "several scans": lambda w, x: functools.reduce(
        lambda x, _: over_time(w, x), range(4), x
    ),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_most_of_the_depth_out_of_sight_gets_a_message(name):
    forward = jaxuq.capture(lambda w, x: UNSEEN[name](w, x).mean(1) @ w, normal(4, 4))
    with pytest.warns(jaxuq.InputWarning, match="do not span the model's depth"):
        names(forward, TOKENS)


@pytest.mark.slow
def test_batch_statistics_inside_shard_map_are_refused():
    subprocess.run([sys.executable, ROOT / "tests/programs/shard_map.py"], check=True)
