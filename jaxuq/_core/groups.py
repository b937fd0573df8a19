"""The group that a user gives each row: its language, say, or its device."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.types import Array, InputError, native

Groups = Any  # Integers or names, in an array or a list, or one for all rows.


def ids(groups: Groups) -> Array:
    """As int32. A name's id is half its CRC-32, so a detector need hold no text."""
    x = groups if isinstance(groups, jax.Array) else np.asarray(native(groups))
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
    """An id for each position of `logits`, from one each, one an input, or just one."""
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
