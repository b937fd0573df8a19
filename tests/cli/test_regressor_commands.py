"""The commands, on a regressor with outputs `[n, 3, 2]` and a spread of its own."""

import json
import shlex
from pathlib import Path

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from support import blobs, curve

import jaxuq
from jaxuq._io import saved
from jaxuq._report import history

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

    command("review", guard, new, "--audit=1")
    review = jaxuq.review(
        expected, rows("new"), jax.random.key(0), audit=1, **own("new")
    )
    chex.assert_trees_all_equal(
        jaxuq.load(tmp_path / "new.review.safetensors")._contents, review._contents
    )
    assert "no array named 'quantiles'" in refusal("review", guard, bare)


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


def week(name, count, seed, shares=(1, 0, 0)):
    """Saves usual rows, a new kind that is answered rightly, and one that is not."""
    random, weights = np.random.default_rng(seed), np.random.default_rng(0).normal
    x, kind = random.normal(size=(count, 6)), random.choice(3, count, p=shares)
    for k in (1, 2):
        x[kind == k, 2 * k : 2 * k + 2] = 0.3 * x[kind == k, 2 * k : 2 * k + 2] + 2.4
    hidden = np.maximum(x @ weights(size=(6, 48)) + weights(size=48), 0)
    labels = x[:, 0] + random.normal(0, 0.2, count) + 2 * (kind == 2)
    np.savez(name, hidden=hidden, logits=x[:, :1], labels=labels)
    return kind


@pytest.mark.slow
def test_the_report_tells_a_harmful_cluster_by_its_errors_and_how_to_stop_it(
    command, refusal, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["train", "held"], 1):
        week(name, 1000, seed)
    week("first", 1000, 3, (0.85, 0.15, 0))
    kind = week("second", 1000, 4, (0.75, 0.13, 0.12))
    command(
        "fit", "train.npz", "--method=regression", "--held_out=held.npz", "--out=guard"
    )

    def report(*files):
        command("report", "guard", *files, "--held_out=held.npz", "--json")
        found = json.loads(Path("report.json").read_text("utf-8"))
        (stop,) = (x for x in found["actions"] if x["text"].startswith("Stop"))
        return [x["effect"] for x in found["clusters"]], stop

    effects, stop = report("first.npz", "second.npz")
    assert effects == ["harmless", "harmful"]
    assert "Stop cluster B" in stop["text"]
    assert "also stops cluster A" in stop["text"]

    stop = report("second.npz")[1]
    assert "--clusters=" in stop["command"]
    command(*shlex.split(stop["command"])[1:])
    command("score", "adapted.safetensors", "second.npz", "--out=scores.csv")
    accepted = pd.read_csv("scores.csv").groupby(kind)["accepted"].mean()
    assert accepted[2] < 0.05 < 0.9 < accepted[0]
    flags = "--marked", "--held_out=held.npz"
    assert "`jaxuq update` first" in refusal("adapt", "guard", "second.npz", *flags)


def test_rejected_rows_on_a_sheet_do_not_set_the_usual_error():
    sizes = np.r_[np.linspace(0, 1, 50), np.full(50, 5), 0.5, 2]
    weights, clusters = np.repeat([20, 1], [50, 52]), np.repeat([-1, 0], [100, 2])
    rows = pd.DataFrame(
        {"size": sizes, "weight": weights, "cluster": clusters, "output": 0}
    )
    assert history._by_usual_sizes(rows)["right"][100:].tolist() == [True, False]
    assert history._by_usual_sizes(rows[95:]).empty


def test_a_classifiers_array_named_scale_is_a_layer(tmp_path):
    rows, _ = blobs()
    np.savez(tmp_path / "rows.npz", scale=rows.logits, logits=rows.logits)
    assert list(saved.read(tmp_path / "rows.npz").activations.layers) == ["scale"]
