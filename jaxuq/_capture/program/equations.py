"""What capture needs to know of a jaxpr's equations, in every supported JAX."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from jax.extend import core
from jax.extend.core import primitives

RAGGED = "ragged_dot_general"  # Each group of rows has a weight of its own.
_PRODUCTS = {"dot_general", "conv_general_dilated", RAGGED}
# These return their operands' values. They steer derivatives, devices or the compiler.
_IDENTITIES = {"copy", "stop_gradient", "name", "optimization_barrier", "device_put"}
_IDENTITIES |= {"reshard", "sharding_constraint", "layout_constraint", "pvary"}
_WRAPPERS = {"custom_jvp_call", "custom_vjp_call", "composite", "shard_map", "jit"}

T = TypeVar("T")


def opened(closed: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """A closed jaxpr's body and constants. In newer JAX it is its own body."""
    return closed if isinstance(closed, core.Jaxpr) else closed.jaxpr, closed.consts


def inlined(equation: core.JaxprEqn) -> tuple[core.Jaxpr, Sequence[Any]] | None:
    """The body and constants of a `jit` or `remat`, which may stand in its place."""
    if equation.primitive is primitives.remat_p:
        return equation.params["jaxpr"], ()
    if equation.primitive is primitives.jit_p:
        return body(equation)
    inner = equation.params.get(
        "_prim"
    )  # Under `jax_remat3`, which has no public name.
    if inner is not None and type(inner).__name__ == "RematTraced":
        return opened(inner.jaxpr)
    return None


def body(equation: core.JaxprEqn) -> tuple[core.Jaxpr, Sequence[Any]]:
    """The body and constants of a `jit` or `scan`."""
    return opened(equation.params["jaxpr"])


def nested(
    equation: core.JaxprEqn, used: Sequence[bool] = ()
) -> Iterator[core.JaxprEqn]:
    """The equation and those inside it, or just those that its `used` results need."""
    yield equation
    inline, name = inlined(equation), equation.primitive.name
    carried = (
        count_carried(equation) if name == "scan" else len(used) * (name == "while")
    )
    for jaxpr in inline[:1] if inline else core.jaxprs_in_params(equation.params):
        unused = {i for i, is_used in enumerate(used) if not is_used and i >= carried}
        needed = {id(x) for i, x in enumerate(jaxpr.outvars) if i not in unused}
        for inner in reversed(jaxpr.eqns):
            wanted = [id(x) in needed for x in inner.outvars]
            if any(wanted) or not used:
                needed.update(map(id, inner.invars))
                yield from nested(inner, wanted if used else ())


def transforms(equation: core.JaxprEqn) -> set[str]:
    """The transforms behind an equation: "jvp", or "transpose" in a backward pass."""
    stack = equation.source_info.name_stack.stack
    return {entry.name for entry in stack if type(entry).__name__ == "Transform"}


def count_products(equation: core.JaxprEqn) -> int:
    """How many matrix products and convolutions are written in it."""
    return sum(inner.primitive.name in _PRODUCTS for inner in nested(equation))


def copied(equation: core.JaxprEqn) -> list[int] | None:
    """Which operand each result equals, if the equation changes no value."""
    name = equation.primitive.name
    if name in _IDENTITIES:
        return list(range(len(equation.outvars)))
    bodies = list(core.jaxprs_in_params(equation.params)) if name in _WRAPPERS else []
    if len(bodies) != 1 or len(bodies[0].invars) != len(equation.invars):
        return None
    sources = {id(x): number for number, x in enumerate(bodies[0].invars)}
    for inner in bodies[0].eqns:
        for result, number in zip(inner.outvars, copied(inner) or (), strict=False):
            if (operand := id(inner.invars[number])) in sources:
                sources[id(result)] = sources[operand]
    found = [sources[id(x)] for x in bodies[0].outvars if id(x) in sources]
    return found if len(found) == len(equation.outvars) else None


def _unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))


def count_carried(scan: core.JaxprEqn) -> int:
    """How many of a scan's results are its carry. The rest are stacked."""
    return _unstacked(scan.outvars, body(scan)[0].outvars)


def scan_operands(
    scan: core.JaxprEqn, operands: list[T]
) -> tuple[list[T], list[T], list[T]]:
    """Splits a scan's operands into its constants, its carry and what it slices."""
    end = _unstacked(scan.invars, body(scan)[0].invars)
    start = end - count_carried(scan)
    return operands[:start], operands[start:end], operands[end:]
