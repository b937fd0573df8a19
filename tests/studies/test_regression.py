"""`jaxuq regression`, end to end at a tiny size."""

import numpy as np
import pandas as pd
import pytest

from jaxuq_studies.data import compounds
from jaxuq_studies.regression import materials, study


@pytest.fixture
def own(tmp_path):
    x = np.random.default_rng(0).normal(size=(1000, 3))
    table = {"U": x[:, 0], "V": x[:, 1], "Sum": x.sum(1), "Far": 1e9 + x[:, 0]}
    pd.DataFrame(table).to_csv(tmp_path / "own.csv", index=False, sep=";")
    sizes = "--steps=200", "--members=2", "--passes=4", "--seeds=0,1"
    return f"--table={tmp_path / 'own.csv'}", "--target=sum,FAR", *sizes


def test_a_users_table_with_two_targets(command, own, tmp_path):
    out = tmp_path / "out"
    printed = command("regression", *own, "--regions=90,100", f"--out={out}").out
    rows = pd.read_csv(out / "regression.csv")
    assert len(rows) == 2 * 4
    means = rows.groupby("method").mean(numeric_only=True)
    np.testing.assert_allclose(means["coverage"], 0.9, atol=0.06)
    assert means["auroc"]["latent"] > 0.8 > means["auroc"]["constant"]
    assert means["width_novel"]["latent"] > means["width"]["latent"]

    again = tmp_path / "again"
    command("figures", out / "regression.csv", "--study=regression", f"--out={again}")
    assert (again / "tables.md").read_text("utf-8") in printed
    assert (again / "regression.png").read_bytes() == (
        out / "regression.png"
    ).read_bytes()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--regions=90", "pairs of percentiles"),
        ("--regions=0,100", "holds 1000 of 1000 rows"),
        ("--seeds=a", "whole numbers"),
        ("--table=matbench", "--target is for tables"),
        ("--table=nowhere.csv", "abalone, diamonds or a file"),
    ],
)
def test_a_bad_flag(refusal, own, tmp_path, flag, message):
    assert message in refusal("regression", *own, flag, f"--out={tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()


def test_error_against_coverage_on_paper():
    risks = study._risks(np.arange(20.0), np.arange(20.0)[::-1, None])
    np.testing.assert_allclose(np.array(risks.split(), float), np.arange(20) / 2)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("Ag(W3Br7)2", {"Ag": 1, "W": 6, "Br": 14}),
        ("Ag0.5Ge1Pb1.75S4", {"Ag": 0.5, "Ge": 1, "Pb": 1.75, "S": 4}),
        ("CoCO[C(O2H)2]3", {"Co": 1, "C": 4, "O": 13, "H": 6}),
    ],
)
def test_formulas_on_paper(formula, expected):
    assert compounds.amounts(formula) == expected


def test_the_interval_score_and_llpr_on_paper():
    scores = materials.interval_scores(*np.array([[-1, -2, 1], [1, 2, 2], [0.5, 3, 0]]))
    np.testing.assert_allclose(scores, [2, 4 + 20, 1 + 20])
    last = np.random.default_rng(0).normal(size=(30, 4))
    f = np.c_[last, np.ones(30)]
    gram = f[:20].T @ f[:20]
    inverse = np.linalg.inv(gram + 0.1 * np.trace(gram) / 5 * np.eye(5))
    [found] = materials.llpr(last, np.arange(20), np.array([0.1]))
    np.testing.assert_allclose(found[:, 0] ** 2, np.diag(f @ inverse @ f.T))


def test_conformalized_quantiles_on_paper():
    heads, y = np.tile([1.0, 0, -1], (19, 1)), np.arange(19.0)[:, None]
    low, high = materials.conformalized(heads, y, np.arange(19))
    np.testing.assert_allclose([low[0, 0], high[0, 0]], [-17, 17], atol=1e-5)


@pytest.mark.slow
def test_a_task_of_matbench(command, tmp_path):
    sizes = "--steps=300", "--members=3", "--seeds=0"
    printed = command("regression", "--table=phonons", *sizes, f"--out={tmp_path}").out
    path = tmp_path / "materials" / "materials.csv"
    rows = pd.read_csv(path).set_index(["rows", "method"])
    assert len(rows) == 2 * 7
    np.testing.assert_allclose(rows["coverage"]["familiar"], 0.9, atol=0.08)
    assert rows["score"]["familiar", "latent"] < rows["score"]["familiar", "constant"]
    assert rows["width"]["unseen", "latent"] > rows["width"]["familiar", "latent"]
    command("figures", path, "--study=materials", f"--out={tmp_path / 'again'}")
    assert (tmp_path / "again" / "tables.md").read_text("utf-8") in printed
