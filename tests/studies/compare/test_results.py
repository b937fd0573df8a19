"""The docs say what the result files hold, and those what the code computes."""

import pandas as pd
import pytest
from support import ROOT

from jaxuq._studies.compare import leads, pretrained, ranking, study

README, PAGE = (
    (ROOT / name).read_text(encoding="utf-8")
    for name in ("README.md", "docs/comparison.md")
)
SMALL, CAPTURED, PRETRAINED, SETS = (
    pd.read_csv(ROOT / "docs" / "results" / f"{name}.csv")
    for name in ("compare", "captured", "pretrained", "label_sets")
)
TITLES = {
    "clinc": "CLINC150, frozen MiniLM",
    "clinc_tuned": "CLINC150, fine-tuned MiniLM",
    "banking": "BANKING77, frozen MiniLM",
    "banking_tuned": "BANKING77, fine-tuned MiniLM",
    "cifar": "CIFAR-100, frozen ResNet-18",
    "resnet18": "Fashion-MNIST, frozen ResNet-18",
    "fashion": "Fashion-MNIST, 4x256 MLP",
    "4x256": "MNIST, 4x256 MLP",
    "2x1024": "MNIST, 2x1024 MLP",
    "cnn": "MNIST, CNN",
}
OURS = "default|subspaces|neighbors|combined"


def readme_line(problem):
    """For errors and for novelty: the default and the best peer, the higher in bold."""
    small, cells = problem not in pretrained.PROBLEMS, []
    for question, column in (("errors", "auroc_error"), ("novelty", "auroc_ood")):
        means = (
            leads.means(SMALL, column) if small else leads.means(PRETRAINED, question)
        )
        aurocs = (100 * means[problem]).round(1)
        ours = aurocs[f"default ({question})" if small else "default"]
        peer = aurocs[~aurocs.index.str.match(OURS)].max()
        cells += [
            f"**{x:.1f}**" if x > other else f"{x:.1f}"
            for x, other in ((ours, peer), (peer, ours))
        ]
    return f"| {' | '.join([TITLES[problem], *cells])} |"


@pytest.mark.parametrize("problem", TITLES)
def test_the_readmes_table_is_that_of_the_committed_rows(problem):
    assert readme_line(problem) in README


def test_the_readmes_saving_is_that_of_the_committed_rows():
    assert f"{leads.savings(SETS, 'matched_size').mean():.0%} smaller" in README
    assert f"{leads.savings(SETS, 'size').mean():.0%} smaller when" in README


@pytest.mark.parametrize(
    ("rows", "text", "experiments"),
    [
        (SMALL, study.text, 50),
        (CAPTURED, study.text, 20),
        (PRETRAINED.assign(question="auroc"), leads.text, 11),
        (SETS, leads.label_sets, 11),
    ],
    ids=["compare", "captured", "pretrained", "label_sets"],
)
def test_the_tables_are_those_of_the_committed_rows(rows, text, experiments):
    assert not rows.duplicated(list(rows.columns[:2].union(["method"]))).any()
    counts = rows["method"].value_counts().drop("mapie_raps", errors="ignore")
    assert set(counts) == {experiments}
    for table in text(rows).split("\n\n"):
        assert table in PAGE


def check(found, committed, tolerances):
    """Another processor trains a slightly different model, hence the tolerances."""
    keys = [*committed.columns[:2], "method"]
    found = found.set_index(keys)
    expected = committed.set_index(keys).loc[found.index]
    for name, tolerance in tolerances.items():
        pd.testing.assert_series_equal(found[name], expected[name], atol=tolerance)


@pytest.mark.slow
def test_a_cell_on_mnist_is_recomputed_from_scratch(command, tmp_path):
    cell = "--problems=4x256", "--holdout=7", "--methods=default,subspaces"
    command("compare", *cell, "--questions=rates", f"--out={tmp_path}")
    rows = pd.read_csv(tmp_path / "compare.csv")
    tolerances = {"tn": 0.02, "tn_ood": 0.02, "auroc_error": 0.004, "auroc_ood": 0.004}
    check(rows[~rows["method"].str.contains(":")], SMALL, tolerances)


@pytest.mark.slow
def test_a_cell_on_minilm_is_recomputed_from_scratch(command, tmp_path, monkeypatch):
    first = pretrained.PROBLEMS["banking"]._replace(splits=range(2))
    monkeypatch.setitem(pretrained.PROBLEMS, "banking", first)
    cell = "--problems=banking", "--methods=default,softmax", "--questions=auroc"
    command("compare", *cell, f"--out={tmp_path}")
    rows = pd.read_csv(tmp_path / "pretrained.csv")
    check(rows, PRETRAINED, dict.fromkeys(ranking.QUESTIONS, 0.004))
