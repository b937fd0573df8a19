import re

import chex
import numpy as np
import pytest
from crowds import NEW, OTHER, familiar, fitted, traffic

import jaxuq

ROWS, CLASSES = traffic(2000, 2, new=[(NEW, 0.1), (OTHER, 0.05)])
HELD_OUT, LABELS = familiar(2000, 1)


def write(name, rows, **more):
    logits = {} if rows.logits is None else {"logits": rows.logits}
    np.savez(name, **rows.layers, **logits, **more)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    detector = jaxuq.calibrate(fitted(), HELD_OUT, 0.9, labels=LABELS)
    jaxuq.save(detector, "guard", metadata={"checkpoint": "9"})
    write("held_out", HELD_OUT, labels=LABELS)
    write("traffic", ROWS, ids=[f"<class {k}>" for k in CLASSES])


@pytest.mark.slow
def test_it_learns_the_chosen_clusters_of_several_files_and_keeps_the_goal(command):
    write("first", ROWS[:700])
    write("second", ROWS[700:])
    files = "guard", "first.npz", "second.npz", "--held_out=held_out.npz"
    printed = command("adapt", *files, "--clusters=2").out
    assert re.search(r"Cluster 1 is .* left alone.\nCluster 2 is .* stopped", printed)
    _, second = jaxuq.discover(fitted(), ROWS, HELD_OUT)
    expected = jaxuq.adapt(fitted(), ROWS, HELD_OUT, second, keep=0.9, labels=LABELS)
    stopped = 1 - jaxuq.accept(expected, ROWS)[second.rows].mean()
    assert f"{stopped:.0%} of its rows are now stopped.\nWrote" in printed
    chex.assert_trees_all_close(jaxuq.load("adapted.safetensors"), expected, atol=1e-3)
    assert jaxuq.load_metadata("adapted.safetensors") == {"checkpoint": "9"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give --held_out=FILE"),
        ("--held_out=held_out.npz --clusters=3", "not among the 2 that were found"),
        ("--held_out=held_out.npz --out=guard", "also an input"),
        ("--held_out=held_out.npz --marked", "No row of the traffic has a label"),
        ("--held_out=traffic.npz", "no array named 'labels'"),
    ],
)
def test_a_refusal_writes_nothing(refusal, tmp_path, flags, message):
    assert message in refusal("adapt", "guard", "traffic.npz", *flags.split())
    assert not (tmp_path / "adapted.safetensors").exists()


@pytest.mark.slow
def test_a_few_marked_rows_may_be_all_of_the_traffic(command):
    marked, other = ROWS[CLASSES == NEW][:5], np.full(5, jaxuq.OTHER)
    write("marked", marked, labels=["OTHER"] * 5, class_names=[*"abcd"])
    command("adapt", "guard", "marked.npz", "--held_out=held_out.npz", "--marked")
    before = jaxuq.load("guard")
    expected = jaxuq.adapt(before, marked, HELD_OUT, marked=other, labels=LABELS)
    chex.assert_trees_all_close(jaxuq.load("adapted.safetensors"), expected, atol=1e-3)


def news(command, tmp_path, *more):
    command("report", "guard", "traffic.npz", "--held_out=held_out.npz", *more)
    page = (tmp_path / "report.html").read_text("utf-8")
    return page.split("<h2>What is new</h2>")[1].split("<h2>")[0]


@pytest.mark.slow
def test_the_report_shows_each_cluster(command, tmp_path):
    section = news(command, tmp_path, "--class_names=ant,bee,cat,dog")
    for cluster in jaxuq.discover(fitted(), ROWS, HELD_OUT):
        label = CLASSES[cluster.examples[0]]
        taken_for = {NEW: "ant", OTHER: "bee"}[label]
        assert re.search(
            rf"or {cluster.share:.1%} .* taken for {taken_for}\s\(\d+%\).*\s*"
            rf"<ul.*\s*<p.*<b>&lt;class {label}&gt;</b>",
            section,
        )
    assert section.count("<img") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "new", "shown"),
    [
        ("classifier", 0, "No cluster"),
        ("embeddings", 0.05, r"<b>row \d+</b>"),
        ("regressor", 0.05, r"taken for [\d.]+ to [\d.]+"),
    ],
)
def test_the_report_of_each_default(command, tmp_path, kind, new, shown):
    jaxuq.save(fitted(kind), "guard")
    write("held_out", familiar(2000, 1, kind)[0])
    write("traffic", traffic(2000, 2, kind, [(NEW, new)])[0])
    assert re.search(shown, news(command, tmp_path))
