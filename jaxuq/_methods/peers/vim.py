"""Virtual-logit matching."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from scipy import linalg

from jaxuq._core import outputs
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._data import reservoir
from jaxuq._data.reservoir import Sample
from jaxuq._methods.protocol import Method, Scores, summed
from jaxuq._methods.registry import register_method
from jaxuq._methods.shared import linear_head, settings
from jaxuq._numerics import matrices


@saved_as("vim.Residual")
class Residual(NamedTuple):
    """The virtual logit of `x` is the length of `(x − mean) axes + shift`."""

    mean: Array  # [width]
    axes: Array  # [width, width − dimensions]
    shift: Array  # [width − dimensions]


def _minus_virtual_logit(residual: Residual, rows: Array) -> jax.Array:
    mean, axes, shift = residual
    return -matrices.lengths(matrices.dot(rows - mean[None], axes) + shift[None])


@dataclasses.dataclass(frozen=True)
class OnResiduals(Method):
    """The settings of a method that measures distance from the principal subspace."""

    _: dataclasses.KW_ONLY
    dimensions: int | None = None
    rows: int = reservoir.ROWS

    needs_logits = "values"

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.check_count(self, "rows")
        if self.dimensions is not None:
            settings.check_count(self, "dimensions")


@register_method("vim")
@dataclasses.dataclass(frozen=True)
class ViM(OnResiduals):
    """`log Σ exp(logit)`, less a row's scaled distance from the principal subspace.

    As published, it reads the last hidden layer alone: pass `layers=["logits:input"]`.
    With several, it subtracts their mean. The output layer's weights, which fix the
    origin of the subspace, are recovered from the logits by least squares. Distances
    are scaled to the mean largest logit or, if that is negative, its lead over the
    mean.

    Attributes:
      dimensions: Of the principal subspace. By default, half of a layer's width.
      rows: The most training rows to sample.

    References:
      Wang, Li, Feng and Zhang, ViM: Out-Of-Distribution with Virtual-logit Matching,
      2022.
    """

    needs_labels = False

    def _residual(
        self, name: str, layer: Array, sample: Sample, size: float
    ) -> Residual:
        """The residual whose mean length over the training rows is `size`."""
        mean = np.average(layer, 0, sample.weights.astype(np.float64))
        centred = layer - mean
        shares = sample.weights / sample.weights.sum(dtype=np.float64)
        covariance = (shares * centred.T) @ centred
        weights, bias = linear_head.recover(layer, sample.activations.logits)
        offset = mean + bias @ linalg.pinv(weights, rtol=1e-5)  # From the origin.
        moments, axes = linalg.eigh(covariance + np.outer(offset, offset))
        kept = self.dimensions or len(mean) // 2
        spare = max(len(mean) - kept, 0)
        if not moments[:spare].sum() > 1e-14 * moments.sum():
            raise InputError(
                f"The rows of layer {name!r} lie within {kept} dimensions, which "
                "leaves ViM no residual. Lower `dimensions`, or add rows."
            )
        axes = axes[:, :spare]
        axes *= size / (shares @ np.linalg.norm(centred @ axes + offset @ axes, axis=1))
        shift = (offset + (mean.astype(np.float32) - mean)) @ axes
        return Residual(*(x.astype(np.float32) for x in (mean, axes, shift)))

    def fit(self, sample: Sample) -> dict[str, Residual]:
        rows = sample.activations
        if "logits" in rows.layers:
            raise InputError("ViM calls one of its parts 'logits'. Rename that layer.")
        largest = np.average(rows.logits.max(1), weights=sample.weights)
        if largest <= 0:  # The published scale would turn the residual's sign.
            typical = np.mean(rows.logits, 1, where=~outputs.masked(rows.logits))
            largest -= np.average(typical, weights=sample.weights)
        return {
            name: self._residual(name, x, sample, largest / len(rows.layers))
            for name, x in rows.layers.items()
        }

    def evaluate(self, state: dict[str, Residual], activations: Activations) -> Scores:
        parts = {
            name: _minus_virtual_logit(residual, activations.layers[name])
            for name, residual in state.items()
        }
        return summed(parts | {"logits": jax.nn.logsumexp(activations.logits, -1)})
