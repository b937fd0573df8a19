"""Which layers are chosen, by name and by default."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from networks import (
    KEY,
    RELEASED,
    Deep,
    Scanned,
    Stack,
    close,
    init,
    names,
    normal,
)
from sklearn.metrics import roc_auc_score
from support import ROOT

import jaxuq
from jaxuq_studies.data import sources
from jaxuq_studies.data.datasets import hold_out

X = normal(5, 4)


@pytest.mark.parametrize(
    ("blocks", "layers", "expected"),
    [
        (1, None, {"trunk/block0/up", "trunk"}),
        (2, None, {"trunk/block0", "trunk"}),
        (6, None, {"trunk/block1", "trunk/block3", "trunk"}),
        (2, "trunk/*", {"trunk/block0", "trunk/block1"}),
        (2, "*/*/down:input", {"trunk/block0/down:input", "trunk/block1/down:input"}),
    ],
)
def test_selection(blocks, layers, expected):
    forward = jaxuq.capture(Deep(blocks), init(Deep(blocks), X), layers=layers)
    assert names(forward, X) == expected | (
        {"logits:input", "input"} if layers is None else set()
    )


def test_default_looks_inside_a_head():
    model = Stack(1)
    assert names(jaxuq.capture(model, init(model, X)), X) == {
        "block0/up",
        "logits:input",
        "input",
    }


def test_the_classifiers_input_is_not_the_last_name():
    (model, variables), _ = RELEASED["linen_perceptron"]()
    rows, head = jaxuq.capture(model, variables)(X), variables["params"]["layers_22"]
    close(rows.layers["logits:input"] @ head["kernel"] + head["bias"], rows.logits)
    close(rows.layers["logits:input"], np.tanh(rows.layers["layers_20"]))


def test_the_guide_names_the_classifiers_input():
    guide = (ROOT / "docs" / "guide.md").read_text(encoding="utf-8")
    assert '"logits:input"' in guide
    assert "layers)[-1]" not in guide


@pytest.mark.slow
def test_vim_on_a_trained_relu_network_reads_the_classifiers_input():
    task, optimizer = hold_out(sources.load("mnist"), [7]), optax.adam(1e-3)
    hidden = [layer for _ in range(4) for layer in (nn.Dense(256), nn.relu)]
    model = nn.Sequential([*hidden, nn.Dense(9)])

    def loss(variables, x, labels):
        logits = model.apply(variables, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(carry, batch):
        updates, state = optimizer.update(jax.grad(loss)(carry[0], *batch), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    x, labels = task.train.images[:53_000], task.train.labels[:53_000]
    variables = model.init(KEY, x[:1])
    carry = variables, optimizer.init(variables)
    batches = x.reshape(-1, 200, 784), labels.reshape(-1, 200)
    for _ in range(3):
        carry = jax.lax.scan(step, carry, batches)[0]
    forward = jaxuq.capture(model, carry[0])
    train, test = forward(x[:10_000]), forward(task.test.images)
    close(test.layers["logits:input"], np.maximum(test.layers["layers_6"], 0))
    detector = jaxuq.fit(train, labels[:10_000], jaxuq.ViM(layers=["logits:input"]))
    assert roc_auc_score(task.test.labels >= 0, jaxuq.score(detector, test)) >= 0.862


def test_a_linear_model_has_its_inputs():
    layers = jaxuq.capture(nn.Dense(3), init(nn.Dense(3), X))(X).layers
    assert set(layers) == {"logits:input", "input"}
    close(layers["logits:input"], X)


HEADS = {
    "mean": lambda h: h.mean(1),
    "first": lambda h: h[:, 0, :3],
    "linear": lambda h: h.mean(1) @ normal(4, 3),
    "prototypes": lambda h: -jnp.square(h.mean(1)[:, None] - normal(3, 4)).sum(-1),
}


@pytest.mark.parametrize("head", HEADS)
def test_an_encoder_with_a_head_in_call_keeps_its_last_block(head):
    x, model = normal(5, 7, 4), Stack(6)
    variables = init(model, x)
    forward = jaxuq.capture(model, variables, call=lambda m, x: HEADS[head](m(x)))
    layers, features = forward(x).layers, model.apply(variables, x).mean(1)
    close(layers["block5"], features)
    close(layers["logits:input"], features)


@pytest.mark.parametrize(
    "end", [lambda x: x.mean(1), lambda x: nn.log_softmax(x)[:, -1]]
)
def test_logits_by_position_are_no_hidden_layer(end):
    x, model = normal(5, 7, 4), nn.Sequential([nn.Dense(6), nn.tanh, nn.Dense(50)])
    layers = jaxuq.capture(model, init(model, x), call=lambda m, x: end(m(x)))(x).layers
    assert {k: v.shape[1] for k, v in layers.items()} == {
        "layers_0": 6,
        "logits:input": 6,
        "input": 8,
    }


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("rows", [1, 5])
def test_one_logit(shape, rows):
    model = nn.Sequential([nn.Dense(6), nn.tanh, nn.Dense(1)])
    variables = init(model, X)
    found = jaxuq.capture(model, variables, call=lambda m, x: m(x).reshape(shape))(
        X[:rows]
    )
    close(found.logits, model.apply(variables, X[:rows]).reshape(shape))
    close(found.layers["logits:input"], np.tanh(found.layers["layers_0"]))


class Scores(nn.Module):
    """Its first output has no features."""

    @nn.compact
    def __call__(self, x):
        return x.sum(1), x @ self.param("w", nn.initializers.ones, (4, 6))


class Choice(nn.Module):
    """Its output is no float, so it cannot stand for its insides."""

    @nn.compact
    def __call__(self, x):
        return nn.Dense(6, name="inner")(x).argmax(-1)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (lambda: [Scores(), lambda _, x: x, nn.Dense(3)], "layers_0.1"),
        (lambda: [Choice(), lambda i: nn.one_hot(i, 6), nn.Dense(3)], "layers_0/inner"),
    ],
)
def test_the_default_finds_a_layer_that_is_listed(layers, expected):
    model = nn.Sequential(layers())
    variables = init(model, X)
    assert expected in jaxuq.list_layers(model, variables, inputs=X)
    assert names(jaxuq.capture(model, variables), X) == {
        expected,
        "logits:input",
        "input",
    }


def test_weights_that_no_submodule_holds_still_give_layers():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            for i in range(3):
                x = nn.tanh(x @ self.param(f"w{i}", nn.initializers.ones, (4, 4)))
            return nn.Dense(3)(x)

    found = names(jaxuq.capture(Model(), init(Model(), X)), X)
    assert found == {"params/w0", "params/w1", "params/w2", "logits:input", "input"}


def blocks(w, x):
    return jnp.tanh(jnp.tanh(x @ w) @ w)


@pytest.mark.parametrize(
    "trunk",
    [
        lambda w, x: jax.lax.while_loop(
            lambda s: s[0] < 3, lambda s: (s[0] + 1, blocks(w, s[1])), (0, x)
        )[1],
        lambda w, x: jax.lax.cond(w[0, 0] > 0, blocks, lambda w, x: x, w, x),
        lambda w, x: jax.lax.map(lambda row: blocks(w, row), x),
    ],
    ids=["while", "cond", "map"],
)
def test_depth_out_of_reach_gives_a_warning(trunk):
    forward = jaxuq.capture(lambda w, x: trunk(w, x) @ w, normal(4, 4))
    with pytest.warns(jaxuq.InputWarning, match="do not span the model's depth"):
        close(forward(X).layers["logits:input"], trunk(normal(4, 4), X))


def test_a_guard_pools_only_what_its_detector_reads():
    widths, x = [], normal(30, 7, 4)

    def pool(x, real):
        widths.append(x.shape[-1])
        return x.mean(1)

    model = nn.Sequential([nn.Dense(5), nn.Dense(6), nn.Dense(3), lambda x: x[:, 0]])
    forward = jaxuq.capture(model, init(model, x), pool=pool)
    rows = forward(x)
    method = jaxuq.NearestNeighbors(2, layers=["layers_0"])
    detector = jaxuq.fit(rows, rows.logits.argmax(1), method)
    detector = jaxuq.calibrate(detector, forward(x + 0.1))
    assert set(widths) == {5, 6}
    widths.clear()
    close(jaxuq.guard(forward, detector)(x).score, jaxuq.score(detector, rows))
    assert widths == [5]


def test_a_guard_that_reads_no_sequence_needs_no_mask():
    x, model = normal(30, 7, 4), Scanned()
    forward = jaxuq.capture(model, init(model, x), mask=lambda x: x[..., 0] > 0)
    rows = forward(x)
    method = jaxuq.NearestNeighbors(2, layers=["logits:input"])
    detector = jaxuq.fit(rows, rows.logits.argmax(1), method)
    detector = jaxuq.calibrate(detector, forward(x + 0.1))
    close(jaxuq.guard(forward, detector)(x).score, jaxuq.score(detector, rows))
