"""Watching a module's pass: each submodule's calls, and each operation."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jaxuq._capture.taps import INPUT


class Event(NamedTuple):
    """The start or the end of a submodule's call, by how many came before it."""

    path: str
    is_start: bool
    number: int


class Address(NamedTuple):
    """Where a tensor appears in a pass, in terms that hold for inputs of any shape.

    Attributes:
      event: The last one before it, if any.
      suffix: Which of the arrays it is, of that event or of the operation.
      operation: If it lies after the event, the name of the operation that gives it,
        and how many of that name have run since.
    """

    event: Event | None
    suffix: str
    operation: tuple[str, int] | None = None


def tensors(tree: Any, prefix: str = "") -> dict[str, torch.Tensor]:
    """The tensors in nested containers, by names such as `.0` or `.logits`."""
    items: Any = ()
    if isinstance(tree, torch.Tensor):
        return {prefix or ".": tree}
    if isinstance(tree, Mapping):
        items = tree.items()
    elif isinstance(tree, list | tuple):
        items = zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)
    elif dataclasses.is_dataclass(tree):
        items = (
            (x.name, getattr(tree, x.name, None)) for x in dataclasses.fields(tree)
        )
    return {k: x for key, y in items for k, x in tensors(y, f"{prefix}.{key}").items()}


def submodules(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Those that take hooks, by their paths. The module's own is empty."""
    return {
        name.replace(".", "/"): x
        for name, x in module.named_modules()
        if not isinstance(x, torch.jit.ScriptModule)
    }


def _attention_mask(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    """The argument of that name, if it is `[n, positions]`."""
    names = _parameters(type(module).forward) if args else ()
    mask = dict(zip(names, args, strict=False), **kwargs).get("attention_mask")
    return mask if isinstance(mask, torch.Tensor) and mask.ndim == 2 else None


@functools.cache
def _parameters(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


class _Operations(TorchDispatchMode):
    """Shows each of PyTorch's basic operations to a function, once it has run."""

    def __init__(self, see: Callable[..., None]) -> None:
        super().__init__()
        self._see = see

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operation(*args, **(kwargs or {}))
        self._see(operation, args, kwargs or {}, result)
        return result


class Watcher:
    """Gives each tensor of a pass its address. Subclasses say what to do with them.

    Attributes:
      attention_masks: Those that the watched submodules were given, by their paths.
    """

    def __init__(self) -> None:
        self.attention_masks: list[tuple[str, torch.Tensor]] = []
        self._event: Event | None = None
        self._events: collections.Counter[tuple[str, bool]] = collections.Counter()
        self._operations: collections.Counter[str] = collections.Counter()
        self._is_paused = False

    def on_event(
        self, module: torch.nn.Module, event: Event, found: Mapping[str, torch.Tensor]
    ) -> None:
        """Hears of a call's first tensor at its start, and its outputs at its end."""
        raise NotImplementedError

    def on_operation(
        self, operation: Any, arguments: Any, results: Mapping[Address, torch.Tensor]
    ) -> None:
        """Hears of an operation, with its positional and its keyword arguments."""
        raise NotImplementedError

    @contextlib.contextmanager
    def watching(
        self, module: torch.nn.Module, paths: Collection[str] | None, operations: bool
    ) -> Iterator[None]:
        """Watches these submodules, or all, in this thread. Leaves no hook behind."""
        thread = threading.get_ident()

        def start(path: str, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
            if threading.get_ident() == thread:
                if (mask := _attention_mask(module, args, kwargs)) is not None:
                    self.attention_masks.append((path, mask))
                first = list(tensors((args, kwargs)).values())[:1]
                self._note(module, path, True, dict(zip([INPUT], first, strict=False)))

        def end(path: str, module: torch.nn.Module, args: Any, output: Any) -> None:
            if threading.get_ident() == thread:
                self._note(module, path, False, tensors(output))

        with contextlib.ExitStack() as stack:
            for path, x in submodules(module).items():
                if paths is None or path in paths:
                    before, after = (functools.partial(f, path) for f in (start, end))
                    hook = x.register_forward_pre_hook(before, with_kwargs=True)
                    stack.enter_context(hook)
                    stack.enter_context(x.register_forward_hook(after))
            if operations:
                stack.enter_context(_Operations(self._see))
            yield

    def _note(self, module: Any, path: str, is_start: bool, found: Any) -> None:
        self._event = Event(path, is_start, self._events[path, is_start])
        self._events[path, is_start] += 1
        self._operations.clear()
        self._is_paused = True  # Pooling is no part of the model.
        try:
            self.on_event(module, self._event, found)
        finally:
            self._is_paused = False

    def _see(self, operation: Any, args: Any, kwargs: Any, result: Any) -> None:
        if self._is_paused:
            return
        name = operation.overloadpacket.__name__
        place = name, self._operations[name]
        self._operations[name] += 1
        found = {Address(self._event, k, place): x for k, x in tensors(result).items()}
        self.on_operation(operation, (args, kwargs), found)
