"""The problems on which unusual rows are often right, each with a small network."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np

import jaxuq
from jaxuq_studies.compare.trial import Head, LabelledRows, Trial
from jaxuq_studies.data import corpora, junk, shifts, sources, unusual
from jaxuq_studies.data.corpora import NOVEL, Corpus
from jaxuq_studies.data.datasets import Split
from jaxuq_studies.models.model import CNN, MLP
from jaxuq_studies.models.networks import Trainer, store_for
from jaxuq_studies.models.training import Recipe

_SHIFTED_ROWS = 1000


class Problem(NamedTuple):
    """A network to train, given the number of classes, and when to stop.

    Attributes:
      splits: The seeds of `fraud`, the rare or the novel digits, or for `overfit` the
        first known classes.
    """

    data: str
    splits: Sequence[int]
    model: Callable[[int], nn.Module]
    recipe: Recipe


PROBLEMS = {
    "fraud": Problem(
        "table",
        (0, 1, 2),
        functools.partial(MLP, 2, 64, rate=0),
        Recipe(3e-3, target=0.997, max_epochs=60),
    ),
    "rare_digit": Problem(
        "digits",
        (3, 8, 9),
        functools.partial(MLP, 2, 128, rate=0),
        Recipe(target=0.998),
    ),
    "subpopulation": Problem(
        "digits", (4, 7), functools.partial(MLP, 4, 256, rate=0.25), Recipe(target=0.98)
    ),
    "overfit": Problem(
        "photographs",
        (0, 2),
        functools.partial(CNN, channels=(32, 64, 64), colours=3),
        Recipe(2e-3, batch_size=32, target=0.99, max_epochs=100),
    ),
}


@dataclasses.dataclass(frozen=True)
class Library:
    """Where the photographs are, and a `cache` folder for the networks."""

    cache: Path
    cifar: str = "tfds:cifar100"

    def check(self, names: Iterable[str]) -> None:
        """Fails at once if the data of a problem cannot be had."""
        if "overfit" in names:
            corpora.cifar100(self.cifar)

    def corpus(self, name: str, split: int) -> tuple[Corpus, np.ndarray]:
        """The problem's rows, and which of them belong to a subpopulation."""
        if name == "subpopulation":
            return unusual.subpopulation(sources.load("mnist"), split)
        if name == "fraud":
            corpus = unusual.fraud(split)
        elif name == "rare_digit":
            corpus = unusual.rare_digit(sources.load("mnist"), split)
        else:
            corpus = unusual.few_classes(corpora.cifar100(self.cifar), split)
        return corpus, np.zeros(len(corpus.labels), bool)

    def trial(self, name: str, split: int, *, developing: bool = False) -> Trial:
        """The activations of the problem `name`, in one of its splits.

        A subpopulation has few test rows, so it is also among the trial's shifts.
        """
        corpus, marked = self.corpus(name, split)
        if developing:
            corpus = corpora.development(corpus, tuned=False)
        if marked.any():
            corpus.inputs[marked] = unusual.framed(corpus.inputs[marked])
        forward, head = self._network(name, corpus)

        def run(inputs: np.ndarray, rows: np.ndarray) -> LabelledRows:
            return LabelledRows(forward(inputs), corpus.labels[rows])

        parts = map(corpus.rows, corpora.PARTS)
        train, held_out, test = (run(corpus.inputs[rows], rows) for rows in parts)
        known = np.flatnonzero((corpus.parts == "test") & (corpus.labels != NOVEL))

        def shifted() -> dict[str, LabelledRows]:
            pool = np.random.default_rng(0).permutation(known)[:_SHIFTED_ROWS]
            kinds = shifts.shifted(corpus.inputs[pool], developing)
            if marked.any():
                kinds["subpopulation"] = unusual.framed(corpus.inputs[pool])
            return {kind: run(x, pool) for kind, x in kinds.items()}

        seed, table = int(developing), corpus.inputs.ndim == 2
        kinds, make = (
            (junk.TABLES, junk.tables) if table else (junk.IMAGES, junk.images)
        )
        odd = forward(make(corpus.inputs[known], seed))
        trial = Trial(train, held_out, test, head.last, shifted=shifted)
        return trial.with_junk(odd, kinds, head, seed)

    def _network(
        self, name: str, corpus: Corpus
    ) -> tuple[Callable[[np.ndarray], jaxuq.Activations], Head]:
        """The trained network with `capture`'s default layers, and its last layer."""
        problem, rows = PROBLEMS[name], corpus.rows("train")
        model = problem.model(len(corpus.classes))
        store = store_for(self.cache, corpus.digest(), 0, problem.recipe, ()) / name
        train = Split(corpus.inputs[rows].reshape(len(rows), -1), corpus.labels[rows])
        params = next(Trainer(model, problem.recipe, 0, store).members(train, 1)).params

        captured = jaxuq.capture(model, params, call=lambda model, x: model(x).logits)

        def forward(inputs: np.ndarray) -> jaxuq.Activations:
            return jax.device_get(captured(inputs.reshape(len(inputs), -1)))

        return forward, Head("logits:input", **params["params"]["output"])
