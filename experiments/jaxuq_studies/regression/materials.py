"""Error bars on the properties of materials, for familiar and for unseen elements."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import jaxuq
from jaxuq import Activations
from jaxuq_studies.annotations import Array
from jaxuq_studies.data.compounds import Compounds
from jaxuq_studies.models import small_sets
from jaxuq_studies.regression.study import COVERAGE, half_widths, standardised

UNSEEN = "F", "Cu", "Se"
MEMBERS = 5
_WIDTHS = 128, 128, 64
_RIDGES = np.logspace(-8, 1, 10)  # Of the mean eigenvalue
_FLOORS = 0, 0.1, 0.3, 1, 3, 10  # Of the median spread


class Perceptron(nn.Module):
    """ReLU layers with no dropout, so the `key` that training passes is unused."""

    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array, key: jax.Array | None = None) -> Activations:
        layers = {}
        for i, width in enumerate(_WIDTHS):
            x = layers[f"hidden{i}"] = nn.relu(nn.Dense(width)(x))
        return Activations(layers, nn.Dense(self.outputs)(x))


def _variance(outputs: Array) -> jax.Array:
    return jax.nn.softplus(outputs[:, 1:]) + 1e-6


def _beta_nll(outputs: Array, targets: Array) -> jax.Array:
    """The Gaussian loss of a mean and a variance, with β = ½ (Seitzer et al., 2022)."""
    variance = _variance(outputs)
    loss = jnp.square(outputs[:, :1] - targets) / variance + jnp.log(variance)
    return jax.lax.stop_gradient(jnp.sqrt(variance)) * loss


def llpr(last: np.ndarray, train: np.ndarray, ridges: np.ndarray) -> list[np.ndarray]:
    """`√(fᵀ(FᵀF + λI)⁻¹f)` on the last layer (Bigi et al., 2024), for each ridge."""
    features = np.c_[last, np.ones(len(last))]
    values, axes = np.linalg.eigh(features[train].T @ features[train])
    squares = np.square(features @ axes)
    return [
        np.sqrt(squares @ (1 / (values + x * values.mean())))[:, None] for x in ridges
    ]


def interval_scores(errors: np.ndarray, half: np.ndarray) -> np.ndarray:
    """The width, and a charge for a miss (Gneiting and Raftery, 2007)."""
    return 2 * half + 2 / (1 - COVERAGE) * np.maximum(errors - half, 0)


def _tuned(
    scales: Sequence[np.ndarray], errors: np.ndarray, held: np.ndarray
) -> np.ndarray:
    """Half-widths from the scale that does best on a quarter of the `held` rows."""
    tuning, rest = np.split(held, [len(held) // 4])

    def loss(scale: np.ndarray) -> float:
        return interval_scores(errors, half_widths(scale, errors, tuning))[
            tuning
        ].mean()

    return half_widths(min(scales, key=loss), errors, rest)


def run(compounds: Compounds, seed: int, steps: int, members: int) -> pd.DataFrame:
    """A row for each method. Scores and widths are in the targets' standard deviations.

    Compounds with no `UNSEEN` element are split 3 : 1 : 1 to train, calibrate and test.
    """
    has_unseen = compounds.shares[list(UNSEEN)].to_numpy().any(1)
    order = np.random.default_rng(seed).permutation(np.flatnonzero(~has_unseen))
    train, held, familiar = np.split(order, [len(order) * 3 // 5, len(order) * 4 // 5])
    x = np.sqrt(compounds.shares.to_numpy(np.float32))
    y = standardised(compounds.targets[:, None], train)

    def trained(key: jax.Array, outputs: int = 1) -> Activations:
        model, loss = Perceptron(outputs), optax.squared_error
        schedule = small_sets.Schedule(
            _beta_nll if outputs > 1 else loss, steps, 128, 3e-3
        )
        params = small_sets.train(model, schedule, key, x[train], y[train], len(train))
        forward = jaxuq.capture(model, params, call=lambda model, x: model(x).logits)
        return jax.device_get(forward(x))

    def with_floor(spread: np.ndarray, errors: np.ndarray) -> np.ndarray:
        floors = np.median(spread[train]) * np.array(_FLOORS)
        return _tuned([spread + floor for floor in floors], errors, held)

    head_key, *keys = jax.random.split(jax.random.key(seed), members + 1)
    networks, head = [*map(trained, keys)], trained(head_key, 2).logits
    first, draws = networks[0], np.stack([rows.logits for rows in networks])
    mean, spread = draws.mean(0), draws.std(0) + 1e-9
    of_one, of_mean, of_head = (
        np.abs(f - y) for f in (first.logits, mean, head[:, :1])
    )
    rigidities = llpr(np.asarray(first.layers["logits:input"]), train, _RIDGES)
    detector = jaxuq.fit(first[train], y[train], jaxuq.LatentRegression())
    detector = jaxuq.calibrate(detector, first[held], labels=y[held])
    low, high = jax.device_get(jaxuq.interval(detector, first, COVERAGE))
    found = {
        "latent": (of_one, (high - low) / 2),
        "constant": (of_one, half_widths(np.ones_like(y), of_one, held)),
        "llpr": (of_one, _tuned(rigidities, of_one, held)),
        "variance_head": (of_head, with_floor(np.sqrt(_variance(head)), of_head)),
        "ensemble": (of_mean, half_widths(spread, of_mean, held)),
        "ensemble_floor": (of_mean, with_floor(spread, of_mean)),
    }
    accepted = np.asarray(jaxuq.accept(detector, first))  # The peers reject nothing.
    return pd.DataFrame(
        {
            "task": compounds.name,
            "seed": seed,
            "method": method,
            "rows": name,
            "score": interval_scores(errors, half)[rows].mean(),
            "coverage": np.mean(errors[rows] <= half[rows]),
            "width": 2 * half[rows].mean(),
            "error": errors[rows].mean(),
            "accepted": accepted[rows].mean() if method == "latent" else 1.0,
        }
        for method, (errors, half) in found.items()
        for name, rows in {"familiar": familiar, "unseen": has_unseen}.items()
    )
