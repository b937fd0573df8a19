"""The commands, on a regressor with outputs `[n, 3, 2]` and a spread of its own."""

import json
from pathlib import Path

import chex
import numpy as np
import pandas as pd
import pytest
from support import blobs, curve

import jaxuq
from jaxuq._io import saved

STEPS = np.arange(1, 4, dtype=np.float32)[:, None]


def arrays(rows, seed):
    found, _ = curve(rows, seed, widths=[6])
    random, logits = np.random.default_rng(seed), found.logits[:, None] * STEPS
    scale = random.lognormal(-2, size=logits.shape).astype(np.float32)
    quantiles = logits[..., None] + scale[..., None] * np.float32([-1, 0, 2])
    labels = logits + scale * random.normal(size=logits.shape)
    return dict(
        found.layers, logits=logits, labels=labels, scale=scale, quantiles=quantiles
    )


@pytest.mark.slow
def test_every_command_takes_several_axes_a_scale_and_quantiles(
    command, refusal, tmp_path
):
    files = {"train": arrays(500, 0), "held": arrays(300, 1), "new": arrays(200, 2)}
    files["bare"] = {k: x for k, x in files["new"].items() if k != "quantiles"}
    train, held, new, bare = paths = [tmp_path / f"{name}.npz" for name in files]
    for path, content in zip(paths, files.values(), strict=True):
        np.savez(path, **content)
    guard, adapted, scores = (tmp_path / x for x in ("guard", "adapted", "scores.csv"))
    command("fit", train, "--method=regression", f"--held_out={held}", f"--out={guard}")
    command("adapt", guard, new, f"--held_out={held}", f"--out={adapted}")
    command("report", guard, new, f"--held_out={held}", f"--out={tmp_path / 'page'}")
    command("score", adapted, new, "--side=upper", f"--out={scores}")

    def rows(name):
        return jaxuq.Activations({"a": files[name]["a"]}, files[name]["logits"])

    def own(name):
        return {key: files[name][key] for key in ("scale", "quantiles")}

    fitted = jaxuq.fit(
        rows("train"), files["train"]["labels"], jaxuq.LatentRegression()
    )
    expected = jaxuq.calibrate(
        fitted, rows("held"), labels=files["held"]["labels"], **own("held")
    )
    chex.assert_trees_all_equal(jaxuq.load(guard), expected)
    ends = jaxuq.interval(expected, rows("new"), side="upper", **own("new"))
    table = pd.read_csv(scores)
    for name, end in zip(("low", "high"), ends, strict=True):
        found = table[[f"{name}:{k}" for k in range(6)]]
        np.testing.assert_allclose(found, end.reshape(200, 6), atol=1e-4)
    message = refusal("score", guard, bare, f"--out={scores}")
    assert "no array named 'quantiles'" in message


@pytest.mark.slow
def test_a_sheet_takes_targets_and_the_report_counts_missed_intervals(
    command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (held_out, targets), (rows, truth) = curve(300, 1), curve(300, 2)
    fitted = jaxuq.fit(*curve(500, 0), jaxuq.LatentRegression())
    guard, truth = jaxuq.calibrate(fitted, held_out, labels=targets), truth + 0.2
    jaxuq.save(guard, "guard")
    np.savez("week", logits=rows.logits, **rows.layers)
    command("review", "guard", "week.npz", "--audit=1")
    sheet, truth[::2, 1], truth[1::2, 0] = pd.read_csv("week.csv"), np.nan, np.nan
    sheet[["label:0", "label:1"]] = truth[sheet["id"]]
    sheet.to_csv("week.csv", sep=";", decimal=",", index=False)
    command("update", "guard", "week.csv", "--out=next")
    expected = jaxuq.update(guard, jaxuq.load("week.review.safetensors"), truth)
    chex.assert_trees_all_equal(jaxuq.load("next"), expected)

    np.savez("known", logits=rows.logits, labels=truth, **rows.layers)
    low, high = jaxuq.interval(guard, rows)
    missed = ((truth < low) | (truth > high)).any(1)[jaxuq.accept(guard, rows)]
    for files in ("next", "week.npz", "week.csv"), ("guard", "known.npz"):
        command("report", *files, "--json")
        found = json.loads(Path("report.json").read_text("utf-8"))
        assert found["error"]["estimate"] == pytest.approx(float(missed.mean()))
        assert found["promise"]["status"] == "broken"
        assert "jaxuq update" not in str(found["actions"])


def test_a_classifiers_array_named_scale_is_a_layer(tmp_path):
    rows, _ = blobs()
    np.savez(tmp_path / "rows.npz", scale=rows.logits, logits=rows.logits)
    assert list(saved.read(tmp_path / "rows.npz").activations.layers) == ["scale"]
