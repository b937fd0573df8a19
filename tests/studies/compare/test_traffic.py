import crowds
import numpy as np
import pandas as pd
import pytest
from support import ROOT

from jaxuq import Activations
from jaxuq_studies.compare.experiment import Experiment
from jaxuq_studies.compare.questions import catalogue, traffic
from jaxuq_studies.compare.trial import LabelledRows, Trial


def numbered(start, end):
    return Activations(
        {"id": np.arange(start, end)[:, None]}, np.zeros((end - start, 1))
    )


@pytest.mark.parametrize(("share", "one"), traffic.CASES.values())
def test_fresh_rows_are_not_in_the_traffic(share, one):
    novel = LabelledRows(numbered(1500, 2100), np.arange(600) % 3)
    drawn = traffic.draw(numbered(0, 1500), novel, share, one, seed=0)
    ids = drawn.traffic.layers["id"].ravel()
    fresh = {name: x.layers["id"].ravel() for name, x in drawn.fresh.items()}
    assert sorted(np.concatenate([ids, *fresh.values()])) == [*range(2100)]
    np.testing.assert_array_equal(drawn.is_novel, ids >= 1500)
    assert drawn.is_novel.mean() == pytest.approx(share, abs=0.001)
    if one:
        assert len(set(ids[ids >= 1500] % 3) | set(fresh["new"] % 3)) == 1


@pytest.mark.slow
def test_a_new_class_is_measured_beside_adadetect(tmp_path, monkeypatch):
    monkeypatch.setattr(traffic, "CASES", {"new": (0.1, True), "clean": (0, False)})
    rows, labels = crowds.traffic(3000, 2, new=[(crowds.NEW, 0.2)])
    test = LabelledRows(rows, np.where(labels == crowds.NEW, -1, labels))
    trial = Trial(test, LabelledRows(*crowds.familiar(2000, 1)), test, "b")
    experiment = Experiment("crowds", 0, tmp_path, "key", lambda: trial)
    experiment.fitted = lambda _: crowds.fitted()
    new, clean = found = catalogue.rows("traffic", "default", experiment)
    assert new["purity"] > 0.7
    assert max(new["new_adapted"], new["new_adadetect"]) < new["new_plain"] / 2
    assert new["familiar_adadetect"] == pytest.approx(0.95, abs=0.005)
    assert not clean["clusters"]
    assert clean["other_adapted"] == clean["other_plain"]
    assert f"{100 * new['new_adapted']:.1f}" in traffic.text(pd.DataFrame(found))[0]


def test_the_manuals_figures_are_those_of_the_committed_rows():
    rows = pd.read_csv(ROOT / "docs" / "results" / "traffic.csv")
    page = (ROOT / "docs" / "traffic.md").read_text("utf-8")
    shown = traffic.summary(rows).loc["one class, 5%"].iloc[:, :5]
    shown.loc["Mean"] = shown.mean()
    for name, *figures in shown.itertuples():
        cells = (f"{x:.0f}".replace("nan", "-") for x in figures)
        assert f"| {name} | {' | '.join(cells)} |" in page
