"""Streams whose inputs drift, each with a model that was trained before it began."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd

import jaxuq
from jaxuq import Activations, InputError
from jaxuq_studies.compare.problems import pretrained
from jaxuq_studies.compare.trial import LabelledRows
from jaxuq_studies.data import corpora, text_tables
from jaxuq_studies.models import small_sets

SPOKEN_DIGITS = Path(__file__).parents[1] / "data" / "spoken_digits" / "clips.npz"
LAST = "logits:input"
_MOST_ROWS = 6000
_FIRST_SPEAKERS = 3
_TOPIC_SHARE = 0.15  # Of the traffic, once the topic has come
_STEPS, _BATCH, _RATE = 1500, 64, 2e-3


class Stream(NamedTuple):
    """A model's activations before its deployment, and then in the order of time.

    Attributes:
      last: The name of the layer that the logits are computed from.
      max_error: A classifier's goal.
      batch: The rows that pass before labels come back.
    """

    train: LabelledRows
    held_out: LabelledRows
    traffic: LabelledRows
    last: str
    max_error: float | None
    batch: int = 50


class Table(NamedTuple):
    """A CSV in the order of time: its target, and the rows before the deployment."""

    target: str
    before: int
    max_error: float | None


TABLES = {
    "electricity": Table("class", 8000, 0.1),
    "weather": Table("target", 4000, 0.1),
}


class Perceptron(nn.Module):
    """Two ReLU layers of 128."""

    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array, key: jax.Array | None = None) -> Activations:
        for _ in range(2):
            x = nn.relu(nn.Dense(128)(x))
        return Activations({}, nn.Dense(self.outputs)(x))


def deployed(
    x: np.ndarray,
    y: np.ndarray,
    before: int,
    max_error: float | None,
    seed: int,
) -> Stream:
    """Trains on two thirds of the first rows, at random, and holds out the others.

    With no `max_error`, the model is a regressor.
    """
    order = np.random.default_rng(seed).permutation(before)
    train, held_out = np.split(order, [2 * before // 3])
    spread = x[train].std(0)
    x = ((x - x[train].mean(0)) / np.where(spread > 0, spread, 1)).astype(np.float32)
    if max_error is None:
        y = ((y - y[train].mean(0)) / y[train].std(0)).astype(np.float32)
        model, loss = Perceptron(y.shape[1]), optax.huber_loss
    else:
        model = Perceptron(int(y.max()) + 1)
        loss = optax.softmax_cross_entropy_with_integer_labels
    schedule = small_sets.Schedule(loss, _STEPS, _BATCH, _RATE)
    key = jax.random.key(seed)
    params = small_sets.train(model, schedule, key, x[train], y[train], len(train))
    forward = jaxuq.capture(model, params, call=lambda model, x: model(x).logits)
    end = min(before + _MOST_ROWS, len(x))
    rows = LabelledRows(jax.device_get(forward(x[:end])), y[:end])
    parts = map(rows.take, (train, held_out, np.arange(before, end)))
    return Stream(*parts, LAST, max_error)  # type: ignore[call-arg, arg-type]


def speakers(seed: int, reverse: bool = False) -> Stream:
    """Three speakers are known. The other three then come one by one."""
    clips = jaxuq.load_arrays(SPOKEN_DIGITS)
    who = clips["speakers"].astype(int) * (-1 if reverse else 1)
    order = np.lexsort((np.random.default_rng(seed).random(len(who)), who))
    before = np.isin(who, np.unique(who)[:_FIRST_SPEAKERS]).sum()
    x = clips["spectrograms"].reshape(len(who), -1)
    return deployed(x[order], clips["labels"][order].astype(int), before, 0.05, seed)


def numbers(path: Path, column: str, skip: tuple[str, ...] = ()) -> pd.DataFrame:
    """A CSV that has this `column`, all of whose cells are numbers."""
    cells = text_tables.read(path, column).drop(columns=list(skip), errors="ignore")
    values = cells.apply(text_tables.numbers)
    for row, name in values.isna().stack().loc[lambda bad: bad].index:
        raise InputError(
            f"In {path}, row {row} has {cells.loc[row, name]!r} for {name!r}. Write a "
            "plain number with a decimal point."
        )
    return values


def check_length(path: Path, rows: int, before: int) -> None:
    if rows <= before:
        raise InputError(
            f"{path} has {rows} rows, and {before} come before the deployment. Give "
            "the whole file."
        )


def table(name: str, path: Path) -> Callable[[int], Stream]:
    """Reads one of the `TABLES`, and gives its stream for each seed."""
    target, before, max_error = TABLES[name]
    rows = numbers(path, target)
    check_length(path, len(rows), before)
    _, y = np.unique(rows.pop(target), return_inverse=True)
    return functools.partial(deployed, rows.to_numpy(), y, before, max_error)


def banking(library: pretrained.Library, seed: int) -> Stream:
    """BANKING77 under a frozen MiniLM. After a third of the traffic, a topic is new.

    The topic is three intents that the model lacks, whose label is `jaxuq.OTHER`.
    """
    split = seed % len(pretrained.PROBLEMS["banking"].splits)
    trial, random = library.trial("banking", split), np.random.default_rng(seed)
    assert trial.held_out
    assert trial.novel
    known, novel = trial.test.take(trial.test.known), trial.novel()
    topic = random.choice(np.unique(novel.labels), 3, replace=False)
    count, start = len(known.labels), len(known.labels) // 3
    wanted = round(_TOPIC_SHARE / (1 - _TOPIC_SHARE) * (count - start))
    novel = novel.take(random.permutation(np.flatnonzero(np.isin(novel.labels, topic))))
    novel = novel.take(np.arange(min(wanted, len(novel.labels))))
    novel = novel._replace(labels=np.full_like(novel.labels, corpora.NOVEL))
    both = jax.tree.map(lambda *x: np.concatenate(x), known, novel)
    times = np.r_[
        random.permutation(count), random.uniform(start, count, len(novel.labels))
    ]
    traffic = both.take(np.argsort(times))
    traffic = traffic._replace(
        labels=np.where(traffic.known, traffic.labels, jaxuq.OTHER)
    )
    return Stream(trial.train, trial.held_out, traffic, trial.last, 0.05)
