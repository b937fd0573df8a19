"""The shifts, their batches and the published estimators of accuracy."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from support import ROOT, blobs

import jaxuq
from jaxuq_studies.compare import leads
from jaxuq_studies.compare.experiment import Experiment
from jaxuq_studies.compare.questions import catalogue, shift
from jaxuq_studies.compare.trial import LabelledRows, Trial
from jaxuq_studies.data import shifts

HELD_OUT, TEST, NOISY = (
    LabelledRows(*blobs(600, i, noise=x)) for i, x in enumerate([2.5, 2.5, 5])
)
TRIAL = Trial(
    TEST,
    HELD_OUT,
    TEST,
    "b",
    {"noise": NOISY.activations[:200]},
    lambda: {"noisy": NOISY},
)


def test_development_shares_no_shift_with_the_report():
    images = np.random.default_rng(0).random((2, 12, 12), np.float32)
    texts = np.array(["the quick brown fox jumps over the lazy dog"] * 40)
    for inputs in (images, images[..., None].repeat(3, 3) ** [1, 2, 3], texts):
        ours, reported = (shifts.shifted(inputs, x) for x in (True, False))
        assert not ours.keys() & reported.keys()
        assert {x.shape for x in (ours | reported).values()} == {inputs.shape}
        assert ("grey" in reported) == (inputs.ndim == 4)
    letters = [
        x != y
        for x, y in zip(*map("".join, (texts, reported["25% mistyped"])), strict=True)
    ]
    assert np.sum(letters) / (35 * 40) == pytest.approx(0.25, abs=0.04)
    turned = shifts.shifted(images, False)["turned 90°"]
    np.testing.assert_allclose(turned, np.rot90(images, 1, (1, 2)), atol=1e-6)


def test_transport_costs_what_a_linear_program_finds():
    p, labels = np.random.default_rng(0).dirichlet([1, 1, 1], 6), np.arange(6) % 3
    costs = np.abs(p[:, None] - np.eye(3)).max(2)
    sums = np.vstack([np.eye(6).repeat(3, 1), np.tile(np.eye(3), 6)])
    best = optimize.linprog(costs.ravel(), A_eq=sums, b_eq=[1] * 6 + [2] * 3)
    assert shift._costs(p, labels).sum() == pytest.approx(best.fun)


def test_the_peers_are_right_on_the_held_out_rows_and_transport_fails_on_one_class():
    estimates = shift.peers(HELD_OUT)
    found, truth = estimates(HELD_OUT), HELD_OUT.correct.mean()
    exact = [found[name] for name in ("doc", "atc_entropy", "atc_max", "cott")]
    assert exact == pytest.approx([truth] * 4, abs=0.005)
    skewed = estimates(TEST.take(TEST.labels == 0))
    assert skewed["cott"] < 0.5 < truth - 0.1 < skewed["atc_entropy"]


def test_transport_is_unbiased_on_small_batches_of_many_classes():
    rng = np.random.default_rng(0)

    def draw(count):
        labels = rng.integers(30, size=count)
        logits = rng.normal(4 * np.eye(30)[labels])
        return LabelledRows(jaxuq.Activations({}, logits), labels)

    held_out = draw(3000)
    estimates = shift.peers(held_out)
    found = pd.DataFrame(estimates(draw(100)) for _ in range(50)).mean()
    bias = found - held_out.correct.mean()
    assert bias[["cot", "cott"]].max() < -0.05
    assert bias[["cot_debiased", "cott_debiased", "cott_resampled"]].abs().max() < 0.02


def test_the_question_has_four_kinds_of_batch(tmp_path):
    experiment = Experiment("blobs", 0, tmp_path, "key", lambda: TRIAL)
    detector = jaxuq.fit(*TEST, jaxuq.MaxSoftmax())
    experiment.fitted = lambda _: detector
    rows = pd.DataFrame(catalogue.rows("shift", "default", experiment))
    truth = rows.groupby("kind")["truth"].mean()
    assert truth["junk"] == pytest.approx(2 / 3 * TEST.correct.mean(), abs=0.03)
    assert truth["inputs"] == pytest.approx(NOISY.correct.mean(), abs=0.03)
    assert rows.query("kind == 'class shares'")["shifted"].any()
    error = (rows["estimate"] - rows["truth"]).abs().groupby(rows["kind"]).mean().mean()
    (line,) = (x for x in shift.text(rows)[0].splitlines() if "Error: estimate" in x)
    assert float(line.split("|")[-2]) == pytest.approx(100 * error, abs=0.05)


def test_the_pages_table_is_that_of_the_committed_rows():
    page = (ROOT / "docs" / "shift.md").read_text(encoding="utf-8")
    rows = pd.read_csv(ROOT / "docs" / "results" / "shift.csv")
    assert rows.groupby(["problem", "split"]).ngroups == 49
    whole = rows.dropna(subset=list(shift.PEERS))
    assert leads.text(whole).split("\n\n")[0] in page
    assert all(f"`{x}`" in page for x in rows.drop(whole.index)["problem"].unique())
