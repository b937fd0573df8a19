"""`jaxuq report`: its figures, against counts made here."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.metrics import roc_auc_score
from support import blobs

import jaxuq
from jaxuq._report import charts
from jaxuq._report.groups import least_kept

TEST, LABELS = blobs(600, seed=2, noise=2.5)
NOVEL = jaxuq.Activations({k: x + 1 for k, x in TEST.layers.items()}, TEST.logits / 2)
RIGHT = TEST.logits.argmax(1) == LABELS


@pytest.fixture(scope="module")
def detector():
    held_out, labels = blobs(600, seed=1, noise=2.5)
    fitted = jaxuq.fit(*blobs(1200), jaxuq.Mahalanobis())
    return jaxuq.calibrate(fitted, held_out, keep=0.9, labels=labels)


@pytest.fixture
def report(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(detector, rows=TEST, labels=LABELS, novel=True, **more):
        jaxuq.save(detector, "guard")
        more |= {} if labels is None else {"labels": labels}
        np.savez("test", logits=rows.logits, **more, **rows.layers)
        np.savez("novel", logits=NOVEL.logits, **NOVEL.layers)
        command(
            "report", "guard", "test.npz", "--least=5", *["--novel=novel.npz"] * novel
        )
        return (tmp_path / "report.html").read_text("utf-8")

    return run


def cells(page, heading):
    """The body of the first table after `heading`."""
    body = page.partition(heading)[2].partition("<tbody>")[2].partition("</tbody>")[0]
    return [re.findall("<td>(.*)</td>", row) for row in body.split("<tr>")[1:]]


def test_the_page_is_self_contained_and_right(report, detector):
    page = report(detector)
    assert re.findall(r'(?:src|href)="(.{14})', page) == ["data:image/png"] * 5
    accepted, novel_accepted = (
        np.asarray(jaxuq.accept(detector, x)) for x in (TEST, NOVEL)
    )
    assert f"{accepted.sum()} of 600 rows are accepted" in page
    assert "on average, at least 90% are accepted." in page
    for name, group in {
        "right answers": accepted[RIGHT],
        "wrong answers": accepted[~RIGHT],
        "novel rows": novel_accepted,
    }.items():
        assert f"{(~group).sum()} of {len(group)} {name}" in page

    raw, novel_raw = (
        np.asarray(jaxuq.score(detector, x, raw=True)) for x in (TEST, NOVEL)
    )
    p, novel_p = (
        special.softmax(np.float64(x.logits), 1).max(1) for x in (TEST, NOVEL)
    )
    threshold = np.sort(p[RIGHT])[(~accepted[RIGHT]).sum()]
    expected = [
        (raw[RIGHT], raw[~RIGHT], ~accepted[~RIGHT]),
        (p[RIGHT], p[~RIGHT], p[~RIGHT] < threshold),
        (raw[RIGHT], novel_raw, ~novel_accepted),
        (p[RIGHT], novel_p, novel_p < threshold),
    ]
    for row, (good, bad, stopped) in zip(cells(page, "<h1>"), expected, strict=True):
        auroc = roc_auc_score([1] * len(good) + [0] * len(bad), [*good, *bad])
        assert (row[2], row[4]) == (f"{stopped.mean():.1%}", f"{auroc:.3f}")

    missed = accepted & ~RIGHT
    listed = [int(row[0]) for row in cells(page, "that were accepted")]
    assert listed == [i for i in np.argsort(-raw) if missed[i]][:5]
    listed = [int(row[0]) for row in cells(page, "Least trusted")]
    assert listed == np.argsort(raw)[:5].tolist()
    worst = cells(page, "Worst classes")
    counts = np.bincount(LABELS[missed])
    assert [int(row[3]) for row in worst] == sorted(counts, reverse=True)
    for label, _, wrong, *_, taken_for in (map(int, row) for row in worst):
        taken = np.bincount(TEST.logits.argmax(1)[~RIGHT & (label == LABELS)])
        assert (wrong, taken_for) == (taken.sum(), taken.argmax())


@pytest.mark.parametrize("case", ["all right", "all wrong", "all NaN", "one row"])
def test_empty_groups(report, detector, case):
    predicted = TEST.logits.argmax(1)
    rows, labels, text = {
        "all right": (TEST, predicted, "goes from 0.0% to 0.0%"),
        "all wrong": (TEST, (predicted + 1) % 3, "goes from 100.0% to 100.0%"),
        "all NaN": (
            jaxuq.Activations(TEST.layers, TEST.logits * np.nan),
            LABELS,
            "0 of 600 rows are accepted",
        ),
        "one row": (TEST[:1], predicted[:1], "of 1 right answers"),
    }[case]
    assert text in report(detector, rows, labels)


def test_unlabelled_traffic_is_set_beside_the_held_out_rows(report, detector):
    quiet = report(detector, labels=None)
    assert "<strong>no change</strong>" in quiet
    assert "may not hold" not in quiet
    rows = NOVEL[np.argsort(TEST.logits.argmax(1) != 1)[:250]]
    ids, names = np.array(["a long text"] * 250), np.array(["a", "<b>$_$", "c"])
    page = report(detector, rows, None, ids=ids, class_names=names)
    held_out, labels = blobs(600, seed=1, noise=2.5)
    before = np.mean(held_out.logits.argmax(1) == labels)
    now, ones = jaxuq.estimate_accuracy(detector, rows), rows.logits.argmax(1) == 1
    opening = [
        "at least 90% are accepted. It may not hold",
        "Inputs are less familiar",
        f"{ones.mean():.0%} are “&lt;b&gt;$_$”",
        "jaxuq review guard test.npz",
        f"about {now.accuracy:.0%}",
        f"was right on {before:.0%}",
        "<h3>Scores",
        "<h3>Mix of answers",
        'class="ids text2 text3',
    ]
    assert sorted(opening, key=page.index) == opening


@pytest.mark.parametrize("thresholds", [[-9.0], [0.123], [9.0], [-0.51, 0.77]])
def test_the_histogram_keeps_rows_on_their_side(thresholds):
    raw = np.r_[np.random.default_rng(0).normal(size=995), -10, -10, -10, 10, 10]
    (axes,) = charts._histograms({"rows": raw}, np.array(thresholds)).axes
    shares, edges, _ = axes.patches[0].get_data()
    for x in thresholds:
        assert shares[edges[1:] <= x].sum() == pytest.approx(np.mean(raw < x))


def test_thresholds_for_each_class(report, detector):
    page = report(jaxuq.calibrate(detector, blobs(600, seed=1)[0], per_class=True))
    assert "set for each predicted class" in page


def test_the_detectors_metadata_is_shown_as_text(command, tmp_path, detector):
    guard, rows, out = (tmp_path / x for x in ("guard", "rows.npz", "page.html"))
    jaxuq.save(detector, guard, metadata={"<i>": "<script>$name"})
    np.savez(rows, logits=TEST.logits, **TEST.layers)
    command("report", guard, rows, f"--out={out}")
    assert "<dt>&lt;i&gt;</dt><dd>&lt;script&gt;$name</dd>" in out.read_text("utf-8")


@pytest.mark.slow
def test_a_history_dates_a_fall_that_only_labels_show(command, tmp_path, detector):
    flipped = np.where(np.arange(600) % 3, LABELS, (LABELS + 1) % 3)
    weeks = {"a": (TEST, LABELS), "b": (TEST, flipped), "c": (NOVEL, LABELS * 0 - 100)}
    for name, (rows, labels) in weeks.items():
        np.savez(tmp_path / name, logits=rows.logits, labels=labels, **rows.layers)
    jaxuq.save(detector, tmp_path / "guard")
    files = [tmp_path / x for x in ("guard", "a.npz", "b.npz", "c.npz")]
    command("report", *files, f"--out={tmp_path}/page", f"--json={tmp_path}/figures")
    found = json.loads((tmp_path / "figures").read_text("utf-8"))
    assert [x["status"] for x in found["weeks"]] == ["kept", "kept", "broken"]
    spans = {x["title"]: x["first"] + x["last"] for x in found["changes"]}
    assert spans["Labels show more wrong answers"] == "bb"
    assert spans["Inputs are less familiar"] == "cc"
    assert found["weeks"][2]["error"] is None
    wrong = TEST.logits.argmax(1) != np.stack([LABELS, flipped])
    expected = wrong[:, jaxuq.accept(detector, TEST)].mean()
    assert found["error"]["estimate"] == pytest.approx(expected)


def opening(page):
    return re.sub("<[^>]*>", "", page.partition("<h1>")[2].partition("</div>")[0])


@pytest.mark.parametrize("labels", [LABELS, None])
def test_the_opening_names_the_class_and_the_group_that_fare_worst(
    report, detector, labels
):
    groups = np.array(["web", "<app>"])[np.arange(600) % 2]
    groups[np.flatnonzero(RIGHT & ~jaxuq.accept(detector, TEST))[0]] = "one"
    predicted, names = TEST.logits.argmax(1), np.array(["owl", "cat", "<dog>"])
    odd = (predicted == 2) & (groups == "<app>")
    layers = {k: x + 9 * odd[:, None] for k, x in TEST.layers.items()}
    rows = jaxuq.Activations(layers, TEST.logits)
    page = report(detector, rows, labels, groups=groups, class_names=names)
    counted = np.full(600, True) if labels is None else RIGHT
    accepted = np.asarray(jaxuq.accept(detector, rows))
    for kind, name, own in [
        ("class", "dog", predicted == 2),
        ("group", "app", groups == "<app>"),
    ]:
        kept = accepted[own & counted]
        said = f"{kind} that fares worst is “&lt;{name}&gt;”: it keeps {kept.sum()} of"
        assert f"{said} its {len(kept)} " in opening(page)


def test_a_few_rows_fare_worst_only_beyond_chance():
    def worst(rejected):
        names = ["a"] * 100 + ["b"] * 100 + ["rare"] * rejected
        accepted = np.r_[np.arange(200) >= 12, [False] * rejected] > 0
        return least_kept(pd.DataFrame({"k": names, "accepted": accepted}), "k")

    assert worst(1) == ("a", 88, 100)
    assert worst(4) == ("rare", 0, 4)


@pytest.mark.filterwarnings("default::jaxuq.InputWarning")  # The command prints it.
@pytest.mark.parametrize("labels", [LABELS, None])
def test_unknown_groups_are_named_and_promised_nothing(report, detector, labels):
    known = np.array(["en", "fr"])[np.arange(600) % 2]
    detector = jaxuq.calibrate(detector, blobs(600, seed=1)[0], groups=known)
    groups = np.array(["<EN>", "fr", "en "])[np.arange(600) % 3]
    said = opening(report(detector, labels=labels, novel=False, groups=groups))
    assert "400 of 600 rows are in unknown groups: “&lt;EN&gt;”, “en ”" in said
    assert "95% are accepted" not in said
    said = opening(report(detector, labels=labels, novel=False, groups=known))
    assert "unknown" not in said
    assert "95% are accepted" in said


@pytest.mark.parametrize("labelled", [True, False])
def test_a_changed_model_is_named_and_the_traffic_is_not_blamed(
    command, tmp_path, monkeypatch, labelled
):
    def through(head, seed):
        rows, labels = blobs(1200, seed)
        return jaxuq.Activations(rows.layers, rows.layers["b"] @ head), labels

    monkeypatch.chdir(tmp_path)
    rows, labels = blobs(1200)
    head = np.linalg.lstsq(rows.layers["b"], rows.logits)[0]
    fitted = jaxuq.fit(*through(head, 0), jaxuq.Mahalanobis())
    held_out, labels = through(head, 1)
    jaxuq.save(jaxuq.calibrate(fitted, held_out, labels=labels), "guard")
    for changed in (False, True):
        rows, labels = through(head[::-1] if changed else head, 2)
        known = {"labels": labels} if labelled else {}
        np.savez("rows", logits=rows.logits, **rows.layers, **known)
        for name in ("score", "report"):
            printed = command(name, "guard", "rows.npz").err
            assert ("The model has changed" in printed) == changed
        columns = set(pd.read_csv("scores.csv"))
        for name in ("p_correct", "reason", "label_set"):
            assert (name not in columns) == changed
        page = (tmp_path / "report.html").read_text("utf-8")
        assert ("rows.npz: the model has changed</h1>" in page) == changed
        assert ("95% are accepted" not in page) == changed
    assert not re.search("traffic|is right on|Probability right|<td>novel", page)
