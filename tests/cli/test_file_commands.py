"""`jaxuq fit`, `score` and `report`, on files as other frameworks save them."""

import contextlib
import csv
import os
import pty
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from support import DATA, blobs, curve

import jaxuq
from jaxuq._cli import main

TRAIN, LABELS = blobs(3600)
HELD_OUT, HELD_OUT_LABELS = blobs(seed=1)
TEST, TEST_LABELS = blobs(seed=2)
DETECTOR = jaxuq.calibrate(
    jaxuq.fit(TRAIN, LABELS), HELD_OUT, keep=0.9, labels=HELD_OUT_LABELS
)


def write(path, rows, **more):
    arrays = {**rows.layers, "logits": rows.logits, **more}
    if path.endswith(".npz"):
        np.savez(path, **arrays)
    else:
        safetensors.numpy.save_file(arrays, path)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("train.npz", TRAIN, labels=LABELS)
    write("held.npz", HELD_OUT, labels=HELD_OUT_LABELS)
    write("test.npz", TEST, labels=TEST_LABELS)
    jaxuq.save(DETECTOR, "guard")
    return tmp_path


def check_weakest(table, detector, rows):
    parts = pd.DataFrame(jax.device_get(jaxuq.explain(detector, rows, raw=True)))
    expected = parts.loc[:, parts.any()].idxmin(axis=1)
    np.testing.assert_array_equal(table["weakest_layer"], expected)


def test_fit_and_score_equal_the_library(command):
    write("one.safetensors", TRAIN[:1000], Labels=LABELS[:1000])
    write("two.npz", TRAIN[1000:], label=np.eye(3)[LABELS[1000:]])
    command("fit", "one.safetensors", "two.npz", "--held_out=held.npz", "--keep=0.9")
    command("score", "detector.safetensors", "test.npz")
    table = pd.read_csv("scores.csv")
    np.testing.assert_allclose(table["score"], jaxuq.score(DETECTOR, TEST), atol=1e-6)
    np.testing.assert_allclose(
        table["p_value"], jaxuq.p_value(DETECTOR, TEST), atol=1e-6
    )
    np.testing.assert_array_equal(table["accepted"], jaxuq.accept(DETECTOR, TEST))
    for name, part in jaxuq.explain(DETECTOR, TEST).items():
        np.testing.assert_allclose(table[f"part:{name}"], part, atol=1e-6)
    assessed = jaxuq.assess(DETECTOR, TEST)
    np.testing.assert_allclose(table["p_correct"], assessed.p_correct, atol=1e-5)
    np.testing.assert_allclose(table["familiarity"], assessed.familiarity, atol=1e-6)
    reasons = [jaxuq.Reason[name.upper()] for name in table["reason"]]
    np.testing.assert_array_equal(reasons, assessed.reason)
    check_weakest(table, DETECTOR, TEST)
    sets = pd.read_csv("scores.csv", dtype=str, na_filter=False)["label_set"]
    found = [[str(k) in text.split(" | ") for k in range(3)] for text in sets]
    np.testing.assert_array_equal(found, jaxuq.label_set(DETECTOR, TEST))


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        ("--patches=8", type(DETECTOR.method)(patches=8)),
        (
            "--rows=3000 --rare_classes=reject",
            type(DETECTOR.method)(rows=3000, rare_classes="reject"),
        ),
    ],
)
def test_settings_that_need_no_method(command, flags, method):
    command("fit", "train.npz", *flags.split())
    assert jaxuq.load("detector.safetensors").method == method


def test_keep_needs_no_labels(command, refusal):
    write("held.npz", HELD_OUT)
    fit = "fit", "train.npz", "--method=softmax", "--held_out=held.npz"
    command(*fit)
    command("score", "detector.safetensors", "held.npz")
    table = pd.read_csv("scores.csv")
    assert "p_correct" not in table
    assert table["accepted"].mean() == pytest.approx(0.95, abs=0.01)
    assert "label" in refusal(*fit, "--max_error=0.1")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (HELD_OUT_LABELS + 1, "If labels start at 1, subtract 1"),
        (np.full(200, -1), "has the label -1"),
        (HELD_OUT_LABELS[1:], "Labels have shape (199,)"),
        (HELD_OUT_LABELS.astype(str), "Labels must be numbers"),
    ],
)
def test_bad_held_out_labels_are_an_error(refusal, labels, message):
    write("bad.npz", HELD_OUT, labels=labels)
    for flags in (["train.npz", "--held_out=bad.npz"], ["bad.npz", "--split"]):
        found = refusal("fit", *flags, "--method=softmax")
        assert "bad.npz: " in found
        assert message in found
    assert not Path("detector.safetensors").exists()


SOURCES = np.array(["=web", "<app>"])[np.arange(200) % 2]


@pytest.mark.filterwarnings("default::jaxuq.InputWarning")  # The command prints it.
@pytest.mark.parametrize("groups", [SOURCES, np.arange(200)[:, None] % 2])
def test_groups_reach_the_thresholds_the_table_and_the_page(command, refusal, groups):
    write("held.npz", HELD_OUT, labels=HELD_OUT_LABELS, Groups=groups)
    command("fit", "train.npz", "--method=softmax", "--held_out=held.npz", "--out=g")
    assert "no array named 'groups'" in refusal("score", "g", "test.npz")
    groups = np.where(np.arange(200) < 10, groups.dtype.type(5), groups.ravel())
    labels = np.where(np.arange(200) < 40, (TEST_LABELS + 1) % 3, TEST_LABELS)
    write("test.npz", TEST, labels=labels, groups=groups)
    assert command("score", "g", "test.npz").err.count("unknown groups") == 1
    table = pd.read_csv("scores.csv")
    accepted = np.asarray(jaxuq.accept(jaxuq.load("g"), TEST, groups=groups))
    np.testing.assert_array_equal(table["accepted"], accepted)
    assert (table["label_set"][:10] == "0 | 1 | 2").all()
    assert accepted[10:].mean() > 0.85
    assert str(table["group"][10]) in ("'=web", "0")
    command("report", "g", "test.npz")
    section = Path("report.html").read_text("utf-8").split("By group")[1]
    cells = re.findall("<td>(.*)</td>", section.split("</table>")[0])
    lines = {line[0]: line[1:] for line in np.reshape(cells, (3, 5)).tolist()}
    own, wrong = groups == groups[11], TEST.logits.argmax(1) != labels
    shares = accepted[own], wrong[own], wrong[own & accepted]
    expected = ["95", *(f"{x.mean():.1%}" for x in shares)]
    assert lines.get("&lt;app&gt;", lines.get("1")) == expected
    assert lines["5"][:2] + lines["5"][3:] == ["10", "0.0%", ""]


def test_each_role_may_be_named_in_the_singular(command):
    plural = {"logits": HELD_OUT.logits, "labels": HELD_OUT_LABELS, "groups": SOURCES}
    plural |= {"ids": np.arange(200) + 7, "class_names": np.array(["x", "y", "z"])}
    np.savez("plural", **HELD_OUT.layers, **plural)
    np.savez("singular", **HELD_OUT.layers, **{k[:-1]: x for k, x in plural.items()})
    for name in ("plural", "singular"):
        command("fit", "train.npz", "--method=softmax", f"--held_out={name}.npz")
        command("score", "detector.safetensors", f"{name}.npz", f"--out={name}.csv")
    assert jaxuq.load("detector.safetensors")._by_group
    assert Path("singular.csv").read_bytes() == Path("plural.csv").read_bytes()


def test_work_that_runs_out_of_memory_gives_a_message(refusal, monkeypatch):
    monkeypatch.setattr("jaxuq._report.table.verdicts", lambda *_: np.empty(2**55))
    assert "not enough memory" in refusal("score", "guard", "test.npz")


def test_a_wide_array_named_groups_is_still_a_layer(command):
    write("train.npz", TRAIN, labels=LABELS, groups=TRAIN.layers["a"])
    command("fit", "train.npz", "--method=softmax")
    assert jaxuq.load("detector.safetensors").layers["groups"] == 6


def test_one_file_is_split_as_the_library_would(command, refusal):
    write("held.npz", HELD_OUT, labels=HELD_OUT_LABELS, groups=SOURCES)
    command("fit", "held.npz", "--split", "--method=margin", "--keep=0.9", "--out=g")
    expected = jaxuq.fit_and_calibrate(
        HELD_OUT, HELD_OUT_LABELS, jaxuq.Margin(), keep=0.9, groups=SOURCES
    )
    np.testing.assert_array_equal(jaxuq.load("g").raw_threshold, expected.raw_threshold)
    assert "takes one file" in refusal("fit", "held.npz", "test.npz", "--split")


def test_flags_reach_the_detector(command):
    settings = "--layers=b", "--percentiles=1,20", "--covariance=shared", "--ridge=0.1"
    command(
        "fit",
        "train.npz",
        "--method=latent",
        *settings,
        "--held_out=held.npz",
        "--max_error=0.3",
        "--per_class",
    )
    detector = jaxuq.load("detector.safetensors")
    assert detector.method == jaxuq.LatentGaussian(
        1, 20, ridge=0.1, covariance="shared"
    )
    assert (detector.layers, detector.raw_threshold.shape) == ({"b": 10}, (3,))


def test_an_unbounded_method_and_a_combination(command, folder):
    command("fit", "train.npz", "--method=knn", "--k=3", "--held_out=held.npz")
    assert jaxuq.load("detector.safetensors").method == jaxuq.NearestNeighbors(3)
    command("report", "detector.safetensors", "test.npz")
    assert "of 200 rows are accepted" in (folder / "report.html").read_text("utf-8")
    command("fit", "train.npz", "--method=mahalanobis,margin", "--relative")
    expected = jaxuq.Combined([jaxuq.Mahalanobis(relative=True), jaxuq.Margin()])
    assert jaxuq.load("detector.safetensors").method == expected


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        ("nnguide --k=3", jaxuq.NNGuide(3)),
        ("fdbd --rows=500", jaxuq.FDBD(rows=500)),
        ("gen --gamma=0.5 --top=2", jaxuq.GEN(gamma=0.5, top=2)),
        ("sirc --dimensions=2", jaxuq.SIRC(dimensions=2)),
    ],
)
def test_each_setting_is_a_flag(command, flags, method):
    command("fit", "train.npz", "--held_out=held.npz", "--method", *flags.split())
    assert jaxuq.load("detector.safetensors").method == method


def test_bfloat16_bad_rows_and_no_rows(command):
    write(
        "half.safetensors",
        jax.tree.map(lambda x: x.astype(jnp.bfloat16), TRAIN),
        labels=LABELS,
    )
    command("fit", "half.safetensors", "--out=guard")
    layers = {name: x.astype(jnp.bfloat16) for name, x in TEST.layers.items()}
    layers["a"][4] = np.nan
    write("half.safetensors", jaxuq.Activations(layers, TEST.logits))
    assert (
        "1 rejected for holding NaN"
        in command("score", "guard", "half.safetensors").out
    )
    table = pd.read_csv("scores.csv").drop(4)
    np.testing.assert_allclose(
        table["score"], np.delete(jaxuq.score(DETECTOR, TEST), 4), atol=0.1
    )
    command("report", "guard", "half.safetensors")
    write("empty.npz", TEST[:0], ids=np.array([], str))
    command("score", "guard", "empty.npz")
    assert pd.read_csv("scores.csv").empty


def test_users_text_stays_text(command, folder):
    name = "=<script>$x$"
    ids = ["=1+1", "@cmd", "<b>é, $x</b>"] + [f"-{i}" for i in range(197)]
    write(
        "train.npz",
        jaxuq.Activations({name: TRAIN.layers["a"]}, TRAIN.logits),
        labels=LABELS,
    )
    write("<i>.npz", jaxuq.Activations({name: TEST.layers["a"]}, TEST.logits), ids=ids)
    command("fit", "train.npz", "--out=guard")
    command("score", "guard", "<i>.npz")
    table = pd.read_csv("scores.csv")
    assert table["id"][:4].tolist() == ["'=1+1", "'@cmd", "<b>é, $x</b>", "'-0"]
    assert set(table["weakest_layer"]) == {f"'{name}"}
    command("report", "guard", "<i>.npz", "--least=200")
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert not re.search("<(script|b|i)>", page)
    assert "&lt;b&gt;é, $x&lt;/b&gt;" in page


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["b\r", "a\r=4+4", 'c\n"d'], ["b\r", "a\r=4+4", 'c\n"d']),
        (np.array(["2024-02-29", "NaT"], "M8[D]"), ["2024-02-29", "NaT"]),
        (np.array([5], "m8[s]"), ["5 seconds"]),
        ([os.fsdecode(b"caf\xe9.png"), "é"], ["caf\\udce9.png", "é"]),
        ([b"caf\xe9.png"], ["caf\\xe9.png"]),
        (np.array([-3, 2**62 + 1], ">i8"), ["-3", str(2**62 + 1)]),
    ],
)
def test_each_id_names_one_row(command, folder, ids, expected):
    name = os.fsdecode(b"caf\xe9.npz")
    write(name, TEST[: len(ids)], ids=ids)
    command("score", DATA / "v1_softmax.safetensors", name)
    with (folder / "scores.csv").open(newline="", encoding="utf-8") as file:
        assert [row["id"] for row in csv.DictReader(file)] == expected
    command("report", DATA / "v1_softmax.safetensors", name)
    assert "caf\\udce9.npz" in (folder / "report.html").read_text("utf-8")


@pytest.mark.parametrize("dtype", [">f4", ">f8", "<f8", jnp.bfloat16])
def test_any_float_in_an_npz_gives_the_scores_of_its_values(command, folder, dtype):
    rows = jax.tree.map(lambda x: np.asfortranarray(x.astype(dtype)), TEST)
    write("native.npz", jax.tree.map(lambda x: x.astype(np.float32), rows))
    write("other.npz", rows)
    for name in ("native", "other"):
        command("score", "guard", f"{name}.npz", f"--out={name}.csv")
    pd.testing.assert_frame_equal(pd.read_csv("other.csv"), pd.read_csv("native.csv"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit", "takes TRAIN..."),
        ("fit missing.npz", "no file missing.npz"),
        ("fit cut.npz", "cut.npz is cut off"),
        ("fit bare.npz --method=latent", "no array named 'labels'"),
        ("fit train.npz bare.npz", "bare.npz has no array named 'labels'"),
        ("fit real.npz", "--method=regression"),
        ("score guard layers.npz", "no array named 'logits'"),
        ("score guard test.npz --class_names=a,b", "3 classes, but class names"),
        ("score guard test.npz --out=results/", "results/ is a folder"),
        ("score guard test.npz --coverage=0.9999", "needs at least 9999"),
        ("score guard test.npz --coverage=90", "between 0 and 1"),
        ("fit nan.npz", "nan.npz: Layer 'a' holds NaN"),
        ("fit train.npz --layers=c", "no layer 'c'; it holds ['a', 'b']"),
        ("fit odd.npz", "name the layers with --layers"),
        ("fit eight.safetensors", "no floats under 16 bits"),
        ("fit eight.npz", "'a' has no type"),
        ("fit objects.npz", "'ids': Object arrays cannot be loaded"),
        ("fit .", "must be a regular file"),
        ("score guard complex.npz", "Save text, numbers or dates"),
        ("fit train.npz --keep=0.9", "--keep needs --held_out"),
        ("fit train.npz --held_out=./train.npz", "is a training file"),
        ("fit train.npz --held_out=held.npz --keep=0.999", "at least 999"),
        ("fit train.npz --method=softmax --ridge=1", "only to --method=latent"),
        ("fit train.npz --method=energy", "no threshold of its own"),
        ("fit train.npz --out=train.npz", "also an input"),
        ("fit train.npz --out=new/../train.npz", "also an input"),
        ("fit train.npz --held_out=held.npz --out=held.npz", "also an input"),
        ("score guard test.npz --out=guard", "also an input"),
        ("score guard test.npz --class_names=held.npz --out=held.npz", "also an input"),
        ("report guard test.npz --class_names=held.npz --out=held.npz", "an input"),
        ("report guard test.npz --novel=held.npz --out=./held.npz", "also an input"),
        ("score test.npz guard", "not a safetensors file"),
        ("score guard narrow.npz", "narrow.npz: Layer 'b' has width 6"),
        ("report guard test.npz --out=.", "is a folder"),
    ],
)
def test_a_fault_gives_one_message_and_writes_nothing(
    refusal, folder, arguments, message
):
    (folder / "cut.npz").write_bytes((folder / "train.npz").read_bytes()[:999])
    write("bare.npz", TRAIN)
    write("real.npz", TEST, labels=TEST_LABELS + 0.5)
    np.savez("layers.npz", **TEST.layers)
    write("odd.npz", TEST, labels=TEST_LABELS, index=np.arange(200))
    write("eight.safetensors", TEST, a=TEST.layers["a"].astype(jnp.float8_e4m3fn))
    write("eight.npz", TEST, a=TEST.layers["a"].astype(jnp.float8_e4m3fn))
    write("objects.npz", TEST, ids=np.array(["a"] * 200, object))
    write("complex.npz", TEST, ids=np.zeros(200, complex))
    write("nan.npz", TEST, a=TEST.layers["a"] * np.nan, labels=TEST_LABELS)
    write("narrow.npz", TEST, b=TEST.layers["a"])
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert message in refusal(*arguments.split())
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def fit_score_and_report(command, train, labels, method):
    """Checks the commands against the library, on half of the rows and the rest."""
    half = len(labels) // 2
    write("one.npz", train[:half], labels=labels[:half])
    write("two.npz", train[half:], labels=labels[half:])
    command("fit", "one.npz", f"--method={method}", "--out=guard")
    command("score", "guard", "two.npz")
    command("report", "guard", "two.npz")
    detector = jaxuq.fit(train[:half], labels[:half], jaxuq.load("guard").method)
    table = pd.read_csv("scores.csv")
    expected = jaxuq.score(detector, train[half:], raw=True)
    np.testing.assert_allclose(table["raw_score"], expected, 1e-4, 1e-4)
    check_weakest(table, detector, train[half:])
    wrong = (table["prediction"] != labels[half:]).sum()
    page = Path("report.html").read_text("utf-8")
    assert re.search(rf"of {wrong} wrong answers", page)
    return table


@pytest.mark.parametrize(
    ("shape", "method"), [((-1,), "subspaces"), ((-1, 1), "latent"), ((-1,), "softmax")]
)
def test_one_logit(command, shape, method):
    rows, labels = blobs(2400, classes=2, noise=2.5)
    z = rows.logits[:, 1] - rows.logits[:, 0]
    layers = {} if method == "softmax" else rows.layers
    rows = jaxuq.Activations(layers, z.reshape(shape))
    table = fit_score_and_report(command, rows, labels == 1, method)
    np.testing.assert_array_equal(table["prediction"], z[1200:] > 0)
    assert table["accepted"].mean() > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("method", ["subspaces", "softmax"])
def test_masked_logits_in_float64(command, method):
    least = TRAIN.logits == TRAIN.logits.min(1, keepdims=True)
    found, expected = (
        fit_score_and_report(
            command,
            jaxuq.Activations(
                jax.tree.map(np.float64, TRAIN.layers),
                np.where(least, np.float64(mask), TRAIN.logits),
            ),
            LABELS,
            method,
        )
        for mask in (-np.inf, -1e9)
    )
    pd.testing.assert_frame_equal(found, expected)
    assert found["accepted"].mean() > 0.8


@pytest.mark.filterwarnings("always::jaxuq.InputWarning")
def test_float64_that_float32_would_round_is_pointed_out(command):
    write("far.npz", TRAIN, a=np.float64(TRAIN.layers["a"]) + 1e8, labels=LABELS)
    assert "Subtract an origin" in command("fit", "far.npz", "--method=latent").err


def test_a_layer_with_no_weight_is_never_the_weakest(command):
    def with_noise(rows):
        noise = np.random.default_rng(len(rows.logits)).normal(
            size=(len(rows.logits), 4)
        )
        return jaxuq.Activations(rows.layers | {"_": np.float32(noise)}, rows.logits)

    detector = jaxuq.fit(with_noise(TRAIN), LABELS, jaxuq.LatentSubspaces())
    parts = jaxuq.explain(detector, with_noise(TEST), raw=True)
    used = {name: part for name, part in parts.items() if part.any()}
    assert "_" not in used
    assert (np.min(list(used.values()), 0) > 0).any()  # There its zero is the least.
    jaxuq.save(detector, "guard")
    write("test.npz", with_noise(TEST))
    command("score", "guard", "test.npz")
    assert set(pd.read_csv("scores.csv")["weakest_layer"]) <= set(used)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxuq._core.types.FewRowsWarning")
def test_a_few_rows_of_many_wide_layers(command):
    random, labels = np.random.default_rng(0), np.arange(400) % 2
    layers = {
        f"h{i}": random.standard_normal((400, 2048), np.float32)
        + np.float32(labels[:, None])
        for i in range(24)
    }
    rows = jaxuq.Activations(layers, np.float32(5 * np.eye(2)[labels]))
    write("wide.npz", rows, labels=labels)
    command("fit", "wide.npz")
    found, expected = jaxuq.load("detector.safetensors"), jaxuq.fit(rows, labels)
    assert found.method == expected.method
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.parametrize("way", ["array", "a,b", "text", "npz"])
def test_class_names_replace_indices(command, way):
    names = np.array(["owl", "=cat", "<b>é"])
    Path("names.txt").write_text("\ufeff" + "\r\n".join(names) + "\r\n", "utf-8")
    np.savez("names.npz", class_names=names)
    flag = {"a,b": ", ".join(names), "text": "names.txt", "npz": "names.npz"}.get(way)
    flags, own = (
        ([f"--class_names={flag}"], {}) if flag else ([], {"class_names": names})
    )
    write("test.npz", TEST, labels=names[TEST_LABELS], **own)
    command("score", "guard", "test.npz", "--coverage=0.98", *flags)
    table = pd.read_csv("scores.csv", na_filter=False).map(lambda x: str(x).lstrip("'"))
    np.testing.assert_array_equal(table["prediction"], names[TEST.logits.argmax(1)])
    sets = np.asarray(jaxuq.label_set(DETECTOR, TEST, 0.98))
    assert table["label_set"].tolist() == [" | ".join(names[row]) for row in sets]
    if way == "array":
        command("report", "guard", "test.npz")
        page = Path("report.html").read_text("utf-8")
        assert (
            f"of {(TEST.logits.argmax(1) != TEST_LABELS).sum()} wrong answers" in page
        )
        assert "<td>&lt;b&gt;é</td>" in page


@pytest.mark.slow
@pytest.mark.parametrize(("outputs", "suffixes"), [(0, [""]), ([0, 1], [":0", ":1"])])
def test_a_regressor(command, outputs, suffixes):
    found = {}
    for seed, name in enumerate(["train", "held", "test"]):
        rows, targets = curve(1000, seed)
        found[name] = jaxuq.Activations(rows.layers, rows.logits[:, outputs])
        write(f"{name}.npz", found[name], labels=targets[:, outputs])
    command(
        "fit", "train.npz", "--method=regression", "--held_out=held.npz", "--out=guard"
    )
    command("score", "guard", "test.npz", "--coverage=0.8")
    table = pd.read_csv("scores.csv")
    low, high, predicted = (
        table[[name + suffix for suffix in suffixes]].to_numpy().squeeze()
        for name in ("low", "high", "prediction")
    )
    expected = jaxuq.interval(jaxuq.load("guard"), found["test"], 0.8)
    np.testing.assert_allclose([low, high], expected, atol=1e-5)
    np.testing.assert_allclose(predicted, found["test"].logits, atol=1e-5)
    covered = (low <= targets[:, outputs]) & (targets[:, outputs] <= high)
    assert covered.mean() == pytest.approx(0.8, abs=0.05)
    command("report", "guard", "test.npz")


@pytest.mark.parametrize("lacks", ["logits", "labels"])
def test_files_without_logits_or_labels_give_a_novelty_detector(command, lacks):
    novel = jaxuq.Activations(
        {k: x[:, ::-1] for k, x in TEST.layers.items()}, TEST.logits
    )
    for name, rows in {
        "train": TRAIN,
        "held": HELD_OUT,
        "test": TEST,
        "novel": novel,
    }.items():
        other = (
            {"labels": rows.logits.argmax(1)}
            if lacks == "logits"
            else {"logits": rows.logits}
        )
        np.savez(name, **rows.layers, **other)
    printed = command("fit", "train.npz", "--held_out=held.npz", "--out=guard").out
    assert f"no array named {lacks!r}, so this detects novel inputs alone" in printed
    command("score", "guard", "test.npz")
    table = pd.read_csv("scores.csv")
    train, held_out = (
        jaxuq.Activations(x.layers, x.logits if lacks == "labels" else None)
        for x in (TRAIN, HELD_OUT)
    )
    expected = jaxuq.score(jaxuq.calibrate(jaxuq.fit(train), held_out), TEST)
    np.testing.assert_allclose(table["score"], expected, atol=1e-5)
    assert ("prediction" in table) == (lacks == "labels")
    command("report", "guard", "test.npz", "--novel=novel.npz")
    assert "200 of 200 novel rows" in Path("report.html").read_text("utf-8")


def test_a_probe_takes_the_labels_as_marks(command):
    for name, rows in {"train": TRAIN, "held": HELD_OUT, "test": TEST}.items():
        right = rows.layers["a"][:, 0] > np.quantile(TRAIN.layers["a"][:, 0], 0.3)
        np.savez(name, labels=right, **rows.layers)
    command("fit", "train.npz", "--method=probe", "--held_out=held.npz", "--out=guard")
    command("score", "guard", "test.npz")
    table = pd.read_csv("scores.csv")
    assert not {"prediction", "label_set"} & set(table)
    assert np.mean((table["p_correct"] > 0.5) == right) > 0.95
    command("report", "guard", "test.npz")
    assert f"of {(~right).sum()} wrong answers" in Path("report.html").read_text(
        "utf-8"
    )


@pytest.mark.slow
def test_a_terminal_shows_progress_and_compiled_programs_are_kept(folder):
    code = "from jaxuq._cli.main import main; raise SystemExit(main())"
    paths = DATA / "v1_softmax.safetensors", "test.npz"
    environment = os.environ | {"XDG_CACHE_HOME": str(folder), "TERM": "xterm"}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    screen, terminal = pty.openpty()
    line, shown = [sys.executable, "-c", code, "score", *paths], b""
    with subprocess.Popen(line, stderr=terminal, env=environment) as process:
        os.close(terminal)
        with contextlib.suppress(OSError):  # How Linux ends a terminal's output.
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert process.returncode == 0
    assert b"scoring 200 rows" in shown
    assert any((folder / "jaxuq").iterdir())


def test_without_a_terminal_nothing_but_the_result_is_printed(command):
    assert command("score", "guard", "test.npz").err == ""


ANIMALS = np.array(["owl", "cat", "dog"])


@pytest.mark.parametrize("argument", ["--held_out=other.npz", "other.npz"])
def test_class_names_in_another_order_name_both_files(refusal, argument):
    write("train.npz", TRAIN, labels=LABELS, class_names=ANIMALS)
    write("other.npz", TEST, labels=2 - TEST_LABELS, class_names=ANIMALS[::-1])
    message = refusal("fit", "train.npz", argument)
    assert all(x in message for x in ("train.npz", "other.npz", "'owl'", "'dog'"))


def test_class_names_may_repeat_unless_labels_use_them(command, refusal):
    names = np.array(["crane", "owl", "crane"])
    write("test.npz", TEST, labels=2 - TEST_LABELS, class_names=names)
    command("score", "guard", "test.npz")
    predicted = TEST.logits.argmax(1)
    assert pd.read_csv("scores.csv")["prediction"].tolist() == [*names[predicted]]
    command("report", "guard", "test.npz")
    wrong = (predicted != 2 - TEST_LABELS).sum()
    assert f"of {wrong} wrong answers" in Path("report.html").read_text("utf-8")
    write("test.npz", TEST, labels=names[TEST_LABELS], class_names=names)
    assert "Several classes are named 'crane'" in refusal("report", "guard", "test.npz")


def test_a_row_labelled_minus_100_is_ignored(command):
    def partly(name, rows, labels):
        known = np.arange(len(labels)) % 5 > 0
        hidden = np.where(known[:, None], rows.layers["a"], np.nan)
        write(name, rows, a=hidden, labels=np.where(known, labels, -100))
        return rows[known], labels[known]

    train, labels = partly("train.npz", TRAIN, LABELS)
    held_out, held_labels = partly("held.npz", HELD_OUT, HELD_OUT_LABELS)
    test, test_labels = partly("test.npz", TEST, TEST_LABELS)
    command("fit", "train.npz", "--held_out=held.npz", "--out=guard")
    expected = jaxuq.calibrate(jaxuq.fit(train, labels), held_out, labels=held_labels)
    jax.tree.map(np.testing.assert_array_equal, jaxuq.load("guard"), expected)
    command("report", "guard", "test.npz")
    wrong = (test.logits.argmax(1) != test_labels).sum()
    assert f"of {wrong} wrong answers" in Path("report.html").read_text("utf-8")


def test_save_refuses_a_name_that_is_spelt_as_a_folder():
    with pytest.raises(ValueError, match="results/ is a folder"):
        jaxuq.save(DETECTOR, "results/")


def test_the_cache_keeps_the_programs_last_used(folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    monkeypatch.setattr(main, "_CACHE_BYTES", 250)
    config = mock.Mock(values={"jax_compilation_cache_dir": None})
    monkeypatch.setattr(main, "jax", mock.Mock(config=config))
    (folder / "jaxuq").mkdir()
    for name, used in {"a": 4, "b": 1, "c": 3, "d": 2}.items():
        (path := folder / "jaxuq" / f"{name}-cache").write_bytes(bytes(100))
        os.utime(path, (used, 0))
    main._keep_compiled_programs()
    assert {x.name for x in (folder / "jaxuq").iterdir()} == {"a-cache", "c-cache"}
