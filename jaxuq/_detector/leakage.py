"""Held-out rows that were fitted on, or that repeat each other."""

import numpy as np

from jaxuq._core import checks
from jaxuq._data.copies import PLAIN
from jaxuq._detector.detector import Detector

_FEWEST_FITTED, _FITTED_SHARE, _COPIED_SHARE = 3, 0.1, 0.2  # Less is usual in traffic.


def _fitted_share(sketch: np.ndarray, hashes: np.ndarray) -> float:
    """The share of the rows that were fitted on, or 0 if that much is usual."""
    distinct = np.unique(hashes[hashes < PLAIN])
    fitted = np.isin(distinct[distinct <= sketch[-1]], sketch)
    enough = fitted.sum() >= max(_FEWEST_FITTED, _FITTED_SHARE * len(fitted))
    return float(fitted.mean()) if enough else 0


def _repeated_share(sketch: np.ndarray) -> float:
    _, counts = np.unique(sketch[sketch < PLAIN], return_counts=True)
    return np.sum(counts > 1) / max(len(counts), 1)


def check_held_out(detector: Detector, hashes: np.ndarray, telling: np.ndarray) -> None:
    """Warns of held-out rows that were fitted on, or that are copies of each other.

    Of their `hashes`, it reads those of the precisions that are `telling`.
    """
    if detector._training is not None:
        sketches = np.asarray(detector._training.fingerprints)
        usable = np.flatnonzero(telling)
        # Dense rows, as along a curve, merge in float16.
        chance = _repeated_share(sketches[1]) - _repeated_share(sketches[2])
        usable = usable[(usable != 1) | (chance < _FITTED_SHARE / 10)]
        shares = [_fitted_share(sketches[k], hashes[:, k]) for k in usable]
        if any(shares):
            checks.warn(
                f"The detector was fitted on about {max(shares):.0%} of the held-out "
                "rows, so no guarantee holds. Give rows that neither it nor the model "
                "has seen, or let jaxuq.fit_and_calibrate split one set of rows."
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
