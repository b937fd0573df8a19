"""Captured rows know their weights, and are otherwise like any other rows."""

import dataclasses
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from perceptron import initial, trained

import jaxuq
from jaxuq._core.types import fingerprint_of
from jaxuq._data.origin import weights
from jaxuq._detector.identity import model_changed

RANDOM = np.random.default_rng(0)
X, NEW = RANDOM.normal(size=(2, 512, 12)).astype(np.float32)
SIZES = 12, 16, 16, 20
OWN, OTHER = initial(SIZES, 0), initial(SIZES, 1)
HEADS = {
    "affine": lambda x, w, b: x @ w + b,
    "cosine": lambda x, w, b: 9 * (x @ w) / jnp.linalg.norm(x, axis=1, keepdims=True),
    "capped": lambda x, w, b: 30 * jnp.tanh(9 * (x @ w + b) / 30),
}


def apply(params, x, head="capped"):
    for w, b in params[:-1]:
        x = jnp.tanh(x @ w + b)
    return HEADS[head](x, *params[-1])


def cast(params, dtype):
    return jax.tree.map(lambda x: x.astype(dtype), params)


def differ(a, b):
    assert fingerprint_of(a)
    assert fingerprint_of(b)
    return weights.differ(fingerprint_of(a), fingerprint_of(b))


@pytest.fixture(scope="module")
def forward():
    return jaxuq.capture(apply, OWN)


@pytest.fixture(scope="module")
def other():
    return jaxuq.capture(apply, OWN[:-1] + OTHER[-1:])


@pytest.fixture(scope="module")
def detector(forward):
    return jaxuq.fit(forward(X))


@pytest.mark.parametrize("head", HEADS)
def test_other_weights_are_refused_under_any_head(head, tmp_path):
    def captured(params):
        return jaxuq.capture(lambda params, x: apply(params, x, head), params)

    own = captured(OWN)
    train, held_out = own(X), own(NEW)
    labels = np.asarray(held_out.logits).argmax(1)
    detector = jaxuq.calibrate(
        jaxuq.fit(train, method=jaxuq.MaxSoftmax(), labels=train.logits.argmax(1)),
        held_out,
        labels=labels,
    )
    jaxuq.save(detector, tmp_path / "detector")
    detector = jaxuq.load(tmp_path / "detector")
    jaxuq.estimate_accuracy(detector, held_out)
    odd = np.where(np.arange(20) % 2, OTHER[-1][0], OWN[-1][0])
    for params in (
        OWN[:-1] + OTHER[-1:],
        [*OWN[:-1], (odd, OWN[-1][1])],
        OTHER[:-1] + OWN[-1:],
    ):
        rows = captured(params)(NEW)
        for call in (jaxuq.calibrate, jaxuq.estimate_accuracy):
            with pytest.raises(jaxuq.InputError, match="model has changed"):
                call(detector, rows)


@pytest.mark.parametrize("call", [jaxuq.discover, jaxuq.adapt])
def test_other_weights_are_refused_in_any_batch(forward, other, detector, call):
    held_out = forward(NEW)
    with pytest.raises(jaxuq.InputError, match="model has changed"):
        call(detector, [forward(-X), other(X)[:1]], held_out)


def test_a_fit_refuses_batches_of_two_models(forward, other):
    bare = jaxuq.Activations(forward(X).layers, forward(X).logits)
    with pytest.raises(jaxuq.InputError, match="batch at row 1024 comes from other"):
        jaxuq.fit_batches([bare, forward(-X), other(NEW)])


def test_half_precision_is_the_same_model_and_fine_tuning_is_not():
    def rows(params):
        return jaxuq.capture(apply, params)(X[:2])

    types = np.float32, np.float16, jnp.bfloat16
    same = [rows(cast(OWN, dtype)) for dtype in types]
    assert not any(differ(a, b) for a in same for b in same)
    tuned = trained(OWN, X, np.arange(512) % 20, 3, 1e-5)
    bias = [(OWN[0][0], OWN[0][1] + np.float32(1e-3) * (np.arange(16) == 7)), *OWN[1:]]
    for changed in map(rows, (tuned, bias)):
        assert all(differ(changed, x) for x in same)


@pytest.mark.parametrize("scale", [1e-7, 1e-4, 1, 1e6])
def test_no_array_is_changed_by_rounding(scale):
    random = np.random.default_rng(0)
    arrays = [random.normal(size=shape) for shape in [(), 3, 33, (300, 70), (5000, 2)]]
    arrays += [np.full(size, random.random()) for size in range(1, 4000, 97)]
    arrays = [np.asarray(scale * x, np.float32) for x in arrays]
    with np.errstate(over="ignore"):
        half = cast(arrays, np.float16)
    forms = arrays, half, cast(arrays, jnp.bfloat16), cast(half, jnp.bfloat16)
    found = [weights.fingerprint(x, weights.USED) for x in forms]
    assert not any(weights.differ(a, b) for a in found for b in found)


def test_one_class_of_a_thousand_is_noticed_in_bfloat16():
    head = np.random.default_rng(0).normal(size=(64, 1000)).astype(jnp.bfloat16)
    changed = head.copy()
    changed[:, 123] = head[:, 124]
    assert weights.differ(
        *(weights.fingerprint([x], weights.USED) for x in (head, changed))
    )


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_weights_that_a_function_closes_over_count(forward, wrap, kind):
    def rows(params):
        params = jax.tree.map(kind, params)
        return jaxuq.capture(wrap(lambda x: apply(params, x)))(X[:2])

    own = rows(OWN)
    assert not differ(own, forward(X))
    assert differ(own, rows(OTHER[:1] + OWN[1:]))


def test_an_added_adapter_is_another_model(forward):
    def adapted(params, x):
        base, (down, up) = params
        return apply(base, x + x @ down @ up)

    low_rank = np.ones((12, 2), np.float32), np.full((2, 12), 0.01, np.float32)
    assert differ(forward(X), jaxuq.capture(adapted, (OWN, low_rank))(X[:2]))


def test_state_names_layout_and_layers_are_not_the_model(forward):
    def stateful(step):
        state = {"key": jax.random.key(step), "step": jnp.int32(step)}
        state |= {"loss": jnp.full(16, float(step)), "renamed": OWN}
        return jaxuq.capture(lambda state, x: apply(state["renamed"], x), state)

    def transposed(params, x):
        return apply([(w.T, b) for w, b in params], x)

    for same in (
        stateful(1),
        stateful(2),
        jaxuq.capture(transposed, [(w.T, b) for w, b in OWN]),
        jaxuq.capture(apply, OWN, layers="logits:input", batch_size=32),
    ):
        assert not differ(forward(X), same(X[:33]))


def test_a_table_for_one_length_of_input_is_not_the_model():
    def pooled(params, x):
        table = np.linspace(0, 1, x.shape[1], dtype=np.float32)
        return apply(params, jnp.tanh(x + table[:, None]).mean(1))

    forward = jaxuq.capture(pooled, OWN)
    assert not differ(*(forward(X[: 2 * n].reshape(2, n, 12)) for n in (16, 5)))


def test_the_fingerprint_follows_the_rows(other, detector):
    rows = other(NEW)
    bare = jaxuq.Activations(rows.layers, rows.logits)
    assert jax.tree.structure(rows) == jax.tree.structure(bare)
    chex.assert_trees_all_equal(rows, bare)
    assert [x.name for x in dataclasses.fields(rows)] == ["layers", "logits", "mask"]
    assert not model_changed(detector, bare)
    for found in (
        rows[:1],
        jax.device_get(rows),
        jax.tree.map(lambda *parts: np.concatenate(parts), rows, bare),
        dataclasses.replace(rows, mask=np.ones(512, bool)),
        pickle.loads(pickle.dumps(rows)),
        jax.jit(other)(NEW),
        jax.jit(lambda x: other(x))(NEW),
        jax.vmap(other)(NEW.reshape(2, 256, 12)),
    ):
        assert model_changed(detector, found)


def test_a_shared_trace_lends_no_model_the_fingerprint_of_another(forward, other):
    detector, traces = jaxuq.fit(other(X)), []

    @jax.jit
    def passed(rows):
        traces.append("rows")
        return rows

    @jax.jit
    def called(forward, x):
        traces.append("forward")
        return forward(x)

    swapped = jax.tree.unflatten(jax.tree.structure(forward), jax.tree.leaves(other))
    passed(forward(NEW)), called(forward, NEW)
    for rows in (passed(other(NEW)), called(swapped, NEW), swapped(NEW)):
        assert not model_changed(detector, rows)
    assert traces == ["rows", "forward"]


def test_a_guard_reads_no_weights_on_the_host(detector, monkeypatch):
    monkeypatch.delattr(weights, "fingerprint")
    assert jaxuq.guard(jaxuq.capture(apply, OWN), detector)(NEW[:2]).score.shape == (2,)
