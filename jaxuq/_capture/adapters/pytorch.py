"""The adapter for PyTorch modules, which are run as they are and not compiled."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from jaxuq._capture.adapters.adapter import Adapter, call_model
from jaxuq._core.types import InputError, PyTree

_ADVICE = (
    "Have it follow `self.training`, as in F.dropout(x, training=self.training), and "
    "keep running statistics."
)
_running = threading.RLock()  # Modes and hooks belong to the module, not to a thread.


@contextlib.contextmanager
def _in_evaluation_mode(module: torch.nn.Module) -> Iterator[None]:
    """Switches to evaluation mode, and then restores each submodule's own mode."""
    modes = {x: x.training for x in module.modules()}
    if not any(modes.values()) or isinstance(module, torch.fx.GraphModule):
        yield  # A graph has the mode in which it was traced, and may refuse another.
        return
    module.eval()
    try:
        yield
    finally:
        module.train(modes[module])  # A module may do more here than set its flag.
        for x, mode in modes.items():
            if x.training != mode:
                x.train(mode)


@contextlib.contextmanager
def _unfused() -> Iterator[None]:
    """Turns off compiled code and the fused transformer, which skip submodules."""
    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    may_be_compiled = "torch._dynamo" in sys.modules  # Importing that takes seconds.
    try:
        with contextlib.ExitStack() as stack:
            if may_be_compiled:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)


def _call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> PyTree:
    return module(*args, **kwargs)


class Runner(NamedTuple):
    """Calls a module in evaluation mode with no gradients, and gives its logits."""

    module: torch.nn.Module
    call: Callable[..., Any]

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Locks the module against other captures, and sets it up for inference."""
        with (
            _running,
            _in_evaluation_mode(self.module),
            _unfused(),
            torch.inference_mode(False),  # What the module caches must serve training.
            torch.no_grad(),
        ):
            yield

    def __call__(self, weights: Any, args: Any, kwargs: dict[str, Any]) -> PyTree:
        """The module's logits. Call this inside `held`."""
        output = self.call(self.module, *args, **kwargs)
        if isinstance(output, Mapping):
            return output["logits"] if "logits" in output else dict(output)
        return getattr(output, "logits", output)


def _unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside any compiling or parallel wrappers, which change its names."""
    parallel = torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel
    if isinstance(module, parallel):
        return _unwrapped(module.module)
    original = dict(module.named_children()).get("_orig_mod")
    return module if original is None else _unwrapped(original)


def adapt(model: torch.nn.Module, variables: Any, call: Callable[..., Any]) -> Adapter:
    """Adapts a module, with whatever weights it has when it is called."""
    if variables is not None:
        raise InputError(
            "A PyTorch module holds its own weights. Pass the module alone, after "
            "module.load_state_dict(weights) if you have others."
        )
    runner = Runner(_unwrapped(model), _call_module if call is call_model else call)
    return Adapter(runner, [], [], _ADVICE, channels="first")  # type: ignore[arg-type]
