"""What the defaults make of the layer `input`."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import safetensors.numpy
from scipy import ndimage
from support import blobs, curve

import jaxuq
from jaxuq import Activations
from jaxuq._kinds.synthetic import tags

COLUMNS = ["age", "income", "member", "never"]
DEFAULTS = {
    "classes": (blobs, jaxuq.LatentDistances(patches=4)),
    "multi-label": (tags, jaxuq.LatentMultiLabel()),
    "neighbors": (blobs, jaxuq.LatentNeighbors()),
    "regression": (curve, jaxuq.LatentRegression()),
}


def table(rows, seed=0):
    rng = np.random.default_rng(seed)
    columns = (
        rng.normal(40, 10, rows),
        rng.uniform(0, 1e5, rows),
        rng.random(rows) < 0.3,
    )
    return np.column_stack([*columns, np.zeros(rows)]).astype(np.float32)


def images(rows, seed=0):
    noise = np.random.default_rng(seed).normal(size=(rows, 16, 16, 3))
    smooth = 0.5 + 2 * ndimage.gaussian_filter(noise, (0, 2, 2, 0.5), mode="wrap")
    smooth[:, :2, :2] = 0  # A corner that is always dark
    return smooth.clip(0, 1).astype(np.float32)


def with_input(rows, x):
    return Activations({**rows.layers, "input": x.reshape(len(x), -1)}, rows.logits)


def changed(x, column, value):
    return np.where(np.arange(x.shape[1]) == column, np.float32(value), x)


@functools.cache
def fitted(name):
    """A detector, and 200 new rows without their inputs."""
    make, method = DEFAULTS[name]
    rows, labels = make(1000)
    every = with_input(rows, table(1000))
    detector = jaxuq.fit(every[:600], labels[:600], method)
    known = labels[600:800] if method.needs_labels else None
    return jaxuq.calibrate(detector, every[600:800], labels=known), rows[800:]


def excess(train, x):
    """How far the inputs `x` are past the limits of a fit on the inputs `train`."""
    method = jaxuq.LatentNeighbors(rows=600)
    detector = jaxuq.fit(with_input(blobs(len(train))[0], train), None, method)
    return np.asarray(detector._inputs.limits.excess(x.reshape(len(x), -1)).unusual)


@pytest.mark.parametrize("name", DEFAULTS)
def test_a_column_that_was_always_zero_is_rejected_and_named(name):
    detector, rows = fitted(name)
    x = table(200, 1)
    assert jaxuq.accept(detector, with_input(rows, x)).mean() > 0.85
    odd = with_input(rows, changed(x, 3, 1))
    assert not jaxuq.accept(detector, odd).any()
    parts = jaxuq.explain(detector, odd, raw=True)
    np.testing.assert_allclose(
        sum(parts.values()), jaxuq.score(detector, odd, raw=True), atol=1e-3
    )
    assert min(parts, key=lambda k: np.median(parts[k])) == "input"
    columns = jaxuq.explain(detector, odd, raw=True, columns=COLUMNS)
    assert {k: np.mean(x < 0) for k, x in columns.items() if (x < 0).any()} == {
        "never": 1
    }


@pytest.mark.parametrize("name", ["classes", "regression"])
def test_familiar_inputs_change_no_score_and_nothing_else_in_the_file(name, tmp_path):
    make, method = DEFAULTS[name]
    rows, labels = make(1000)
    found, stored = [], []
    for given in (rows, with_input(rows, table(1000))):
        detector = jaxuq.fit(given[:600], labels[:600], method)
        jaxuq.save(detector, tmp_path / "guard")
        stored.append(safetensors.numpy.load_file(tmp_path / "guard"))
        found.append(jaxuq.score(jaxuq.load(tmp_path / "guard"), given[800:], raw=True))
    np.testing.assert_allclose(*found, atol=1e-5)
    for key, tensor in stored[0].items():
        np.testing.assert_array_equal(stored[1].pop(key), tensor)
    assert all(k.startswith("inputs/") for k in stored[1])
    assert 0 < sum(x.size for x in stored[1].values()) < 6 * len(COLUMNS)


def test_only_a_row_that_is_far_out_as_a_whole_loses_p_correct():
    detector, rows = fitted("classes")
    x = table(200, 1)
    usual, odd, junk = (
        jaxuq.assess(detector, with_input(rows, y))
        for y in (x, changed(x, 3, 0.5), 100 * x)
    )
    np.testing.assert_allclose(odd.p_correct, usual.p_correct)
    assert (odd.reason == jaxuq.Reason.NOVEL).all()
    assert junk.p_correct.max() < 0.36  # A guess among three classes


def test_a_regressors_intervals_grow_towards_a_guess():
    detector, rows = fitted("regression")
    x = table(200, 1)
    usual, odd = (
        np.diff(jaxuq.interval(detector, with_input(rows, y)), axis=0)
        for y in (x, changed(x, 3, 1))
    )
    assert (odd >= usual).all()
    assert np.median(odd / usual) > 2


def test_a_row_that_is_not_finite_is_rejected_alone():
    detector, rows = fitted("classes")
    x = table(200, 1)
    expected = jaxuq.accept(detector, with_input(rows, x))
    x[:2, 0] = np.nan, np.inf
    found = jaxuq.assess(detector, with_input(rows, x))
    assert (found.reason[:2] == jaxuq.Reason.INVALID).all()
    np.testing.assert_array_equal(found.reason[2:] == 0, expected[2:])
    gradient = jax.grad(lambda x: jaxuq.score(detector, with_input(rows, x)).sum())(x)
    assert np.isfinite(gradient).all()
    with pytest.raises(jaxuq.InputError, match="'input' holds NaN"):
        jaxuq.calibrate(detector, with_input(rows, x))


def test_batches_give_the_same_statistics():
    rows, x = blobs(9000)[0], table(9000)
    every, method = with_input(rows, x), jaxuq.LatentNeighbors(rows=1000)
    batches = [every[a:b] for a, b in ((0, 1), (1, 700), (700, 9000))]
    whole, parts = jaxuq.fit(every, None, method), jaxuq.fit_batches(batches, method)
    jax.tree.map(np.testing.assert_array_equal, whole._inputs, parts._inputs)


def test_traffic_may_come_in_batches():
    detector, _ = fitted("classes")
    held_out, traffic = (with_input(blobs(400, i)[0], table(400, i)) for i in (5, 6))
    assert not jaxuq.discover(detector, [traffic[:5], traffic[5:]], held_out)


@pytest.mark.parametrize("channels", [3, 1])
def test_flattened_noise_and_flat_colours_are_junk_but_harmless_shifts_not(channels):
    rng, x = np.random.default_rng(0), images(50, 1)
    junk = rng.random(x.shape), np.broadcast_to(rng.random((50, 1, 1, 3)), x.shape)
    harmless = x, x + rng.normal(0, 0.03, x.shape), 0.5 * x + 0.25, x[:, ::-1]
    train, new = (
        np.moveaxis(np.concatenate(parts, dtype="f4"), 3, channels)
        for parts in ([images(600)], [*junk, *harmless])
    )
    found = excess(train, new)
    assert found[:100].min() > 3
    assert not found[100:].any()


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_rare_but_familiar_rows_pass_in_any_units(scale):
    train, new = table(6000), table(100, 1)
    train[::1000, 3] = 1
    train[::1000, 0] += 200
    new[:50, 3] = 1
    new[:50, 0] += 200
    found = excess(train * scale, np.vstack([new, changed(new, 2, 30)]) * scale)
    assert not found[:100].any()
    assert found[100:].all()


def test_new_words_pass_where_familiar_rows_often_have_some():
    rng = np.random.default_rng(0)
    words = np.float32(rng.random((900, 2000)) < 1 / np.arange(2, 2002))
    unseen = words[600:, ~words[:600].any(0)].any(1)
    assert unseen.mean() > 0.2
    assert np.mean(excess(words[:600], words[600:]) > 0) < 0.02


def test_other_methods_read_it_only_by_name():
    rows, labels = blobs(600)
    every = with_input(rows, table(600))
    named = jaxuq.Mahalanobis(layers=["input"])
    assert "input" not in jaxuq.fit(every, labels, jaxuq.Mahalanobis()).layers
    assert jaxuq.fit(every, labels, named).layers == {"input": 4}
    assert "input" in jaxuq.fit(every, labels, jaxuq.Combined([named])).layers
    hidden = jaxuq.fit(every, None, jaxuq.LatentNeighbors(layers=["a"]))
    with pytest.raises(jaxuq.InputError, match="no statistics of the inputs"):
        jaxuq.explain(hidden, every, columns=True)


def test_a_detector_without_statistics_reads_it_as_a_hidden_layer(tmp_path):
    """As earlier releases did, which fitted any layer of that name."""

    class Former(jaxuq.LatentNeighbors):
        reads_input = False

    rows = blobs(600)[0]
    renamed = Activations({"a": rows.layers["a"], "input": rows.layers["b"]})
    former = jaxuq.fit(renamed, None, Former(layers=["a", "input"]))
    former = dataclasses.replace(former, method=jaxuq.LatentNeighbors())
    jaxuq.save(former, tmp_path / "guard")
    plain = Activations(rows.layers)
    np.testing.assert_allclose(
        jaxuq.score(jaxuq.load(tmp_path / "guard"), renamed),
        jaxuq.score(jaxuq.fit(plain), plain),
        atol=1e-5,
    )


def test_columns_are_numbered_or_need_a_name_each():
    detector, rows = fitted("classes")
    every = with_input(rows, table(200, 1))
    assert list(jaxuq.explain(detector, every, columns=True)) == ["0", "1", "2", "3"]
    with pytest.raises(jaxuq.InputError, match="4 distinct names"):
        jaxuq.explain(detector, every, columns=COLUMNS[1:])


def test_the_commands_read_it_from_files(command, tmp_path):
    rows, labels = blobs(600)
    for name, x in (("train", table(600)), ("odd", changed(table(600), 3, 1))):
        np.savez(
            tmp_path / name, **rows.layers, input=x, logits=rows.logits, labels=labels
        )
    guard, scores = tmp_path / "guard", tmp_path / "scores.csv"
    command("fit", tmp_path / "train.npz", f"--out={guard}")
    command("score", guard, tmp_path / "odd.npz", f"--out={scores}")
    found = np.genfromtxt(scores, delimiter=",", names=True, dtype=None)
    assert not found["accepted"].any()
    assert np.mean(found["weakest_layer"] == "input") > 0.9
