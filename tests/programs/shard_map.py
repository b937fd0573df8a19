"""Captures models under `shard_map`, on two devices. Run by test_operations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

jax.config.update("jax_num_cpu_devices", 2)

import jaxuq  # noqa: E402

mesh = jax.make_mesh((2,), ("devices",), (jax.sharding.AxisType.Auto,))
rng = np.random.default_rng(0)
x, w = (rng.normal(size=shape).astype(np.float32) for shape in ((6, 4), (4, 4)))


def captured(inside, spec):
    mapped = jax.shard_map(inside, mesh=mesh, in_specs=spec, out_specs=spec)
    return jaxuq.capture(lambda w, x: mapped(jnp.tanh(x @ w)) @ w, w)(x)


for statistic in (
    lambda h: h.mean(0),
    lambda h: jax.lax.pmean(h.mean(0), "devices"),
    lambda h: jax.lax.pmean(h, "devices"),
):
    with pytest.raises(jaxuq.InputError, match=r"other rows.*batch normalisation"):
        captured(lambda h, statistic=statistic: h - statistic(h), jax.P("devices"))

# Each row's own mean, with the rows or else the features shared among the devices
hidden = np.tanh(x @ w)
for rows in (
    captured(lambda h: h - h.mean(1, keepdims=True), jax.P("devices")),
    captured(
        lambda h: h - jax.lax.pmean(h.mean(1, keepdims=True), "devices"),
        jax.P(None, "devices"),
    ),
):
    expected = hidden - hidden.mean(1, keepdims=True)
    np.testing.assert_allclose(rows.layers["logits:input"], expected, atol=1e-5)
