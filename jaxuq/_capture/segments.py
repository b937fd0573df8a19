"""Graphs joined in one batch, whose layers have a row for each node or edge.

The model says which row each belongs to, in the ids of its own `segment_sum` or the
like. Those are evaluated, and the layers are pooled by them.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxuq._capture.program.axes import Axis, Families
from jaxuq._capture.program.graph import Graph, Node, Value


class Link(NamedTuple):
    """An operation by which each element of one axis points at one of another.

    Attributes:
      node: A scatter, a gather, or a product with one-hot ids.
      ids: Its indices, `[elements, ..., columns]`, the one-hot matrix, or the sizes.
      source: The axis that has the elements.
      target: The axis that they point into.
      column: The column of the indices that points there.
      by_sizes: Whether the node picks one element of each run, by the runs' sizes.
    """

    node: Node
    ids: Value
    source: Axis
    target: Axis
    column: int = 0
    by_sizes: bool = False

    @property
    def length(self) -> int:
        """The length of the target."""
        return self.target[0].shape[self.target[1]]

    @property
    def pools(self) -> bool:
        return self.by_sizes or self.node.name != "gather"

    def read(self, ids: jax.Array) -> jax.Array:
        """Each element's place in the target, or `length` if the model drops it."""
        if self.by_sizes:
            elements = jnp.arange(self.source[0].shape[self.source[1]])
            return jnp.searchsorted(jnp.cumsum(ids), elements, side="right")
        if self.node.name == "dot_general":
            hot = jnp.moveaxis(ids, self.source[1], 0) != 0
            return jnp.where(hot.any(1), hot.argmax(1), self.length)
        ids = ids[..., self.column].ravel().astype(jnp.int32)
        if self.node.params["mode"] == jax.lax.GatherScatterMode.CLIP:
            return ids.clip(0, self.length - 1)
        return jnp.where((ids >= 0) & (ids < self.length), ids, self.length)


# From some elements to the rows, as from edges to their nodes and on to their graphs.
Route = tuple[Link, ...]


def links(graph: Graph) -> Iterator[Link]:
    """The operations that move floats by ids which the model is given."""
    for node in graph.needed_by([*graph.outputs, *graph.ends]):
        numbers: Any = node.params.get("dimension_numbers")
        if node.name == "dot_general" and len(numbers[0][0]) == 1:
            for side, ids in enumerate(node.operands):
                if node.operands[1 - side].is_data and graph.is_one_hot(ids):
                    (axis,) = numbers[0][side]
                    yield Link(node, ids, (ids, axis), (ids, 1 - axis))
        elif node.name == "gather" or node.name.startswith("scatter-"):
            table, ids, *updates = node.operands
            moved = [*updates, table][0]
            into = numbers.scatter_dims_to_operand_dims if updates else None
            into = into or numbers.start_index_map
            is_given = not ids.depth and not numbers.operand_batching_dims
            if not (is_given and moved.is_data and moved.is_float):
                continue
            if updates and (column := _beside_buckets(ids)) is not None:
                yield Link(node, ids, (ids, 1), (table, into[column]), column)
            elif len(into) > 1:
                continue
            elif not updates and (sizes := _summed_sizes(graph, ids)):
                yield Link(node, sizes, (table, into[0]), (ids, 0), by_sizes=True)
            elif len(ids.shape) == 2 or (len(ids.shape) > 2 and not updates):
                yield Link(node, ids, (ids, 0), (table, into[0]))


def _beside_buckets(ids: Value) -> int | None:
    """The column with the given ids, if the other numbers `bucket_size`'s buckets."""
    node = ids.source
    if len(ids.shape) != 3 or ids.shape[::2] != (1, 2) or node is None:
        return None
    given = [i for i, column in enumerate(node.operands) if column.is_data]
    return given[0] if node.name == "concatenate" and len(given) == 1 else None


def _summed_sizes(graph: Graph, ids: Value) -> Value | None:
    """The input whose running sum gives one index for each of its elements."""
    if len(ids.shape) != 2 or not graph.is_from_lists(ids):
        return None
    nodes = graph.needed_by([ids])
    if any(x.name.startswith("scatter") or x.name == "gather" for x in nodes):
        return None  # As in `jnp.repeat`, which gives an index for each node.
    summed = {i for x in nodes if x.name == "cumsum" for i in x.operands[0].inputs}
    sizes = [graph.inputs[number] for number in summed]
    return sizes[0] if [x.shape for x in sizes] == [ids.shape[:1]] else None


class Segments:
    """Which axes of a graph the model pools into the rows of its output."""

    def __init__(self, graph: Graph, rows: int) -> None:
        self._graph, self._rows, self._links = graph, rows, list(links(graph))
        self._routes: dict[Axis, Route] = {}
        pooling = [link for link in self._links if link.pools]
        self._families = Families(graph.nodes if pooling else ())
        family = self._families.of
        self._join_nodes(pooling)
        output = graph.outputs[0]
        self._own = family((output, 0))
        for link in sorted(pooling, key=lambda x: (x.node.backward, -x.node.index)):
            source, target = family(link.source), family(link.target)
            if source in (self._own, target) or source in self._routes:
                continue
            if target in self._routes:
                self._routes[source] = (link, *self._routes[target])
            elif link.length == rows and (target == self._own or rows == 1):
                self._routes[source] = (link,)

    def _join_nodes(self, pooling: list[Link]) -> None:
        """The nodes that edges read are those that they write, if they are as many."""
        family = self._families.of
        for first, second in itertools.combinations(self._links if pooling else (), 2):
            ends = {family(first.target), family(second.target)}
            if (
                len(ends) == 2
                and first.length == second.length
                and family(first.source) == family(second.source)
                and all({family(x.source), family(x.target)} != ends for x in pooling)
            ):
                self._families.join(*ends)

    def __bool__(self) -> bool:
        return bool(self._routes)

    @property
    def links(self) -> list[Link]:
        """Those whose ids are needed."""
        return [route[0] for route in self._routes.values()]

    @property
    def lengths(self) -> set[int]:
        """How many nodes or edges there are."""
        return {value.shape[axis] for value, axis in self._routes}

    @functools.cached_property
    def rows_are_nodes(self) -> bool:
        """Whether edges join the rows, as they do the atoms of a force field."""
        return bool(self._edges(self._own))

    def locate(self, value: Value) -> tuple[int, Route] | None:
        """The axis of `value` that has nodes or edges, and their way to the rows."""
        families = self._families.among(value) if self else []
        found = [
            (i, self._routes[x]) for i, x in enumerate(families) if x in self._routes
        ]
        return found[0] if len(found) == 1 and self._own not in families else None

    def mixing(self, values: list[Value]) -> str | None:
        """A sum over the nodes of all graphs, if `values` depend on one."""
        for node in self._graph.needed_by(values) if self else ():
            if node.name == "reduce_sum" and not node.backward:
                (terms,), (total,) = node.operands, node.results
                kept = {self._own, *self._routes} & {*self._families.among(total)}
                if terms.depth and terms.is_float and self.locate(terms) and not kept:
                    return node.name
        return None

    def _edges(self, nodes: Axis) -> list[int]:
        """The numbers of the inputs that hold the two ends of edges between `nodes`."""
        family, inputs = self._families.of, self._graph.inputs
        into = [link for link in self._links if family(link.target) == nodes]
        for link in into:
            alike = [x for x in into if family(x.source) == family(link.source)]
            numbers = sorted({i for x in alike for i in x.ids.inputs})
            ends = [i for i in numbers if inputs[i].is_a(jnp.integer)]
            match [inputs[i].shape for i in ends]:
                case [(senders,), (receivers,)] if senders == receivers:
                    return ends
                case [(2, _) | (_, 2)]:
                    return ends
        return []

    def _filled(self, nodes: Axis, inputs: Sequence[jax.Array]) -> jax.Array | None:
        """Which nodes have a feature that is not zero, or an edge to another node."""
        count, signs = nodes[0].shape[nodes[1]], []
        ids = {i for link in self._routes.get(nodes, ()) for i in link.ids.inputs}
        for number, value in enumerate(self._graph.inputs):
            if number not in ids and nodes in (axes := self._families.among(value)):
                features = jnp.moveaxis(inputs[number], axes.index(nodes), 0)
                signs.append((features != 0).any(tuple(range(1, features.ndim))))
        if given := [inputs[number] for number in self._edges(nodes)]:
            ends = jnp.stack(given) if given[1:] else given[0]
            ends = ends if len(ends) == 2 else ends.T
            joined = jnp.where(ends[0] != ends[1], ends, count)
            signs.append(jnp.zeros(count, bool).at[joined].set(True, mode="drop"))
        return jnp.stack(signs).any(0) if signs else None

    def real_rows(
        self, inputs: Sequence[jax.Array], ids: Mapping[Link, jax.Array]
    ) -> jax.Array | None:
        """Which rows are not padding, as `jraph.pad_with_graphs` adds it.

        That is a last graph whose nodes hold zeros and have no edges but loops, and
        after it graphs with no nodes.
        """
        rows = jnp.arange(self._rows)
        if self.rows_are_nodes:
            filled = self._filled(self._own, inputs)
            assert filled is not None
            return (rows <= jnp.max(rows, where=filled, initial=-1)) | ~filled.any()
        direct = [x for x, route in self._routes.items() if len(route) == 1]
        for nodes in sorted(direct, key=lambda x: not self._edges(x)):
            if (filled := self._filled(nodes, inputs)) is not None:
                graphs = follow(self._routes[nodes], ids)
                last = jnp.max(graphs, where=graphs < self._rows, initial=-1)
                is_real = (filled & (graphs == last)).any() | ~filled.any()
                return rows < last + is_real
        return None


def follow(route: Route, ids: Mapping[Link, jax.Array]) -> jax.Array:
    """Each element's row, or the number of rows if it has none."""
    places = ids[route[0]]
    for link in route[1:]:
        places = jnp.append(ids[link], link.length)[places]
    return places
