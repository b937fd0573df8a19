"""Fits and scores sharded rows, and compares with one device. Run by test_sharding.

With no arguments it is one process of four devices. With `ADDRESS INDEX` it is one of
two processes of two devices. With `SHARDED_CASES=others` it takes the remaining methods
and the other kind of mesh.
"""

import os
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2 if sys.argv[1:] else 4)
if sys.argv[1:]:
    jax.distributed.initialize(
        sys.argv[1],
        num_processes=2,
        process_id=int(sys.argv[2]),
        coordinator_bind_address=sys.argv[1],
        cluster_detection_method="deactivate",
    )

from support import METHODS, blobs, copied, curve  # noqa: E402

import jaxuq  # noqa: E402
from jaxuq._core.sharding import to_host  # noqa: E402

train, labels = blobs(1200)
train, labels = train[np.argsort(labels)], np.sort(labels)  # Shards lack classes.
test, _ = blobs(seed=1)


def shard(tree, mesh, spec):
    def place(x):
        sharding = NamedSharding(mesh, P(*spec[: 1 if x.shape[-1] % 2 else x.ndim]))
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    return jax.tree.map(place, tree)


def compare(method, mesh, spec):
    single = jaxuq.calibrate(jaxuq.fit(train, labels, method), test, keep=0.9)
    rows, queries = shard(train, mesh, spec), shard(test, mesh, spec)
    detector = jaxuq.fit(rows, shard(labels, mesh, spec), method)
    detector = jaxuq.calibrate(detector, queries, keep=0.9)
    np.testing.assert_allclose(detector.raw_threshold, single.raw_threshold, rtol=1e-3)
    compiled = jax.jit(jaxuq.score).lower(detector, queries).compile()
    scores = compiled(detector, queries)
    np.testing.assert_allclose(to_host(scores), jaxuq.score(single, test), atol=1e-3)
    assert not scores.sharding.is_fully_replicated
    if len(spec) == 1:
        for traffic in ("all-gather", "all-to-all", "all-reduce", "collective-permute"):
            assert traffic not in compiled.as_text()


line = jax.make_mesh((4,), ("rows",), (AxisType.Auto,))
grids = [
    jax.make_mesh((2, 2), ("rows", "units"), (kind, kind))
    for kind in (AxisType.Explicit, AxisType.Auto)
]
# Processes exchange moments, sketches, samples and ranks. These four cover them.
names = ["latent", "knn", "combined", "mahalanobis"]
others = os.environ["SHARDED_CASES"] == "others"
if others and jax.process_count() == 1:
    names = [name for name in METHODS if name not in names]
elif others:
    names = ["distances", "shared", "softmax", "subspaces", "vim", "mixture"]
grid = grids[(jax.process_count() - 1 + others) % 2]
for name in names:
    compare(METHODS[name], line, ("rows",))
with jax.set_mesh(grid):
    for name in ("latent", "subspaces" if others else "knn"):
        compare(METHODS[name], grid, ("rows", "units"))
if others:
    print("all equal")
    sys.exit()


def answers(rows, tags, place):
    """Everything that labels give, for sequences with padding, and a monitor."""
    rows, tags = place(rows), place(tags)
    guard = jaxuq.calibrate(jaxuq.fit(rows, tags), rows, labels=tags)
    found = jaxuq.assess(guard, rows)
    monitor = jaxuq.watch(jaxuq.calibrate(guard, place(train)))
    monitor = jaxuq.observe(monitor, place(test[::-1]))
    results = (
        found.p_correct,
        jaxuq.label_set(guard, rows),
        monitor._rows.wealth["novelty"].logs,
    )
    return [to_host(x).astype(float) for x in results]


sequences = jax.tree.map(lambda x: x.reshape(200, 6, *x.shape[1:]), (train, labels))
mask = np.arange(1200).reshape(200, 6) % 7 > 0
sequences = (
    jaxuq.Activations(sequences[0].layers, sequences[0].logits, mask),
    sequences[1],
)
expected = answers(*sequences, lambda x: x)
with jax.set_mesh(grid):
    found = answers(*sequences, lambda x: shard(x, grid, ("rows",)))
    bare = jaxuq.Activations(train.layers)
    detector = jaxuq.fit(shard(bare, grid, ("rows",)))
    found.append(to_host(jaxuq.score(detector, shard(bare, grid, ("rows",)))))
expected.append(jaxuq.score(jaxuq.fit(bare), bare))
for a, b in zip(found, expected, strict=True):
    assert np.mean(np.abs(a - b) > 0.01) < 0.002


def by_group(place):
    groups, rows = np.arange(1200) % 2, place(train)
    method, tags = jaxuq.MaxSoftmax(), place(labels)
    guard = jaxuq.fit_and_calibrate(rows, tags, method, groups=place(groups))
    results = (
        guard._training.fingerprints,
        *guard._training.projections,
        jax.jit(jaxuq.accept)(guard, rows, groups=place(groups)),
        jaxuq.label_set(guard, rows, groups=1),
    )
    return [*map(to_host, results)]


with jax.set_mesh(grid):
    found = by_group(lambda x: shard(x, grid, ("rows",)))
for a, b in zip(found, by_group(lambda x: x), strict=True):
    np.testing.assert_array_equal(a, b)


# A last batch that cannot be split evenly is replicated, and must count once.
parts = [(slice(0, 1196), ("rows",)), (slice(1196, None), ())]
batches = [shard((train[rows], labels[rows]), line, spec) for rows, spec in parts]
for method in (METHODS["latent"], METHODS["knn"]):
    fits = jaxuq.fit_batches(batches, method), jaxuq.fit(train, labels, method)
    np.testing.assert_allclose(*(jaxuq.score(d, test) for d in fits), atol=1e-3)

both = curve(1200)
fits = (
    jaxuq.fit(*x, jaxuq.LatentRegression())
    for x in (shard(both, line, ("rows",)), both)
)
first, second = (jaxuq.calibrate(d, both[0], labels=both[1]) for d in fits)
ends = jax.jit(jaxuq.interval)(first, shard(both[0], line, ("rows",)))
np.testing.assert_allclose(
    [*map(to_host, ends)], jaxuq.interval(second, both[0]), atol=1e-3
)

broken = copied(train)
broken.layers["a"][1000, 0] = np.nan
holds_it = jax.process_index() == jax.process_count() - 1
with pytest.raises(ValueError, match="row 1000" if holds_it else "Another process"):
    jaxuq.fit(shard(broken, line, ("rows",)), labels)
print("all equal")
