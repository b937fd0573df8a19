"""Sbailò and Ghiringhelli's confidence from Gaussians in latent space."""

import dataclasses
import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.checks import warn
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, FewRowsWarning, InputError
from jaxuq._data.stream import Stream
from jaxuq._methods.protocol import Scores
from jaxuq._methods.registry import register_method
from jaxuq._methods.shared import class_statistics, settings
from jaxuq._methods.shared.by_class import FEWEST_ROWS, ByClass
from jaxuq._numerics.gaussian import Gaussians, own_log_kernel
from jaxuq._numerics.quantile_sketch import Quantiles, percentile
from jaxuq._numerics.ramp import joint_position, smoothstep

_TOLERATED_SHIFT = 0.5  # In standard deviations of the squared distance.


@saved_as("latent.State")
class State(NamedTuple):
    counts: jax.Array  # Correctly classified training rows, [classes]
    gaussians: dict[str, Gaussians]
    quantiles: dict[str, Quantiles]  # Of the log-density less its peak


@register_method("latent")
@dataclasses.dataclass(frozen=True)
class LatentGaussian(ByClass):
    """The paper's method: how typical each layer is of the predicted class.

    Each layer gets a Gaussian for each class, fitted to the training rows that the
    network classifies correctly. With `q_α` and `q_β` the percentiles of those rows'
    log-densities, the score of an input predicted as that class is

        ∏ over layers of smoothstep((log-density − q_α) / (q_β − q_α)).

    Where `q_α = q_β`, the ramp is a step. Covariances are divided by the row count, as
    in the authors' code. Percentiles equal NumPy's up to 8,192 rows a class; past that,
    their levels are within about 0.0002.

    Attributes:
      alpha: The percentile, in percent, below which a layer's confidence is 0.
      beta: The percentile above which it is 1. `Detector.retune` changes both.
      ridge: Added to the diagonal of the covariance of the standardised units.
      covariance: `"full"` gives each class its own, as the paper does. `"shared"`
        pools one over the classes, for when they are many or small.
      layers: The names of the layers to use. By default, all.
      rare_classes: What to do about a class with fewer than two correctly classified
        rows: raise an `"error"`, or always `"reject"` predictions of it.

    References:
      Sbailò and Ghiringhelli, Uncertainty Quantification in Deep Neural Networks
      through Statistical Inference on Latent Space, 2023. arXiv:2305.10840.
    """

    alpha: float = 3.0
    beta: float = 50.0
    _: dataclasses.KW_ONLY
    ridge: float = 1e-4
    covariance: Literal["full", "shared"] = "full"

    needs_finite = False
    rereads = True
    bounded = True
    tunable = ("alpha", "beta")

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.check_non_negative(self, "ridge")
        for name in ("alpha", "beta"):  # Array scalars cannot be hashed.
            object.__setattr__(self, name, float(getattr(self, name)))
        if not 0 <= self.alpha < self.beta <= 100:
            raise InputError(
                "Percentiles need 0 ≤ alpha < beta ≤ 100, such as (3, 50), not "
                f"({self.alpha:g}, {self.beta:g})."
            )
        if self.covariance not in ("full", "shared"):
            raise InputError(
                f"`covariance` is 'full' or 'shared', not {self.covariance!r}."
            )

    @property
    def _shared(self) -> bool:
        return self.covariance == "shared"

    def fit_stream(self, stream: Stream) -> State:
        class_statistics.check_memory(stream, self._shared)
        counts, gaussians = class_statistics.fit_gaussians(
            stream, self._shared, self.ridge
        )
        self._check_classes(counts)
        quantiles = class_statistics.fit_quantiles(stream, self._shared, gaussians)
        self._warn_if_tight(counts, quantiles)
        return State(jnp.asarray(counts), gaussians, quantiles)

    def _warn_if_tight(
        self, counts: np.ndarray, quantiles: dict[str, Quantiles]
    ) -> None:
        """Warns where rows lie much nearer to their own fit than new ones will.

        The fitted rows' mean squared distance is the number of dimensions that the
        ridge leaves in play. New rows' is larger by about that times the leverage,
        which matters once it rivals the spread of the distances.
        """
        rows = np.maximum(counts.sum() if self._shared else counts, 1)
        for name, layer in quantiles.items():
            levels, values = jax.device_get(layer)
            dimensions = -2 * np.trapezoid(values, levels)
            # A class also loses a degree of freedom to its own mean.
            leverage = dimensions / rows + 1 / np.maximum(counts, 1)
            spread = np.array(
                [
                    np.ptp(np.interp([0.16, 0.84], *knots))
                    for knots in zip(levels, values, strict=True)
                ]
            )
            excess = dimensions * leverage - _TOLERATED_SHIFT * spread
            k = np.where(counts < FEWEST_ROWS, 0, excess).argmax()
            if excess[k] > 0 and counts[k] >= FEWEST_ROWS:
                warn(
                    f"Class {k} has only {counts[k]} correctly classified rows for "
                    f"layer {name!r}, so its percentiles are too tight and too many "
                    "new rows will be rejected. Set the threshold on held-out rows "
                    "with jaxuq.calibrate, or add rows.",
                    FewRowsWarning,
                )
                return

    def evaluate(self, state: State, activations: Activations) -> Scores:
        predicted = self.output.predict(activations.logits)
        positions = {}
        for name, quantiles in state.quantiles.items():
            rows = activations.layers[name]
            log_kernel = own_log_kernel(state.gaussians[name], rows, predicted)
            low = percentile(quantiles, self.alpha)[predicted]
            high = percentile(quantiles, self.beta)[predicted]
            # Where the percentiles coincide, the ramp becomes a step just below them.
            span = jnp.maximum(high - low, 1e-6 * (1 - high))
            positions[name] = 1 + (log_kernel - high) / span

        factors = {name: smoothstep(t) for name, t in positions.items()}
        confidence = functools.reduce(jnp.multiply, factors.values())
        fitted = state.counts[predicted] >= FEWEST_ROWS
        raw = jnp.where(fitted, joint_position(list(positions.values())), -jnp.inf)
        return Scores(raw, positions, confidence, factors)
