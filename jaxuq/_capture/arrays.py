"""Separating a pytree's arrays, which are traced, from its other leaves."""

import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.types import InputError, PyTree, is_table, is_tensor, native


def is_array(leaf: Any) -> bool:
    """Whether `leaf` is an array, or stands for one."""
    kinds = jax.Array | jax.Ref | np.ndarray | jax.ShapeDtypeStruct
    return isinstance(leaf, kinds) or is_tensor(leaf) or is_table(leaf)


def namespace(x: Any) -> Any:
    """The functions for `x`: PyTorch's for a tensor, and otherwise JAX's."""
    return sys.modules["torch"] if is_tensor(x) else jnp


def _numbers(table: Any) -> np.ndarray:
    """A table's values. Columns of mixed types become floats, with NaN in gaps."""
    values = np.asarray(table.to_numpy())
    if values.dtype.kind in "biufc":
        return values
    try:
        return table.to_numpy(dtype=np.float32, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The {type(table).__name__} must hold numbers alone ({error}). Encode its "
            "other columns as you did for training."
        ) from error


def plain(x: Any) -> Any:
    """A mutable reference's present value, or an array or table as JAX reads it."""
    if is_table(x):
        return _numbers(x)
    return x[...] if isinstance(x, jax.Ref) else native(x)


class Skeleton(NamedTuple):
    """A pytree without its arrays. `leaves` holds `None` in their places."""

    structure: Any
    leaves: tuple[Any, ...]

    def fill(self, arrays: list[Any]) -> PyTree:
        """A fresh pytree that holds `arrays`."""
        rest = iter(arrays)
        leaves = [next(rest) if leaf is None else leaf for leaf in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)


def split(tree: PyTree) -> tuple[Skeleton, list[Any]]:
    """The inverse of `Skeleton.fill`."""
    leaves, structure = jax.tree.flatten(tree)
    others = tuple(None if is_array(leaf) else leaf for leaf in leaves)
    return Skeleton(structure, others), [plain(x) for x in leaves if is_array(x)]


def paths(tree: PyTree) -> list[str]:
    """Where each array of `split` lies in `tree`, such as `blocks/0/w`."""
    return [
        jax.tree_util.keystr(keys, simple=True, separator="/")
        for keys, leaf in jax.tree.leaves_with_path(tree)
        if is_array(leaf)
    ]
