"""A mixture of Gaussians for each class."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._data import reservoir
from jaxuq._data.reservoir import Sample
from jaxuq._methods.protocol import Scores, summed
from jaxuq._methods.registry import register_method
from jaxuq._methods.shared import settings
from jaxuq._methods.shared.by_class import FEWEST_ROWS, ByClass
from jaxuq._numerics import clustering, matrices, pca
from jaxuq._numerics.blockwise import map_by_class
from jaxuq._numerics.clustering import Mixture
from jaxuq._numerics.pca import Principal

_MAX_DISTANCE = 1e30  # A squared distance that rules a component out, yet is finite.


@saved_as("mixture.State")
class State(NamedTuple):
    counts: Array  # Correctly classified rows in the sample, [classes]
    principal: dict[str, Principal]
    mixtures: dict[str, Mixture]  # With a leading axis of classes


def _log_density(mixtures: Mixture, rows: jax.Array, label: jax.Array) -> jax.Array:
    peaks, means, whiteners = (x[label] for x in mixtures)
    whitened = jax.vmap(lambda m, w: matrices.dot(rows - m[None], w))(means, whiteners)
    squared = jnp.minimum(jnp.square(whitened).sum(-1), _MAX_DISTANCE)
    return jax.nn.logsumexp(peaks[:, None] - squared / 2, axis=0)


@register_method("mixture")
@dataclasses.dataclass(frozen=True)
class GaussianMixture(ByClass):
    """The log-density under the predicted class's mixture, summed over layers.

    Mixtures have full covariances, and are fitted by expectation-maximisation to the
    correctly classified rows on a layer's principal axes. The remaining directions
    share one variance, and their constant is left out of the log-density.

    Attributes:
      components: The most Gaussians for a class. Each needs two rows an axis.
      dimensions: The most principal axes.
      ridge: Added to each covariance's diagonal, in units of the axes' mean variance.
      rows: The most training rows to sample.

    References:
      Dempster, Laird and Rubin, Maximum Likelihood from Incomplete Data via the EM
      Algorithm, 1977.
    """

    components: int = 4
    _: dataclasses.KW_ONLY
    dimensions: int = 64
    ridge: float = 0.001
    rows: int = reservoir.ROWS

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.check_non_negative(self, "ridge")
        for name in ("components", "dimensions", "rows"):
            settings.check_count(self, name)

    def _mixture(self, rows: np.ndarray, variance: float) -> Mixture:
        count = np.clip(len(rows) // (2 * rows.shape[1]), 1, self.components)
        try:
            found = clustering.mixture(rows, count, self.ridge * variance)
        except np.linalg.LinAlgError as error:
            raise InputError(
                f"A covariance is singular. Raise `ridge` from {self.ridge}."
            ) from error
        slots = np.arange(self.components)
        peaks, means, whiteners = (x[slots % count] for x in found)
        return Mixture(np.where(slots < count, peaks, -_MAX_DISTANCE), means, whiteners)

    def fit(self, sample: Sample) -> State:
        counts = self._correct_counts(sample, self.rows)
        state = State(counts, {}, {})
        for name, layer in sample.activations.layers.items():
            rows = np.asarray(layer[sample.correct])
            principal = state.principal[name] = pca.fit(rows, self.dimensions)
            z = np.asarray((rows - principal.mean) @ principal.axes)
            mixtures = [
                self._mixture(x if len(x) else z[:1], float(principal.variances.mean()))
                for x in np.split(z, np.cumsum(counts[:-1]))
            ]
            state.mixtures[name] = jax.tree.map(lambda *xs: np.stack(xs), *mixtures)
        return state

    def evaluate(self, state: State, activations: Activations) -> Scores:
        predicted = jnp.asarray(self.output.predict(activations.logits))

        def part(name: str, rows: Array) -> jax.Array:
            z, residual = pca.project(state.principal[name], rows)
            density = map_by_class(
                functools.partial(_log_density, state.mixtures[name]),
                jnp.asarray(z),
                predicted,
                len(state.counts),
            )
            return density - max(rows.shape[1] - z.shape[1], 1) * residual / 2

        parts = {name: part(name, activations.layers[name]) for name in state.mixtures}
        return summed(parts, jnp.asarray(state.counts)[predicted] >= FEWEST_ROWS)
