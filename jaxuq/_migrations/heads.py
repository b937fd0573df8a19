"""The heads that releases up to 0.3 recorded, of at most 16 evenly spaced outputs."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from jaxuq._detector.detector import Detector

_COLUMNS = 16


def upgraded(detector: Detector) -> Detector:
    """With its head's columns counted among all outputs, and not the spaced ones."""
    if (training := detector._training) is None or not training.heads:
        return detector
    [(name, head)] = training.heads.items()
    if head.outputs is not None:
        return detector
    outputs = detector.method.output.width(detector._signature.classes)
    columns = np.asarray(head.columns) * math.ceil(outputs / _COLUMNS)
    head = head._replace(
        columns=jnp.asarray(columns), outputs=jnp.asarray(np.array([outputs], np.int32))
    )
    return dataclasses.replace(
        detector, _training=training._replace(heads={name: head})
    )
