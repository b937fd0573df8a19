"""Symmetric and triangular products that skip the half they do not need.

XLA has neither, so both are cut into panels of ordinary products. Narrower panels skip
more, but each then runs less efficiently. Every product asks for full float32: a GPU's
default is too coarse for a matrix that will be factored.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxuq._core.types import Array

# A symmetric matrix, as bands of rows that each run from the diagonal to the right.
Symmetric = tuple[jax.Array, ...]

TINY = 1e-30  # Added under a square root, whose slope at zero is infinite.
LEAST_VARIANCE = 1e-20  # Of a layer that was zero in every row, so has no scale.
_PANEL = 128


def _panels(width: int, most: int, least: int = _PANEL) -> list[tuple[int, int]]:
    step = max(least, -(-width // most))
    return list(itertools.pairwise([*range(0, width, step), width]))


def dot(a: Array, b: Array) -> jax.Array:
    """A matrix product in full float32."""
    return jnp.dot(a, b, precision="highest")


def product(a: Array, b: Array) -> Array:
    """`dot`, except that two NumPy arrays stay in NumPy, which compiles nothing."""
    return (
        a @ b if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) else dot(a, b)
    )


def lengths(rows: Array) -> jax.Array:
    """The length of each row, never quite zero."""
    return jnp.sqrt(jnp.square(rows).sum(1) + TINY)


def _squared_lengths(rows: Array) -> jax.Array:
    """`[n, 1]`. The largest term is added last.

    Otherwise one massive unit, as transformers have, would absorb the others in an
    order that depends on the batch size.
    """
    squares = jnp.square(rows)
    largest = squares == squares.max(1, keepdims=True)
    rest = jnp.where(largest, 0, squares).sum(1, keepdims=True)
    return jnp.where(largest, squares, 0).sum(1, keepdims=True) + rest


@jax.jit
def normalized(rows: Array) -> jax.Array:
    """`rows` at unit length. A row of zeros stays as it is."""
    squares = _squared_lengths(rows)
    return jnp.asarray(rows) / jnp.sqrt(jnp.where(squares > TINY, squares, 1))


def gram(rows: jax.Array) -> Symmetric:
    """`rowsᵀ rows`. XLA copies to transpose, so the narrow factor comes first."""
    panels = _panels(rows.shape[1], most=4)
    return tuple(dot(rows[:, start:stop].T, rows[:, start:]) for start, stop in panels)


def lower(matrix: Symmetric) -> jax.Array:
    """A square array whose lower triangle is that of `matrix`."""
    width = matrix[0].shape[1]
    return jnp.vstack([jnp.pad(x, ((0, 0), (width - x.shape[1], 0))) for x in matrix]).T


@jax.jit
def whitener(covariance: Array) -> jax.Array:
    """The upper triangular `W` with `W Wᵀ = covariance⁻¹`, from the lower triangle.

    It is NaN if `covariance` is singular.
    """
    covariance = jnp.asarray(covariance, jnp.float32)
    factor = jax.lax.linalg.cholesky(covariance, symmetrize_input=False)
    width = len(factor)

    def band(start: int, stop: int) -> jax.Array:
        identity = jnp.eye(width - start, stop - start, dtype=factor.dtype)
        return solve_triangular(factor[start:, start:], identity, lower=True).T

    return lower(tuple(band(*panel) for panel in _panels(width, most=4))).T


def squared_norms(rows: jax.Array, uppers: Array, index: jax.Array) -> jax.Array:
    """`‖row U‖²` for each of the `rows`, with `U = uppers[index]` upper triangular."""
    count, width = rows.shape
    in_cache = not jax.export.is_symbolic_dim(count) and count <= 512
    total = jnp.zeros(count, rows.dtype)
    panels = _panels(width, 8, _PANEL // 2) if in_cache else _panels(width, 4)
    for start, stop in panels:
        corner = (index, jnp.zeros_like(index), jnp.full_like(index, start))
        panel = jax.lax.dynamic_slice(uppers, corner, (1, stop, stop - start))[0]
        total += jnp.square(dot(rows[:, :stop], panel)).sum(1)
    return total
