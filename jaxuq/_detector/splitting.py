"""A calibrated detector from one set of rows."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from jaxuq._core.checks import OTHER
from jaxuq._core.groups import Groups
from jaxuq._core.own_spread import Quantiles
from jaxuq._core.sharding import check_on_host
from jaxuq._core.types import Activations, Array, FewRowsWarning
from jaxuq._data.labels import with_missing
from jaxuq._detector.calibration import split
from jaxuq._detector.calibration.chain import calibrate
from jaxuq._detector.calibration.request import requested
from jaxuq._detector.detector import Detector
from jaxuq._detector.fitting import fit
from jaxuq._methods import Method
from jaxuq._methods.defaults import method_for


def _others(labels: Array, shape: tuple[int, ...]) -> np.ndarray:
    """Which of the positions of this `shape` are marked `OTHER`."""
    marked = with_missing(labels)[0] == OTHER
    if marked.shape[: len(shape)] != shape:  # `fit` names the fault.
        return np.zeros(shape, bool)
    return np.asarray(marked.any(tuple(range(len(shape), marked.ndim))))


def fit_and_calibrate(
    activations: Activations,
    labels: Array | None,
    method: Method | None = None,
    *,
    keep: float | None = None,
    per_class: bool = False,
    groups: Groups = None,
    scale: Array | None = None,
    quantiles: Quantiles = None,
    max_error: float | None = None,
    confidence: float | None = None,
    amend: bool = False,
) -> Detector:
    """Calls `fit` on a random half of the inputs, and `calibrate` on the others.

    It is for a model whose training set you lack, and which has seen none of these
    rows. Copies of an input, and all its positions, stay on one side, unless it is far
    commoner than the others. The same rows give the same halves in any order. Rows
    marked `OTHER` are all held out. The arguments are those of the two functions.
    """
    check_on_host("fit_and_calibrate", activations, labels, scale, quantiles)
    arguments: dict[str, Any] = {
        "per_class": per_class,
        "groups": groups,
        "labels": labels,
        "scale": scale,
        "quantiles": quantiles,
        "max_error": max_error,
        "confidence": confidence,
        "amend": amend,
    }
    requested(keep, **arguments)  # A fault is named before the fit.
    method = method or method_for(activations, labels)  # A half may be one-hot.
    train, held_out = split.halves(activations, method.output.any_rank)
    if labels is not None and method.output.ignores:
        assert train.mask is not None
        assert held_out.mask is not None
        real = train.mask | held_out.mask
        other = _others(labels, real.shape) & real
        train = dataclasses.replace(train, mask=train.mask & ~other)
        held_out = dataclasses.replace(held_out, mask=held_out.mask | other)
    # The fit's own threshold is about to be replaced.
    with warnings.catch_warnings(action="ignore", category=FewRowsWarning):
        detector = fit(train, labels, method)
    return calibrate(detector, held_out, keep, **arguments)
