"""Margins that keep rounding from moving a row across a threshold."""

import numpy as np

from jaxuq._numerics.conformal import LOWEST

_MARGIN, _TIED_MARGIN = 5e-5, 2e-2  # Of the scores' spread.


def margins(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far another batch size could move each ascending score, and which tie.

    Margins follow the spread, so the scores' units and origin do not matter. Scores
    that tie get one that grows with their share, since rounding would flip them all.
    """
    distinct = np.unique(scores[scores > LOWEST]).astype(np.float64)
    if len(distinct) > 2:  # From typical gaps, which outliers leave alone.
        spread = len(distinct) * float(np.median(np.diff(distinct)))
    else:
        spread = min([*np.diff(distinct), *np.abs(distinct[distinct != 0])], default=1)
    rounding = 4 * np.finfo(np.float32).eps * np.abs(scores)
    wide = scores.astype(np.float64)
    first = np.searchsorted(wide, wide - rounding)
    ties = np.searchsorted(wide, wide + rounding, "right") - first - 1
    share = np.clip(0.1 * ties / max(len(scores), 1), _MARGIN, _TIED_MARGIN)
    return share * spread + rounding, ties > 0


def less_margins(scores: np.ndarray) -> np.ndarray:
    """Scores in any order less their margins, so that equal rows fall on one side."""
    order, found = np.argsort(scores), scores.astype(np.float64)
    found[order] -= margins(scores[order])[0]
    return np.maximum(found, LOWEST).astype(np.float32)


def lowered(scores: np.ndarray) -> np.ndarray:
    """The scores less their margins, ascending."""
    return np.sort(less_margins(scores))
