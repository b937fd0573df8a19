"""The function that `capture` returns for a PyTorch module."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch

from jaxuq._capture import forward, masks, pooling, positions
from jaxuq._capture.adapters.adapter import Adapter
from jaxuq._capture.adapters.pytorch import Runner
from jaxuq._capture.inputs import layer as input_layer
from jaxuq._capture.pytorch import planning
from jaxuq._capture.pytorch.arguments import Arguments
from jaxuq._capture.pytorch.planning import Plan, Wanted
from jaxuq._capture.pytorch.watching import Address, Event, Watcher
from jaxuq._capture.pytorch.weights import Fingerprinter
from jaxuq._core import checks, padding
from jaxuq._core.types import INPUT_LAYER, Activations, InputError, native

_summarized = jax.jit(input_layer.of, static_argnums=0)


def _runner(adapter: Adapter) -> Runner:
    assert isinstance(adapter.run, Runner)
    return adapter.run


def trace(adapter: Adapter, args: tuple[Any, ...]) -> forward.Trace:
    """One traced pass, for `list_layers`."""
    runner = _runner(adapter)
    with runner.held():
        arguments = Arguments.of(runner.module, args, {})
        return planning.trace(runner, arguments.resized(arguments.shapes))


class _Collector(Watcher):
    """Pools each wanted tensor as it appears, before the module can write over it."""

    def __init__(
        self, plan: Plan, pool: Any, given: masks.Masks, count: int | None
    ) -> None:
        super().__init__()
        self._plan, self._pool, self._given, self._count = plan, pool, given, count
        self._found: dict[int, Any] = {}
        self._numbers = collections.defaultdict(list)
        for number, wanted in enumerate(plan.layers):
            self._numbers[wanted.address].append(number)

    def on_event(self, module: Any, event: Event, found: Mapping[str, Any]) -> None:
        for suffix, x in found.items():
            self._take(Address(event, suffix), x)

    def on_operation(self, operation: Any, arguments: Any, results: Any) -> None:
        for address, x in results.items():
            self._take(address, x)

    def _take(self, address: Address, x: torch.Tensor) -> None:
        for number in self._numbers.get(address, ()):
            wanted = self._plan.layers[number]
            layer = pooling.as_real(self.arranged(wanted, x.detach()))
            if self._pool is not None:
                fitting = self._masks(wanted, layer)
                fitting = [masks.reversed_along(m, wanted.turned) for m in fitting]
                layer = pooling.pool_layer(wanted.name, layer, self._pool, fitting)
            self._found[number] = torch.as_tensor(layer).clone()

    def arranged(self, wanted: Wanted, x: Any) -> Any:
        """`x` as `[n, ..., width]`."""
        x, axis = x.dequantize() if x.is_quantized else x, wanted.layout.rows.axis
        if self._count == 1 and x.ndim == len(wanted.shape) - 1:  # It was squeezed.
            x = x.unsqueeze(axis)
        if x.ndim == len(wanted.shape):
            count = x.shape[axis] if self._count is None else self._count
            layout = wanted.layout.resized(tuple(x.shape), count)
            if np.prod(layout.unfolded) == x.numel():
                return layout.apply(x)
        raise _differs(wanted.name)

    @property
    def position_masks(self) -> list[Any]:
        """The user's, or else the latest `attention_mask` of each shape."""
        own = {x.shape: x for _, x in self.attention_masks}
        return self._given.positions or list(own.values())

    def _masks(self, wanted: Wanted, layer: Any) -> list[Any]:
        found = [x.to(layer.device) for x in self.position_masks]
        if self._given.positions or layer.ndim == 2:
            return found
        fitting = [x for x in found if pooling.fits(x.shape, layer.shape)]
        if wanted.is_padded and not fitting and not all(x.all() for x in found):
            checks.warn(
                f"Layer {wanted.name!r} has another length than `attention_mask`, so "
                "its padding is pooled. Give `mask`, returning one for each length."
            )
        return fitting if wanted.is_padded else []

    def activations(self, output: Any) -> Activations:
        """The layers, once the pass has ended in `output`."""
        plan, logits, mask = self._plan, None, None
        for number, wanted in enumerate(plan.layers):
            if number not in self._found:
                raise _differs(wanted.name)
        found = [self._found[number] for number in range(len(plan.layers))]
        if plan.output:
            logits = pooling.as_real(self._logits(plan.output, output.detach()))
        shapes = [x.shape[:-1] for x in found] if logits is None else [logits.shape]
        leading = tuple(max(shapes, key=len)[: plan.leading])
        if self._pool is None:
            found, mask = self._at_each_position(found, leading)
        rows: Any  # A tensor
        for rows in self._given.rows:
            real = rows.cpu().reshape(-1, *[1] * (len(leading) - 1)).expand(leading)
            mask = real if mask is None else mask.cpu() & real
        parts = collections.defaultdict(list)
        for wanted, x in zip(plan.layers, found, strict=True):
            parts[wanted.name].append(native(x))
        layers = {name: np.concatenate(xs, -1) for name, xs in parts.items()}
        return Activations(layers, logits, mask)

    def _logits(self, wanted: Wanted, output: torch.Tensor) -> Any:
        if wanted.layout.features:
            return self.arranged(wanted, output)
        is_squeezed = output.ndim < len(wanted.shape)
        return output.reshape(-1, *wanted.shape[1:]) if is_squeezed else output

    def _at_each_position(
        self, found: list[Any], leading: Any
    ) -> tuple[list[Any], Any]:
        """The layers with the `leading` axes, and their mask."""
        plan, mask = self._plan, None
        own = [x for x in self.position_masks if pooling.fits(x.shape, (*leading, 1))]
        if covering := self._given.positions or own:
            order = (plan.output or plan.layers[-1]).turned
            mask = masks.reversed_along(positions.mask(leading, covering), order)
            pairs = zip(plan.layers, found, strict=True)
            found = [x.flip(sorted({*order} ^ {*y.turned})) for y, x in pairs]
        return [positions.aligned(x, leading) for x in found], mask


def _differs(name: str) -> InputError:
    return InputError(
        f"Layer {name!r} was computed otherwise, or not at all, for these inputs than "
        "for the first. Choose layers that every pass runs, with layers=..."
    )


def _input_layer(plan: Plan, inputs: list[Any], given: list[Any]) -> np.ndarray:
    """The layer `input`, by the code that gives it for a JAX model."""
    arrays, uses = {}, []
    for use in plan.uses:
        x = arrays[use.number] = np.moveaxis(inputs[use.number], use.rows, 0)
        uses.append(use._replace(rows=0, shape=use.shape or x.shape[1:]))
    rows = arrays, [native(x) != 0 for x in given]
    return np.array(padding.in_chunks(lambda x: _summarized(tuple(uses), *x), rows))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Forward:
    """Maps a module's arguments to `Activations`, with the weights that it has then."""

    _settings: forward.Settings
    _options: forward.Options
    _plans: dict[Any, Plan] = dataclasses.field(default_factory=dict)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Activations:
        runner = _runner(self._settings.adapter)
        with runner.held():
            arguments = Arguments.of(runner.module, args, kwargs)
            batches = map(self._pass, self._chunks(arguments))
            found = Activations.concatenate(batches)
            if self._options.widths is not None:  # A guard compares no weights.
                return found
            fingerprint = self._fingerprinter(self._plans[arguments.kind].weights)
        return Activations(found.layers, found.logits, found.mask, fingerprint)

    @functools.cached_property
    def _fingerprinter(self) -> Fingerprinter:
        return Fingerprinter(_runner(self._settings.adapter).module)

    def _only(self, widths: Mapping[str, int], batch_size: int | None) -> "Forward":
        """The same function, but computing just these layers. For `guard`."""
        return Forward(self._settings, self._options.only(widths, batch_size))

    def _chunks(self, arguments: Arguments) -> list[Arguments]:
        if self._options.batch_size is None:
            return [arguments]
        slices = padding.slices(arguments.rows, self._options.batch_size)
        return [dataclasses.replace(arguments, rows=rows) for rows in slices]

    def _pass(self, arguments: Arguments) -> Activations:
        settings, runner = self._settings, _runner(self._settings.adapter)
        if (plan := self._plans.get(arguments.kind)) is None:
            plan = planning.plan(settings, self._options, runner, arguments)
            self._plans[arguments.kind] = plan
        given = planning.given_masks(settings.mask, arguments)
        count = plan.rows and arguments.shapes[plan.rows[0]].shape[plan.rows[1]]
        inputs: Any = {x.number: native(arguments.inputs[x.number]) for x in plan.uses}
        collector = _Collector(plan, settings.pool, given, count)
        is_between = any(x.address and x.address.operation for x in plan.layers)
        with collector.watching(runner.module, plan.paths, is_between):
            output = runner([], *arguments.unpacked())
        covering = [native(x) for x in collector.position_masks]
        for mask in covering:
            checks.check_mask(mask)
        if settings.pool is not None and covering:
            pooling.warn_of_blank_rows(np.all([*map(pooling.blank_rows, covering)], 0))
        found = collector.activations(output)
        if not plan.uses:
            return found
        layers = {**found.layers, INPUT_LAYER: _input_layer(plan, inputs, covering)}
        return dataclasses.replace(found, layers=layers)
