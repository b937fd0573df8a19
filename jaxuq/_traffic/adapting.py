"""`adapt`: a detector that also stops the clusters in its traffic."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.sharding import to_host
from jaxuq._core.types import Activations, InputError
from jaxuq._detector.adjustments.clusters import Adaptation
from jaxuq._detector.calibration.chain import calibrate
from jaxuq._detector.calibration.check import check_request
from jaxuq._detector.calibration.request import requested
from jaxuq._detector.detector import Detector, check_detector
from jaxuq._traffic.clusters import FALSE_ALARM, Cluster, discover
from jaxuq._traffic.survey import Traffic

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


def adapt(
    detector: Detector,
    traffic: Traffic,
    held_out: Activations,
    clusters: Cluster | Sequence[Cluster] | None = None,
    *,
    false_alarm: float = FALSE_ALARM,
    **calibration: Any,
) -> Detector:
    """Returns a calibrated detector that also stops the clusters in the traffic.

    It learns which rows belong to them, and lowers those rows' scores. The ones that
    it rejects are `NOVEL`. `p_correct` does not fall, since a new kind of input need
    not be answered wrongly. What an earlier call learnt is kept.

    The half of `held_out` that `discover` uses helps to learn, and the other half sets
    the thresholds, so `calibrate`'s guarantees hold. With no cluster, the result is
    `calibrate`'s.

    Args:
      detector: As for `discover`. If it is calibrated, its goal and `per_class` stay
        unless you give others, and `labels` and any other arrays are needed again.
      traffic: As for `discover`. It is not read again if `clusters` are given.
      held_out: As for `discover`.
      clusters: Some of those that `discover` found with this detector. By default, all.
      false_alarm: For `discover`, if no `clusters` are given.
      **calibration: The keywords of `calibrate`, such as `keep`, `labels` and `groups`.
    """
    check_detector(detector)
    if detector._calibration is not None:
        calibration = detector._calibration.request.repeated(calibration)
    check_request(detector, requested(**calibration))
    if clusters is None:
        clusters = discover(detector, traffic, held_out, false_alarm)
    learnt = jax.tree.map(to_host, detector._adaptation)
    for cluster in _checked(clusters, detector):
        learnt = _joined(learnt, cluster._adaptation)
    adaptation = jax.tree.map(jnp.asarray, learnt)
    adapted = dataclasses.replace(detector, _adaptation=adaptation)
    return calibrate(adapted, held_out, **calibration)
