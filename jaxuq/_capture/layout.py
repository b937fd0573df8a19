"""Bringing a layer to `[n, ..., width]`, whatever order the model keeps its axes in."""

import math
from typing import Any, NamedTuple

from jaxuq._capture.adapters.adapter import Channels
from jaxuq._capture.arrays import namespace
from jaxuq._capture.batch import Batch, BatchAxis
from jaxuq._capture.layers.products import Layer
from jaxuq._capture.program.channels import UNKNOWN
from jaxuq._capture.program.graph import Value
from jaxuq._core.types import InputError


class Layout(NamedTuple):
    """A reshape that unfolds the batch, a transpose, and a reshape to `shape`.

    `positions` has the source of each axis between the rows and the features, or None
    for one that was folded into the batch. `rows` and `features` are the source's axes.
    """

    unfolded: tuple[int, ...]
    order: tuple[int, ...]
    shape: tuple[int, ...]
    positions: tuple[int | None, ...] = ()
    rows: BatchAxis = BatchAxis(0)
    features: tuple[int, ...] = ()

    def apply(self, x: Any) -> Any:
        x, places = x.reshape(self.unfolded), tuple(range(len(self.order)))
        return namespace(x).moveaxis(x, self.order, places).reshape(self.shape)

    def resized(self, shape: tuple[int, ...], count: int) -> "Layout":
        """The layout of the same layer in another pass, which has `count` rows."""
        axis, (outside, inside) = self.rows
        folded = shape[axis] // max(count, 1)
        if inside > 1:
            inside = folded // outside
        elif outside > 1:
            outside = folded
        return _arranged(
            shape, self.features, BatchAxis(axis, (outside, inside)), count
        )


def no_rows(name: str, value: Value, batch: Batch) -> InputError:
    """The error for a value of `batch.graph` that cannot be laid out."""
    shape = value.shape
    shown = ["n" if i in batch.axes(shape) else n for i, n in enumerate(shape)]
    return InputError(
        f"Layer {name!r} has shape [{', '.join(map(str, shown))}], but must have "
        "features, and one axis with a row for each input, or with the nodes that the "
        "model pools by segment_sum or the like. Choose another layer."
    )


def of(
    layer: Layer,
    rows: BatchAxis,
    count: int,
    channels: Channels,
    width: int | None = None,
) -> Layout:
    """The layout of a layer when it has `count` rows.

    A saved detector's `width` picks the axis that was taken for channels in its fit.
    """
    found = layer.features or [_channel_axis(layer.value, rows.axis, channels, width)]
    features = tuple(i for i in found if i != rows.axis)
    return _arranged(layer.value.shape, features, rows, count)


def _arranged(
    shape: tuple[int, ...], features: tuple[int, ...], rows: BatchAxis, count: int
) -> Layout:
    # Each axis as its lengths, of which a folded batch has several.
    parts = {(i, 0): length for i, length in enumerate(shape)}
    parts[rows.axis, 0] = count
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
        shape=(count, *(parts[axis] for axis in middle), length),
        positions=tuple(None if side else axis for axis, side in middle),
        rows=rows,
        features=features,
    )


def _channel_axis(x: Value, rows: int, channels: Channels, width: int | None) -> int:
    others, axis = [i for i in range(len(x.shape)) if i != rows], x.channel_axis
    if channels == "last":
        return others[-1]
    if axis not in others:
        is_map = channels == "first" and axis == UNKNOWN and len(x.shape) > 3
        axis = others[0 if is_map else -1]
    return next((i for i in (axis, others[-1], others[0]) if x.shape[i] == width), axis)
