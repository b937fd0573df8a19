"""Flax NNX models, tapped on a copy."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxuq._capture import arrays, taps
from jaxuq._capture.adapters.adapter import FLAGS, Adapter, advice
from jaxuq._core.types import InputError, PyTree


def _view_for_inference(module: nnx.Module) -> None:
    """Gives `set_view` the flags that it takes, as `nnx.view` does. `eval` does not."""
    if set_view := getattr(module, "set_view", None):
        taken = inspect.signature(set_view).parameters
        takes_any = any(x.kind is x.VAR_KEYWORD for x in taken.values())
        if flags := {k: x for k, x in FLAGS.items() if takes_any or k in taken}:
            set_view(**flags)


def adapt(model: nnx.Module, variables: Any, call: Callable[..., Any]) -> Adapter:
    """Adapts a module, with the weights that it has now."""
    if variables is not None:
        raise InputError(
            "An NNX model holds its own variables. Pass the model alone, after "
            "nnx.update(model, state) if you have other weights."
        )
    graph, state = nnx.split(model)
    skeleton, weights = arrays.split(state)

    def run(weights: list[Any], args: Any, kwargs: dict[str, Any]) -> PyTree:
        copy = nnx.merge(graph, skeleton.fill(weights))
        copy.eval()
        for path, module in list(nnx.iter_modules(copy)):
            _view_for_inference(module)
            if path and callable(module):
                is_pytree = not jax.tree_util.all_leaves([module])
                taps.attach(module, "/".join(map(str, path)), pytree=is_pytree)
        return call(copy, *args, **kwargs)

    paths = [path.removesuffix("/value") for path in arrays.paths(state)]
    return Adapter(run, weights, paths, advice(model))
