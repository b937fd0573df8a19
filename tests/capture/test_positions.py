"""Layers that keep their positions, and models with no logits."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from networks import KEY, Scanned, Stack, build, close, init, names, normal

import jaxuq
from jaxuq._core.types import InputError

X = normal(5, 7, 4)
W = {"a": normal(4, 6), "whole": normal(6, 6), "b": normal(6, 6), "c": normal(6, 3)}


def real(x):
    return x[..., 0] > -0.5


def tagger(w, x):
    h = jnp.tanh(x @ w["a"])
    return jnp.tanh((h + jnp.tanh(h.mean(1) @ w["whole"])[:, None]) @ w["b"]) @ w["c"]


def test_layers_keep_the_positions_of_the_logits():
    rows = jaxuq.capture(tagger, W, pool=None, mask=real)(X)
    assert set(rows.layers) == {"a", "b", "logits:input"}
    close(rows.layers["a"], np.tanh(X @ W["a"]))
    close(rows.layers["logits:input"] @ W["c"], tagger(W, X))
    close(rows.logits, tagger(W, X))
    np.testing.assert_array_equal(rows.mask, real(X))


def test_a_guard_gives_a_verdict_at_each_position():
    x, forward = normal(30, 7, 4), jaxuq.capture(tagger, W, pool=None, mask=real)
    rows = forward(x)
    method = jaxuq.NearestNeighbors(2, layers=["a"])
    detector = jaxuq.fit(rows, rows.logits.argmax(-1), method)
    detector = jaxuq.calibrate(
        detector, forward(np.random.default_rng(1).normal(size=x.shape))
    )
    verdict = jaxuq.guard(forward, detector)(x)
    close(verdict.score, jaxuq.score(detector, rows))
    assert verdict.accepted.any()
    assert not verdict.accepted[~real(x)].any()


def test_one_logit_at_each_position():
    rows = jaxuq.capture(tagger, {**W, "c": normal(6)}, pool=None)(X)
    close(rows.layers["logits:input"] @ normal(6), rows.logits)
    assert (rows.logits.shape, rows.mask) == ((5, 7), None)


def test_a_segmenter_with_its_channels_first():
    model = build(
        lambda: eqx.nn.Sequential(
            [eqx.nn.Conv2d(4, 4, 1, use_bias=False, key=KEY) for _ in range(2)]
        )
    )
    x = normal(4, 4, 4, 4)
    rows = jaxuq.capture(model, pool=None)(x)
    hidden = np.moveaxis(x, 1, -1) @ model[0].weight[..., 0, 0].T
    close(rows.layers["layers/0"], hidden)
    close(rows.logits, hidden @ model[1].weight[..., 0, 0].T)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "pass pool=None"),
        ({"pool": None, "layers": "whole"}, r"'whole' has shape \(5, 6\).*\(5, 7\)"),
        ({"pool": None, "mask": lambda x: real(x)[:, 1:]}, r"\(5, 7\), not \[\(5, 6"),
        ({"call": lambda model, x: None}, "must return logits"),
    ],
)
def test_bad_input_names_the_fix(settings, message):
    with pytest.raises(InputError, match=message):
        jaxuq.capture(tagger, W, **settings)(X)


def embed(model, x):
    model(x)


@pytest.mark.parametrize("pool", ["mean", None])
def test_an_embedding_model_keeps_its_last_layer(pool):
    model = Stack(6)
    variables = init(model, X)
    rows = jaxuq.capture(model, variables, call=embed, pool=pool, mask=real)(X)
    assert rows.logits is None
    assert set(rows.layers) == {"block1", "block3", "block5"} | (
        {"input"} if pool else set()
    )
    last = model.apply(variables, X)
    pooled = last.mean(1, where=real(X)[..., None])
    close(rows.layers["block5"], last if pool is None else pooled)


def test_a_stacks_steps_keep_their_positions():
    forward = jaxuq.capture(Scanned(), init(Scanned(), X), call=embed, pool=None)
    pooled = jaxuq.capture(Scanned(), init(Scanned(), X))(X).layers
    assert names(forward, X) == {"blocks@1", "blocks@3", "blocks@5"}
    for name, layer in forward(X).layers.items():
        close(layer.mean(1), pooled[name])


def test_an_embedding_model_is_guarded_without_labels():
    x, model = normal(200, 4), nn.Sequential([nn.Dense(6), nn.tanh, nn.Dense(5)])
    forward = jaxuq.capture(model, init(model, x), call=embed)
    detector = jaxuq.fit(forward(x[:100]), method=jaxuq.NearestNeighbors(2))
    detector = jaxuq.calibrate(detector, forward(x[100:]))
    guarded = jax.jit(jaxuq.guard(forward, detector))
    close(guarded(x).score, jaxuq.score(detector, forward(x)))
