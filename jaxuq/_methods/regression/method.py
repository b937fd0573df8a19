"""Trust in a regressor: nearness to training rows that it predicts well."""

import dataclasses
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
from jaxuq._methods import familiarity
from jaxuq._methods.familiarity import Familiarity
from jaxuq._methods.protocol import Method, Scores
from jaxuq._methods.registry import register_method
from jaxuq._methods.regression import errors, landmarks, large
from jaxuq._methods.regression.errors import ErrorModel
from jaxuq._methods.regression.landmarks import Landmarks
from jaxuq._methods.shared import settings
from jaxuq._numerics.blockwise import map_blocks, map_host_blocks

_AXES, _WHITENING, _OFF_WEIGHT = 64, 0.5, 4
_BLOCK = 64


@saved_as("regression.Fitted")
class State(NamedTuple):
    """The state of earlier releases has the same two methods."""

    familiarity: Familiarity
    landmarks: Landmarks
    errors: ErrorModel

    def evaluate(self, rows: Activations, k: int) -> Scores:
        """As `Method.evaluate`."""
        placed = self.familiarity.frame.place(rows.layers)

        def measure(block: tuple[Array, ...]) -> tuple[Array, jax.Array]:
            points, off_axes, predictions = block
            squared = self.landmarks.squared_distances(points)
            local = self.errors.local(landmarks.kernel(squared), predictions)
            return self.landmarks.to_well_predicted(squared, off_axes, k), local

        squared, local = map_blocks(
            measure, (placed.points, placed.off_axes, rows.logits), _BLOCK
        )
        log_distances = placed.log_distances(squared)
        found = self.familiarity.scores(rows.layers, placed, log_distances)
        overflowed = jnp.abs(rows.logits) / self.errors.guess_error[None] > LARGEST_NORM
        return found._replace(
            raw=jnp.where(overflowed.any(1), -jnp.inf, found.raw),
            error_terms=self.errors.terms(local, rows.logits, log_distances),
            error_growth=self.errors.growth(rows.logits, log_distances),
        )

    def embed(self, rows: Activations) -> Array:
        """As `Method.embed`."""
        return self.familiarity.frame.place(rows.layers).points


def _losses(sample: Sample, magnitudes: np.ndarray) -> np.ndarray:
    """Each row's mean squared error over the targets that it has, on one footing.

    A large prediction may err in proportion.
    """
    misses = np.abs(sample.labels.astype(np.float64) - sample.activations.logits)
    misses /= np.maximum(magnitudes, 1)[:, None]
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

    The layers are half whitened, weighted by the dimensions that their rows fill, and
    joined on their principal axes. Up to 4,096 training rows are kept there as
    landmarks. The raw score is `−log d²`, where `d` is the distance to the `k`-th
    nearest landmark that the model predicts well. The prediction has no part in it, so
    a change that leaves the layers as they are, such as a molecule's rotation, is not
    novel. A row far from all training rows in any one layer is junk, as in
    `LatentDistances`. The landmarks of the largest predictions reach farther, so that
    those keep their share. The score is above 0.5 for 95% of some rows set aside.

    For `interval`, a row's error is expected to follow those of the training rows
    around it, and how far their targets lie from its prediction. It grows with `d`, and
    an unfamiliar row's interval tends to the spread of the targets. These may be NaN.

    Attributes:
      k: Which landmark to measure to. The nearest is the quickest.
      well_predicted: The share of the training rows, those of least error, that count.
      rows: The most training rows to sample. The fit's memory and time follow this.
      layers: The names of the layers to use. By default, all.
    """

    k: int = 1
    _: dataclasses.KW_ONLY
    well_predicted: float = 0.9
    rows: int = reservoir.ROWS

    bounded = True
    needs_finite = False
    reads_input = True
    output = REGRESSION

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.check_count(self, "k")
        settings.check_count(self, "rows", familiarity.FEWEST_ROWS)
        check_share("well_predicted", self.well_predicted, or_all=True)
        object.__setattr__(self, "well_predicted", float(self.well_predicted))

    def fit(self, sample: Sample) -> State:
        magnitudes = large.magnitudes(np.asarray(sample.activations.logits))
        loss, held = (
            _losses(sample, magnitudes),
            familiarity.validation_rows(self, sample),
        )
        layers = familiarity.fit_layers(
            sample.activations.layers, ~held, axes=_AXES, normalize=False
        )
        frame, points = familiarity.join(
            layers,
            ~held,
            weights={name: x.dimensions for name, x in layers.items()},
            axes=_AXES,
            off_weight=_OFF_WEIGHT,
            whitening=_WHITENING,
        )
        good = ~held & (loss <= np.quantile(loss[~held], self.well_predicted))
        kept, rows, cells = landmarks.fit(points, held, good, sample.labels.shape[1])
        if (count := np.sum(kept.well_predicted)) < self.k:
            raise InputError(
                f"k={self.k} needs as many well-predicted landmarks, but there are "
                f"{count}. Lower `k`, or raise `well_predicted`."
            )

        def measure(block: np.ndarray, discounts: np.ndarray) -> tuple[Array, Array]:
            """From these rows to the other landmarks: squared, and as a logarithm."""
            placed = frame.place(sample.activations[block].layers)
            squared = kept.squared_distances(placed.points)
            squared = np.where(rows[None] == block[:, None, None], np.inf, squared)
            reaching = kept._replace(discounts=discounts[rows])
            squared = reaching.to_well_predicted(squared, placed.off_axes, self.k)
            return squared, placed.log_distances(squared)

        discounts = np.ones(len(points), np.float32)
        if count > self.k:  # A landmark has `k` others to measure to.
            discounts = large.discounts(magnitudes, good, lambda *x: measure(*x)[1])
        kept = kept._replace(discounts=discounts[rows])
        squared = map_host_blocks(
            lambda x: measure(x, discounts)[0], np.flatnonzero(held)
        )
        fitted, usual = familiarity.fit(sample, held, layers, frame, points, squared)
        head = errors.fit(sample, cells, kept.well_predicted.size, usual)
        return State(fitted, kept, head)

    def evaluate(self, state: State, activations: Activations) -> Scores:
        return state.evaluate(activations, self.k)

    def target_limits(self, state: State) -> Array | None:
        return getattr(state.errors, "target_limits", None)

    def embed(self, state: State, activations: Activations) -> Array:
        return state.embed(activations)
