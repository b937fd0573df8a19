"""Logistic regression: binary, multinomial, and with a validated ridge penalty."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from jaxuq._core.types import Array
from jaxuq._numerics import newton
from jaxuq._numerics.newton import Derivatives, Prior

_DAMPING = 1e-5  # Keeps a Hessian that was summed in float32 positive definite.


class Fit(NamedTuple):
    """The log-odds of a row `x` are `x @ slopes + intercept`.

    Attributes:
      left_out: Each row's log-odds, had the fit been made without it.
      loss: Their mean log loss.
    """

    slopes: np.ndarray
    intercept: float
    penalty: float
    left_out: np.ndarray
    loss: float


def joint_log_odds(log_odds: Array) -> Array:
    """The log-odds that independent events all happen. Theirs must be below 80."""
    xp = log_odds.__array_namespace__()
    total = -xp.logaddexp(0, -log_odds).sum(1)
    return total - xp.log(-xp.expm1(total))


def _loss(odds: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    return float(weights @ (np.logaddexp(0, odds) - y * odds))


def _curvature(odds: np.ndarray, weights: np.ndarray) -> np.ndarray:
    p = special.expit(odds)
    return weights * p * (1 - p)


def binary_loss(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> newton.Loss:
    """The loss of `binary`. A `y` between 0 and 1 is the probability of a 1."""

    def loss(coefficients: np.ndarray) -> tuple[float, Derivatives]:
        odds = x @ coefficients

        def derivatives() -> tuple[np.ndarray, np.ndarray]:
            scaled = x * np.sqrt(_curvature(odds, weights))[:, None]
            return (weights * (special.expit(odds) - y)) @ x, scaled.T @ scaled

        return _loss(odds, y, weights), derivatives

    return loss


def binary(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, prior: Prior
) -> np.ndarray:
    """The most probable coefficients, where the log-odds of `y` are `x @ coefficients`.

    Args:
      x: `[n, coefficients]`.
      y: Zeros and ones, `[n]`.
      weights: How many rows each counts as, `[n]`.
      prior: What the coefficients lean towards.
    """
    loss = binary_loss(np.asarray(x, np.float64), y, weights)
    return newton.minimize(loss, prior).coefficients.astype(np.float32)


def multinomial_loss(x: Array, labels: np.ndarray, weights: np.ndarray) -> newton.Loss:
    """The loss that `multinomial` minimises."""
    leads = np.array(x.swapaxes(0, 1), np.float32, order="C")
    leads -= leads[:, np.arange(len(labels)), labels, None]

    def loss(coefficients: np.ndarray) -> tuple[float, Derivatives]:
        logits = np.tensordot(coefficients.astype(np.float32), leads, 1)
        peaks = logits.max(1, keepdims=True)
        odds = np.exp(np.maximum(logits - peaks, -40))  # Subnormal ones would be slow.
        totals = odds.sum(1, keepdims=True)

        def derivatives() -> tuple[np.ndarray, np.ndarray]:
            probabilities = odds / totals
            means = np.einsum("mnk,nk->mn", leads, probabilities)
            spread = leads - means[..., None]
            spread *= np.sqrt(weights[:, None] * probabilities, dtype=np.float32)
            spread = spread.reshape(len(leads), -1)
            hessian = (spread @ spread.T).astype(np.float64)
            hessian += np.diag(_DAMPING * hessian.diagonal())
            return means.astype(np.float64) @ weights, hessian

        return weights @ (peaks + np.log(totals))[:, 0].astype(np.float64), derivatives

    return loss


def multinomial(
    x: Array, labels: np.ndarray, weights: np.ndarray, prior: Prior
) -> np.ndarray:
    """The most probable coefficients, where a row's logits are `coefficients @ row`.

    Args:
      x: `[n, coefficients, classes]`.
      labels: The true classes, `[n]`.
      weights: How many rows each counts as, `[n]`.
      prior: What the coefficients lean towards.
    """
    loss = multinomial_loss(x, labels, weights)
    return newton.minimize(loss, prior).coefficients.astype(np.float32)


def fit(
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    penalty: float,
    start: Fit | None = None,
) -> Fit:
    """Minimises `Σ weight · log loss + penalty · |slopes|² / 2`, by Newton's method.

    Leaving a row out is approximated by one Newton step from the full fit, so all `n`
    folds together cost one more step (Rad and Maleki, A scalable estimate of the
    extra-sample prediction error via approximate leave-one-out, 2020).
    """
    x = np.column_stack([x, np.ones(len(x))])
    ridge = np.append(np.full(x.shape[1] - 1, penalty), 1e-9)  # The intercept is free.
    prior = Prior(np.zeros(len(ridge)), ridge)
    guess = np.append(start.slopes, start.intercept) if start else None
    found = newton.minimize(binary_loss(x, y, weights), prior, guess, weights.sum())

    w = found.coefficients
    odds, curvature = x @ w, _curvature(x @ found.previous, weights)
    leverage = np.square(linalg.solve_triangular(found.root, x.T, trans="T")).sum(0)
    influence = weights * (special.expit(odds) - y) * leverage
    left_out = odds + influence / np.maximum(1 - curvature * leverage, 1e-9)
    loss = _loss(left_out, y, weights) / weights.sum()
    return Fit(w[:-1], float(w[-1]), penalty, left_out, loss)


def validated(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Fit:
    """The fit with the least leave-one-out loss, for centred `x` and weights near 1.

    The penalty starts at ten times the mean squared length of a row, and is multiplied
    or divided by √10 for as long as that helps, up to eight times.
    """
    size = float(np.square(x).sum(1).mean())
    first = best = fit(x, y, weights, 10 * size or 1.0)
    for factor in (10**-0.5, 10**0.5):
        for _ in range(8):
            found = fit(x, y, weights, factor * best.penalty, best)
            if found.loss >= best.loss:
                break
            best = found
        if best is not first:
            break
    return best
