"""The group that a user gives each row: its language, say, or its device."""

import json
import sys
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.checks import abridged, row_name, warn
from jaxuq._core.types import Array, InputError, is_remote, native

Groups = Any  # Integers or names, in an array or a list, or one for all rows.


def _gaps(groups: Groups, values: np.ndarray) -> np.ndarray:
    """Which `groups` are missing. `values` is what NumPy makes of them."""
    masked = np.ma.getmask(groups)
    if values.dtype.kind == "f":
        return masked | np.isnan(values)
    # NumPy spells out a NaN that it finds in a list of names.
    spelt = values.dtype.kind in "SU" and not isinstance(groups, np.ndarray)
    if values.dtype.kind not in "OT" and not spelt:
        return np.broadcast_to(masked, values.shape)
    absent = getattr(sys.modules.get("pandas"), "NA", None)
    boxed = np.asarray(groups, object).flat
    gaps = [x is None or x is absent or x is np.ma.masked or x != x for x in boxed]
    return masked | np.array(gaps, bool).reshape(values.shape)


def _complete(groups: Groups) -> np.ndarray:
    """The groups in NumPy, if none is missing."""
    values = np.asarray(groups if np.ma.isMaskedArray(groups) else native(groups))
    if len(gaps := np.argwhere(np.atleast_1d(_gaps(groups, values)))):
        raise InputError(
            f"`groups` holds {values.dtype}, with a gap in {row_name(gaps, 0)}. None, "
            "NaN, NA and masked values name no group. Give such rows a group of their "
            "own, as .fillna(...) or .filled(...) does, or leave them out."
        )
    return values


def ids(groups: Groups) -> Array:
    """The groups as int32. A name becomes 31 bits of its CRC-32, for use in `jit`."""
    x = groups if isinstance(groups, jax.Array) else _complete(groups)
    x = np.array(x.tolist()) if x.dtype.kind in "OT" else x
    if x.dtype.kind in "SU":
        names, index = np.unique(x.astype(str), return_inverse=True)
        known = [zlib.crc32(k.encode(errors="backslashreplace")) >> 1 for k in names]
        if len(set(known)) < len(known):
            raise InputError("Two names of `groups` have the same id. Number them.")
        return np.array(known, np.int32)[index]
    if x.dtype.kind not in "biu" or (
        isinstance(x, np.ndarray) and (x != x.astype(np.int32)).any()
    ):
        raise InputError(
            f"`groups` holds {x.dtype}, but must be names or integers that fit in 32 "
            "bits. np.unique(groups, return_inverse=True)[1] numbers any values."
        )
    return x.astype(np.int32)


def of_rows(groups: Groups, logits: Array) -> Array:
    """A group id for each position, from groups by position, by input, or just one."""
    x, shape = ids(groups), logits.shape[:-1]
    if x.shape not in (shape[: x.ndim], (*shape, 1)):
        raise InputError(
            f"`groups` has shape {x.shape}, but the rows have {shape}. Give a group "
            "for each input, or one for all."
        )
    xp = jnp if isinstance(logits, jax.core.Tracer) else x.__array_namespace__()
    return xp.broadcast_to(
        x.reshape((x.shape + (1,) * len(shape))[: len(shape)]), shape
    )


def names(groups: Groups) -> dict[int, str | int]:
    """Each distinct group on the host, by its id."""
    given = np.array(np.asarray(native(groups)).tolist())
    distinct = np.unique(given.astype(str) if given.dtype.kind == "S" else given)
    return dict(zip(ids(distinct).tolist(), distinct.tolist(), strict=True))


def encoded(given: list[str | int]) -> np.ndarray:
    """Names as an array of bytes, since a detector holds only arrays."""
    return np.frombuffer(json.dumps(given).encode(), np.uint8)


def warn_of_unknown(
    groups: Groups, mask: Array | None, known: Array, known_names: Array
) -> None:
    """Names the real rows' groups whose ids are not `known`, if values can be read."""
    arrays = jax.tree.leaves((ids(groups), mask, known))
    if any(map(is_remote, arrays)):
        return
    asked, known = np.asarray(arrays[0]), np.asarray(known)
    if mask is not None and np.shape(mask)[: asked.ndim] == asked.shape:
        asked = asked[np.any(mask, tuple(range(asked.ndim, np.ndim(mask))))]
    if len(unknown := np.setdiff1d(asked, known)):
        name = names(groups)
        calibrated = json.loads(np.asarray(known_names).tobytes())
        new, old = (
            abridged([*map(repr, x)]) for x in ([name[k] for k in unknown], calibrated)
        )
        warn(
            f"Every row of the unknown groups {new} is rejected. The detector is "
            f"calibrated on {old}. Give groups just as jaxuq.calibrate had them, or "
            "calibrate with rows of these too."
        )
