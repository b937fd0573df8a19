"""Every combination of `calibrate`'s options keeps its promises, or is refused by name.

Each combination draws its own held-out rows, and is measured on many new ones.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import numpy as np
import pytest
from scipy import stats

import jaxuq
from jaxuq import Activations, InputError

KNOWN, RARE, NEW = 4, 3, 4
HELD_OUT, TESTED, MAX_ERROR, COVERAGE = 8192, 32768, 0.06, 0.9
MEANS = np.vstack([5 * np.eye(KNOWN, 12), 5 * np.eye(1, 12) + 6 * np.eye(1, 12, 7)])
WORLD = np.random.default_rng(7)
FIRST, SECOND = WORLD.normal(size=(12, 24)) / 3, WORLD.normal(size=(24, 16)) / 20
METHODS = {
    "classes": None,
    "multi-label": jaxuq.LatentMultiLabel(landmarks=128),
    "regression": jaxuq.LatentRegression(rows=1024),
    "embeddings": jaxuq.LatentNeighbors(rows=1024),
    "marked": jaxuq.Probe(),
}
HAS_CLASSES = "classes", "multi-label"


class Options(NamedTuple):
    kind: str
    goal: str
    groups: bool
    per_class: bool
    labels: str
    rare: bool
    adapt: bool

    def __str__(self):
        flags = (name for name, value in self._asdict().items() if value is True)
        return "-".join([self.kind, self.goal, f"{self.labels}_labels", *flags])


class Draw(NamedTuple):
    rows: Activations
    labels: np.ndarray | None
    classes: np.ndarray
    groups: np.ndarray
    right: np.ndarray | None


def activations(kind, x, noise):
    first = np.logaddexp(0, x @ FIRST)
    layers = {"a": np.float32(first), "b": np.float32(np.tanh(first @ SECOND))}
    outputs = {
        "multi-label": 2 * (x[:, [1, 2, 3, 4]] + noise / 2 - [2.5, 2.5, 2.5, 1.5]),
        "regression": x[:, :1] - x[:, 2:3],
    }.get(kind, 2 * (x[:, :KNOWN] + noise))
    return Activations(layers, None if kind == "embeddings" else np.float32(outputs))


def draw(kind, rare, count, seed, new=0.0):
    """Group 1 is more varied than group 0, and so is the rare class than the others."""
    random = np.random.default_rng(seed)
    mix = np.array([1, 1, 1, 0.06 if rare else 1])
    classes = random.choice(KNOWN + 1, count, p=[*(1 - new) * mix / mix.sum(), new])
    groups = np.arange(count) % 2
    spread = (1 + 0.15 * groups) * np.array([1, 1, 1, 1 + 0.2 * rare, 0.5])[classes]
    x = MEANS[classes] + spread[:, None] * random.normal(size=(count, 12))
    rows = activations(kind, x, 0.7 * random.normal(size=(count, KNOWN)))
    if kind == "embeddings":
        return Draw(rows, None, classes, groups, None)
    if kind == "regression":
        targets = rows.logits + (1 + groups[:, None]) * random.normal(size=(count, 1))
        return Draw(rows, targets, classes, groups, None)
    if kind == "multi-label":
        tags = np.c_[classes[:, None] == [1, 2, 3], x[:, 4] > 1.5].astype(int)
        return Draw(rows, tags, classes, groups, ((rows.logits > 0) == tags).all(1))
    right = rows.logits.argmax(1) == classes
    return Draw(
        rows, right * 1 if kind == "marked" else classes, classes, groups, right
    )


def junk(kind):
    random = np.random.default_rng(1)
    x = np.r_[random.normal(0, 12, (256, 12)), random.uniform(0, 30, (256, 12))]
    return activations(kind, x, 0)


@functools.cache
def new_rows(kind, rare):
    return draw(kind, rare, TESTED, 1)


@functools.cache
def fitted(kind, rare):
    train = draw(kind, rare, 6000, 0)
    return jaxuq.fit(train.rows, train.labels, METHODS[kind])


@functools.cache
def searched(kind, rare):
    """Held-out rows, and the clusters that half of them find in some traffic."""
    held_out, traffic = draw(kind, rare, HELD_OUT, 2), draw(kind, rare, 2048, 3, 0.1)
    return held_out, jaxuq.discover(fitted(kind, rare), traffic.rows, held_out.rows)


def calibrated(options, seed):
    kind, rare = options.kind, options.rare
    held_out = draw(kind, rare, HELD_OUT, seed)
    if options.adapt:
        held_out, clusters = searched(kind, rare)
    labels = held_out.classes if kind == "embeddings" else held_out.labels
    if options.labels == "partial":
        labels = labels.copy()
        missing = np.random.default_rng(seed).permutation(HELD_OUT)[: HELD_OUT // 4]
        labels[missing] = np.nan if kind == "regression" else -100
    arrays = {
        "labels": None if options.labels == "no" else labels,
        "groups": held_out.groups if options.groups else None,
    }
    goal = {"keep": 0.95} if options.goal == "keep" else {"max_error": bound(kind)}
    detector = jaxuq.calibrate(
        fitted(kind, rare), held_out.rows, per_class=options.per_class, **goal, **arrays
    )
    if options.adapt:  # It is told nothing of the goal.
        return jaxuq.adapt(detector, [], held_out.rows, clusters, **arrays)
    return detector


def bound(kind):
    return 0.2 if kind == "multi-label" else MAX_ERROR


def refusal(options):
    """The name that the message must have, if the combination is refused."""
    if options.adapt and options.kind == "marked":
        return "Probe has no novelty score"
    if options.goal == "max_error" and options.labels == "no":
        return "`max_error`"
    if options.per_class and options.kind != "classes":
        return "`per_class`"
    if options.goal == "max_error" and options.kind == "regression":
        return "`max_error`"
    if options.labels != "no" and options.kind == "embeddings":
        return "leave the labels out"
    return None


EVERY = [
    Options(*values)
    for values in itertools.product(
        METHODS,
        ["keep", "max_error"],
        *[[False, True]] * 2,
        ["whole", "partial", "no"],
        *[[False, True]] * 2,
    )
]
USUAL = [
    Options("classes", "keep", True, False, "partial", True, True),
    Options("classes", "max_error", True, False, "partial", True, True),
    Options("classes", "max_error", False, False, "whole", True, False),
    Options("classes", "keep", True, True, "no", True, False),
    Options("multi-label", "max_error", True, False, "partial", True, False),
    Options("regression", "keep", True, False, "partial", False, False),
    Options("marked", "max_error", False, False, "whole", False, False),
]


def cases(chosen):
    return [
        pytest.param(x, marks=[] if x in USUAL else [pytest.mark.slow], id=str(x))
        for x in chosen
    ]


@pytest.mark.slow
@pytest.mark.parametrize("options", [x for x in EVERY if refusal(x)], ids=str)
def test_it_is_refused_by_name(options):
    with pytest.raises(InputError, match=refusal(options)):
        calibrated(options, 0)


def reaches(hits, share, rows):
    """Whether a quantile of so many held-out `rows` could well give these `hits`."""
    spread = np.sqrt(share * (1 - share) * (1 / rows + 1 / len(hits)))
    return hits.mean() > share - stats.norm.isf(1e-4) * spread


@jax.jit
def answers(detector, rows, groups):
    """What is accepted and, given labels, the label sets or the intervals."""
    accepted = jaxuq.accept(detector, rows, groups=groups)
    if "labels" not in detector._calibration.request.given:
        return accepted, None
    if isinstance(detector.method, jaxuq.Probe):
        return accepted, None
    is_regressor = isinstance(detector.method, jaxuq.LatentRegression)
    ask = jaxuq.interval if is_regressor else jaxuq.label_set
    return accepted, ask(detector, rows, COVERAGE, groups=groups)


def covered(kind, found, labels):
    if kind == "regression":
        low, high = (x[:TESTED] for x in found)
        return ((low <= labels) & (labels <= high))[:, 0]
    if kind == "multi-label":
        return (found[:TESTED] >= labels).all(1)
    return found[np.arange(TESTED), labels]


@pytest.mark.parametrize("options", cases(x for x in EVERY if not refusal(x)))
def test_it_holds(options, recwarn):
    kind, seed = options.kind, 10 + EVERY.index(options)
    detector, test = calibrated(options, seed), new_rows(kind, options.rare)
    new = draw(kind, options.rare, 512, 4, new=1).rows
    rows = jax.tree.map(lambda *x: np.concatenate(x), test.rows, junk(kind), new)
    groups = np.arange(TESTED + 1024) % 2 if options.groups else None
    accepted, sets = jax.device_get(answers(detector, rows, groups))
    accepted, of_junk, of_new = np.split(accepted, [TESTED, TESTED + 512])

    assert of_junk.mean() < 0.02
    if options.adapt:
        assert of_new.mean() < 0.3
    cell = test.groups * options.groups
    if options.per_class:
        cell = KNOWN * cell + test.rows.logits.argmax(1)
    # A rare class has too few rows for an error bound of its own, and is named.
    too_few = options.rare and options.per_class and options.goal == "max_error"
    assert all(too_few and "as class 3" in str(x.message) for x in recwarn)
    for k in np.unique(cell):
        own = cell == k
        fewest = own.mean() * HELD_OUT * 0.75 * 0.75 / (1 + options.adapt)
        if options.goal == "keep":
            assert reaches(accepted[own], 0.95, fewest)
            assert reaches(~accepted[own], 0.05, fewest)
        elif accepted[own].any():
            assert np.mean(~test.right[own & accepted]) <= bound(kind)
        if sets is not None:
            assert reaches(covered(kind, sets, test.labels)[own], COVERAGE, fewest)
    if options.goal == "max_error":
        assert accepted.mean() > 0.6
    if options.rare and kind in HAS_CLASSES and not (too_few and recwarn):
        assert accepted[(test.classes == RARE) & test.right].mean() > 0.8
