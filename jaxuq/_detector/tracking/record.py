"""All that `update` changes in a regressor."""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector.feedback.histogram import Histogram
from jaxuq._detector.feedback.ledger import Ledger
from jaxuq._detector.tracking.learner import Evidence, Learner
from jaxuq._detector.tracking.levels import Levels
from jaxuq._detector.tracking.proofs import Proofs
from jaxuq._detector.tracking.waiting import Waiting


@saved_as("tracking.Tracking")
class Tracking(NamedTuple):
    """Its shapes never change. Until the first target comes, it has no effect.

    Attributes:
      stamp: Reviews of detectors with another one are refused, `[1]`.
      ledger: It has a bit for each output of each row.
      limits: As in `ScaledErrors`, without those that a later target has passed.
      sampling: Fading sums of how many rows each labelled one stood for, and of the
        squares of that, `[2]`.
      proofs: None if the method has no space in which to tell like rows.
      scores: The raw scores of the rows that count for `keep`.
      highest: `[cells]`, the calibrated thresholds, which later ones never exceed.
    """

    stamp: Array
    ledger: Ledger
    learner: Learner
    levels: Levels
    waiting: Waiting
    limits: Array | None
    sampling: Array
    proofs: Proofs | None
    scores: Histogram
    highest: Array

    @property
    def seen(self) -> Array:
        """How many rows it has learnt from, a scalar."""
        return self.learner.memory.seen[0]

    def thresholds(self, keep: float) -> np.ndarray:
        """The least raw score that each cell now accepts."""
        return np.minimum(self.scores.quantile(1 - keep), self.highest)

    def continued(self, earlier: "Tracking", is_same_goal: bool) -> "Tracking":
        """As `Feedback.continued`. Nothing that it has learnt depends on the goal."""
        scores = self.scores._replace(counts=earlier.scores.counts)
        return earlier._replace(scores=scores, highest=self.highest)


@saved_as("tracking.Issued")
class Issued(NamedTuple):
    """The rows of a review, as the detector that picked them saw them, `[n, ...]`."""

    evidence: Evidence
    centres: Array  # Of the intervals that it gave
    sizes: Array  # Likewise. They are NaN where the model's own spread was unusable.
    answers: Array  # The guard's predictions
    raw: Array
    novel: Array  # Junk, or in a cluster that `adapt` stopped, and not yet proven
    unfamiliar: Array  # Whether it lies well below the calibrated threshold
