"""Symmetric and triangular products that skip the half they do not need.

XLA has neither, so both are cut into panels of ordinary products. Every product asks
for full float32: a GPU's default is too coarse for a matrix that will be factored.
"""

import itertools

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

_PANEL = 128
_MOST_PANELS = 8


def _panels(width: int) -> list[tuple[int, int]]:
    step = max(_PANEL, -(-width // _MOST_PANELS))
    return list(itertools.pairwise([*range(0, width, step), width]))


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.dot(a, b, precision="highest")


def add_gram(total: jax.Array, rows: jax.Array) -> jax.Array:
    """`total + rowsᵀ rows`. Only the lower triangle of the result is meaningful."""
    columns = rows.T
    for start, stop in _panels(rows.shape[1]):
        panel = _dot(columns[start:], rows[:, start:stop])
        total = total.at[start:, start:stop].set(total[start:, start:stop] + panel)
    return total


def whitener(covariance: jax.Array) -> jax.Array:
    """The upper triangular `W` with `W Wᵀ = covariance⁻¹`, from the lower triangle."""
    factor = jax.lax.linalg.cholesky(covariance, symmetrize_input=False)
    identity = jnp.eye(len(factor), dtype=factor.dtype)
    return solve_triangular(factor, identity, lower=True).T


def squared_norms(rows: jax.Array, uppers: jax.Array, index: jax.Array) -> jax.Array:
    """`‖row U‖²` for each of the `rows`, with `U = uppers[index]` upper triangular."""
    total = jnp.zeros(rows.shape[:1], rows.dtype)
    for start, stop in _panels(rows.shape[1]):
        corner = (index, jnp.zeros_like(index), jnp.full_like(index, start))
        panel = jax.lax.dynamic_slice(uppers, corner, (1, stop, stop - start))[0]
        total += jnp.square(_dot(rows[:, :stop], panel)).sum(1)
    return total
