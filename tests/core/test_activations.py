"""The length of `Activations`, and joining batches of them."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import blobs

import jaxuq
from jaxuq import Activations, InputError
from jaxuq._core.types import fingerprint_of

ROWS, _ = blobs(30)


def test_the_length_is_the_number_of_inputs():
    by_position = jax.tree.map(lambda x: x.reshape(5, 6, -1), ROWS)
    assert [len(x) for x in (ROWS, ROWS[:0], by_position)] == [30, 0, 5]
    assert len(Activations({}, ROWS.logits)) == len(Activations(ROWS.layers)) == 30
    assert ROWS[:0]  # It is true, as it was before it had a length.


def test_batches_are_joined_in_order():
    batches = ROWS[:7], jax.device_put(ROWS[7:20]), ROWS[20:20], ROWS[20:]
    chex.assert_trees_all_equal(Activations.concatenate(iter(batches)), ROWS)
    chex.assert_trees_all_equal(jax.jit(Activations.concatenate)(batches), ROWS)


def test_rows_with_no_mask_are_real():
    masked = dataclasses.replace(ROWS[:2], mask=np.array([True, False]))
    joined = Activations.concatenate([ROWS[:1], masked])
    np.testing.assert_array_equal(joined.mask, [True, True, False])


def test_the_fingerprint_is_kept_and_other_weights_are_refused():
    x, w = (
        np.asarray(ROWS.logits),
        np.linspace(-1, 1, 9, dtype=np.float32).reshape(3, 3),
    )
    own, other = (
        jaxuq.capture(lambda w, x: jnp.tanh(x @ w) @ w, weights)(x)
        for weights in (w, w + 0.1)
    )
    bare = Activations(own.layers, own.logits)
    joined = Activations.concatenate([bare, own, own])
    assert fingerprint_of(joined) is fingerprint_of(own) is not None
    with pytest.raises(InputError, match="batch 2 comes from other weights"):
        Activations.concatenate([own, bare, other])


def test_unlike_batches_are_refused():
    narrow = jax.tree.map(lambda x: x[:, :2], ROWS)
    for other in (narrow, Activations(ROWS.layers), Activations({}, ROWS.logits)):
        with pytest.raises(InputError, match=r"batch 1 has .* Capture the same layers"):
            Activations.concatenate([ROWS, other])
    for batches in ([], [(ROWS, None)]):
        with pytest.raises(InputError, match="one or more Activations"):
            Activations.concatenate(batches)
