"""The arguments of a call of a module, and the same with other numbers of rows."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxuq._capture import arrays
from jaxuq._core import padding
from jaxuq._core.types import InputError, is_table


def _as_input(module: torch.nn.Module, x: Any) -> Any:
    """An array or table as a tensor like the weights, or its texts as a list."""
    if isinstance(x, jax.core.Tracer):
        raise InputError(
            "JAX cannot trace a PyTorch module. Call it, or its guard, outside jax.jit "
            "and jax.vmap."
        )
    if not (isinstance(x, jax.Array | np.ndarray) or is_table(x)):
        return x
    if x.ndim == 1 and len(x) and isinstance(next(iter(x)), str):
        return list(x.tolist())
    values = np.asarray(arrays.plain(x))
    floats = (w for w in module.parameters() if w.is_floating_point())
    like = next(itertools.chain(floats, [torch.zeros(0)]))
    if jnp.issubdtype(values.dtype, jnp.floating):
        return torch.tensor(np.ascontiguousarray(values, np.float64)).to(like)
    wide = np.int64 if values.dtype == np.int32 else None  # JAX has narrowed them.
    return torch.tensor(np.array(values, wide, order="C"), device=like.device)


def _cycled(x: Any, shape: tuple[int, ...]) -> Any:
    """A copy of `x`, cut or repeated to this shape. The module may write to it."""
    if not isinstance(x, torch.Tensor):
        return list(itertools.islice(itertools.cycle(x), shape[0]))
    for axis, (had, wanted) in enumerate(zip(x.shape, shape, strict=True)):
        if had != wanted:
            x = x.index_select(axis, torch.arange(wanted, device=x.device) % had)
    return x.detach().clone()


@dataclasses.dataclass(frozen=True)
class Arguments:
    """A call's positional and keyword arguments.

    Attributes:
      leaves: All that they hold.
      structure: How they hold it.
      rows: The leaves that may have rows, by their places: tensors, or else lists.
    """

    leaves: list[Any]
    structure: Any
    rows: dict[int, Any]

    @classmethod
    def of(cls, module: torch.nn.Module, args: Any, kwargs: Any) -> "Arguments":
        """Flattens the arguments for `module`, and turns other arrays into tensors."""
        leaves, structure, _ = padding.flatten((args, kwargs))
        leaves = [_as_input(module, x) for x in leaves]
        return cls(*padding.flatten(jax.tree.unflatten(structure, leaves)))

    @property
    def inputs(self) -> list[Any]:
        return list(self.rows.values())

    @property
    def shapes(self) -> list[Any]:
        """The shapes of the `inputs`, as `jax.ShapeDtypeStruct`s."""
        shapes = (getattr(x, "shape", [len(x)]) for x in self.inputs)
        return [jax.ShapeDtypeStruct(tuple(shape), jnp.float32) for shape in shapes]

    @property
    def kind(self) -> Any:
        """What must be the same for two calls to run the same layers."""

        def kind(index: int, x: Any) -> Any:
            if isinstance(x, torch.Tensor):
                return x.ndim, x.is_floating_point()
            is_setting = index not in self.rows and isinstance(x, bool | str)
            return x if is_setting else type(x)

        return self.structure, *itertools.starmap(kind, enumerate(self.leaves))

    def unpacked(self) -> tuple[Any, Any]:
        """`(args, kwargs)`."""
        leaves = [self.rows.get(i, x) for i, x in enumerate(self.leaves)]
        return jax.tree.unflatten(self.structure, leaves)

    def resized(self, shapes: list[Any]) -> "Arguments":
        """A copy whose `inputs` have these shapes."""
        pairs = zip(self.rows.items(), shapes, strict=True)
        rows = {index: _cycled(x, new.shape) for (index, x), new in pairs}
        return dataclasses.replace(self, rows=rows)
