"""The commands of `docs/each-week.md`, with a quick stand-in for the text encoder."""

import json
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from manual import blocks
from support import ROOT

import jaxuq

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "weekly.py"))
PAGE = (ROOT / "docs" / "each-week.md").read_text("utf-8")


def embed(texts):
    """A ticket lies near its intent's centre. The footer has an axis of its own."""
    labels = EXAMPLE["simulated"]()["label"]
    random, (intents, names) = np.random.default_rng(0), pd.factorize(labels)
    centres = random.normal(size=(len(names), 24))
    x = centres[intents] + 0.9 * random.normal(size=(len(texts), 24))
    x[labels == "OTHER"] += 3 * centres[names.get_loc("OTHER")]
    footer = 8 * np.char.endswith(texts, EXAMPLE["FOOTER"]) + random.normal(size=len(x))
    return {"block2": np.float32(np.c_[x, footer]), "block6": np.float32(x)}


def lines():
    """The page's commands, with its loop unrolled by a shell."""
    echoes = 'jaxuq() { echo jaxuq "$@"; }; python() { echo python "$@"; }\n'
    script = echoes + blocks(PAGE, "sh")[0]
    return subprocess.check_output(["bash", "-c", script], text=True).splitlines()


def truth(week):
    """Which rows the guard of that time accepted, and which answers were wrong."""
    arrays = jaxuq.load_arrays(f"week{week}.npz")
    layers = {name: arrays[name] for name in ("block2", "block6")}
    rows = jaxuq.Activations(layers, arrays["logits"])
    answers = arrays["class_names"][rows.logits.argmax(1)]
    wrong = answers != EXAMPLE["tickets"]()["label"][arrays["ids"]].to_numpy()
    guard = jaxuq.load(f"guard{week - 1}.safetensors")
    return np.asarray(jaxuq.accept(guard, rows)), wrong


@pytest.mark.slow
@pytest.mark.filterwarnings("default::jaxuq.InputWarning")  # One intent is rare.
def test_eight_weeks(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for program, *arguments in map(str.split, lines()):
        if program == "jaxuq":
            command(*arguments)
        elif arguments[1:]:
            EXAMPLE["fill"](arguments[1])
        else:
            EXAMPLE["write"](embed)

    found, held = json.loads(Path("report.json").read_text("utf-8")), 0
    page = Path("report.html").read_text("utf-8")
    for number, week in enumerate(found["weeks"], 1):
        (accepted, wrong), error = truth(number), week["error"]
        assert week["accepted"] == accepted.sum()
        held += error["low"] <= wrong[accepted].mean() <= error["high"]
        assert f"<td>{error['estimate']:.1%} ({error['low']:.1%} to " in page
    assert held >= 7
    assert found["promise"]["status"] in ("kept", "likely")

    spans = {x["title"]: (x["first"], x["last"]) for x in found["changes"][::-1]}
    assert spans["The mix of answers is different"][0] == "week3"
    assert spans["Cluster A is harmless"] == ("week4", "week8")
    assert spans["Cluster B is harmful"] == ("week6", "week8")
    assert all(first >= "week3" for first, _ in spans.values())
    footer, topic = (x["shares"] for x in found["clusters"])
    assert footer == pytest.approx([0] * 3 + [0.4] * 2 + [0.36] * 3, abs=0.08)
    assert topic == pytest.approx([0] * 5 + [0.1] * 3, abs=0.04)
    assert "a class for cluster B" in found["actions"][-1]["text"]
    assert page.count(f"{EXAMPLE['FOOTER']}</blockquote>") >= 5
