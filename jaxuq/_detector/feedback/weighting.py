"""How much the labels of a review count, which had unequal chances."""

import numpy as np

HEAVIEST = 5  # A label's weight in the regression for correctness
_FREE_ROWS, _ROWS_FOR_LABEL = 100, 10  # That a review, and a label, may count for


def for_correctness(chances: np.ndarray) -> np.ndarray:
    """Of labels, in the regression for correctness.

    The inverse of their chances would leave it to a few audits, and equal weights to
    the rejected rows.
    """
    return np.asarray(np.sqrt(chances.max() / chances).clip(max=HEAVIEST))


def tempered(weights: np.ndarray) -> np.ndarray:
    """So that a few labels of many rows cannot push out all earlier ones.

    They are scaled by their effective number (Kish, 1965).
    """
    if (total := weights.sum()) <= _FREE_ROWS:
        return weights
    effective = total**2 / np.square(weights).sum()
    return weights * min(max(_FREE_ROWS, _ROWS_FOR_LABEL * effective) / total, 1)
