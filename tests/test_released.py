"""Programs and files of each release keep working.

The files in `stored/` were written once, by the release that they are named after.
Never write them again: a later release adds its own.
"""

import dataclasses
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from support import DATA

import jaxuq
from jaxuq._detector.scoring import evaluate

ROWS = safetensors.numpy.load_file(DATA / "v1_rows.safetensors")
TEST = jaxuq.Activations({"a": ROWS["a"], "b": ROWS["b"]}, ROWS["logits"])
RESULTS = safetensors.numpy.load_file(DATA / "v1_results.safetensors")
FILES = sorted({key.partition("/")[0] for key in RESULTS})
ROWS_2 = safetensors.numpy.load_file(DATA / "v2_rows.safetensors")
RESULTS_2 = safetensors.numpy.load_file(DATA / "v2_results.safetensors")
FILES_2 = sorted({key.partition("/")[0] for key in RESULTS_2} - {"monitor"})
RESULTS_3 = safetensors.numpy.load_file(DATA / "v3_default_results.safetensors")
RESULTS_4 = safetensors.numpy.load_file(DATA / "v4_results.safetensors")
RESULTS_5 = safetensors.numpy.load_file(DATA / "v5_results.safetensors")
FILES_4 = "adapted", "groups", "multi_label", "rare", "regression"


class Centres(NamedTuple):
    centre_of_layer: dict
    spread_of_rows: jax.Array


@jaxuq.extend.register_method("stored_centres")
@dataclasses.dataclass(frozen=True)
class StoredCentres(jaxuq.extend.Method):
    """A user's method, as it was when `v2_extension.safetensors` was saved."""

    def evaluate(self, state, activations):
        centres, spread = state
        return {
            name: -jnp.square(x - centres[name][None]).sum(1) / spread[0]
            for name, x in activations.layers.items()
        }


def under(prefix, arrays):
    return {
        key.removeprefix(f"{prefix}/"): value
        for key, value in arrays.items()
        if key.startswith(f"{prefix}/")
    }


def rows_of_version_2(name):
    kind = {"default_many": "many", "regression": "regression"}.get(name, "classes")
    layers = under(kind, ROWS_2)
    logits = layers.pop("logits")
    return jaxuq.Activations(layers, logits)


def rows_in(results, name):
    layers = under(f"rows/{name}", results)
    logits = layers.pop("logits")
    return jaxuq.Activations(layers, logits)


def scored(detector, rows, groups=None):
    """What `score`, `accept`, `explain` and `p_value` give, from one program."""
    found = evaluate(detector, rows, groups)
    return {
        "score": found.verdict.score,
        "raw": found.scores.raw,
        "accept": found.verdict.accepted,
        **{f"part/{layer}": part for layer, part in found.scores.parts.items()},
        **({} if found.p_value is None else {"p_value": found.p_value}),
    }, found


@pytest.mark.parametrize("name", FILES)
def test_files_of_version_1_give_the_same_results(name):
    detector = jaxuq.load(DATA / f"v1_{name}.safetensors")
    found, _ = scored(detector, TEST)
    assert {f"{name}/{key}" for key in found} == {
        key for key in RESULTS if key.startswith(f"{name}/")
    }
    for key, value in found.items():
        np.testing.assert_allclose(value, RESULTS[f"{name}/{key}"], 1e-4, 1e-4)


def check_results(detector, rows, stored, groups=None):
    @jax.jit
    def results(detector, rows, groups):
        found, evaluation = scored(detector, rows, groups)
        found |= {detect: evaluation.raw(detect) for detect in ("errors", "novelty")}
        if "label_set" in stored:
            assessment = jaxuq.assess(detector, rows, groups=groups)
            for field in ("familiarity", "reason", "p_correct", "probabilities"):
                found[field] = getattr(assessment, field)
            found["label_set"] = jaxuq.label_set(detector, rows, 0.9, groups=groups)
        if "wide_label_set" in stored:
            found["wide_label_set"] = jaxuq.label_set(
                detector, rows, 0.95, groups=groups
            )
        if "low" in stored:
            found["low"], found["high"] = jaxuq.interval(
                detector, rows, 0.9, groups=groups
            )
        if "joint_low" in stored:
            found["joint_low"], found["joint_high"] = jaxuq.interval(
                detector, rows, 0.95, groups=groups, joint=True
            )
        return found

    found = results(detector, rows, groups)
    assert found.keys() == stored.keys()
    for key, value in found.items():
        np.testing.assert_allclose(value, stored[key], 2e-4, 2e-4, err_msg=key)


@pytest.mark.parametrize("name", FILES_2)
def test_files_of_version_2_give_the_same_results(name):
    detector = jaxuq.load(DATA / f"v2_{name}.safetensors")
    check_results(detector, rows_of_version_2(name), under(name, RESULTS_2))


@pytest.mark.parametrize("name", ["default_labels", "default_many"])
def test_defaults_of_version_3_give_the_same_results_even_if_saved_again(
    name, tmp_path
):
    detector = jaxuq.load(DATA / f"v3_{name}.safetensors")
    jaxuq.save(detector, tmp_path / "again")
    for loaded in (detector, jaxuq.load(tmp_path / "again")):
        check_results(loaded, rows_in(RESULTS_3, name), under(name, RESULTS_3))


@pytest.mark.parametrize("name", FILES_4)
def test_files_of_version_4_give_the_same_results(name):
    detector = jaxuq.load(DATA / f"v4_{name}.safetensors")
    rows, groups = rows_in(RESULTS_4, name), RESULTS_4.get(f"group_ids/{name}")
    check_results(detector, rows, under(name, RESULTS_4), groups)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["monitor", "regression"])
def test_updated_detectors_of_version_5_give_the_same_results(name):
    loaded = jaxuq.load(DATA / f"v5_{name}.safetensors")
    detector = loaded.detector if name == "monitor" else loaded
    check_results(detector, rows_in(RESULTS_5, name), under(name, RESULTS_5))


@pytest.mark.slow
def test_a_review_of_version_5_gives_its_monitor_the_same_evidence():
    monitor, review = (
        jaxuq.load(DATA / f"v5_{name}.safetensors") for name in ("monitor", "review")
    )
    np.testing.assert_array_equal(review.rows, RESULTS_5["review/rows"])
    given = {"review": review, "labels": RESULTS_5["review/labels"]}
    found = jaxuq.observe(monitor, rows_in(RESULTS_5, "monitor"), **given).evidence
    chex.assert_trees_all_close(
        found, {k: x[0] for k, x in under("evidence", RESULTS_5).items()}, rtol=1e-3
    )


@pytest.mark.parametrize(
    "path",
    [
        x
        for x in sorted(DATA.glob("v[1-4]_*"))
        if not x.stem.endswith(("rows", "results"))
    ],
    ids=lambda path: path.stem,
)
def test_an_earlier_file_is_the_same_if_saved_again(path, tmp_path):
    loaded = jaxuq.load(path)
    jaxuq.save(loaded, tmp_path / "again")
    again = jaxuq.load(tmp_path / "again")
    assert jax.tree.structure(again) == jax.tree.structure(loaded)
    chex.assert_trees_all_equal(jax.tree.leaves(again), jax.tree.leaves(loaded))


def test_a_field_that_was_saved_again_as_none_is_filled(tmp_path):
    detector = jaxuq.load(DATA / "v2_regression.safetensors")
    state = detector._state._replace(usual_lengths=None)
    jaxuq.save(dataclasses.replace(detector, _state=state), tmp_path / "again")
    chex.assert_trees_all_equal(jaxuq.load(tmp_path / "again")._state, detector._state)


@pytest.mark.parametrize(
    ("version", "results", "name"),
    [(3, RESULTS_3, "default_labels"), (4, RESULTS_4, "rare")],
    ids=["3", "4"],
)
def test_a_default_gives_the_same_estimate_of_accuracy(version, results, name):
    detector = jaxuq.load(DATA / f"v{version}_{name}.safetensors")
    found = jaxuq.estimate_accuracy(detector, rows_in(results, name))
    expected = results["estimate"]
    np.testing.assert_allclose([found.accuracy, found.low, found.high], expected, 1e-4)


@pytest.mark.parametrize(
    ("version", "results", "unfamiliar"),
    [
        (3, RESULTS_3, rows_in(RESULTS_3, "default_labels")[24:40:2]),
        (4, RESULTS_4, rows_in(RESULTS_4, "rare")[44:52]),
    ],
    ids=["3", "4"],
)
def test_a_monitor_gathers_the_same_evidence(version, results, unfamiliar):
    monitor = jaxuq.load(DATA / f"v{version}_monitor.safetensors")
    for _ in range(results["monitor/rows_to_alarm"][0] // 8):
        assert not monitor.alarm
        monitor = jaxuq.observe(monitor, unfamiliar)
    assert monitor.alarm
    assert monitor.began == results["monitor/began"]
    for name, evidence in under("monitor/evidence", results).items():
        np.testing.assert_allclose(monitor.evidence[name], evidence[0], 1e-4)


@pytest.mark.parametrize(
    ("file", "rows"),
    [
        ("v2_default", rows_of_version_2("default")[:30]),
        ("v3_default_labels", rows_in(RESULTS_3, "default_labels")[24:36]),
    ],
)
def test_an_earlier_default_still_learns_from_held_out_labels(file, rows):
    detector = jaxuq.load(DATA / f"{file}.safetensors")
    before = detector._state.classifier.coefficients
    # With these labels the logits are always right, so their weight must grow.
    found = detector.method.learn(detector._state, rows, rows.logits.argmax(1))
    assert found["classifier"].coefficients[-1] > before[-1]


def test_a_file_of_version_3_knows_its_groups_and_its_training_rows():
    detector = jaxuq.load(DATA / "v3_groups.safetensors")
    stored = safetensors.numpy.load_file(DATA / "v3_results.safetensors")
    names = np.resize(["web", "app", "unseen"], len(TEST.logits))
    for ask in (jaxuq.accept, jaxuq.p_value, jaxuq.label_set):
        with pytest.warns(jaxuq.InputWarning, match="unknown groups 'unseen'"):
            found = ask(detector, TEST, groups=names)
        np.testing.assert_allclose(found, stored[ask.__name__], 1e-5)
    with pytest.warns(jaxuq.InputWarning, match="fitted on about 100%"):
        jaxuq.calibrate(detector, TEST[:20])


def test_a_monitor_of_version_2_raises_its_alarm_at_the_same_row():
    monitor = jaxuq.load(DATA / "v2_monitor.safetensors")
    unfamiliar = rows_of_version_2("monitor")[30:38]
    for _ in range(RESULTS_2["monitor/rows_to_alarm"][0] // 8):
        assert not monitor.alarm
        monitor = jaxuq.observe(monitor, unfamiliar)
    assert monitor.alarm
