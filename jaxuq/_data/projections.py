"""A bounded sample of training rows in few dimensions, and rows that lie too near it.

A row's own values decide whether it is sampled, so the sample is the same however the
rows are ordered, batched or sharded. Saved detectors hold it, so `columns` and the
directions of the projection never change.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxuq._core import outputs
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array

SIZE = 3072
_DIMENSIONS = 16
_COLUMNS, _FEWEST_COLUMNS = 128, 8  # Of all layers, and of each.
_NO_KEY = np.uint32(2**32 - 1)  # Marks a sketch's empty places.
_NEIGHBOURS = 12  # Those that the local dimension is estimated from.
_WIDEST_RATIO = 0.5  # Of a near-copy's distances to its nearest two rows.
_BLOCK = 64  # Rows whose distances fit in the processor's cache.


class Sketch(NamedTuple):
    """The distinct rows with the least hashes: a bottom-k sample."""

    keys: np.ndarray  # [n], ascending once `merged`
    rows: np.ndarray  # [n, columns]


@saved_as("detector.Projections")
class Projections(NamedTuple):
    """Sampled training rows, standardised and under a fixed random projection."""

    points: Array  # [SIZE, dimensions], in float16
    size: Array  # [1], how many of them are not padding
    share: Array  # [1], of all distinct training rows
    centre: Array  # [columns]
    scale: Array  # [columns]


def columns(layers: Mapping[str, Array], logits: Array) -> Array:
    """What is projected: evenly spaced columns of the layers, or else of the logits."""
    arrays = [layers[name] for name in sorted(layers)] or [logits]
    xp = arrays[0].__array_namespace__()
    each = max(_COLUMNS // len(arrays), _FEWEST_COLUMNS)
    spaced = [x[:, :: max(x.shape[1] // each, 1)][:, :each] for x in arrays]
    joined = xp.concat([x.astype(np.float32) for x in spaced], axis=1)
    return joined if layers else xp.where(joined > outputs.MASKED, joined, 0)


def sketched(rows: np.ndarray) -> Sketch:
    """All these `columns` under their hashes, to be `merged`."""
    bits = np.ascontiguousarray(rows).view(np.uint32)
    factors = np.cumprod(np.full(bits.shape[1], 0x9E3779B1), dtype=np.uint32)
    # Round numbers differ only in their high bits, which products would lose.
    return Sketch((bits ^ (bits >> 16)) @ factors, rows)


def merged(*sketches: Sketch) -> Sketch:
    """The sketch of all their rows, at a fixed length that processes can exchange."""
    keys, rows = map(np.concatenate, zip(*sketches, strict=True))
    order = np.lexsort((rows.sum(1, dtype=np.float64), keys))
    _, first = np.unique(keys[order], return_index=True)
    kept = order[first[:SIZE]]
    room = SIZE - len(kept)
    return Sketch(
        np.pad(keys[kept], (0, room), constant_values=_NO_KEY),
        np.pad(rows[kept], ((0, room), (0, 0))),
    )


def finalize(sketch: Sketch) -> Projections:
    """Projects a `merged` sketch. Columns that vary more than most are scaled down."""
    rows = sketch.rows[sketch.keys < _NO_KEY]
    spread = rows.std(0, dtype=np.float64).astype(np.float32)
    usual = np.median(spread[spread > 0]) if spread.any() else np.float32(1)
    centre = rows.mean(0, dtype=np.float64).astype(np.float32)
    scale = np.maximum(spread, usual)
    points = np.pad(projected(rows, centre, scale), ((0, SIZE - len(rows)), (0, 0)))
    share = np.array([sketch.keys[-1] / _NO_KEY], np.float32)
    return Projections(points, np.array([len(rows)], np.int32), share, centre, scale)


@functools.cache
def _directions(width: int) -> np.ndarray:
    """From the one generator whose stream NumPy promises not to change."""
    normal = np.random.RandomState(0).standard_normal((width, _DIMENSIONS))
    return normal / np.sqrt(width)


def projected(rows: np.ndarray, centre: Array, scale: Array) -> np.ndarray:
    """These `columns` as `Projections.points`."""
    standard = (rows.astype(np.float64) - np.asarray(centre)) / np.asarray(scale)
    largest = float(np.finfo(np.float16).max)
    points = np.clip(standard @ _directions(rows.shape[1]), -largest, largest)
    return points.astype(np.float16)


def nearness(
    sample: np.ndarray, points: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """How outstandingly near each point's nearest sampled row is, and which it is.

    Where rows are spread smoothly in `d` dimensions, the ratio of the nearest two
    distances is below `r` with probability `r ** d`. Nearness is minus the logarithm
    of that, with `d` estimated from the next neighbours. It is 0 for an equal point.

    Args:
      sample: `Projections.points`, without padding.
      points: By default, each sampled row is compared with the others.
    """
    sample = sample.astype(np.float64)
    queries = sample if points is None else points.astype(np.float64)
    found, nearest = np.zeros(len(queries)), np.zeros(len(queries), int)
    if len(sample) <= _NEIGHBOURS + 1:
        return found, nearest
    lengths = np.square(queries).sum(1)
    left = np.column_stack([queries, lengths, np.ones(len(queries))])
    right = np.vstack([-2 * sample.T, np.ones(len(sample)), np.square(sample).sum(1)])
    for start in range(0, len(queries), _BLOCK):
        block = np.arange(start, min(start + _BLOCK, len(queries)))
        squares, each = left[block] @ right, block - start
        if points is None:
            squares[each, block] = np.inf
        nearest[block] = squares.argmin(1)
        squares[each, nearest[block]] = np.inf
        least = np.square(queries[block] - sample[nearest[block]]).sum(1)
        near = (least > 0) & (least < _WIDEST_RATIO**2 * squares.min(1))
        found[block[near]] = _surprise(least[near], squares[near])
    return found, nearest


def chance_of(level: float) -> float:
    """The share of smoothly spread rows whose `nearness` is above this level."""
    return float((1 + level / (_NEIGHBOURS - 1)) ** (1 - _NEIGHBOURS))


def _surprise(least: np.ndarray, others: np.ndarray) -> np.ndarray:
    """From the squared distances to the nearest row, `[n]`, and to the others."""
    following = np.partition(others, _NEIGHBOURS - 1, axis=1)[:, :_NEIGHBOURS]
    logs = np.log(np.sort(following, axis=1))
    # The maximum-likelihood estimate of 2 / d, given the second-nearest distance.
    growth = (logs[:, -1:] - logs[:, :-1]).mean(1)
    return (logs[:, 0] - np.log(least)) / np.maximum(growth, 2 / _DIMENSIONS)
