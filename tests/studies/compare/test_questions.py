"""The peers' choices, junk and few rows, on one synthetic trial."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import special
from scipy.spatial import distance
from sklearn.metrics import roc_auc_score

import jaxuq
from jaxuq_studies.compare import leads, resume
from jaxuq_studies.compare.experiment import Experiment
from jaxuq_studies.compare.questions import catalogue, peers, ranking
from jaxuq_studies.compare.trial import Head, LabelledRows, Trial
from jaxuq_studies.data import junk
from jaxuq_studies.holdout.max_logit import NormalizedMaxLogit

RANDOM = np.random.default_rng(0)
CENTRES, MIX = RANDOM.normal(size=(2, 8, 8))
KERNEL, BIAS = CENTRES[:6].T, -np.square(CENTRES[:6]).sum(1) / 2


def draw(count, classes=6):
    """The early layer is the less noisy. Classes 6 and 7 are novel."""
    labels = np.arange(count) % classes
    early = CENTRES[labels] + RANDOM.normal(0, 0.3, (count, 8))
    last = early + RANDOM.normal(0, 1, (count, 8))
    layers = {"early": np.float32(early @ MIX), "last": np.float32(last)}
    rows = jaxuq.Activations(layers, np.float32(last @ KERNEL + BIAS))
    return LabelledRows(rows, np.where(labels < 6, labels, -1))


CLEAN = Trial(draw(600), draw(600), draw(600, 8), "last")
TRIAL = CLEAN.with_junk(draw(200).activations, ["clean"], Head("last", KERNEL, BIAS), 0)


@pytest.fixture
def experiment(tmp_path):
    return Experiment("blobs", 0, tmp_path, "key", lambda: TRIAL)


def ask(question, method, experiment):
    return pd.DataFrame(catalogue.rows(question, method, experiment))


def aurocs(method, rows=TRIAL.test):
    raw = jaxuq.score(jaxuq.fit(*TRIAL.train, method), rows.activations, raw=True)
    return ranking.aurocs(lambda _: raw, rows)


def test_junk_images_are_of_their_kinds():
    familiar = np.random.default_rng(0).random((30, 4, 5, 3), np.float32)
    noise, flat, inverted, unscaled = np.split(junk.images(familiar, 0), 4)
    assert noise.std() == pytest.approx(12**-0.5, abs=0.01)
    assert not np.ptp(flat, axis=(1, 2)).any()
    assert len(np.unique(flat)) == 3 * junk.ROWS
    assert np.isin(unscaled, 255 * familiar).all()
    np.testing.assert_allclose(inverted, 1 - unscaled / 255, atol=1e-6)
    assert not np.ptp(junk.images(familiar[..., 0], 0)[200:400], axis=(1, 2)).any()


def test_junk_texts_are_of_their_kinds_and_depend_on_the_seed_alone():
    letters, numbers, code, empty = np.split(junk.texts(0), 4)
    assert "".join(letters).replace(" ", "").isalpha()
    assert "".join(numbers).replace(" ", "").isdigit()
    assert code[0] == "def result_n(path, buffer=None):"
    assert set(empty) == {""}
    assert np.isin(junk.texts(1), junk.texts(0))[:600].mean() < 0.01


def test_junk_gets_the_logits_of_the_head():
    assert list(TRIAL.junk) == ["clean", "zeros", "times 1000"]
    for rows in TRIAL.junk.values():
        expected = rows.layers["last"] @ KERNEL + BIAS
        np.testing.assert_allclose(rows.logits, expected, 1e-4, 1e-3)
    assert not TRIAL.junk["zeros"].layers["early"].any()
    familiar = TRIAL.test.activations.layers["early"][TRIAL.test.known]
    assert np.isin(TRIAL.junk["times 1000"].layers["early"], 1000 * familiar).all()
    assert TRIAL.digest() == CLEAN.digest()


@pytest.mark.parametrize("relative", [False, True])
def test_mahalanobis_reads_the_last_layer_and_all(experiment, relative):
    name = f"mahalanobis{'_relative' * relative}_normalized"
    found = ask("auroc", name, experiment).set_index("method")
    for row, layers in ((name, "last"), (f"{name} (all layers)", None)):
        method = jaxuq.Mahalanobis(relative=relative, normalize=True, layers=layers)
        expected = pytest.approx(aurocs(method), abs=1e-4)
        assert found.loc[row, list(ranking.QUESTIONS)].to_dict() == expected


def test_the_trust_score_reads_the_layer_that_held_out_rows_favour(experiment):
    found, on_logits = catalogue.rows("auroc", "trust", experiment)
    assert found["case"] == "early"
    assert found["errors"] == aurocs(jaxuq.TrustScore(layers="early"))["errors"]
    logits, known = TRIAL.train.activations.logits, TRIAL.test.take(TRIAL.test.known)
    lengths = distance.cdist(known.activations.logits, logits)
    second = [np.sort(lengths[:, TRIAL.train.labels == k])[:, 1] for k in range(6)]
    own = np.arange(6)[:, None] == known.activations.logits.argmax(1)
    ratio = np.where(own, np.inf, second).min(0) / np.sum(second, 0, where=own)
    expected = roc_auc_score(known.correct, ratio)
    assert on_logits["errors"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("method", ["vim", "sirc"])
def test_few_rows_of_a_wide_layer_leave_a_residual(tmp_path, method):
    def widened(rows):
        noise = np.random.default_rng(0).normal(size=(len(rows.labels), 40))
        layer = np.float32(np.hstack([rows.activations.layers["last"], noise]))
        wide = jaxuq.Activations({"last": layer}, rows.activations.logits)
        return rows._replace(activations=wide)

    trial = Trial(
        widened(TRIAL.train.take(slice(24))), None, widened(TRIAL.test), "last"
    )
    found = ask("auroc", method, Experiment("wide", 0, tmp_path, "key", lambda: trial))
    assert found["novelty"].between(0, 1).tolist() == [True]


@pytest.mark.parametrize(
    ("rows", "width", "expected"),
    [
        (9999, 2048, 1000),
        (9999, 768, 512),
        (9999, 512, 256),
        (500, 768, 384),
        (9, 64, 4),
    ],
)
def test_vim_keeps_its_authors_dimensions_if_the_rows_allow(rows, width, expected):
    assert peers.dimensions(rows, width) == expected


def test_nnguide_also_gets_a_hundredth_of_the_rows(tmp_path):
    trial = CLEAN._replace(train=draw(1200))
    found = ask("auroc", "nnguide", Experiment("more", 0, tmp_path, "", lambda: trial))
    assert found["method"].tolist() == ["nnguide", "nnguide (1% of rows)"]
    assert found["errors"].nunique() == 2


def test_gen_gets_its_best_gamma_and_top(experiment):
    def ranks(rows, gamma, top):
        p = -np.sort(-special.softmax(rows.activations.logits.astype(float), 1))
        raw = -((p * (1 - p))[:, :top] ** gamma).sum(1)
        return ranking.aurocs(lambda _: raw, rows)

    (found,) = catalogue.rows("auroc", "gen", experiment)
    grid = list(itertools.product(peers.GAMMAS, (6, 2, 5)))
    best = max(grid, key=lambda x: ranks(TRIAL.held_out, *x)["errors"])
    assert best[0] != jaxuq.GEN().gamma
    expected = ranks(TRIAL.test, *best)["errors"]
    assert found["errors"] == pytest.approx(expected, abs=1e-4)
    novelty = max(ranks(TRIAL.test, *x)["novelty"] for x in grid)
    assert found["novelty"] == pytest.approx(novelty, abs=1e-4)
    raw = jaxuq.score(experiment.fitted("gen"), TRIAL.test.activations, raw=True)
    first = next(peers.gen_scores(TRIAL.test.activations.logits))
    np.testing.assert_allclose(first, raw, atol=1e-5)


@pytest.mark.parametrize(("p", "expected"), [(0, 3), (1, 3 / 6), (2, 3 / 14**0.5)])
def test_the_largest_logit_is_centred_and_normalised(p, expected):
    logits = np.float32([[13, 9, 8, -1e9], [1, 1, 1, 1]])  # Centred: 3, -1 and -2
    found = NormalizedMaxLogit(p).evaluate({}, jaxuq.Activations({}, logits))
    assert found[0] == pytest.approx(expected)
    assert 0 <= found[1] < found[0]


@pytest.mark.parametrize("spread", [0, 2])
def test_the_norm_is_used_where_it_beats_the_softmax_on_held_out_rows(tmp_path, spread):
    """Logits at a random scale spoil the softmax, and no normalised score."""
    rng = np.random.default_rng(0)

    def scaled(rows):
        scales = rng.lognormal(0, spread, (len(rows.labels), 1))
        logits = np.float32(scales * rows.activations.logits)
        return rows._replace(activations=jaxuq.Activations({}, logits))

    def scores(rows):
        logits = rows.activations.logits.astype(float)
        z, top = logits - logits.mean(1, keepdims=True), np.sort(logits)
        odds = top[:, -1] - special.logsumexp(top[:, :-1], 1)
        norms = {f"p={p}": np.linalg.norm(z, p, axis=1) for p in range(10)}
        return {"softmax": odds} | {k: z.max(1) / x for k, x in norms.items()}

    def aurc(raw):
        wrong = ~trial.held_out.correct[np.argsort(-raw)]
        return np.mean(wrong.cumsum() / np.arange(1, len(raw) + 1))

    trial = Trial(*map(scaled, CLEAN[:3]), "last")
    experiment = Experiment("scaled", 0, tmp_path, "", lambda: trial)
    (found,), tried = (
        catalogue.rows("auroc", "pnorm", experiment),
        scores(trial.held_out),
    )
    assert found["case"] == min(tried, key=lambda name: aurc(tried[name]))
    assert (found["case"] == "softmax") == (spread == 0)
    expected = roc_auc_score(trial.test.correct, scores(trial.test)[found["case"]])
    assert found["both"] == pytest.approx(expected, abs=1e-4)


def test_the_softmax_is_sure_of_scaled_rows(experiment):
    found = ask("junk", "softmax", experiment).set_index("case")
    scaled = found.loc["times 1000"]
    assert min(scaled[["accepted", "p_correct", "one_class"]]) > 0.95
    assert found.loc["clean", "accepted"] == pytest.approx(0.95, abs=0.05)
    assert (scaled["chance"], scaled["novel"]) == (1 / 6, 0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # Of classes that have few right rows.
def test_the_defaults_are_asked_every_question(experiment):
    rows = pd.concat(
        ask(question, method, experiment)
        for method in ("default", "neighbors", "softmax")
        for question in catalogue.NAMES
    )
    assert experiment.fitted("neighbors").method == jaxuq.fit(TRIAL.train[0]).method
    clean = rows.query("question == 'junk' and case == 'clean'")
    np.testing.assert_allclose(clean["accepted"], [0.95] * 3, atol=0.06)
    few, known = rows.query("question == 'few_rows'"), TRIAL.test.take(TRIAL.test.known)
    softmax = special.softmax(known.activations.logits.astype(float), 1).max(1)
    expected = [roc_auc_score(known.correct, softmax)] * 4
    np.testing.assert_allclose(few["softmax_errors"], expected, atol=1e-4)
    assert few["errors"].nunique() >= 2
    assert leads.text(rows).count("\n\n") == 15


def test_only_our_rows_are_measured_again_when_the_code_changes(tmp_path, monkeypatch):
    for code in ("old", "new"):
        monkeypatch.setattr(resume, "code_digest", lambda code=code: code)
        found = {
            name: resume.rows(tmp_path / "rows.json", name, [row].copy)[0]["code"]
            for name in ("default", "neighbors", "knn")
            for row in [{"method": name, "code": code}]
        }
    assert found == {"default": "new", "neighbors": "new", "knn": "old"}


def test_the_worst_junk_is_that_of_one_problem_and_kind():
    accepted = {"p": [0.0, 0.1, 0.3, 0.5], "q": [0.0, 0.0, 0.1, 0.1]}
    rows = pd.DataFrame(
        {"problem": problem, "case": kind, "accepted": x, "novel": 1 - x}
        for problem, shares in accepted.items()
        for kind, x in zip(["flat", "flat", "zeros", "zeros"], shares, strict=True)
    ).assign(question="junk", method="default", chance=0.1, p_correct=0.3, one_class=0)
    last = leads.text(rows).split("\n\n")[0].splitlines()[-1]
    cells = [cell.strip() for cell in last.split("|")[1:-1]]
    assert cells[:3] == ["all", "13.8 (40.0)", "86.2 (60.0)"]
    assert cells[4] == "20.0 (20.0)"
