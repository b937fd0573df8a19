"""Kinds of output: one logit, masked classes, and values that are no logits."""

import chex
import jax
import numpy as np
import pytest
from scipy import special
from support import KINDS, METHODS, blobs, each_method

import jaxuq

TRAIN, LABELS = blobs(3600)
TEST, _ = blobs(seed=1)


def with_logits(rows, logits):
    return jaxuq.Activations(rows.layers, logits)


def binary(size, seed, shape=(-1, 1)):
    rows, labels = blobs(size, seed, classes=2)
    return with_logits(rows, np.diff(rows.logits).reshape(shape)), labels


@pytest.mark.parametrize("name", each_method(*KINDS, "distances"))
def test_one_logit_is_two_classes(name):
    (train, labels), (test, _) = binary(3600, 0), binary(200, 1)
    pairs = [with_logits(x, x.logits * np.float32([-0.5, 0.5])) for x in (train, test)]
    one, two = (jaxuq.fit(x, labels, METHODS[name]) for x in (train, pairs[0]))
    chex.assert_trees_all_equal(one._state, two._state)
    np.testing.assert_allclose(
        jaxuq.score(one, test), jaxuq.score(two, pairs[1]), 1e-4, 1e-4
    )


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("layers", [True, False])
def test_a_guard_of_one_logit(shape, layers, tmp_path):
    rows, labels = binary(2000, 0, shape)
    rows = rows if layers else jaxuq.Activations({}, rows.logits)
    detector = jaxuq.fit(rows[1000:], labels[1000:, None], jaxuq.MaxSoftmax())
    rows, labels = rows[:1000], labels[:1000]
    z = rows.logits.ravel()
    detector = jaxuq.calibrate(
        detector, rows, labels=np.eye(2)[labels], max_error=0.05, per_class=True
    )
    assert detector.raw_threshold.shape == (2,)
    jaxuq.save(detector, tmp_path / "guard")
    guarded = jaxuq.guard(lambda x: x, jaxuq.load(tmp_path / "guard"))
    for verdict in (guarded(rows), jax.vmap(guarded)(rows)):
        np.testing.assert_array_equal(verdict.prediction.ravel(), z > 0)
        np.testing.assert_allclose(verdict.score.ravel(), special.expit(abs(z)), 1e-5)


def test_one_column_that_is_no_logit():
    rows, labels = binary(3600, 0)
    with pytest.raises(ValueError, match=r"from 0 to 1.*before the sigmoid"):
        jaxuq.fit(with_logits(rows, special.expit(rows.logits)), labels)
    logs = with_logits(rows, special.log_expit(rows.logits))
    with pytest.warns(jaxuq.InputWarning, match="class 1 is never predicted"):
        jaxuq.fit(logs, labels, jaxuq.Margin())


def test_vim_recovers_the_output_layer_beside_masks():
    head = np.random.default_rng(0).normal(size=(10, 3))
    train, test = (with_logits(x, x.layers["b"] @ head + 5) for x in (TRAIN, TEST))
    worst = train.logits == train.logits.min(1, keepdims=True)
    masked = with_logits(train, np.where(worst, -np.inf, train.logits))
    fits = (jaxuq.fit(x, LABELS, jaxuq.ViM(layers="b")) for x in (train, masked))
    np.testing.assert_allclose(*(jaxuq.score(d, test) for d in fits), 1e-3, 1e-3)


def test_vim_takes_logits_that_are_all_negative():
    train, test = (with_logits(x, x.logits - 100) for x in (TRAIN, TEST))
    detector = jaxuq.fit(train, LABELS, jaxuq.ViM())
    far = jaxuq.Activations(jax.tree.map(lambda x: x + 5, test.layers), test.logits)
    assert jaxuq.metrics.auroc(*(jaxuq.score(detector, x) for x in (test, far))) > 0.9


COMBINED = jaxuq.Combined([jaxuq.Margin(), jaxuq.Energy()])


@pytest.mark.parametrize("dtype", [np.float32, jax.numpy.bfloat16])
@pytest.mark.parametrize(
    ("method", "squash"),
    [
        *((x, special.softmax) for x in (jaxuq.MaxSoftmax(), jaxuq.Entropy())),
        *(
            (x, squash)
            for x in (jaxuq.Energy(), jaxuq.ViM(), COMBINED)
            for squash in (special.softmax, special.log_softmax)
        ),
    ],
)
def test_probabilities_are_named_where_logits_are_needed(method, squash, dtype):
    rows = with_logits(TRAIN, squash(TRAIN.logits, 1).astype(dtype))
    message = f"before (the )?{squash.__name__}"
    with pytest.raises(ValueError, match=message):
        jaxuq.fit(rows, LABELS, method)
    detector = jaxuq.fit(*blobs(3600, seed=2), method)
    with (
        pytest.warns(jaxuq.InputWarning, match="was fitted on logits"),
        pytest.raises(ValueError, match=message),
    ):
        jaxuq.calibrate(detector, rows)


@pytest.mark.parametrize(
    ("name", "squash"), [("softmax", special.log_softmax), ("latent", special.softmax)]
)
def test_probabilities_work_where_they_lose_nothing(name, squash):
    train, test = (with_logits(x, squash(x.logits, 1)) for x in (TRAIN, TEST))
    found = jaxuq.score(jaxuq.fit(train, LABELS, METHODS[name]), test)
    expected = jaxuq.score(jaxuq.fit(TRAIN, LABELS, METHODS[name]), TEST)
    np.testing.assert_allclose(found, expected, atol=1e-5)
