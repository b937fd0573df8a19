"""Keras 3 models on the JAX back end, tapped while they are traced."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras
from keras.src.backend.common.masking import get_keras_mask

from jaxuq._capture import taps
from jaxuq._capture.adapters.adapter import Adapter, advice
from jaxuq._core.types import InputError, PyTree

_patching = threading.RLock()


@contextlib.contextmanager
def _tapped(model: keras.Layer) -> Iterator[None]:
    """Taps the layers that this thread calls. Keras has no hook for it."""
    thread, stack = threading.get_ident(), list[keras.Layer]()

    def __call__(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        method = functools.partial(original, layer)
        if threading.get_ident() != thread:
            return method(*args, **kwargs)
        if not stack and not any(isinstance(x, bool) for x in args):
            kwargs.setdefault("training", False)  # Augmentation's own default is True.
        stack.append(layer)
        try:
            if layer is model:
                return method(*args, **kwargs)
            path = "/".join(x.name for x in stack if x is not model)
            return taps.tapped_call(path, method, args, kwargs, get_keras_mask)
        finally:
            stack.pop()

    with _patching:
        original = keras.Layer.__call__
        with mock.patch.object(keras.Layer, "__call__", __call__):
            yield


def adapt(model: keras.Layer, variables: Any, call: Callable[..., Any]) -> Adapter:
    """Adapts a built model, with the weights that it has now."""
    if keras.config.backend() != "jax":
        raise InputError(
            f"Keras runs on {keras.config.backend()}. Set KERAS_BACKEND=jax before "
            "importing it."
        )
    if variables is not None or not model.built:
        raise InputError(
            "A Keras model holds its own weights. Pass the model alone, once it is "
            "built and they are trained or loaded."
        )
    held = list(model.variables)

    def run(weights: list[Any], args: Any, kwargs: dict[str, Any]) -> PyTree:
        with (
            keras.StatelessScope(list(zip(held, weights, strict=True))),
            _tapped(model),
        ):
            return call(model, *args, **kwargs)

    weights, paths = [v.value for v in held], [v.path for v in held]
    return Adapter(run, weights, paths, advice(model, "training"), "traced")
