"""Each row's chance of being picked, and a draw with just those chances."""

import numpy as np

# Of a budget. With less, a label is worth under a random one where `p_correct` is off.
_UNIFORM_SHARE = 0.65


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
    """The rows of an ordered pivotal sample (Deville and Tillé, 1998), ascending.

    Rows are sorted by the keys in `order`, so the sample spreads evenly over those.
    Each in turn duels with the one that holds the chance left over so far. Unlike a
    systematic sample's, its picks are nearly independent, as the ranges assume.
    """
    rows = np.lexsort((random.random(len(chances)), *order[::-1]))
    rows = rows[(chances[rows] > 0) & (chances[rows] < 1)]
    picked, holder, held = np.flatnonzero(chances >= 1).tolist(), -1, 0.0
    duels = rows.tolist(), chances[rows].tolist(), random.random(len(rows)).tolist()
    for row, chance, draw in zip(*duels, strict=True):
        held += chance
        if held < 1:
            holder = row if draw * held < chance else holder
            continue
        winner, holder = (
            (holder, row) if draw * (2 - held) < 1 - chance else (row, holder)
        )
        picked.append(winner)
        held -= 1
    if random.random() < held:
        picked.append(holder)
    return np.sort(np.array(picked, int))
