"""The comparison of detectors, at a tiny size."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from support import DATA, pictures

import jaxuq
from jaxuq._methods.defaults import default_method
from jaxuq_studies.compare import resume, study
from jaxuq_studies.compare.problems import mnist
from jaxuq_studies.data import sources
from jaxuq_studies.holdout import detectors
from jaxuq_studies.models import backbone
from jaxuq_studies.models.training import Recipe

RELEASED = DATA / "studies_67c9d3e" / "compare"


@pytest.fixture
def flags(tiny, tmp_path, monkeypatch):
    small = mnist.PROBLEMS["cnn"]._replace(recipe=Recipe(target=0.85))
    monkeypatch.setitem(mnist.PROBLEMS, "cnn", small)
    cell = "--problems=cnn", "--holdout=1", "--questions=rates"
    return "compare", tiny[0], *cell, f"--out={tmp_path}"


@pytest.fixture
def measured(monkeypatch):
    """The methods that are measured, in order."""
    names, measure = [], study.measure
    monkeypatch.setattr(
        study, "measure", lambda name, trial: names.append(name) or measure(name, trial)
    )
    return names


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # Of classes that have few right rows.
def test_every_method_is_compared_and_a_second_run_repeats_nothing(
    command, flags, tmp_path, monkeypatch
):
    # It has too few held-out rows for `traffic`, which each run would try again.
    flags = *flags, "--questions=auroc,junk,few_rows,shift,rare,brier,rates"
    first = command(*flags).out
    asked = pd.read_csv(tmp_path / "benchmark.csv").groupby("question")["method"]
    assert set(detectors.NAMES) < set(asked.get_group("auroc"))
    assert len(asked.get_group("junk")) == 3 * 6
    rows = pd.read_csv(tmp_path / "compare.csv").set_index("method")
    assert set(detectors.NAMES) - set(rows.index) == {"latent"}
    assert rows.loc["subspaces", "tn"] > 4 * (1 - study.TP)  # Four times chance.
    assert rows.filter(like="subspaces", axis=0)["auroc_ood"].nunique() == 3
    monkeypatch.delattr(mnist, "trial")
    assert command(*flags).out == first


def test_a_released_folder_resumes_and_gains_new_methods(
    command, flags, measured, tmp_path, monkeypatch
):
    flags = [*flags, "--nocaptured"]
    (path,) = shutil.copytree(RELEASED / "compared", tmp_path / "compared").iterdir()
    stored = json.loads(path.read_text("utf-8"))
    monkeypatch.setattr(resume, "versions", lambda: stored["versions"])
    released = ",".join(resume.method_of(row["method"]) for row in stored["rows"])
    command(*flags, f"--methods={released}")
    found, expected = (folder / "compare.md" for folder in (tmp_path, RELEASED))
    assert found.read_text("utf-8") == expected.read_text("utf-8")

    command(*flags, "--methods=softmax,knn1")
    assert measured == ["knn1"]
    assert list(pd.read_csv(tmp_path / "compare.csv")["method"]) == ["softmax", "knn1"]
    kept = json.loads(path.read_text("utf-8"))["rows"]
    assert all(row in kept for row in stored["rows"])


def test_a_method_is_measured_again_if_its_settings_change(
    command, flags, measured, refusal, tmp_path, monkeypatch
):
    command(*flags, "--methods=softmax,knn1")
    other = detectors.by_name("") | {"knn1": jaxuq.NearestNeighbors(2)}
    monkeypatch.setattr(detectors, "by_name", lambda last: other)
    command(*flags, "--methods=softmax,knn1")
    assert measured == ["softmax", "knn1", "knn1"]
    next((tmp_path / "compared").iterdir()).write_text("[]")
    assert "is damaged" in refusal(*flags)


def test_captured_layers_end_in_the_same_one(command, flags, tmp_path):
    found = []
    for more in (["--nocaptured"], []):
        command(*flags, "--methods=knn1,mixture", *more)
        found.append(pd.read_csv(tmp_path / "compare.csv", index_col="method"))
    reported, captured = (rows["auroc_ood"] for rows in found)
    assert captured["knn1"] == pytest.approx(reported["knn1"], abs=1e-4)
    assert captured["mixture"] != reported["mixture"]  # It reads every layer.


def test_missing_data_is_refused_at_once(refusal, tiny, tmp_path):
    common = "compare", f"--out={tmp_path}", tiny[0].replace("dataset", "fashion")
    assert "no model.safetensors" in refusal(*common, f"--resnet18={tmp_path}")
    assert "--cifar100=" in refusal(*common, "--problems=cifar", "--cifar100=nowhere")
    assert "Drop --holdout" in refusal(*common, "--problems=clinc", "--holdout=3")
    assert "takes any of" in refusal("compare", "--problems=vgg")
    assert "takes any of" in refusal("compare", "--methods=odin")


def test_data_that_was_not_asked_for_may_be_missing(
    command, refusal, flags, tmp_path, monkeypatch
):
    def check(self, kinds):
        if set(kinds) != {"mnist"}:
            raise jaxuq.InputError("Run `apt install` it.")

    monkeypatch.setattr(mnist.Library, "check", check)
    for name in ("4x256", "2x1024"):  # To train one network alone.
        monkeypatch.setitem(mnist.PROBLEMS, name, mnist.PROBLEMS["fashion"])
    flags = [
        flag for flag in flags if not flag.startswith(("--problems", "--questions"))
    ]
    printed = command(*flags, "--methods=softmax").out
    assert "resnet18 is left out. Run `apt install`" in printed
    assert set(pd.read_csv(tmp_path / "benchmark.csv")["problem"]) == {"cnn"}
    assert "apt install" in refusal(*flags, "--problems=cnn,fashion")


def test_held_out_images_are_known_and_not_tested(flags, tiny, tmp_path):
    dataset = sources.load(tiny[0].partition("=")[2])
    _, held_out, test, *_ = mnist.trial("cnn", dataset, 1, tmp_path)
    assert held_out.known.all()
    assert len(held_out.labels) == -(-(dataset.test.labels != 1).sum() // 4)
    both = np.vstack([x.activations.layers["logits:input"] for x in (held_out, test)])
    assert len(both) == len(np.unique(both, axis=0)) == 400


def test_development_leaves_the_test_images_alone(tiny):
    dataset = sources.load(tiny[0].partition("=")[2])
    split = mnist.development(dataset)
    both = np.vstack([split.train.images, split.test.images])
    assert len(split.test.images) == 800
    np.testing.assert_array_equal(
        np.unique(both, axis=0), np.unique(dataset.train.images, axis=0)
    )


@pytest.mark.parametrize(
    ("name", "labelled"), [("default", True), ("neighbors", False)]
)
def test_the_defaults_are_those_that_fit_picks(name, labelled):
    assert detectors.by_name("")[name] == default_method(labelled, classes=3)


def test_foreign_weights_are_named():
    with pytest.raises(ValueError, match=r"no tensor 'conv1\.weight'"):
        backbone.features({}, pictures(2, 0)[0].astype(np.float32))
