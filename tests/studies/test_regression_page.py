"""The page of the regression studies says what their committed rows do."""

from pathlib import Path

import pandas as pd

from jaxuq_studies.regression import figures as regression_figures
from jaxuq_studies.regression import materials_figures

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "regression-study.md").read_text()


def test_the_regression_studys_page_is_that_of_the_committed_rows():
    rows = materials_figures.read(DOCS / "results" / "materials.csv")
    assert len(rows) == 3 * 5 * 7 * 2
    assert materials_figures.text(rows) in PAGE
    ours = rows.query("method == 'latent'")
    ratio = ours.groupby("rows")["ratio"].mean()
    assert ratio["familiar"] <= 0.95
    assert ratio["unseen"] <= 0.8
    unseen = pd.read_csv(DOCS / "results" / "materials.csv").query("rows == 'unseen'")
    assert unseen.groupby(["method", "task"])["accepted"].mean()["latent"].max() < 0.01
    covered = ours.query("rows == 'unseen'").groupby("task")["coverage"].mean()
    assert covered.min() >= 0.85
    peers = rows.query("method != 'latent'").groupby(["rows", "method"])["ratio"].mean()
    to_best = ratio / peers.groupby("rows").min()
    assert peers["familiar"].idxmin() == "ensemble_floor"
    assert peers["unseen"].idxmin() == "quantile_heads"

    assert (
        len(regression_figures.read(DOCS / "results" / "regression.csv")) == 4 * 5 * 4
    )
    for claim in (
        f"{to_best['familiar']:.2f} of the best peer's interval score on familiar",
        f"unseen elements they have {to_best['unseen']:.2f} of the best peer's",
        f"{ours['passes'].mean():.0f} forward passes",
        f"cover {100 * covered.min():.0f} to {covered.max():.0%}",
    ):
        assert claim in " ".join(PAGE.split())
