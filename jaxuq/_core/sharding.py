"""Working on rows where they are, among devices and among processes."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxuq._core.types import Array, InputError, PyTree, native

T = TypeVar("T")


def _row_sharding(tree: PyTree) -> NamedSharding | None:
    """How the first array with its rows on several devices has them split."""
    for leaf in jax.tree.leaves(tree):
        sharding = getattr(leaf, "sharding", None)
        if isinstance(sharding, NamedSharding) and not sharding.is_fully_replicated:
            rows = NamedSharding(sharding.mesh, P(*sharding.spec[:1]))
            if not rows.is_fully_replicated:
                return rows
    return None


def spans_processes(tree: PyTree) -> bool:
    """Whether other processes hold these arrays too, in part or whole."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return not all(array.is_fully_addressable for array in arrays)


def local_device_count(tree: PyTree) -> int:
    """How many of this process's devices these rows are split among."""
    sharding = _row_sharding(tree)
    return 1 if sharding is None else len(sharding.addressable_devices)


def check_on_host(name: str, *arguments: PyTree) -> None:
    """Refuses a call under a transform. Under `jit` even a new array is traced."""
    leaves = jax.tree.leaves((arguments, jax.device_put(0)))
    if any(isinstance(x, jax.core.Tracer) for x in leaves):
        raise InputError(
            f"jaxuq.{name} runs on the host, so not under jit, vmap or grad. Call it "
            "outside, and pass the detector in."
        )


def to_host(x: Array) -> np.ndarray:
    """The whole of `x` in NumPy, fetched from other processes where they hold it."""
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        with jax.set_mesh(None):
            return multihost_utils.process_allgather(x, tiled=True)
    x = np.asarray(native(x))
    # pandas holds numbers as objects, and gives its nullable types as such.
    is_boxed = x.dtype == object and all(map(np.isscalar, x.flat))
    return np.array(x.tolist()) if is_boxed else x


def local_shards(tree: T) -> Iterator[tuple[Any, int, T]]:
    """This process's share of the rows: `(device, first row, NumPy arrays)` a shard.

    Each row comes once over all processes. Rows that are not split among devices come
    together, with no device.
    """
    sharding = _row_sharding(tree)
    if sharding is None:
        whole = jax.tree.map(to_host, tree)
        if jax.process_index() == 0 or not spans_processes(tree):
            yield None, 0, whole
        return
    leaves, structure = jax.tree.flatten(jax.device_put(tree, sharding))
    for shards in zip(*(leaf.addressable_shards for leaf in leaves), strict=True):
        if shards[0].replica_id == 0:
            rows = jax.tree.unflatten(structure, [np.asarray(s.data) for s in shards])
            yield shards[0].device, shards[0].index[0].start or 0, rows


def merge_processes(merge: Callable[[T, T], T], local: T) -> T:
    """Merges every process's `local`, in the same order on each of them."""
    stacked = multihost_utils.process_allgather(jax.device_get(local))
    parts = (
        jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(jax.process_count())
    )
    return functools.reduce(merge, parts)


def split_by_rows(tree: T) -> T:
    """On a mesh of explicit axes, every array split along its first axis alone."""
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(tree)]
    mesh = next((s.mesh for s in shardings if s.mesh.explicit_axes), None)
    if mesh is None:
        return tree
    spec = P(next((s.spec[0] for s in shardings if s.spec[0]), None))
    placed = _row_sharding(tree)  # Outside `jit`, the mesh must name its devices.
    return jax.reshard(tree, NamedSharding(placed.mesh if placed else mesh, spec))


def on_each_device(
    function: Callable[[PyTree, PyTree], T], shared: PyTree, rows: PyTree
) -> T:
    """`function(shared, rows)`, run by each device on its own rows. For use in `jit`.

    Left to itself, the compiler would gather all rows in order to sort them by class.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(rows))
    mesh = next((mesh for mesh in meshes if mesh.size > 1), None)
    if mesh is None or mesh.manual_axes:
        return function(shared, rows)
    rows = split_by_rows(rows)
    first = jax.typeof(jax.tree.leaves(rows)[0])
    # Automatic axes do not say which of them split the rows, so use all that fit.
    fitting = (
        mesh.axis_names[:count]
        for count in range(len(mesh.axis_names), 0, -1)
        if first.shape[0] % math.prod(mesh.axis_sizes[:count]) == 0
    )
    spec = P(first.sharding.spec[0] if mesh.explicit_axes else next(fitting, None))
    return jax.shard_map(
        function, mesh=mesh, in_specs=(P(), spec), out_specs=spec, check_vma=False
    )(shared, rows)
