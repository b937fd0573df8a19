"""The docs' examples run, their links lead somewhere, and their tables are current."""

import inspect
import re
import shlex

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from support import ROOT, blobs

import jaxuq
from jaxuq._studies.active import figures as active_figures
from jaxuq._studies.holdout import figures
from jaxuq._studies.regression import figures as regression_figures
from jaxuq._studies.reporting import tables

DOCS = ROOT / "docs"
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
}


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def trained():
    """The names that the README and the guide assume."""
    rows, labels = blobs(4000)
    x = rows.layers["b"]
    model = nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(8), nn.tanh, nn.Dense(3)])

    def step(_, variables):
        def loss(v):
            return optax.softmax_cross_entropy_with_integer_labels(
                model.apply(v, x), labels
            ).mean()

        return optax.tree.add_scale(variables, -0.3, jax.grad(loss)(variables))

    @jax.jit
    def train():
        return jax.lax.fori_loop(0, 100, step, model.init(jax.random.key(0), x))

    return {
        "model": model,
        "variables": train(),
        "x_train": x[:3000],
        "y_train": labels[:3000],
        "x_held_out": x[3000:3800],
        "y_held_out": labels[3000:3800],
        "x_new": x[3800:],
    }


@pytest.mark.parametrize(
    "page",
    [p for p, text in PAGES.items() if blocks(text, "python")],
    ids=lambda p: p.name,
)
def test_python_examples(page, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {**trained, "__name__": __name__}
    for code in blocks(PAGES[page], "python"):
        exec(compile(code, page.name, "exec"), names)
    if page.name in ("README.md", "guide.md"):
        assert names["accepted"].mean() == pytest.approx(0.95, abs=0.05)


def test_command_line_examples(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["train", "held_out", "test", "novel"]):
        rows, labels = blobs(600, seed)
        np.savez(name, logits=rows.logits, labels=labels, **rows.layers)
    for line in blocks(PAGES[DOCS / "cli.md"], "sh")[0].splitlines():
        command(*shlex.split(line)[1:])
    assert "600 rows are accepted" in (tmp_path / "report.html").read_text("utf-8")


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", text):
            path = (page.parent / target).resolve()
            assert path.exists(), (page.name, target)
            if anchor:
                assert (
                    f"# {anchor.replace('-', ' ')}\n" in path.read_text("utf-8").lower()
                )


@pytest.mark.parametrize("module", [jaxuq, jaxuq.extend, jaxuq.metrics])
def test_the_reference_has_every_name_with_its_signature(module):
    for name in set(module.__all__) - {"extend", "metrics"}:
        value, written = getattr(module, name), f"`{name}"
        if callable(value) and not inspect.isclass(value):
            signature = inspect.signature(value)
            bare = [
                p.replace(annotation=p.empty) for p in signature.parameters.values()
            ]
            written += f"{inspect.Signature(bare)}`"
        assert written in PAGES[DOCS / "api.md"]


@pytest.mark.parametrize(
    ("page", "rows", "read", "text", "count"),
    [
        ("paper", "holdout", figures.read, figures.text, 4 * 10 * 8),
        (
            "regression",
            "regression",
            regression_figures.read,
            regression_figures.text,
            4 * 5 * 4,
        ),
        ("active", "active", active_figures.read, active_figures.text, 5 * 5 * 57),
    ],
)
def test_tables_are_those_of_the_committed_rows(page, rows, read, text, count):
    rows = read(DOCS / "results" / f"{rows}.csv")
    assert len(rows) == count
    for table in text(rows).split("\n\n"):
        assert table in PAGES[DOCS / f"{page}.md"]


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
