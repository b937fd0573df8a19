"""A small classifier whose traffic can drift, and a loop that sends labels back."""

import functools
from typing import NamedTuple

import jax
import numpy as np

import jaxuq
from jaxuq import Activations

CLASSES, BATCH, GOAL = 4, 100, 0.05
_WORLD = np.random.default_rng(3)
_FIRST, _SECOND = _WORLD.normal(size=(12, 48)) / 3, _WORLD.normal(size=(48, 32)) / 5
HARMFUL = 2.5 * np.eye(12)[0] + 3 * np.eye(12)[8]  # It favours class 0.
HARMLESS = 5 * np.eye(12)[8]  # The logits do not read it.


def network(x):
    first = np.logaddexp(0, x @ _FIRST)
    layers = {"a": first, "b": np.tanh(first @ _SECOND / 4)}
    return jax.tree.map(np.float32, Activations(layers, 2.8 * x[:, :CLASSES]))


def drawn(count, seed, shift=0.0):
    """With no `shift`, the model errs on 6% of them."""
    random = np.random.default_rng([seed, count])
    labels = random.integers(CLASSES, size=count)
    x = 2.8 * np.eye(CLASSES, 12)[labels] + random.normal(size=(count, 12))
    return network(x + shift), labels


def junk(count=BATCH):
    return network(8 * np.random.default_rng(0).normal(size=(count, 12)))


@functools.cache
def fitted():
    return jaxuq.fit(*drawn(3000, 0))


@functools.cache
def calibrated(max_error=GOAL, **options):
    rows, labels = drawn(2000, 1)
    return jaxuq.calibrate(
        fitted(), rows, labels=labels, max_error=max_error, **options
    )


def batches(count, shift=0.0, seed=100):
    return [drawn(BATCH, seed + i, shift) for i in range(count)]


def verdict(detector, rows, **groups):
    return jax.device_get(jaxuq.guard(lambda rows: rows, detector)(rows, **groups))


class Run(NamedTuple):
    """The last detector, and masks `[batches, rows]`."""

    detector: jaxuq.Detector
    accepted: np.ndarray
    wrong: np.ndarray

    def error(self, batches=slice(None)):
        return self.wrong[batches][self.accepted[batches]].mean()


def followed(detector, stream, told=lambda labels: labels, lag=0, **options):
    """Each batch's labels come back as they are `told`, so many batches late."""
    found, waiting = [], []
    for step, (rows, labels) in enumerate(stream):
        answers, _, accepted = verdict(detector, rows)
        found.append((accepted, (answers != labels).reshape(len(rows), -1).any(1)))
        review = jaxuq.review(detector, rows, jax.random.key(step))
        waiting.append((review, told(labels[review.rows])))
        if len(waiting) > lag:
            detector = jaxuq.update(detector, *waiting.pop(0), **options)
    return Run(detector, *map(np.array, zip(*found, strict=True)))
