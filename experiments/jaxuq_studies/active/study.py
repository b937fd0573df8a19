"""Active learning: rounds of training on the labels so far, and buying more."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax

import jaxuq
from jaxuq import InputError
from jaxuq_studies.annotations import PyTree
from jaxuq_studies.data.datasets import Dataset, Split, hold_out
from jaxuq_studies.models import small_sets
from jaxuq_studies.models.model import MLP, activations

STARTS = ("all", "missing")
_FIRST = 5  # Labels for each class at the start.
_FEWEST_CLASSES = 3
_RARE = 0.01
_STEP_BELOW = {200: 25, 1000: 50}  # Labels a round, by the labels so far. Then 200.


class Settings(NamedTuple):
    pool: int = 20_000
    budget: int = 2000
    steps: int = 400
    passes: int = 25


class Round(NamedTuple):
    """What a strategy may see: the network, the labelled rows and the other images."""

    model: MLP
    params: PyTree
    labelled: Split
    images: np.ndarray
    free: np.ndarray  # The indices of the images that have no label yet.
    key: jax.Array
    passes: int

    def pool(self) -> jaxuq.Activations:
        every = activations(self.model, self.params, self.images)
        return jax.device_get(every)[self.free]


def _random(now: Round, k: int) -> np.ndarray:
    return np.arange(k)  # The pool is shuffled.


def _margin(now: Round, k: int) -> np.ndarray:
    ranked = np.sort(jax.nn.softmax(now.pool().logits), 1)
    return np.argsort(ranked[:, -1] - ranked[:, -2], kind="stable")[:k]


@jax.jit
def _information(logits: jax.Array) -> jax.Array:
    """BALD: how much a label would tell about the weights (Gal et al., 2017)."""
    chances = jax.nn.softmax(logits)
    entropy = jax.scipy.special.entr
    return entropy(chances.mean(0)).sum(-1) - entropy(chances).sum(-1).mean(0)


def _mc_dropout(now: Round, k: int) -> np.ndarray:
    draws = small_sets.thinned(now.model, now.params, now.images, now.key, now.passes)
    return np.argsort(-np.asarray(_information(draws))[now.free], kind="stable")[:k]


def _select(method: jaxuq.extend.Method, now: Round, k: int) -> np.ndarray:
    rows = activations(now.model, now.params, now.labelled.images)
    # The labels are few, and `select` has no use for the threshold that rests on them.
    with warnings.catch_warnings(action="ignore", category=jaxuq.InputWarning):
        detector = jaxuq.fit(rows, now.labelled.labels, method)
    return jaxuq.select(detector, now.pool(), k)


_SUBSPACES = jaxuq.LatentSubspaces(patches=1, rare_classes="reject")
STRATEGIES: dict[str, Callable[[Round, int], np.ndarray]] = {
    "random": _random,
    "margin": _margin,
    "mc_dropout": _mc_dropout,
    "select": functools.partial(_select, jaxuq.Combined([_SUBSPACES, jaxuq.Margin()])),
    # With no latent score, to show what the diversity alone is worth.
    "select_margin": functools.partial(_select, jaxuq.Margin()),
}


class Task(NamedTuple):
    """A shuffled pool, the rows labelled at the start, and the class left out or -1."""

    start: str
    seed: int
    pool: Split
    first: np.ndarray
    missing: int
    test: Split
    classes: list[int]


def task(dataset: Dataset, start: str, seed: int, settings: Settings) -> Task:
    """Seeds 0 to 4 leave out the second class, the fourth, and so on."""
    (images, labels), test, classes = hold_out(dataset, [])
    if len(classes) - (start == "missing") < _FEWEST_CLASSES:
        raise InputError(
            f"The first labels must span {_FEWEST_CLASSES} classes, and with "
            f"--starts={start} this data set's {len(classes)} are too few."
        )
    missing = (2 * seed + 1) % len(classes) if start == "missing" else -1
    random = np.random.default_rng(seed)
    order = random.permutation(len(labels))
    rare = order[labels[order] == missing][: max(round(_RARE * settings.pool), 1)]
    common = order[labels[order] != missing][: settings.pool - len(rare)]
    rows = random.permutation(np.concatenate([rare, common]))
    present = (k for k in range(len(classes)) if k != missing)
    first = np.concatenate(
        [np.flatnonzero(labels[rows] == k)[:_FIRST] for k in present]
    )
    if not len(first) < settings.budget <= len(rows) == settings.pool:
        raise InputError(
            f"--budget={settings.budget} must be above the {len(first)} first labels "
            f"and at most --pool={settings.pool}, for which the data set has "
            f"{len(rows)} rows."
        )
    pool = Split(images[rows], labels[rows])
    return Task(start, seed, pool, first, missing, test, classes.tolist())


def run(task: Task, strategy: str, settings: Settings) -> Iterator[dict[str, object]]:
    """A row for each round. Every round trains a new network."""
    model = MLP(2, 128, len(task.classes), rate=0.25)
    loss = optax.softmax_cross_entropy_with_integer_labels
    schedule = small_sets.Schedule(loss, settings.steps, 64, 6e-3)
    (images, labels), bought = task.pool, task.first
    while True:
        key = jax.random.fold_in(jax.random.key(task.seed), len(bought))
        train_key, choice_key = jax.random.split(key)
        labelled = Split(images[bought], labels[bought])
        params = small_sets.train(
            model, schedule, train_key, *labelled, settings.budget
        )
        predicted = activations(model, params, task.test.images).logits.argmax(1)
        found = np.flatnonzero(labelled.labels == task.missing)
        yield {
            "start": task.start,
            "seed": task.seed,
            "missing": task.classes[task.missing] if task.missing >= 0 else None,
            "method": strategy,
            "labels": len(bought),
            "accuracy": np.mean(np.asarray(predicted) == task.test.labels),
            "found": len(found),
            "first_found": found[0] + 1 - len(task.first) if len(found) else None,
        }
        if len(bought) == settings.budget:
            return
        step = next((n for top, n in _STEP_BELOW.items() if len(bought) < top), 200)
        k = min(step - len(bought) % step, settings.budget - len(bought))
        free = np.setdiff1d(np.arange(len(labels)), bought)
        now = Round(model, params, labelled, images, free, choice_key, settings.passes)
        bought = np.concatenate([bought, free[STRATEGIES[strategy](now, k)]])
