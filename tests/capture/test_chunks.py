"""`batch_size`, with which any number of rows runs in a few compiled sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from networks import close, normal

import jaxuq
from jaxuq._core.types import InputError

W, X = {"a": normal(4, 6), "b": normal(6, 3)}, normal(5000, 4)


def apply(w, x, scale=1.0):
    return jnp.tanh(scale * x @ w["a"]) @ w["b"]


@pytest.fixture(scope="module")
def detector():
    rows = jaxuq.capture(apply, W)(X[:300])
    fitted = jaxuq.fit(rows, rows.logits.argmax(1), jaxuq.Mahalanobis(layers=["a"]))
    return jaxuq.calibrate(fitted, jaxuq.capture(apply, W)(X[300:600]))


def test_sizes_up_to_5000_compile_few_programs(detector, caplog):
    whole = jax.device_get(jaxuq.guard(jaxuq.capture(apply, W), detector)(X))
    guarded = jaxuq.guard(jaxuq.capture(apply, W), detector, batch_size=3000)
    with jax.log_compiles():
        for size in [*range(1, 40), *range(40, 5000, 97), 5000]:
            close(np.asarray(guarded(X[:size]).score), whole.score[:size])
    compiled = [line for line in caplog.messages if line.startswith("Compiling")]
    assert 0 < len(compiled) <= 12


@pytest.mark.parametrize("through_guard", [False, True])
def test_the_model_sees_no_more_than_batch_size_rows(detector, through_guard):
    seen = set()

    def watched(w, x):
        jax.debug.callback(lambda x: seen.add(len(x)), x)
        return apply(w, x)

    if through_guard:
        run = jaxuq.guard(jaxuq.capture(watched, W), detector, batch_size=100)
    else:
        run = jaxuq.capture(watched, W, batch_size=100)
    for size in (1, 7, 33, 100, 1234):
        assert {len(x) for x in jax.tree.leaves(run(X[:size]))} == {size}
    jax.effects_barrier()
    assert seen == {1, 32, 100}


@pytest.mark.parametrize("size", [0, 70])
def test_chunks_give_what_one_batch_does(size):
    x, scale = X[:size], np.array(2, np.float32)
    expected = jaxuq.capture(apply, W)(x, scale=scale)
    forward = jaxuq.capture(apply, W, batch_size=32)
    jax.tree.map(close, forward(x, scale=scale), expected)
    jax.tree.map(close, jax.jit(forward)(x, scale=scale), expected)


def test_a_guard_chunks_any_forward_and_is_still_a_pytree(detector):
    forward = jaxuq.capture(apply, W)
    guarded = jaxuq.guard(lambda x: forward(x), detector, batch_size=32)
    expected = jaxuq.score(detector, forward(X[:70]))
    close(guarded(X[:70]).score, expected)
    close(jax.jit(lambda f, x: f(x))(guarded, X[:70]).score, expected)


def test_rows_must_be_the_first_axis_of_every_array():
    time_major = jaxuq.capture(lambda w, x: apply(w, x.mean(0)), W, batch_size=32)
    with pytest.raises(InputError, match="batch as its first axis"):
        time_major(normal(32, 32, 4))
    with pytest.raises(InputError, match=r"first axis.*\(5, 4\), \(4,\)"):
        jaxuq.capture(apply, W, batch_size=32)(X[:5], normal(4))


@pytest.mark.parametrize("batch_size", [0, 2.5, True, "32"])
def test_a_batch_size_is_a_positive_whole_number(detector, batch_size):
    with pytest.raises(InputError, match="positive whole number"):
        jaxuq.capture(apply, W, batch_size=batch_size)
    with pytest.raises(InputError, match="positive whole number"):
        jaxuq.guard(jaxuq.capture(apply, W), detector, batch_size=batch_size)
