"""Bringing a layer to `[n, ..., width]`, whatever order the model keeps its axes in."""

import math
from typing import NamedTuple

import jax

from jaxuq._capture.adapters.adapter import Channels
from jaxuq._capture.batch import Batch
from jaxuq._capture.channels import UNKNOWN
from jaxuq._capture.graph import Value
from jaxuq._capture.products import Layer
from jaxuq._core.types import InputError


class Layout(NamedTuple):
    """A reshape that unfolds the batch, a transpose, and a reshape to `shape`."""

    unfolded: tuple[int, ...]
    order: tuple[int, ...]
    shape: tuple[int, ...]

    def apply(self, x: jax.Array) -> jax.Array:
        return x.reshape(self.unfolded).transpose(self.order).reshape(self.shape)


def of(
    name: str, layer: Layer, batch: Batch, channels: Channels, width: int | None = None
) -> Layout:
    """The layout for the real rows of a layer of `batch.graph`.

    A saved detector's `width` picks the axis that was taken for channels in its fit.
    """
    shape, rows = layer.value.shape, batch.locate(layer.value)
    if rows is None or len(shape) < 2:
        shown = ["n" if i in batch.axes(shape) else n for i, n in enumerate(shape)]
        raise InputError(
            f"Layer {name!r} has shape [{', '.join(map(str, shown))}], but must have "
            "features, and one axis with a row for each input. Choose another layer."
        )
    found = layer.features or [_channel_axis(layer.value, rows.axis, channels, width)]
    features = [i for i in found if i != rows.axis]
    # Each axis as its lengths, of which a folded batch has several.
    parts = {(i, 0): length for i, length in enumerate(shape)}
    parts[rows.axis, 0] = batch.rows
    for side, length in zip((-1, 1), rows.folded, strict=True):
        if length > 1:
            parts[rows.axis, side] = length
    axes = sorted(parts)
    last = [(i, 0) for i in features]
    middle = [axis for axis in axes if axis != (rows.axis, 0) and axis not in last]
    length = math.prod(parts[axis] for axis in last)
    return Layout(
        unfolded=tuple(parts[axis] for axis in axes),
        order=tuple(map(axes.index, [(rows.axis, 0), *middle, *last])),
        shape=(batch.rows, *(parts[axis] for axis in middle), length),
    )


def _channel_axis(x: Value, rows: int, channels: Channels, width: int | None) -> int:
    others, axis = [i for i in range(len(x.shape)) if i != rows], x.channel_axis
    if channels == "last":
        return others[-1]
    if axis not in others:
        is_map = channels == "first" and axis == UNKNOWN and len(x.shape) > 3
        axis = others[0 if is_map else -1]
    return next((i for i in (axis, others[-1], others[0]) if x.shape[i] == width), axis)
