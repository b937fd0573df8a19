"""Active learning: which rows of an unlabelled pool to label next."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxuq._active import diversity
from jaxuq._core import checks, outputs
from jaxuq._core.sharding import to_host
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._detector import path
from jaxuq._detector.detector import Detector, check_detector
from jaxuq._detector.scoring import score

_BLOCK = 2048
_MOST = 4096
_CHOICE = 10  # Rows on the shortlist for each one picked, up to twice `_MOST` in all.

T = TypeVar("T")
Unlabelled = Activations | Iterable[Activations] | Callable[[], Iterable[Activations]]


class _Rows(NamedTuple):
    position: np.ndarray
    raw: np.ndarray
    points: np.ndarray

    def take(self, rows: np.ndarray) -> "_Rows":
        return _Rows(*(x[rows] for x in self))


def _joined(parts: list[T]) -> T:
    return jax.tree.map(lambda *xs: np.concatenate(xs), *parts)


def _blocks(pool: Unlabelled, signature: checks.Signature) -> Iterator[Activations]:
    """Float32 rows in blocks of one size but for the last, however they are batched."""
    batches: Any = pool() if callable(pool) else pool
    if isinstance(batches, np.ndarray | jax.Array) or not isinstance(batches, Iterable):
        batches = [batches]
    waiting, count = [], 0
    for batch in batches:
        batch = jax.tree.map(to_host, checks.conform(batch, signature))
        if batch.logits.ndim > 2 or batch.mask is not None:
            raise InputError(
                "`select` picks whole rows. Pool the positions, or flatten them."
            )
        while len(batch.logits):
            part, batch = batch[: _BLOCK - count], batch[_BLOCK - count :]
            # A copy, because a loader may fill the same buffer again.
            waiting.append(jax.tree.map(lambda x: checks.as_float32(x).copy(), part))
            count = (count + len(part.logits)) % _BLOCK
            if not count:
                yield _joined(waiting)
                waiting = []
    if waiting:
        yield _joined(waiting)


def _centre_and_scale(layer: Array) -> tuple[np.ndarray, np.float32]:
    """A layer's centre and spread, as medians, which an outlier does not move."""
    centre = np.median(layer, 0)
    lengths = np.linalg.norm((layer - centre).astype(np.float64), axis=1)
    return centre, np.float32(np.median(lengths) or lengths.mean() or 1)


def _unmasked(logits: Array) -> np.ndarray:
    """A masked class gets its row's least other logit, and so sets no distance."""
    masked = outputs.masked(logits)
    return np.where(masked, np.where(masked, np.inf, logits).min(1)[:, None], logits)


def _scored(detector: Detector, pool: Unlabelled) -> Iterator[_Rows]:
    """Scores the pool, and joins each row's layers, scaled alike, into one point."""
    first, masks = 0, detector.method.output.masks
    scales: list[tuple[np.ndarray, np.float32]] = []
    for block in _blocks(pool, detector._signature):
        checks.check_finite(block, first, masks=masks)
        count, hidden = len(block.logits), path.admit(detector, block)[0].layers
        layers = [*hidden.values()]
        layers = layers or [_unmasked(block.logits) if masks else block.logits]
        full = block if count == _BLOCK else block[np.arange(_BLOCK) % count]
        raw = np.asarray(score(detector, full, raw=True))[:count]
        scales = scales or [*map(_centre_and_scale, layers)]
        points = [(x - m) / s for x, (m, s) in zip(layers, scales, strict=True)]
        yield _Rows(first + np.arange(count), raw, np.hstack(points).clip(-1e9, 1e9))
        first += count


def _deduplicated(parts: list[_Rows], radius: float, size: int) -> tuple[_Rows, _Rows]:
    """The `size` least trusted rows that are not near-copies, and `size` others."""
    rows = _joined(parts)
    rows = rows.take(np.lexsort((rows.position, rows.raw)))
    kept = diversity.distinct(rows.points, radius, size)
    others = np.setdiff1d(np.arange(len(rows.raw)), kept)
    return rows.take(kept), rows.take(others[: size - len(kept)])


def select(detector: Detector, pool: Unlabelled, k: int) -> np.ndarray:
    """The indices of `k` rows of `pool` to label: little trusted, and not alike.

    One pass keeps a shortlist of the `10 k` least trusted rows, passing over
    near-copies. From it, rows are picked one by one to stand for as much of it as they
    can. Near-copies are picked only if the pool has fewer than `k` other rows. Memory
    follows `k`, not the pool, and the result does not depend on how it is batched.

    Args:
      detector: Of any method, fitted to the rows labelled so far.
      pool: The unlabelled rows' `Activations`, or batches of them, or a function that
        gives such batches. Indices count through all the batches.
      k: How many rows to pick, at most 4,096.

    Returns:
      `[k]` integers, in the order picked.

    Raises:
      ValueError: If the pool has fewer than `k` rows, or one that is not finite.
    """
    check_detector(detector)
    if not hasattr(k, "__index__") or not 1 <= k <= _MOST:
        raise InputError(
            f"`k` must be a whole number from 1 to {_MOST}, not {k!r}. For more rows, "
            "label these and select again."
        )
    size = min(_CHOICE * k, 2 * _MOST)
    held: list[_Rows] = []
    seen, radius, cutoff = 0, 0.0, np.inf
    for rows in _scored(detector, pool):
        dense = len(rows.raw) == _BLOCK or not seen  # A last few rows lie far apart.
        seen += len(rows.raw)
        if dense and (wider := diversity.copy_radius(rows.points)) > radius:
            radius, cutoff = wider, np.inf  # The shortlist may now hold copies.
        held.append(rows.take(rows.raw < cutoff))
        if sum(len(part.raw) for part in held) > 2 * size:
            held = list(_deduplicated(held, radius, size))
            cutoff = held[0].raw[-1] if len(held[0].raw) == size else np.inf
    if seen < k:
        raise InputError(f"k={k} is more than the pool's {seen} rows. Lower `k`.")

    # In a small pool, a full shortlist would reach the most trusted rows.
    shortlist, copies = _deduplicated(held, radius, min(size, max(k, seen // 5)))
    picked = diversity.facility_location(shortlist.points, min(k, len(shortlist.raw)))
    return np.concatenate([shortlist.position[picked], copies.position])[:k]
