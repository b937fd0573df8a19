"""The detectors that the studies know by name, with the settings that they get."""

import dataclasses
import warnings
from typing import Any

import numpy as np

import jaxuq
from jaxuq.extend import CLASSES, Method
from jaxuq_studies.holdout.delta_knn import DeltaKNN
from jaxuq_studies.holdout.max_logit import NormalizedMaxLogit
from jaxuq_studies.holdout.nci import NCI
from jaxuq_studies.holdout.scale import SCALE

_FEWEST_ROWS = 2  # Of a class, below which `rare_classes` applies.


def by_name(last: str) -> dict[str, Method]:
    """The published peers read the `last` hidden layer, and the others all layers."""

    def mahalanobis(**switches: bool) -> Method:
        return jaxuq.Mahalanobis(layers=[last], rare_classes="reject", **switches)

    latent = jaxuq.LatentGaussian(rare_classes="reject")
    return {
        "default": jaxuq.LatentDistances(rare_classes="warn"),
        "subspaces": jaxuq.LatentSubspaces(rare_classes="reject"),
        "neighbors": jaxuq.LatentNeighbors(),
        "latent": latent,
        "softmax": jaxuq.MaxSoftmax(),
        "margin": jaxuq.Margin(),
        "entropy": jaxuq.Entropy(),
        "energy": jaxuq.Energy(),
        "pnorm": NormalizedMaxLogit(),
        "mahalanobis": mahalanobis(),
        "mahalanobis_relative": mahalanobis(relative=True),
        "mahalanobis_normalized": mahalanobis(normalize=True),
        "mahalanobis_relative_normalized": mahalanobis(relative=True, normalize=True),
        "knn": jaxuq.NearestNeighbors(layers=[last]),
        "knn1": jaxuq.NearestNeighbors(1, layers=[last]),
        "knn10": jaxuq.NearestNeighbors(10, layers=[last]),
        "vim": jaxuq.ViM(layers=[last]),
        "nnguide": jaxuq.NNGuide(layers=[last]),
        "fdbd": jaxuq.FDBD(layers=[last]),
        "gen": jaxuq.GEN(),
        "sirc": jaxuq.SIRC(layers=[last]),
        "trust": jaxuq.TrustScore(layers=[last], rare_classes="reject"),
        "delta_knn": DeltaKNN(layers=[last]),
        "scale": SCALE(layers=[last]),
        "nci": NCI(layers=[last]),
        "mixture": jaxuq.GaussianMixture(rare_classes="reject"),
        "combined": jaxuq.Combined([latent, jaxuq.Margin()]),
    }


NAMES = tuple(by_name(""))
OURS = ("default", "subspaces", "neighbors", "combined")  # All others are peers.


def _rejected_classes(
    method: Method, train: jaxuq.Activations, labels: np.ndarray
) -> list[int]:
    """The classes of which `method` has too few rows to accept any prediction."""
    members = method.methods if isinstance(method, jaxuq.Combined) else [method]
    if all(getattr(x, "rare_classes", None) != "reject" for x in members):
        return []
    if not isinstance(method, jaxuq.Mahalanobis | jaxuq.TrustScore):
        labels = labels[np.asarray(CLASSES.correct(train.logits, labels))]
    counts = np.bincount(labels, minlength=CLASSES.width(train.logits.shape[1]))
    return np.flatnonzero(counts < _FEWEST_ROWS).tolist()


def fitted(
    name: str, train: jaxuq.Activations, labels: np.ndarray, last: str, **settings: Any
) -> jaxuq.Detector:
    """The method `name`, fitted to a network that may not have learnt every class."""
    method = dataclasses.replace(by_name(last)[name], **settings)
    detector = jaxuq.fit(train, labels if method.needs_labels else None, method)
    if rare := _rejected_classes(method, train, labels):
        warnings.warn(
            f"The network is almost never right about its classes {rare} (counting "
            f"the trained ones from 0), so {name} rejects every prediction of them.",
            jaxuq.InputWarning,
            stacklevel=1,
        )
    return detector
