"""Each row's chance of being picked, and a draw with just those chances."""

import numpy as np

_UNIFORM_SHARE = 0.4  # Of a budget. It bounds what a label loses if `p_correct` is off.


def for_audit(accepted: np.ndarray, real: np.ndarray, audit: float) -> np.ndarray:
    """1 for a rejected row, and `audit` for an accepted one."""
    return real * np.where(accepted, audit, 1.0)


def for_budget(p_correct: np.ndarray, real: np.ndarray, budget: int) -> np.ndarray:
    """Chances that add up to the `budget`, and grow with a label's standard deviation.

    That is Neyman's allocation, as in active inference (Zrnic and Candès, 2024).
    """
    if budget >= real.sum():
        return real.astype(float)
    spread = real * np.sqrt(p_correct * (1 - p_correct) + 1e-6, dtype=np.float64)
    shares = (1 - _UNIFORM_SHARE) * spread / spread.sum()
    shares += _UNIFORM_SHARE * real / real.sum()
    # The largest shares become certainties, and the others have what is left.
    falling = np.sort(shares[real])[::-1]
    scales = (budget - np.arange(len(falling))) / np.cumsum(falling[::-1])[::-1]
    return np.minimum(shares * scales[np.argmax(scales * falling <= 1)], 1)


def drawn(
    chances: np.ndarray, order: tuple[np.ndarray, ...], random: np.random.Generator
) -> np.ndarray:
    """The rows of a systematic sample (Madow, 1949), ascending.

    Rows are sorted by the keys in `order`, so the sample spreads evenly over those.
    """
    rows = np.lexsort((random.random(len(chances)), *order[::-1]))
    rows = rows[(chances[rows] > 0) & (chances[rows] < 1)]
    passed = np.floor(np.cumsum(chances[rows]) + random.random())
    picked = rows[np.diff(passed, prepend=0) > 0]
    return np.union1d(picked, np.flatnonzero(chances >= 1))
