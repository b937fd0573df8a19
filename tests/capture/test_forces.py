"""Outputs that are the gradient of an energy, whose forward pass has the layers."""

import functools

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from networks import KEY, Block, Deep, Scanned, build, build_nnx, close, init, normal

import jaxuq

X = normal(5, 4)
W = {"a": normal(4, 6), "b": normal(6, 6), "c": normal(6, 5), "d": normal(5, 1)}


def perceptron(w, x):
    for name in "abc":
        x = jax.nn.silu(x @ w[name])
    return x @ w["d"]


def linen(model, x=X):
    return model, init(model, x)


def haiku():
    model = hk.transform(lambda x: hk.nets.MLP([6, 6, 5, 1])(x))
    return model, init(model, X)


def nnx_model(rngs):
    sizes = (4, 6), (6, 5), (5, 1)
    first, second, last = (nnx.Linear(*size, rngs=rngs) for size in sizes)
    return nnx.Sequential(first, nnx.silu, second, nnx.silu, last)


MODELS = {
    "function": lambda: (perceptron, W),
    "jitted": lambda: (jax.jit(perceptron), W),
    "rematerialised": lambda: (jax.checkpoint(perceptron), W),
    "linen": lambda: linen(Deep(3)),
    "nn.jit": lambda: linen(Deep(3, nn.jit(Block))),
    "nn.remat": lambda: linen(Deep(3, nn.remat(Block))),
    "nn.scan": lambda: linen(Scanned(), X[:, None]),
    "nnx": lambda: (build_nnx(nnx_model),),
    "equinox": lambda: (build(lambda: eqx.nn.MLP(4, 1, 6, 3, key=KEY)),),
    "haiku": haiku,
}


def by_vjp(energy, x):
    value, pull = jax.vjp(energy, x)
    return -pull(jnp.ones_like(value))[0]


GRADIENTS = {
    "grad": lambda energy, x: -jax.grad(lambda x: energy(x).sum())(x),
    "value_and_grad": lambda energy, x: jax.value_and_grad(lambda x: energy(x).sum())(
        x
    )[1],
    "vjp": by_vjp,
    "of jit": lambda energy, x: jax.grad(jax.jit(lambda x: energy(x).sum()))(x),
    "jacfwd": lambda energy, x: jax.vmap(jax.jacfwd(lambda x: energy(x[None]).sum()))(
        x
    ),
    "vmap": lambda energy, x: jax.vmap(jax.grad(lambda x: energy(x[None]).sum()))(x),
}


def energy(name, model, x):
    return model(x[:, None] if name == "nn.scan" else x)


@functools.cache
def layers_of_energy(name):
    return jaxuq.capture(*MODELS[name](), call=functools.partial(energy, name))(
        X
    ).layers


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *((model, "grad") for model in MODELS),
        *(("linen", x) for x in [*GRADIENTS][1:]),
        ("function", "jacfwd"),
    ],
)
def test_the_layers_are_those_of_the_energy(name, way):
    def forces(model, x):
        return GRADIENTS[way](lambda x: energy(name, model, x), x)

    expected = layers_of_energy(name)
    rows = jaxuq.capture(*MODELS[name](), call=forces)(X)
    assert rows.logits.shape == X.shape
    if name == "nn.scan":  # Its steps are named after the loop.
        expected = {k.replace("blocks", "scan"): x for k, x in expected.items()}
    jax.tree.map(close, rows.layers, expected)


PAIRS = {"pair": normal(1, 4), **W}


def pair_layers(w, positions):
    squares = jnp.square(positions[..., None, :] - positions[..., None, :, :])
    return jnp.tanh(squares.sum(-1, keepdims=True) @ w["pair"] / 9)


def dense_forces(w, positions):
    return -jax.grad(lambda x: perceptron(w, pair_layers(w, x).sum(-2)).sum())(
        positions
    )


@pytest.mark.parametrize(
    ("shape", "pool"), [((5, 3, 3), None), ((5, 3, 3), "mean"), ((7, 3), "mean")]
)
def test_a_row_for_each_atom_or_for_each_molecule(shape, pool):
    x = normal(*shape)
    rows = jaxuq.capture(dense_forces, PAIRS, pool=pool)(x)
    hidden = jax.jit(lambda x: jax.nn.silu(pair_layers(PAIRS, x).sum(-2) @ W["a"]))(x)
    assert set(rows.layers) >= {"c", "logits:input"}
    first = jaxuq.capture(dense_forces, PAIRS, pool=pool, layers="a")(x).layers["a"]
    close(first, hidden.mean(1) if pool and x.ndim == 3 else hidden)
    close(rows.logits, jax.jit(dense_forces)(PAIRS, x))


def test_a_pair_potential_is_averaged_over_each_atoms_neighbours():
    def forces(w, x):
        return -jax.grad(lambda x: (pair_layers(w, x) @ w["a"][:, 0]).sum())(x)

    x = normal(5, 3, 3)
    rows = jaxuq.capture(forces, PAIRS, pool=None)(x)
    close(rows.layers["logits:input"], jax.jit(pair_layers)(PAIRS, x).mean(2))


def test_joined_molecules_have_a_row_for_each_real_atom():
    def atoms(w, x, senders, receivers):
        squares = jnp.square(x[senders] - x[receivers]).sum(1, keepdims=True)
        return jax.ops.segment_sum(jnp.tanh(squares @ w["pair"]), receivers, len(x))

    def forces(w, x, senders, receivers, sizes):
        def energy(x):
            ids = jnp.repeat(jnp.arange(3), sizes, total_repeat_length=len(x))
            each = perceptron(w, atoms(w, x, senders, receivers))
            return jax.ops.segment_sum(each, ids, 3).sum()

        return -jax.grad(energy)(x)

    x = np.pad(normal(5, 3), ((0, 2), (0, 0)))
    edges = np.array([[0, 1, 2, 3, 4, 5, 5], [1, 0, 3, 4, 2, 5, 5]])
    rows = jaxuq.capture(forces, PAIRS)(x, *edges, np.array([2, 3, 2]))
    assert set(rows.layers) == {"a", "b", "c", "logits:input"}
    close(rows.layers["a"], jax.nn.silu(jax.jit(atoms)(PAIRS, x, *edges) @ W["a"]))
    np.testing.assert_array_equal(rows.mask, np.arange(7) < 5)


def test_a_guard_that_read_the_backward_pass_still_finds_it():
    model = nn.Sequential([nn.Dense(6), nn.tanh, nn.Dense(1)])
    variables = init(model, X)
    first, last = variables["params"].values()
    rows = jaxuq.capture(
        model,
        variables,
        layers=["params/layers_0/kernel#0", "logits:input"],
        call=GRADIENTS["grad"],
    )(X)
    hidden = np.tanh(X @ first["kernel"] + first["bias"])
    close(rows.layers["logits:input"], (1 - hidden**2) * last["kernel"].T)
