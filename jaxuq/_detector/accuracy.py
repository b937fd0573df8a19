"""How traffic differs from the held-out rows, and how accurate the model is on it."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np
from scipy import stats

from jaxuq._core import padding
from jaxuq._core.sharding import to_host
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._detector import assessment, path
from jaxuq._detector.calibration.labels import ClassCalibration
from jaxuq._detector.calibration.profile import Profile
from jaxuq._detector.calibration.record import Calibration
from jaxuq._detector.detector import Detector
from jaxuq._detector.margins import lowered
from jaxuq._detector.scoring import LOWEST, judge, readings

_TAILS = np.array([0.02, 0.05, 0.1, 0.25, 0.5, 0.8])  # Of each held-out score
_FALSE_ALARM = 0.01
# Chosen on the development rows and shifts of `jaxuq compare`.
_OUTLYING, _OUTLIERS_PRIOR = 1, 0.03  # An index into `_TAILS`; a share of the rows
_BREADTH_GAIN = 2.5
_RECENT_LABELS = 200  # That an updated `p_correct` rests on
_STANDARD_ERRORS, _SHIFT_DOUBT, _DISAGREEMENT_DOUBT = 1.6, 0.14, 0.3


@dataclasses.dataclass(frozen=True)
class AccuracyEstimate:
    """What `estimate_accuracy` gives.

    Attributes:
      accuracy: The estimated share of the rows whose answer is right.
      low: The lower end of a range. With labels it holds the truth nine times in ten,
        and without them it is meant to four times in five.
      high: Its upper end.
      shifted: Whether the rows differ from the held-out ones, in their scores or their
        mix of predicted classes. For rows that do not, the chance of that is under 1%.
      error: The share of the accepted rows whose answer is wrong. It and its range are
        None without labels, or if no row was accepted.
      error_low: The lower end of its range.
      error_high: The upper end.
    """

    accuracy: float
    low: float
    high: float
    shifted: bool
    error: float | None = None
    error_low: float | None = None
    error_high: float | None = None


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


def _read(detector: Detector, rows: path.Rows, is_updated: bool) -> dict[str, Array]:
    """The scores are as in the profile. `p_correct` is read if it says more."""
    calibration = detector._calibration
    assert calibration is not None
    plain = dataclasses.replace(
        detector,
        _calibration=dataclasses.replace(calibration, feedback=None),
        _adaptation=None,
        _others=None,
    )
    read, real = readings(plain, rows, ("novelty", "errors", "both", "classes"))
    has_one_score = judge(plain, rows).scores.errors is None
    if isinstance(calibration.labelled, ClassCalibration) and (
        has_one_score or is_updated
    ):
        asked = detector if is_updated else plain
        read["p_correct"] = assessment.p_correct(asked, judge(asked, rows), rows)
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
    is_updated = detector._calibration.is_updated
    novelty, errors = held_out.scores["novelty"], held_out.scores["errors"]
    errors, total = lowered(errors), None
    accuracy = 0 if held_out.accuracy is None else float(held_out.accuracy[0])
    for chunk, count in padding.chunks(path.admit(detector, activations)[0]):
        read = jax.tree.map(to_host, path.answer(_read, detector, chunk, is_updated))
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

    labels = int(calibration.sizes.labelled[0])
    if (
        calibration.is_updated
    ):  # Recent labels have calibrated `p_correct` to the shift.
        found, trusted, labels, breadth = (
            confident,
            confident,
            _RECENT_LABELS,
            breadth / 3,
        )
    size = 1 / (1 / rows + 1 / labels)
    share = (found * size + 1) / (size + 2)
    doubt = math.hypot(
        _STANDARD_ERRORS * np.sqrt(share * (1 - share) / size),
        breadth * _SHIFT_DOUBT,
        breadth * _DISAGREEMENT_DOUBT * (confident - trusted),
    )
    accuracy, low, high = np.clip([found, found - doubt, found + doubt], 0, 1).tolist()
    return AccuracyEstimate(accuracy, low, high, bool(changes(held_out, traffic)))
