"""Trust in a regressor: nearness to training rows that it predicts alike, and well."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.checks import LARGEST_NORM, check_share
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._data import reservoir
from jaxuq._data.reservoir import Sample
from jaxuq._kinds import REGRESSION
from jaxuq._methods.protocol import Method, Scores, summed
from jaxuq._methods.registry import register_method
from jaxuq._methods.regression import errors
from jaxuq._methods.shared import lengths, settings, validation
from jaxuq._numerics import knn, matrices, pca
from jaxuq._numerics.knn import Bank
from jaxuq._numerics.pca import Principal

_AXES = 128
_FEWEST_ROWS = 8

# Saved detectors are scored with this, so it never changes.
_DISTANCE_FLOOR = 1e-4  # Added to squared distances, or rounding would decide them.


@saved_as("regression.Standardization")
class Standardization(NamedTuple):
    mean: Array  # [outputs]
    spread: Array  # [outputs]


@saved_as("regression.State")
class State(NamedTuple):
    outputs: Standardization  # Of the predictions
    principal: dict[str, Principal]
    banks: dict[str, Bank]
    threshold: Array  # [1]
    usual_lengths: dict[str, lengths.Range]
    errors: errors.LocalErrors | None  # None only while it is fitted


@jax.jit
def _embed(
    outputs: Standardization, principal: Principal, rows: Array, predictions: Array
) -> tuple[jax.Array, jax.Array]:
    """Whitened rows beside their predictions, and the squared distance off the axes."""
    coordinates, residual = pca.project(principal, rows)
    axes = len(principal.variances)
    whitened = coordinates * jax.lax.rsqrt(axes * principal.variances)[None]
    standard = (predictions - outputs.mean[None]) / outputs.spread[None]
    standard = jnp.clip(standard, -LARGEST_NORM, LARGEST_NORM)
    return jnp.hstack([whitened, standard / len(outputs.mean) ** 0.5]), residual / axes


def _log_distance(k: int, state: State, name: str, rows: Activations) -> jax.Array:
    """In one layer, the log squared distance to the well-predicted rows."""
    layer = rows.layers[name]
    points, off = _embed(state.outputs, state.principal[name], layer, rows.logits)
    offsets = knn.offsets(state.banks[name], k, points, _DISTANCE_FLOOR)
    squared = jnp.square(offsets).sum(1) + off
    penalty = lengths.penalty(state.usual_lengths[name], layer)
    return jnp.log(squared + _DISTANCE_FLOOR) + penalty


@functools.partial(jax.jit, static_argnums=0)
def _log_distances(k: int, state: State, rows: Activations) -> dict[str, jax.Array]:
    return {name: _log_distance(k, state, name, rows) for name in state.banks}


def _standardization(values: np.ndarray) -> Standardization:
    """A column that never varies takes its size for its spread."""
    mean, spread = (f(values, 0, np.float64) for f in (np.nanmean, np.nanstd))
    size = np.maximum(np.abs(mean), matrices.LEAST_VARIANCE**0.5)
    return Standardization(*np.array([mean, np.where(spread > 0, spread, size)], "f4"))


def _losses(sample: Sample) -> np.ndarray:
    """Each row's mean squared error over the targets that it has, on one footing."""
    misses = np.abs(sample.labels.astype(np.float64) - sample.activations.logits)
    for k in np.flatnonzero(np.isnan(misses).all(0)):
        raise InputError(
            f"Output {k} has no target in any of the {len(misses)} training rows. Give "
            "it some, or leave it out of the predictions and the targets."
        )
    return np.nanmean(np.square(misses / (np.nanmean(misses, 0) + 1e-300)), 1)


@register_method("regression")
@dataclasses.dataclass(frozen=True)
class LatentRegression(Method):
    """For a regressor, whose predictions stand in the place of the logits.

    An input is compared with the well-predicted training rows whose prediction is
    similar, as Sbailò and Ghiringhelli propose. Each layer is whitened, and the
    standardised prediction is appended with the same total variance. With `d` the
    distance to the `k`-th nearest of those rows there, the raw score is the mean over
    layers of `−log d²`. There are no bins, so it is continuous. The score is its
    sigmoid, shifted to be above 0.5 for 95% of some training rows that were set aside.
    A row far shorter or longer than the training rows, as zeros are, is penalised.

    For `interval`, a row's error is expected to follow those of its 32 nearest training
    rows in each layer, and how far their targets lie from its prediction. It grows with
    `d`, and for an unfamiliar row tends to the error of a guess. A target may be NaN.

    Attributes:
      k: Which neighbour to measure to.
      well_predicted: The share of the training rows, those of least error, that count.
      rows: The most training rows to sample. Memory and time follow this.
      layers: The names of the layers to use. By default, all.
    """

    k: int = 1
    _: dataclasses.KW_ONLY
    well_predicted: float = 0.9
    rows: int = reservoir.ROWS

    bounded = True
    reads_input = True
    output = REGRESSION

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.check_count(self, "k")
        settings.check_count(self, "rows", _FEWEST_ROWS)
        check_share("well_predicted", self.well_predicted, or_all=True)
        object.__setattr__(self, "well_predicted", float(self.well_predicted))

    def fit(self, sample: Sample) -> State:
        loss = _losses(sample)
        held = validation.split(sample, self.output)
        if held.sum() < 2:
            raise InputError(
                f"LatentRegression needs about {_FEWEST_ROWS} distinct training rows, "
                f"and these {len(held)} have too few. Add rows."
            )
        validation.check_size(held.sum())
        good = ~held & (loss <= np.quantile(loss[~held], self.well_predicted))
        if good.sum() < self.k:
            raise InputError(
                f"k={self.k} needs as many well-predicted rows, but there are "
                f"{good.sum()}. Lower `k`, or raise `well_predicted`."
            )

        predictions = np.asarray(sample.activations.logits)
        outputs, layers = _standardization(predictions), sample.activations.layers
        usual = {name: lengths.fit(np.asarray(x[~held])) for name, x in layers.items()}
        state = State(outputs, {}, {}, np.zeros(1, np.float32), usual, None)
        for name, layer in layers.items():
            rows = np.asarray(layer[good])
            principal = state.principal[name] = pca.fit(rows, _AXES)
            points, _ = _embed(outputs, principal, rows, predictions[good])
            state.banks[name] = knn.bank(points, self.k)

        distances = _log_distances(self.k, state, sample.activations[held])
        distances = jax.device_get(distances)
        raw = -np.mean(list(distances.values()), 0)
        spread = np.asarray(_standardization(sample.labels).spread)
        return state._replace(
            threshold=validation.threshold(raw, sample.weights[held]),
            errors=errors.fit(sample, state.principal, spread, distances),
        )

    def evaluate(self, state: State, activations: Activations) -> Scores:
        distances = _log_distances(self.k, state, activations)
        scores = summed(
            {k: -(x + state.threshold) / len(distances) for k, x in distances.items()}
        )
        assert state.errors is not None
        return state.errors.added_to(scores, state.principal, activations, distances)

    def embed(self, state: State, activations: Activations) -> jax.Array:
        parts = [
            _embed(state.outputs, x, activations.layers[name], activations.logits)[0]
            for name, x in sorted(state.principal.items())
        ]
        return jnp.hstack(parts) / len(parts) ** 0.5
