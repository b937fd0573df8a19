"""All that reads or scores a file of an earlier format.

Importing the package registers the earlier states' names, by which `load` finds them,
and the earlier names of layers, by which `capture` does.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxuq._core.groups import encoded
from jaxuq._detector.detector import Detector
from jaxuq._migrations import (
    distances2,
    distances3,
    heads,
    layers,
    monitors,
    records,
    regression,
    version1,
)

__all__ = [
    "distances2",
    "distances3",
    "heads",
    "layers",
    "monitors",
    "records",
    "regression",
    "upgraded",
    "version1",
]

_STEP = 1e-12  # A `junk_scale` under which all junk gets the probabilities of a guess.


def upgraded(detector: Detector) -> Detector:
    """A loaded detector, with the fields that its format lacked."""
    detector = heads.upgraded(detector)
    if (calibration := detector._calibration) is None:
        return detector
    if calibration.junk_limit is not None and calibration.junk_scale is None:
        step = jnp.array([_STEP], jnp.float32)
        calibration = dataclasses.replace(calibration, junk_scale=step)
    if calibration.groups is not None and calibration.group_names is None:
        # Format 3 kept the ids alone, from which no name can be recovered.
        names = encoded([f"the group with id {k}" for k in calibration.groups.tolist()])
        calibration = dataclasses.replace(calibration, group_names=jnp.asarray(names))
    if isinstance(calibration.errors, jax.Array):
        errors = regression.scaled_errors(calibration.errors, calibration.counts)
        calibration = dataclasses.replace(calibration, errors=errors)
    return dataclasses.replace(detector, _calibration=calibration)
