"""Memory follows the rows that came, within a container's limit."""

import tracemalloc

import chex
import numpy as np
import pytest
from support import blobs

import jaxuq
from jaxuq._data import memory


@pytest.mark.slow
def test_a_small_stream_is_not_refused_for_the_size_it_might_have_had():
    rows, labels = blobs(400)
    wide = np.zeros((400, 2048), np.float32)
    rows = jaxuq.Activations({str(i): wide for i in range(24)}, rows.logits)
    method = jaxuq.NearestNeighbors(rows=10**7)
    found = jaxuq.fit_batches([(rows[:1], labels[:1]), (rows[1:], labels[1:])], method)
    chex.assert_trees_all_equal(found, jaxuq.fit(rows, labels, method))


@pytest.mark.parametrize(
    ("membership", "folder", "names"),
    [
        ("0::/job/step\n", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "5:cpu:/\n4:memory:/docker/abc\n",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_containers_limit_counts(membership, folder, names, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "memory.max").write_text("max\n")
    group, (limit, used, cached) = tmp_path / folder, names
    group.mkdir()
    (group / limit).write_text("1000000000\n")
    (group / used).write_text("999990000\n")
    with pytest.raises(ValueError, match=r"0\.0 GB is free"):
        jaxuq.fit(*blobs(3600), jaxuq.ViM())
    (group / "memory.stat").write_text(f"anon 5\n{cached} 500000000\n")
    assert jaxuq.fit(*blobs(3600), jaxuq.ViM()).layers  # The page cache can be freed.


def test_the_check_counts_what_the_default_takes_for_many_classes(monkeypatch):
    random, labels = np.random.default_rng(0), np.arange(3000) % 200
    layers = {str(i): random.standard_normal((3000, 8), "f4") for i in range(6)}
    rows = jaxuq.Activations(layers, 9 * np.eye(200, dtype="f4")[labels])
    tracemalloc.start()
    jaxuq.fit(rows, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    monkeypatch.setattr("jaxuq._data.reservoir.free_bytes", lambda *_, **__: peak)
    with pytest.raises(ValueError, match="Lower the method's `rows`"):
        jaxuq.fit(rows, labels)
