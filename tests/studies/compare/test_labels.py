"""The questions on what a few labels buy."""

import crowds
import numpy as np
import pandas as pd
import pytest
import streams
from support import ROOT

from jaxuq_studies.compare.experiment import Experiment
from jaxuq_studies.compare.questions import catalogue, labels
from jaxuq_studies.compare.trial import LabelledRows, Trial


@pytest.mark.slow
def test_a_label_is_worth_one_where_p_correct_tells_nothing(monkeypatch):
    monkeypatch.setattr(labels, "_MOST_DRAWS", 200)
    rows, true = streams.drawn(500, 9)
    guesses = np.random.default_rng(0).integers(streams.CLASSES, size=500)
    informed, blind = (
        labels.label_worth(streams.calibrated(), LabelledRows(rows, y))
        for y in (true, guesses)
    )
    assert informed["worth"] > 1.5
    assert blind["worth"] == pytest.approx(0.9, abs=0.3)
    assert min(informed["holds"], blind["holds"]) > 0.85


@pytest.mark.slow
def test_marked_rows_stop_their_class(tmp_path):
    rows, y = crowds.traffic(3000, 2, new=[(crowds.NEW, 0.2)])
    test = LabelledRows(rows, np.where(y == crowds.NEW, -1, y))
    trial = Trial(test, LabelledRows(*crowds.familiar(2000, 1)), test, "b")
    experiment = Experiment("crowds", 0, tmp_path, "key", lambda: trial)
    experiment.fitted = lambda _: crowds.fitted()
    (found,) = catalogue.rows("marked", "default", experiment)
    assert found["marked_5"] < found["marked_0"] / 2
    assert found["kept"] == pytest.approx(0.95, abs=0.03)


def test_the_manuals_figures_are_those_of_the_committed_rows():
    rows = pd.read_csv(ROOT / "docs" / "results" / "labels.csv")
    traffic, accuracy = (
        " ".join((ROOT / "docs" / x).read_text("utf-8").split())
        for x in ("traffic.md", "accuracy.md")
    )
    means = labels.marked_summary(rows.query("question == 'marked'")).loc["Mean"]
    assert "from {:.0f}% to {:.0f}, {:.0f} and {:.0f}%".format(*means) in traffic
    assert means["5 marked"] <= means["0 marked"] / 2
    worth = rows.query("question == 'worth'")["worth"]
    assert f"worth {worth.median():.1f} random ones at the median" in accuracy
    assert f"{worth.min():.2f} at worst" in accuracy
