"""The ports of pretrained models, and the ways of making classifiers of them."""

import sys

import httpx
import jax
import numpy as np
import pytest
import safetensors.numpy
from networks import init
from sklearn.linear_model import LogisticRegression
from support import DATA, blobs

import jaxuq
from jaxuq_studies.data import corpora
from jaxuq_studies.models import backbone, dinov2, distilbert, hub, minilm, transfer


@pytest.fixture(scope="module")
def reference():
    """What `tests/programs/reference_models.py` got from transformers and timm."""
    return np.load(DATA / "reference_models.npz")


@pytest.mark.slow
def test_minilm_agrees_with_transformers(reference):
    tokens = minilm.tokenize(reference["texts"])
    np.testing.assert_array_equal(tokens, reference["tokens"])
    for rows in ([3, 1, 0, 2], [2, 0]):  # Padded to 128, then to 16.
        found = transfer.encode(minilm.MiniLM(), minilm.load(), tokens[rows])
        for name in minilm.LAYERS:
            expected = reference[name][rows]
            np.testing.assert_allclose(found.layers[name], expected, atol=1e-4)
        np.testing.assert_allclose(found.logits, expected, atol=1e-4)


@pytest.mark.slow
def test_distilbert_gives_the_logits_that_the_hugging_face_course_prints():
    course = "I've been waiting for a HuggingFace course my whole life."
    tokens = minilm.tokenize([course, "I hate this so much!"])
    variables = distilbert.variables(hub.weights(distilbert.NAME))
    model, head = distilbert.DistilBERT(), variables["params"]["head"]
    found = transfer.encode(model, variables, tokens, distilbert.LAYERS)
    read = found.layers["logits:input"] @ head["kernel"] + head["bias"]
    for logits in (found.logits, read):
        expected = [[-1.5607, 1.6123], [4.1692, -3.3464]]
        np.testing.assert_allclose(logits, expected, atol=2e-4)
    ours, theirs = (hub.file(x.NAME, "vocab.txt") for x in (minilm, distilbert))
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.slow
def test_resnet18_agrees_with_timm(reference):
    pixels = reference["pixels"] / np.float32(255)
    found = backbone.encode(hub.weights(backbone.NAME), pixels, 98)
    for name in backbone.LAYERS:
        np.testing.assert_allclose(found.layers[name], reference[name], atol=1e-4)


@pytest.mark.slow
def test_dinov2_agrees_with_transformers():
    """`tests/programs/reference_dinov2.py` wrote the reference."""
    reference = np.load(DATA / "reference_dinov2.npz")
    pixels, side = reference["pixels"] / np.float32(255), int(reference["side"])
    found = dinov2.encode(hub.weights(dinov2.NAME), pixels, side)
    np.testing.assert_allclose(found, reference["tokens"], atol=2e-4)


@pytest.mark.slow
def test_fine_tuning_teaches_the_body_and_spares_the_pretrained_weights():
    corpus, pretrained = corpora.clinc150(), minilm.load()
    rows = np.flatnonzero(np.isin(corpus.labels, range(4)))
    tokens, labels = minilm.tokenize(corpus.inputs[rows]), corpus.labels[rows]
    short = minilm.padded_lengths(tokens) == 12
    train, test = (short & (corpus.parts[rows] == x) for x in ("train", "test"))
    model, tuning = minilm.MiniLM(4), transfer.Tuning()
    tuned = transfer.fine_tune(model, pretrained, tokens[train], labels[train], tuning)
    logits = transfer.encode(model, tuned, tokens[test]).logits
    assert (logits.argmax(1) == labels[test]).mean() > 0.9
    after, before, fresh = (
        x["params"]["block1"]["query"]["kernel"]
        for x in (tuned, pretrained, minilm.load())
    )
    np.testing.assert_array_equal(before, fresh)
    assert 1e-4 < np.abs(after - before).max() < 1e-2


def test_the_linear_head_is_scikit_learns():
    rows, labels = blobs(300, classes=4)
    x = rows.layers["a"]
    kernel, bias = transfer.linear_head(x, labels, 4)
    scaled = (x - x.mean(0)) / x.std(0).mean()
    expected = LogisticRegression(C=0.02, tol=1e-8).fit(scaled, labels)
    np.testing.assert_allclose(
        x @ kernel + bias, expected.decision_function(scaled), atol=0.01
    )


def test_weights_come_from_a_file_or_a_folder(tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({"w": np.arange(3)}, path)
    for source in (path, tmp_path):
        np.testing.assert_array_equal(hub.weights(str(source))["w"], [0, 1, 2])
    with pytest.raises(ValueError, match=r"has no tokenizer\.json"):
        minilm.tokenize(["hello"], str(tmp_path))
    with pytest.raises(ValueError, match=r"no tensor 'embeddings\.word_"):
        minilm.load(str(tmp_path))
    with pytest.raises(ValueError, match="The classifier has no tensor"):
        distilbert.variables({})
    with pytest.raises(ValueError, match="Give the weights of facebook/dinov2"):
        dinov2.variables({}, 112)
    with pytest.raises(ValueError, match="There is no file"):
        hub.weights(str(tmp_path / "other.safetensors"))
    with pytest.raises(ValueError, match="is no folder"):
        hub.weights(str(tmp_path / "other"))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ValueError, match=r"pip install '\.\[pretrained\]'"):
        minilm.load()


def test_revisions_are_pinned_and_recorded(monkeypatch):
    def download(source, name, revision=None):
        return f"snapshots/{revision or 'newer'}/{name}"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr(hub, "served", {})
    expected = hub.REVISIONS[minilm.NAME]
    assert hub.file(minilm.NAME, "vocab.txt").parent.name == expected
    assert hub.served == {minilm.NAME: expected}
    assert {backbone.NAME, dinov2.NAME, distilbert.NAME} < hub.REVISIONS.keys()


@pytest.mark.parametrize("fault", [httpx.RemoteProtocolError, httpx.ReadError, OSError])
def test_a_failed_download_gets_a_message_and_no_other_revision(monkeypatch, fault):
    asked = []

    def download(source, name, revision=None):
        asked.append(revision)
        raise fault("The peer closed the connection.")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr(hub, "served", {})
    with pytest.raises(jaxuq.InputError, match=rf"{fault.__name__}.*try again"):
        hub.file(minilm.NAME, "vocab.txt")
    assert asked == [hub.REVISIONS[minilm.NAME]]
    assert not hub.served


def test_the_summary_of_images_is_what_capture_gives_the_resnet():
    images = np.random.default_rng(0).random((3, 8, 8, 1), np.float32)
    model = backbone.ResNet18(32)
    forward = jaxuq.capture(model, init(model, images), layers="input")
    expected = jax.jit(lambda forward, x: forward(x).layers["input"])(forward, images)
    np.testing.assert_allclose(backbone.summary(images), expected, rtol=1e-4)
