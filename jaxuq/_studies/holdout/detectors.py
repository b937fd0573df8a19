"""The detectors that the studies know by name, with the settings that they get."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from jaxuq import _methods as methods
from jaxuq._core.types import Activations
from jaxuq._detector.detector import Detector
from jaxuq._detector.fitting import default_method, fit


def by_name(last: str) -> dict[str, methods.Method]:
    """The published peers read the `last` hidden layer, and the others all layers."""

    def mahalanobis(**switches: bool) -> methods.Method:
        return methods.Mahalanobis(layers=[last], rare_classes="reject", **switches)

    latent = methods.LatentGaussian(rare_classes="reject")
    return {
        "default": default_method(labelled=True, classes=2),
        "subspaces": methods.LatentSubspaces(rare_classes="reject"),
        "neighbors": default_method(labelled=False, classes=2),
        "latent": latent,
        "softmax": methods.MaxSoftmax(),
        "margin": methods.Margin(),
        "entropy": methods.Entropy(),
        "energy": methods.Energy(),
        "mahalanobis": mahalanobis(),
        "mahalanobis_relative": mahalanobis(relative=True),
        "mahalanobis_normalized": mahalanobis(normalize=True),
        "mahalanobis_relative_normalized": mahalanobis(relative=True, normalize=True),
        "knn": methods.NearestNeighbors(layers=[last]),
        "knn1": methods.NearestNeighbors(1, layers=[last]),
        "vim": methods.ViM(layers=[last]),
        "nnguide": methods.NNGuide(layers=[last]),
        "fdbd": methods.FDBD(layers=[last]),
        "gen": methods.GEN(),
        "sirc": methods.SIRC(layers=[last]),
        "trust": methods.TrustScore(layers=[last], rare_classes="reject"),
        "mixture": methods.GaussianMixture(rare_classes="reject"),
        "combined": methods.Combined([latent, methods.Margin()]),
    }


NAMES = tuple(by_name(""))
OURS = ("default", "subspaces", "neighbors", "combined")  # All others are peers.


def fitted(
    name: str, train: Activations, labels: np.ndarray, last: str, **settings: Any
) -> Detector:
    """The method `name`, fitted to a network that may not have learnt every class."""
    method = dataclasses.replace(by_name(last)[name], **settings)
    detector = fit(train, labels if method.needs_labels else None, method)
    if rare := detector.method.rejected_classes(detector._state):
        warnings.warn(
            f"The network is almost never right about its classes {rare} (counting "
            f"the trained ones from 0), so {name} rejects every prediction of them.",
            stacklevel=1,
        )
    return detector
