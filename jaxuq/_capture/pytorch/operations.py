"""PyTorch's basic operations, as nodes of the graph that JAX's would give.

Nothing here computes. A node only says which axes an operation multiplies, moves or
reduces, which is all that the choice of layers reads.
"""

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch

from jaxuq._capture.program import graph
from jaxuq._capture.program.graph import Graph, Place, Value

# Those that keep each element in its place, with the names that JAX gives them.
_ELEMENTWISE = {name: name for name in ("add", "sub", "mul", "div", "neg", "log")}
_ELEMENTWISE |= {name: name for name in ("log1p", "sqrt")}
_ELEMENTWISE |= {"rsub": "sub", "where": "select_n", "masked_fill": "select_n"}
_ELEMENTWISE |= {"bitwise_not": "not", "logical_not": "not", "bitwise_and": "and"}
_ELEMENTWISE |= {"_to_copy": "convert_element_type"}
_COPIES = {"alias", "detach", "clone", "lift_fresh"}
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
_RESIZING = "constant_pad", "reflection_pad", "replication_pad", "upsample"
_REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "prod", "logsumexp"}
_REDUCTIONS |= {"var", "std", "var_mean", "std_mean", "linalg_vector_norm"}
_DRAWS = {"bernoulli", "normal", "uniform", "exponential", "multinomial", "randint"}
_DRAWS |= {"rand", "randn", "rand_like", "randn_like", "native_dropout"}
# The operands of a product, after that of any term which is added to it.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "_int_mm": 0}
_PRODUCTS |= {"addmm": 1, "baddbmm": 1, "addmv": 1}
_SIGNS_OF_A_PRODUCT = {"linear", "trilinear", "mm", "matmul", "rnn", "lstm", "gru"}
_SIGNS_OF_A_PRODUCT |= {"conv1d", "conv2d", "conv3d", "convolution", "attention"}


class Variable(NamedTuple):
    """Stands for a variable of a jaxpr."""

    aval: jax.ShapeDtypeStruct


class _Equation(NamedTuple):
    """Stands for an equation of a jaxpr."""

    primitive: Any
    params: dict[str, Any]
    invars: list[Variable]
    outvars: list[Variable]


def variable(x: torch.Tensor) -> Variable:
    """Its shape, and its kind of number."""
    dtype: Any = jnp.bool_ if x.dtype == torch.bool else jnp.int32
    if x.is_complex():
        dtype = jnp.complex64
    elif x.is_floating_point() or x.is_quantized:
        dtype = jnp.float32
    return Variable(jax.ShapeDtypeStruct(tuple(x.shape), dtype))


def _shaped(like: Variable, shape: Sequence[int]) -> Variable:
    return Variable(jax.ShapeDtypeStruct(tuple(shape), like.aval.dtype))


def _values(tree: Any) -> list[Value]:
    return [x for x in jax.tree.leaves(tree) if isinstance(x, Value)]


class Writer:
    """Adds operations to a graph. Each takes its arguments by PyTorch's names."""

    def __init__(self, into: Graph) -> None:
        self._graph = into

    def node(
        self,
        name: str,
        operands: Sequence[Value],
        results: Sequence[Variable],
        products: int = 0,
        **params: Any,
    ) -> list[Value]:
        """Adds one node, and gives its results."""
        primitive = types.SimpleNamespace(name=name)
        equation = _Equation(
            primitive, params, [x.variable for x in operands], [*results]
        )
        return graph.add(self._graph, equation, list(operands), Place(), products)

    def write(
        self, name: str, arguments: Mapping[str, Any], results: list[Variable]
    ) -> list[Value]:
        """Adds the operation `name`, whose tensors are values already."""
        operands, result = _values(list(arguments.values())), results[0]
        if name in _DRAWS and arguments.get("train", True):
            return self.node("random_bits", operands, results)
        if name in _COPIES:
            return operands[:1]
        if name in _RESHAPES:
            return [self._reshaped(operands[0], result.aval.shape)]
        if name in _PRODUCTS:
            added, factors = operands[: _PRODUCTS[name]], operands[_PRODUCTS[name] :]
            return [self._product(factors[0], factors[1], added, result)]
        if name in _REDUCTIONS and len(operands) == 1:
            return [
                self._reduced(operands[0], arguments.get("dim"), x) for x in results
            ]
        if name in _ELEMENTWISE and operands:
            return [self._elementwise(_ELEMENTWISE[name], operands, result)]
        if name.lstrip("_").startswith(_RESIZING):
            return self.node("pad", operands[:1], results)  # The same map, resized
        if "scaled_dot_product" in name:
            return self._attention(operands, results)
        if "batch_norm" in name and arguments.get("training"):
            others = [i for i in range(len(operands[0].shape)) if i != 1]
            channels = _shaped(result, operands[0].shape[1:2])
            operands.append(self._reduced(operands[0], others, channels))
        elif name in _OTHERS:
            return _OTHERS[name](self, arguments, results)
        multiplies = not _SIGNS_OF_A_PRODUCT.isdisjoint(name.split("_"))
        # The prefix keeps it from being taken for an operation of JAX with that name.
        return self.node(f"aten.{name}", operands, results, int(multiplies))

    def _reshaped(self, x: Value, shape: Sequence[int]) -> Value:
        """One reshape stands for several, so that undoing one gives the first value."""
        if x.source is not None and x.source.name == "reshape":
            x = x.source.operands[0]
        if x.shape == tuple(shape):
            return x
        return self.node("reshape", [x], [_shaped(x.variable, shape)])[0]

    def _spread(self, x: Value, shape: Sequence[int]) -> Value:
        """`x` with the axes that broadcasting adds in front."""
        if len(x.shape) in (0, len(shape)):
            return x
        missing = len(shape) - len(x.shape)
        result = _shaped(x.variable, (1,) * missing + x.shape)
        kept = tuple(range(missing, len(shape)))
        return self.node("broadcast_in_dim", [x], [result], broadcast_dimensions=kept)[
            0
        ]

    def _elementwise(self, name: str, operands: list[Value], result: Variable) -> Value:
        spread = [self._spread(x, result.aval.shape) for x in operands]
        return self.node(name, spread, [result])[0]

    def _dot(self, left: Value, right: Value, result: Variable, batch: int) -> Value:
        """Sums the last axis of `left` with the first of `right` after the `batch`."""
        shared = tuple(range(batch))
        numbers = ((len(left.shape) - 1,), (batch,)), (shared, shared)
        operands = [left, right]
        return self.node(
            "dot_general", operands, [result], 1, dimension_numbers=numbers
        )[0]

    def _product(
        self, left: Value, right: Value, added: list[Value], result: Variable
    ) -> Value:
        """PyTorch folds a sequence's positions into the rows first. That is undone."""
        shape, source = result.aval.shape, left.source
        batch = len(left.shape) - 2
        if not batch and source is not None and source.name == "reshape":
            whole = source.operands[0]
            fits = all(len(x.shape) <= 1 for x in added)
            if fits and len(whole.shape) > 2 and whole.shape[-1] == left.shape[-1]:
                left, result = whole, _shaped(result, (*whole.shape[:-1], *shape[1:]))
        found = self._dot(left, right, result, batch)
        if added:
            found = self._elementwise(
                "add", [found, *added], _shaped(result, found.shape)
            )
        return self._reshaped(found, shape)

    def _reduced(self, x: Value, axes: Any, result: Variable) -> Value:
        rank = len(x.shape)
        listed = [axes] if isinstance(axes, int) else axes or range(rank)
        axes = tuple(sorted(axis % rank for axis in listed)) if rank else ()
        kept = _shaped(result, [n for i, n in enumerate(x.shape) if i not in axes])
        found = self.node("reduce_sum", [x], [kept], axes=axes)[0]
        return self._reshaped(found, result.aval.shape)

    def _attention(self, operands: list[Value], results: list[Variable]) -> list[Value]:
        """Two products of data, so that depth is counted as it is in JAX."""
        query, key, value, *mask = operands
        batch = len(query.shape) - 2
        key = self._transposed(key, [*range(batch), batch + 1, batch])
        scores = _shaped(results[0], (*query.shape[:-1], key.shape[-1]))
        weights = self._dot(query, key, scores, batch)
        weights = self._elementwise(
            "add", [weights, *mask], _shaped(scores, weights.shape)
        )
        others = self.node("aten.attention", [], results[1:]) if results[1:] else []
        return [self._dot(weights, value, results[0], batch), *others]

    def _transposed(self, x: Value, order: Sequence[int]) -> Value:
        order = tuple(axis % len(x.shape) for axis in order)
        result = _shaped(x.variable, [x.shape[axis] for axis in order])
        return self.node("transpose", [x], [result], permutation=order)[0]

    def _permute(self, arguments: Any, results: list[Variable]) -> list[Value]:
        x = arguments["self"]
        order = arguments.get("dims", list(range(len(x.shape))))
        if "dims" not in arguments and len(order) > 1:
            a, b = arguments.get("dim0", 0), arguments.get("dim1", 1)
            order[a], order[b] = order[b], order[a]
        return [self._transposed(x, order)]

    def _expand(self, arguments: Any, results: list[Variable]) -> list[Value]:
        x, rank = arguments["self"], len(results[0].aval.shape)
        if x.shape == results[0].aval.shape:
            return [x]
        kept = tuple(range(rank - len(x.shape), rank))
        return self.node("broadcast_in_dim", [x], results, broadcast_dimensions=kept)

    def _select(self, arguments: Any, results: list[Variable]) -> list[Value]:
        x = arguments["self"]
        axis, starts = arguments["dim"] % len(x.shape), [0] * len(x.shape)
        starts[axis] = arguments["index"] % x.shape[axis]
        piece = _shaped(x.variable, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        found = self.node("slice", [x], [piece], start_indices=starts)
        return self.node("squeeze", found, results)

    def _concatenate(self, arguments: Any, results: list[Variable]) -> list[Value]:
        axis = arguments.get("dim", 0) % len(results[0].aval.shape)
        return self.node("concatenate", arguments["tensors"], results, dimension=axis)

    def _flip(self, arguments: Any, results: list[Variable]) -> list[Value]:
        x = arguments["self"]
        axes = tuple(axis % len(x.shape) for axis in arguments["dims"])
        return self.node("rev", [x], results, dimensions=axes)

    def _convolution(self, arguments: Any, results: list[Variable]) -> list[Value]:
        shape, operands = (
            results[0].aval.shape,
            [arguments["input"], arguments["weight"]],
        )
        axes = tuple(range(len(shape)))
        numbers = jax.lax.ConvDimensionNumbers(axes, axes, axes)
        name = "conv_general_dilated"
        found = self.node(name, operands, results, 1, dimension_numbers=numbers)
        if (bias := arguments.get("bias")) is None:
            return found
        bias = self._reshaped(bias, (1, shape[1], *[1] * len(shape[2:])))
        return self.node("add", [*found, bias], [_shaped(results[0], shape)])

    def _embedding(self, arguments: Any, results: list[Variable]) -> list[Value]:
        ids = arguments["indices"]
        numbers = jax.lax.GatherDimensionNumbers((len(ids.shape),), (0,), (0,))
        operands = [arguments["weight"], self._reshaped(ids, (*ids.shape, 1))]
        return self.node("gather", operands, results, dimension_numbers=numbers)


_OTHERS: dict[str, Callable[[Writer, Any, list[Variable]], list[Value]]] = {
    **dict.fromkeys(["t", "transpose", "permute"], Writer._permute),
    **dict.fromkeys(["convolution", "_convolution"], Writer._convolution),
    "expand": Writer._expand,
    "select": Writer._select,
    "cat": Writer._concatenate,
    "flip": Writer._flip,
    "embedding": Writer._embedding,
}
