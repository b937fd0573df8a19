"""The stream study's classifiers: its peer, its files, its command and its page."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from support import ROOT

import jaxuq
from jaxuq_studies.compare.trial import LabelledRows
from jaxuq_studies.stream import classifiers, figures, problems

RECORD = ROOT / "docs" / "results" / "stream.csv"


def test_the_refitted_layer_is_a_ridge_logistic_regression():
    random = np.random.default_rng(0)
    x = random.normal(size=(200, 4))
    y = (x[:, :3] + random.normal(size=(200, 3))).argmax(1)
    rows = LabelledRows(jaxuq.Activations({"h": x}, np.zeros((200, 3))), y)
    layer = classifiers.LastLayer(problems.Stream(rows, rows, rows, "h", 0.05))
    layer.refit(np.arange(200))
    features, ridge = np.c_[x, np.ones(200)], np.square(x).sum(1).mean() / 128
    expected = LogisticRegression(C=1 / ridge, fit_intercept=False, tol=1e-8)
    expected = expected.fit(features, y).decision_function(features)
    np.testing.assert_allclose(layer.logits(np.arange(200)), expected, atol=0.01)


def test_rates_pool_the_seeds_and_the_worst_is_kept():
    counts = {"rows": 100, "reviewed": [20, 60], "wrong": [10, 30]}
    counts |= {"accepted": [80, 40], "wrong_accepted": [2, 4]}
    rows = pd.DataFrame({"stream": "a", "method": "update", "seed": [0, 1], **counts})
    found = figures.summary(rows).loc["a", "update"].to_dict()
    assert found == pytest.approx(
        {"error": 5, "reviews": 40, "accuracy": 80, "worst": 10}
    )


def test_a_missing_file_column_or_number_is_named(refusal, tmp_path):
    path, flags = tmp_path / "weather.csv", ("--streams=weather", f"--out={tmp_path}")
    assert "--weather=FILE" in refusal("stream", *flags)
    for text, words in [
        ("a,target\n1,0\n", "Give the whole file"),
        ("a,rain\n1,0\n", "'target'"),
        ("a,target\nwet,0\n", "'wet'"),
    ]:
        path.write_text(text, "utf-8")
        assert words in refusal("stream", *flags, f"--weather={path}")


@pytest.mark.slow
def test_the_command_keeps_the_bound_on_the_spoken_digits(command, tmp_path):
    flags = "--streams=speakers", "--seeds=7", "--methods=frozen,amend"
    assert "Errors (reviews)" in command("stream", *flags, f"--out={tmp_path}").out
    error = figures.summary(figures.read(tmp_path / "stream.csv"))["error"]["speakers"]
    assert error["amend"] < 1.2 * 5 < error["frozen"]
    assert (tmp_path / "stream.png").stat().st_size > 10_000


def test_the_page_is_that_of_the_committed_rows():
    table = figures.text(figures.read(RECORD)).split("\n\n")[0]
    assert table in (ROOT / "docs" / "stream.md").read_text("utf-8")


def test_the_committed_rows_meet_the_goals():
    rows = figures.read(RECORD)
    found = figures.summary(rows)
    for stream, goal in rows.groupby("stream")["max_error"].first().items():
        own = found.loc[stream]
        assert own["error"][["update", "amend"]].max() <= 100 * goal, stream
        assert own["worst"]["update"] <= 120 * goal, stream
        assert own["accuracy"]["amend"] >= own["accuracy"]["frozen"] - 1, stream
    for stream in ("speakers", "speakers_reversed"):
        reviews = found.loc[stream, "reviews"]
        assert reviews["amend"] <= reviews["softmax"] / 2


@pytest.mark.xfail(strict=True, reason="0.84 and 1.0 of refit's, which breaks the goal")
@pytest.mark.parametrize("stream", ["speakers", "speakers_reversed"])
def test_amending_needs_fewer_reviews_than_a_refitted_layer(stream):
    reviews = figures.summary(figures.read(RECORD)).loc[stream, "reviews"]
    assert reviews["amend"] <= 0.8 * reviews["refit"]


@pytest.mark.xfail(strict=True, reason="One seed of speakers has 6.5%.")
def test_amending_is_within_a_fifth_of_the_goal_in_every_seed():
    found = figures.summary(figures.read(RECORD))
    assert found.loc[("speakers", "amend"), "worst"] <= 1.2 * 5
