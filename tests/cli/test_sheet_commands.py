"""The loop through a spreadsheet, and the reports on it, for a guard that amends."""

import json
import re
from pathlib import Path

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from crowds import KNOWN, NEW, familiar, fitted, traffic
from scipy import stats

import jaxuq
from jaxuq._cli.main import main
from jaxuq._io import sheets

pytestmark = pytest.mark.slow

NAMES = np.array(["ant", "=bee", "Cat é", "dog"])
HELD_OUT, HELD_OUT_LABELS = familiar(2000, 1)
ROWS, CLASSES = traffic(2000, 2, new=[(NEW, 0.1)])
TRUTH = np.where(CLASSES < KNOWN, CLASSES, jaxuq.OTHER)
TYPED = np.append(NAMES, "OTHER")[CLASSES]
IDS = np.array([f"{row:06}" for row in range(2000)])
TEXTS = np.array([f'=1+{row}; "<b>é</b>",\nand more' for row in range(2000)])


def write(path, rows, **more):
    np.savez(path, **rows.layers, logits=rows.logits, class_names=NAMES, **more)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A folder with a guard, a week and its empty sheet."""
    folder = tmp_path_factory.mktemp("sheet")
    guard = jaxuq.calibrate(
        fitted(), HELD_OUT, labels=HELD_OUT_LABELS, max_error=0.03, amend=True
    )
    jaxuq.save(guard, folder / "guard", metadata={"checkpoint": "9"})
    write(folder / "week.npz", ROWS, ids=IDS, texts=TEXTS)
    assert not main(["review", f"{folder}/guard", f"{folder}/week.npz", "--budget=400"])
    return folder


@pytest.fixture(autouse=True)
def sheet(written, tmp_path, monkeypatch):
    """That sheet as a table, with its labels, in a copy of the folder."""
    monkeypatch.chdir(tmp_path)
    for path in written.iterdir():
        Path(path.name).write_bytes(path.read_bytes())
    table = pd.read_csv("week.csv", dtype=str)
    return table.assign(label=TYPED[table["id"].astype(int)])


def test_the_loop_equals_the_library(command, sheet):
    guard, blank = jaxuq.load("guard"), pd.read_csv("week.csv", dtype=str)
    review = jaxuq.review(guard, ROWS, jax.random.key(0), budget=400)
    assert [*blank] == ["key", "id", "text", "label"]
    assert blank["label"].isna().all()
    assert sorted(blank["id"]) == [*IDS[review.rows]] != [*blank["id"]]
    assert [*blank["text"]] == [f"'{x}" for x in TEXTS[blank["id"].astype(int)]]

    sheet[:100].to_csv("week.csv", index=False)
    assert "100 of 400" in command("update", "guard", "week.csv", "--out=half").out
    sheet.to_csv("week.csv", index=False)
    command("update", "guard", "week.csv", "--out=next")
    expected = jaxuq.update(guard, review, TRUTH[review.rows])
    chex.assert_trees_all_equal(jaxuq.load("next"), expected)
    assert jaxuq.load_metadata("next") == {"checkpoint": "9"}
    assert "learnt them all" in command("update", "next", "week.csv").out
    assert "learnt them all" not in command("update", "half", "week.csv").out


def csv(table, **options):
    return table.to_csv(index=False, **options)


FORMS = {
    "sorted": lambda x: csv(x.sort_values("label")),
    "semicolons": lambda x: csv(x, sep=";", lineterminator="\r\n"),
    "title": lambda x: 'Labels, "week" 1;;\n\n' + csv(x, sep="\t") + "\t\t\t\nTotal\n",
    "case": lambda x: csv(x).upper(),
    "numbers": lambda x: csv(x.assign(id=x["id"].astype(float))),
    "no keys": lambda x: csv(x[["label", "id"]].astype({"id": int})),
    "rounded ids": lambda x: csv(x.assign(id="1.23E+15")),
    "twice": lambda x: csv(x) * 2,
    "notes": lambda x: x.assign(notes="?").to_csv(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_sheet_as_it_is_really_saved_gives_the_same_labels(sheet, form):
    Path("week.csv").write_text(FORMS[form](sheet), "utf-8")
    found = sheets.read(Path("week.csv"), jaxuq.load("guard"))
    np.testing.assert_array_equal(found.labels, TRUTH[found.review.rows])


def with_cell(column, value):
    return lambda x: csv(x.assign(**{column: x[column].mask(x.index == 3, value)}))


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (with_cell("label", "dogs"), r"'dogs' in row 5 \(perhaps 'dog'\)"),
        (with_cell("key", "r00000000-1"), "Row 5 has the key .* not of this review"),
        (lambda x: with_cell("id", "x")(x[["id", "label"]]), "Row 5 has no key"),
        (lambda x: csv(x.assign(id=sorted(x["id"]))), "Row 2 has the key of"),
        (lambda x: csv(x) + csv(x[:1].assign(label="-100")), "Rows 2 and 403 give"),
        (lambda x: csv(x[:3]) + "k,1,text,,ant\n", "Row 5 has no label, but has 'ant'"),
        (lambda x: csv(x[:3]) + 'k,1,"text,ant\n', "Row 5 cannot be read"),
        (lambda x: csv(x, header=False), "Keep the header"),
        (lambda x: csv(x.assign(Label="ant")), "Several columns are named 'label'"),
        (lambda x: csv(x.assign(label="")), "has no label yet"),
    ],
)
def test_a_fault_names_its_row_and_writes_nothing(refusal, sheet, form, message):
    Path("week.csv").write_text(form(sheet), "utf-8")
    assert re.search(message, refusal("update", "guard", "week.csv"))
    assert not Path("updated.safetensors").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("review guard week.npz", "week.csv exists"),
        ("review guard week.npz --out=week.npz", "must end in .csv"),
        ("review week.review.safetensors week.npz --out=a.csv", "Expected a detector"),
        ("update guard week.csv --out=guard", "also an input"),
        ("update guard week.csv --out=week.review.safetensors", "also an input"),
        ("update guard week.csv --review=guard", "needs the file that `jaxuq review`"),
        ("report guard week.npz --json=week.npz", "--json=week.npz is also an input"),
        ("report guard week.npz --json --out=a.json", "would both be"),
        ("report guard week.npz week.csv week.csv", "Both week.csv and week.csv"),
        ("report guard other.npz week.csv", "about none of these files"),
        ("report guard week.csv", "Give a file of rows"),
    ],
)
def test_no_file_is_lost_or_mistaken(refusal, tmp_path, arguments, message):
    write("other.npz", HELD_OUT)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in refusal(*arguments.split())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def reported(command, *arguments):
    command("report", *arguments, "--json", "--least=2")
    page = Path("report.html").read_text("utf-8")
    return json.loads(Path("report.json").read_text("utf-8")), page


def test_the_guards_own_answers_are_scored_and_reported(command):
    guard = jaxuq.load("guard")
    verdict = jax.device_get(jaxuq.guard(lambda x: x, guard)(ROWS))
    assert (verdict.prediction != ROWS.logits.argmax(1)).any()
    command("score", "guard", "week.npz")
    command("review", "guard", "week.npz", "--answers", "--audit=1", "--out=all.csv")
    for table in map(pd.read_csv, ["scores.csv", "all.csv"]):
        shown = table.sort_values("id").filter(like="prediction")
        guards, models = (x.str.lstrip("'") for _, x in shown.items())
        assert [*guards] == [*NAMES[verdict.prediction]]
        assert [*models] == [*NAMES[ROWS.logits.argmax(1)]]

    images = np.random.default_rng(0).normal(size=(2000, 3, 4, 4))
    write("labelled.npz", ROWS, labels=TYPED, texts=TEXTS, images=images)
    found, page = reported(command, "guard", "labelled.npz")
    wrong = (verdict.prediction != TRUTH)[verdict.accepted]
    exact = stats.binomtest(wrong.sum(), len(wrong)).proportion_ci(0.9)
    expected = wrong.mean(), *exact, len(wrong)
    assert [*found["error"].values()] == pytest.approx(expected, abs=1e-3)
    assert found["promise"]["status"] == "broken"
    assert f"of {np.sum(verdict.prediction != TRUTH)} wrong answers" in page
    assert "<td>OTHER</td>" in page
    assert page.count('<img alt="row ') == page.count("&lt;b&gt;é&lt;/b&gt;") == 4


def test_a_sheet_is_reported_with_the_verdicts_of_its_time(command, sheet):
    sheet.to_csv("week.csv", index=False)
    command("update", "guard", "week.csv", "--out=next")
    (before, _), (after, page) = (
        reported(command, name, "week.npz", "week.csv") for name in ("guard", "next")
    )
    review = jaxuq.load("week.review.safetensors")
    expected = jaxuq.estimate_accuracy(
        jaxuq.load("guard"), ROWS, review=review, labels=TRUTH[review.rows]
    )
    assert before["error"] == after["error"]
    assert after["error"]["estimate"] == pytest.approx(expected.error, abs=0.002)
    assert (
        after["weeks"][0]["accepted"] == jaxuq.accept(jaxuq.load("guard"), ROWS).sum()
    )
    assert before["actions"][0]["command"] == "jaxuq update guard week.csv"
    assert "jaxuq update" not in page
    assert "in the long run, at most 3%" in page


def test_adapt_takes_a_sheet_and_keeps_what_was_learnt(command, sheet):
    sheet.to_csv("week.csv", index=False)
    write("held.npz", HELD_OUT, labels=HELD_OUT_LABELS)
    command("update", "guard", "week.csv", "--out=next")
    command(
        "adapt", "next", "week.npz", "week.csv", "--held_out=held.npz", "--out=last"
    )
    last = jaxuq.load("last")
    assert "adapted, amends" in repr(last)
    assert "learnt them all" in command("update", "last", "week.csv").out
    assert jaxuq.accept(last, ROWS)[CLASSES == NEW].mean() < 0.05


def test_fit_amends_and_takes_other_among_the_held_out_labels(command, refusal):
    train, labels = familiar(3000, 0)
    write("train.npz", train, labels=labels)
    write("held.npz", ROWS, labels=TYPED)
    command("fit", "train.npz", "--held_out=held.npz", "--amend")
    expected = jaxuq.calibrate(fitted(), ROWS, labels=TRUTH, amend=True)
    chex.assert_trees_all_close(jaxuq.load("detector.safetensors"), expected, atol=1e-3)
    assert "drop a training row" in refusal("fit", "held.npz")
    assert "no array named 'labels'" in refusal(
        "fit", "train.npz", "--held_out=week.npz", "--amend"
    )
