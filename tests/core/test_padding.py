"""Outside `jit`, any batch size runs one of a few programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import blobs

import jaxuq
from jaxuq._core import padding
from jaxuq._detector import path

ROWS, LABELS = blobs(5000, widths=(7,))


@pytest.fixture(scope="module")
def guard():
    detector = jaxuq.fit(ROWS, LABELS, jaxuq.Mahalanobis())
    held_out, labels = blobs(300, seed=1, widths=(7,))
    return jaxuq.calibrate(detector, held_out, labels=labels)


def test_sizes_up_to_5000_compile_few_programs(guard, caplog):
    expected = np.asarray(jax.jit(jaxuq.score)(guard, ROWS))
    monitor = jaxuq.watch(guard)
    jax.clear_caches()
    with jax.log_compiles():
        for size in [*range(1, 40), *range(40, 5001, 124), 2048, 2049, 4096]:
            rows = jax.device_put(ROWS[:size])
            found = jaxuq.score(guard, rows)
            assert isinstance(found, jax.Array)
            np.testing.assert_allclose(found, expected[:size], 1e-4)
            jaxuq.accept(guard, rows)
            jaxuq.observe(monitor, rows)
    assert caplog.text.count("Compiling") == 3 * len(padding.SIZES)


def test_rows_that_a_jitted_function_closes_over(guard):
    expected = jaxuq.score(guard, ROWS)
    found = jax.jit(lambda detector: jaxuq.score(detector, ROWS))(guard)
    np.testing.assert_allclose(found, expected, 1e-4)
    closed = jax.jit(lambda x: x * jaxuq.score(guard, ROWS[:3]))(jnp.float32(1))
    np.testing.assert_allclose(closed, expected[:3], 1e-4)


def test_one_row_with_no_leading_axis(guard):
    found = jaxuq.score(guard, ROWS[3])
    assert found.shape == ()
    np.testing.assert_allclose(found, jaxuq.score(guard, ROWS[:5])[3], 1e-4)


@pytest.mark.parametrize("size", [32, 33])
def test_no_transfer_is_implicit(guard, size):
    rows = jax.device_put(ROWS[:size])
    jaxuq.score(guard, rows)
    with jax.transfer_guard("disallow"):
        assert jaxuq.score(guard, rows).shape == (size,)


@pytest.fixture
def on_an_accelerator(monkeypatch):
    monkeypatch.setattr(padding, "_is_on_cpu", lambda x: False)


@pytest.mark.usefixtures("on_an_accelerator")
def test_new_sizes_compile_nothing_on_an_accelerator(guard, caplog):
    expected = np.asarray(jaxuq.score(guard, ROWS[:128]))
    with jax.log_compiles():
        for size in range(40, 60):
            found = jaxuq.score(guard, jax.device_put(ROWS[:size]))
            assert isinstance(found, jax.Array)
            np.testing.assert_allclose(found, expected[:size], 1e-4)
        by_position = jax.tree.map(lambda x: x[:77].reshape(7, 11, -1), ROWS)
        assert jaxuq.score(guard, jax.device_put(by_position)).shape == (7, 11)
    assert "Compiling" not in caplog.text


@pytest.mark.usefixtures("on_an_accelerator")
def test_large_batches_are_cut_and_joined_on_the_accelerator(monkeypatch):
    monkeypatch.setattr(padding, "_MOST_COPIED", 0)
    monkeypatch.setattr(jax, "device_get", None)
    found = padding.in_chunks(jnp.negative, jnp.arange(70), most=32)
    np.testing.assert_array_equal(found, -np.arange(70))


def test_a_call_computes_only_what_it_returns(guard):
    # With labels, the branch for what `update` learns has searches of its own.
    unlabelled = jaxuq.calibrate(guard, blobs(300, seed=1, widths=(7,))[0])

    def program(use):
        return jax.jit(use).lower(unlabelled, ROWS[:32]).as_text()

    assert "while" in program(jaxuq.p_value)  # The search among held-out scores.
    assert "while" not in program(jaxuq.score)


def test_positions_in_numpy_reach_the_device_a_chunk_at_a_time(guard):
    rows, _ = path.admit(guard, jax.tree.map(lambda x: x.reshape(50, 100, -1), ROWS))
    assert np.shares_memory(rows.logits, ROWS.logits)
    assert isinstance(rows.logits, np.ndarray)
