"""Thresholds from training rows that a method sets aside while it fits."""

import warnings

import numpy as np

from jaxuq._types import InputError

_KEEP = 0.95
_ENOUGH_ROWS = 100


def check_reference(rows: int) -> None:
    """Refuses, or warns of, too few correctly classified rows set aside."""
    if rows < 2:
        raise InputError(
            f"Only {rows} of the rows set aside to scale the scores are correctly "
            "classified, and at least 2 must be. Fit on more rows."
        )
    if rows < _ENOUGH_ROWS:
        warnings.warn(
            f"The threshold rests on only {rows} training rows, so the share that it "
            f"keeps may be far from {_KEEP}. Set it on held-out rows with "
            "jaxuq.calibrate, or add rows.",
            stacklevel=6,
        )


def threshold(scores: np.ndarray) -> np.ndarray:
    """What a new score like these passes 95% of the time, `[1]`. Ties pass."""
    found = np.quantile(scores, [1 - _KEEP], method="weibull")
    return (found - 1e-3).astype(np.float32)
