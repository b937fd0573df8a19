"""Step 3, for rows marked `OTHER`: the regression that tells rows like them."""

import jax
import numpy as np

from jaxuq._core.sharding import to_host
from jaxuq._detector.adjustments import others
from jaxuq._detector.adjustments.others import Others
from jaxuq._detector.calibration import split
from jaxuq._detector.calibration.held_out import HeldOut
from jaxuq._detector.calibration.request import Request
from jaxuq._detector.evaluation import Evaluation


def fit(
    earlier: Others | None,
    points: np.ndarray,
    found: Evaluation,
    held_out: HeldOut,
    request: Request,
) -> Others | None:
    """From any `earlier` marks, and the held-out rows at these `points`.

    It reads only the half of them that may search. Under `keep` it reads all those that
    are marked, since they count for no guarantee. None if there is no space.
    """
    if not points.shape[1]:
        return None
    marks = jax.tree.map(to_host, earlier) or others.empty(points.shape[1])
    points, valid = np.asarray(others.on_sphere(points)), np.asarray(found.valid)
    half = split.searching(held_out.keys)
    marked = valid & held_out.other & (half | (request.max_error is None))
    marks = others.with_labels(marks, points[marked], held_out.other[marked])
    familiar = valid & ~held_out.other
    raw = np.asarray(found.own_raw)[familiar]
    marks = others.with_held_out(marks, points[familiar & half], raw)
    return others.refitted(marks)[0]
