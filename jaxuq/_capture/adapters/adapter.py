"""What capture needs from each framework."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jaxuq._core.types import InputError, PyTree

# Where a map's channels lie: last, where the program's last convolution put them, or
# the same but first where no convolution shows it.
Channels = Literal["last", "traced", "first"]
Run = Callable[[list[Any], tuple[Any, ...], dict[str, Any]], PyTree]

# The usual names of a flag for the mode, and its value in inference.
FLAGS = dict.fromkeys(["train", "training", "is_training"], False)
FLAGS |= dict.fromkeys(["deterministic", "use_running_average", "inference"], True)


class Adapter(NamedTuple):
    """A model as a pure function and its weights.

    Attributes:
      run: Maps `(weights, args, kwargs)` to the model's output for a batch, in
        inference mode, with every submodule tapped.
      weights: The model's arrays.
      paths: The name of each.
      advice: How to call it for inference.
      channels: Where the framework keeps a map's channels.
    """

    run: Run
    weights: list[Any]
    paths: list[str]
    advice: str
    channels: Channels = "last"


def advice(model: Any, usual: str = "train") -> str:
    """How to pass the flag that `model` takes, or else its framework's `usual` one."""
    with contextlib.suppress(TypeError, ValueError):  # It may have no signature.
        usual = min(FLAGS.keys() & inspect.signature(model).parameters, default=usual)
    return (
        "Pass its flag for inference, such as "
        f"call=lambda model, x: model(x, {usual}={FLAGS[usual]})."
    )


def call_model(model: Any, /, *args: Any, **kwargs: Any) -> PyTree:
    """The default `call`: `model(*args, **kwargs)`."""
    name = type(model).__name__
    if not callable(model):
        raise InputError(
            f"{name} has no __call__. Name the method that gives the logits: "
            "call=lambda model, x: model.classify(x)."
        )
    try:
        inspect.signature(type(model).__call__).bind(model, *args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"{name} cannot be called with these arguments ({error}). {advice(model)}"
        ) from error
    return model(*args, **kwargs)
