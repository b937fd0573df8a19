"""Pooling, and masks for padding."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from networks import (
    close,
    names,
    normal,
)

import jaxuq
from jaxuq._core.types import InputError


class Same(nn.Module):
    def __call__(self, x):
        return x


class Exposed(nn.Module):
    """Its layers are the input and every other position of it."""

    @nn.compact
    def __call__(self, x):
        Same(name="all")(x)
        Same(name="strided")(x[:, ::2])
        return jnp.zeros((x.shape[0], 2))


def pooled(x, masks, pool="mean", layers="all"):
    """Pools with masks that the model itself does not take."""
    return jaxuq.capture(
        Exposed(),
        {},
        layers=layers,
        pool=pool,
        mask=None if masks is None else lambda x, masks: masks,
        call=lambda model, x, masks: model(x),
    )(x, masks).layers


REAL = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0]], bool)
BLANK = "no real position in 1 of 4 rows"
POOLS = {
    "mean": lambda x: x.mean(0),
    "max": lambda x: x.max(0),
    "first": lambda x: x[0],
    "last": lambda x: x[-1],
    lambda x, mask: x.sum(1): lambda x: x.sum(0),
}


@pytest.mark.parametrize("pool", POOLS)
def test_padding_does_not_leak(pool):
    x = np.where(REAL[..., None], normal(4, 4, 3) - 5, np.nan)
    x[1, 2] = np.inf
    expected = [POOLS[pool](x[i, REAL[i]]) for i in range(3)]
    with pytest.warns(jaxuq.InputWarning, match=BLANK):
        found = pooled(x, REAL, pool)["all"]
    close(found, np.stack([*expected, np.zeros(3)]))


@pytest.mark.parametrize("pool", POOLS)
def test_maps_are_pooled_over_every_position(pool):
    x = normal(2, 4, 5, 3)
    expected = np.stack([POOLS[pool](image.reshape(20, 3)) for image in x])
    close(pooled(x, None, pool)["all"], expected)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_pooling_accumulates_in_float32(dtype):
    x = (300 + 10 * normal(2, 4096, 3)).astype(dtype)
    result = pooled(x, None)["all"]
    assert result.dtype == jnp.float32
    close(result, x.astype(np.float64).mean(1))


def test_a_mask_over_time_covers_the_other_axes():
    x = normal(4, 4, 5, 3)
    close(pooled(x[:3], REAL[:3].astype(np.int32))["all"][1], x[1, :2].mean((0, 1)))


def test_each_length_needs_its_mask():
    x = normal(4, 4, 3)
    with pytest.warns(jaxuq.InputWarning, match=BLANK):
        layers = pooled(x, [REAL, REAL[:, ::2]], layers="*")
    close(layers["all"][2], x[2, 1:3].mean(0))
    close(layers["strided"][2], x[2, 2])
    with pytest.raises(InputError, match=r"'strided'.*shape \(4, 2\)"):
        pooled(x, REAL, layers="*")
    with pytest.raises(InputError, match=r"\(4, 3\), which fits none"):
        pooled(x, REAL[:, :3])


def test_a_pool_must_give_rows():
    with pytest.raises(InputError, match=r"must give \[4, width\]"):
        pooled(normal(4, 5, 3), None, lambda x, mask: x.mean(0))


def test_two_masks_of_one_shape_are_ambiguous():
    real = np.ones((2, 3), bool)
    with pytest.raises(InputError, match="Two masks of shape"):
        pooled(normal(2, 3, 4), [real, real])


@pytest.mark.parametrize("how", POOLS)
def test_the_public_pooling_ignores_padding(how):
    x = np.where(REAL[..., None], normal(4, 4, 3), np.nan).astype(">f4")
    expected = [POOLS[how](x[i, REAL[i]]) for i in range(3)]
    with pytest.warns(jaxuq.InputWarning, match=BLANK):
        found = jaxuq.pool(x, REAL, how=how)
    close(found, np.stack([*expected, np.zeros(3)]))


@pytest.mark.parametrize(
    ("shape", "mask", "message"),
    [
        ((4,), None, "must be"),
        ((4, 5, 3), REAL, "fits none"),
        ((4, 4), REAL, "fits none"),
    ],
)
def test_the_public_pooling_refuses_wrong_shapes(shape, mask, message):
    with pytest.raises(InputError, match=message):
        jaxuq.pool(normal(*shape), mask)


def test_a_default_layer_that_no_mask_fits_is_left_out_aloud():
    def apply(w, x):
        return (jnp.tanh(x @ w)[:, ::2] @ w).mean(1)

    forward = jaxuq.capture(apply, normal(3, 3), mask=lambda x: x[..., 0] > 0)
    with pytest.warns(
        jaxuq.InputWarning, match=r"'logits:input' is left out.*\(5, 2\)"
    ):
        assert names(forward, normal(5, 4, 3)) == {"dot#0", "input"}


@pytest.mark.parametrize("kind", [tuple, list, lambda xs: dict(enumerate(xs))])
def test_several_layers_are_not_pooled_as_one(kind):
    with pytest.raises(InputError, match=r"one layer, not a \w+ of 3. Pool each"):
        jaxuq.pool(kind([normal(4, 4, 3)] * 3))


def test_channels_may_lie_on_any_axis_but_the_first():
    x = normal(4, 3, 4)
    close(jaxuq.pool(x[:3], REAL[:3], channel_axis=1)[1], x[1, :, :2].mean(1))
    for axis in (0, -3, 3, 1.0):
        with pytest.raises(InputError, match="`channel_axis` must be an axis"):
            jaxuq.pool(x, channel_axis=axis)


def test_a_mask_with_no_real_position_is_pointed_out():
    for pool in (jaxuq.pool, pooled):
        with pytest.warns(
            jaxuq.InputWarning, match="no real position in 4 of 4 rows.*Invert"
        ):
            pool(normal(4, 4, 3), np.zeros((4, 4), bool))
