"""Blocks under `scan`, against the same blocks in a NumPy loop."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from networks import (
    KEY,
    Block,
    Deep,
    NnxScanned,
    Scanned,
    Step,
    build,
    build_nnx,
    close,
    init,
    names,
    normal,
)

import jaxuq

X = normal(5, 7, 4)
PARAMS = init(Scanned(), X)["params"]
DEFAULT = {"blocks@1", "blocks@3", "blocks@5", "logits:input", "input"}


def dense(params, x):
    return x @ params["kernel"] + params["bias"]


def block(params, x, tanh=jnp.tanh):
    return x + dense(params["down"], tanh(dense(params["up"], x)))


def by_hand(order=range(6)):
    """The stream after the stem, and after each block."""
    stream = [dense(PARAMS["stem"], X)]
    for i in order:
        params = jax.tree.map(lambda w, i=i: w[i], PARAMS["blocks"])
        stream.append(block(params, stream[-1], np.tanh))
    return stream


def in_nnx(wrap):
    model = build_nnx(lambda rngs: NnxScanned(rngs, wrap))
    nnx.update(model, jax.tree.map(jnp.asarray, PARAMS))
    return (model,)


MODELS = {
    "linen": lambda: (Scanned(), {"params": PARAMS}),
    "linen remat": lambda: (Scanned(nn.remat(Step)), {"params": PARAMS}),
    "nnx": lambda: in_nnx(lambda step: step),
    "nnx remat": lambda: in_nnx(nnx.remat),
}


@pytest.fixture(params=[False, True], ids=["remat", "remat3"])
def either_remat(request):
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", request.param)
    yield
    jax.config.update("jax_remat3", before)


def check_default(model):
    rows, stream = jaxuq.capture(*model)(X), by_hand()
    assert set(rows.layers) == DEFAULT
    for step in (1, 3, 5):
        close(rows.layers[f"blocks@{step}"], stream[step + 1].mean(1))
    close(rows.layers["logits:input"], stream[-1].mean(1))
    close(rows.logits, dense(PARAMS["head"], stream[-1].mean(1)))


@pytest.mark.parametrize("name", ["linen", "nnx"])
def test_the_default_spans_a_stack(name):
    check_default(MODELS[name]())


@pytest.mark.parametrize("name", ["linen remat", "nnx remat"])
def test_a_stack_under_remat(name, either_remat):
    check_default(MODELS[name]())


def test_modules_under_remat(either_remat):
    x, variables = X[:, 0], init(Deep(2), X[:, 0])
    expected = jaxuq.capture(Deep(2), variables)(x)
    jax.tree.map(close, jaxuq.capture(Deep(2, nn.remat(Block)), variables)(x), expected)


def test_each_step_and_its_insides_have_names():
    listed = list(jaxuq.list_layers(*MODELS["linen"](), inputs=X))
    steps = [f"blocks{part}@{i}" for i in range(6) for part in ("/up", "/down", "")]
    assert listed == ["stem", *steps, "head"]
    real = X[..., 0] > -0.5
    patterns = ["blocks@*", "blocks/up@2", "blocks@0:input", "blocks@4:input"]
    layers = jaxuq.capture(
        *MODELS["linen"](), layers=patterns, pool="max", mask=lambda x: x[..., 0] > -0.5
    )(X).layers
    stream = by_hand()
    up = dense(jax.tree.map(lambda w: w[2], PARAMS["blocks"]["up"]), stream[2])
    expected = {f"blocks@{i}": x for i, x in enumerate(stream[1:])}
    expected |= {
        "blocks/up@2": up,
        "blocks@0:input": stream[0],
        "blocks@4:input": stream[4],
    }
    assert set(layers) == set(expected)
    for name, x in expected.items():
        close(layers[name], x.max(1, where=real[..., None], initial=-np.inf))


def scanned(blocks, x, **options):
    return jax.lax.scan(lambda x, p: (block(p, x), None), x, blocks, **options)[0]


def indexed(blocks, x):
    def step(i, x):
        return block(jax.tree.map(lambda w: w[i], blocks), x)

    return jax.lax.fori_loop(0, 6, step, x)


def nested(blocks, x):
    pairs = jax.tree.map(lambda w: w.reshape(3, 2, *w.shape[1:]), blocks)
    step = jax.checkpoint(lambda x, pair: (scanned(pair, x), None))
    return jax.lax.scan(step, x, pairs)[0]


def tied(blocks, x):
    first = jax.tree.map(lambda w: w[0], blocks)
    return jax.lax.fori_loop(0, 6, lambda _, x: block(first, x), x)


def emitting(blocks, x):
    return jax.lax.scan(lambda x, p: (block(p, x),) * 2, x, blocks)[1][-1]


LOOPS = {
    "scan": (scanned, range(6)),
    "reversed": (lambda p, x: scanned(p, x, reverse=True, unroll=2), range(5, -1, -1)),
    "vmap": (jax.vmap(scanned, (None, 0)), range(6)),
    "fori_loop": (indexed, range(6)),
    "nested": (nested, range(6)),
    "tied": (tied, [0] * 6),
    "emitting": (emitting, range(6)),
}


def network(loop):
    def apply(params, x):
        x = loop(params["blocks"], dense(params["stem"], x))
        return dense(params["head"], x.mean(1))

    return apply


@pytest.mark.parametrize("loop", LOOPS)
def test_a_plain_functions_stack(loop):
    function, order = LOOPS[loop]
    rows, stream = jaxuq.capture(network(function), PARAMS)(X), by_hand(order)
    assert set(rows.layers) == {"scan@1", "scan@3", "scan@5", "logits:input", "input"}
    for step in (1, 3, 5):
        close(rows.layers[f"scan@{step}"], stream[step + 1].mean(1))
    close(rows.logits, dense(PARAMS["head"], stream[-1].mean(1)))


def test_an_equinox_stack():
    def call(model, x):
        def step(x, layer):
            return jnp.tanh(layer(x)), None

        return model[1](jax.lax.scan(step, x, model[0])[0])

    stack = eqx.filter_vmap(lambda key: eqx.nn.Linear(4, 4, key=key))
    model = build(
        lambda: eqx.nn.Sequential(
            [stack(jax.random.split(KEY, 3)), eqx.nn.Linear(4, 3, key=KEY)]
        )
    )
    x = X[:4, 0]
    layers = jaxuq.capture(model, call=call)(x).layers
    for i in range(3):
        x = np.tanh(x @ model[0].weight[i].T + model[0].bias[i])
        close(layers[f"scan@{i}"], x)


def test_gradients_pass_through_a_stack():
    forward = jaxuq.capture(network(scanned), PARAMS, layers="scan@1")
    two = jax.tree.map(lambda w: w[:2], PARAMS["blocks"])
    close(
        jax.grad(lambda x: forward(x).layers["scan@1"].sum())(X),
        jax.grad(lambda x: scanned(two, dense(PARAMS["stem"], x)).mean(1).sum())(X),
    )


def test_rows_keep_their_sharding():
    forward = jaxuq.capture(*MODELS["linen"]())
    with jax.set_mesh(
        jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Explicit,))
    ):
        layer = forward(jax.device_put(X, jax.P("rows"))).layers["blocks@1"]
    assert layer.sharding.spec[0] == "rows"
    close(layer, by_hand()[2].mean(1))


def test_no_array_holds_every_position_of_several_steps():
    forward = jaxuq.capture(*MODELS["linen"](), layers="blocks@*")
    program = jax.jit(forward).lower(X).as_text()
    assert program.count("dot_general") == 4  # The loop is still one.
    assert "<5x7x4xf32>" in program
    assert "x5x7x4xf32>" not in program


@pytest.mark.parametrize("by_index", [False, True])
def test_a_scan_over_time_is_no_stack(by_index):
    def apply(params, x):
        def cell(h, x):
            return jnp.tanh(dense(params["stem"], h + x))

        h = x[:, 0]
        if by_index:
            h = jax.lax.fori_loop(0, 7, lambda t, h: cell(h, x[:, t]), h)
        else:
            h = jax.lax.scan(lambda h, x: (cell(h, x), None), h, x.swapaxes(0, 1))[0]
        return dense(params["head"], h)

    assert list(jaxuq.list_layers(apply, PARAMS, inputs=X)) == ["head/kernel"]
    assert names(jaxuq.capture(apply, PARAMS), X) == {"logits:input", "input"}
