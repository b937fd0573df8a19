"""Padding that the model leaves out, and layers that run backwards in time."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from networks import KEY, build, close, init, names, normal

import jaxuq

X, LENGTHS = normal(5, 8, 4), np.array([3, 8, 1, 5, 2])
W = {"a": normal(4, 6), "b": normal(6, 6) / 3, "c": normal(6, 3)}


def real(x, lengths):
    return jnp.arange(x.shape[1]) < lengths[:, None]


class Recurrent(nn.Module):
    reverse: bool = False

    @nn.compact
    def __call__(self, x, lengths):
        rnn = nn.RNN(nn.SimpleCell(6), return_carry=True, reverse=self.reverse)
        return nn.Dense(3)(rnn(nn.Dense(4)(x), seq_lengths=lengths)[0])


@pytest.mark.parametrize("reverse", [False, True])
def test_seq_lengths_ask_for_a_mask_which_makes_the_layers_equal(reverse):
    model = Recurrent(reverse)
    variables = init(model, X, LENGTHS)
    with pytest.warns(
        jaxuq.InputWarning, match=r"Dense_1.*change with the padded.*`mask`"
    ):
        names(jaxuq.capture(model, variables), X, LENGTHS)
    forward = jaxuq.capture(model, variables, layers=["Dense_1", "RNN_0.1"], mask=real)
    longer = np.pad(X, ((0, 0), (0, 32), (0, 0)))
    jax.tree.map(close, forward(X, LENGTHS), forward(longer, LENGTHS))


def frozen_at_the_end(h, lengths):
    def step(state, now):
        new = jnp.tanh(state @ W["b"] + now[1])
        return jnp.where(now[0] < lengths[:, None], new, state), new

    steps = jnp.arange(h.shape[1]), h.swapaxes(0, 1)
    return jax.lax.scan(step, h[:, 0], steps)[0]


def attended(h, mask):
    scores = h @ h.swapaxes(1, 2) + (1 - mask[:, None]) * -1e9
    return (jax.nn.softmax(scores) @ h)[:, 0]


MASK = np.arange(8) < LENGTHS[:, None]
WAYS = {
    "last": (lambda h, n: h[jnp.arange(len(h)), n - 1], LENGTHS),
    "along": (lambda h, n: jnp.take_along_axis(h, n[:, None, None], 1)[:, 0], LENGTHS),
    "vmapped": (jax.vmap(lambda h, n: h[n - 1]), LENGTHS),
    "where": (lambda h, n: h.mean(1, where=real(h, n)[..., None]), LENGTHS),
    "scan": (frozen_at_the_end, LENGTHS),
    "floats": (lambda h, mask: (h * mask[..., None]).sum(1), np.float32(MASK)),
    "einsum": (lambda h, mask: jnp.einsum("ntd,nt->nd", h, mask * 1.0), MASK),
    "attention": (attended, np.int32(MASK)),
}


@pytest.mark.parametrize("way", WAYS)
def test_any_way_to_leave_out_padding_asks_for_a_mask(way):
    summary, given = WAYS[way]

    def apply(w, x, given):
        return summary(jnp.tanh(x @ w["a"]), given) @ w["c"]

    with pytest.warns(jaxuq.InputWarning, match=r"\['a'\] include it.*`mask`"):
        names(jaxuq.capture(apply, W, layers="a"), X, given)
    assert names(jaxuq.capture(apply, W, layers="logits:input"), X, given)


@pytest.mark.parametrize(
    "embed",
    [
        lambda x, ids: jnp.where(jnp.isnan(x), 0, x) @ W["a"],
        lambda x, ids: jnp.take(W["b"], ids, 0) + x @ W["a"],
        lambda x, ids: jax.nn.one_hot(ids, 6) @ W["b"],
        lambda x, ids: (x @ W["a"]) * jnp.asarray(W["b"])[ids[:, 0], None],
    ],
)
def test_a_model_that_reads_every_position_needs_none(embed):
    def apply(x, ids):
        return jaxuq.tap("h", jax.nn.relu(embed(x, ids))).mean(1) @ W["c"]

    assert names(jaxuq.capture(apply, layers="h"), X, np.int32(MASK))


def test_a_single_position_needs_none():
    def apply(x, lengths):
        return WAYS["last"][0](jaxuq.tap("h", x @ W["a"]), lengths) @ W["c"]

    assert names(jaxuq.capture(apply, layers="h"), X[:, :1], LENGTHS)


def backwards(w, x, lengths):
    return jnp.tanh(jnp.tanh(x @ w["a"])[:, ::-1] @ w["b"]) @ w["c"]


def test_a_mask_is_reversed_with_its_layer():
    hidden = np.tanh(np.tanh(X @ W["a"]) @ W["b"])
    for mask in (real, lambda x, lengths: real(x, lengths)[:, ::-1]):
        forward = jaxuq.capture(
            backwards, W, mask=mask, call=lambda f, *x: f(*x)[:, -1]
        )
        pooled = forward(X, LENGTHS).layers["logits:input"]
        close(pooled, hidden.mean(1, where=MASK[..., None]))
    each = jaxuq.capture(backwards, W, mask=real, pool=None)(X, LENGTHS)
    np.testing.assert_array_equal(each.mask, MASK[:, ::-1])
    close(np.tanh(each.layers["a"] @ W["b"]), each.layers["logits:input"])


def test_a_mask_of_rows_is_passed_on():
    model = build(lambda: eqx.nn.MLP(4, 3, 6, 1, key=KEY))
    rows = jaxuq.capture(model, mask=lambda x: x[:, 0] > 0)(X[:, 0])
    np.testing.assert_array_equal(rows.mask, X[:, 0, 0] > 0)
