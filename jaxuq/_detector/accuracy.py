"""How traffic differs from the held-out rows, and how accurate the model is on it."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np
from scipy import stats

from jaxuq._core import padding
from jaxuq._core.sharding import check_on_host, to_host
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._detector import assessment, identity, path
from jaxuq._detector.calibration.labels import ClassCalibration
from jaxuq._detector.calibration.profile import Profile
from jaxuq._detector.calibration.record import Calibration
from jaxuq._detector.detector import Detector, check_detector
from jaxuq._detector.margins import lowered
from jaxuq._detector.scoring import LOWEST, judge, readings

_TAILS = np.array([0.02, 0.05, 0.1, 0.25, 0.5, 0.8])  # Of each held-out score
_FALSE_ALARM = 0.01
# Chosen on the development rows and shifts of `jaxuq compare`.
_OUTLYING, _OUTLIERS_PRIOR = 1, 0.03  # An index into `_TAILS`; a share of the rows
_BREADTH_GAIN = 2.5
_STANDARD_ERRORS, _SHIFT_DOUBT, _DISAGREEMENT_DOUBT = 1.6, 0.14, 0.3


@dataclasses.dataclass(frozen=True)
class AccuracyEstimate:
    """What `estimate_accuracy` gives.

    Attributes:
      accuracy: The estimated share of the rows whose answer is right.
      low: The lower end of a range that is meant to hold the truth four times in five.
      high: Its upper end.
      shifted: Whether the rows differ from the held-out ones, in their scores or their
        mix of predicted classes. For rows that do not, the chance of that is under 1%.
    """

    accuracy: float
    low: float
    high: float
    shifted: bool


class Traffic(NamedTuple):
    """Sums over some rows."""

    rows: int
    counts: dict[str, np.ndarray]  # Of scores below each `_tails`, and of each class
    familiarity: float  # Twice the novelty score's p-value, so 1 for a usual row
    confident: float  # The right answers, going by the score for errors
    trusted: float  # And by the joint score, which takes any novel row for wrong


class Change(NamedTuple):
    """The one of a test's `Traffic.counts` that is farthest from the held-out one."""

    event: int
    share: float
    held_out_share: float


def _tails(held_out: Profile) -> dict[str, np.ndarray]:
    return {
        name: np.quantile(lowered(np.asarray(x)), _TAILS, method="lower")
        for name, x in held_out.scores.items()
    }


def _read(detector: Detector, rows: path.Rows) -> dict[str, Array]:
    read, real = readings(detector, rows, ("novelty", "errors", "both", "classes"))
    calibration, scores = detector._calibration, judge(detector, rows).scores
    labelled = calibration and isinstance(calibration.labelled, ClassCalibration)
    if labelled and scores.errors is None:
        read["p_correct"] = assessment.assess_rows(detector, rows).p_correct
    return {**read, "real": real}


def _right(scores: np.ndarray, held_out: np.ndarray, accuracy: float) -> float:
    """How many pass the held-out quantile at the error rate, with ties weighted."""
    least = np.quantile(held_out, 1 - accuracy, method="lower")
    least = max(least, np.nextafter(np.float32(LOWEST), 0))
    return accuracy * np.sum(scores >= least) / np.mean(held_out >= least)


def tally(detector: Detector, activations: Activations) -> Traffic:
    """Sums up the real rows, a chunk at a time. The detector must have a `Profile`."""
    assert detector._calibration
    held_out = jax.tree.map(to_host, detector._calibration.profile)
    tails = _tails(held_out)
    detector = dataclasses.replace(detector, _adaptation=None)  # As in the profile
    novelty, errors = held_out.scores["novelty"], held_out.scores["errors"]
    errors, total = lowered(errors), None
    accuracy = 0 if held_out.accuracy is None else float(held_out.accuracy[0])
    for chunk, count in padding.chunks(path.admit(detector, activations)[0]):
        read = jax.tree.map(to_host, path.answer(_read, detector, chunk))
        read = {name: x[:count][read["real"][:count]] for name, x in read.items()}
        counts = {name: (read[name][:, None] < x).sum(0) for name, x in tails.items()}
        if (classes := held_out.classes) is not None:
            counts["classes"] = np.bincount(read["classes"], minlength=len(classes))
        ranks = sum(novelty.searchsorted(read["novelty"], x) for x in ("left", "right"))
        confident = read.get("p_correct", _right(read["errors"], errors, accuracy))
        part = Traffic(
            rows=len(read["real"]),
            counts=counts,
            familiarity=np.sum(ranks) / len(novelty),
            confident=np.sum(confident, dtype=float),
            trusted=_right(read["both"], held_out.joint, accuracy),
        )
        total = jax.tree.map(np.add, total, part) if total else part
    if not (total and total.rows):
        raise InputError("There are no rows, or `mask` leaves none. Give some.")
    return total


def changes(held_out: Profile, traffic: Traffic) -> dict[str, Change]:
    """What differs by Fisher's exact test, with Bonferroni's correction."""
    usual = {
        k: np.searchsorted(held_out.scores[k], x) for k, x in _tails(held_out).items()
    }
    usual["classes"] = np.asarray(held_out.classes)
    rows, known, found = traffic.rows, len(held_out.scores["errors"]), {}
    for name, counts in traffic.counts.items():
        # Of the rows with the event, how many would fall among the held-out ones
        law = stats.hypergeom(rows + known, counts + usual[name], known)
        p = 2 * np.minimum(law.cdf(usual[name]), law.sf(usual[name] - 1))
        if p.min() * len(p) * len(traffic.counts) < _FALSE_ALARM:
            shares = counts / rows, usual[name] / known
            event = np.lexsort((shares[1] - shares[0], p))[0]
            found[name] = Change(event, shares[0][event], shares[1][event])
    return found


def _moved(counts: np.ndarray, usual: np.ndarray) -> float:
    """The total variation between two mixes of classes, less that of sampling."""
    rows, known = counts.sum(), usual.sum()
    pooled = (counts + usual) / (rows + known)
    noise = np.sqrt(2 / np.pi * pooled * (1 - pooled) * (1 / rows + 1 / known)).sum()
    distance = np.abs(counts / rows - usual / known).sum()
    return np.sqrt(max(distance**2 - noise**2, 0)) / 2


def estimate(calibration: Calibration, traffic: Traffic) -> AccuracyEstimate:
    """Blends three estimates of accuracy, by how far the traffic has shifted.

    Outliers among familiar rows are wrong, but if all rows have moved, many are not.
    So the estimate is `trusted`, until the rows that are no outliers look unfamiliar
    too. It then leans on `confident`, and on how far the answers have piled up in some
    classes, which among familiar rows would only mean that the true mix has changed.
    """
    held_out = calibration.profile
    assert held_out is not None
    assert held_out.accuracy is not None
    rows, before = traffic.rows, float(held_out.accuracy[0])
    familiarity, confident, trusted = (min(x / rows, 1) for x in traffic[2:])
    inliers = 1 - traffic.counts["novelty"][_OUTLYING] / rows + _OUTLIERS_PRIOR
    usual = 1 - _TAILS[_OUTLYING] + _OUTLIERS_PRIOR
    breadth = np.clip(_BREADTH_GAIN * (1 - familiarity * usual / inliers), 0, 1)
    balanced = before
    if held_out.classes is not None:
        balanced *= 1 - _moved(traffic.counts["classes"], np.asarray(held_out.classes))
    near, far = (confident + trusted) / 2, np.sqrt(confident * balanced)
    found = trusted + breadth * (far + familiarity * (near - far) - trusted)

    size = 1 / (1 / rows + 1 / int(calibration.sizes.labelled[0]))
    share = (found * size + 1) / (size + 2)
    doubt = math.hypot(
        _STANDARD_ERRORS * np.sqrt(share * (1 - share) / size),
        breadth * _SHIFT_DOUBT,
        breadth * _DISAGREEMENT_DOUBT * (confident - trusted),
    )
    accuracy, low, high = np.clip([found, found - doubt, found + doubt], 0, 1).tolist()
    return AccuracyEstimate(accuracy, low, high, bool(changes(held_out, traffic)))


def estimate_accuracy(detector: Detector, activations: Activations) -> AccuracyEstimate:
    """How often the model is right on these rows, estimated without their labels.

    Nothing about it is guaranteed: a shift can change the right answers and leave the
    activations as they were. `docs/accuracy.md` shows where it fails.
    It runs outside `jit`, in the memory of one chunk of rows.

    Args:
      detector: A classifier's, from `calibrate` with `labels`.
      activations: The rows. Padding does not count, and one with NaN counts as wrong.

    Raises:
      ValueError: If the model has changed since the detector was fitted.
    """
    check_detector(detector)
    detector.method.output.require("estimate_accuracy")
    calibration = detector._calibration
    profile = calibration and calibration.profile
    if not (calibration and profile) or profile.accuracy is None:
        raise InputError(
            "The estimate needs held-out labels, and more of the held-out rows than "
            "release 0.1 kept. Call jaxuq.calibrate(detector, held_out, labels=y)."
        )
    check_on_host("estimate_accuracy", detector, activations)
    if identity.model_changed(detector, activations):
        raise InputError(identity.MODEL_CHANGED)
    return estimate(calibration, tally(detector, activations))
