"""A small fingerprint of a model's weights, which rounding to half precision keeps.

It holds a few values of each array, which show a slight change to all of them, and a
random projection, which shows a large change to a few. Arrays are matched by shape and
value, since names vary between processes and wrappers. All of this runs on the host.
"""

import hashlib
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._data.origin.head import roundoff

UNUSED, USED, CONSTANT = range(3)  # The roles of an array. A constant is closed over.
_SAMPLES, _PROJECTIONS, _BLOCK = 32, 16, 1024
_MOST_VALUES = 2**22  # Of a larger array, evenly spaced slices are read.
_LARGEST, _LEAST = 2.0**15, 2.0**-24  # The range of float16
_NOISE = 1e-6  # Of an array's usual value, as between two kinds of processor.
_GOLDEN = (math.sqrt(5) - 1) / 2  # Its multiples fall in step with no axis.


@saved_as("identity.Fingerprint")
class Fingerprint(NamedTuple):
    """One row for each array of weights."""

    shapes: Array  # [arrays], a checksum of each
    roles: Array  # [arrays]
    scales: Array  # [arrays, 3], the size, root mean square and unit roundoff
    values: Array  # [arrays, samples + projections]

    def differs_from(self, other: "Fingerprint | None") -> bool:
        """`differ`, for `Activations`, which cannot import it."""
        return differ(self, other)


def is_weight(x: Any) -> bool:
    """Whether it holds floats or a quantised matrix, and no key or counter."""
    if jnp.issubdtype(x.dtype, jnp.integer):
        return x.dtype.itemsize == 1 and x.ndim > 1 and x.size > 0
    return jnp.issubdtype(x.dtype, jnp.inexact) and x.size > 0


def _signs(name: bytes, length: int) -> np.ndarray:
    """Random signs, `[projections, length]`, that no release of NumPy can change."""
    digest = hashlib.shake_128(name).digest(_PROJECTIONS * length)
    bits = np.frombuffer(digest, np.uint8).reshape(_PROJECTIONS, length) & 1
    return 2 * bits.astype(np.float32) - 1


def _flat(x: Array) -> np.ndarray:
    """Its values in float32, within the range of float16."""
    if isinstance(x, jax.Array):  # The array itself would keep its copy on the host.
        with jax.ensure_compile_time_eval():
            is_on_cpu = all(device.platform == "cpu" for device in x.devices())
            x = jax.device_get(x if is_on_cpu else jnp.copy(x))
    if x.size > _MOST_VALUES:
        step = math.ceil(x.size / _MOST_VALUES) | 1
        x = np.moveaxis(np.asarray(x), int(np.argmax(x.shape)), 0)[::step]
    if np.iscomplexobj(x):
        x = np.stack([x.real, x.imag])
    with np.errstate(over="ignore"):
        flat = np.ravel(x).astype(np.float32, copy=False)
    if flat.min() >= -_LARGEST and flat.max() <= _LARGEST:
        return flat
    return np.nan_to_num(flat.clip(-_LARGEST, _LARGEST), copy=False)


def _summary(x: Array) -> tuple[list[float], np.ndarray]:
    flat = _flat(x)
    places = np.arange(_SAMPLES)
    if len(flat) > _SAMPLES:
        places = (places * _GOLDEN % 1 * len(flat)).astype(int)
    blocks = np.pad(flat, (0, -len(flat) % _BLOCK)).reshape(-1, _BLOCK)
    sums = _signs(b"rows", len(blocks)) @ blocks * _signs(b"columns", _BLOCK)
    projections = sums.sum(1) / math.sqrt(len(flat))
    squares = np.einsum("ij,ij->i", blocks, blocks).sum(dtype=np.float64)
    samples = flat.take(places, mode="wrap")
    unit = roundoff(np.concatenate([samples, flat[:_BLOCK]]))
    scales = [x.size, math.sqrt(squares / len(flat)), unit]
    return scales, np.concatenate([samples, projections])


def concatenated(parts: Sequence[Fingerprint]) -> Fingerprint:
    """One fingerprint of all their arrays."""
    return Fingerprint(*map(np.concatenate, zip(*parts, strict=True)))


def fingerprint(arrays: Sequence[Array], role: int) -> Fingerprint:
    """That of concrete arrays of one `role`, all of which this process can read."""
    summaries = [_summary(x) for x in arrays]
    shapes = [zlib.crc32(str(x.shape).encode()) >> 1 for x in arrays]
    scales = np.array([x for x, _ in summaries], np.float32)
    values = np.array([x for _, x in summaries], np.float32)
    return Fingerprint(
        np.array(shapes, np.int32),
        np.full(len(arrays), role, np.int32),
        scales.reshape(-1, 3),
        values.reshape(-1, _SAMPLES + _PROJECTIONS),
    )


def _has_match(own: Fingerprint, index: int, other: Fingerprint) -> bool:
    """Whether an array of `other` is this one of `own`, but for rounding."""
    alike = other.shapes == own.shapes[index]
    _, rms, unit = np.maximum(own.scales[index], other.scales[alike]).T[..., None]
    samples = np.abs(own.values[index, :_SAMPLES])
    gaps = np.abs(own.values[index] - other.values[alike])
    near = gaps[:, :_SAMPLES] <= 2 * unit * samples + _NOISE * rms + _LEAST
    distance = np.sqrt(np.square(gaps[:, _SAMPLES:]).mean(1, keepdims=True))
    return bool((near & (distance <= 3 * unit * rms + 2 * _LEAST)).all(1).any())


def _lacks(other: Fingerprint, own: Fingerprint) -> bool:
    """Whether `other` lacks an array that `own` uses.

    A constant that has no counterpart may be a table for one length of input.
    """
    for index in np.flatnonzero(own.roles != UNUSED).tolist():
        counts = {np.sum(x.shapes == own.shapes[index]) for x in (own, other)}
        is_required = own.roles[index] == USED or len(counts) == 1
        if is_required and not _has_match(own, index, other):
            return True
    return False


def _totals(found: Fingerprint) -> tuple[float, float]:
    """The number and the norm of all weights in use, which no layout changes."""
    sizes, rms, _ = found.scales[found.roles != UNUSED].astype(np.float64).T
    return sizes.sum(), math.sqrt(sizes @ np.square(rms))


def differ(first: Fingerprint | None, second: Fingerprint | None) -> bool:
    """Whether both are known, and are of other weights."""
    if first is None or second is None:
        return False
    a, b = (Fingerprint(*map(np.asarray, x)) for x in (first, second))
    if all(map(np.array_equal, a, b)):
        return False
    (size, norm), (other_size, other_norm) = _totals(a), _totals(b)
    shapes = [sorted(x.shapes[x.roles != UNUSED]) for x in (a, b)]
    if size == other_size and shapes[0] != shapes[1]:  # Stacked, or transposed.
        unit = max(x.scales[:, 2].max() for x in (a, b))
        return not math.isclose(norm, other_norm, rel_tol=unit)
    return _lacks(a, b) or _lacks(b, a)
