"""The stream study's regressor: its peers, its command and its page."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxuq_studies.stream import problems, regressor_figures, regressors, trackers

DOCS = Path(__file__).parents[2] / "docs"


def series(count):
    """In UCI's columns. Rentals double after 600 hours."""
    random, time = np.random.default_rng(0), np.arange(count)
    names = "workingday", "holiday", "weathersit", "temp", "hum", "windspeed"
    rows = pd.DataFrame(random.random((count, 6)), columns=names)
    usual = 100 + 50 * np.sin(time * np.pi / 12) + random.normal(0, 5, count)
    return rows.assign(
        dteday="2011-01-01", hr=time % 24, cnt=usual * (1 + (time > 600))
    )


@pytest.mark.parametrize(
    ("peer", "settings"),
    [
        (trackers.aci, (0.005, 300)),
        (trackers.pid, (0.005, 0.1)),
        (trackers.mapie, (0, 300)),
    ],
)
def test_each_peer_finds_the_new_quantiles(peer, settings):
    if peer is trackers.mapie:
        pytest.importorskip("mapie")
    random = np.random.default_rng(0)
    errors = random.normal(0, 3, (200, 24))
    given = np.where(random.random(errors.shape) < 0.8, errors, np.nan)
    batches = [trackers.Batch(x, np.arange(24)) for x in given]
    ends = np.stack([*peer(random.normal(size=500), batches, *settings)], axis=1)
    np.testing.assert_allclose(ends[:, 0].mean(1), [-1.645, 1.645], rtol=0.2)
    np.testing.assert_allclose(ends[:, 100:].mean((1, 2)), [-4.93, 4.93], rtol=0.1)
    covered = (ends[0] <= errors) & (errors <= ends[1])
    assert covered.mean() == pytest.approx(0.9, abs=0.025)


def test_the_command_runs_on_a_file_in_ucis_form(command, tmp_path, monkeypatch):
    monkeypatch.setattr(regressors, "_BEFORE", 600)
    monkeypatch.setattr(regressors, "OTHER_COVERAGES", (0.9, 0.9, 0.9))
    monkeypatch.setattr(regressor_figures, "_OURS", [])
    monkeypatch.setattr(problems, "_STEPS", 300)
    monkeypatch.setattr(problems, "_MOST_ROWS", 528)
    series(1200).to_csv(path := tmp_path / "hour.csv", index=False)
    flags = "--streams=bikes", f"--bikes={path}", "--seeds=0", f"--out={tmp_path}"
    assert "A tenth of them" in command("stream", *flags).out
    rows = regressor_figures.read(tmp_path / "bikes" / "stream_bikes.csv")
    found = regressor_figures.summary(rows).loc["all"]
    assert found["coverage"]["frozen"] < 0.3 < 0.85 < found["coverage"]["update"]
    assert found["score"]["update"] < found["score"]["aci"]
    assert (tmp_path / "bikes" / "stream_bikes.png").stat().st_size > 10_000


def test_a_missing_file_column_or_year_is_named(refusal, tmp_path):
    path, flags = tmp_path / "hour.csv", ("--streams=bikes", f"--out={tmp_path}")
    assert "--bikes=FILE" in refusal("stream", *flags)
    series(50).to_csv(path, index=False)
    assert "Give the whole file" in refusal("stream", *flags, f"--bikes={path}")
    series(50).drop(columns="cnt").to_csv(path, index=False)
    assert "'cnt' or 'count'" in refusal("stream", *flags, f"--bikes={path}")


def test_the_page_is_that_of_the_committed_rows_which_meet_the_goals():
    rows = regressor_figures.read(DOCS / "results" / "stream_bikes.csv")
    assert regressor_figures.text(rows) in (DOCS / "forecasting.md").read_text("utf-8")
    found = regressor_figures.summary(rows)
    score, ours = found["score"], found.loc["all", "update"]
    assert score["all", "update"] <= 0.5 * score["all", "aci"]
    assert score["tenth", "update"] <= 0.6 * score["tenth", "aci"]
    assert score["shuffled", "update"] <= score["shuffled", "frozen"]
    assert ours["least"] >= 0.8
    assert ours["coverage"] == pytest.approx(0.9, abs=0.02)
    for coverage in regressors.OTHER_COVERAGES:
        assert ours[f"coverage_{coverage}"] == pytest.approx(coverage, abs=0.02)
