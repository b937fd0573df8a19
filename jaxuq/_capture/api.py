"""The entry points, `capture` and `list_layers`."""

import functools
import importlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxuq._capture import adapters, arrays, forward, pooling
from jaxuq._capture.layers.catalogue import catalogue
from jaxuq._core import padding
from jaxuq._core.types import Activations, InputError


def capture(
    model: Any,
    variables: Any = None,
    *,
    layers: str | Collection[str] | None = None,
    pool: str | pooling.PoolFunction | None = "mean",
    mask: Callable[..., Any] | None = None,
    call: Callable[..., Any] | None = None,
    batch_size: int | None = None,
) -> Callable[..., Activations]:
    """Turns a model into a function from a batch of inputs to `Activations`.

    The model runs in inference mode, and is left as it was.

    Args:
      model: A function `apply(params, inputs)`, a Flax linen, Flax NNX or Equinox
        module, a transformed Haiku function, a Keras 3 model, or a PyTorch module. An
        Equinox module takes one example, and is mapped over the first axis of every
        array argument.
      variables: A function's `params`, the variables of an unbound linen module,
        Haiku's `params` or `(params, state)`, or the `eqx.nn.State` of a stateful
        Equinox module, which receives it as the keyword `state`.
      layers: Names from `list_layers`, or glob patterns, in which `*` stops at `/`. A
        layer is a module's output, which misses a plain `relu(...)` after it: the next
        module's input, `"name:input"`, has that. The default is `"logits:input"`, the
        features that the classifier reads, and a few hidden layers spread over the
        depth, with blocks in preference to their insides. It also has `"input"`, the
        floating-point arguments that the weights read as they are, with maps and
        sequences summarised. A later release may choose others: for a saved detector,
        pass `detector.layers`. `guard` does so itself.
      pool: How maps and sequences become `[n, width]`: `"mean"`, `"max"`, `"first"`,
        `"last"`, or a function of float32 `[n, positions, width]`, zero where padded,
        and a boolean mask `[n, positions]`. None keeps the positions, for a model with
        logits at each. The nodes of graphs that are joined in one batch are pooled by
        the model's own segments.
      mask: Maps the call's arguments to `[n, positions]`, true for real tokens and
        false for padding, or to a list of masks for layers of different lengths. A
        boolean `[n]` marks the real rows. By default, a Keras model's own masks are
        used, as is the `attention_mask` that a PyTorch module is given, and the padding
        that Jraph adds to a batch of graphs is masked.
      call: Maps `(model, *args, **kwargs)` to the logits, if a plain call does not.
        Use it to pass a flag, to pick among outputs, or to call another method:
        `lambda model, x: model(x, train=False)`. For an embedding model, which has no
        logits, it calls the model and returns None. To pass an Equinox state by
        position: `lambda model, x, state: model(x, state, key=None)`.
      batch_size: Outside `jit`, pad the rows to a few sizes and run at most this many
        at a time, so that new sizes compile nothing and memory stays level. Every array
        argument must have the batch first. A PyTorch module's rows are not padded, and
        may be a list of texts.

    Returns:
      A compiled function that takes the arguments of the model, or of `call`, and runs
      one forward pass. It is also a pytree that holds a copy of the weights, so
      it can be closed over or passed to a jitted function. For a PyTorch module, it
      is a plain function that runs the module itself, and gives NumPy arrays.

    Raises:
      ValueError: For a bad setting. Those that depend on the inputs, such as a wrong
        layer name or a model in training mode, are raised at the first call.
    """
    adapter = adapters.adapt(model, variables, call)
    patterns = None if layers is None else _patterns(layers)
    widths = dict(layers) if isinstance(layers, Mapping) else {}  # A detector's.
    pool_function = None if pool is None else pooling.resolve(pool)
    padding.check_batch_size(batch_size)
    if mask is not None and not callable(mask):
        raise InputError(
            "`mask` must be a function of the call's arguments, such as "
            "mask=lambda tokens: tokens != 0."
        )
    settings = forward.Settings(
        adapter._replace(weights=[]), patterns, pool_function, mask, widths
    )
    options = forward.Options(batch_size=batch_size)
    if adapters.is_pytorch(model):
        return _pytorch().Forward(settings, options)
    # A training step may donate the model's own buffers, or write to them.
    weights = [jnp.array(x, copy=True) for x in adapter.weights]
    run = jax.jit(functools.partial(forward.run, settings), static_argnums=(0, 1))
    return forward.Forward(weights, run, options)


def list_layers(
    model: Any,
    variables: Any = None,
    *,
    inputs: Any,
    call: Callable[..., Any] | None = None,
) -> dict[str, tuple[int, ...]]:
    """Each layer's name and unpooled shape, in the order computed.

    A PyTorch module is run once. For a JAX model nothing is computed.

    A name is the module's path, such as `blocks/0/norm`. It ends in `#0`, `#1` and so
    on if the module is called more than once, in `@0`, `@1` and so on for the steps of
    a scanned stack, and in `.0`, `.1` or `.key` if it returns several arrays. A plain
    function's layers are named after their weights, or are numbered, as `dot#0` and
    `conv#1`, if it closes over them. A module with few submodules gets such layers too.

    Args:
      model: As for `capture`.
      variables: As for `capture`.
      inputs: A batch, or a tuple of positional arguments. `jax.ShapeDtypeStruct` may
        stand for a JAX model's array.
      call: As for `capture`.
    """
    adapter = adapters.adapt(model, variables, call)
    args = inputs if isinstance(inputs, tuple) else (inputs,)
    if adapters.is_pytorch(model):
        traced = _pytorch().trace(adapter, args)
    else:
        traced = forward.trace(adapter, adapter.weights, *arrays.split((args, {})))
    found = catalogue(traced.graph).outputs
    return {name: layer.value.shape for name, layer in found.items()}


def _pytorch() -> Any:
    return importlib.import_module("jaxuq._capture.pytorch.forward")


def _patterns(layers: str | Collection[str]) -> tuple[str, ...]:
    patterns = [layers] if isinstance(layers, str) else layers
    if not isinstance(patterns, Collection) or not all(
        isinstance(pattern, str) for pattern in patterns
    ):
        raise InputError(
            f"`layers` must be a name or a list of names, not {layers!r}. "
            "jaxuq.list_layers gives them."
        )
    return tuple(patterns)
