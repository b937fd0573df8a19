"""The output layer's weights, recovered from features and logits."""

import numpy as np
from scipy import linalg

from jaxuq._core import outputs
from jaxuq._core.types import Array


def recover(features: Array, logits: Array) -> tuple[np.ndarray, np.ndarray]:
    """Least-squares weights `[width, classes]` and biases, in float64.

    Each class is fitted on the rows that do not mask it. One that all mask gets zeros.
    """
    features, logits = np.asarray(features, np.float64), np.asarray(logits, np.float64)
    weights = np.zeros((features.shape[1], logits.shape[1]))
    bias = np.zeros(logits.shape[1])
    groups: dict[bytes, list[int]] = {}
    visible = ~outputs.masked(logits)
    for k in np.flatnonzero(visible.any(0)):
        groups.setdefault(visible[:, k].tobytes(), []).append(int(k))
    for classes in groups.values():
        rows = visible[:, classes[0]]
        x, y = features[rows], logits[rows][:, classes]
        mean = x.mean(0)
        x -= mean
        weights[:, classes] = linalg.pinvh(x.T @ x) @ (x.T @ (y - y.mean(0)))
        bias[classes] = y.mean(0) - mean @ weights[:, classes]
    return weights, bias
