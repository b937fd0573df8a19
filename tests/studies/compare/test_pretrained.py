"""The problems on pretrained models: their rows, their cache and their tables."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import jaxuq
from jaxuq_studies.compare import leads
from jaxuq_studies.compare.problems import pretrained
from jaxuq_studies.compare.questions import ranking
from jaxuq_studies.compare.trial import LabelledRows
from jaxuq_studies.data import corpora
from jaxuq_studies.models import backbone, dinov2, hub, transfer


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize(
    "load",
    [corpora.clinc150, lambda: corpora.banking77().without(slice(1, None, 4))],
    ids=["clinc", "banking"],
)
def test_development_uses_no_test_row(load, tuned):
    corpus = load()
    spare = corpora.development(corpus, tuned)
    used = np.concatenate([spare.rows(part) for part in corpora.PARTS])
    assert not np.isin(used, corpus.rows("test")).any()
    assert (spare.labels[spare.rows("test")] == corpora.NOVEL).sum() >= 200
    if tuned:  # The body is the one trained for the test rows.
        np.testing.assert_array_equal(spare.rows("train"), corpus.rows("train"))


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Of 100 classes of images. Both encoders give some of an image's pixels."""
    random = np.random.default_rng(0)
    colours = random.integers(8, 248, (100, 2, 2, 3))
    for name, count in {"train": 1000, "val": 200, "test": 300}.items():
        labels = np.arange(count) * 100 // count
        images = colours[labels] + random.integers(-8, 8, (count, 2, 2, 3))
        np.savez(tmp_path / name, images=images.astype(np.uint8), labels=labels)

    def resnet(weights, images, side):
        pixels = images.reshape(len(images), -1)
        return jaxuq.Activations({"stage4": pixels}, pixels)

    monkeypatch.setattr(hub, "weights", lambda source: {})
    monkeypatch.setattr(backbone, "encode", resnet)
    monkeypatch.setattr(dinov2, "encode", lambda weights, x, side: x[:, 0, 0])
    return pretrained.Library(tmp_path, str(tmp_path))


def pixels_of(*parts):
    return {x.tobytes() for rows in parts for x in rows.activations.layers["stage4"]}


def test_few_classes_reuse_the_activations_and_no_split_shares_one(
    library, monkeypatch
):
    whole = library.trial("cifar", 0)
    monkeypatch.setattr(backbone, "encode", pytest.fail)
    trials = [library.trial("cifar_few", split) for split in range(3)]
    for train, held_out, test, *_ in trials:
        assert train.activations.logits.shape == (150, 15)
        assert (len(held_out.labels), test.known.sum(), len(test.labels)) == (
            30,
            45,
            90,
        )
        assert test.correct[test.known].mean() > 0.9
    tested = pixels_of(*(trial.test for trial in trials))
    assert len(tested) == 270
    assert tested < pixels_of(whole.test)


@pytest.mark.parametrize("name", ["cifar_few", "cifar_dinov2"])
def test_some_classes_are_developed_on_no_test_row(library, name):
    final, spare = (library.trial(name, 2, developing=x) for x in (False, True))
    assert not pixels_of(*spare[:3]) & pixels_of(final.test)
    assert 0 < spare.test.known.mean() < 1


def test_the_second_encoder_is_a_layer_of_every_row(library, monkeypatch):
    trial = library.trial("cifar_dinov2", 0)
    assert (trial.last, trial.second_encoder) == ("stage4", "dinov2")
    assert trial.train.activations.logits.shape == (300, 30)
    labelled = *trial[:3], trial.novel(), *trial.shifted().values()
    for rows in (*(x.activations for x in labelled), *trial.junk.values()):
        expected = rows.layers["stage4"][:, :3]
        np.testing.assert_array_equal(rows.layers["dinov2"], expected)
    monkeypatch.setattr(dinov2, "encode", pytest.fail)
    assert library.trial("cifar_dinov2", 1).digest() != trial.digest()


def test_few_intents_are_of_one_topic_and_half_their_training_rows_are_tested():
    source, problem = corpora.banking77(), pretrained.PROBLEMS["banking_few"]
    few, chosen = pretrained.narrowed(source, problem, 0)
    assert len(few.classes) == 19
    assert {"failed_transfer", "top_up_failed"} < set(few.classes)
    np.testing.assert_array_equal(few.inputs, source.inputs[chosen])
    names = source.classes[source.labels[chosen]]
    np.testing.assert_array_equal(few.classes[few.labels], names)
    trained = source.parts[chosen] == "train"
    assert (few.parts[trained] == "test").sum() == trained.sum() // 2
    np.testing.assert_array_equal(few.parts[~trained], source.parts[chosen][~trained])
    with pytest.raises(
        ValueError, match="19 classes, which leaves too few for split 1"
    ):
        pretrained.narrowed(few, pretrained.PROBLEMS["cifar_few"], 1)


@pytest.fixture
def reviews(tmp_path):
    labels = np.resize(["negative", " Positive", "1", "0"], 1600)
    table = pd.DataFrame(
        {"Text": [f"review {i}" for i in range(1600)], "label": labels}
    )
    table.to_csv(tmp_path / "sst2.csv.gz", index=False, encoding="utf-8-sig")
    return table


@pytest.mark.parametrize(("name", "split"), [("sst2", 0), ("sst2_100", 2)])
def test_sst2_is_developed_on_no_test_row(reviews, tmp_path, name, split):
    corpus = corpora.sst2(str(tmp_path / "sst2.csv.gz"))
    rows = pretrained.PROBLEMS[name].rows
    final, spare = (pretrained.sampled(corpus, rows, split, x) for x in (False, True))
    assert [len(final.rows(part)) for part in corpora.PARTS] == [rows, rows, 1600]
    used = np.concatenate([spare.rows(part) for part in corpora.PARTS])
    assert not np.isin(used, final.rows("test")).any()
    assert (spare.labels[spare.rows("test")] == corpora.NOVEL).sum() == 400
    numbers = [int(text.split()[1]) for text in corpus.inputs[:1600]]
    np.testing.assert_array_equal(
        corpus.labels[:1600], np.resize([0, 1, 1, 0], 1600)[numbers]
    )


def test_reviews_are_read_as_people_save_them(reviews, tmp_path):
    reviews.loc[5, "Text"] = "slow, but good"
    plain, saved = tmp_path / "plain.csv.gz", tmp_path / "saved.csv"
    reviews.to_csv(plain, index=False)
    saved.write_text("Reviews\r\n\r\n" + reviews.to_csv(sep=";", index=False))
    expected = corpora.sst2(str(plain))
    assert "slow, but good" in expected.inputs
    assert corpora.sst2(str(saved)).digest() == expected.digest()
    for order in (["Text", "label"], ["label", "Text"]):
        saved.write_text(reviews[order].to_csv(index=False).replace('"', ""))
        with pytest.raises(ValueError, match=r"row 7 has 3 cells.*quote any cell"):
            corpora.sst2(str(saved))


def test_a_bad_file_of_reviews_is_refused(reviews, refusal, tmp_path):
    flags = "compare", "--problems=sst2", f"--out={tmp_path}"
    assert "--sst2=FILE" in refusal(*flags)
    path = tmp_path / "bad.csv"
    assert "cannot be read" in refusal(*flags, f"--sst2={path}")
    for table, message in (
        (reviews[:100], "has 100 rows"),
        (reviews[["label"]], "lacks the column 'text'"),
        (reviews.rename(columns={"label": "mood"}), "has the columns"),
        (reviews.assign(Text=" "), "row 2 has no text"),
        (reviews.assign(label="neutral"), "the label 'neutral'"),
    ):
        table.to_csv(path, index=False)
        assert message in refusal(*flags, f"--sst2={path}")


def test_the_temperature_is_recovered():
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, (20_000, 5))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    held_out = LabelledRows(jaxuq.Activations({}, 3 * logits), labels)
    found = np.exp(ranking.tempering(held_out)(3 * logits[:50]))
    np.testing.assert_allclose(found, softmax(logits[:50], 1), atol=0.01)


def test_a_lead_is_over_the_peer_with_the_best_mean():
    aurocs = {"default": [0.9, 0.8], "energy": [0.95, 0.5], "vim": [0.8, 0.8]}
    aurocs |= {"default (no labels)": [1, 1], "neighbors": [1, 1]}  # No peers.
    rows = pd.DataFrame(
        {"problem": "p", "method": method, "errors": x}
        for method, splits in aurocs.items()
        for x in splits
    )
    found = leads.lead(rows, "errors", "default")
    assert found["p"] == pytest.approx(5)


def test_the_single_peer_has_the_best_mean_of_those_with_every_problem():
    aurocs = {"default": [0.9, 0.9], "energy": [0.95, 0.5], "vim": [0.8, 0.7]}
    rows = pd.DataFrame(
        {"problem": problem, "method": method, "errors": x}
        for method, each in (aurocs | {"knn": [0.99]}).items()
        for problem, x in zip("pq", each, strict=False)
    )
    found = leads.single_lead(rows, "errors", "default")
    assert (found.name, found.to_dict()) == ("vim", pytest.approx({"p": 10, "q": 20}))


@pytest.mark.slow
def test_images_are_encoded_once_for_all_splits(command, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    colours = random.integers(40, 216, (8, 1, 1, 3))
    for name, count in {"train": 96, "val": 32, "test": 64}.items():
        labels = np.arange(count) % 8
        images = colours[labels] + random.integers(-40, 40, (count, 4, 4, 3))
        np.savez(tmp_path / name, images=images.astype(np.uint8), labels=labels)
    flags = "--problems=cifar", f"--cifar100={tmp_path}", "--methods=softmax,knn1"
    flags = *flags, "--questions=auroc"
    first = command("compare", *flags, f"--out={tmp_path}").out
    rows = pd.read_csv(tmp_path / "benchmark.csv").query("method == 'knn1'")
    assert list(rows["split"]) == [0, 1, 2]
    assert rows["novelty"].nunique() == 3
    assert (rows["accuracy"] > 0.5).all()  # Three times chance.
    assert len(list(tmp_path.glob("activations/cifar*"))) == 2  # With the junk.
    monkeypatch.setattr(backbone, "encode", pytest.fail)
    monkeypatch.delattr(transfer, "linear_head")
    monkeypatch.setattr(ranking, "measure", pytest.fail)
    assert command("compare", *flags, f"--out={tmp_path}").out == first


@pytest.mark.slow
def test_no_novel_or_test_text_is_trained_on(tmp_path, monkeypatch):
    whole = corpora.banking77()
    rows = np.flatnonzero((whole.labels < 5) & (np.strings.str_len(whole.inputs) < 32))
    few = corpora.Corpus(*(x[rows] for x in whole[:3]), whole.classes[:5])
    monkeypatch.setattr(corpora, "banking77", lambda: few)
    seen = []

    def fine_tune(model, variables, tokens, labels, tuning):
        seen.append(labels)
        head = {"kernel": np.ones((384, model.classes)), "bias": np.arange(4.0)}
        return {"params": variables["params"] | {"head": head}}

    monkeypatch.setattr(transfer, "fine_tune", fine_tune)
    library = pretrained.Library(tmp_path)
    tuned, frozen, _ = (
        library.trial(name, 1) for name in ("banking_tuned", "banking", "banking_tuned")
    )
    (labels,) = seen
    trained = few.labels[(few.parts == "train") & (few.labels != 1)]
    np.testing.assert_array_equal(labels, trained - (trained > 1))
    np.testing.assert_array_equal(~tuned.test.known, few.labels[few.rows("test")] == 1)
    np.testing.assert_allclose(
        *(x.test.activations.layers["block6"] for x in (tuned, frozen)), atol=1e-5
    )
    assert frozen.test.correct[frozen.test.known].mean() > 0.7
