"""Step 3: the method learns some of its weights again, from the tuning rows' labels."""

import jax
import numpy as np

from jaxuq._core import checks
from jaxuq._core.sharding import to_host
from jaxuq._core.types import Activations, PyTree
from jaxuq._detector.calibration.held_out import HeldOut
from jaxuq._detector.detector import Detector
from jaxuq._detector.path import Rows


def learned(
    detector: Detector, rows: Rows, held_out: HeldOut, tuning: np.ndarray
) -> dict[str, PyTree] | None:
    """New values for some fields of the state, if the method has any to learn."""
    method, used = detector.method, tuning & held_out.labelled & ~held_out.other
    if held_out.labels is None or not method.writes("learn") or not used.any():
        return None
    arrays = rows.layers, rows.logits
    layers, logits = jax.tree.map(lambda x: checks.as_float32(to_host(x)[used]), arrays)
    chosen = Activations(layers, method.output.canonical(logits))
    with jax.set_mesh(None):
        found = method.learn(detector._state, chosen, held_out.labels[used])
    return dict(found) or None
