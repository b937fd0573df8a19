"""Plain functions of weights and inputs."""

import functools
from collections.abc import Callable
from typing import Any

from jaxuq._capture import arrays
from jaxuq._capture.adapters.adapter import Adapter, advice
from jaxuq._core.types import PyTree


def adapt(apply: Callable[..., Any], params: Any, call: Callable[..., Any]) -> Adapter:
    """Adapts `apply(params, *inputs)`, or with no `params`, `apply(*inputs)`."""
    skeleton, weights = arrays.split(() if params is None else (params,))

    def run(weights: list[Any], args: Any, kwargs: dict[str, Any]) -> PyTree:
        return call(functools.partial(apply, *skeleton.fill(weights)), *args, **kwargs)

    return Adapter(run, weights, arrays.paths(params), advice(apply), channels="traced")
