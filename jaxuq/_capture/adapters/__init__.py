"""One adapter for each framework, and the choice among them."""

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from jaxuq._capture.adapters.adapter import Adapter, call_model
from jaxuq._core.types import InputError

# Each adapter's file, its framework, and the classes of that framework's models. Keras
# comes first, since its layers can be NNX modules too.
_FRAMEWORKS = {
    "keras": ("keras", ["Layer"]),
    "linen": ("flax.linen", ["Module"]),
    "nnx": ("flax.nnx", ["Module"]),
    "equinox": ("equinox", ["Module"]),
    "haiku": ("haiku", ["Transformed", "TransformedWithState"]),
    "pytorch": ("torch.nn", ["Module"]),
}


def _framework(model: Any) -> str | None:
    for file, (package, classes) in _FRAMEWORKS.items():
        # Whoever holds a framework's model has imported that framework.
        module = sys.modules.get(package)
        if isinstance(model, tuple(getattr(module, name, ()) for name in classes)):
            return file
    return None


def _check_function(model: Any) -> None:
    """Refuses what is no function, or hides a model that is better passed itself."""
    kind = type(model).__name__
    if inspect.ismethod(model) and model.__name__ != "apply":
        if _framework(model.__self__):
            raise InputError(
                "Pass the model itself, and name its method in call=lambda model, x: "
                f"model.{model.__name__}(x)."
            )
    elif str(getattr(model, "__module__", "")).startswith("haiku."):
        raise InputError(
            "Pass the result of hk.transform itself, not its `apply` or a module. For "
            "a function of hk.multi_transform, pass "
            "hk.Transformed(f.init, f.apply[0])."
        )
    for name in ("module", *getattr(model, "__dict__", ())):
        if framework := _framework(getattr(model, name, None)):
            weights = ", {'params': model.params}" if framework == "linen" else ""
            raise InputError(
                f"{kind} is a wrapper. Pass the module that it holds, and say how to "
                f"get logits from that: capture(model.{name}{weights}, call=lambda "
                "module, *inputs: module(*inputs).logits)."
            )
    if not callable(model) or inspect.isclass(model):
        raise InputError(
            "Expected a function apply(params, inputs), or a model of Flax, Equinox, "
            f"Haiku, Keras 3 or PyTorch, not {kind}. For any other model, build "
            "jaxuq.Activations from its arrays."
        )


def is_pytorch(model: Any) -> bool:
    """Whether it is a PyTorch module, which is run and not compiled."""
    return _framework(model) == "pytorch"


def adapt(model: Any, variables: Any, call: Callable[..., Any] | None) -> Adapter:
    """The model as a function and its weights."""
    if call is not None and not callable(call):
        raise InputError(
            "`call` must be a function, such as lambda model, x: model.classify(x), "
            f"not {call!r}."
        )
    file = _framework(model)
    if file is None:
        _check_function(model)
    adapter = importlib.import_module(f"{__package__}.{file or 'function'}")
    return adapter.adapt(model, variables, call or call_model)
