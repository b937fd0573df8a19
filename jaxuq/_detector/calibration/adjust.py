"""Step 4: fits the score adjustments, which lower junk and raise rare classes."""

import numpy as np

from jaxuq._detector.adjustments import junk, rare_classes
from jaxuq._detector.adjustments.standing import Adjustment, Standing
from jaxuq._detector.calibration.quantiles import Rule
from jaxuq._detector.evaluation import Evaluation
from jaxuq._numerics.conformal import LOWEST


def fit(
    found: Evaluation, rule: Rule, classes: int
) -> tuple[tuple[Adjustment, ...], np.ndarray]:
    """The adjustments in their order, and the held-out rows' scores after them.

    Args:
      found: Of the rows that set the thresholds, with any penalty for clusters.
      rule: For those rows.
      classes: How many predicted classes to protect, or 0.
    """
    raw, classless = np.asarray(found.scores.raw), ~np.asarray(found.valid)
    adjustments: list[Adjustment] = []
    if found.scores.support is not None:
        support = np.where(found.valid, found.scores.support, 0)
        limit = junk.fit(raw, support, rule)
        raw = np.asarray(limit.lowered(raw, support))
        classless |= support < limit.limit
        adjustments.append(limit)
    if classes and len(raw):
        of_rows = np.where(classless, classes, found.predicted_class)
        predicted = rare_classes.Classes(of_rows, classes)
        novelty = np.asarray(found.raw("novelty"))
        lift, raw = rare_classes.fit(raw, novelty, predicted, rule)
        adjustments.append(lift)
    return tuple(adjustments), raw


def applied(adjustments: tuple[Adjustment, ...], found: Evaluation) -> np.ndarray:
    """The raw scores of other rows after these, which need no points."""
    flags = found.junk, found.novel, found.usual, found.likeness
    rows = Standing(found.scores, found.own_raw, found.predicted_class, *flags)
    for adjustment in adjustments:
        rows = adjustment.adjusted(rows, lambda: np.zeros(0))
    return np.where(found.valid, rows.scores.raw, LOWEST).astype(np.float32)
