"""Layers at each position, which `capture` gives with `pool=None`."""

from collections.abc import Sequence

import jax

from jaxuq._capture import arrays, pooling
from jaxuq._capture.layers import selection
from jaxuq._capture.layers.catalogue import LOGITS_INPUT
from jaxuq._capture.pooling import Shape
from jaxuq._capture.reading import Part, Reader
from jaxuq._core.types import InputError


def leading_axes(
    reader: Reader,
    logits: Shape | None,
    named: list[str] | None,
    masks: Sequence[jax.Array],
) -> Shape:
    """`[n, ...]`: the logits' axes but for the classes, or else the deepest map's."""
    if logits is not None:
        read = [part.shape[:-1] for part in reader.usable(LOGITS_INPUT)]
        if logits in read and not reader.known.graph.is_gradient:
            return logits  # One logit at each position.
        every = (x for name in reader.known.outputs for x in reader.usable(name))
        fewer = [x for x in read if len(x) < len(logits) - 1 and x == logits[: len(x)]]
        if fewer and not any(x.shape[:-1] == logits[:-1] for x in every):
            return fewer[0]  # A regressor's outputs with several axes.
        return logits[:-1] or logits
    if named is None:
        parts = [part for name in reader.known.outputs for part in reader.usable(name)]
    else:
        parts = [part for name in named for part in reader.parts(name)]
    shapes = [part.shape for part in sorted(parts, key=lambda x: x.probed.depth or 0)]
    maps = [x[:-1] for x in shapes if len(x) > 2 and pooling.is_covered(x, masks)]
    # An attention's heads are one more axis, but no positions.
    return min(reversed(maps), key=len, default=(reader.batch.rows,))


def choose(
    reader: Reader, leading: Shape, named: list[str] | None
) -> dict[str, list[Part]]:
    """The `named` layers, or default ones. All must have the `leading` axes."""

    def fitting(name: str) -> list[Part]:
        parts = reader.usable(name)
        # An energy may be a sum over pairs, whose layers have an atom's neighbours.
        is_wanted = named is not None or name == LOGITS_INPUT
        end = len(leading) if is_wanted and reader.known.graph.is_gradient else None
        exact = [x for x in parts if x.shape[:-1][:end] == leading]
        whole = [x for x in parts if len(x.shape) == 2 and x not in exact]
        return exact and exact + whole  # One head may read all positions at once.

    if named is None:
        named = selection.default(reader, lambda name: bool(fitting(name)))
        if not named:
            raise selection.none_by_default(reader.known)
    for name in named:
        if not fitting(name):
            raise InputError(
                f"Layer {name!r} has shape {reader.parts(name)[0].shape}, but with "
                "pool=None each needs a vector at each of the output's positions, "
                f"{leading}. Choose other layers, or pool them."
            )
    return {name: fitting(name) for name in named}


def aligned(x: jax.Array, leading: Shape) -> jax.Array:
    """`[n, ..., width]` with the `leading` axes: averaged over more, or repeated."""
    if more := tuple(range(len(leading), x.ndim - 1)):
        x = x.mean(more)
    x = x.reshape(*x.shape[:-1], *[1] * (len(leading) + 1 - x.ndim), x.shape[-1])
    return arrays.namespace(x).broadcast_to(x, (*leading, x.shape[-1]))


def mask(leading: Shape, masks: Sequence[jax.Array]) -> jax.Array:
    """Which of the `leading` positions are real."""
    if not pooling.is_covered((*leading, 1), masks) or len(leading) == 1:
        raise InputError(
            f"With pool=None the mask must have the shape of the output's positions, "
            f"{leading}, not {[x.shape for x in masks]}. Reshape it, or drop `mask`."
        )
    return pooling.real_positions("output", (*leading, 1), masks)
