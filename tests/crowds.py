"""A network on four known classes, and two new ones that lie among them."""

import functools

import jax
import numpy as np

import jaxuq
from jaxuq import Activations

KNOWN, NEW, OTHER = 4, 4, 5
DEFAULTS = "classifier", "embeddings", "regressor"
_WORLD = np.random.default_rng(7)
_MEANS = 5 * np.eye(KNOWN, 12)
_MEANS = np.vstack([_MEANS, _MEANS[:2] + 4 * np.eye(2, 12, 6)])
_SPREADS = np.array([1, 1, 1, 1, 0.6, 0.6])
_FIRST, _SECOND = _WORLD.normal(size=(12, 48)) / 3, _WORLD.normal(size=(48, 32)) / 5


def of_classes(labels, seed, kind="classifier", offset=0):
    """Activations of these classes, and what `fit` takes as their labels.

    An `offset` changes no answer.
    """
    random, labels = np.random.default_rng(seed), np.asarray(labels)
    x = _MEANS[labels] + _SPREADS[labels, None] * random.normal(size=(len(labels), 12))
    x[:, -1] += offset
    first = np.logaddexp(0, x @ _FIRST)
    layers = jax.tree.map(np.float32, {"a": first, "b": np.tanh(first @ _SECOND / 4)})
    if kind == "embeddings":
        return Activations(layers), None
    if kind == "regressor":
        predictions = np.float32(x[:, :1] - x[:, 2:3])
        noise = 0.3 * random.normal(size=predictions.shape)
        return Activations(layers, predictions), predictions + noise
    return Activations(layers, np.float32(2 * x[:, :KNOWN])), labels


def familiar(count, seed, kind="classifier", mix=None):
    labels = np.random.default_rng([seed, 1]).choice(KNOWN, count, p=mix)
    return of_classes(labels, seed, kind)


def traffic(count, seed, kind="classifier", new=((NEW, 0.05),)):
    """Rows with these shares of new classes, and every row's class."""
    mix = np.zeros(len(_MEANS))
    mix[:KNOWN] = (1 - sum(share for _, share in new)) / KNOWN
    for label, share in new:
        mix[label] = share
    labels = np.random.default_rng([seed, 1]).choice(len(mix), count, p=mix)
    return of_classes(labels, seed, kind)[0], labels


@functools.cache
def fitted(kind="classifier"):
    method = jaxuq.LatentRegression() if kind == "regressor" else None
    return jaxuq.fit(*familiar(3000, 0, kind), method)


@functools.cache
def adapted(kind="classifier"):
    held_out, labels = familiar(2000, 1, kind)
    return jaxuq.adapt(fitted(kind), traffic(2000, 2, kind)[0], held_out, labels=labels)


def joined(*parts):
    return jax.tree.map(lambda *x: np.concatenate(x), *parts)
