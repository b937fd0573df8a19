"""Parting a pytree's arrays, which are traced, from its other leaves."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxuq._core.types import PyTree, is_tensor, native


def is_array(leaf: Any) -> bool:
    """Whether `leaf` is an array, or stands for one."""
    kinds = jax.Array | jax.Ref | np.ndarray | jax.ShapeDtypeStruct
    return isinstance(leaf, kinds) or is_tensor(leaf)


def plain(x: Any) -> Any:
    """A mutable reference's present value, or an array as JAX reads it."""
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
