"""`discover`: crowds of new inputs in unlabelled traffic."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxuq._core.checks import check_share
from jaxuq._core.types import Activations, InputError, PyTree
from jaxuq._detector.adjustments.clusters import Adaptation
from jaxuq._detector.adjustments.membership import Membership
from jaxuq._detector.calibration.request import DEFAULT_KEEP
from jaxuq._detector.detector import Detector
from jaxuq._traffic import floods, membership, scan
from jaxuq._traffic.survey import Survey, Traffic, surveyed

FALSE_ALARM = 0.05
_LEAST_FALSE_ALARM = 0.001
_SHUFFLES, _SHUFFLES_IN_THE_TAIL = 999, 10
_EXAMPLES = 10
_CENTRES = [256] * 4 + [64] * 16  # Of each cluster in turn, which bounds the cost.
_SURE, _SHARE_OF_PEAK = 0.45, 0.7  # A cluster's rows have the lower of these.
_COST = 0.01  # The share of familiar rows that stopping a cluster may stop too.
_GAINS = 4, 50  # Times the gap from the held-out scores' median to the 5th percentile


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Cluster:
    """Like inputs, of which the traffic has many and the held-out rows few or none.

    Attributes:
      rows: Their indices in the traffic, ascending. Batches are counted through.
      examples: Up to ten of those, the most typical first, with no copies.
      share: The share of the traffic that they make up.
      p_value: The chance that traffic like the held-out rows shows so clear a cluster
        anywhere. But for a flood's, it is never below one over the number of shuffles,
        which is 1,000 unless `false_alarm` needs more.
      is_flood: Whether it is one input that came over and over, perhaps with a little
        jitter. That input may be familiar, and it is the only example.
    """

    rows: np.ndarray
    examples: np.ndarray
    share: float
    p_value: float
    is_flood: bool
    _adaptation: Adaptation  # What stops it
    _state: PyTree  # The detector's, in whose space that lies

    def __repr__(self) -> str:
        return (
            f"Cluster({len(self.rows)} {'copies' if self.is_flood else 'rows'}, "
            f"share={self.share:.3g}, "
            f"p_value={self.p_value:.3g}, examples={self.examples.tolist()})"
        )


class _Region(NamedTuple):
    membership: Membership
    left_out: np.ndarray  # Its leave-one-out values in the pool
    least: float
    p_value: float
    is_flood: bool = False


def _floods(survey: Survey) -> Iterator[_Region]:
    for flood in survey.floods:
        values = np.asarray(flood.membership.of(survey.pool.points))
        yield _Region(flood.membership, values, floods.EDGE, flood.p_value, True)


def _crowds(pool: scan.Pool, false_alarm: float) -> Iterator[_Region]:
    """Each is taken out of the pool before the next is looked for."""
    shuffles = max(_SHUFFLES, math.ceil(_SHUFFLES_IN_THE_TAIL / false_alarm))
    random, left, p_value = np.random.default_rng(0), np.arange(len(pool.points)), 0.0
    for centres in _CENTRES:
        ball = scan.best_ball(pool.take(left), shuffles, random)
        if (p_value := max(p_value, ball.p_value)) > false_alarm - floods.FALSE_ALARM:
            return
        inside = np.isin(np.arange(len(pool.points)), left[ball.rows])
        if (seeds := inside & pool.is_traffic).sum() < 2:
            return
        free = np.isin(np.arange(len(pool.points)), left)
        grown, values = membership.grown(pool, seeds, free, centres)
        left = left[~inside[left] & (values[left] < membership.EDGE)]
        # Scattered rows, such as junk, can fill a ball and yet be no crowd.
        if (peak := values[seeds].max()) >= membership.EDGE:
            yield _Region(grown, values, min(_SURE, _SHARE_OF_PEAK * peak), p_value)


def _adaptation(survey: Survey, region: _Region) -> Adaptation:
    """With the greatest gain at which few more held-out rows would be rejected."""
    held_out = ~survey.pool.is_traffic
    scores = np.stack([survey.raw, survey.pool.novelty], 1)[held_out]
    median, low = np.quantile(scores, [0.5, 1 - DEFAULT_KEEP], axis=0)
    units = np.where(median > low, median - low, 1)
    margins, values = (scores[:, 0] - low[0]) / units[0], region.left_out[held_out]
    rejected_at = np.where(margins > 0, margins / values.clip(1e-9) ** 2, np.inf)
    gain = np.quantile(rejected_at, _COST, method="lower").clip(*_GAINS)
    gains, least = (np.array([x], np.float32) for x in (gain * units, membership.EDGE))
    return Adaptation((region.membership,), gains, least, np.unique(survey.spent))


def found_in(detector: Detector, survey: Survey, false_alarm: float) -> list[Cluster]:
    """A row that lies in several regions belongs to the first."""
    if not (regions := [*_floods(survey), *_crowds(survey.pool, false_alarm)]):
        return []
    members: list[list[np.ndarray]] = [[] for _ in regions]
    for records in survey.blocks():
        rows, points = records["row"], records["point"].astype(np.float32)
        for region, found in zip(regions, members, strict=True):
            inside = np.asarray(region.membership.of(points)) >= region.least
            found.append(rows[inside])
            rows, points = rows[~inside], points[~inside]

    def cluster(region: _Region, rows: np.ndarray) -> Cluster:
        pooled = np.isin(survey.rows, rows)
        values = region.membership.of(survey.pool.points[pooled])
        examples = survey.rows[pooled][np.argsort(-values)]
        examples = examples[: 1 if region.is_flood else _EXAMPLES]
        share, learnt = len(rows) / survey.real, _adaptation(survey, region)
        said = rows, examples, share, region.p_value, region.is_flood
        return Cluster(*said, learnt, detector._state)

    clusters = map(cluster, regions, map(np.concatenate, members))
    return [x for x in clusters if len(x.examples) > (0 if x.is_flood else 1)]


def discover(
    detector: Detector,
    traffic: Traffic,
    held_out: Activations,
    false_alarm: float = FALSE_ALARM,
) -> list[Cluster]:
    """Clusters of new inputs in unlabelled traffic, the most significant first.

    A cluster is a crowd of unfamiliar rows that the held-out rows lack. If the traffic
    is like the held-out rows, the list is empty with probability at least
    `1 − false_alarm`, by a permutation test. A known class that has become commoner is
    told by its familiar rows, and is not reported. Copies of an input count once, but a
    flood of them is a cluster of its own, and comes first.

    It searches a sample of 8,192 rows of the traffic and half of the held-out rows,
    which leaves the other half for `adapt`'s thresholds. Then it sorts all of the
    traffic into at most 5 floods and 20 other clusters. It runs on the host, and is
    deterministic.

    Args:
      detector: Of a default method or of `LatentRegression`, calibrated or not.
      traffic: New rows, at least 30. Or batches of them, which are read once and kept
        in a temporary file, at two bytes for each dimension of the detector's space.
      held_out: Familiar rows that were not fitted on, at least 100.
      false_alarm: The chance of any cluster in clean traffic, at least 0.001.
    """
    check_share("false_alarm", false_alarm)
    if false_alarm < _LEAST_FALSE_ALARM:
        raise InputError(
            f"false_alarm={false_alarm} would take too many shuffles. Give at least "
            f"{_LEAST_FALSE_ALARM}."
        )
    with surveyed(detector, traffic, held_out) as survey:
        return found_in(detector, survey, false_alarm)
