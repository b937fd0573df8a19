"""Error bars on the properties of materials, for familiar and for unseen elements."""

import math
import time
from collections.abc import Callable, Sequence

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
_LEVELS = (1 - COVERAGE) / 2, 0.5, (1 + COVERAGE) / 2  # Of the quantile heads
_TIMINGS = 15

Ends = tuple[np.ndarray, np.ndarray]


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


def _pinball(outputs: Array, targets: Array) -> jax.Array:
    """The loss whose minimum is at the quantiles `_LEVELS`."""
    errors = jnp.asarray(targets - outputs)
    return errors * (np.array([_LEVELS], np.float32) - (errors < 0))


def llpr(last: np.ndarray, train: np.ndarray, ridges: np.ndarray) -> list[np.ndarray]:
    """`√(fᵀ(FᵀF + λI)⁻¹f)` on the last layer (Bigi et al., 2024), for each ridge."""
    features = np.c_[last, np.ones(len(last))]
    values, axes = np.linalg.eigh(features[train].T @ features[train])
    squares = np.square(features @ axes)
    return [
        np.sqrt(squares @ (1 / (values + x * values.mean())))[:, None] for x in ridges
    ]


def interval_scores(low: np.ndarray, high: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The width, and a charge for a miss (Gneiting and Raftery, 2007)."""
    misses = np.maximum(low - y, 0) + np.maximum(y - high, 0)
    return high - low + 2 / (1 - COVERAGE) * misses


def _around(
    centre: np.ndarray, scale: np.ndarray, y: np.ndarray, held: np.ndarray
) -> Ends:
    half = half_widths(scale, np.abs(y - centre), held)
    return centre - half, centre + half


def conformalized(heads: np.ndarray, y: np.ndarray, held: np.ndarray) -> Ends:
    """The outer quantiles, moved apart until they cover (Romano et al., 2019)."""
    low, high = heads.min(1, keepdims=True), heads.max(1, keepdims=True)
    misses = np.sort(np.maximum(low - y, y - high)[held], 0)
    margin = misses[math.ceil(round(COVERAGE * (len(held) + 1), 6)) - 1]
    # Rounding must not uncover targets that tie, as band gaps of zero do.
    return low - margin - 1e-6, high + margin + 1e-6


def _seconds(function: Callable[..., object], *arguments: object) -> float:
    """The median processor time of a call under `jit`."""
    compiled, found = jax.jit(function), []
    for _ in range(_TIMINGS):
        start = time.process_time()
        jax.block_until_ready(compiled(*arguments))
        found.append(time.process_time() - start)
    return float(np.median(found))


def _passes(
    forward: Callable[[Array], Activations], detector: jaxuq.Detector, x: Array
) -> dict[str, float]:
    """The time of the network with our intervals, or with LLPR, over its own."""

    def rigidity(x: Array, root: Array) -> tuple[Array, Array]:
        rows = forward(x)
        return rows.logits, jnp.square(rows.layers["logits:input"] @ root).sum(1)

    x = jnp.asarray(x)
    plain = _seconds(lambda x: forward(x).logits, x)
    ours = _seconds(lambda x, guard: jaxuq.interval(guard, forward(x)), x, detector)
    return {
        "latent": ours / plain,
        "llpr": _seconds(rigidity, x, jnp.eye(_WIDTHS[-1])) / plain,
    }


def run(compounds: Compounds, seed: int, steps: int, members: int) -> pd.DataFrame:
    """A row for each method. Scores and widths are in the targets' standard deviations.

    Compounds with no `UNSEEN` element are split 3 : 1 : 1 to train, calibrate and test.
    """
    has_unseen = compounds.shares[list(UNSEEN)].to_numpy().any(1)
    order = np.random.default_rng(seed).permutation(np.flatnonzero(~has_unseen))
    train, held, familiar = np.split(order, [len(order) * 3 // 5, len(order) * 4 // 5])
    x = np.sqrt(compounds.shares.to_numpy(np.float32))
    y = standardised(compounds.targets[:, None], train)

    def trained(
        key: jax.Array,
        outputs: int = 1,
        loss: Callable[..., Array] = optax.squared_error,
    ) -> Callable[[Array], Activations]:
        model, schedule = (
            Perceptron(outputs),
            small_sets.Schedule(loss, steps, 128, 3e-3),
        )
        params = small_sets.train(model, schedule, key, x[train], y[train], len(train))
        return jaxuq.capture(model, params, call=lambda model, x: model(x).logits)

    def limited(ends: Ends) -> Ends:
        """Cut at the least target if many have it, as our own intervals are."""
        least = y[train].min()
        floor = least if np.mean(y[train] == least) > 0.02 else -np.inf
        return np.maximum(ends[0], floor), np.maximum(ends[1], floor)

    def tuned(centre: np.ndarray, scales: Sequence[np.ndarray]) -> Ends:
        """From the scale that does best on a quarter of the held-out rows."""
        tuning, rest = np.split(held, [len(held) // 4])

        def loss(scale: np.ndarray) -> float:
            ends = limited(_around(centre, scale, y, tuning))
            return interval_scores(*ends, y)[tuning].mean()

        return limited(_around(centre, min(scales, key=loss), y, rest))

    def with_floor(centre: np.ndarray, spread: np.ndarray) -> Ends:
        floors = np.median(spread[train]) * np.array(_FLOORS)
        return tuned(centre, [spread + floor for floor in floors])

    head_key, *keys = jax.random.split(jax.random.key(seed), members + 1)
    networks = [*map(trained, keys)]
    first, *others = (jax.device_get(forward(x)) for forward in networks)
    head = np.asarray(trained(head_key, 2, _beta_nll)(x).logits)
    heads = np.asarray(trained(head_key, len(_LEVELS), _pinball)(x).logits)
    one, draws = first.logits, np.stack([rows.logits for rows in (first, *others)])
    mean, spread = draws.mean(0), draws.std(0) + 1e-9
    rigidities = llpr(np.asarray(first.layers["logits:input"]), train, _RIDGES)
    detector = jaxuq.fit(first[train], y[train], jaxuq.LatentRegression())
    detector = jaxuq.calibrate(detector, first[held], labels=y[held])
    found = {
        "latent": (one, jax.device_get(jaxuq.interval(detector, first, COVERAGE))),
        "constant": (one, limited(_around(one, np.ones_like(y), y, held))),
        "llpr": (one, tuned(one, rigidities)),
        "variance_head": (
            head[:, :1],
            with_floor(head[:, :1], np.sqrt(_variance(head))),
        ),
        "quantile_heads": (heads[:, 1:2], limited(conformalized(heads, y, held))),
        "ensemble": (mean, _around(mean, spread, y, held)),
        "ensemble_floor": (mean, with_floor(mean, spread)),
    }
    passes = _passes(networks[0], detector, x)
    passes |= {"ensemble": members, "ensemble_floor": members}
    accepted = np.asarray(jaxuq.accept(detector, first))  # The peers reject nothing.
    return pd.DataFrame(
        {
            "task": compounds.name,
            "seed": seed,
            "method": method,
            "rows": name,
            "score": interval_scores(low, high, y)[rows].mean(),
            "coverage": np.mean(((low <= y) & (y <= high))[rows]),
            "width": (high - low)[rows].mean(),
            "error": np.abs(y - centre)[rows].mean(),
            "accepted": accepted[rows].mean() if method == "latent" else 1.0,
            "passes": passes.get(method, 1.0),
        }
        for method, (centre, (low, high)) in found.items()
        for name, rows in {"familiar": familiar, "unseen": has_unseen}.items()
    )
