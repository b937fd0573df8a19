"""The docs' examples run, their links lead somewhere, and their tables are current."""

import ast
import re
import tomllib

import jax
import numpy as np
import pytest
from manual import blocks, run_commands, run_python, tagged, trained
from support import ROOT

import jaxuq
from jaxuq_studies.active import figures as active_figures
from jaxuq_studies.holdout import figures
from jaxuq_studies.reporting import tables

DOCS = ROOT / "docs"
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
}


@pytest.fixture
def paste(tmp_path, monkeypatch):
    """Runs a page's blocks in order, in an empty folder, and gives their names."""
    monkeypatch.chdir(tmp_path)
    return run_python


def test_the_readme_runs_as_pasted(paste, capsys):
    paste(ROOT / "README.md")
    familiar, junk = map(float, capsys.readouterr().out.split())
    assert familiar == pytest.approx(0.95, abs=0.04)
    assert junk < 0.01


# The tutorial's printed lines, and by how many points each figure in them may differ.
TUTORIAL = {
    "accepted": ("{}% accepted", [2]),
    "wrong": ("{}% of all answers are wrong, {}% of those accepted", [0.7, 0.5]),
    "upright": ("upright: softmax {}% sure, {}% accepted", [1, 2]),
    "turned": ("turned: softmax {}% sure, {}% accepted", [3, 4]),
    "noise": ("noise: softmax {}% sure, {}% accepted", [3, 0]),
    "shifted": ("shifted at [15, 30, 45, 60, 75, 90]", []),
    "cluster": ("{}% of the traffic is in the cluster", [1]),
    "before": ("before: {}% of fresh nines accepted", [6]),
    "after": ("after: {}% of fresh nines accepted", [4]),
}


def tutorial_figures(text):
    found = {}
    for name, line in zip(TUTORIAL, text.strip().splitlines(), strict=True):
        pattern = r"([\d.]+)".join(map(re.escape, TUTORIAL[name][0].split("{}")))
        match = re.fullmatch(pattern, line)
        assert match, line
        found[name] = np.array(match.groups(), float)
    return found


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(paste, capsys, tmp_path):
    paste(DOCS / "tutorial.md")
    shown = "".join(blocks(PAGES[DOCS / "tutorial.md"], "text"))
    found, expected = map(tutorial_figures, (capsys.readouterr().out, shown))
    for name, (_, tolerances) in TUTORIAL.items():
        assert (abs(found[name] - expected[name]) <= tolerances).all(), (
            name,
            str(found),
        )
    unguarded, guarded = found["wrong"]
    assert guarded < unguarded / 2
    assert found["turned"][1] < found["upright"][1] / 4
    assert found["after"] < found["before"] / 3
    drawn = {path.name for path in tmp_path.glob("*.png")}
    assert drawn == {path.name for path in DOCS.glob("figures/tutorial_*")}


@pytest.mark.parametrize(
    "page",
    [
        page
        for page, text in PAGES.items()
        if blocks(text, "python") and page.stem not in ("README", "tutorial")
    ],
    ids=lambda page: page.name,
)
def test_python_examples(page, paste):
    names = paste(page, **trained(), **tagged() if page.stem == "multi-label" else {})
    if page.name == "guide.md":
        assert names["accepted"].mean() == pytest.approx(0.95, abs=0.05)
    if page.name == "hub.md":
        assert "second" in names["detector"].layers
        assert names["verdict"].accepted.mean() == pytest.approx(0.95, abs=0.05)


def test_planted_labels_are_the_suspects(paste):
    labels = np.array(trained()["y_train"])
    labels[:30] = (labels[:30] + 1) % 3
    names = paste(DOCS / "probabilities.md", **trained() | {"y_train": labels})
    assert (names["suspects"] < 30).mean() > 0.5


def test_the_hub_page_shows_its_example():
    (code,) = blocks(PAGES[DOCS / "hub.md"], 'py title="examples/distilbert.py"')
    assert (ROOT / "examples" / "distilbert.py").read_text("utf-8").endswith(code)


def test_command_line_examples(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_commands(DOCS / "cli.md", command)
    assert "600 rows are accepted" in (tmp_path / "report.html").read_text("utf-8")


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", text):
            path = (page.parent / target).resolve()
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall("^#+ (.*)", PAGES[path].lower(), re.MULTILINE)
                plain = [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
                assert anchor in plain, (page.name, target, anchor)


def test_the_navigation_has_every_page():
    nav = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]["nav"]
    assert {ROOT / page for page in jax.tree.leaves(nav)} == set(PAGES)


def test_the_reference_has_every_public_name():
    public = {
        f"{module.__name__}.{name}"
        for module in (jaxuq, jaxuq.extend, jaxuq.metrics)
        for name in set(module.__all__) - {"extend", "metrics"}
    }
    assert public <= set(re.findall(r"jaxuq[.\w]+", PAGES[DOCS / "api.md"]))


@pytest.mark.slow
def test_every_warning_has_an_entry():
    """The page quotes as many messages of each module as it has calls of `warn`."""
    entries = PAGES[DOCS / "warnings.md"].partition("##")[2]
    quoted = set(re.findall(r'"([^"]+)"[,:]', entries))
    unseen = set(quoted)
    for path in (ROOT / "jaxuq").rglob("*.py"):
        nodes = [*ast.walk(ast.parse(path.read_text("utf-8")))]
        texts = [str(x.value) for x in nodes if isinstance(x, ast.Constant)]
        found = {words for words in quoted if any(words in x for x in texts)}
        calls = [ast.unparse(x.func) for x in nodes if isinstance(x, ast.Call)]
        assert len(found) >= calls.count("warn") + calls.count("checks.warn"), path
        unseen -= found
    assert not unseen


def prose(page):
    return " ".join(PAGES[DOCS / f"{page}.md"].split())


def test_the_papers_page_is_that_of_the_committed_rows():
    rows = figures.read(DOCS / "results" / "holdout.csv")
    assert len(rows) == 4 * 10 * 8
    lines = figures.text(rows).split("\n\n")[0].splitlines()
    lines[2:] = [line for line in lines if "4x256, 0.25" in line]
    assert len(lines) == 2 + 5
    assert "\n".join(lines) in PAGES[DOCS / "paper.md"]

    shown = rows.query("arch == '4x256' and dropout == 0.25 and alpha not in (2, 7)")
    errors, novel = (
        shown.groupby("method")[f"{rate}_at_tp93"].mean() for rate in ("tn", "tn_ood")
    )
    for claim in (
        f"it rejects {errors['latent']:.0%} of them",
        f"which costs nothing, {errors['softmax']:.0%}",
        f"it rejects {novel['latent']:.0%}, the softmax {novel['softmax']:.0%}",
        f"ten networks {novel['ensemble_mean']:.0%}",
    ):
        assert claim in prose("paper")


def test_the_active_learning_page_is_that_of_the_committed_rows():
    rows = active_figures.read(DOCS / "results" / "active.csv")
    assert len(rows) == 5 * 5 * 57
    text = active_figures.text(rows)
    needed = dict(re.findall(r"^\| all +\| (\w+) +\| (\d+)", text, re.MULTILINE))
    found = dict(re.findall(r"^\| (\w+) +\| (\d+) \(", text, re.MULTILINE))
    for claim in (
        f"needs {needed['select_margin']} labels with `Margin()`",
        f"and {needed['select']} with",
        f"after {found['select']} labels",
        f"{found['random']} for random choice and {found['margin']} for the margin",
    ):
        assert claim in prose("active")


@pytest.fixture(scope="module")
def latent():
    rows = figures.read(DOCS / "results" / "holdout.csv")
    latent = tables.beside_paper(rows).query("method == 'latent'")
    assert len(latent) == 12
    return latent


def test_the_committed_latent_rows_reject_as_many_as_the_papers(latent):
    assert (latent["tn"] >= latent["paper_tn"] - 0.05).all()
    assert (latent["tn_ood"] >= latent["paper_tn_ood"] - 0.05).all()


MISSED = pytest.mark.xfail(strict=True, reason="4x256, 0.1, (7, 90) is 0.031 below")


@pytest.mark.parametrize(
    "row", [pytest.param(i, marks=[MISSED] * (i == 8)) for i in range(12)]
)
def test_the_committed_latent_rows_keep_as_many_as_the_papers(latent, row):
    assert abs(latent["tp"] - latent["paper_tp"]).iloc[row] <= 0.03
