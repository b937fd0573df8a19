"""A row's layers are its own, at any batch size, and never those of training."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from networks import (
    KEY,
    build,
    close,
    init,
    names,
    normal,
)

import jaxuq
from jaxuq._core.types import InputError


class TimeMajor(nn.Module):
    batch_first: bool

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(32, name="stem")(x.swapaxes(0, 1) if self.batch_first else x)
        x = nn.RNN(nn.SimpleCell(32), time_major=True, name="rnn")(x)
        return nn.Dense(3)(x[-1])


@pytest.mark.parametrize("batch_first", [True, False])
def test_time_is_not_taken_for_the_batch(batch_first):
    def given(x):
        return x if batch_first else x.swapaxes(0, 1)

    model, x = TimeMajor(batch_first), normal(32, 32, 32) / 8
    variables = jax.tree.map(lambda w: w / 4, init(model, x))
    forward = jaxuq.capture(model, variables, mask=lambda x: x[..., 0] > 0)
    every = forward(given(x))
    assert set(every.layers) == {"stem", "rnn", "logits:input", "input"}
    stem = (
        x @ variables["params"]["stem"]["kernel"] + variables["params"]["stem"]["bias"]
    )
    close(every.layers["stem"], stem.mean(1, where=x[..., :1] > 0))
    for rows in (1, 5):
        jax.tree.map(close, forward(given(x[:rows])), every[:rows])


W = {"a": normal(4, 6), "b": normal(6, 3)}


@pytest.mark.parametrize("rows", [1, 2, 3])
@pytest.mark.parametrize("fold", ["rows first", "frames first", "concatenated"])
def test_frames_folded_into_the_batch(fold, rows):
    def apply(w, x):
        if fold == "rows first":
            h = jaxuq.tap("h", x.reshape(-1, 4) @ w["a"])
            return h.reshape(len(x), 2, 6).mean(1) @ w["b"]
        frames = x.swapaxes(0, 1)
        x = (
            frames.reshape(-1, 4)
            if fold == "frames first"
            else jnp.vstack(list(frames))
        )
        return jaxuq.tap("h", x @ w["a"]).reshape(2, -1, 6).mean(0) @ w["b"]

    x = normal(rows, 2, 4)
    close(jaxuq.capture(apply, W)(x).layers["h"], (x @ W["a"]).mean(1))


def test_a_shared_input_as_long_as_the_batch_is_not_rows():
    def apply(w, x, memory):
        keys = jaxuq.tap("keys", memory @ w["a"])
        return jnp.tanh(x @ w["a"] + keys.mean(0)) @ w["b"]

    x, memory = normal(5, 4), normal(6, 4)[:5]
    layers = jaxuq.capture(apply, W)(x, memory).layers
    assert "keys" not in layers
    close(layers["logits:input"], np.tanh((x + memory.mean(0)) @ W["a"]))
    with pytest.raises(InputError, match=r"'keys' has shape \[5, 6\].*row for each"):
        jaxuq.capture(apply, W, layers="keys")(x, memory)


@pytest.mark.parametrize("columns", [1, 3])
def test_a_squeezed_row_is_still_a_row(columns):
    def apply(w, x):
        return (jnp.tanh(x @ w["a"]) @ w["b"][:, :columns]).squeeze()

    forward, x = jaxuq.capture(apply, W), normal(5, 4)
    jax.tree.map(close, forward(x[:1]), forward(x)[:1])


def test_a_fixed_batch_size_works_with_a_warning():
    def apply(w, x):
        return jnp.tanh(x.reshape(6, 4) @ w["a"]) @ w["b"]

    with pytest.warns(
        jaxuq.InputWarning, match="runs on 6 rows but on no other number"
    ):
        layers = jaxuq.capture(apply, W)(normal(6, 4)).layers
    close(layers["a"], np.tanh(normal(6, 4) @ W["a"]))


def test_a_fixed_batch_size_never_guesses_between_equal_axes():
    def apply(w, x):
        return jaxuq.tap("h", x.reshape(5, 5, 4).swapaxes(0, 1) @ w["a"])[-1] @ w["b"]

    with pytest.raises(InputError, match="row for each input"):
        jaxuq.capture(apply, W, layers="h")(normal(5, 5, 4))


def over_rows(h):
    return jax.lax.scan(lambda total, row: (total + row,) * 2, h[0], h)[1]


@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda h: h - h.mean(0), "other rows"),
        (lambda h: h / jnp.abs(h).max(), "other rows"),
        (lambda h: h @ h.T @ h, "other rows"),
        (lambda h: h.cumsum(0), "other rows"),
        (lambda h: h - h[0], "other rows"),
        (lambda h: h + h[::-1], "other rows"),
        (over_rows, "other rows"),
        (lambda h: h * jax.random.bernoulli(KEY, 0.5, h.shape), "random numbers"),
        (lambda h: h * jax.random.bernoulli(KEY, 0.5, h.shape[1:]), "random numbers"),
        (lambda h: h + jax.random.normal(KEY, h.shape), "random numbers"),
    ],
)
def test_a_function_in_training_mode_is_refused(step, message, rows):
    forward = jaxuq.capture(lambda w, x: step(x @ w["a"]) @ w["b"], W)
    with pytest.raises(InputError, match=f"{message}.*train=False"):
        forward(normal(rows, 4))


@pytest.mark.parametrize(
    "step",
    [
        lambda h: jnp.stack([2 * row for row in h]),
        lambda h: jax.lax.map(lambda row: 2 * row, h, batch_size=2),
        lambda h: 2 * jnp.pad(h, ((0, -len(h) % 8), (0, 0)))[: len(h)],
    ],
)
def test_rows_may_be_parted_and_joined_again(step):
    forward = jaxuq.capture(lambda w, x: step(x @ w["a"]) @ w["b"], W)
    close(forward(normal(5, 4)).layers["logits:input"], 2 * normal(5, 4) @ W["a"])


def test_a_layer_that_changes_with_the_batch_size_is_refused():
    def apply(w, x):
        return jaxuq.tap("h" if len(x) > 1 else "other", x @ w["a"]) @ w["b"]

    with pytest.raises(InputError, match="depends on the number of rows"):
        jaxuq.capture(apply, W, layers="h")(normal(1, 4))


def test_what_does_not_sway_the_rows_is_allowed():
    def apply(w, x):
        h = jnp.cos(x @ jax.random.normal(KEY, (4, 6)))  # Fixed random features.
        return h @ w["b"], jaxuq.tap("centred", h - h.mean(0))

    def call(model, x):
        return model(x)[0]

    forward = jaxuq.capture(apply, W, layers="logits:input", call=call)
    assert names(forward, normal(5, 4)) == {"logits:input"}
    with pytest.raises(InputError, match="other rows"):
        jaxuq.capture(apply, W, layers="centred", call=call)(normal(5, 4))


class Flagged(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.head = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x, train=True):
        return self.head(self.norm(x, not train))


def test_nnx_with_a_positional_flag_is_refused_until_it_is_set():
    model, x = Flagged(nnx.Rngs(0)), normal(1, 4)
    with pytest.raises(InputError, match=r"training mode.*train=False"):
        jaxuq.capture(model)(x)
    close(jaxuq.capture(model)(x, train=False).logits, model(x, train=False))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: eqx.nn.Dropout()(x),
        lambda x: eqx.nn.Dropout()(x, key=KEY),
        lambda x: x - jax.lax.pmean(x, "batch"),
    ],
)
def test_equinox_in_training_mode_is_refused(step):
    model = build(lambda: eqx.nn.MLP(4, 3, 6, 1, activation=step, key=KEY))
    with pytest.raises(InputError, match="training mode"):
        jaxuq.capture(model, call=lambda model, x: model(step(x)))(normal(5, 4))
