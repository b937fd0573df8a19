"""What a detector records of its training rows, to check later rows against."""

import logging
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import checks
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._data import copies, projections
from jaxuq._data.audit import Audit
from jaxuq._data.origin.axes import Axes
from jaxuq._data.origin.head import Head
from jaxuq._data.origin.weights import Fingerprint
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
    weights: Fingerprint | None = None  # If the rows came from `capture`


def _projections(stream: SampledStream, audit: Audit) -> Projections:
    layers = {name: np.zeros((0, width)) for name, width in stream.signature.widths}
    width = projections.columns(layers, np.zeros((0, stream.given.classes))).shape[1]
    sketch = stream.merge_processes(projections.merged, audit.sampled_rows(width))
    return projections.finalize(sketch)


def _say_unchecked(layer: str | None) -> None:
    """Says that a changed model may go unnoticed: warns if a `layer` feeds the head."""
    consequence = (
        "so a change of model may go unnoticed. Fit again after any training, or take "
        "the rows from a direct call of jaxuq.capture's result, which has the weights."
    )
    if layer is None:
        logging.getLogger("jaxuq").info(
            "The rows show no output layer, %s", consequence
        )
    else:
        checks.warn(
            f"The outputs are no affine function of layer {layer!r}, as under a cosine "
            f"head or capped logits, {consequence}"
        )


def recorded(stream: SampledStream, audit: Audit) -> Training:
    """The record of all processes' rows, once the fit has read the `stream`."""
    sketch = stream.merge_processes(copies.merged, audit.sketch)
    forms = stream.merge_processes(np.logical_and, audit.forms)
    error = stream.merge_processes(np.minimum, audit.typical_error())
    heads, axes = stream.heads(forms, error), stream.principal_axes()
    sample = _projections(stream, audit)
    is_known = stream.merge_processes(
        np.logical_and, np.bool_(bool(stream.fingerprint))
    )
    if not (heads or is_known):
        _say_unchecked(stream.behind_link(forms))
    weights = stream.fingerprint if is_known else None
    training = Training(sketch, forms, heads or None, axes or None, sample, weights)
    with jax.enable_x64(False):
        return jax.tree.map(jnp.asarray, training)
