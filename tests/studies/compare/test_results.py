"""The docs say what the result files hold, and those what the code computes."""

import pandas as pd
import pytest
from support import ROOT

from jaxuq_studies.compare import leads, resume
from jaxuq_studies.compare.questions import ranking
from jaxuq_studies.holdout import detectors

README, PAGE = (
    (ROOT / name).read_text(encoding="utf-8")
    for name in ("README.md", "docs/comparison.md")
)
BENCHMARK, SETS = (
    pd.read_csv(ROOT / "docs" / "results" / f"{name}.csv")
    for name in ("benchmark", "label_sets")
)
AUROCS = BENCHMARK[BENCHMARK["question"] == "auroc"]
TITLES = {
    "clinc": "CLINC150, frozen MiniLM",
    "clinc_tuned": "CLINC150, fine-tuned MiniLM",
    "banking": "BANKING77, frozen MiniLM",
    "banking_tuned": "BANKING77, fine-tuned MiniLM",
    "banking_few": "14 intents of BANKING77, frozen MiniLM",
    "sst2": "SST-2, DistilBERT, 1,000 labelled rows",
    "sst2_100": "SST-2, DistilBERT, 200 labelled rows",
    "cifar": "CIFAR-100, frozen ResNet-18",
    "cifar_few": "15 classes of CIFAR-100, frozen ResNet-18",
    "cifar_dinov2": "30 classes of CIFAR-100, with DINOv2 as a second encoder",
    "resnet18": "Fashion-MNIST, frozen ResNet-18",
    "fashion": "Fashion-MNIST, 4x256 MLP",
    "4x256": "MNIST, 4x256 MLP",
    "2x1024": "MNIST, 2x1024 MLP",
    "cnn": "MNIST, CNN",
    "subpopulation": "MNIST with a rare subpopulation, 4x256 MLP",
    "rare_digit": "MNIST, one digit at 1.4%, MLP",
    "fraud": "Synthetic fraud at 1%, MLP",
    "overfit": "CIFAR-100, an overfitted CNN",
}


def readme_line(problem):
    """For each question: the default and the best peer, the higher in bold."""
    cells = []
    for question in ranking.QUESTIONS:
        ours = round(100 * leads.means(AUROCS, question).loc["default", problem], 1)
        peer = round(100 * leads.means(leads.peers(AUROCS), question)[problem].max(), 1)
        cells += [
            f"**{x:.1f}**" if x > other else f"{x:.1f}".replace("nan", "-")
            for x, other in ((ours, peer), (peer, ours))
        ]
    return f"| {' | '.join([TITLES[problem], *cells])} |"


@pytest.mark.parametrize("problem", TITLES)
def test_the_readmes_table_is_that_of_the_committed_rows(problem):
    assert readme_line(problem) in README


def test_the_readmes_saving_is_that_of_the_committed_rows():
    assert f"{leads.savings(SETS, 'matched_size').mean():.0%} smaller" in README
    assert f"{-leads.savings(SETS, 'size').mean():.0%} larger when" in README


def test_every_peer_and_question_is_in_every_split():
    splits = BENCHMARK.groupby(["problem", "split"])
    assert splits.ngroups == 49
    for _, rows in splits:
        methods = set(rows["method"].map(resume.method_of))
        assert set(detectors.NAMES) - set(detectors.OURS) <= methods
        assert set(rows["question"]) == {"auroc", "junk", "few_rows", "rare", "brier"}


@pytest.mark.parametrize(
    ("rows", "text"),
    [(BENCHMARK, leads.text), (SETS, leads.label_sets)],
    ids=["benchmark", "label_sets"],
)
def test_the_committed_rows_give_their_tables(rows, text):
    keys = ["problem", "split", "question", "method", "case"]
    assert not rows.filter(keys).duplicated().any()
    assert all(problem in text(rows) for problem in rows["problem"].unique())


def test_the_main_table_is_that_of_the_committed_rows():
    assert leads.summary(AUROCS) in PAGE
    single = (leads.single_lead(AUROCS, x, "default").mean() for x in ranking.QUESTIONS)
    assert "by {:.1f}, {:.1f} and {:.1f} points".format(*single) in README


def test_the_other_findings_are_those_of_the_committed_rows():
    junk, rare, brier, few = (
        BENCHMARK[BENCHMARK["question"] == x]
        for x in ("junk", "rare", "brier", "few_rows")
    )
    accepted = junk.groupby(["method", "problem", "case"])["accepted"].mean()
    ours, softmax = (accepted[x].mean() for x in ("default", "softmax"))
    worst = rare.groupby("method")["worst_kept"].min()
    sets = brier.groupby(["problem", "kind", "case"])[["brier", "softmax_brier"]].mean()
    few = few.query("method == 'default' and case == '5 rows a class'")
    lead = 100 * (few["errors"] - few["softmax_errors"]).groupby(few["problem"]).mean()
    for finding in (
        f"accepts {ours:.0%} of junk, and the softmax {softmax:.0%}",
        f"at least {int(100 * worst['default'])}% of its right answers",
        f"a rare digit keeps {worst[ranking.TEMPERED]:.0%}",
        f"is {sets['brier'].mean() / sets['softmax_brier'].mean():.2f} of the",
        f"{lead.mean():.1f} points better than the softmax",
        f"{-lead.min():.1f} worse at worst",
        f"{leads.savings(SETS, 'matched_size').mean():.0%} smaller",
        f"{-leads.savings(SETS, 'size').min():.0%} larger",
    ):
        assert finding in PAGE


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["--problems=4x256 --holdout=7", "--problems=banking"])
def test_a_problem_is_recomputed_from_scratch(command, tmp_path, cell):
    """Another processor trains a slightly different model, hence the tolerance."""
    flags = *cell.split(), "--methods=default,softmax", "--questions=auroc"
    command("compare", *flags, f"--out={tmp_path}")
    keys, columns = ["problem", "split", "method"], list(ranking.QUESTIONS)
    found = pd.read_csv(tmp_path / "benchmark.csv").set_index(keys)[columns]
    expected = AUROCS.set_index(keys).loc[found.index, columns]
    pd.testing.assert_frame_equal(found, expected, atol=0.004)
