"""Whether the rows that have a label are a random sample, going by their scores."""

from typing import Literal

import numpy as np
from scipy import stats

_LEVEL, _LEAST_DISTANCE = 1e-4, 0.01


def bias(
    scores: np.ndarray, labelled: np.ndarray, cell: np.ndarray
) -> Literal["lower", "higher", ""]:
    """Whether the `labelled` rows score plainly higher or lower, within each `cell`.

    It is Kolmogorov and Smirnov's test, on ranks. Cells may differ in their share of
    labels.
    """
    if labelled.all() or not labelled.any():
        return ""
    ranks = np.zeros(len(scores))
    for rows in (cell == k for k in np.unique(cell)):
        ranks[rows] = (stats.rankdata(scores[rows]) - 0.5) / rows.sum()
    test = stats.ks_2samp(ranks[labelled], ranks[~labelled], method="asymp")
    distance_from_all_rows = test.statistic * np.mean(~labelled)
    if not (test.pvalue < _LEVEL and distance_from_all_rows > _LEAST_DISTANCE):
        return ""
    return "lower" if test.statistic_sign > 0 else "higher"
