"""The validation split: training rows kept out of a fit, to set its threshold."""

import numpy as np

from jaxuq._core.checks import warn
from jaxuq._core.types import FewRowsWarning, InputError
from jaxuq._data import copies
from jaxuq._data.reservoir import Sample
from jaxuq._kinds import CLASSES, Output
from jaxuq._numerics import weighted

_KEEP = 0.95
_ENOUGH_ROWS = 100


def folds(
    sample: Sample, output: Output = CLASSES, most: int | None = None
) -> np.ndarray:
    """Each row's fold: one of eight, of four in a small sample, or of `most` rows each.

    Near-copies stay together. Each class's first row is in none, and gets -1.
    """
    strata = output.strata(sample.labels)
    keys = copies.keys(sample.activations, near_within=strata)
    _, firsts, original = np.unique(keys, return_index=True, return_inverse=True)
    rank = np.searchsorted(np.sort(firsts), firsts[original])
    kept = rank[np.searchsorted(strata, strata)]
    count = max(np.clip(len(firsts) // 1024, 4, 8), len(rank) // (most or len(rank)))
    return np.where(rank == kept, -1, rank % count)


def split(sample: Sample, output: Output = CLASSES) -> np.ndarray:
    """A mask of the validation rows, which are one of the `folds`."""
    return folds(sample, output) == 1


def check_size(rows: int) -> None:
    """Refuses, or warns of, too few correctly classified rows set aside."""
    if rows < 2:
        raise InputError(
            f"Only {rows} of the rows set aside to scale the scores are correctly "
            "classified, and at least 2 must be. Fit on more distinct rows."
        )
    if rows < _ENOUGH_ROWS:
        warn(
            f"The threshold rests on only {rows} training rows, so the share that it "
            f"keeps may be far from {_KEEP}. Set it on held-out rows with "
            "jaxuq.calibrate, or add rows.",
            FewRowsWarning,
        )


def threshold(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The threshold, `[1]`, that a new score like these passes 95% of the time."""
    found = weighted.quantile(scores, [1 - _KEEP], weights, "weibull")
    return (found - 1e-3).astype(np.float32)
