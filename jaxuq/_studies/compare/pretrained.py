"""The five problems on pretrained models, with their activations cached."""

import dataclasses
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util

from jaxuq._core.types import Activations, InputError, PyTree
from jaxuq._io.arrays import read_arrays
from jaxuq._io.files import atomic
from jaxuq._studies.compare.trial import Rows, Trial, cached
from jaxuq._studies.data import corpora
from jaxuq._studies.data.corpora import NOVEL, Corpus
from jaxuq._studies.models import backbone, hub, minilm, transfer

_SIDE = 98
_NOVEL_EVERY = 4


class Problem(NamedTuple):
    """A data set, and whether the model's body is trained on it too."""

    data: str
    tuned: bool

    @property
    def splits(self) -> range:
        """In split `i`, every fourth class from the `i`th is novel.

        CLINC150 has novel rows of its own, and so one split, with every class known.
        """
        return range(1 if self.data == "clinc150" else 3)


PROBLEMS = {
    "clinc": Problem("clinc150", tuned=False),
    "clinc_tuned": Problem("clinc150", tuned=True),
    "banking": Problem("banking77", tuned=False),
    "banking_tuned": Problem("banking77", tuned=True),
    "cifar": Problem("cifar100", tuned=False),
}


def development(corpus: Corpus, tuned: bool) -> Corpus:
    """The corpus with its test rows unused, and others standing in for them.

    Those are every fifth training row. A tuned body has seen these, so it gets every
    other held-out row. Up to a fifth of the other novel rows, or 200, join them.
    """
    novel, parts = corpus.labels == NOVEL, corpus.parts
    source, step = ("held_out", 2) if tuned else ("train", 5)
    spare = np.flatnonzero(novel & (parts != "test"))
    parts = np.where(parts == "test", "unused", parts)
    parts[corpus.rows(source)[::step]] = "test"
    parts[spare[:: np.clip(len(spare) // 200, 1, 5)]] = "test"
    return corpus._replace(parts=parts)


@dataclasses.dataclass(frozen=True)
class Library:
    """Where the models and CIFAR-100 are, and a `cache` folder for activations."""

    cache: Path
    cifar: str = "tfds:cifar100"
    minilm: str = minilm.NAME
    resnet18: str = backbone.NAME
    tuning: transfer.Tuning = dataclasses.field(default_factory=transfer.Tuning)

    def check(self, names: Iterable[str]) -> None:
        """Fails at once if the data or the model of a problem cannot be had."""
        for data in {PROBLEMS[name].data for name in names}:
            corpus = self.corpus(data)
            if data == "cifar100":
                backbone.variables(hub.weights(self.resnet18))
            else:
                minilm.load(self.minilm)
                minilm.tokenize(corpus.inputs[:1], self.minilm)

    def corpus(self, data: str) -> Corpus:
        if data != "cifar100":
            return corpora.clinc150() if data == "clinc150" else corpora.banking77()
        try:
            return corpora.cifar100(self.cifar)
        except InputError as error:
            cause = str(error).replace("--dataset", "--cifar100")
            raise InputError(f"For the problem cifar: {cause}") from error

    def trial(self, name: str, split: int, *, developing: bool = False) -> Trial:
        """The activations of the problem `name`, in one split of its classes."""
        problem = PROBLEMS[name]
        whole = corpus = self.corpus(problem.data)
        if len(problem.splits) > 1:
            corpus = whole.without(slice(split, None, _NOVEL_EVERY))
        used = development(corpus, problem.tuned) if developing else corpus
        if problem.data == "cifar100":
            last = backbone.LAYERS[-1]
            found = self._with_head(self._images(name, whole), used, last)
        elif problem.tuned:
            last, found = minilm.LAYERS[-1], self._tuned(name, corpus)
        else:
            last = minilm.LAYERS[-1]
            found = self._with_head(self._texts(name, whole), used, last)
        train, held_out, test = map(
            Rows(found, used.labels).take, map(used.rows, corpora.PARTS)
        )
        return Trial(train, held_out, test, last)

    def _path(self, name: str, *inputs: object) -> Path:
        fingerprint = hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]
        return self.cache / "activations" / f"{name}_{fingerprint}.safetensors"

    def _images(self, name: str, corpus: Corpus) -> Activations:
        weights = hub.weights(self.resnet18)
        path = self._path(name, corpus.digest(), hub.digest(weights), _SIDE)
        return cached(path, lambda: backbone.encode(weights, corpus.inputs, _SIDE))

    def _texts(self, name: str, corpus: Corpus) -> Activations:
        weights = hub.weights(self.minilm)

        def encode() -> Activations:
            variables = minilm.variables(weights)
            tokens = minilm.tokenize(corpus.inputs, self.minilm)
            return transfer.encode(minilm.MiniLM(), variables, tokens)

        return cached(self._path(name, corpus.digest(), hub.digest(weights)), encode)

    def _tuned_variables(self, name: str, corpus: Corpus) -> PyTree:
        weights = hub.weights(self.minilm)
        inputs = corpus.digest(), hub.digest(weights), self.tuning
        if not (path := self._path(f"{name}_weights", *inputs)).exists():
            rows = corpus.rows("train")
            variables = transfer.fine_tune(
                minilm.MiniLM(len(corpus.classes)),
                minilm.variables(weights),
                minilm.tokenize(corpus.inputs[rows], self.minilm),
                corpus.labels[rows],
                self.tuning,
            )
            flat = traverse_util.flatten_dict(jax.device_get(variables), sep="/")
            with atomic(path) as scratch:
                whole = {name: np.ascontiguousarray(x) for name, x in flat.items()}
                safetensors.numpy.save_file(whole, scratch)
        return traverse_util.unflatten_dict(read_arrays(path), sep="/")

    def _tuned(self, name: str, corpus: Corpus) -> Activations:
        weights = hub.weights(self.minilm)

        def encode() -> Activations:
            model = minilm.MiniLM(len(corpus.classes))
            tokens = minilm.tokenize(corpus.inputs, self.minilm)
            return transfer.encode(model, self._tuned_variables(name, corpus), tokens)

        path = self._path(name, corpus.digest(), hub.digest(weights), self.tuning)
        return cached(path, encode)

    def _with_head(self, frozen: Activations, corpus: Corpus, last: str) -> Activations:
        features, rows = np.asarray(frozen.layers[last]), corpus.rows("train")

        def logits() -> Activations:
            kernel, bias = transfer.linear_head(
                features[rows], corpus.labels[rows], len(corpus.classes)
            )
            return Activations({}, features @ kernel + bias)

        inputs = hashlib.sha256(features.data).hexdigest(), corpus.digest()
        head = cached(self._path("head", *inputs), logits)
        return Activations(frozen.layers, head.logits)
