"""Streams of batches, and what `fit` refuses."""

import subprocess
import sys
import tracemalloc

import chex
import jax
import numpy as np
import pytest
from support import METHODS, blobs

import jaxuq

TRAIN, LABELS = blobs(3600)


def batches(*sizes):
    for rows in np.split(np.arange(len(LABELS)), np.cumsum(sizes)):
        yield TRAIN[rows], LABELS[rows]


@pytest.fixture(params=["latent", "knn"])
def method(request):
    """One that accumulates moments, and one that keeps a sample."""
    return METHODS[request.param]


def test_new_batch_sizes_compile_nothing(method, caplog):
    expected = jaxuq.fit(TRAIN, LABELS, method)
    with jax.log_compiles():
        jax.jit(lambda x: x)(0)  # Shows that a compilation would be seen.
        found = jaxuq.fit_batches(lambda: batches(*range(60)), method)
    assert caplog.text.count("Compiling") == 1
    chex.assert_trees_all_equal(found, expected)


@pytest.mark.slow
def test_host_memory_does_not_follow_the_rows(method):
    def fit(repeats):
        jaxuq.fit_batches(
            lambda: ((jax.tree.map(np.array, TRAIN), LABELS) for _ in range(repeats)),
            method,
        )

    def peak(repeats):
        fit(repeats)  # Compiles, for a sample whose parts' sizes follow the rows.
        tracemalloc.start()
        fit(repeats)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(150) < 1.25 * peak(15)


def test_a_loader_may_reuse_its_buffers(method):
    def reusing():
        buffer = jax.tree.map(np.array, TRAIN[:100])
        for rows, labels in batches(*[100] * 35):
            jax.tree.map(np.copyto, buffer, rows)
            yield buffer, labels

    found = jaxuq.fit_batches(reusing, method)
    chex.assert_trees_all_equal(found, jaxuq.fit(TRAIN, LABELS, method))


def test_an_iterator_is_refused_unread_where_two_passes_are_needed():
    once = batches(100)
    with pytest.raises(ValueError, match=r"can be read only once.*lambda"):
        jaxuq.fit_batches(once, jaxuq.LatentGaussian())
    assert jaxuq.fit_batches(once).layers == {"a": 6, "b": 10}


def test_a_disguised_iterator_is_caught():
    once = batches(100)
    with pytest.raises(ValueError, match="3600 rows on the first pass and 0"):
        jaxuq.fit_batches(lambda: once, jaxuq.LatentGaussian())


def test_a_fit_too_large_for_memory_is_refused_with_a_remedy():
    rows = jaxuq.Activations({"wide": np.zeros((2, 2048))}, np.zeros((2, 200_000)))
    with pytest.raises(
        ValueError, match=r'needs about \d+\.\d GB.*covariance="shared"'
    ):
        jaxuq.fit(rows, [0, 1], jaxuq.LatentGaussian())
    rows = jaxuq.Activations({"wide": np.zeros((2, 10**6))}, np.zeros((2, 2)))
    with pytest.raises(ValueError, match="fewer or narrower layers"):
        jaxuq.fit(rows, [0, 1], jaxuq.LatentGaussian(covariance="shared"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((dict(TRAIN.layers), LABELS), "Expected jaxuq.Activations"),
        ((TRAIN[:0], LABELS[:0]), "no rows"),
        ((TRAIN, LABELS[:5]), r"shape \(5,\), but there are 3600 rows"),
        ((TRAIN, LABELS.astype(str)), "must be numbers"),
        ((TRAIN, np.full((3600, 3), 1 / 3)), "not one-hot"),
        ((TRAIN, LABELS, jaxuq.LatentGaussian), r"such as jaxuq.LatentGaussian\(\)"),
        ((jaxuq.Activations({}, TRAIN.logits), LABELS), "at least one hidden layer"),
        ((jaxuq.Activations([TRAIN.logits], TRAIN.logits), LABELS), "must be a dict"),
        (
            (jaxuq.Activations(TRAIN.layers, TRAIN.logits[:, :1]), LABELS),
            "label 2.*from 0 to 1",
        ),
        (
            (jaxuq.Activations({"map": np.zeros((3600, 2, 2))}, TRAIN.logits), LABELS),
            "'map'.*Pool",
        ),
    ],
)
def test_bad_arguments_name_their_fix(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxuq.fit(*arguments)


def test_labels_that_no_answer_matches_are_refused():
    with (
        pytest.warns(jaxuq.InputWarning, match="in another order"),
        pytest.raises(ValueError, match="No class has 2"),
    ):
        jaxuq.fit(TRAIN, TRAIN.logits.argmin(1))


def test_importing_the_library_loads_no_study_or_framework():
    code = "import sys, jaxuq; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = (
        "matplotlib",
        "pandas",
        "tensorflow_datasets",
        "absl.flags",
        "flax",
        "equinox",
    )
    assert "jaxuq.metrics" in loaded
    assert not {*heavy, "jaxuq_studies"} & set(loaded)


def test_activations_are_not_iterated_for_ever():
    with pytest.raises(TypeError, match="not iterable"):
        list(jax.device_put(TRAIN))
