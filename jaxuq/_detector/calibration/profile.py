"""Step 7: a summary of the held-out rows, that traffic is compared with."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector import dependence
from jaxuq._detector.calibration.cells import label_weights
from jaxuq._detector.calibration.quantiles import Rule
from jaxuq._detector.evaluation import Evaluation
from jaxuq._detector.margins import lowered
from jaxuq._kinds import Output


@saved_as("calibration.Profile")
class Profile(NamedTuple):
    """Its scores have no penalty for clusters, which need not be answered wrongly."""

    scores: Mapping[str, Array]  # [n], of "novelty" and of "errors", each ascending
    classes: Array | None  # [classes], how many were predicted as each
    accuracy: Array | None  # [1]
    predictions: Array | None = None  # [n, outputs], a regressor's, each ascending
    joint: Array | None = None  # [n], the adjusted raw scores, less their margins
    errors: Array | None = None  # [2], wrong answers and labels, with those of `OTHER`
    spans: Mapping[str, Array] | None = (
        None  # Each [1], by the name of a monitor's test
    )

    def span(self, name: str) -> float:
        """How many consecutive rows count as one. It runs on the host."""
        return float(self.spans[name][0]) if self.spans and name in self.spans else 1.0


def fit(
    output: Output, found: Evaluation, joint: np.ndarray, rule: Rule, classes: int
) -> Profile:
    """From the rows that set the thresholds."""
    values: dict[str, Array] = {x: found.raw(x) for x in ("novelty", "errors")}
    scores = {name: np.sort(x) for name, x in values.items()}
    counts = accuracy = errors = None
    if classes:
        counts = np.bincount(found.predicted_class, minlength=classes).astype(np.int32)
    if rule.labelled.any():
        weights = label_weights(rule.cell, rule.labelled)
        accuracy = np.array([np.average(~rule.wrong, weights=weights)], np.float32)
        totals = np.array([weights @ rule.wrong, weights.sum()])
        errors = (totals + len(rule.others.cell)).astype(np.float32)
        values["accuracy"] = np.c_[rule.wrong & rule.labelled, values["errors"]]
    if (numbers := output.quantities(found.verdict.prediction)) is not None:
        values["predictions"], numbers = numbers, np.sort(numbers, 0)
    found_spans = dependence.spans(values, found.predicted_class if classes else None)
    spans = {name: np.array([x], np.float32) for name, x in found_spans.items()}
    return Profile(scores, counts, accuracy, numbers, lowered(joint), errors, spans)
