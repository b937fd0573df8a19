"""A hash of each row, by which copies are known without keeping any row."""

from collections.abc import Mapping

import numpy as np

from jaxuq._core.types import Array

PLAIN = np.uint32(2**31)  # Set for rows of round numbers, which may agree by chance.
EMPTY = np.full(8192, PLAIN)  # A sketch holds this many of the least fingerprints.
_COLUMNS, _WIDE = 64, 8


def columns(layers: Mapping[str, Array], logits: Array) -> Array:
    """What is hashed: the first columns of the layers, or else of the logits."""
    arrays = [layers[name] for name in sorted(layers)] or [logits]
    xp, each = arrays[0].__array_namespace__(), max(_COLUMNS // len(arrays), _WIDE)
    return xp.concat([x[:, :each].astype(np.float32) for x in arrays], axis=1)


def tell_apart(hashed: np.ndarray) -> bool:
    """False if most `columns` lie so far from zero that rounding merges rows."""
    if hashed.shape[1] < _WIDE or len(hashed) < 2:
        return True
    coarse = np.ptp(hashed, axis=0) < np.abs(hashed).min(0) / 16
    return bool(coarse.mean() < 0.5)


def of_rows(layers: Mapping[str, Array], logits: Array) -> Array:
    """The hash of each row's `columns`, in NumPy or JAX.

    Wide rows are rounded to 16 bits, since another batch size changes the last few.
    Saved detectors hold these, so the formula never changes.
    """
    bits: Array = columns(layers, logits).view(np.uint32)
    xp, wide = bits.__array_namespace__(), bits.shape[1] >= _WIDE
    bits = (bits + 2**15) >> 16 if wide else bits
    factors = np.cumprod(np.full(bits.shape[1], 0x9E3779B1), dtype=np.uint32)
    hashed = (bits @ factors) >> 1
    plain = xp.count_nonzero(bits & 127, axis=1) < (4 if wide else 1)
    return xp.where(plain, hashed | PLAIN, hashed)


def merged(sketch: np.ndarray, found: np.ndarray) -> np.ndarray:
    """A bottom-k sketch with more fingerprints, or another sketch, taken in."""
    return np.sort(np.concatenate([sketch, found]))[: len(sketch)]


def chosen(found: np.ndarray, size: int) -> np.ndarray:
    """A mask of `size` random rows, which are the same in whatever order they come."""
    shuffle = np.random.default_rng(found.sum(dtype=np.uint64)).permutation(len(found))
    return shuffle[np.argsort(np.argsort(found, kind="stable"))] < size
