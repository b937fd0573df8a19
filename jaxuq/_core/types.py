"""The data that every part of the library passes around."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array | np.ndarray
PyTree = Any

INPUT_LAYER = "input"  # The name of the layer that holds the model's inputs.


class InputError(ValueError):
    """A fault in what the user gave. The message names the cause and the fix."""


class InputWarning(UserWarning):
    """A likely fault in what the user gave. The message names the cause and the fix."""


class FewRowsWarning(InputWarning):
    """A fit's own threshold rests on few rows, which calibrating it mends."""


def is_tensor(x: Any) -> bool:
    """Whether `x` is a PyTorch tensor, told without importing PyTorch."""
    return hasattr(type(x), "detach") and hasattr(x, "numpy")


def is_table(x: Any) -> bool:
    """Whether `x` is a DataFrame or a Series, told without importing their library."""
    return hasattr(type(x), "to_numpy")


def _is_foreign(x: Any) -> bool:
    return isinstance(x, np.ma.MaskedArray) or is_tensor(x)


def _unmasked(x: np.ma.MaskedArray) -> np.ndarray:
    if not np.ma.is_masked(x):
        return x.data
    if not jax.dtypes.issubdtype(x.dtype, np.floating):
        raise InputError(
            f"A masked array of {x.dtype} has masked values, which only labels and "
            "floats may have. Give them a value with .filled(...), or drop their rows."
        )
    return np.where(x.mask, x.dtype.type(np.nan), x.data)


def native(x: Any) -> Any:
    """A tensor or array as plain NumPy in this machine's byte order, or else `x`.

    Masked floats become NaN, so that what lies under a mask is never read. A tensor is
    copied, since PyTorch changes tensors in place.
    """
    if isinstance(x, np.ma.MaskedArray):
        x = _unmasked(x)
    if isinstance(x, np.ndarray) and not x.dtype.isnative:
        return x.astype(x.dtype.newbyteorder("="))
    if is_tensor(x):
        is_foreign = any(kind in str(x.dtype) for kind in ("bfloat16", "float8"))
        return (x.float() if is_foreign else x).detach().cpu().numpy().copy()
    return x


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tag:
    """A static value in a pytree. Tags all compare equal, so `jit` never retraces."""

    value: Any = dataclasses.field(compare=False, repr=False)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class Activations:
    """What a network computed for `n` inputs. A pytree of JAX or NumPy arrays.

    The leading axes are `[n]`, or `[n, ...]` for a verdict at each position of a
    sequence or an image. PyTorch tensors are copied to NumPy arrays, and the masked
    values of a NumPy masked array become NaN. Those from `capture` also carry a
    fingerprint of the weights, which is no leaf and causes no compilation. Indexing,
    `dataclasses.replace` and pickling keep it. `jax.tree.map` keeps only that of its
    first tree, so join batches with `concatenate`, which checks them all.

    Attributes:
      layers: Each hidden layer's output by name, `[n, ..., width]`. The one named
        `"input"` is the model's input, of which the default methods keep statistics.
      logits: The unnormalised class scores, `[n, ..., classes]`, or a binary model's
        one logit. For a regressor, its predictions. None for an embedding model.
      mask: True at real positions, `[n, ...]`. Whatever the others hold is ignored.

    Examples:
      >>> rows = Activations({"hidden": np.zeros((5, 8))}, logits=np.zeros((5, 3)))
      >>> rows[:2].layers["hidden"].shape
      (2, 8)
      >>> len(Activations.concatenate([rows, rows[:2]]))
      7
    """

    layers: Mapping[str, Array]
    logits: Array | Any = None  # `Any` spares callers a test for None.
    mask: Array | None = None
    _fingerprint: dataclasses.InitVar[Any] = None  # `dataclasses.replace` keeps it.

    __iter__ = None  # JAX clamps indices, so iterating by index would never end.

    def __post_init__(self, _fingerprint: Any) -> None:
        for name, value in vars(self).items():
            if _is_foreign(value):
                object.__setattr__(self, name, native(value))
            elif isinstance(value, Mapping) and any(map(_is_foreign, value.values())):
                object.__setattr__(self, name, {k: native(x) for k, x in value.items()})
            elif type(value) is dict:  # Forward hooks refill one dict for each batch.
                object.__setattr__(self, name, dict(value))
        if _fingerprint is not None:
            object.__setattr__(self, "_fingerprint", _fingerprint)

    def tree_flatten(self) -> tuple[tuple[Any, ...], Tag]:
        return (self.layers, self.logits, self.mask), Tag(fingerprint_of(self))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Tag]:
        children, tag = self.tree_flatten()
        keys = map(jax.tree_util.GetAttrKey, ("layers", "logits", "mask"))
        return list(zip(keys, children, strict=True)), tag

    @classmethod
    def tree_unflatten(cls, tag: Tag, children: Any) -> "Activations":
        """Traced rows lose the fingerprint: their trace may serve other models too."""
        fingerprint = getattr(tag, "value", None)
        if fingerprint is not None and any(
            isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(children)
        ):
            fingerprint = None
        layers, logits, mask = children
        return cls(layers, logits, mask, fingerprint)

    def __getitem__(self, rows: Any) -> "Activations":
        """Selects rows by slice, index array or mask."""
        rows = native(rows)
        logits, mask = (x if x is None else x[rows] for x in (self.logits, self.mask))
        layers = {name: x[rows] for name, x in self.layers.items()}
        return Activations(layers, logits, mask, fingerprint_of(self))

    def __len__(self) -> int:
        """The number of inputs, `n`, with any that `mask` marks as padding."""
        return jax.tree.leaves((dict(self.layers), self.logits))[0].shape[0]

    def __bool__(self) -> bool:
        return True  # Even with no rows, so that `if held_out` asks only if it is None.

    @staticmethod
    def concatenate(batches: Iterable["Activations"]) -> "Activations":
        """Joins batches into one, in order, and keeps their weights' fingerprint.

        The result is in NumPy arrays, unless the batches are traced or span processes.
        Where only some have a mask, all rows of the others are real.

        Raises:
          InputError: If the batches come from different weights, or differ in their
            layers or shapes.
        """
        listed = [batches] if isinstance(batches, Activations) else list(batches)
        if not listed or not all(isinstance(x, Activations) for x in listed):
            raise InputError(
                "`concatenate` takes one or more Activations, such as "
                "forward(x) for x in batches."
            )
        fingerprint = _shared_fingerprint(listed)
        _check_same_shapes(listed)
        is_on_host = not any(map(is_remote, jax.tree.leaves(listed)))
        join = np.concatenate if is_on_host else jnp.concatenate
        masked = next((x.mask for x in listed if x.mask is not None), None)

        def arrays(batch: Activations) -> tuple[Any, ...]:
            mask = batch.mask
            if mask is None and masked is not None:
                mask = np.ones((len(batch), *masked.shape[1:]), masked.dtype)
            return dict(batch.layers), batch.logits, mask

        layers, logits, mask = jax.tree.map(lambda *x: join(x), *map(arrays, listed))
        return Activations(layers, logits, mask, fingerprint)


def is_remote(x: Any) -> bool:
    """Whether the values of `x` are traced, or lie partly in other processes."""
    return isinstance(x, jax.core.Tracer) or not getattr(
        x, "is_fully_addressable", True
    )


def _shared_fingerprint(batches: list[Activations]) -> Any:
    shared = None
    for number, found in enumerate(map(fingerprint_of, batches)):
        if shared is not None and shared.differs_from(found):
            raise InputError(
                f"The model has changed: batch {number} comes from other weights than "
                "those before it. Compute all rows after training ends."
            )
        shared = shared or found
    return shared


def _check_same_shapes(batches: list[Activations]) -> None:
    def shapes(batch: Activations) -> tuple[dict[str, Any], Any]:
        layers = {name: x.shape[1:] for name, x in batch.layers.items()}
        return layers, None if batch.logits is None else batch.logits.shape[1:]

    for number, batch in enumerate(batches):
        if shapes(batch) != shapes(batches[0]):
            raise InputError(
                f"A row of batch {number} has layers and logits of the shapes "
                f"{shapes(batch)}, but one of the first has {shapes(batches[0])}. "
                "Capture the same layers, and pad any positions to one length."
            )


def fingerprint_of(activations: Activations) -> Any:
    """The fingerprint of the weights behind these rows, or None if it is unknown."""
    return getattr(activations, "_fingerprint", None)
