"""Whether rows come from the model that a detector was fitted on."""

import jax
import numpy as np

from jaxuq._core import checks
from jaxuq._core.sharding import to_host
from jaxuq._core.types import Activations, InputError, fingerprint_of
from jaxuq._data import sampled
from jaxuq._data.origin import axes, head, weights
from jaxuq._detector import path
from jaxuq._detector.detector import Detector
from jaxuq._detector.scoring import judge

MODEL_CHANGED = (
    "The model has changed since the detector was fitted: these rows, or some of "
    "them, come from other weights. Fit again, on this model's training rows."
)
_FEWEST_ROWS, _HEAD_ROWS = 8, 1024
_FAR_MISFIT, _LEAST_SHARE = 2, 0.03  # A minority of the rows must misfit this plainly.
_UNRELATED, _DISTANT = 0.15, 0.5  # Of `axes.alignment`
_MOST_ACCEPTED = 0.1  # Of distant rows, by the fit's own threshold


def _some(rows: path.Rows, most: int) -> path.Rows:
    """Real rows from all over the batch, on the host, in float32."""
    real = np.arange(len(rows.logits))
    real = real if rows.mask is None else real[to_host(rows.mask) != 0]
    if len(real) > most:
        real = np.random.default_rng(0).choice(real, most, replace=False)
    arrays = rows.layers, rows.logits
    layers, logits = jax.tree.map(lambda x: checks.as_float32(to_host(x)[real]), arrays)
    return path.Rows(layers, logits, None)


def _has_other_head(detector: Detector, rows: path.Rows) -> bool:
    training, output = detector._training, detector.method.output
    if training is None or not training.heads:
        return False
    rows = _some(rows, _HEAD_ROWS)
    if len(rows.logits) < _FEWEST_ROWS:
        return False
    [(name, fitted)] = jax.tree.map(to_host, training.heads).items()
    columns = rows.logits.shape[1]
    with np.errstate(all="ignore"):
        probabilities, logs, _ = output.forms(rows.logits).T
        were_probabilities = bool(to_host(training.forms)[0]) and columns > 1
        y = np.asarray(output.canonical(rows.logits))[:, fitted.columns]
        y = sampled.on_head_scale(output, y, were_probabilities)
        least_size = float(were_probabilities or logs.mean() > 0.5)
        found = head.misfits(fitted, rows.layers[name], y, output.shifts, least_size)
    # Outputs in another form get a warning of their own.
    found = found[probabilities == were_probabilities]
    found = np.unique(found[np.isfinite(found)])
    if len(found) < _FEWEST_ROWS:
        return False
    far = np.count_nonzero(found > _FAR_MISFIT)
    return bool(
        np.median(found) > 1 or far >= max(_FEWEST_ROWS, _LEAST_SHARE * len(found))
    )


def _has_other_weights(detector: Detector, activations: Activations) -> bool:
    fitted = detector._training and detector._training.weights
    return weights.differ(fitted, fingerprint_of(activations))


def check_weights(detector: Detector, activations: Activations) -> None:
    """Refuses rows that `capture` computed with other weights than the fit's."""
    if _has_other_weights(detector, activations):
        raise InputError(MODEL_CHANGED)


def model_changed(detector: Detector, activations: Activations) -> bool:
    """Whether some rows come from other weights. False where that cannot be told.

    It runs on the host. It needs rows from `capture`, here and in the fit, or a fit
    that found the model's head among its layers.
    """
    if _has_other_weights(detector, activations):
        return True
    if detector._training is None or not detector._training.heads:
        return False
    return _has_other_head(detector, path.admit(detector, activations)[0])


def _accepted(detector: Detector, rows: path.Rows) -> jax.Array:
    return judge(detector, rows).verdict.accepted


def check_described(detector: Detector, rows: path.Rows) -> None:
    """Refuses held-out rows that this uncalibrated detector's fit does not describe."""
    training, method = detector._training, detector.method
    if training is None or len(rows.logits) < _FEWEST_ROWS:
        return
    if _has_other_head(detector, rows):
        raise InputError(MODEL_CHANGED)
    if not (training.axes and method.needs_layers):
        return
    some, fitted = _some(rows, axes.ROWS), jax.tree.map(to_host, training.axes)
    alignments = {k: axes.alignment(x, some.layers[k]) for k, x in fitted.items()}
    name = min(alignments, key=alignments.__getitem__)
    refused = alignments[name] < (_DISTANT if method.bounded else _UNRELATED)
    if refused and method.bounded:  # Its own threshold knows rare kinds of row too.
        accepted = to_host(path.answer(_accepted, detector, rows))
        refused = accepted.mean() < _MOST_ACCEPTED
    if refused:
        raise InputError(
            f"The fit does not describe these rows: in layer {name!r} they lie in "
            "other directions than the training rows did. The model has changed, or "
            "the inputs are of another kind. Fit again, on rows like these."
        )
