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
from jaxuq_studies.models import backbone, distilbert, hub, minilm, transfer

_SIDE = 98
_NOVEL_EVERY = 4
_DEVELOPMENT_ROWS = 300  # The most of SST-2 to fit on, which leaves 400 to test.
_SHIFTED_ROWS = 576  # Of which a split knows over 400.


class Problem(NamedTuple):
    """A data set, and whether the model's body is trained on it too.

    Attributes:
      splits: With `rows`, each split takes other rows. Otherwise every fourth class
        from the `i`th is novel in split `i`, or none is if there is just one split.
      rows: For a model with its own head, how many rows to fit on and to hold out.
    """

    data: str
    tuned: bool
    splits: range = range(3)
    rows: int | None = None


class Encoder(NamedTuple):
    """A model as a function of raw inputs, and what its activations are kept under."""

    encode: Callable[[np.ndarray], Activations]
    last: str
    key: tuple[object, ...]


PROBLEMS = {
    "clinc": Problem("clinc150", tuned=False, splits=range(1)),
    "clinc_tuned": Problem("clinc150", tuned=True, splits=range(1)),
    "banking": Problem("banking77", tuned=False),
    "banking_tuned": Problem("banking77", tuned=True),
    "cifar": Problem("cifar100", tuned=False),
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


@dataclasses.dataclass(frozen=True)
class Library:
    """Where the models and the data are, and a `cache` folder for activations."""

    cache: Path
    cifar: str = "tfds:cifar100"
    minilm: str = minilm.NAME
    resnet18: str = backbone.NAME
    sst2: str | None = None
    distilbert: str = distilbert.NAME
    tuning: transfer.Tuning = dataclasses.field(default_factory=transfer.Tuning)

    def check(self, names: Iterable[str]) -> None:
        """Fails at once if the data or the model of a problem cannot be had."""
        for data in {PROBLEMS[name].data for name in names}:
            corpus = self.corpus(data)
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
        whole = corpus = self.corpus(problem.data)
        if problem.rows:
            name, used = problem.data, sampled(whole, problem.rows, split, developing)
        else:
            if len(problem.splits) > 1:
                corpus = whole.without(slice(split, None, _NOVEL_EVERY))
            used = corpora.development(corpus, problem.tuned) if developing else corpus
        encode, last, key = self._encoder(name, corpus if problem.tuned else whole)
        found = cached(self._path(name, *key), lambda: encode(whole.inputs))
        found = _with_input(found, whole.inputs)

        def encoded(what: str, inputs: np.ndarray) -> Activations:
            digest = hashlib.sha256(inputs.data).hexdigest()
            path = self._path(f"{name}_{what}", *key, digest)
            return _with_input(cached(path, lambda: encode(inputs)), inputs)

        seed = int(developing)
        if problem.data == "cifar100":
            familiar = whole.inputs[whole.rows("train" if developing else "test")]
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
        trial = Trial(train, held_out, test, last).with_junk(odd, kinds, head, seed)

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
