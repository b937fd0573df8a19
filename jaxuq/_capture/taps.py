"""Marking each module's input and output in the traced program.

A Python list of outputs would leak tracers from modules that run under `vmap`, `remat`
or `jit`. A tap is instead an equation with no result, which JAX carries through those
transformations and `graph` then reads.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxuq._capture.arrays import is_array
from jaxuq._core.types import InputError, PyTree

INPUT, MASK = ":input", ":mask"

# True while a capture traces. It is part of the key of JAX's tracing caches, so that a
# jitted function has one program with taps and one without.
tapping = jax.make_user_context(default_value=False)

# What hears calls of `tap` while a PyTorch module is traced.
listener: contextvars.ContextVar[Callable[[str, PyTree], None] | None]
listener = contextvars.ContextVar("listener", default=None)

_INFERENCE = {"deterministic": True, "use_running_average": True, "inference": True}


class Site(NamedTuple):
    """One call of a module, or of `tap`.

    Attributes:
      path: The module's place in the model, such as `blocks/0/norm`.
      suffixes: What each operand of the tap adds to the path to make its name.
      identity: Whether the module returned its input, as idle dropout does.
      marked: Whether it is a call of `tap`.
    """

    path: str
    suffixes: tuple[str, ...]
    identity: bool = False
    marked: bool = False


def _primitive(name: str) -> Primitive:
    """One with no result, which becomes `differentiated_p` under a derivative."""

    def batch(
        axis_data: Any,
        arrays: Sequence[jax.Array],
        axes: Sequence[int | None],
        *,
        site: Site,
    ) -> tuple[list[jax.Array], list[int]]:
        pairs = zip(arrays, axes, strict=True)
        moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
        return primitive.bind(*moved, site=site), []

    def jvp(primals: Any, tangents: Any, *, site: Site) -> tuple[list[Any], list[Any]]:
        return differentiated_p.bind(*primals, site=site), []

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(lambda *arrays, site: [])
    primitive.def_abstract_eval(lambda *arrays, site: [])
    batching.fancy_primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = jvp
    mlir.register_lowering(primitive, lambda context, *arrays, site: [])
    return primitive


def _keep(*arguments: Any) -> tuple[list[bool], Any]:
    """A derivative prunes from `jit` and `remat` what no result needs. Taps stay."""
    equation = arguments[-1]  # What comes before it depends on the version of JAX.
    return [True] * len(equation.invars), equation


tap_p, differentiated_p = _primitive("jaxuq_tap"), _primitive("jaxuq_differentiated")
TAPS = tap_p, differentiated_p
partial_eval.dce_rules[differentiated_p] = _keep


def _floats(tree: PyTree) -> dict[str, jax.Array]:
    return {
        "." + jax.tree_util.keystr(keys, simple=True, separator="."): leaf
        for keys, leaf in jax.tree.leaves_with_path(tree)
        if is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)
    }


def tap(name: str, x: PyTree) -> PyTree:
    """Returns `x`, and names it as a layer for `capture` and `list_layers`.

    It works in any model, also under `jit`, `vmap`, `remat` and `scan`. Outside a
    capture it does nothing, and leaves no trace in the program.

    Args:
      name: The layer's name.
      x: An array of floats that depends on the model's inputs, or a pytree of them.

    Examples:
      >>> import jaxuq
      >>> def apply(w, x):
      ...     return jaxuq.tap("hidden", jnp.tanh(x @ w)) @ w.T
      >>> forward = jaxuq.capture(apply, jnp.ones((4, 8)), layers="hidden")
      >>> forward(jnp.ones((5, 4))).layers["hidden"].shape
      (5, 8)
    """
    if not isinstance(name, str) or not name or name.endswith(INPUT):
        raise InputError(
            "Call tap(name, x) with the name first: a string that is not empty and "
            f"does not end in {INPUT!r}."
        )
    if hear := listener.get():
        hear(name, x)
    elif tapping.value:
        operands = _floats(x)
        tap_p.bind(*operands.values(), site=Site(name, tuple(operands), marked=True))
    return x


def tapped_call(
    path: str,
    method: Callable[..., PyTree],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    mask_of: Callable[[jax.Array], Any] = lambda x: None,
) -> PyTree:
    """Calls `method`, marking its first array, its float outputs and their masks."""
    first = next(filter(is_array, jax.tree.leaves([*args, *kwargs.values()])), None)
    output = method(*args, **kwargs)
    operands = ({} if first is None else {INPUT: first}) | _floats(output)
    masks = {name + MASK: mask_of(x) for name, x in _floats(output).items()}
    operands |= {name: mask for name, mask in masks.items() if is_array(mask)}
    site = Site(path, tuple(operands), identity=output is first)
    tap_p.bind(*operands.values(), site=site)
    return output


@functools.cache
def _tapped_class(cls: Any, path: str, **options: Any) -> type:
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A flag that the caller passes would override the one on the module.
        kwargs = {name: _INFERENCE.get(name, value) for name, value in kwargs.items()}
        return tapped_call(path, functools.partial(cls.__call__, self), args, kwargs)

    namespace = {"__call__": __call__, "__module__": cls.__module__}
    return type(cls)(cls.__name__, (cls,), namespace, **options)


def attach(module: Any, path: str, **class_options: Any) -> None:
    """Makes `module`, which must be a copy, tap its calls and run them in inference.

    It becomes an instance of a subclass. Unlike a wrapper, that keeps its attributes
    and its type, and survives being flattened and rebuilt by a transformation.
    """
    cls: Any = type(module)
    object.__setattr__(module, "__class__", _tapped_class(cls, path, **class_options))
