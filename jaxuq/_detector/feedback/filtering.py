"""A regression's coefficients as a normal posterior that forgets, so that they move.

Each batch's posterior is the next one's prior, by Laplace's approximation, after it has
relaxed towards the first prior (McCormick, Raftery, Madigan and Burd, 2012).
"""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics import newton
from jaxuq._numerics.newton import Derivatives, Loss, Prior


@saved_as("feedback.Posterior")
class Posterior(NamedTuple):
    mean: Array  # [coefficients]
    precision: Array  # [coefficients, coefficients]


def started(prior: Prior) -> Posterior:
    """Before any row."""
    return Posterior(np.float32(prior.mean), np.diag(np.float32(prior.precisions)))  # type: ignore[arg-type]


def updated(before: Posterior, loss: Loss, prior: Prior, kept: float) -> Posterior:
    """After the rows of this `loss`, with the share `kept` of what came before."""
    mean, precision = np.float64(before.mean), kept * np.float64(before.precision)

    def total(coefficients: np.ndarray) -> tuple[float, Derivatives]:
        (value, derivatives), step = loss(coefficients), coefficients - mean

        def summed() -> tuple[np.ndarray, np.ndarray]:
            gradient, hessian = derivatives()
            return gradient + precision @ step, hessian + precision

        return value + step @ precision @ step / 2, summed

    forgotten = Prior(prior.mean, (1 - kept) * prior.precisions)
    found = newton.minimize(total, forgotten, np.asarray(mean))
    after = found.coefficients, found.root.T @ found.root
    return Posterior(*(x.astype(np.float32) for x in after))
