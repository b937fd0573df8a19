"""Which rows are copies of each other. `keys` tells, by one of two rules.

- A *copy* is the same row, perhaps rounded, as by another batch size or a file of
  float16. Each row is judged alone, by its `fingerprints`, so copies are known across
  batches, devices and files without keeping any row. Distinct rows hardly ever agree,
  which warnings of leakage need, and so does a split that is to be random.
- A *near-copy* may also have been jittered or augmented. It lies far nearer to a row
  than the others do, so the rule needs all rows at once, and it joins a few distinct
  rows that are dense. That costs a validation fold nothing, but would be a false alarm.
"""

from collections.abc import Mapping

import numpy as np

from jaxuq._core.types import Activations, Array

PRECISIONS = "bfloat16", "float16", "float32"
PLAIN = np.uint32(2**31)  # Set for rows of round numbers, which may agree by chance.
# For each precision, a sketch holds this many of the least fingerprints.
EMPTY = np.full((len(PRECISIONS), 2688), PLAIN)
_COLUMNS, _WIDE = 64, 8
_DIRECTIONS, _WINDOW = 8, 16
_TOLERANCES = 0.04 / 4 ** np.arange(7)  # Of the rows' spread. The last is rounding.


def keys(rows: Activations, near_within: np.ndarray | None = None) -> np.ndarray:
    """For each of these rows on the host, a key that it shares with just its copies.

    Args:
      rows: With one leading axis. The keys of padding mean nothing.
      near_within: Each row's stratum. With it, near-copies in a stratum share a key.
        Without, a key is a fingerprint, at the coarsest precision that tells the rows
        apart, and one of `PLAIN` or more may be shared by chance.
    """
    if near_within is not None:
        return _near_keys(rows.layers, near_within)
    hashed = np.asarray(columns(rows.layers, rows.logits))
    telling = tell_apart(hashed if rows.mask is None else hashed[rows.mask])
    return np.asarray(fingerprints(rows.layers, rows.logits))[:, telling.argmax()]


def _near_keys(layers: Mapping[str, Array], strata: np.ndarray) -> np.ndarray:
    """For each row an index, which its copies and near-copies share.

    Sorted along a random direction, a copy soon follows its original. The tolerance is
    the widest at which a quarter of it parts hardly more rows, so that rows which are
    merely dense, as along a curve, stay apart.
    """
    random, count = np.random.default_rng(0), len(strata)
    sketch: np.ndarray = np.zeros((_DIRECTIONS, count))
    for _, x in sorted(layers.items()):
        y = np.float64((x @ random.standard_normal((x.shape[1], _DIRECTIONS), "f4")).T)
        sketch += y / (y.std(1).mean() + 1e-3 * np.abs(y).mean() + 1e-30)
    order = np.argsort(sketch[0] + strata * (np.ptp(sketch[0]) + 1))
    sketch = sketch.take(order, 1) / len(layers) ** 0.5
    sketch = sketch.astype(np.float32)
    gaps = np.full((_WINDOW, count), np.inf, np.float32)
    for lag in range(1, _WINDOW):
        gaps[lag, lag:] = np.abs(sketch[:, lag:] - sketch[:, :-lag]).max(0)
    nearest = gaps.min(0)
    distinct = (nearest > _TOLERANCES[:, None]).sum(1)
    is_level = distinct[:-1] >= np.maximum(0.95 * distinct[1:], count / 256)
    is_copy = nearest <= _TOLERANCES[np.argmax([*is_level, True])]
    earlier = np.arange(count)
    earlier[is_copy] -= gaps[:, is_copy].argmin(0)
    while (earlier != earlier[earlier]).any():
        earlier = earlier[earlier]
    originals = np.empty_like(order)
    originals[order] = earlier
    return originals


def columns(layers: Mapping[str, Array], logits: Array) -> Array:
    """What is hashed: the first columns of the layers, or else of the logits."""
    arrays = [layers[name] for name in sorted(layers)] or [logits]
    xp, each = arrays[0].__array_namespace__(), max(_COLUMNS // len(arrays), _WIDE)
    return xp.concat([x[:, :each].astype(np.float32) for x in arrays], axis=1)


def tell_apart(hashed: np.ndarray) -> np.ndarray:
    """For each precision, false if rounding to it merges most `columns` of the rows."""
    if len(hashed) < 2:
        return np.ones(len(PRECISIONS), bool)
    with np.errstate(all="ignore"):
        spread = np.ptp(hashed, axis=0) / np.abs(hashed).min(0)
    bfloat16, float16 = (np.mean(spread < 2.0**-bits) < 0.5 for bits in (4, 7))
    in_range = np.abs(hashed).max() <= np.finfo(np.float16).max
    return np.array([bfloat16 or hashed.shape[1] < _WIDE, float16 and in_range, True])


def _hashed(bits: Array, last_bits: int, fewest: int) -> Array:
    """`PLAIN` unless some of the `last_bits` are set in the `fewest` columns."""
    xp = bits.__array_namespace__()
    factors = np.cumprod(np.full(bits.shape[1], 0x9E3779B1), dtype=np.uint32)
    hashed = (bits @ factors) >> 1
    plain = xp.count_nonzero(bits & (2**last_bits - 1), axis=1) < fewest
    return xp.where(plain, hashed | PLAIN, hashed)


def fingerprints(layers: Mapping[str, Array], logits: Array) -> Array:
    """The hashes of each row's `columns`, `[n, precisions]`, in NumPy or JAX.

    Coarse precisions forgive more, but they merge distinct rows that lie far from zero.
    Narrow rows are never rounded to bfloat16. Saved detectors hold these hashes, so the
    formulas never change.
    """
    x = columns(layers, logits)
    bits: Array = x.view(np.uint32)
    with np.errstate(over="ignore"):
        half: Array = x.astype(np.float16).view(np.uint16).astype(np.uint32)
    exact = _hashed(bits, 7, 1)
    coarse = _hashed((bits + 2**15) >> 16, 7, 4) if x.shape[1] >= _WIDE else exact
    return x.__array_namespace__().stack([coarse, _hashed(half, 3, 4), exact], axis=1)


def merged(sketch: np.ndarray, other: np.ndarray) -> np.ndarray:
    """A bottom-k sketch with more fingerprints, `[precisions, n]`, taken in."""
    return np.sort(np.hstack([sketch, other]))[:, : sketch.shape[1]]


def repeats(found: np.ndarray) -> np.ndarray:
    """For each row, how many earlier rows have its key."""
    order, counts = np.argsort(found, kind="stable"), np.empty(len(found), np.int64)
    counts[order] = np.arange(len(found)) - np.searchsorted(found[order], found[order])
    return counts


def tossed(found: np.ndarray) -> np.ndarray:
    """A fair coin toss for each row, which depends only on that row and its copies.

    Saved detectors rely on that, so the formula never changes. It is the finaliser of
    SplitMix64 (Steele, Lea and Flood, 2014).
    """
    x = found.astype(np.uint64) + (repeats(found).astype(np.uint64) << 32)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> shift)) * np.uint64(factor)
    return x >= 2**63


def shuffled(found: np.ndarray) -> np.ndarray:
    """Each row's place in a shuffle, which is the same in whatever order they come."""
    shuffle = np.random.default_rng(found.sum(dtype=np.uint64)).permutation(len(found))
    return shuffle[np.argsort(np.argsort(found, kind="stable"))]


def chosen(found: np.ndarray, size: int) -> np.ndarray:
    """A mask of the first `size` rows, once `shuffled`."""
    return shuffled(found) < size
