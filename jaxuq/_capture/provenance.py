"""Which weights a traced model reads, and their fingerprint."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxuq._capture.program import equations
from jaxuq._capture.program.graph import Graph, Value
from jaxuq._data.origin import weights
from jaxuq._data.origin.weights import Fingerprint


class Usage(NamedTuple):
    """What one trace shows of the weights.

    Attributes:
      roles: Whether each of the model's own is used. A running metric is not.
      constants: The fingerprint of those that it closes over.
    """

    roles: np.ndarray
    constants: Fingerprint


def _is_readable(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer):
        return False
    return (
        not isinstance(x, jax.Array) or x.is_fully_addressable or x.is_fully_replicated
    )


def of_weights(arrays: Sequence[Any], role: int = weights.USED) -> Fingerprint | None:
    """The weights' fingerprint, or None if some are traced or in other processes."""
    if not all(map(_is_readable, arrays)):
        return None
    return weights.fingerprint([x for x in arrays if weights.is_weight(x)], role)


def _constants(program: Any) -> list[Any]:
    """The arrays that a program, or any inside it, closes over."""
    jaxpr, outermost = equations.opened(program)
    found, atoms = list(outermost), []
    for equation in (x for outer in jaxpr.eqns for x in equations.nested(outer)):
        atoms += equation.invars
        for parameter in equation.params.values():
            found += getattr(parameter, "consts", ())
    found += [atom.val for atom in atoms if isinstance(atom, core.Literal)]
    distinct = {id(x): x for x in found if np.ndim(x) and not isinstance(x, jax.Ref)}
    return [x if isinstance(x, jax.Array) else np.asarray(x) for x in distinct.values()]


def usage(program: Any, graph: Graph, layers: Sequence[Value]) -> Usage | None:
    """The weights behind the output and the `layers`. None if some cannot be read."""
    if (constants := of_weights(_constants(program), weights.CONSTANT)) is None:
        return None
    nodes = graph.needed_by([*graph.outputs, *layers])
    read = {id(x.variable) for node in nodes for x in node.operands}
    variables = equations.opened(program)[0].invars
    own = variables[: len(variables) - len(graph.inputs)]
    used = [id(x) in read for x in own if weights.is_weight(x.aval)]
    roles = np.where(used, weights.USED, weights.UNUSED).astype(np.int32)
    return Usage(roles, constants)


def joined(own: Fingerprint | None, used: Usage | None) -> Fingerprint | None:
    """The fingerprint of the model's `own` weights and its constants, if it has any."""
    if own is None or used is None:
        return None
    found = weights.concatenated([own._replace(roles=used.roles), used.constants])
    return found if (found.roles != weights.UNUSED).any() else None
