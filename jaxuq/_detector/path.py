"""The path of a batch: `admit` it, `answer` a question about its rows, reshape that."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import checks, own_spread, padding, positions, sharding
from jaxuq._core.groups import Groups, of_rows
from jaxuq._core.own_spread import Quantiles
from jaxuq._core.types import INPUT_LAYER, Activations, Array
from jaxuq._detector.detector import Detector, check_detector

T = TypeVar("T")
# A pure function of a detector, `Rows` and static settings, to arrays `[n, ...]`.
Question = Callable[..., T]


class Rows(NamedTuple):
    """Checked activations, with one leading axis. Every field is cut and sharded."""

    layers: Mapping[str, Array]  # [n, width], just those that the method reads
    logits: Array  # [n, columns]
    mask: Array | None  # [n]
    groups: Array | None = None  # [n], their ids
    scale: Array | None = None  # [n, columns], a regressor's own standard deviations
    inputs: Array | None = None  # [n, width], if the detector has statistics of them
    quantiles: Array | None = None  # [n, columns, 2], a regressor's own: low and high

    @property
    def every_layer(self) -> dict[str, Array]:
        """The layers as they were given, with the input among them."""
        inputs = {} if self.inputs is None else {INPUT_LAYER: self.inputs}
        return {**self.layers, **inputs}


def run(
    question: Question[T],
    detector: Detector,
    activations: Activations,
    *settings: Hashable,
    groups: Groups = None,
    scale: Array | None = None,
    quantiles: Quantiles = None,
) -> T:
    """`question(detector, rows, *settings)`, with the leading axes of `activations`."""
    rows, shape = admit(detector, activations, groups, scale, quantiles)
    if (scale is not None or quantiles is not None) and padding.is_local(rows):
        check_own_spread(rows, np.argwhere(np.ones(shape or 1, bool)))
    found = answer(question, detector, rows, *settings)
    if len(shape) == 1:
        return found
    return padding.rearrange(lambda x: positions.unflattened(x, shape), found)


def admit(
    detector: Detector,
    activations: Activations,
    groups: Groups = None,
    scale: Array | None = None,
    quantiles: Quantiles = None,
    *,
    lone_row: bool = True,
) -> tuple[Rows, tuple[int, ...]]:
    """The only check of the arguments. Gives the rows, and the axes that they had."""
    check_detector(detector)
    given = checks.conform(activations, detector._signature, lone_row=lone_row)
    ids = None if groups is None else of_rows(groups, given.logits)
    if scale is not None:
        scale = own_spread.conform_scale(scale, activations.logits, given.logits)
    ends = None
    if quantiles is not None:
        ends = own_spread.conform_quantiles(quantiles, activations.logits, given.logits)
    layers, shape = dict(given.layers), given.logits.shape[:-1]
    inputs = None if detector._inputs is None else layers.pop(INPUT_LAYER)
    rows = Rows(layers, given.logits, given.mask, ids, scale, inputs, ends)
    if len(shape) != 1:
        rows = sharding.split_by_rows(rows) if shape else rows
        rows = padding.rearrange(lambda x: positions.flattened(x, shape), rows)
    if (training := detector._training) is not None:
        detector.method.output.check_form(training.forms, rows.logits, rows.mask)
    return rows, shape


def check_own_spread(rows: Rows, numbering: checks.Numbering) -> None:
    """Refuses a `scale` that is not positive, and `quantiles` that are not finite."""
    own = rows.scale, rows.quantiles
    own_spread.check_values(*own, rows.logits, rows.mask, numbering)


def answer(question: Question[T], detector: Any, rows: Rows, *settings: Hashable) -> T:
    """`question` as a compiled program, which computes only what it returns."""
    program = functools.partial(_program, question, settings, detector)
    return padding.in_chunks(program, rows)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _program(
    question: Question[T], settings: tuple[Hashable, ...], detector: Any, rows: Rows
) -> T:
    def ask(detector: Any, rows: Rows) -> T:
        arrays = rows.layers, rows.logits, rows.inputs
        layers, logits, inputs = jax.tree.map(jnp.float32, arrays)
        mask = None if rows.mask is None else rows.mask != 0
        rows = rows._replace(layers=layers, logits=logits, mask=mask, inputs=inputs)
        return question(detector, rows, *settings)

    if rows.logits.shape[0] == 0:  # An empty array cannot be indexed, even unused.
        blank = jax.tree.map(lambda x: jnp.zeros((1, *x.shape[1:]), x.dtype), rows)
        return jax.tree.map(lambda x: x[:0], ask(detector, blank))
    return sharding.on_each_device(ask, detector, rows)


def like_output(
    x: jax.Array, detector: Detector, activations: Activations
) -> jax.Array:
    """`x`, if it has a column for each output, with the axes that the model gave."""
    given = activations.logits
    if given is None or x.shape == given.shape:
        return x
    if x.shape == (*given.shape, 1) or detector._signature.any_rank:
        return padding.rearrange(lambda x: x.reshape(given.shape), x)
    return x
