"""What a classifier's held-out labels add: weights, probabilities and label sets."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxuq._core import checks
from jaxuq._core.sharding import to_host
from jaxuq._core.types import Activations, PyTree
from jaxuq._detector import path, probabilities, thresholds
from jaxuq._detector.assessment import answers, class_scores
from jaxuq._detector.detector import Calibration, ClassCalibration, Detector, replaced
from jaxuq._detector.path import Rows
from jaxuq._detector.scoring import Evaluation, judge
from jaxuq._numerics import conformal

_FEWEST_TUNING_ROWS = 30
_SLACK = 16  # Times the fewest rows for a goal, as errors or small classes need more.


def _tuning_rows(count: int, goal: dict[str, float], groups: int) -> np.ndarray:
    """A mask of up to half of the rows, as many as the goal can spare.

    It depends on the count alone, so the other rows remain independent draws.
    """
    slack = 1 if "keep" in goal and groups == 1 else _SLACK
    spare = min(
        count - slack * groups * thresholds.fewest_rows(goal, groups), count // 2
    )
    size = spare if spare >= _FEWEST_TUNING_ROWS else 0
    return np.random.default_rng(0).permutation(count) < size


def _judged(
    detector: Detector, rows: Rows, are_probabilities: bool
) -> tuple[Evaluation, jax.Array]:
    """The evaluation, and the log-probabilities of the classes."""
    found = judge(detector, rows)
    return found, class_scores(detector, found, rows, np.array([are_probabilities]))


def _learn(
    detector: Detector, rows: Rows, labels: np.ndarray, used: np.ndarray
) -> dict[str, PyTree] | None:
    method = detector.method
    if not method.writes("learn") or not used.any():
        return None
    rows = jax.tree.map(lambda x: checks.as_float32(to_host(x)[used]), rows)
    held_out = Activations(rows.layers, method.output.canonical(rows.logits))
    with jax.set_mesh(None):
        return dict(method.learn(detector._state, held_out, labels[used])) or None


def calibrate_with_labels(
    detector: Detector,
    held_out: Rows,
    labels: np.ndarray,
    goal: dict[str, float],
    groups: int,
    are_probabilities: bool,
) -> Calibration:
    """Tunes on some rows, and sets whatever has a guarantee on the others."""

    def judged(detector: Detector) -> tuple[Any, Any]:
        found = path.answer(_judged, detector, held_out, are_probabilities)
        return jax.tree.map(to_host, found)

    tuning = _tuning_rows(len(labels), goal, groups)
    found, logs = judged(detector)
    if learned := _learn(detector, held_out, labels, tuning & found.valid):
        state = replaced(detector._state, learned)
        detector = dataclasses.replace(detector, _state=state)
        found, logs = judged(detector)

    predicted = np.asarray(answers(detector, found))
    rows = ~tuning if learned else np.ones(len(labels), bool)
    besides = f" besides the {tuning.sum()} that tune the weights" * bool(learned)
    kept = jax.tree.map(lambda x: x[rows], found)
    calibration = thresholds.for_groups(
        detector, kept, (predicted != labels)[rows], goal, groups, besides
    )

    valid, labels = found.valid, labels.astype(np.int32)
    errors = found.raw("errors")
    scaling = probabilities.fit(logs, predicted, errors, labels, valid)
    inverse = probabilities.fit_temperature(logs, labels, tuning & valid)
    true = probabilities.of_labels(logs, inverse, labels)
    # An invalid row's set has every class, so it is covered at any threshold.
    true = np.where(valid, np.asarray(true), 0)[~tuning]
    by_prediction, by_label = (
        conformal.ranked(true, group[~tuning] * (groups > 1), groups, _lowered_logs)
        for group in (predicted, labels)
    )
    softmax = np.array([are_probabilities])
    labelled = ClassCalibration(softmax, scaling, inverse, by_prediction, by_label)
    return dataclasses.replace(calibration, learned=learned, labelled=labelled)


def _lowered_logs(logs: np.ndarray) -> np.ndarray:
    """Log-probabilities, less a margin for rounding."""
    return (logs * (1 + 1e-4) - 1e-6).astype(np.float32)
