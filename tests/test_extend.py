"""A method written with public names alone gets what the built-in ones get."""

import dataclasses
import subprocess
import sys
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import blobs, curve

import jaxuq
from jaxuq import extend

TRAIN, LABELS = blobs(4200)
TEST, _ = blobs(seed=1)


class Centre(NamedTuple):
    mean: jax.Array
    extras: list

    @property
    def row(self):
        return self.mean[None]


@extend.register_method("test_centre")
@dataclasses.dataclass(frozen=True)
class Sampled(extend.Method):
    powers: tuple = (1, (2.0, None))

    def fit(self, sample):
        mean = np.average(sample.activations.layers["a"], 0, sample.weights)
        return Centre(
            mean, [1.5, None, {"count": len(sample.labels)}, np.zeros((0, 2))]
        )

    def evaluate(self, state, activations):
        return -jnp.square(activations.layers["a"] - state.row).sum(1)


@extend.register_method("test_streamed")
@dataclasses.dataclass(frozen=True)
class Streamed(extend.Method):
    def init(self, example):
        return jnp.zeros(example.layers["a"].shape[1]), jnp.int32(0)

    def update(self, statistics, activations, labels, mask):
        return self.merge(statistics, (activations.layers["a"].sum(0), mask.sum()))

    def merge(self, a, b):
        return jax.tree.map(jnp.add, a, b)

    def finalize(self, statistics):
        return Centre(statistics[0] / statistics[1], [])

    evaluate = Sampled.evaluate


class Plain(Streamed):
    def __init__(self, size):
        self.size = size


def variant(base, **members):
    return dataclasses.dataclass(frozen=True)(type("Variant", (base,), members))()


@pytest.mark.parametrize("method", [Sampled(), Streamed()])
def test_batches_calibration_combining_and_saving_come_free(method, tmp_path):
    batches = ((TRAIN[i : i + 900], LABELS[i : i + 900]) for i in range(0, 4200, 900))
    detector = jaxuq.fit_batches(batches, method)
    expected = -np.square(TEST.layers["a"] - TRAIN.layers["a"].mean(0)).sum(1)
    np.testing.assert_allclose(jaxuq.score(detector, TEST), expected, rtol=1e-4)
    assert jaxuq.accept(jaxuq.calibrate(detector, TEST), TEST).sum() == 191
    combined = jaxuq.fit(TRAIN, LABELS, jaxuq.Combined([method, jaxuq.Margin()]))
    jaxuq.save(combined, tmp_path / "guard")
    loaded = jaxuq.load(tmp_path / "guard")
    assert jax.tree.structure(loaded) == jax.tree.structure(combined)
    chex.assert_trees_all_equal(loaded, combined)


@pytest.mark.parametrize("base", [Sampled, Streamed])
def test_a_method_for_regressors(base):
    rows, targets = curve(500)
    detector = jaxuq.fit(rows, targets, variant(base, output=extend.REGRESSION))
    np.testing.assert_allclose(detector._state.mean, rows.layers["a"].mean(0), 1e-4)
    calibrated = jaxuq.calibrate(detector, curve(500, seed=1)[0])
    verdict = jaxuq.guard(lambda x: x, calibrated)(rows)
    np.testing.assert_array_equal(verdict.prediction, rows.logits)


def test_a_file_names_the_method_that_is_not_registered(tmp_path):
    jaxuq.save(jaxuq.fit(TRAIN, LABELS, Sampled()), tmp_path / "guard")
    (tmp_path / "test_centre.py").write_text("print('imported')")
    code = "import jaxuq; jaxuq.load('guard')"
    run = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True
    )
    assert b"method 'test_centre' is an extension. Import the module" in run.stderr
    assert not run.stdout


def test_faults_in_a_method_are_named(tmp_path):
    def fitted(method):
        return jaxuq.fit(TRAIN, LABELS, method)

    def saved(method):
        jaxuq.save(fitted(method), tmp_path / "guard")

    faults = {
        "Variant is not registered": lambda: saved(variant(Sampled)),
        "setting .* cannot be saved": lambda: saved(Sampled(powers=1j)),
        "must hash.*tuples": lambda: fitted(Sampled(powers=[1])),
        "Plain.size is no field": lambda: fitted(Plain(2)),
        "arrays alone": lambda: fitted(variant(Sampled, fit=lambda *_: "text")),
        "has no `finalize`": lambda: fitted(
            variant(Streamed, finalize=extend.Method.finalize)
        ),
        r"shape \(\d+, 3\)": lambda: jaxuq.score(
            fitted(variant(Sampled, evaluate=lambda _, state, x: x.logits)), TEST
        ),
        "belongs to ViM": lambda: extend.register_method("vim")(Sampled),
        "Give the method a name": lambda: extend.register_method(Sampled),
        "`skip` names 'speed'": lambda: extend.check_method(Sampled(), skip=["speed"]),
    }
    for message, fault in faults.items():
        with pytest.raises(ValueError, match=message):
            fault()
    assert not list(tmp_path.iterdir())


def margin(_, state, activations):
    return jaxuq.Margin().evaluate(state, activations).raw


@pytest.mark.parametrize(
    ("check", "base", "members"),
    [
        ("ranking", Sampled, {"evaluate": lambda *a: -margin(*a)}),
        (
            "independence",
            Sampled,
            {"evaluate": lambda *a: margin(*a) - a[2].logits.std()},
        ),
        (
            "gradients",
            Sampled,
            {"evaluate": lambda *a: jax.lax.stop_gradient(margin(*a))},
        ),
        ("merging", Streamed, {"merge": lambda _, a, b: b}),
        ("saving", Sampled, {}),
    ],
)
def test_the_contract_catches_a_broken_method(check, base, members):
    others = set(jaxuq._contract.checks.CHECKS) - {check}
    with pytest.raises(AssertionError, match=f"Variant fails '{check}'"):
        extend.check_method(variant(base, **members), skip=others)
