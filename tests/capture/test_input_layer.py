"""The layer `input`: what it holds, and when it is left out."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from networks import KEY, build, close, init, names, normal
from scipy import ndimage

import jaxuq

W = {"a": normal(3, 8), "b": normal(8, 2)}
ROWS, SETS = normal(5, 3), normal(5, 7, 3)
IMAGES = ndimage.gaussian_filter(normal(4, 12, 10, 3), (0, 2, 2, 0))


def head(params, x):
    hidden = jnp.tanh(x @ params["a"])
    return hidden.mean(tuple(range(1, x.ndim - 1))) @ params["b"]


def layer(apply, *inputs, **settings):
    return jaxuq.capture(apply, W, **settings)(*inputs).layers["input"]


def summary_of_maps(x):
    x = x.astype(float)
    roughness = sum(np.square(np.diff(x, axis=i)).mean((1, 2)) for i in (1, 2)) / 2
    correlation = 1 - roughness.sum(1) / (2 * x.var((1, 2)).sum(1))
    return np.c_[x.mean((1, 2)), x.std((1, 2)), np.log(correlation)]


class Convolutional(nn.Module):
    before: object = lambda x: x

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(nn.relu(nn.Conv(4, (3, 3))(self.before(x))).mean((1, 2)))


def test_a_table_is_given_as_it_came_before_any_scaling():
    close(layer(lambda p, x: head(p, (x - ROWS[:1]) / 3), ROWS), ROWS)


def test_several_inputs_lie_side_by_side_without_the_integers():
    def apply(params, x, y, ids):
        return head(params, jnp.hstack([x, y[:, None]])) + params["b"][ids]

    close(layer(apply, ROWS[:, :2], ROWS[:, 2], np.arange(5)), ROWS)


@pytest.mark.parametrize(
    "before",
    [
        lambda x: x,
        lambda x: jax.image.resize(x, (len(x), 24, 20, 3), "bilinear") - 0.5,
    ],
    ids=["plain", "resized"],
)
def test_a_map_is_summarised(before):
    model = Convolutional(before)
    found = jaxuq.capture(model, init(model, IMAGES))(IMAGES).layers["input"]
    close(found, summary_of_maps(IMAGES))


def test_a_map_may_come_flattened_or_with_its_channels_first():
    model, flat = (
        Convolutional(lambda x: x.reshape(-1, 12, 10, 3)),
        IMAGES.reshape(4, -1),
    )
    found = jaxuq.capture(model, init(model, flat))(flat).layers["input"]
    close(found, summary_of_maps(IMAGES))
    convolution = build(lambda: eqx.nn.Conv2d(3, 4, 3, key=KEY))
    forward = jaxuq.capture(
        convolution, layers="input", call=lambda m, x: m(x)[:, 0, 0]
    )
    close(
        forward(IMAGES.transpose(0, 3, 1, 2)).layers["input"], summary_of_maps(IMAGES)
    )


def test_noise_and_flat_maps_have_no_correlation_and_finite_gradients():
    model = Convolutional()
    forward = jaxuq.capture(model, init(model, IMAGES), layers="input")
    x = np.stack(
        [normal(32, 32, 3), *(np.full((32, 32, 3), c, "f4") for c in (0, 0.7))]
    )
    assert (np.exp(forward(x).layers["input"][:, -1]) < 0.05).all()
    assert np.isfinite(jax.grad(lambda x: forward(x).layers["input"].sum())(x)).all()


@pytest.mark.parametrize("length", [1, 7])
def test_a_set_is_summarised_whatever_its_order_and_length(length):
    x = SETS[:, :length]
    close(layer(head, x[:, ::-1]), np.c_[x.mean(1), x.std(1)])


def test_padding_does_not_count():
    def apply(params, x, real):
        hidden = jnp.tanh(x @ params["a"])
        return hidden.mean(1, where=real[..., None]) @ params["b"]

    real = np.tile(np.arange(7) < 4, (5, 1))
    padded = np.where(real[..., None], SETS, np.nan)
    found = layer(apply, padded, real, mask=lambda x, real: real)
    close(found, np.c_[SETS[:, :4].mean(1), SETS[:, :4].std(1)])
    with pytest.warns(jaxuq.InputWarning, match="leave out padding"):
        assert "input" not in names(jaxuq.capture(apply, W), SETS, real)


def test_a_wide_input_is_bounded():
    model, x = nn.Dense(2), normal(2, 30_000)
    found = jaxuq.capture(model, init(model, x))(x).layers["input"]
    assert 2000 < found.shape[1] <= 4096
    assert np.isin(found, x).all()


def distances(params, x):
    squares = jnp.square(x[:, :, None] - x[:, None]).sum(-1)
    return head(params, squares[..., None] * np.ones((1, 1, 1, 3), "f4"))


def equivariant(params, x):
    vectors = jnp.einsum("nad,ac->ncd", x, normal(7, 3))
    return head(params, jnp.linalg.norm(vectors, axis=2))


IGNORING = {
    "rotation, by distances": (distances, SETS),
    "rotation, by vectors": (equivariant, SETS),
    "translation": (lambda p, x: head(p, x - x.mean(1, keepdims=True)), SETS),
    "scale": (lambda p, x: head(p, jax.nn.standardize(x)), ROWS),
    "sign": (lambda p, x: head(p, x) + head(p, -x), ROWS),
    "turns": (lambda p, x: head(p, jnp.sin(x)), ROWS),
    "a column": (lambda p, x: head(p, x[:, 1:]), normal(5, 4)),
    "outliers": (lambda p, x: head(p, x.clip(-1, 1)), ROWS),
    "gaps": (lambda p, x: head(p, jnp.nan_to_num(x)), ROWS),
    "token ids": (lambda p, x: head(p, jnp.asarray(ROWS)[x]), np.ones((5, 7), int)),
    "float ids": (lambda p, x: head(p, jnp.asarray(ROWS)[x.astype(int)]), ROWS),
}


@pytest.mark.parametrize("name", IGNORING)
def test_it_is_left_out_where_the_model_may_ignore_a_change(name):
    apply, x = IGNORING[name]
    assert "input" not in names(jaxuq.capture(apply, W), x)
    with pytest.raises(jaxuq.InputError, match="no layer 'input'"):
        names(jaxuq.capture(apply, W, layers="input"), x)


def test_named_layers_have_it_only_by_name_and_integers_then_serve():
    assert names(jaxuq.capture(head, W, layers="*"), ROWS) == {"a", "b"}
    counts = np.arange(15).reshape(5, 3)
    close(layer(head, counts, layers=["a", "input"]), counts)


def test_a_layer_of_the_model_keeps_that_name():
    def apply(params, x):
        return jnp.tanh(x @ params["input"]) @ params["b"]

    forward = jaxuq.capture(apply, {"input": W["a"], "b": W["b"]}, layers="input")
    close(forward(ROWS).layers["input"], np.tanh(ROWS @ W["a"]))
