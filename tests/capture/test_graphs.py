"""Graphs joined in one batch, whose nodes are pooled by the model's own segments."""

import functools
from typing import NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from networks import KEY, build, close, init, names, normal

import jaxuq
from jaxuq._core.types import InputError


class Graphs(NamedTuple):
    nodes: np.ndarray
    edges: np.ndarray
    senders: np.ndarray
    receivers: np.ndarray
    n_node: np.ndarray
    n_edge: np.ndarray


def rings(*sizes):
    """They have as many edges as nodes, so that no shape tells the two apart."""
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    receivers = np.concatenate([np.roll(x, 1) for x in parts])
    count, sizes = sum(sizes), np.array(sizes)
    nodes, edges = normal(count, 4), normal(count, 2)
    return Graphs(nodes, edges, np.arange(count), receivers, sizes, sizes)


def padded(graphs, nodes, edges, count):
    """As `jraph.pad_with_graphs`: one graph of zeros and loops, and then empty ones."""
    first, added = len(graphs.nodes), edges - len(graphs.edges)
    empty = [0] * (count - len(graphs.n_node) - 1)
    return Graphs(
        np.pad(graphs.nodes, ((0, nodes - first), (0, 0))),
        np.pad(graphs.edges, ((0, added), (0, 0))),
        *(np.pad(x, (0, added), constant_values=first) for x in graphs[2:4]),
        np.array([*graphs.n_node, nodes - first, *empty]),
        np.array([*graphs.n_edge, added, *empty]),
    )


GRAPHS = rings(2, 5, 3)
W = {"a": normal(4, 6) / 2, "b": normal(6, 6) / 2, "c": normal(6, 5), "d": normal(5, 3)}


def ids_of(sizes, total):
    return jnp.repeat(jnp.arange(len(sizes)), sizes, total_repeat_length=total)


def by_graph(x, how=np.mean, sizes=GRAPHS.n_node):
    return np.stack([how(x, 0) for x in np.split(np.asarray(x), np.cumsum(sizes)[:-1])])


def passing(w, graphs):
    layers, h = {}, graphs.nodes
    for name in "abc":
        sent = jax.ops.segment_sum(h[graphs.senders], graphs.receivers, len(h))
        h = layers[name] = jnp.tanh(sent @ w[name])
    return layers


def attention(h, ids, count):
    weights = jnp.exp(h[:, 0] - jax.ops.segment_max(h[:, 0], ids, count)[ids])
    weights /= jax.ops.segment_sum(weights, ids, count)[ids]
    return jax.ops.segment_sum(weights[:, None] * h, ids, count)


READOUTS = {
    "sum": jax.ops.segment_sum,
    "max": jax.ops.segment_max,
    "mean": lambda h, ids, count: (
        jnp.zeros((count, 5)).at[ids].add(h) / jnp.bincount(ids, length=count)[:, None]
    ),
    "one-hot": lambda h, ids, count: jax.nn.one_hot(ids, count).T @ h,
    "attention": attention,
}


def classify(w, graphs, readout=jax.ops.segment_sum):
    h = passing(w, graphs)["c"]
    return readout(h, ids_of(graphs.n_node, len(h)), len(graphs.n_node)) @ w["d"]


NODES = jax.device_get(jax.jit(passing)(W, GRAPHS))


@pytest.mark.parametrize("readout", READOUTS)
def test_node_layers_are_pooled_by_the_models_segments(readout):
    rows = jaxuq.capture(lambda w, x: classify(w, x, READOUTS[readout]), W)(GRAPHS)
    assert set(rows.layers) == {"a", "b", "c", "logits:input"}
    for name in "ab" if readout == "attention" else "abc":  # That reweighs the last.
        close(rows.layers[name], by_graph(NODES[name]))
    close(rows.layers["logits:input"] @ W["d"], rows.logits)
    assert rows.mask.all()


@pytest.mark.parametrize(
    ("pool", "how"),
    [
        ("max", np.max),
        ("first", lambda x, axis: x[0]),
        ("last", lambda x, axis: x[-1]),
        (lambda x, real: x.sum(1), np.sum),
    ],
)
def test_each_pooling(pool, how):
    rows = jaxuq.capture(classify, W, layers="b", pool=pool)(GRAPHS)
    close(rows.layers["b"], by_graph(NODES["b"], how))


@pytest.mark.parametrize("count", [1, 3, 4])
def test_given_ids_in_any_order_and_a_fixed_number_of_graphs(count):
    def apply(w, graphs, ids):  # Each node's share is summed after the head.
        return jax.ops.segment_sum(passing(w, graphs)["c"] @ w["d"], ids, count)

    ids = np.array([2, 0, 1, 0, 9, 2, 1, -1, 0, 2])
    rows = jaxuq.capture(apply, W)(GRAPHS._replace(n_node=None, n_edge=None), ids)
    real = range(min(count, 3))
    expected = np.stack([NODES["c"][ids == i].mean(0) for i in real])
    close(rows.layers["logits:input"][:3], expected)
    np.testing.assert_array_equal(rows.mask, np.arange(count) < 3)


class GraphNetwork(nn.Module):
    """Edges, nodes and globals in turn, as `jraph.GraphNetwork` updates them."""

    @nn.compact
    def __call__(self, graphs):
        nodes, edges, senders, receivers, n_node, n_edge = graphs
        count, whole = len(n_node), jnp.ones((len(n_node), 1))
        for i in range(2):
            context = jnp.repeat(whole, n_edge, 0, total_repeat_length=len(edges))
            edges = jnp.hstack([edges, nodes[senders], nodes[receivers], context])
            edges = nn.tanh(nn.Dense(3, name=f"edges{i}")(edges))
            sums = jax.ops.segment_sum(edges, receivers, len(nodes))
            context = jnp.repeat(whole, n_node, 0, total_repeat_length=len(nodes))
            nodes = nn.Dense(5, name=f"nodes{i}")(jnp.hstack([nodes, sums, context]))
            sums = jax.ops.segment_sum(nodes, ids_of(n_node, len(nodes)), count)
            whole = nn.tanh(nn.Dense(4, name=f"globals{i}")(sums))
        return nn.Dense(2, name="head")(whole)


@pytest.fixture(scope="module")
def unpadded():
    """A network, its variables, and its modules' outputs as Flax records them."""
    model = GraphNetwork()
    variables = init(model, GRAPHS)
    run = jax.jit(lambda x: model.apply(variables, x, capture_intermediates=True))
    return model, variables, jax.device_get(run(GRAPHS)[1]["intermediates"])


@pytest.mark.parametrize("sizes", [(16, 20, 6), (12, 12, 12)], ids=["apart", "equal"])
def test_padding_changes_no_graph_and_is_masked(sizes, unpadded):
    (model, variables, seen), batch = unpadded, padded(GRAPHS, *sizes)
    rows = jax.device_get(jaxuq.capture(model, variables, layers="*")(batch))
    np.testing.assert_array_equal(rows.mask, np.arange(sizes[2]) < 3)
    for name, x in rows.layers.items():
        (expected,) = seen[name]["__call__"]
        close(x[:3], expected if len(expected) == 3 else by_graph(expected))
        assert np.isfinite(x).all()


def test_a_last_graph_of_zeros_is_real_if_it_has_edges():
    nodes = GRAPHS.nodes * (np.arange(10) < 7)[:, None]
    assert jaxuq.capture(classify, W)(GRAPHS._replace(nodes=nodes)).mask.all()


def test_masks_of_graphs_and_of_nodes():
    real = np.arange(10) != 2
    forward = jaxuq.capture(
        classify, W, layers="a", mask=lambda graphs: [graphs.n_node > 2, real]
    )
    rows = forward(GRAPHS)
    np.testing.assert_array_equal(rows.mask, [False, True, True])
    close(rows.layers["a"], by_graph(NODES["a"][real], sizes=[2, 4, 3]))


def test_a_node_classifier_has_its_padding_nodes_masked():
    forward = jaxuq.capture(lambda w, x: passing(w, x)["c"] @ w["d"], W)
    rows = forward(padded(GRAPHS, 16, 16, 4))
    np.testing.assert_array_equal(rows.mask, np.arange(16) < 10)
    for name, x in NODES.items():
        close(rows.layers[name][:10], x)


@pytest.mark.slow
def test_a_guard_rejects_the_padding():
    batch, forward = (
        padded(rings(*[2, 3] * 20), 104, 104, 42),
        jaxuq.capture(classify, W),
    )
    rows = forward(batch)
    detector = jaxuq.fit(rows, method=jaxuq.NearestNeighbors(2, layers=["b"]))
    others = forward(batch._replace(nodes=batch.nodes * 1.5))
    detector = jaxuq.calibrate(detector, others, keep=0.9)
    verdict = jaxuq.guard(forward, detector)(batch)
    close(verdict.score, jaxuq.score(detector, rows))
    assert verdict.accepted[:40].mean() > 0.8
    assert not verdict.accepted[40:].any()


def test_nodes_under_a_scan_and_in_equinox():
    def apply(layers, graphs):
        def step(h, w):
            sent = jax.ops.segment_sum(h[graphs.senders], graphs.receivers, len(h))
            return h + jax.nn.relu(sent @ w), None

        h = jax.vmap(layers["stem"])(graphs.nodes)
        h = jax.lax.scan(step, h, layers["blocks"])[0]
        ids = ids_of(graphs.n_node, len(h))
        return jax.ops.segment_sum(h, ids, len(graphs.n_node)) @ W["c"]

    stem = build(lambda: eqx.nn.Linear(4, 6, key=KEY))
    rows = jaxuq.capture(apply, {"stem": stem, "blocks": normal(3, 6, 6)})(GRAPHS)
    summed = rows.layers["scan@2"] * GRAPHS.n_node[:, None]
    close(summed, rows.layers["logits:input"])


def test_normalising_over_all_graphs_nodes_is_refused():
    def readout(h, ids, count):
        return jax.ops.segment_sum(h - h.mean(0), ids, count)

    with pytest.raises(InputError, match=r"other rows.*batch normalisation"):
        names(jaxuq.capture(lambda w, x: classify(w, x, readout), W), GRAPHS)


def test_bad_input_names_the_fix():
    with pytest.raises(InputError, match="total_repeat_length"):
        jaxuq.capture(lambda x, sizes: jnp.repeat(x, sizes, 0))(W["d"], np.arange(5))
    forward = jaxuq.capture(lambda w, x: passing(w, x)["c"], W, batch_size=32)
    with pytest.raises(InputError, match="cannot be cut into chunks"):
        names(forward, GRAPHS._replace(n_node=None, n_edge=None))


PICKS = {
    "first": lambda sizes: jnp.cumsum(sizes) - sizes,
    "last": lambda sizes: jnp.cumsum(sizes) - 1,
    "shifted": lambda sizes: jnp.cumsum(jnp.pad(sizes, (1, 0))[:-1]),
}


@pytest.mark.parametrize("pick", PICKS)
def test_a_graph_that_is_read_at_one_node(pick):
    def apply(w, graphs):
        return passing(w, graphs)["c"][PICKS[pick](graphs.n_node)] @ w["d"]

    rows = jaxuq.capture(apply, W)(padded(GRAPHS, 16, 20, 6))
    np.testing.assert_array_equal(rows.mask, np.arange(6) < 3)
    for name in "ab":
        close(rows.layers[name][:3], by_graph(NODES[name]))
    close(rows.layers["logits:input"][:3], NODES["c"][PICKS[pick](GRAPHS.n_node)])


def test_buckets_change_no_layer(monkeypatch):
    batch = padded(GRAPHS, 16, 20, 6)
    expected = jaxuq.capture(classify, W)(batch)
    in_buckets = functools.partial(jax.ops.segment_sum, bucket_size=4)
    monkeypatch.setattr(jax.ops, "segment_sum", in_buckets)
    found = jaxuq.capture(lambda w, x: classify(w, x, in_buckets), W)(batch)
    jax.tree.map(close, found, expected)
