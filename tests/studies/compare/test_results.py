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
BENCHMARK = pd.read_csv(ROOT / "docs" / "results" / "benchmark.csv")
AUROCS = BENCHMARK[BENCHMARK["question"] == "auroc"]


@pytest.mark.parametrize("problem", AUROCS["problem"].unique())
def test_each_problems_line_is_that_of_the_committed_rows(problem):
    """For each question: the default and the best peer, the higher in bold."""
    cells = []
    for question in ranking.QUESTIONS:
        ours = round(100 * leads.means(AUROCS, question).loc["default", problem], 1)
        peer = round(100 * leads.means(leads.peers(AUROCS), question)[problem].max(), 1)
        pair = (
            f"**{x:.1f}**" if x > other else f"{x:.1f}"
            for x, other in ((ours, peer), (peer, ours))
        )
        cells.append("-" if pd.isna(ours) else "{} ({})".format(*pair))
    (line,) = (x for x in PAGE.splitlines() if x.startswith(f"| `{problem}` |"))
    assert f"| {' | '.join(cells)} |" in line


def test_label_sets_are_set_against_the_smallest_of_the_peers():
    sizes = {"size": [1.5, 2, 3], "matched_size": [3, 4, 2], "coverage": 0.99}
    rows = pd.DataFrame({"problem": "a", "method": ["default", "x", "y"], **sizes})
    matched, asked = leads.label_sets(rows).split("\n\n")
    assert "Saving, -50% on average" in matched
    assert "Saving, 25% on average" in asked


def test_every_peer_and_question_is_in_every_split():
    splits = BENCHMARK.groupby(["problem", "split"])
    assert splits.ngroups == 49
    for _, rows in splits:
        methods = set(rows["method"].map(resume.method_of))
        assert set(detectors.NAMES) - set(detectors.OURS) <= methods
        assert set(rows["question"]) == {"auroc", "junk", "few_rows", "rare", "brier"}


def test_the_committed_rows_give_their_tables():
    keys = ["problem", "split", "question", "method", "case"]
    assert not BENCHMARK.filter(keys).duplicated().any()
    text = leads.text(BENCHMARK)
    assert all(problem in text for problem in BENCHMARK["problem"].unique())


def test_the_main_table_is_that_of_the_committed_rows():
    assert leads.summary(AUROCS) in PAGE
    for question, peer in (("errors", "Trust Score"), ("novelty", "relative Mahal")):
        lead = leads.single_lead(AUROCS, question, "default").mean()
        assert f"{lead:.1f} points above that of {peer}" in README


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
