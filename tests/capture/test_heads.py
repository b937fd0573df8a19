"""Logits that join several heads or pass a gate, and features that are complex."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from networks import close, init, names, normal

import jaxuq
from jaxuq._core.types import InputError

X, Y = normal(5, 7, 4), normal(5, 2)


def weigh(x, width, name):
    weights = np.random.default_rng([*name.encode()]).normal(size=(x.shape[-1], width))
    return x @ np.float32(weights / 2)


def hidden(x, width, name):
    return jnp.tanh(weigh(x, width, name))


def head(x, name="head"):
    return weigh(x, 3, name)


def small(h, width, inner=4):
    return weigh(hidden(h, inner, "small"), width, "end")


def experts(h):
    weights = jax.nn.softmax(small(h, 2))
    return jnp.einsum(
        "nk,nkc->nc", weights, jnp.einsum("nd,dkc->nkc", h, normal(8, 2, 3))
    )


def deep_head(h):
    return head(hidden(h, 8, "deep"))


def tokens(x):
    return hidden(hidden(x, 8, "first"), 8, "second")


def read(apply, *inputs):
    return jaxuq.capture(apply, layers="logits:input")(*inputs).layers["logits:input"]


H = np.asarray(jax.jit(tokens)(X))
GATED = {
    "a sigmoid": lambda h: head(h) * jax.nn.sigmoid(small(h, 1)),
    "a wide gate for each class": lambda h: head(h) * jax.nn.sigmoid(small(h, 3, 16)),
    "a temperature": lambda h: head(h) / jax.nn.softplus(small(h, 1, 16)),
    "one logit": lambda h: weigh(h, 1, "one") / jnp.exp(small(h, 1, 16)),
    "a gate on the logits": lambda h: (z := head(h)) * jax.nn.sigmoid(small(z, 1)),
    "a correction": lambda h: (z := head(h)) + small(jnp.hstack([z, h]), 3, 16),
    "a bare factor": lambda h: head(h) * small(h, 3, 16),
    "experts": experts,
    "a deep head": lambda h: deep_head(h) * jax.nn.sigmoid(small(h, 1)),
}


@pytest.mark.parametrize("gate", GATED)
def test_a_gated_head_is_read_whole(gate):
    close(read(lambda x: GATED[gate](tokens(x).mean(1)), X), H.mean(1))


def test_a_gate_that_pools_for_itself_adds_only_what_is_new():
    def apply(x, pool):
        h = tokens(x)
        return head(h.mean(1)) * jax.nn.sigmoid(small(pool(h), 1))

    close(read(lambda x: apply(x, lambda h: h.mean(1)), X), H.mean(1))
    both = np.hstack([H.mean(1), H[:, 0]])
    close(read(lambda x: apply(x, lambda h: h[:, 0]), X), both)


JOINS = {
    "mean": lambda a, b: (a + b) / 2,
    "stacked": lambda a, b: jnp.stack([a, b]).mean(0),
    "probabilities": lambda a, b: jnp.log(jax.nn.softmax(a) + jax.nn.softmax(b)),
    "side by side": lambda a, b: jnp.hstack([a, b]),
}


@pytest.mark.parametrize("join", JOINS)
def test_heads_on_two_tokens(join):
    def apply(x):
        h = tokens(x)
        return JOINS[join](head(h[:, 0]), head(h[:, 1], "other"))

    close(read(apply, X), np.hstack([H[:, 0], H[:, 1]]))


def test_heads_that_are_stacked_in_one_product():
    def apply(x):
        return jnp.einsum("ntd,tdc->ntc", tokens(x)[:, :2], normal(2, 8, 3)).mean(1)

    close(read(apply, X), np.hstack([H[:, 0], H[:, 1]]))


def test_the_blocks_of_a_residual_stream_are_no_heads():
    def stream(x, blocks):
        for name in blocks:
            x = x + weigh(hidden(x, 8, name), 2, "down")
        return x

    close(read(lambda x: stream(x, "abc"), Y), hidden(stream(Y, "ab"), 8, "c"))


class Towers(nn.Module):
    depths: tuple

    @nn.compact
    def __call__(self, *inputs):
        logits = 0
        for tower, x, depth in zip("ab", inputs, self.depths, strict=True):
            for i in range(depth):
                x = nn.tanh(nn.Dense(6, name=f"{tower}{i}")(x))
            logits += nn.Dense(3, name=f"{tower}_head")(x) / 2
        return logits


@pytest.mark.parametrize("depths", [(3, 3), (1, 4), (4, 1)])
def test_each_tower_has_default_layers(depths):
    model, inputs = Towers(depths), (X[:, 0], Y)
    forward = jaxuq.capture(model, init(model, *inputs))
    layers = forward(*inputs).layers
    last = [np.tanh(layers[f"{t}{n - 1}"]) for t, n in zip("ab", depths, strict=True)]
    close(layers["logits:input"], np.hstack(last))
    assert not {"a_head", "b_head"} & set(layers)


def test_a_guard_fitted_on_the_last_head_still_reads_it():
    model, inputs = Towers((1, 1)), (X[:, 0], Y)
    variables = init(model, *inputs)
    widths = {"b0": 6, "logits:input": 6}
    layers = jaxuq.capture(model, variables, layers=widths)(*inputs).layers
    close(layers["logits:input"], np.tanh(layers["b0"]))


def test_an_input_that_only_a_table_reads_has_a_layer():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, users):
            logits = nn.Dense(3)(nn.tanh(nn.Dense(6)(x)))
            return logits + nn.Embed(9, 3, name="users")(users)

    inputs = Y, np.arange(5)
    assert "users" in names(jaxuq.capture(Model(), init(Model(), *inputs)), *inputs)


def test_a_readout_at_each_depth():
    def apply(x):
        first = hidden(x, 8, "first")
        return (weigh(first, 1, "a") + weigh(hidden(first, 8, "second"), 1, "b")).sum(1)

    close(read(apply, X)[:, 8:], H.mean(1))
    assert jax.eval_shape(lambda x: read(apply, x), X).shape == (5, 16)


def test_outputs_with_several_axes_from_one_row():
    def apply(x):
        return weigh(tokens(x).mean(1), 6, "head").reshape(-1, 3, 2)

    rows = jaxuq.capture(apply)(X)
    close(rows.logits, jax.jit(apply)(X))
    close(rows.layers["logits:input"], H.mean(1))
    assert {x.ndim for x in rows.layers.values()} == {2}
    each = jaxuq.capture(
        lambda x: weigh(tokens(x), 6, "a").reshape(-1, 7, 3, 2), pool=None
    )
    shapes = jax.eval_shape(each, X)
    assert shapes.logits.shape == (5, 7, 3, 2)
    assert {x.shape for x in shapes.layers.values()} == {(5, 7, 8)}


def parts(z):
    return np.concatenate([z.real, z.imag], -1)


def test_complex_layers_keep_both_parts():
    kernel, z = normal(4, 6) + 1j * normal(6, 4).T, X + 1j * X[::-1]
    dense = nn.Dense(6, use_bias=False, param_dtype=jnp.complex64)
    model = nn.Sequential([dense, jnp.tanh, nn.Dense(3), lambda z: abs(z.mean(1))])
    variables = init(model, z)
    variables["params"]["layers_0"]["kernel"] = kernel / 9
    layers = jaxuq.capture(model, variables)(z).layers
    close(layers["layers_0"], parts(z @ kernel / 9).mean(1))
    close(layers["logits:input"], parts(np.tanh(z @ kernel / 9)).mean(1))
    plain = jaxuq.capture(lambda w, x: head(abs(x @ w["k"] + 1)), {"k": kernel})
    close(plain(X[:, 0]).layers["k"], parts(X[:, 0] @ kernel + 1))
    close(jaxuq.pool(z, how="max"), parts(z).max(1))
    with pytest.raises(InputError, match=r"output is complex.*abs\(model"):
        jaxuq.capture(lambda w, x: x @ w, kernel)(X[:, 0])
