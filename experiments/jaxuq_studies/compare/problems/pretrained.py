"""The problems on pretrained models, with their activations cached."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import traverse_util

from jaxuq import Activations, InputError, load_arrays
from jaxuq_studies.annotations import PyTree
from jaxuq_studies.compare.trial import Head, LabelledRows, Trial, cached, kept
from jaxuq_studies.data import corpora, junk, shifts
from jaxuq_studies.data.corpora import NOVEL, Corpus
from jaxuq_studies.models import backbone, dinov2, distilbert, hub, minilm, transfer

_SIDE = 98
_SECOND_SIDE = 8 * dinov2.PATCH
_FEWEST_CLASSES = 4
_DEVELOPMENT_ROWS = 300  # The most of SST-2 to fit on, which leaves 400 to test.
_SHIFTED_ROWS = 576  # Of which a split knows over 400.


class Problem(NamedTuple):
    """A data set, and whether the model's body is trained on it too.

    Attributes:
      splits: With `rows`, each split takes other rows. Otherwise one class in
        `novel_every` is novel, counting from the split's number, or none is if there
        is just one split.
      rows: For a model with its own head, how many rows to fit on and to hold out.
      classes: From all the classes' names and a split, the positions of those to use.
      shares: The problem whose stored activations this one reads, if not its own.
      tests_half: Whether every other training row is tested, for the sake of errors.
      second_encoder: Whether DINOv2's class token is one more layer.
    """

    data: str
    tuned: bool
    splits: range = range(3)
    rows: int | None = None
    classes: Callable[[np.ndarray, int], np.ndarray] | None = None
    novel_every: int = 4
    shares: str | None = None
    tests_half: bool = False
    second_encoder: bool = False


class Encoder(NamedTuple):
    """A model as a function of raw inputs, and what its activations are kept under."""

    encode: Callable[[np.ndarray], Activations]
    last: str
    key: tuple[object, ...]


def _transfers_and_top_ups(names: np.ndarray, split: int) -> np.ndarray:
    return np.flatnonzero(["transfer" in name or "top" in name for name in names])


def _next_thirty(names: np.ndarray, split: int) -> np.ndarray:
    """No two splits share a class."""
    return np.arange(len(names))[30 * split :][:30]


def _first_forty(names: np.ndarray, split: int) -> np.ndarray:
    return np.arange(len(names))[:40]


PROBLEMS = {
    "clinc": Problem("clinc150", tuned=False, splits=range(1)),
    "clinc_tuned": Problem("clinc150", tuned=True, splits=range(1)),
    "banking": Problem("banking77", tuned=False),
    "banking_tuned": Problem("banking77", tuned=True),
    "banking_few": Problem(
        "banking77",
        tuned=False,
        classes=_transfers_and_top_ups,
        shares="banking",
        tests_half=True,
    ),
    "cifar": Problem("cifar100", tuned=False),
    "cifar_few": Problem(
        "cifar100", tuned=False, classes=_next_thirty, novel_every=2, shares="cifar"
    ),
    "cifar_dinov2": Problem(
        "cifar100",
        tuned=False,
        classes=_first_forty,
        shares="cifar",
        second_encoder=True,
    ),
    "sst2": Problem("sst2", tuned=False, splits=range(1), rows=corpora.SST2_ROWS),
    "sst2_100": Problem("sst2", tuned=False, rows=100),
}


def sampled(corpus: Corpus, rows: int, split: int, developing: bool) -> Corpus:
    """The corpus with only `rows` training rows, and as many held out.

    If `developing`, the others of those two parts stand in for the test rows.
    """
    rows = min(rows, _DEVELOPMENT_ROWS) if developing else rows
    tested = (corpus.parts == "test") != developing
    parts = np.where(tested, "test", "unused").astype(corpus.parts.dtype)
    for part in ("train", "held_out"):
        parts[corpus.rows(part)[split * rows :][:rows]] = part
    return corpus._replace(parts=parts)


def _with_input(rows: Activations, inputs: np.ndarray) -> Activations:
    """With the layer `input`, which `capture` gives for images and not for text."""
    if inputs.ndim == 1:
        return rows
    return Activations({**rows.layers, "input": backbone.summary(inputs)}, rows.logits)


def narrowed(source: Corpus, problem: Problem, split: int) -> tuple[Corpus, np.ndarray]:
    """The known and novel rows of a split, and a mask of those among all rows."""
    if not problem.classes:
        return source, np.ones(len(source.labels), bool)
    classes = problem.classes(source.classes, split)
    if len(classes) < _FEWEST_CLASSES:
        raise InputError(
            f"The data have {len(source.classes)} classes, which leaves too few for "
            f"split {split}. Give the whole of {problem.data}."
        )
    corpus = source.only(classes)
    if problem.tests_half:
        parts = corpus.parts.copy()
        parts[corpus.rows("train")[1::2]] = "test"
        corpus = corpus._replace(parts=parts)
    return corpus, np.isin(source.labels, classes)


@dataclasses.dataclass(frozen=True)
class Library:
    """Where the models and the data are, and a `cache` folder for activations."""

    cache: Path
    cifar: str = "tfds:cifar100"
    minilm: str = minilm.NAME
    resnet18: str = backbone.NAME
    sst2: str | None = None
    distilbert: str = distilbert.NAME
    dinov2: str = dinov2.NAME
    tuning: transfer.Tuning = dataclasses.field(default_factory=transfer.Tuning)

    def check(self, names: Iterable[str]) -> None:
        """Fails at once if the data or the model of a problem cannot be had."""
        for problem in (PROBLEMS[name] for name in names):
            corpus = self.corpus(data := problem.data)
            narrowed(corpus, problem, problem.splits[-1])
            if problem.second_encoder:
                dinov2.variables(hub.weights(self.dinov2), _SECOND_SIDE)
            if data == "cifar100":
                backbone.variables(hub.weights(self.resnet18))
                continue
            if data == "sst2":
                distilbert.variables(hub.weights(self.distilbert))
            else:
                minilm.load(self.minilm)
            minilm.tokenize(corpus.inputs[:1], self.minilm)

    def corpus(self, data: str) -> Corpus:
        if data == "sst2":
            if self.sst2 is None:
                raise InputError(
                    "SST-2 does not ship with jaxuq. Give --sst2=FILE, which "
                    "docs/comparison.md describes."
                )
            return corpora.sst2(self.sst2)
        if data != "cifar100":
            return corpora.clinc150() if data == "clinc150" else corpora.banking77()
        try:
            return corpora.cifar100(self.cifar)
        except InputError as error:
            cause = str(error).replace("--dataset", "--cifar100")
            raise InputError(f"For the problem cifar: {cause}") from error

    def trial(self, name: str, split: int, *, developing: bool = False) -> Trial:
        """The activations of the problem `name`, in one of its splits."""
        problem = PROBLEMS[name]
        source = self.corpus(problem.data)
        whole, chosen = narrowed(source, problem, split)
        name, corpus = problem.shares or name, whole
        if problem.rows:
            name, used = problem.data, sampled(whole, problem.rows, split, developing)
        else:
            if len(problem.splits) > 1:
                step = problem.novel_every
                corpus = whole.without(slice(split % step, None, step))
            used = corpora.development(corpus, problem.tuned) if developing else corpus
        encode, last, key = self._encoder(name, corpus if problem.tuned else source)
        found = cached(self._path(name, *key), lambda: encode(source.inputs))[chosen]
        found = _with_input(found, whole.inputs)
        if problem.second_encoder:
            found = self._with_dinov2(found, whole.inputs)

        def encoded(what: str, inputs: np.ndarray) -> Activations:
            digest = hashlib.sha256(inputs.data).hexdigest()
            path = self._path(f"{name}_{what}", *key, digest)
            first = _with_input(cached(path, lambda: encode(inputs)), inputs)
            return self._with_dinov2(first, inputs) if problem.second_encoder else first

        seed = int(developing)
        if problem.data == "cifar100":
            familiar = source.inputs[source.rows("train" if developing else "test")]
            kinds, inputs = junk.IMAGES, junk.images(familiar, seed)
        else:
            kinds, inputs = junk.TEXTS, junk.texts(seed)
        odd = encoded("junk", inputs)

        if frozen := not (problem.tuned or problem.rows):
            head = self._fitted_head(found, used, last)
            found, odd = head(found.layers), head(odd.layers)
        else:
            head = Head(last, **self._variables(name, corpus)["params"]["head"])
        train, held_out, test = map(
            LabelledRows(found, used.labels).take, map(used.rows, corpora.PARTS)
        )
        second = dinov2.LAYER if problem.second_encoder else None
        trial = Trial(train, held_out, test, last, second_encoder=second)
        trial = trial.with_junk(odd, kinds, head, seed)

        def shifted() -> dict[str, LabelledRows]:
            rng = np.random.default_rng(0)
            tested = np.flatnonzero((used.parts == "test") & (whole.labels != NOVEL))
            pool = rng.permutation(tested)[:_SHIFTED_ROWS]
            kinds = shifts.shifted(whole.inputs[pool], developing)
            found = encoded("shift", np.concatenate([*kinds.values()]))
            found = head(found.layers) if frozen else found
            rows = LabelledRows(found, np.tile(used.labels[pool], len(kinds)))
            parts = np.split(np.flatnonzero(rows.known), len(kinds))
            return dict(zip(kinds, map(rows.take, parts), strict=True))

        def novel() -> LabelledRows:
            return LabelledRows(found, whole.labels).take(corpus.labels == NOVEL)

        several = corpus is not whole
        return trial._replace(shifted=shifted, novel=novel if several else None)

    def _path(self, name: str, *inputs: object) -> Path:
        fingerprint = hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]
        return self.cache / "activations" / f"{name}_{fingerprint}.safetensors"

    def _with_dinov2(self, found: Activations, images: np.ndarray) -> Activations:
        weights = hub.weights(self.dinov2)
        key = hashlib.sha256(images.data).hexdigest(), hub.digest(weights), _SECOND_SIDE
        path = kept(
            self._path("dinov2", *key),
            lambda: {dinov2.LAYER: dinov2.encode(weights, images, _SECOND_SIDE)},
        )
        return Activations({**found.layers, **load_arrays(path)}, found.logits)

    def _encoder(self, name: str, corpus: Corpus) -> Encoder:
        """Nothing is fine-tuned or compiled until it is called."""
        data, tuned, *_ = PROBLEMS[name]
        sources = {"cifar100": self.resnet18, "sst2": self.distilbert}
        weights = hub.weights(sources.get(data, self.minilm))
        key = corpus.digest(), hub.digest(weights)
        if data == "cifar100":
            images = functools.partial(backbone.encode, weights, side=_SIDE)
            return Encoder(images, backbone.LAYERS[-1], (*key, _SIDE))
        layers = distilbert.LAYERS if data == "sst2" else minilm.LAYERS

        def texts(inputs: np.ndarray) -> Activations:
            classes = len(corpus.classes) if tuned else None
            model = (
                distilbert.DistilBERT() if data == "sst2" else minilm.MiniLM(classes)
            )
            tokens = minilm.tokenize(inputs, self.minilm)
            return transfer.encode(model, self._variables(name, corpus), tokens, layers)

        return Encoder(texts, layers[-1], (*key, self.tuning) if tuned else key)

    def _variables(self, name: str, corpus: Corpus) -> PyTree:
        """Those of the problem's model of text, which is fine-tuned at most once."""
        if PROBLEMS[name].data == "sst2":
            return distilbert.variables(hub.weights(self.distilbert))
        weights = hub.weights(self.minilm)
        if not PROBLEMS[name].tuned:
            return minilm.variables(weights)
        inputs = corpus.digest(), hub.digest(weights), self.tuning

        def fine_tuned() -> PyTree:
            rows = corpus.rows("train")
            variables = transfer.fine_tune(
                minilm.MiniLM(len(corpus.classes)),
                minilm.variables(weights),
                minilm.tokenize(corpus.inputs[rows], self.minilm),
                corpus.labels[rows],
                self.tuning,
            )
            return traverse_util.flatten_dict(jax.device_get(variables), sep="/")

        path = kept(self._path(f"{name}_weights", *inputs), fine_tuned)
        return traverse_util.unflatten_dict(load_arrays(path), sep="/")

    def _fitted_head(self, frozen: Activations, corpus: Corpus, last: str) -> Head:
        features, rows = np.asarray(frozen.layers[last]), corpus.rows("train")

        def fitted() -> dict[str, np.ndarray]:
            kernel, bias = transfer.linear_head(
                features[rows], corpus.labels[rows], len(corpus.classes)
            )
            return {"kernel": kernel, "bias": bias}

        inputs = hashlib.sha256(features.data).hexdigest(), corpus.digest()
        return Head(last, **load_arrays(kept(self._path("linear", *inputs), fitted)))
