"""k-means, covers, and Gaussian mixtures by expectation-maximisation.

They run in NumPy: every class has its own number of rows, and would compile anew.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics import matrices
from jaxuq._numerics.blockwise import map_host_blocks

_LLOYD_STEPS = _COVER_ROUNDS = 8
_EM_STEPS = 50
_EM_TOLERANCE = 1e-3  # Gain in the mean log-density, for each dimension.


@saved_as("mixture.Mixture")
class Mixture(NamedTuple):
    """The log-density is `log Σ exp(peak − ‖(y − mean) whitener‖² / 2)`."""

    peaks: Array  # [components], each one's weighted log-density at its mean
    means: Array  # [components, width]
    whiteners: Array  # [components, width, width]


def shifted_distances(rows: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Squared distances, `[rows, centres]`, less each row's own squared length."""
    return np.square(centres).sum(1) - 2 * rows @ centres.T


def k_means(rows: np.ndarray, count: int) -> np.ndarray:
    """`count` centres by Lloyd's steps, from the first of the shuffled `rows`."""
    centres = rows[:count]
    for _ in range(_LLOYD_STEPS):
        nearest = shifted_distances(rows, centres).argmin(1)
        members = np.eye(count, dtype=rows.dtype)[nearest]
        sizes = members.sum(0)[:, None]
        centres = np.where(sizes > 0, members.T @ rows / sizes.clip(1), centres)
    return centres


def nearest_centres(rows: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The index of each row's nearest centre, in bounded memory."""
    halves = np.square(centres).sum(1) / 2
    return map_host_blocks(lambda block: (block @ centres.T - halves).argmax(1), rows)


def cover(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices of `count` rows, and for every row which of these is nearest.

    They are drawn in rounds, with chances that follow the squared distance from those
    drawn before, as k-means++ draws its seeds. So sparse regions get their share.
    """
    random, chosen = np.random.default_rng(0), np.arange(0)
    squared, cells = np.full(len(rows), np.inf), np.zeros(len(rows), int)
    for part in np.array_split(np.arange(count), min(count, _COVER_ROUNDS)):
        chances = squared + matrices.TINY if len(chosen) else 1
        waits = random.exponential(size=len(rows)) / chances
        waits[chosen] = np.inf
        drawn = np.argsort(waits)[: len(part)]
        nearest = nearest_centres(rows, rows[drawn])
        to_drawn = np.square(rows - rows[drawn[nearest]]).sum(1)
        cells = np.where(to_drawn < squared, part[nearest], cells)
        squared, chosen = np.minimum(squared, to_drawn), np.append(chosen, drawn)
    return chosen, cells


def _maximise(rows: np.ndarray, shares: np.ndarray, ridge: float) -> Mixture:
    sizes = shares.sum(1) + np.float32(1e-6)
    means = shares @ rows / sizes[:, None]
    whiteners = []
    for share, size, mean in zip(shares, sizes, means, strict=True):
        weighted = np.sqrt(share / size)[:, None] * (rows - mean)
        covariance = weighted.T @ weighted + ridge * np.eye(len(mean))
        whiteners.append(np.asarray(matrices.whitener(covariance)))
    if not np.isfinite(whiteners).all():
        raise np.linalg.LinAlgError("A component's covariance is singular.")
    peaks = np.log(sizes / len(rows)) - rows.shape[1] / 2 * math.log(2 * math.pi)
    peaks += np.log(np.diagonal(whiteners, axis1=1, axis2=2)).sum(1)
    return Mixture(peaks, means, np.array(whiteners))


def mixture(rows: np.ndarray, components: int, ridge: float) -> Mixture:
    """Full-covariance Gaussians, each with `ridge` added to its diagonal."""
    centre = rows.mean(0)
    rows = rows - centre
    nearest = shifted_distances(rows, k_means(rows, components)).argmin(1)
    shares, best = np.eye(components, dtype=np.float32)[:, nearest], -np.inf
    for _ in range(_EM_STEPS):
        found = _maximise(rows, shares, ridge)
        whitened = (rows - found.means[:, None]) @ found.whiteners
        joint = found.peaks[:, None] - np.einsum("cnd,cnd->cn", whitened, whitened) / 2
        density = special.logsumexp(joint, axis=0)
        if density.mean() - best < _EM_TOLERANCE * rows.shape[1]:
            break
        # Shares that would be subnormal make the products many times slower.
        shares, best = np.exp((joint - density).clip(-40)), density.mean()
    return found._replace(means=found.means + centre)
