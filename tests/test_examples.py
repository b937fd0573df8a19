"""The examples train, and their guards tell familiar inputs from novel ones."""

import re
import runpy

import pandas as pd
import pytest
from support import ROOT


def run(name, *args, **kwargs):
    return runpy.run_path(str(ROOT / "examples" / name))["main"](*args, **kwargs)


@pytest.mark.slow
def test_cnn():
    shares = run("cnn.py")
    assert shares["accuracy"] > 0.96
    assert shares["familiar accepted"] == pytest.approx(0.95, abs=0.02)
    assert shares["novel accepted"] < 0.6
    assert shares["exported guard agrees"] == 1
    familiar = shares["familiar accepted by MC-dropout"]
    assert shares["novel accepted by MC-dropout"] < familiar - 0.25


@pytest.mark.slow
def test_transformer():
    shares = run("transformer.py")
    assert shares["accuracy"] > 0.97
    assert shares["familiar accepted"] == pytest.approx(0.95, abs=0.03)
    assert shares["novel accepted"] < 0.25
    assert shares["familiar accepted by the ensemble"] > 0.9
    assert shares["novel accepted by the ensemble"] < 0.6


@pytest.mark.slow
def test_force_field(tmp_path):
    path = tmp_path / "figure.png"
    cool, hot = run("force_field.py", path, steps=600, blocks=1, every=5).values()
    assert cool["mean error"] < 300  # Predicting no force gives about 750 meV/Å.
    assert cool["covered"] == pytest.approx(0.9, abs=0.04)
    assert cool["rejected"] == pytest.approx(0.05, abs=0.03)
    assert hot["rejected"] > 2 * cool["rejected"]
    assert hot["covered"] > 0.8
    assert hot["mean half-width"] > cool["mean half-width"]
    assert hot["mean error if rejected"] > hot["mean error if accepted"]
    assert path.stat().st_size > 10_000


@pytest.mark.slow
def test_intents():
    found = run("intents.py")
    assert found["accuracy"] > 0.94
    assert found["in scope accepted"] == pytest.approx(0.95, abs=0.02)
    assert found["out of scope accepted"] < 0.25
    assert found["how do i say thank you in italian"] == "translate"
    assert found["why do octopuses have three hearts"] == "out of scope"


@pytest.mark.slow
def test_facts():
    shares = run("facts.py")
    assert shares["wrong if it always answers"] > 0.4
    assert shares["answered"] > 0.1
    assert shares["wrong among those"] < 0.2


@pytest.mark.slow
def test_distilbert(tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers", reason="`./launch.sh pytorch` installs it.")
    words = {
        "positive": "warm funny clever moving lovely gripping charming superb".split(),  # noqa: SIM905
        "negative": "dull cold clumsy tedious shallow ugly tired awful".split(),  # noqa: SIM905
    }
    reviews = [
        (f"a {a} and {b} film about {topic} .", label)
        for label, adjectives in words.items()
        for a in adjectives
        for b in adjectives
        for topic in ("growing up", "war")
    ]
    pd.DataFrame(reviews, columns=["text", "label"]).to_csv(tmp_path / "reviews.csv")
    monkeypatch.setattr("sys.argv", ["distilbert.py", str(tmp_path / "reviews.csv")])
    runpy.run_path(str(ROOT / "examples" / "distilbert.py"))
    verdicts = re.findall("-> (.*)", capsys.readouterr().out)
    assert verdicts == ["POSITIVE", "rejected", "rejected"]
