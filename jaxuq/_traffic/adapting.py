"""`adapt`: a detector that also stops the clusters and marked rows of its traffic."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import checks
from jaxuq._core.sharding import to_host
from jaxuq._core.types import Activations, InputError
from jaxuq._detector.adjustments.clusters import Adaptation
from jaxuq._detector.calibration.chain import calibrate
from jaxuq._detector.calibration.check import check_request
from jaxuq._detector.calibration.request import requested
from jaxuq._detector.detector import Detector, check_detector
from jaxuq._review.updating import with_feedback
from jaxuq._traffic import marking
from jaxuq._traffic.clusters import FALSE_ALARM, Cluster, discover
from jaxuq._traffic.survey import FEWEST_TRAFFIC, Traffic

_KNOWN = 0.25  # A cluster that adds less than this share of its membership is known.


def _checked(
    clusters: Cluster | Sequence[Cluster], detector: Detector
) -> list[Cluster]:
    listed = list(clusters) if isinstance(clusters, Sequence) else [clusters]
    if not all(isinstance(x, Cluster) for x in listed):
        raise InputError(
            "`clusters` takes some of those that jaxuq.discover returned, such as "
            "clusters[:1]. Pass `keep` and calibrate's other arguments by name."
        )
    own = jax.tree.leaves(detector._state)
    for cluster in listed:
        found = jax.tree.leaves(cluster._state)
        if len(found) != len(own) or not all(map(np.array_equal, found, own)):
            raise InputError(
                f"{cluster} was found with a detector of another fit. Call "
                "jaxuq.discover with this one."
            )
    return listed


def _joined(earlier: Adaptation | None, new: Adaptation) -> Adaptation:
    """A class that is in every week's traffic is learnt once, which bounds the cost."""
    if earlier is None:
        return new
    centres = new.memberships[0].centres
    had, wanted = (x.values(centres).max(0) for x in (earlier, new))
    if np.maximum(wanted - had, 0).sum() < _KNOWN * wanted.sum():
        return earlier
    return earlier._replace(
        memberships=earlier.memberships + new.memberships,
        gains=np.vstack([earlier.gains, new.gains]),
        spent=np.union1d(earlier.spent, new.spent),
    )


def _continued(adapted: Detector, earlier: Detector) -> Detector:
    """With what `update` had taught the `earlier` one."""
    before, after = earlier._calibration, adapted._calibration
    if before is None or after is None or not before.is_updated:
        return adapted
    learnt, blank = jax.tree.map(to_host, (before.feedback, after.feedback))
    if not np.array_equal(learnt.stamp, blank.stamp):
        checks.warn(
            "With other `groups`, `per_class` or `amend`, the detector loses what it "
            "has learnt from `update`. Leave those as they were to keep it."
        )
        return adapted
    is_same_goal = before.request.goal == after.request.goal
    return with_feedback(adapted, blank.continued(learnt, is_same_goal))


def adapt(
    detector: Detector,
    traffic: Traffic,
    held_out: Activations,
    clusters: Cluster | Sequence[Cluster] | None = None,
    *,
    marked: Any = None,
    false_alarm: float = FALSE_ALARM,
    **calibration: Any,
) -> Detector:
    """Returns a calibrated detector that also stops the clusters in the traffic.

    It learns which rows belong to them, and lowers those rows' scores. The ones that
    it rejects are `NOVEL`. `p_correct` does not fall, since a new kind of input need
    not be answered wrongly. What an earlier call or `update` learnt is kept.

    Labels for a few rows say more. Rows like those marked `OTHER` are stopped and get a
    low `p_correct`, and a cluster whose marked rows were answered rightly is let
    through. These labels may be any that you chose, so they move no threshold.

    The half of `held_out` that `discover` uses helps to learn, and the other half sets
    the thresholds, so `calibrate`'s guarantees hold. With no cluster, the result is
    `calibrate`'s.

    Args:
      detector: As for `discover`. If it is calibrated, its goal and `per_class` stay
        unless you give others, and `labels` and any other arrays are needed again.
      traffic: As for `discover`. With `marked`, it may be just the marked rows. If
        `clusters` are given, it is read for those rows alone.
      held_out: As for `discover`.
      clusters: Some of those that `discover` found with this detector. By default, all.
      marked: A label for each row of the traffic, which is -100 for most.
      false_alarm: For `discover`, if no `clusters` are given.
      **calibration: The keywords of `calibrate`, such as `keep`, `labels` and `groups`.
    """
    check_detector(detector)
    if detector._calibration is not None:
        calibration = detector._calibration.request.repeated(calibration)
    check_request(detector, requested(**calibration))
    marker = None if marked is None else marking.Marker(detector, traffic, marked)
    if clusters is None:
        if marker is None:
            clusters = discover(detector, traffic, held_out, false_alarm)
        elif marker.rows >= FEWEST_TRAFFIC and detector.method.scores_novelty:
            clusters = discover(detector, marker.batches, held_out, false_alarm)
        else:
            clusters = []

    learnt, others = jax.tree.map(to_host, detector._adaptation), detector._others
    for cluster in _checked(clusters, detector):
        learnt = _joined(learnt, cluster._adaptation)
    if marker is not None:
        learnt, others = marking.applied(marker.marks(), learnt, others)
    changes = jax.tree.map(jnp.asarray, {"_adaptation": learnt, "_others": others})
    adapted = dataclasses.replace(detector, _calibration=None, **changes)
    return _continued(calibrate(adapted, held_out, **calibration), detector)
