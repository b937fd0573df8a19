"""The layer `input` of one batch."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxuq._capture import masks
from jaxuq._capture.inputs import summary, uses
from jaxuq._capture.inputs.uses import Use
from jaxuq._capture.reading import Reader
from jaxuq._core.types import INPUT_LAYER, InputError


def of(found: Sequence[Use], inputs: Any, given: list[jax.Array]) -> jax.Array:
    """Summarises the `found` inputs over the `given` masks, and joins them."""
    parts = [summary.summarized(use, inputs[use.number], given) for use in found]
    return summary.bounded(jnp.hstack(parts))


def usable(
    reader: Reader, inputs: list[jax.Array], given: list[jax.Array], *, named: bool
) -> list[Use]:
    """The inputs that the layer holds, under the `given` masks of positions.

    If it is `named`, as by a guard, it must exist, and integers may stand for floats.
    """
    batch = reader.batch
    found = [] if reader.segments else uses.find(batch, jnp.floating)
    if named and not (found or reader.segments):
        found = uses.find(batch, jnp.integer)

    def is_usable(use: Use) -> bool:
        if use.kind == "columns":
            return True
        if given:
            return summary.is_covered(use, inputs[use.number], given)
        return not masks.skips_padding(batch)

    found = [use for use in found if is_usable(use)]
    if named and not found:
        raise missing()
    return found


def missing() -> InputError:
    """The error for a model, or a pooling, that has no such layer."""
    return InputError(
        f"There is no layer {INPUT_LAYER!r}. It needs a floating-point argument that "
        "the model's weights read as it is, one verdict for each input, and a `mask` "
        "for any padding. Leave it out of `layers`, or put your own in "
        "jaxuq.Activations."
    )
