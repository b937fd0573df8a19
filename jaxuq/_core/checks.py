"""Checks on what users pass in, with errors that name the cause and the fix."""

import dataclasses
import functools
import inspect
import itertools
import math
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.types import Activations, Array, InputError, InputWarning, native

LARGEST_NORM = 1e15  # A longer row could overflow when squared in float32.
IGNORED = -100  # The label of a position that has none, as in PyTorch and transformers.
# The label of a row of no known class. It is far from the usual marks, -1 and -100.
OTHER = -111
_MOST_NAMED = 20
FOR_MARKS = (
    "To learn from whether each answer is right, as for generation, pass one "
    "boolean for each row and method=jaxuq.Probe()."
)
FOR_REGRESSORS = "For a regressor, fit with method=jaxuq.LatentRegression()."

# The number of the first of consecutive rows, or each row's index, `[rows, axes]`.
Numbering = int | np.ndarray


class Signature(NamedTuple):
    """The shape of one row: each layer's width, sorted by name, and the classes.

    The classes are the columns of the logits: a regressor's outputs, a lone logit, or
    none. With `any_rank`, a row's outputs may have several axes, and are flattened.
    """

    widths: tuple[tuple[str, int], ...]
    classes: int
    any_rank: bool = False

    def narrowed(self, layers: Sequence[str] | None) -> "Signature":
        """With only the named `layers`, or with all for None."""
        if layers is None:
            return self
        known = [name for name, _ in self.widths]
        for name in layers:
            if name not in known:
                raise InputError(f"`layers` names {name!r}. Choose among {known}.")
        return self._replace(widths=tuple(w for w in self.widths if w[0] in layers))

    def without(self, layer: str) -> "Signature":
        """With all the other layers."""
        return self._replace(widths=tuple(w for w in self.widths if w[0] != layer))


def named(activations: Activations) -> dict[str, Array]:
    """Each array, under the name that messages give it."""
    layers = {f"Layer {name!r}": x for name, x in activations.layers.items()}
    return layers | (
        {} if activations.logits is None else {"`logits`": activations.logits}
    )


def row_name(numbering: Numbering, row: int | np.integer) -> str:
    """A row as a message names it."""
    if isinstance(numbering, int):
        return f"row {numbering + row}"
    first, *rest = numbering[row].tolist()
    return f"row {first}" + f" at position {', '.join(map(str, rest))}" * bool(rest)


def abridged(items: list[str], separator: str = ", ") -> str:
    """Items as a message lists them: the first few, and how many more there are."""
    more = len(items) - _MOST_NAMED
    return separator.join(items[:_MOST_NAMED]) + f", and {more} more" * (more > 0)


def for_jax(x: Array) -> Array:
    """`x` in a type that JAX reads rightly: not byte-swapped, nor 64-bit integers."""
    if isinstance(x, np.ndarray) and x.dtype.kind in "iu" and x.dtype.itemsize > 4:
        return x.astype(np.float64)
    return native(x)


def _check_types(activations: Activations) -> None:
    if not isinstance(activations, Activations):
        raise InputError(
            f"Expected jaxuq.Activations, not {type(activations).__name__}. Build "
            "them with Activations(layers={name: array}, logits=array)."
        )
    layers = activations.layers
    if not hasattr(layers, "items") or not all(isinstance(k, str) for k in layers):
        raise InputError("`layers` must be a dict from names (strings) to arrays.")
    if not layers and activations.logits is None:
        raise InputError(
            "These activations are empty. Give `layers`, `logits` or both."
        )
    mask = {} if activations.mask is None else {"`mask`": activations.mask}
    for name, x in (named(activations) | mask).items():
        if not isinstance(x, Array) or not is_real(x.dtype):
            kind = getattr(x, "dtype", type(x).__name__)
            raise InputError(
                f"{name} must be a NumPy or JAX array of real numbers, not {kind}."
            )


def _with_logits(
    activations: Activations, columns: int | None, any_rank: bool
) -> Activations:
    """The same rows in types that JAX reads rightly, and logits with a last axis.

    A lone output becomes one column, and absent logits have none. With `any_rank`, the
    axes that follow the layers' leading ones become one.
    """
    layers, logits, mask = activations.layers, activations.logits, activations.mask
    layers = {name: for_jax(x) for name, x in layers.items()}
    leading = {x.shape[:-1] for x in layers.values()}
    if not layers and mask is not None:
        leading = {mask.shape}
    if logits is None or (columns == 0 and layers):
        first = next(iter(layers.values()))
        xp = jnp if isinstance(first, jax.core.Tracer) else np
        logits = xp.zeros((*first.shape[:-1], 0), np.float32)
    elif leading == {logits.shape} or (
        not leading and logits.ndim < 2 and columns in (None, 1)
    ):
        logits = logits[..., None]
    elif any_rank and len(leading) == 1:
        rank = len(shape := leading.pop())
        if logits.ndim > rank + 1 and logits.shape[:rank] == shape:
            logits = logits.reshape(*shape, math.prod(logits.shape[rank:]))
    return Activations(layers, for_jax(logits), mask if mask is None else for_jax(mask))


def _check_shapes(activations: Activations, lone_row: bool) -> None:
    layers, logits, mask = activations.layers, activations.logits, activations.mask
    leading = logits.shape[:-1]
    for name, x in named(activations).items():
        if x.ndim < 2 - lone_row or not (x.shape[-1] or (x is logits and layers)):
            raise InputError(f"{name} has shape {x.shape}, but must be [rows, width].")
        if x.shape[:-1] != leading:
            other = "`logits`" if logits.shape[-1:] != (0,) else "the first layer"
            raise InputError(
                f"{name} has shape {x.shape}, but {other} has the leading axes "
                f"{leading}. Give each one row for every input or position. "
                "Pool or flatten maps and sequences first, as jaxuq.capture does."
            )
    if mask is not None and mask.shape != leading:
        raise InputError(
            f"`mask` has shape {mask.shape}, but the positions are {leading}. Give one "
            "flag for each, true where it is real."
        )


def check_mask(mask: Array | None) -> None:
    """Refuses an additive mask, and warns of other numbers. A traced one passes."""
    if mask is None or isinstance(mask, jax.core.Tracer) or mask.dtype == bool:
        return
    parts = [x.data for x in getattr(mask, "addressable_shards", ())] or [mask]
    values = np.concatenate([np.asarray(x).ravel() for x in parts])
    if len(odd := values[(values != 0) & (values != 1)]):
        message = (
            f"The mask holds {odd.min()}, but a mask is boolean, or 1 at real "
            "positions and 0 at padding. For an additive mask, pass mask == 0."
        )
        if not odd.min() > 0:
            raise InputError(message)
        warn(message)


def signature_of(activations: Activations, any_rank: bool = False) -> Signature:
    """The rows' `Signature`. It checks only types and shapes, so works under `jit`."""
    _check_types(activations)
    rows = _with_logits(activations, None, any_rank)
    _check_shapes(rows, lone_row=False)
    widths = sorted((name, x.shape[-1]) for name, x in rows.layers.items())
    return Signature(tuple(widths), rows.logits.shape[-1], any_rank)


@functools.cache
def is_real(dtype: np.dtype) -> bool:
    """Whether it holds booleans or real numbers."""
    return any(jnp.issubdtype(dtype, t) for t in (jnp.floating, jnp.integer, bool))


def conform(
    activations: Activations, expected: Signature, *, lone_row: bool = False
) -> Activations:
    """The `expected` layers of `activations`, which may hold others of any shape.

    A `lone_row` has no leading axis, as `vmap` passes it.
    """
    _check_types(activations)
    given, widths = activations.layers, dict(expected.widths)
    if missing := [name for name in widths if name not in given]:
        raise InputError(
            f"Layer {missing[0]!r} is missing: the detector is fitted on "
            f"{list(widths)}, and these rows have {sorted(given)}. "
            "Pass the same layers, under the same names: with jaxuq.capture, ask for "
            "them by layers=detector.layers."
        )
    # If no layer is needed, the given ones still show which axis has the rows.
    layers = {name: given[name] for name in widths} or given
    rows = dataclasses.replace(activations, layers=layers)
    rows = _with_logits(rows, expected.classes, expected.any_rank)
    _check_shapes(rows, lone_row)
    check_mask(activations.mask)
    for name, width in widths.items():
        if (found := given[name].shape[-1]) != width:
            raise InputError(
                f"Layer {name!r} has width {found}, but the detector is fitted on "
                f"width {width}. Use the same model and pooling, or fit again."
            )
    if (columns := rows.logits.shape[-1]) != expected.classes:
        raise InputError(
            f"`logits` has {columns} columns, but the detector is fitted on "
            f"{expected.classes}. Use the same model, or fit again."
        )
    return rows if widths else dataclasses.replace(rows, layers={})


def check_target_axes(labels: Any, given: Array | None, leading: int) -> None:
    """Refuses targets whose several axes are not those of the outputs as `given`."""
    shape = getattr(labels, "shape", ())
    if (
        given is not None
        and leading + 1 < min(len(shape), given.ndim)
        and shape != given.shape
    ):
        raise InputError(
            f"Targets have shape {shape}, but the predictions have {given.shape}. "
            "Give both the same axes, in the same order."
        )


def as_float32(x: Array) -> np.ndarray:
    """`x` in NumPy. What overflows becomes infinite, for `check_finite` to name."""
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(x, np.float32)


def check_finite(
    activations: Activations, first_row: Numbering = 0, *, masks: bool = True
) -> None:
    """Refuses NaN and infinity in NumPy rows, which are numbered from `first_row`.

    With `masks`, logits of -∞ pass, in a row that has a finite one.
    """
    for name, given in named(activations).items():
        x = as_float32(given)
        # A sum is finite if its terms are, and needs no array as large as `x`.
        with np.errstate(all="ignore"):
            suspects = np.flatnonzero(~np.isfinite(np.einsum("nd->n", x)))
        masked = masks and name == "`logits`"
        tested = (
            x[suspects].max(1, keepdims=True, initial=-np.inf)
            if masked
            else x[suspects]
        )
        for row in suspects[~np.isfinite(tested).all(1)]:
            raise InputError(
                f"{name} holds NaN or infinity (as float32) in "
                f"{row_name(first_row, row)}, counting from 0, or a masked value. Mend "
                "or drop that row."
            )


def check_share(name: str, value: float, or_all: bool = False) -> None:
    """Refuses a setting that is not between 0 and 1, or with `or_all` 1 itself."""
    if isinstance(value, jax.core.Tracer):
        raise InputError(f"`{name}` must be static under jit. Close over it.")
    if np.shape(value) or not is_real(np.asarray(value).dtype):
        raise InputError(
            f"`{name}` must be one number, not this {type(value).__name__}. Check the "
            "order of the arguments, or pass them by name."
        )
    if not (0 < value < 1 or (or_all and value == 1)):
        raise InputError(f"`{name}` must lie between 0 and 1, such as 0.95: {value}.")


def warn(message: str, category: type[InputWarning] = InputWarning) -> None:
    """Warns at the line of the user's code that called the library."""
    modules = (
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    inside = itertools.takewhile(lambda name: name.startswith("jaxuq."), modules)
    warnings.warn(message, category, stacklevel=len(list(inside)) + 1)
