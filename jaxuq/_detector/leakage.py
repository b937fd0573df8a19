"""Held-out rows that were fitted on, or that repeat each other."""

import numpy as np
from scipy import special

from jaxuq._core import checks
from jaxuq._data import projections
from jaxuq._data.copies import PLAIN
from jaxuq._detector.detector import Detector

_FEWEST_FITTED, _FITTED_SHARE, _COPIED_SHARE = 3, 0.1, 0.2  # Less is usual in traffic.
_MOST_COMPARED = 4096  # Held-out rows, evenly spaced.
_NEARNESS = 6, 12, 24  # The least that counts. Each is tried, as noise may be any size.
_FALSE_ALARM = 1e-5  # For each of those.
_LEAST_RISE = 2  # Over the training rows' own rate of near-copies.


def _fitted_share(sketch: np.ndarray, hashes: np.ndarray) -> float:
    """The share of the rows that were fitted on, or 0 if that much is usual."""
    distinct = np.unique(hashes[hashes < PLAIN])
    fitted = np.isin(distinct[distinct <= sketch[-1]], sketch)
    enough = fitted.sum() >= max(_FEWEST_FITTED, _FITTED_SHARE * len(fitted))
    return float(fitted.mean()) if enough else 0


def _repeated_share(sketch: np.ndarray) -> float:
    _, counts = np.unique(sketch[sketch < PLAIN], return_counts=True)
    return np.sum(counts > 1) / max(len(counts), 1)


def _keeps_apart(sketches: np.ndarray) -> np.ndarray:
    """For each precision, false if it merges dense training rows, as along a curve."""
    repeated = np.array([_repeated_share(sketch) for sketch in sketches])
    apart = repeated - repeated[-1] < _FITTED_SHARE / 10
    # Rows that came in half precision have no finer hashes to fall back on.
    apart[0] |= (sketches[-1] >= PLAIN).all()
    return apart


def _near_share(sample: projections.Projections, spaced: np.ndarray) -> float:
    """The share of rows that are near-copies of fitted ones, or 0 if that is usual.

    A fresh row is exchangeable with a sampled one. So it is no likelier to lie
    outstandingly near the sample than a sampled row is to lie so near the others.
    """
    count, sampled_share = sample.size.item(), sample.share.item()
    fitted = np.asarray(sample.points)[:count]
    spaced = spaced[:: len(spaced) // (_MOST_COMPARED + 1) + 1]
    points = projections.projected(spaced, sample.centre, sample.scale)
    nearness, nearest = projections.nearness(fitted, points)
    least_rate = _FITTED_SHARE * sampled_share
    # Rows near one sampled row are not independent, so they count once as evidence.
    originals = [len(np.unique(nearest[nearness > level])) for level in _NEARNESS]
    if not _is_significant(max(originals), len(points), 0, count):
        return 0
    own_nearness, _ = projections.nearness(fitted)
    for level, found in zip(_NEARNESS, originals, strict=True):
        # Rows on a grid keep further apart than fresh rows do.
        own_rate = float(np.mean(own_nearness > level))
        usual_rate = max(own_rate, projections.chance_of(level))
        rate, usual = np.mean(nearness > level), round(usual_rate * count)
        is_large = rate >= max(usual_rate + least_rate, _LEAST_RISE * usual_rate)
        if is_large and _is_significant(found, len(points), usual, count):
            return min(float(rate - usual_rate) / sampled_share, 1)
    return 0


def _is_significant(found: int, rows: int, usual: int, sampled: int) -> bool:
    """Whether `found` in `rows` is more than `usual` in `sampled`: a binomial test."""
    if not found:
        return False
    chance = special.bdtrc(found - 1, found + usual, rows / (rows + sampled))
    return bool(chance < _FALSE_ALARM)


def check_held_out(
    detector: Detector, hashes: np.ndarray, telling: np.ndarray, spaced: np.ndarray
) -> None:
    """Warns of held-out rows that copy fitted rows, exactly or nearly, or each other.

    Of their `hashes`, it reads those of the precisions that are `telling`. `spaced` has
    their `projections.columns`.
    """
    if detector._training is not None:
        sketches = np.asarray(detector._training.fingerprints)
        usable = np.flatnonzero(telling & _keeps_apart(sketches))
        shares = [_fitted_share(sketches[k], hashes[:, k]) for k in usable]
        sample = detector._training.projections
        if any(shares):
            checks.warn(
                f"The detector was fitted on about {max(shares):.0%} of the held-out "
                "rows, so no guarantee holds. Give rows that neither it nor the model "
                "has seen, or let jaxuq.fit_and_calibrate split one set of rows."
            )
        elif sample is not None and (share := _near_share(sample, spaced)):
            checks.warn(
                f"About {share:.0%} of the held-out rows are near-copies of rows that "
                "the detector was fitted on, as augmented or jittered rows are, so no "
                "guarantee holds. Set the held-out inputs aside before augmenting, and "
                "keep all versions of an input on one side of the split."
            )
    coarsest = hashes[:, telling.argmax()]
    _, counts = np.unique(coarsest[coarsest < PLAIN], return_counts=True)
    others = np.sort(counts)[:-1]  # One input may be common, as an empty text is.
    if np.sum(others - 1) > max(_FEWEST_FITTED, _COPIED_SHARE * others.sum()):
        checks.warn(
            f"The {counts.sum()} held-out rows are copies of {len(counts)}, but the "
            "guarantees assume independent rows. Keep one of each, unless new inputs "
            "repeat like this by chance."
        )
