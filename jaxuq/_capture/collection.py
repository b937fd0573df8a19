"""Running the model, and collecting the chosen layers into `Activations`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxuq._capture import masks, pooling, positions, segments
from jaxuq._capture.program import axes
from jaxuq._capture.program.evaluation import Request
from jaxuq._capture.reading import Part, Reader
from jaxuq._core.types import Activations

# Runs the program. Gives its results, and the requested values by their keys.
Evaluate = Callable[[Mapping[Any, Request]], tuple[list[jax.Array], dict[Any, Any]]]
Key = tuple[str, int]  # A layer's name, and the number of one of its parts.


class Plan(NamedTuple):
    """What to collect.

    Attributes:
      reader: The model's layers.
      chosen: The parts of those to collect.
      output: The model's output, if it has one.
      pool: How to pool, or None to keep the positions.
      leading: The axes of the result, but for the features.
      masks: The user's.
    """

    reader: Reader
    chosen: dict[str, list[Part]]
    output: Part | None
    pool: pooling.PoolFunction | None
    leading: pooling.Shape
    masks: masks.Masks

    @property
    def parts(self) -> dict[Key, Part]:
        return {(k, i): x for k, xs in self.chosen.items() for i, x in enumerate(xs)}


def collect(plan: Plan, evaluate: Evaluate, inputs: list[jax.Array]) -> Activations:
    """The plan's layers, the output and the mask, from one forward pass."""
    reader, parts, output = plan.reader, plan.parts, plan.output
    # The compiler keeps of these first passes only what the ids and masks need.
    ids = _ids(reader.segments.links, evaluate)
    own = {} if plan.masks.positions else _own_masks(parts, evaluate)
    if not plan.masks.positions and plan.pool is not pooling.FIRST:
        bare = {key[0]: x.positions for key, x in parts.items() if key not in own}
        masks.warn_of_padding(reader.batch, bare)
    mask, order = _mask_of_positions(plan, own)

    def read(key: Key, x: jax.Array) -> jax.Array:
        part, name = parts[key], key[0]
        x = pooling.as_real(part.layout.apply(x))
        if part.route:
            rows = _rows_of_nodes(part.route, ids, plan.masks.nodes)
            pool = plan.pool or pooling.resolve("mean")
            x = pooling.pool_segments(name, x, pool, rows, reader.batch.rows)
        if plan.pool is None:  # Under one mask, all positions must be in one order.
            x = x if mask is None else jnp.flip(x, sorted({*order} ^ {*part.turned}))
            return positions.aligned(x, plan.leading)
        fitting = [own[key]] if key in own else plan.masks.positions
        fitting = [masks.reversed_along(real, part.turned) for real in fitting]
        return pooling.pool_layer(name, x, plan.pool, fitting)

    results, values = evaluate(
        {
            key: Request(reader.value(key[0], part), functools.partial(read, key))
            for key, part in parts.items()
        }
    )
    layers = {
        name: jnp.concatenate([values[name, i] for i in range(len(pieces))], -1)
        for name, pieces in plan.chosen.items()
    }
    logits = output and output.layout.apply(jnp.asarray(results[0], jnp.float32))
    padded = None if plan.masks.rows else reader.segments.real_rows(inputs, ids)
    for rows in plan.masks.rows if padded is None else [padded]:
        real = jax.lax.broadcast_in_dim(rows.astype(bool), plan.leading, (0,))
        mask = real if mask is None else mask & real
    return Activations(layers, logits, mask)


def _ids(links: list[segments.Link], evaluate: Evaluate) -> dict[segments.Link, Any]:
    requests = {i: Request(link.ids, link.read) for i, link in enumerate(links)}
    found = evaluate(requests)[1] if links else {}
    return {link: found[i] for i, link in enumerate(links)}


def _mask_of_positions(
    plan: Plan, own: dict[Key, jax.Array]
) -> tuple[jax.Array | None, list[int]]:
    """The mask of a result that keeps its positions, and which axes it has reversed."""
    if plan.pool is not None or not (plan.masks.positions or own):
        return None, []
    parts = plan.parts
    deepest = max(own or parts, key=lambda key: parts[key].probed.depth or 0)
    mask = positions.mask(plan.leading, [own[deepest]] if own else plan.masks.positions)
    order = [i for i in (plan.output or parts[deepest]).turned if i < mask.ndim]
    return masks.reversed_along(mask, order), order


def _rows_of_nodes(
    route: segments.Route, ids: Mapping[segments.Link, jax.Array], real: list[jax.Array]
) -> jax.Array:
    """Each node's row, or the number of rows if it is dropped or masked."""
    rows = segments.follow(route, ids)
    for mask in (mask for mask in real if mask.shape == rows.shape):
        rows = jnp.where(mask, rows, route[-1].length)
    return rows


def _own_masks(parts: dict[Key, Part], evaluate: Evaluate) -> dict[Key, jax.Array]:
    """The masks that the model has for these layers, with the axes that those get."""

    def request(part: Part) -> Request | None:
        value = part.real
        if not (value and value.mask and pooling.fits(value.mask.shape, value.shape)):
            return None
        kept = range(len(value.mask.shape))
        turned = [axis for axis in kept if axes.is_reversed(value.mask, axis)]

        def spread(mask: jax.Array) -> jax.Array:
            whole = jax.lax.broadcast_in_dim(jnp.flip(mask, turned), value.shape, kept)
            return part.layout.apply(whole)[..., 0].astype(bool)

        return Request(value.mask, spread)

    requests = {key: found for key, x in parts.items() if (found := request(x))}
    return evaluate(requests)[1] if requests else {}
