"""`jaxuq compare` on a user's own activation files."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax
from sklearn.metrics import roc_auc_score
from support import blobs

from jaxuq_studies.compare.problems import own

NAMES = np.array(["owl", "cat", "dog"])
FLAGS = "compare", "--train=train.npz", "--test=test.npz", "--last=b"


def save(name, seed, **changed):
    rows, labels = blobs(300, seed, noise=3)
    arrays = {**rows.layers, "logits": rows.logits, "labels": labels} | changed
    np.savez(name, **{key: x for key, x in arrays.items() if x is not None})
    return arrays


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = {name: save(name, i) for i, name in enumerate(["train", "held", "test"])}
    strange = np.random.default_rng(0).normal(0, 20, (300, 10))
    return saved | {"novel": save("novel", 3, b=strange, labels=None)}


def test_the_aurocs_are_scikit_learns(command, files):
    more = "--novel=novel.npz", "--held_out=held.npz", "--methods=softmax,mahalanobis"
    assert "AUROC, novelty" in command(*FLAGS, *more).out
    rows = pd.read_csv("results/compare/own.csv", index_col="method")
    logits = np.vstack([files[name]["logits"] for name in ("test", "novel")])
    odds = np.exp(logits.astype(float))
    softmax, known = odds.max(1) / odds.sum(1), np.arange(600) < 300
    right = logits.argmax(1) == np.append(files["test"]["labels"], [-1] * 300)
    expected = {
        "errors": roc_auc_score(right[known], softmax[known]),
        "novelty": roc_auc_score(known, softmax),
        "both": roc_auc_score(right, softmax),
        "accuracy": right[known].mean(),
    }
    found = rows.loc["softmax", list(expected)].to_dict()
    assert found == pytest.approx(expected, abs=1e-4)
    assert rows.loc["mahalanobis", "novelty"] > 0.99
    assert 0 < rows.loc["softmax (temperature)", "calibration_error"] < 0.1


@pytest.mark.filterwarnings("default::jaxuq.InputWarning")
def test_other_forms_of_logits_rank_alike(command):
    forms = {
        "logits": lambda x: x,
        "log-odds": lambda x: x[:, 1:] - x[:, :1],
        "log-probabilities": lambda x: log_softmax(x, axis=1),
    }
    found = {}
    for name, form in forms.items():
        for seed, file in enumerate(["train", "held", "test"]):
            rows, labels = blobs(300, seed, classes=2, noise=3)
            save(file, seed, logits=form(rows.logits), labels=labels)
        printed = command(*FLAGS, "--held_out=held.npz", "--methods=softmax,energy")
        assert ("energy is left out" in printed.err) == (name == "log-probabilities")
        rows = pd.read_csv("results/compare/own.csv", index_col="method")
        columns = ["accuracy", "errors", "calibration_error"]
        found[name] = rows.loc["softmax (temperature)", columns].to_dict()
        assert found[name] == pytest.approx(found["logits"], abs=1e-3)


def test_the_default_is_ranked_with_labels_and_without(command):
    command(*FLAGS, "--novel=novel.npz", "--held_out=held.npz", "--methods=default")
    rows = pd.read_csv("results/compare/own.csv", index_col="method")
    assert list(rows.index) == ["default", "default (no labels)"]
    assert (rows[["errors", "novelty", "both"]] > 0.8).all(axis=None)
    assert rows.loc["default", "calibration_error"] < 0.1


def test_without_novel_rows_only_errors_are_ranked(command):
    printed = command(*FLAGS, "--methods=softmax").out
    assert "AUROC, errors" in printed
    assert "novelty" not in printed


@pytest.mark.parametrize("dtype", [np.int8, np.float64])
def test_the_label_minus_one_marks_a_novel_row(files, tmp_path, dtype):
    labels = np.where(np.arange(300) < 50, -1, files["test"]["labels"])
    save("test", 2, labels=labels.astype(dtype)[:, None])
    trial = own.read(tmp_path / "train.npz", tmp_path / "test.npz", layers=["a"])
    np.testing.assert_array_equal(trial.test.labels, labels)
    assert trial.last == "a"


@pytest.mark.parametrize(
    "change",
    [
        lambda x: {k: np.asfortranarray(v.astype(">f8")) for k, v in x.items()},
        lambda x: x | {"labels": np.eye(3, dtype=bool)[x["labels"]]},
        lambda x: x | {"labels": x["labels"].astype(np.uint8), "ids": np.arange(300)},
        lambda x: x | {"labels": NAMES[x["labels"]], "class_names": NAMES},
        lambda x: {k.title() if k[0] == "l" else k: x[k] for k in reversed(x)},
    ],
    ids=["big-endian columns", "one-hot", "bytes and ids", "names", "capitals"],
)
def test_files_saved_another_way_are_the_same_trial(files, tmp_path, change):
    paths = tmp_path / "train.npz", tmp_path / "test.npz"
    expected = own.read(*paths, last="b").digest()
    for path in paths:
        np.savez(path, **change(files[path.stem]))
    assert own.read(*paths, last="b").digest() == expected


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"labels": None}, "no array named 'labels'"),
        ({"labels": np.full(300, -2)}, "test.npz: "),
        ({"labels": np.full(300, "cat")}, "must be numbers"),
        ({"labels": np.full(300, -1)}, "right on no row"),
        ({"labels": blobs(300, 2, noise=3)[0].logits.argmax(1)}, "nothing to detect"),
        ({"a": None}, "has no layer 'a'"),
        ({"a": np.zeros((300, 7))}, "has width 7"),
        ({"a": np.full((300, 6), np.nan)}, "test.npz: "),
        ({"logits": np.zeros((300, 4))}, "has 4 columns"),
    ],
)
def test_a_bad_test_file_is_refused(refusal, changed, message):
    save("test", 2, **changed)
    assert message in refusal(*FLAGS)


def test_bad_flags_are_refused(refusal):
    assert "--test=FILE" in refusal(*FLAGS[:2])
    assert "--last: one of a, b" in refusal(*FLAGS[:3])
    assert "--problems does not apply" in refusal(*FLAGS, "--problems=cnn")
    assert "the same rows" in refusal(*FLAGS, "--held_out=test.npz")
    save("train", 0, logits=None)
    assert "no array named 'logits'" in refusal(*FLAGS)
