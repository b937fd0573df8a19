"""Flax linen models, tapped by intercepting their methods."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from flax import errors
from flax import linen as nn

from jaxuq._capture import arrays
from jaxuq._capture.adapters.adapter import Adapter, advice
from jaxuq._capture.taps import tapped_call
from jaxuq._core.types import InputError, PyTree


class _NeverTheSame:
    """A flag for a scope, which makes `nn.jit` trace each instance of a module anew.

    It keys its cache on a hash that covers the flags but not the module's path, so
    equal blocks would share one trace, and with it the first one's taps.
    """

    _count = itertools.count()

    def __hash__(self) -> int:
        return next(self._count)


def _intercept(
    method: Callable[..., Any], args: Any, kwargs: dict[str, Any], context: Any
) -> Any:
    if context.method_name == "__call__" and context.module.path:
        return tapped_call("/".join(context.module.path), method, args, kwargs)
    return method(*args, **kwargs)


def adapt(model: nn.Module, variables: Any, call: Callable[..., Any]) -> Adapter:
    """Adapts a module and its variables, or a bound module."""
    if model.scope is not None:
        model, bound = model.unbind()
        variables = bound if variables is None else variables
    if not isinstance(variables, Mapping):
        raise InputError(
            "A linen model needs its variables, as `init` gives them: pass "
            "(model, {'params': params, ...}), or model.bind(variables)."
        )
    variables = {k: v for k, v in variables.items() if k != "intermediates"}
    skeleton, weights = arrays.split(variables)

    def run(weights: list[Any], args: Any, kwargs: dict[str, Any]) -> PyTree:
        def flagged(bound: nn.Module) -> PyTree:
            if bound.scope is not None:
                bound.scope.flags = bound.scope.flags.copy({"jaxuq": _NeverTheSame()})
            return call(bound, *args, **kwargs)

        try:
            with nn.intercept_methods(_intercept):
                return nn.apply(flagged, model)(skeleton.fill(weights))
        except (errors.InvalidRngError, errors.ModifyScopeVariableError) as error:
            raise InputError(
                f"{type(model).__name__} is in training mode: it draws random numbers "
                f"or updates its statistics. {advice(model)}"
            ) from error
        except (
            errors.ScopeCollectionNotFound,
            errors.ScopeParamNotFoundError,
            errors.ScopeVariableNotFoundError,
        ) as error:
            raise InputError(
                f"The variables, with the keys {list(variables)}, lack some that "
                f"{type(model).__name__} needs. Pass every collection, such as "
                "{'params': params, 'batch_stats': batch_stats}."
            ) from error

    return Adapter(run, weights, arrays.paths(variables), advice(model))
