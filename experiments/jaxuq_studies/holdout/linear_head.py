"""The output layer's weights, for the peers that read them. Detectors see no model."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from jaxuq import InputError
from jaxuq.extend import Sample
from jaxuq_studies.annotations import Array

_MASKED = -1e8  # A logit below it rules its class out.
_ROUNDING = 1e-10  # A direction with less than this share of the most variance is flat.


class LinearHead(NamedTuple):
    mean: Array  # [width], of the training rows
    kernel: Array  # [width, classes]
    bias: Array  # [classes]


def recover(sample: Sample) -> dict[str, LinearHead]:
    """For each layer, the least-squares map from it to the logits.

    That is exact for the layer that feeds them, but for directions in which no
    training row varies.
    """
    logits = np.asarray(sample.activations.logits, float)
    if logits.min() < _MASKED:
        raise InputError(
            "The output layer's weights cannot be told from masked logits. Give the "
            "logits before the mask."
        )

    def head(layer: Array) -> LinearHead:
        mean = np.average(layer, 0, sample.weights.astype(float))
        centred = layer - mean
        usual = np.average(logits, 0, sample.weights)
        inverse = linalg.pinvh(centred.T @ centred, rtol=_ROUNDING)
        kernel = inverse @ (centred.T @ (logits - usual))
        parts = mean, kernel, usual - mean @ kernel
        return LinearHead._make(x.astype(np.float32) for x in parts)

    return {name: head(x) for name, x in sample.activations.layers.items()}
