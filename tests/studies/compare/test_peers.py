"""Δ-KNN, SCALE and NCI against NumPy, and peers beside a second encoder."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from scipy.spatial import distance

import jaxuq
from jaxuq_studies.compare.experiment import Experiment
from jaxuq_studies.compare.questions import catalogue, encoders, peers, ranking
from jaxuq_studies.compare.trial import LabelledRows, Trial
from jaxuq_studies.holdout import detectors
from jaxuq_studies.holdout.delta_knn import DeltaKNN
from jaxuq_studies.holdout.nci import NCI
from jaxuq_studies.holdout.scale import SCALE

RANDOM = np.random.default_rng(0)
CENTRES = RANDOM.normal(size=(5, 20))
KERNEL, BIAS = CENTRES[:4].T / 3, RANDOM.normal(size=4)


def draw(count, classes=4):
    """Class 4 is novel. The layer `other` is the less noisy."""
    labels = np.arange(count) % classes
    other = CENTRES[labels] + RANDOM.normal(0, 0.5, (count, 20))
    last = np.maximum(other + RANDOM.normal(0, 1.5, (count, 20)), 0)
    layers = {"last": np.float32(last), "other": np.float32(other)}
    rows = jaxuq.Activations(layers, np.float32(last @ KERNEL + BIAS))
    return LabelledRows(rows, np.where(labels < 4, labels, -1))


TRIAL = Trial(draw(400), draw(300), draw(300, 5), "last")


def features(rows):
    return rows.activations.layers["last"].astype(float)


def delta_knn(rows, k=25, margin_weight=0, train=TRIAL.train):
    squares = 2 * distance.cdist(features(rows), features(train), "cosine")

    def mean_log(chosen):
        padded = np.hstack([squares[:, chosen], np.full((len(squares), k), 4)])
        return np.log(np.sort(padded)[:, :k] + 1e-6).mean(1)

    top = np.sort(rows.activations.logits)
    ratio = mean_log(~train.correct) - mean_log(train.correct)
    return ratio + margin_weight * (top[:, -1] - top[:, -2])


def scale(rows, percentile=85):
    h = features(rows)
    pruned = min(round(20 * percentile / 100), 19)
    ratio = h.sum(1) / np.sort(h)[:, pruned:].sum(1)
    return special.logsumexp(np.exp(ratio)[:, None] * h @ KERNEL + BIAS, 1)


def nci(rows, alpha=1e-4):
    h, weights = features(rows), KERNEL.T[rows.activations.logits.argmax(1)]
    centred = h - features(TRIAL.train).mean(0)
    along = (weights * centred).sum(1) / np.linalg.norm(centred, axis=1)
    return along + alpha * abs(h).sum(1)


def ranks(reference, *settings, rows=TRIAL.test):
    return ranking.aurocs(lambda _: reference(rows, *settings), rows)


def ask(method, folder, trial=TRIAL):
    experiment = Experiment("blobs", 0, folder, trial.last, lambda: trial)
    found = pd.DataFrame(catalogue.rows("auroc", method, experiment))
    return found.set_index("method")[list(ranking.QUESTIONS)].to_dict("index")


@pytest.mark.parametrize(
    ("method", "reference"), [(DeltaKNN, delta_knn), (SCALE, scale), (NCI, nci)]
)
def test_a_peer_gives_the_published_score(method, reference):
    detector = jaxuq.fit(*TRIAL.train, method(layers="last"))
    found = jaxuq.score(detector, TRIAL.test.activations, raw=True)
    np.testing.assert_allclose(found, reference(TRIAL.test), 1e-4, 1e-4)
    zeros = jaxuq.Activations(
        {"last": np.zeros((300, 20), np.float32)}, np.ones((300, 4))
    )
    assert np.isfinite(jaxuq.score(detector, zeros, raw=True)).all()


@pytest.mark.parametrize("errors", [0, 3])
def test_delta_knn_needs_no_training_error(errors):
    correct = TRIAL.train.correct
    train = TRIAL.train.take(correct | ((~correct).cumsum() <= errors))
    detector = jaxuq.fit(*train, DeltaKNN(5, 0.5, layers="last"))
    found = jaxuq.score(detector, TRIAL.test.activations, raw=True)
    np.testing.assert_allclose(found, delta_knn(TRIAL.test, 5, 0.5, train), atol=1e-4)


def test_masked_logits_do_not_give_the_head():
    rows, labels = TRIAL.train
    logits = rows.logits.copy()
    logits[0, 1] = -np.inf
    with pytest.raises(ValueError, match="logits before the mask"):
        jaxuq.fit(jaxuq.Activations(rows.layers, logits), labels, NCI())


@pytest.mark.parametrize(
    ("reference", "grid"), [(scale, peers.PERCENTILES), (nci, peers.ALPHAS)]
)
def test_a_peer_for_novelty_gets_its_default_and_its_best(tmp_path, reference, grid):
    name = reference.__name__
    found = ask(name, tmp_path)
    assert found[name] == pytest.approx(ranks(reference), abs=2e-4)
    best = max(grid, key=lambda x: ranks(reference, x, rows=TRIAL.held_out)["errors"])
    expected = pd.DataFrame(ranks(reference, x) for x in grid).max().to_dict()
    expected["errors"] = ranks(reference, best)["errors"]
    assert found[f"{name} (best)"] == pytest.approx(expected, abs=2e-4)


def test_delta_knn_gets_its_defaults_and_what_suits_held_out_errors(tmp_path):
    best = max(
        peers.NEIGHBOURS_AND_WEIGHTS,
        key=lambda x: ranks(delta_knn, *x, rows=TRIAL.held_out)["errors"],
    )
    expected = {"": (25, 0), " (with margin)": (25, 3), " (best)": best}
    assert ask("delta_knn", tmp_path) == {
        f"delta_knn{label}": pytest.approx(ranks(delta_knn, *x), abs=2e-4)
        for label, x in expected.items()
    }


@pytest.mark.parametrize("method", ["delta_knn", "scale", "nci"])
def test_one_column_of_log_odds_is_read_as_the_detector_reads_it(tmp_path, method):
    def binary(rows):
        found, labels = rows.take(rows.labels < 2)
        odds = found.logits[:, 1:2] - found.logits[:, :1]
        return LabelledRows(jaxuq.Activations(found.layers, odds), labels)

    trial = Trial(binary(TRIAL.train), None, binary(TRIAL.test), "last")
    detector = detectors.fitted(method, *trial.train, "last")
    expected = pytest.approx(ranking.ranks(detector, trial.test), abs=2e-4)
    assert ask(method, tmp_path, trial)[method] == expected


def test_peers_read_a_second_encoder_alone_and_then_the_first(tmp_path):
    trial = TRIAL._replace(second_encoder="other")
    assert ask("knn1", tmp_path / "both", trial) == {
        "knn1": ask("knn1", tmp_path, TRIAL._replace(last="other"))["knn1"],
        f"knn1{encoders.FIRST}": ask("knn1", tmp_path)["knn1"],
    }
    assert list(ask("margin", tmp_path / "both", trial)) == ["margin"]


@pytest.mark.parametrize(
    ("method", "layers"),
    [("default", [["last", "other"]]), ("mixture", [["other"], ["last"]])],
)
def test_only_our_methods_read_both_encoders(tmp_path, method, layers):
    def measure(method, experiment):
        yield {"method": method, "layers": [*experiment.trial().test[0].layers]}

    trial = TRIAL._replace(second_encoder="other")
    experiment = Experiment("blobs", 0, tmp_path, "", lambda: trial)
    found = encoders.on_each(measure, method, experiment)
    assert [row["layers"] for row in found] == layers
