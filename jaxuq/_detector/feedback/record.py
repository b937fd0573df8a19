"""All that `update` changes in a classifier, and how it rescores and judges a row."""

from typing import NamedTuple

import numpy as np
from scipy import special

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector.adjustments import others
from jaxuq._detector.feedback.debt import Debt
from jaxuq._detector.feedback.histogram import Histogram
from jaxuq._detector.feedback.learner import Evidence, Learner, Opinion
from jaxuq._detector.feedback.ledger import Ledger

# Smaller changes in the log-odds leave the score alone, so that without drift rows rank
# as they were calibrated to. Saved detectors are scored with this.
_DEAD_BAND = 1
UNFAMILIAR_SHARES = 0.08, 0.12  # Of the traffic: as by chance, and plainly more
_FEWEST_LABELS = 20


@saved_as("feedback.Recent")
class Recent(NamedTuple):
    """The distributions that the thresholds are quantiles of."""

    raw: Histogram  # Of the rows that count for `keep`
    novelty: Histogram  # Likewise
    odds: Histogram  # That the answer is right, for the rows that reach `least`
    by_prediction: Histogram  # As in `ClassCalibration`
    by_label: Histogram
    unfamiliar: Array  # [1], the share of rows that are, which was 5% when held out
    outcomes: Array  # [3]: labels, the rows that they stand for, and the right ones

    def is_harmless_drift(self, least_accuracy: Array) -> bool:
        """Whether rows are unusual, and yet enough labels show this accuracy."""
        labels, rows, right = np.asarray(self.outcomes)
        is_shown = labels >= _FEWEST_LABELS and right > least_accuracy * rows
        return bool(is_shown and self.unfamiliar[0] > UNFAMILIAR_SHARES[0])


@saved_as("feedback.Limits")
class Limits(NamedTuple):
    """Every array is `[cells]`."""

    calibrated: Array  # The least raw score that `calibrate` accepted
    share: Array  # Of the recent rows, that are rejected by their raw score
    standing: Array  # `calibrated` until labels show a change, and then infinite
    novelty: Array  # A row with a novelty score from here on is not `NOVEL`.
    odds: Array  # The least that `max_error` accepts


@saved_as("feedback.Feedback")
class Feedback(NamedTuple):
    """Its shapes never change. Until the first label comes, it has no effect.

    Attributes:
      stamp: Reviews of detectors with another one are refused, `[1]`.
      debt: None without `max_error`.
    """

    stamp: Array
    ledger: Ledger
    learner: Learner
    recent: Recent
    limits: Limits
    debt: Debt | None

    @property
    def seen(self) -> Array:
        """How many rows it has learnt from, a scalar."""
        return self.learner.memory.seen[0]

    def continued(self, earlier: "Feedback", is_same_goal: bool) -> "Feedback":
        """This new calibration's, with what an `earlier` one of its stamp had learnt.

        Scores may have moved, so their recent counts keep this one's centre and unit.
        """
        recent = earlier.recent._replace(
            raw=self.recent.raw._replace(counts=earlier.recent.raw.counts),
            novelty=self.recent.novelty._replace(counts=earlier.recent.novelty.counts),
        )
        debt = earlier.debt if is_same_goal else self.debt
        return earlier._replace(recent=recent, limits=self.limits, debt=debt)


@saved_as("feedback.Standing")
class Reading(NamedTuple):
    """Some rows as the calibrated detector judged them. Arrays are `[n, ...]`."""

    points: Array  # In the learner's space
    evidence: Evidence
    raw: Array  # With the `penalty` for likeness to the rows marked `OTHER`
    novelty: Array
    junk: Array
    novel: Array  # Junk, or in a cluster that `adapt` stopped
    penalty: Array


class Rescored(NamedTuple):
    """The same rows, after the learner's opinion."""

    raw: Array
    novelty: Array
    gain: Array  # In the log-odds, beyond the dead band
    junk: Array
    novel: Array


def unfamiliarity(novelty: Array, usual: Histogram) -> Array:
    """As in `Evidence`."""
    shortfall = (usual.centre - novelty).clip(0) / (2 * usual.unit)
    return novelty.__array_namespace__().tanh(shortfall)


def rescored(recent: Recent, rows: Reading, said: Opinion) -> Rescored:
    """A row's score moves with its log-odds. A proven row counts as a familiar one.

    Log-odds become scores by the line through their held-out medians and 5% quantiles.
    """
    xp, change = (
        rows.raw.__array_namespace__(),
        said.odds - rows.evidence.p_correct_odds(),
    )
    gain = change - change.clip(-_DEAD_BAND, _DEAD_BAND)
    # Without a space, the learner cannot tell which rows are alike.
    proven = said.proven * (rows.points.shape[1] > others.ADDED_DIMENSIONS + 1)
    junk, novel = (x & (proven < 0.5) for x in (rows.junk, rows.novel))

    raw = rows.raw + recent.raw.unit / recent.odds.unit * xp.where(novel, 0, gain)
    place = ((said.odds - recent.odds.centre) / recent.odds.unit).clip(max=1)
    if_familiar = recent.raw.centre + recent.raw.unit * place - rows.penalty
    raw += xp.where(novel, 0, proven) * (if_familiar - raw).clip(0)
    median = recent.novelty.centre + recent.novelty.unit
    novelty = rows.novelty + proven * (median - rows.novelty).clip(0)
    return Rescored(raw, novelty, gain, junk, novel)


def set_score(logs: Array) -> Array:
    """Log-probabilities on a scale that a `Histogram` resolves, near 0 as well."""
    xp, logs = logs.__array_namespace__(), logs.clip(-80, -1e-5)
    return logs - xp.log(-xp.expm1(logs))


def least_odds(odds: Histogram, aim: Array) -> np.ndarray:
    """Each cell's lowest log-odds from which the predicted error rate is the `aim`.

    No answer is accepted that is likelier wrong than right.
    """
    edges = np.asarray(odds.lower_edges())
    excess = odds.counts * (special.expit(-edges)[None] - aim[:, None])
    within = (excess[:, ::-1].cumsum(1)[:, ::-1] < 0) & (edges >= 0) & (odds.counts > 0)
    lowest = np.where(within, edges, np.inf).min(1)
    return np.minimum(lowest, -special.logit(aim)).astype(np.float32)
