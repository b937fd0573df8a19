"""Metrics of out-of-distribution detection, selective prediction and calibration.

Scores are higher for more trust, and only their order matters. Equal scores are
accepted or rejected together. These functions work on the host, in float64, and
refuse NaN and missing values.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxuq._core.checks import warn
from jaxuq._core.types import InputError, native
from jaxuq._kinds import CLASSES

__all__ = [
    "Rates",
    "RiskCoverage",
    "augrc",
    "aupr",
    "aurc",
    "auroc",
    "brier",
    "calibration_error",
    "fpr_at_tpr",
    "rates",
    "risk_coverage",
    "roc",
]


_ROUNDING = 1e-6  # Of a probability in float32.
_HALF_ROUNDING = 1e-2  # Of a sum of probabilities in bfloat16.


class Rates(NamedTuple):
    """The three rates of Sbailò and Ghiringhelli. A rate over no inputs is None.

    Attributes:
      tp: The share of correctly classified known inputs that is accepted.
      tn: The share of misclassified known inputs that is rejected.
      tn_ood: The share of novel inputs that is rejected.
    """

    tp: float | None
    tn: float | None
    tn_ood: float | None


class RiskCoverage(NamedTuple):
    """At each distinct score, from the highest: the share kept, and its error rate."""

    coverage: np.ndarray
    risk: np.ndarray


def _numbers(name: str, values: ArrayLike) -> np.ndarray:
    """In float64, with NaN for masked entries."""
    try:
        array: np.ndarray = np.ma.asarray(native(values))
        if array.dtype.kind in "cmM":
            raise TypeError(f"it holds {array.dtype}")
        return np.ma.filled(array.astype(np.float64), np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"`{name}` must be an array of real numbers or booleans, with no NaN or "
            f"missing value ({error}). Mend or drop those rows."
        ) from error


def _scores(name: str, values: ArrayLike) -> np.ndarray:
    scores = _numbers(name, values)
    if scores.ndim != 1 or not len(scores):
        raise InputError(
            f"`{name}` must be one or more scores, [n], not shape {scores.shape}."
        )
    if np.isnan(scores).any():
        raise InputError(
            f"`{name}` holds NaN in row {np.isnan(scores).argmax()}, which cannot be "
            "ranked. Mend or drop that row."
        )
    return scores


def _flags(name: str, values: ArrayLike, rows: int) -> np.ndarray:
    flags = _numbers(name, values)
    if flags.shape != (rows,):
        raise InputError(f"`{name}` must be {rows} booleans, not shape {flags.shape}.")
    if not (valid := np.isin(flags, (0, 1))).all():
        raise InputError(
            f"`{name}` must be booleans, with no NaN, but row {valid.argmin()} is "
            f"{flags[valid.argmin()]:g}."
        )
    return flags.astype(bool)


def _probabilities(
    values: ArrayLike, labels: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """Probabilities, `[n]` or `[n, classes]`, and whether each came true."""
    p = _numbers("probabilities", values)
    p = p[:, 0] if p.shape[1:] == (1,) else p
    if p.ndim not in (1, 2) or not p.size:
        raise InputError(
            f"`probabilities` must be [n] or [n, classes], not shape {p.shape}."
        )
    valid = (p >= 0) & (p <= 1 + _ROUNDING)
    if p.ndim == 2:
        valid = valid.all(1) & (abs(p.sum(1) - 1) <= _HALF_ROUNDING)
    if not valid.all():
        raise InputError(
            f"Row {valid.argmin()} of `probabilities` is {p[valid.argmin()]}. They lie "
            "from 0 to 1, with no NaN, and sum to 1 over classes. For logits, take the "
            "softmax first."
        )
    labels = _numbers("labels", labels)
    if p.ndim == 1:
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        return p, _flags("labels", labels, len(p))
    return p, CLASSES.labels(labels, *p.shape)[:, None] == np.arange(p.shape[1])


def _kept(scores: np.ndarray, good: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many good and bad rows score at least each distinct score, highest first."""
    _, rank = np.unique(-scores, return_inverse=True)
    return np.bincount(rank, good).cumsum(), np.bincount(rank, ~good).cumsum()


def _are_labels(values: np.ndarray, scores: np.ndarray) -> bool:
    """Whether they are two whole numbers, with one of the finer `scores` for each."""
    distinct = np.unique(values)
    return bool(
        len(distinct) == 2 < len(values) == len(scores)
        and (distinct == distinct.round()).all()
        and (scores != scores.round()).any()
    )


def _check_are_scores(
    known: ArrayLike, novel: ArrayLike, good: np.ndarray, bad: np.ndarray
) -> None:
    """Refuses labels beside scores. Floats only warn: they may be saturated scores."""
    message = (
        "`{}` looks like labels, as scikit-learn takes them. Pass the scores of the "
        "known inputs and then those of the novel ones: scores[is_known], "
        "scores[~is_known]."
    )
    for name, given, pair in (
        ("known", known, (good, bad)),
        ("novel", novel, (bad, good)),
    ):
        if _are_labels(*pair) and np.asarray(native(given)).dtype.kind != "f":
            raise InputError(message.format(name))
    if _are_labels(good, bad):
        warn(message.format("known"))


def _kept_of(known: ArrayLike, novel: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    good, bad = _scores("known", known), _scores("novel", novel)
    _check_are_scores(known, novel, good, bad)
    scores = np.concatenate([good, bad])
    return _kept(scores, np.arange(len(scores)) < len(good))


def roc(known: ArrayLike, novel: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The shares of novel and of known inputs accepted, as the threshold falls."""
    good, bad = _kept_of(known, novel)
    return np.append(0, bad / bad[-1]), np.append(0, good / good[-1])


def auroc(known: ArrayLike, novel: ArrayLike) -> float:
    """The chance that a known input scores above a novel one, with ties as a half.

    Examples:
      >>> auroc([103, 102], [101, 100])
      1.0
    """
    good, bad = _kept_of(known, novel)
    area = np.trapezoid(np.append(0, good), np.append(0, bad))
    return float(area / (good[-1] * bad[-1]))


def aupr(known: ArrayLike, novel: ArrayLike) -> float:
    """The average precision with known inputs as the positives.

    For novel inputs as the positives, use `aupr(-novel, -known)`.
    """
    good, bad = _kept_of(known, novel)
    return float(np.diff(good, prepend=0) @ (good / (good + bad)) / good[-1])


def fpr_at_tpr(known: ArrayLike, novel: ArrayLike, tpr: float = 0.95) -> float:
    """The share of novel inputs accepted at the highest threshold that keeps `tpr`."""
    if not 0 < tpr <= 1:
        raise InputError(f"`tpr` must be above 0 and at most 1, not {tpr}.")
    false_rate, true_rate = roc(known, novel)
    return float(false_rate[np.argmax(true_rate >= tpr)])


def risk_coverage(scores: ArrayLike, correct: ArrayLike) -> RiskCoverage:
    """The error rate among accepted predictions, as more of them are accepted."""
    scores = _scores("scores", scores)
    right, wrong = _kept(scores, _flags("correct", correct, len(scores)))
    return RiskCoverage((right + wrong) / len(scores), wrong / (right + wrong))


def aurc(scores: ArrayLike, correct: ArrayLike) -> float:
    """The area under the risk-coverage curve, taken in steps. Lower is better.

    It is the mean, over rows, of the error rate among rows that score at least as high.
    """
    coverage, risk = risk_coverage(scores, correct)
    return float(np.diff(coverage, prepend=0) @ risk)


def augrc(scores: ArrayLike, correct: ArrayLike) -> float:
    """The area under the generalized risk-coverage curve. Lower is better.

    The generalized risk is the share of all rows that are both accepted and wrong, so
    a few confident errors do not dominate as they do in `aurc`. The area is taken by
    trapezoids, and equals `(1 − AUROC) acc (1 − acc) + (1 − acc)² / 2`.

    References:
      Traub et al., Overcoming Common Flaws in the Evaluation of Selective
      Classification Systems, 2024.
    """
    coverage, risk = risk_coverage(scores, correct)
    return float(np.trapezoid(np.append(0, coverage * risk), np.append(0, coverage)))


def calibration_error(
    probabilities: ArrayLike, labels: ArrayLike, bins: int = 15
) -> float:
    """The expected calibration error (ECE), over `bins` of equal width.

    It is the gap between each bin's mean probability and the share that came true,
    weighted by its rows. Bins are closed on the right. Sampling noise keeps it above
    zero even for perfect probabilities.

    Args:
      probabilities: `[n]`, each of one event, such as the prediction being right. Or
        `[n, classes]`, of which each row's largest is taken.
      labels: For `[n]`, whether each event happened. Otherwise the true classes.
      bins: The number of bins from 0 to 1.

    Examples:
      >>> round(calibration_error([0.9, 0.9], [True, False]), 6)
      0.4
    """
    if not isinstance(bins, int | np.integer) or bins < 1:
        raise InputError(f"`bins` must be a whole number, 1 or more, not {bins!r}.")
    p, happened = _probabilities(probabilities, labels)
    if p.ndim == 2:
        p, happened = p.max(1), happened[np.arange(len(p)), p.argmax(1)]
    index = np.searchsorted(np.arange(1, bins) / bins, p)
    return float(np.abs(np.bincount(index, p - happened)).sum() / len(p))


def brier(probabilities: ArrayLike, labels: ArrayLike) -> float:
    """The Brier score: the mean squared error of probabilities. Lower is better.

    The arguments are those of `calibration_error`. For `[n, classes]` the error is
    summed over classes, so the score runs from 0 to 2, where for `[n]` it runs to 1.
    """
    p, happened = _probabilities(probabilities, labels)
    return float(np.square(p - happened).sum() / len(p))


def rates(accepted: ArrayLike, correct: ArrayLike, novel: ArrayLike) -> Rates:
    """TP, TN and TN-OOD from three booleans for each input.

    Args:
      accepted: Whether the prediction was accepted.
      correct: Whether it was right. Not read for novel inputs.
      novel: Whether the input is of no class that the network knows.
    """
    rows = _numbers("accepted", accepted).size
    accepted = _flags("accepted", accepted, rows)
    correct, novel = _flags("correct", correct, rows), _flags("novel", novel, rows)
    outcomes = (
        accepted[correct & ~novel],
        ~accepted[~correct & ~novel],
        ~accepted[novel],
    )
    return Rates(*(float(hits.mean()) if len(hits) else None for hits in outcomes))
