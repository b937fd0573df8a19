"""PyTorch's tensors stand wherever arrays do. A stand-in serves where it is missing."""

import importlib.util
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import blobs

import jaxuq
from jaxuq import metrics


class Tensor:
    """Refuses NumPy what PyTorch does: gradients and bfloat16."""

    def __init__(self, values, requires_grad=False):
        self._values, self._requires_grad = values, requires_grad
        self.dtype = f"torch.{values.dtype}"

    def detach(self):
        return Tensor(self._values)

    def cpu(self):
        return self

    def float(self):
        return Tensor(self._values.astype(np.float32), self._requires_grad)

    def bfloat16(self):
        return Tensor(self._values.astype(jnp.bfloat16), self._requires_grad)

    def numpy(self):
        if self._requires_grad or self._values.dtype == jnp.bfloat16:
            raise RuntimeError("Can't call numpy() on this tensor.")
        return self._values


STAND_IN = types.SimpleNamespace(tensor=Tensor)
torch = (
    importlib.import_module("torch") if importlib.util.find_spec("torch") else STAND_IN
)
ROWS, LABELS = blobs(600)
ROUNDED = jax.tree.map(lambda x: np.float32(x.astype(jnp.bfloat16)), ROWS)


def tensor(x):
    is_float = x.dtype.kind == "f"
    x = torch.tensor(np.asarray(x), requires_grad=is_float)
    return x.bfloat16() if is_float else x


def test_fit_calibrate_and_score():
    def scores(given):
        layers = {name: given(x) for name, x in ROUNDED.layers.items()}
        real = given(np.arange(600) % 9 > 0)
        rows = jaxuq.Activations(layers, given(ROUNDED.logits), real)
        detector = jaxuq.fit(rows[:300], given(LABELS[:300]), jaxuq.Mahalanobis())
        held_out = rows[given(np.arange(300, 600))]
        detector = jaxuq.calibrate(detector, held_out, labels=given(LABELS[300:]))
        return jax.jit(jaxuq.p_value)(detector, rows)

    np.testing.assert_array_equal(scores(tensor), scores(np.asarray))


def test_pooling_measures_and_captured_models():
    logits, right = ROUNDED.logits, ROUNDED.logits.argmax(1) == LABELS
    forward = jaxuq.capture(lambda w, x: jnp.tanh(x @ w) @ w, tensor(logits[:3]))
    for use, *arrays in [
        (jaxuq.pool, logits.reshape(6, 100, 3), np.int64(right).reshape(6, 100)),
        (metrics.aurc, logits.max(1), right),
        (jaxuq.confidence_uncertainty_from_logits, logits),
        (forward, logits),
    ]:
        chex.assert_trees_all_equal(use(*map(tensor, arrays)), use(*arrays))


def test_a_map_must_say_where_its_channels_are():
    x = ROUNDED.logits.reshape(4, 6, 5, 15)
    with pytest.raises(ValueError, match=r"PyTorch map.*channel_axis=1"):
        jaxuq.pool(tensor(x))
    pooled = jaxuq.pool(tensor(x), channel_axis=1)
    np.testing.assert_allclose(pooled, x.mean((2, 3)), atol=1e-5)


def test_a_mask_shows_where_the_channels_of_three_axes_are():
    x = ROUNDED.logits.reshape(4, 30, 15)
    with pytest.warns(jaxuq.InputWarning, match=r"PyTorch map.*channel_axis=1"):
        jaxuq.pool(tensor(x))
    for axis in (1, 2):
        real = np.ones((4, x.shape[axis]), bool)
        found = (
            jaxuq.pool(tensor(x), real),
            jaxuq.pool(tensor(x), channel_axis=3 - axis),
        )
        np.testing.assert_allclose(found, [x.mean(axis)] * 2, atol=1e-5)


def test_what_changes_later_leaves_the_activations_as_they_were():
    x, hooked = torch.tensor(np.ones((4, 16), np.float32)), {"a": np.ones((4, 2))}
    kept = jaxuq.Activations({"a": x}, x, x), jaxuq.pool(x), jaxuq.Activations(hooked)
    x.numpy()[:], hooked["a"] = 0, np.zeros((4, 2))
    assert all((leaf == 1).all() for leaf in jax.tree.leaves(kept))
