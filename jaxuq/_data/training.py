"""What a detector records of its training rows, to check later rows against."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._data import copies, projections
from jaxuq._data.audit import Audit
from jaxuq._data.axes import Axes
from jaxuq._data.head import Head
from jaxuq._data.projections import Projections
from jaxuq._data.sampled import SampledStream


@saved_as("detector.Training")
class Training(NamedTuple):
    """What a detector knows of the rows that it was fitted on."""

    fingerprints: Array  # [precisions, k], the least of theirs.
    forms: Array  # [3], the `outputs.forms` that they all had
    heads: dict[str, Head] | None = None  # Under its layer's name, if one was found
    axes: dict[str, Axes] | None = None
    projections: Projections | None = None


def _projections(stream: SampledStream, audit: Audit) -> Projections:
    layers = {name: np.zeros((0, width)) for name, width in stream.given.widths}
    width = projections.columns(layers, np.zeros((0, stream.given.classes))).shape[1]
    sketch = stream.merge_processes(projections.merged, audit.sampled_rows(width))
    return projections.finalize(sketch)


def recorded(stream: SampledStream, audit: Audit) -> Training:
    """The record of all processes' rows, once the fit has read the `stream`."""
    sketch = stream.merge_processes(copies.merged, audit.sketch)
    forms = stream.merge_processes(np.logical_and, audit.forms)
    error = stream.merge_processes(np.minimum, audit.typical_error())
    heads, axes = stream.heads(forms, error), stream.principal_axes()
    sample = _projections(stream, audit)
    training = Training(sketch, forms, heads or None, axes or None, sample)
    with jax.enable_x64(False):
        return jax.tree.map(jnp.asarray, training)
