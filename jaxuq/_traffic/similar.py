"""`nearest`: the reference rows that a detector finds most like a row."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import padding, positions
from jaxuq._core.types import Activations, InputError
from jaxuq._detector import path
from jaxuq._detector.detector import Detector
from jaxuq._detector.scoring import embedded
from jaxuq._numerics import knn

Embedded = tuple[jax.Array, jax.Array]  # Points, and which are valid


@functools.partial(jax.jit, static_argnums=0)
def _neighbours(
    k: int, reference: Embedded, rows: Embedded
) -> tuple[jax.Array, jax.Array]:
    """Indices and distances, with -1 and infinity where either row is not valid."""
    (points, usable), (queries, valid) = reference, rows
    found = knn.nearest_usable(queries, points, usable, k)
    # Inner products cancel for rows that are near, and differences do not.
    distances = jnp.linalg.norm(queries[:, None] - points[found], axis=2)
    real = valid[:, None] & usable[found]
    distances, found = jnp.where(real, distances, jnp.inf), jnp.where(real, found, -1)
    distances, found = jax.lax.sort_key_val(distances, found)
    return found, distances


def nearest(
    detector: Detector, rows: Activations, reference: Activations, k: int = 5
) -> tuple[jax.Array, jax.Array]:
    """The `k` reference rows that are most like each row, and their distances.

    With the training rows as `reference`, it shows what the model took an input for.
    The distances are Euclidean, in the detector's own space, where two unrelated rows
    lie about 1.4 apart. A row that is padding or is not finite has no neighbours, and
    is nobody's: an index of -1 and an infinite distance stand for none.

    Args:
      detector: Of a default method or of `LatentRegression`, calibrated or not.
      rows: The rows to look up.
      reference: The rows to search. Any positions are counted through, row by row.
      k: How many to give. Static under `jit`.

    Returns:
      The indices and the distances, each `[n, k]`, nearest first.
    """
    queries, shape = path.admit(detector, rows)
    searched, _ = path.admit(detector, reference, lone_row=False)
    count = len(searched.logits)
    if not isinstance(k, int | np.integer) or k is True or not 1 <= k <= count:
        raise InputError(
            f"`k` must be a whole number from 1 to the {count} rows of `reference`, "
            f"not {k!r}. Lower it, or give more rows."
        )
    points = path.answer(embedded, detector, searched)
    if not len(queries.logits):
        return jnp.zeros((*shape, k), jnp.int32), jnp.zeros((*shape, k), jnp.float32)
    search = functools.partial(_neighbours, int(k), points)
    found = padding.in_chunks(search, path.answer(embedded, detector, queries))
    return padding.rearrange(lambda x: positions.unflattened(x, shape), found)
