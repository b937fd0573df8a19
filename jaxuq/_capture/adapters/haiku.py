"""Haiku's transformed functions, tapped by intercepting their modules' methods."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import haiku as hk
import jax

from jaxuq._capture import arrays
from jaxuq._capture.adapters.adapter import Adapter, advice
from jaxuq._capture.taps import tapped_call
from jaxuq._core.types import InputError, PyTree


def _intercept(
    method: Callable[..., Any], args: Any, kwargs: dict[str, Any], context: Any
) -> Any:
    if context.method_name == "__call__":
        return tapped_call(context.module.module_name, method, args, kwargs)
    return method(*args, **kwargs)


def adapt(model: Any, variables: Any, call: Callable[..., Any]) -> Adapter:
    """Adapts a transformed function, with its parameters and any state."""
    stateful = isinstance(model, hk.TransformedWithState)
    parts = variables if stateful and isinstance(variables, tuple) else (variables,)
    if len(parts) != 1 + stateful or not all(isinstance(x, Mapping) for x in parts):
        raise InputError(
            "A Haiku model needs what its `init` gives: pass (model, params), or after "
            "transform_with_state, (model, (params, state))."
        )
    skeleton, weights = arrays.split(parts)
    after_weights = list(inspect.signature(model.apply).parameters)[len(parts) :]
    takes_key = after_weights[:1] == ["rng"]  # Not so after `without_apply_rng`.

    def run(weights: list[Any], args: Any, kwargs: dict[str, Any]) -> PyTree:
        def apply(*args: Any, **kwargs: Any) -> PyTree:
            # Models ask for keys that they do not use. One that is used is refused.
            key = [jax.random.key(0)] if takes_key else []
            output = model.apply(*skeleton.fill(weights), *key, *args, **kwargs)
            return output[0] if stateful else output

        with hk.intercept_methods(_intercept):
            return call(apply, *args, **kwargs)

    paths = [path for part in parts for path in arrays.paths(part)]
    return Adapter(run, weights, paths, advice(None, "is_training"), channels="traced")
