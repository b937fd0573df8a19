"""BANKING77 under a frozen MiniLM, as a ticket classifier meets it week after week.

Activations are shared with `jaxuq compare`, through the folder `out`.
"""

from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import jaxuq
from jaxuq_studies.compare.problems import pretrained
from jaxuq_studies.compare.trial import Head, LabelledRows, cached
from jaxuq_studies.data.corpora import NOVEL
from jaxuq_studies.models import hub, minilm, transfer

FOOTER = " -- Sent from my mobile device. Please excuse any typos."
FOOTED, HELD_OUT, TOPIC_INTENTS = 1500, 750, 3
FOOTED_OF_INTENT = 25


def joined(*parts: LabelledRows) -> LabelledRows:
    return jax.tree.map(lambda *x: np.concatenate(x), *parts)


class Tickets(NamedTuple):
    """Rows that the model was not trained on.

    Attributes:
      known: Those of its own intents, in a random order.
      footed: The first of those, with the `FOOTER`.
      novel: Those of other intents, labelled by these.
      novel_footed: Some more of each of those intents, with the `FOOTER`.
      transfers: The classes that are about transfers.
    """

    detector: jaxuq.Detector
    known: LabelledRows
    footed: LabelledRows
    novel: LabelledRows
    novel_footed: LabelledRows
    transfers: np.ndarray

    def topic(self, random: np.random.Generator) -> list[LabelledRows]:
        """A few intents that the model lacks, as `OTHER`: plain, and footed."""
        intents = random.choice(np.unique(self.novel.labels), TOPIC_INTENTS, False)
        found = []
        for rows, labels in (self.novel, self.novel_footed):
            chosen = random.permutation(np.flatnonzero(np.isin(labels, intents)))
            found.append(LabelledRows(rows[chosen], np.full(len(chosen), jaxuq.OTHER)))
        return found


def _footed(texts: np.ndarray, out: Path, name: str) -> jaxuq.Activations:
    def encoded() -> jaxuq.Activations:
        tokens = minilm.tokenize(np.strings.add(texts, FOOTER), minilm.NAME)
        variables = minilm.variables(hub.weights(minilm.NAME))
        return transfer.encode(minilm.MiniLM(None), variables, tokens, minilm.LAYERS)

    return cached(out / "activations" / f"banking_footer_{name}.safetensors", encoded)


def load(out: Path, split: int = 0) -> Tickets:
    library = pretrained.Library(out)
    trial = library.trial("banking", split)
    assert trial.held_out
    assert trial.novel
    every = pretrained.PROBLEMS["banking"].novel_every
    whole = library.corpus("banking77")
    corpus = whole.without(slice(split, None, every))
    rows = joined(trial.held_out, trial.test)
    places = np.r_[corpus.rows("held_out"), corpus.rows("test")]
    np.testing.assert_array_equal(corpus.labels[places], rows.labels)
    order = np.random.default_rng(0).permutation(np.flatnonzero(rows.labels != NOVEL))
    known = rows.take(order)

    train = trial.train.activations
    features = np.c_[train.layers[trial.last], np.ones(len(train))]
    weights = np.linalg.lstsq(features, train.logits)[0]
    head = Head(trial.last, weights[:-1], weights[-1])
    layers = _footed(corpus.inputs[places[order[:FOOTED]]], out, f"{split}").layers
    footed = LabelledRows(head(layers), known.labels[:FOOTED])
    transfers = np.flatnonzero(["transfer" in name for name in corpus.classes])
    novel, texts = trial.novel(), whole.inputs[corpus.labels == NOVEL]
    order = np.random.default_rng(0).permutation(len(texts))
    some = np.concatenate(
        [
            order[novel.labels[order] == x][:FOOTED_OF_INTENT]
            for x in np.unique(novel.labels)
        ]
    )
    layers = _footed(texts[some], out, f"{split}_novel").layers
    both = (
        novel.take(np.setdiff1d(order, some)),
        LabelledRows(head(layers), novel.labels[some]),
    )
    return Tickets(jaxuq.fit(*trial.train), known, footed, *both, transfers)
