"""Each class as a few flat patches, fitted on the device from padded rows.

The model is that of `_numerics/local_pca.py`, except that patches do not overlap.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array

FEWEST_ROWS = 60  # For each patch of a class that has several.
_RANK = 15
_SHRINK = 0.5  # Of a patch's mean variance. An axis with this much is half free.
_LLOYD_STEPS, _POWER_STEPS = 8, 3

_matmul = functools.partial(jnp.matmul, precision="highest")


@saved_as("distances.Patches")
class Patches(NamedTuple):
    """Centres and axes, as affine maps that one product evaluates for all patches.

    With `t = z slopes − offsets`, the squared distance is `‖z‖² + t[0] − ‖t[1:]‖²`.
    The width comes first, or XLA would transpose all the slopes in every call.
    """

    slopes: Array  # [width, 1 + rank, classes, patches]
    offsets: Array  # [1 + rank, classes, patches]


def _shifted_distances(centres: jax.Array, rows: jax.Array) -> jax.Array:
    """Squared distances, `[rows, centres]`, less each row's own squared length."""
    return jnp.square(centres).sum(1)[None] - 2 * _matmul(rows, centres.T)


def _k_means(rows: jax.Array, real: jax.Array, active: jax.Array) -> jax.Array:
    """Lloyd's steps from the first rows. Only the `active` centres take any."""
    count = len(active)

    def step(_: int, centres: jax.Array) -> jax.Array:
        distances = jnp.where(active[None], _shifted_distances(centres, rows), jnp.inf)
        # An index out of range is dropped.
        nearest = jnp.where(real, distances.argmin(1), count)
        sums = jax.ops.segment_sum(rows, nearest, count)
        sizes = jnp.bincount(nearest, length=count)[:, None].astype(rows.dtype)
        return jnp.where(sizes > 0, sums / jnp.maximum(sizes, 1), centres)

    return jax.lax.fori_loop(0, _LLOYD_STEPS, step, rows[:count])


def _patch(rows: jax.Array, real: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean, and `A` with `AᵀA = S (S + ρ I)⁻¹` for a low-rank covariance `S`."""
    size = jnp.maximum(real.sum(dtype=rows.dtype), 1)
    centre = rows.sum(0, where=real[:, None]) / size
    centred = jnp.where(real[:, None], rows - centre[None], 0) * jax.lax.rsqrt(size)

    def step(_: int, factor: jax.Array) -> jax.Array:
        return _matmul(jnp.linalg.qr(_matmul(centred, factor.T)).Q.T, centred)

    # Subspace iteration, after which S = factorᵀ factor.
    factor = jax.lax.fori_loop(0, _POWER_STEPS, step, centred[:_RANK])
    shrinkage = _SHRINK * jnp.square(centred).sum(0).mean() + 1e-12
    inner = _matmul(factor, factor.T) + shrinkage * jnp.eye(
        len(factor), dtype=size.dtype
    )
    return centre, solve_triangular(jnp.linalg.cholesky(inner), factor, lower=True)


def _of_class(
    rows: jax.Array, size: jax.Array, most: int
) -> tuple[jax.Array, jax.Array]:
    """Patches for the first `size` rows. A class with few rows repeats its patches."""
    room, slots = len(rows), jnp.arange(most)
    real = jnp.arange(room) < size
    if most == 1:
        return jax.vmap(_patch)(rows[None], real[None])
    count = jnp.clip(size // FEWEST_ROWS, 1, most)
    centres = _k_means(rows, real, slots < count)[slots % count]
    log_similarity = jnp.where(real[None], -_shifted_distances(rows, centres), -jnp.inf)
    largest = min(room, max(room // most, 2 * FEWEST_ROWS))
    near = rows[jax.lax.top_k(log_similarity, largest)[1]]
    return jax.vmap(_patch, (0, None))(near, jnp.arange(largest) < size // count)


@functools.partial(jax.jit, static_argnames="most")
def fit(rows: Array, members: Array, sizes: Array, most: int) -> Patches:
    """`most` patches for each class `k`, from `rows[members[k, :sizes[k]]]`."""
    centres, axes = jax.lax.map(
        lambda group: _of_class(rows[group[0]], group[1], most), (members, sizes)
    )
    slopes = jnp.concatenate([-2 * centres[None], axes.transpose(2, 0, 1, 3)])
    offsets = (slopes * centres[None]).sum(3)
    return Patches(jnp.moveaxis(slopes, 3, 0), offsets.at[0].divide(2))


def squared_distances(patches: Patches, rows: jax.Array) -> jax.Array:
    """From each of `rows`, `[n, width]`, to each class: `[n, classes]`."""
    slopes, offsets = patches
    terms = _matmul(rows, slopes.reshape(len(slopes), -1)) - offsets.reshape(1, -1)
    terms = terms.reshape(-1, *offsets.shape)
    distances = (terms[:, 0] - jnp.square(terms[:, 1:]).sum(1)).min(2)
    return jnp.maximum(distances + jnp.square(rows).sum(1, keepdims=True), 0)
