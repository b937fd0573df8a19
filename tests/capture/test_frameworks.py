"""Flax and Equinox models, against forward passes written out in NumPy."""

import subprocess
import sys
import tomllib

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
    Stack,
    build,
    close,
    filled,
    init,
    names,
    normal,
)
from support import ROOT

import jaxuq
from jaxuq._core.types import InputError

# One network in three frameworks: linear, batch norm, relu, dropout, linear.

X = normal(5, 4)
W1, B1, W2, B2 = normal(4, 6), normal(6), normal(6, 3), normal(3)
MEAN, VAR = B1[::-1].copy(), 1 + B1**2
HIDDEN = X @ W1 + B1
NORMED = (HIDDEN - MEAN) / np.sqrt(VAR + 1e-5)
LOGITS = np.maximum(NORMED, 0) @ W2 + B2
VARIABLES = {
    "params": {
        "hidden": {"kernel": W1, "bias": B1},
        "norm": {"scale": np.ones(6, np.float32), "bias": np.zeros(6, np.float32)},
        "head": {"kernel": W2, "bias": B2},
    },
    "batch_stats": {"norm": {"mean": MEAN, "var": VAR}},
}


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(not train, name="norm")(nn.Dense(6, name="hidden")(x))
        x = nn.Dropout(0.5, deterministic=not train, name="drop")(nn.relu(x))
        return nn.Dense(3, name="head")(x)


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.hidden = nnx.Linear(4, 6, rngs=rngs)
        self.norm = nnx.BatchNorm(6, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(6, 3, rngs=rngs)
        for collection in VARIABLES.values():
            nnx.update(self, jax.tree.map(jnp.array, collection))

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.norm(self.hidden(x)))))


def linear(weight, bias):
    layer = eqx.filter_eval_shape(eqx.nn.Linear, *weight.shape, key=KEY)
    return eqx.tree_at(lambda m: (m.weight, m.bias), layer, (weight.T, bias))


class Equinox(eqx.Module):
    hidden: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    drop: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self):
        self.hidden, self.head = linear(W1, B1), linear(W2, B2)
        self.norm = eqx.nn.BatchNorm(6, "batch", mode="ema")
        self.drop = eqx.nn.Dropout(0.5)

    def __call__(self, x, state):
        x, state = self.norm(self.hidden(x), state)
        return self.head(self.drop(jax.nn.relu(x))), state


def stateful_equinox():
    model, state = eqx.nn.make_with_state(Equinox)()
    return model, state.set(model.norm.ema_state_index, (MEAN, VAR))


MODELS = {
    "linen": lambda: (Linen(), VARIABLES),
    "bound": lambda: (Linen().bind(VARIABLES),),
    "nnx": lambda: (Nnx(),),
    "equinox": stateful_equinox,
}


@pytest.fixture(params=MODELS, scope="module")
def model(request):
    return MODELS[request.param]()


def test_layers_and_logits_are_those_of_inference(model):
    with jax.checking_leaks():
        rows = jaxuq.capture(*model, layers=["hidden", "n*", "head:input"])(X)
    assert set(rows.layers) == {"hidden", "norm", "head:input"}
    close(rows.layers["hidden"], HIDDEN)
    close(rows.layers["norm"], NORMED)
    close(rows.layers["head:input"], np.maximum(NORMED, 0))
    close(rows.logits, LOGITS)


def test_listing_is_in_order_and_needs_only_shapes(model):
    found = jaxuq.list_layers(*model, inputs=jax.ShapeDtypeStruct((9, 4), jnp.float32))
    expected = {"hidden": (9, 6), "norm": (9, 6), "drop": (9, 6), "head": (9, 3)}
    assert list(found.items()) == list(expected.items())


def test_default_skips_logits_and_dropout(model):
    assert names(jaxuq.capture(*model), X) == {"norm", "logits:input", "input"}


def test_the_default_has_what_the_classifier_reads(model):
    close(jaxuq.capture(*model)(X).layers["logits:input"], np.maximum(NORMED, 0))


def test_big_endian_inputs_give_the_native_result(model):
    forward = jaxuq.capture(*model)
    close(forward(X).logits, LOGITS)
    close(forward(X.astype(">f4")).logits, LOGITS)


def test_works_closed_over_and_as_an_argument(model):
    forward = jaxuq.capture(*model)
    close(jax.jit(forward)(X).logits, LOGITS)
    apply = jax.jit(lambda forward, x: forward(x).logits)
    close(apply(forward, X), LOGITS)
    halved = jax.tree.map(lambda w: w / 2 if w.shape == (3,) else w, forward)
    close(apply(halved, X), LOGITS - B2 / 2)


def test_one_forward_pass(model):
    program = jax.jit(jaxuq.capture(*model, layers="*")).lower(X).as_text()
    assert program.count("dot_general") == 2


def test_gradients_reach_the_inputs(model):
    forward = jaxuq.capture(*model, layers="hidden")
    gradient = jax.grad(lambda x: forward(x).layers["hidden"].sum())(X)
    close(gradient, np.tile(W1.sum(1), (5, 1)))


def test_no_rows(model):
    rows = jaxuq.capture(*model)(X[:0])
    assert (rows.layers["norm"].shape, rows.logits.shape) == ((0, 6), (0, 3))


def test_wrong_name_lists_the_right_ones(model):
    with pytest.raises(InputError, match=r"'hiden'.*'hidden', 'norm', 'drop', 'head'"):
        jaxuq.capture(*model, layers=["norm", "hiden"])(X)


def test_guard_is_exported_for_any_batch_size(model):
    forward = jaxuq.capture(*model)
    rows = forward(normal(50, 4))
    detector = jaxuq.fit(rows, rows.logits.argmax(-1), jaxuq.MaxSoftmax())
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), jnp.float32)
    exported = jax.export.export(jax.jit(jaxuq.guard(forward, detector)))(batch)
    verdict = jax.export.deserialize(exported.serialize()).call(X)
    np.testing.assert_array_equal(verdict.prediction, LOGITS.argmax(1))
    close(verdict.score, jaxuq.score(detector, forward(X)))


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (lambda: (np.tanh,), {}, "Write it with jax.numpy"),
        (lambda: (VARIABLES,), {}, "Expected a function"),
        (lambda: (Nnx().__call__,), {}, r"model itself.*model\.__call__\(x\)"),
        (lambda: (Linen(),), {}, "needs its variables"),
        (lambda: (Linen(), VARIABLES["params"]), {}, "every collection"),
        (lambda: (Linen(), {"params": VARIABLES["params"]}), {}, "batch_stats"),
        (lambda: (Nnx(), VARIABLES), {}, "model alone"),
        (lambda: stateful_equinox()[:1], {}, r"eqx\.nn\.State"),
        (MODELS["linen"], {"pool": "sum"}, "'mean', 'max', 'first', 'last'"),
        (MODELS["linen"], {"layers": [0]}, "list of names"),
        (MODELS["linen"], {"mask": X > 0}, "function of the call's arguments"),
        (MODELS["linen"], {"mask": lambda x: x > 0}, "fits none"),
        (MODELS["linen"], {"call": "encode"}, "must be a function"),
        (MODELS["linen"], {"call": lambda m, x: (m(x), x)}, r"model\(x\)\[0\]"),
        (MODELS["linen"], {"call": lambda m, x: m(x)[None]}, r"\[n, classes\]"),
        (MODELS["linen"], {"call": lambda m, x: m(x, True)}, "train=False"),
    ],
)
def test_bad_input_names_the_fix(arguments, settings, message):
    with pytest.raises(InputError, match=message):
        jaxuq.capture(*arguments(), **settings)(X)


def test_a_wrapper_is_told_what_to_pass():
    class Pretrained:
        params = VARIABLES["params"]

        @property
        def module(self):
            return Linen()

        def __call__(self, x):
            return self.module.apply(VARIABLES, x)

    with pytest.raises(InputError, match=r"model\.module, \{'params': model\.params"):
        jaxuq.capture(Pretrained())


@pytest.mark.parametrize("framework", ["linen", "nnx", "equinox"])
def test_a_training_step_may_donate_the_weights(framework):
    model = jax.tree.map(
        lambda x: jnp.array(x) if eqx.is_array(x) else x, MODELS[framework]()
    )
    forward = jaxuq.capture(*model)
    weights = [x for x in jax.tree.leaves(model) if eqx.is_inexact_array(x)]
    jax.jit(lambda weights: [w + 1 for w in weights], donate_argnums=0)(weights)
    assert all(w.is_deleted() for w in weights)
    close(forward(X).logits, LOGITS)


def test_numpy_weights_may_change_in_place():
    variables = jax.tree.map(np.array, VARIABLES)
    forward = jaxuq.capture(Linen(), variables)
    variables["params"]["head"]["bias"] += 1
    close(forward(X).logits, LOGITS)


# linen


def test_linen_jitted_blocks_have_their_own_paths():
    block = nn.jit(Block)
    earlier = Stack(1, block)
    jaxuq.list_layers(earlier, init(earlier, X), inputs=X)
    variables = init(Deep(3), X)
    expected = jaxuq.capture(Deep(3), variables, layers=["*/*", "*/*/up"])(X).layers
    found = jaxuq.capture(Deep(3, block), variables, layers=["*/*", "*/*/up"])(X).layers
    assert len(expected) == 6
    jax.tree.map(close, found, expected)


def test_linen_ignores_stale_intermediates():
    stale = {"hidden": {"__call__": (np.zeros((5, 6), np.float32),)}}
    variables = {**VARIABLES, "intermediates": stale}
    forward = jaxuq.capture(Linen(), variables, layers="hidden")
    close(forward(X).layers["hidden"], HIDDEN)


def test_linen_flags():
    class Flagged(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(3)(nn.Dropout(0.5)(nn.Dense(6)(x), not train))

    variables = filled(jax.eval_shape(lambda: Flagged().init(KEY, X, False)))
    forward = jaxuq.capture(Flagged(), variables)
    close(forward(X, train=False).logits, Flagged().apply(variables, X, False))
    for wrong in (
        lambda: forward(X),
        lambda: forward(X, train=True),
        lambda: jax.jit(forward)(X, train=False),
    ):
        with pytest.raises(InputError, match="train=False"):
            wrong()


def test_repeated_calls_tuples_and_picked_logits():
    class Pair(nn.Module):
        def __call__(self, x):
            return 2 * x, {"side": -x}

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            shared = nn.Dense(4, use_bias=False, name="shared")
            x, side = Pair(name="pair")(shared(shared(x)))
            return {"logits": nn.Dense(3, name="head")(x), **side}

    variables = init(Model(), X)
    found = jaxuq.list_layers(Model(), variables, inputs=X)
    assert list(found) == ["shared#0", "shared#1", "pair.0", "pair.1.side", "head"]
    rows = jaxuq.capture(
        Model(), variables, layers="*", call=lambda model, x: model(x)["logits"]
    )(X)
    w = variables["params"]["shared"]["kernel"]
    close(rows.layers["shared#0"], X @ w)
    close(rows.layers["shared#1"], X @ w @ w)
    close(rows.layers["pair.1.side"], -X @ w @ w)
    close(rows.logits, rows.layers["head"])


@pytest.mark.parametrize("transform", [nn.remat, nn.jit])
def test_inside_remat_and_jit(transform):
    model = Deep(1, transform(Block))
    variables = init(model, X)
    logits = model.apply(variables, X)  # Leaves a trace without taps in the cache.
    rows = jaxuq.capture(model, variables, layers="trunk/block0/up")(X)
    up = variables["params"]["trunk"]["block0"]["up"]
    close(rows.layers["trunk/block0/up"], X @ up["kernel"] + up["bias"])
    close(rows.logits, logits)


def test_a_recurrent_layer_is_captured_but_not_its_cell():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3)(nn.RNN(nn.SimpleCell(6), name="rnn")(x)[:, -1])

    x = normal(5, 7, 4)
    variables = init(Model(), x)
    assert list(jaxuq.list_layers(Model(), variables, inputs=x)) == ["rnn", "Dense_0"]
    forward = jaxuq.capture(Model(), variables, pool="last")
    rows, head = forward(x), variables["params"]["Dense_0"]
    close(rows.layers["rnn"] @ head["kernel"] + head["bias"], rows.logits)
    assert np.isfinite(jax.grad(lambda x: forward(x).logits.sum())(x)).all()


@pytest.mark.parametrize("rows", [1, 7])
def test_what_does_not_depend_on_the_inputs_is_no_layer(rows):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(9, 4, name="words")(tokens)
            return nn.Dense(3)((x + nn.Embed(7, 4)(jnp.arange(7))).mean(1))

    tokens = np.zeros((rows, 7), np.int32)
    forward = jaxuq.capture(Model(), init(Model(), tokens))
    assert names(forward, tokens) == {"words", "logits:input"}


# NNX


def test_nnx_model_is_neither_changed_nor_followed():
    model = Nnx()
    forward = jaxuq.capture(model)
    forward(X)
    assert type(model.norm) is nnx.BatchNorm
    assert not model.drop.deterministic
    assert not model.norm.use_running_average
    np.testing.assert_array_equal(model.norm.mean[...], MEAN)
    model(X)  # A training pass, which moves the statistics.
    close(forward(X).logits, LOGITS)


def test_nnx_references_are_not_followed():
    model = Nnx()
    model.head.bias = nnx.Param(jnp.array(B2), ref=True)
    forward = jaxuq.capture(model)
    model.head.bias[...] += 1
    close(forward(X).logits, LOGITS)


def test_nnx_flags_in_the_call_are_overridden():
    def call(model, x):
        x = model.norm(model.hidden(x), use_running_average=False)
        return model.head(model.drop(nnx.relu(x), deterministic=False))

    close(jaxuq.capture(Nnx(), call=call)(X).logits, LOGITS)


@pytest.mark.parametrize("transform", [nnx.remat, nnx.jit])
def test_nnx_inside_a_transformation(transform):
    model = nnx.Sequential(Nnx())
    call = transform(lambda model, x: model(x))
    rows = jaxuq.capture(model, layers="layers/0/norm", call=call)(X)
    close(rows.layers["layers/0/norm"], NORMED)


# Equinox


def test_equinox_model_is_not_changed():
    model, state = stateful_equinox()
    jaxuq.capture(model, state)(X)
    assert type(model.norm) is eqx.nn.BatchNorm
    assert not model.norm.inference
    np.testing.assert_array_equal(state.get(model.norm.ema_state_index), (MEAN, VAR))


def test_equinox_mlp():
    model = build(lambda: eqx.nn.MLP(4, 4, 4, depth=2, key=KEY))
    rows, first = jaxuq.capture(model)(X), model.layers[0]
    assert set(rows.layers) == {"layers/0", "layers/1", "logits:input", "input"}
    close(rows.layers["layers/0"], X @ first.weight.T + first.bias)


def test_equinox_arrays_must_share_a_batch():
    forward = jaxuq.capture(linear(W1, B1), call=lambda model, x, y: model(x))
    with pytest.raises(InputError, match=r"same batch.*\(5, 4\), \(6,\)"):
        forward(X, B1)


@pytest.mark.parametrize("rank", [1, 2])
def test_equinox_maps_are_channels_first_and_sequences_are_not(rank):
    """Every axis has the same length, so shapes cannot tell the layouts apart."""
    model = build(
        lambda: eqx.nn.Sequential(
            [
                eqx.nn.Conv(rank, 4, 4, 1, use_bias=False, key=KEY),
                eqx.nn.Lambda(jax.nn.relu),
                eqx.nn.Lambda(lambda x: x.reshape(4, -1).T),
                eqx.nn.Linear(4, 4, use_bias=False, key=KEY),
                eqx.nn.Linear(4, 3, key=KEY),
            ]
        )
    )

    def call(model, x):
        return model[4](jax.vmap(model[3])(model[:3](x)).mean(0))

    x = normal(4, 4, *[4] * rank)
    layers = jaxuq.capture(model, layers="layers/*", call=call)(x).layers
    tokens = x.reshape(4, 4, -1).swapaxes(1, 2) @ model[0].weight.reshape(4, 4).T
    active = np.maximum(tokens, 0).mean(1)
    close(layers["layers/0"], tokens.mean(1))
    close(layers["layers/1"], active)
    close(layers["layers/2"], active)
    close(layers["layers/3"], active @ model[3].weight.T)


def test_equinox_attention():
    class Model(eqx.Module):
        attention: eqx.nn.MultiheadAttention
        head: eqx.nn.Linear

        def __call__(self, x):
            return self.head(self.attention(x, x, x)[0])

    model = Model(
        build(lambda: eqx.nn.MultiheadAttention(2, 6, key=KEY)), linear(W2, B2)
    )
    x, layers = normal(5, 7, 6), ["attention", "attention/key_proj"]
    rows = jaxuq.capture(model, layers=layers, pool="first")(x)
    close(rows.layers[layers[0]] @ W2 + B2, rows.logits)
    close(rows.layers[layers[1]], x[:, 0] @ model.attention.key_proj.weight.T)


@pytest.mark.parametrize("flag", ["deterministic", "train"])
def test_an_nnx_module_whose_mode_only_set_view_changes(flag):
    class Noise(nnx.Module):
        def __init__(self):
            self.is_on = True

        def __call__(self, x):
            return x + jax.random.normal(KEY, x.shape) if self.is_on else x

    def by_deterministic(self, deterministic=None, **others):
        self.is_on = not deterministic

    def by_train(self, train=None):
        self.is_on = train

    Noise.set_view = by_train if flag == "train" else by_deterministic
    first, last = (nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    model = nnx.Sequential(first, Noise(), last)
    close(jaxuq.capture(model)(X).logits, last(first(X)))
    assert model.layers[1].is_on


@pytest.mark.slow
def test_only_nnx_models_need_nnx():
    """Flax 0.12.12 cannot import it under JAX 0.12.2."""
    code = """if True:
        import sys
        sys.modules["flax.nnx"] = None
        import flax.linen as nn, jax, numpy as np, jaxuq, jaxuq._cli.main

        model, x = nn.Sequential([nn.Dense(4), nn.relu, nn.Dense(3)]), np.ones((5, 4))
        assert len(jaxuq.capture(model, model.init(jax.random.key(0), x))(x)) == 5
    """
    subprocess.run([sys.executable, "-c", code], check=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert not [x for x in project["dependencies"] if "!=" in x or "<" in x]
