"""Held-out rows that are training rows with a little noise, and rows that are not."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import perceptron
import pytest
from support import blobs, curve

import jaxuq
from jaxuq._data import projections
from jaxuq_studies.data import sources

TRAIN, LABELS = blobs(60_000, noise=2.5)
NEW, _ = blobs(2000, seed=1, noise=2.5)


def noisy(rows, noise):
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: np.float32(random.normal(x, noise * x.std(0))), rows)


def joined(first, second):
    return jax.tree.map(lambda x, y: np.r_[x, y], first, second)


def near_copies(share=r"\d+"):
    return pytest.warns(jaxuq.InputWarning, match=f"About ({share})% .* near-copies")


@functools.cache
def fitted(size):
    return jaxuq.fit(TRAIN[:size], LABELS[:size], jaxuq.MaxSoftmax())


@pytest.mark.parametrize("noise", [0.001, 0.01, 0.05])
@pytest.mark.parametrize("size", [500, 5000, 60_000])
def test_noisy_training_rows_are_noticed(size, noise, recwarn):
    jaxuq.calibrate(fitted(size), NEW)
    assert not recwarn
    with near_copies():
        jaxuq.calibrate(fitted(size), noisy(TRAIN[:500], noise))


def test_a_loaded_detector_gives_their_share(tmp_path):
    jaxuq.save(fitted(5000), tmp_path / "detector")
    rows = joined(noisy(TRAIN[:700], 0.01), NEW[:1300])
    with near_copies(r"3\d"):
        jaxuq.calibrate(jaxuq.load(tmp_path / "detector"), rows)


def test_a_few_are_usual(recwarn):
    jaxuq.calibrate(fitted(500), joined(noisy(TRAIN[:100], 0.01), NEW))
    assert not recwarn


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_exact_copies_get_one_warning(dtype):
    rows = jax.tree.map(lambda x: x.astype(dtype), TRAIN[:500])
    with pytest.warns(jaxuq.InputWarning, match="fitted on about") as warned:
        jaxuq.calibrate(fitted(5000), rows)
    assert len(warned) == 1


def test_discover_notices_them():
    detector = jaxuq.fit(TRAIN[:1200], LABELS[:1200])
    with near_copies():
        jaxuq.discover(detector, NEW[:500], noisy(TRAIN[:500], 0.01))


def test_a_regressor():
    rows, targets = curve(2000)
    detector = jaxuq.fit(rows, targets, jaxuq.LatentRegression())
    with near_copies():
        jaxuq.calibrate(detector, noisy(rows[:500], 0.001), labels=targets[:500])


def embedded(x):
    """With labels and logits, so that a method which fits at once can be used."""
    return jaxuq.Activations({"a": np.float32(x)}, np.tile([1.0, 0], (len(x), 1)))


def fitted_on(x):
    return jaxuq.fit(embedded(x), np.zeros(len(x), int), jaxuq.MaxSoftmax())


def test_a_table_whose_columns_differ_in_units_and_origin():
    random = np.random.default_rng(0)
    x = (100 + random.normal(size=(5000, 10))) * [1e5, *[1] * 9]
    with near_copies():
        jaxuq.calibrate(fitted_on(x), noisy(embedded(x[:500]), 0.01))


def lifted(x):
    """Through a smooth hidden layer."""
    return np.tanh(x @ np.random.default_rng(0).normal(size=(x.shape[1], 32)))


def families(random, size, count, noise):
    """Each row is one of `count` originals, with noise."""
    originals = np.random.default_rng(0).normal(size=(count, 16))
    return random.normal(originals[random.integers(count, size=size)], noise)


def tokens(random, size):
    """A word of a Zipfian vocabulary, and a little of its position and context."""
    table = np.random.default_rng(0).normal(size=(2000, 16))
    words = table[random.zipf(1.3, size) % len(table)]
    positions = table[np.arange(size) % 20]
    return words + 0.1 * positions + 0.02 * random.normal(size=words.shape)


HONEST = {
    "a curve": lambda random, size: lifted(random.random((size, 1))),
    "a plane": lambda random, size: lifted(random.random((size, 2))),
    "heavy tails": lambda random, size: random.standard_cauchy((size, 3)),
    "discrete": lambda random, size: random.poisson(0.5, (size, 12)),
    "mixed": lambda random, size: np.c_[
        random.integers(2, size=(size, 10)), 0.01 * random.random(size)
    ],
    "duplicates": lambda random, size: np.round(families(random, size, 5000, 0)),
    "near-duplicates": lambda random, size: families(random, size, 5000, 0.01),
    "collapsed": lambda random, size: families(random, size, 10, 1e-4),
    "tokens": tokens,
    "constant": lambda _, size: np.ones((size, 4)),
}


@pytest.mark.parametrize("size", [500, 20_000])
@pytest.mark.parametrize("kind", HONEST)
def test_fresh_rows_raise_no_warning(kind, size, recwarn):
    random = np.random.default_rng(1)
    detector = fitted_on(HONEST[kind](random, size))
    jaxuq.calibrate(detector, embedded(HONEST[kind](random, 1000)))
    assert not [x for x in recwarn if "fitted on" in str(x.message)]


@pytest.mark.parametrize(
    ("side", "dimensions"), [(300, 1), (40, 2), (245, 2), (39, 3), (4, 5)]
)
def test_fresh_rows_between_those_of_a_grid(side, dimensions, recwarn):
    grid = np.indices([side] * dimensions).reshape(dimensions, -1).T / (side - 1)
    fresh = np.random.default_rng(0).random((4000, dimensions))
    jaxuq.calibrate(fitted_on(lifted(grid)), embedded(lifted(fresh)))
    assert not [x for x in recwarn if "near-copies" in str(x.message)]


@pytest.mark.parametrize("versions", [2, 10])
def test_an_augmented_training_set(versions, recwarn):
    inputs = np.arange(4000) // versions
    rows = noisy(TRAIN[inputs], 0.01)
    jaxuq.calibrate(jaxuq.fit(rows, LABELS[inputs], jaxuq.MaxSoftmax()), NEW)
    assert not recwarn


def test_the_sample_is_small_and_the_same_in_any_batches():
    expected = fitted(5000)._training.projections
    assert sum(x.nbytes for x in expected) < 100_000
    assert expected.share.item() == pytest.approx(projections.SIZE / 5000, abs=0.03)
    order = np.random.default_rng(0).permutation(np.arange(7000) % 5000)
    batches = [(TRAIN[rows], LABELS[rows]) for rows in np.array_split(order, 28)]
    detector = jaxuq.fit_batches(batches, jaxuq.MaxSoftmax())
    chex.assert_trees_all_equal(detector._training.projections, expected)


@pytest.mark.slow
def test_noisy_digits():
    train, test, _ = sources.load("mnist")
    x, labels = train
    params = perceptron.trained(
        perceptron.initial([784, 128, 128, 10], 0), x, labels, 400
    )
    detector = jaxuq.fit(perceptron.forward(params, x), labels, jaxuq.MaxSoftmax())
    for fresh in np.split(test[0], 5):
        jaxuq.calibrate(detector, perceptron.forward(params, fresh))
    for noise in (0.001, 0.01, 0.03):
        jittered = np.float32(np.random.default_rng(0).normal(x[:1000], noise))
        with near_copies():
            jaxuq.calibrate(detector, perceptron.forward(params, jittered))
