import dataclasses
import hashlib
import json
import subprocess
import sys
from typing import NamedTuple

import jax
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from support import DATA, blobs

import jaxuq
from jaxuq._core import naming

STORED = DATA / "v1_latent.safetensors"


def test_a_fresh_process_gives_the_same_scores(tmp_path):
    rows, labels = blobs(1200)
    rows = jaxuq.Activations({"block/0 é": rows.layers["a"]}, rows.logits)
    detector = jaxuq.fit(rows, labels)
    jaxuq.save(detector, tmp_path / "new" / "guard")
    np.savez(tmp_path / "rows.npz", x=rows.layers["block/0 é"], logits=rows.logits)
    code = """if True:
        import jaxuq, numpy as np
        detector, rows = jaxuq.load("new/guard"), np.load("rows.npz")
        layers = dict.fromkeys(detector.layers, rows["x"])
        rows = jaxuq.Activations(layers, rows["logits"])
        np.save("scores.npy", jaxuq.score(detector, rows))
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(
        np.load(tmp_path / "scores.npy"), jaxuq.score(detector, rows)
    )


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_cut_off_file(tmp_path, length):
    (tmp_path / "cut").write_bytes(STORED.read_bytes()[:length])
    with pytest.raises(ValueError, match="cut off"):
        jaxuq.load(tmp_path / "cut")


def test_a_flipped_bit(tmp_path):
    data = bytearray(STORED.read_bytes())
    data[-20] ^= 1
    (tmp_path / "flipped").write_bytes(data)
    with pytest.raises(ValueError, match=r"damaged.*checksum"):
        jaxuq.load(tmp_path / "flipped")


def test_foreign_files(tmp_path):
    with pytest.raises(ValueError, match="not a jaxuq detector"):
        jaxuq.load(DATA / "v1_rows.safetensors")
    with pytest.raises(ValueError, match="not a safetensors file"):
        jaxuq.load(__file__)
    with pytest.raises(ValueError, match="is a folder"):
        jaxuq.load(tmp_path)


@pytest.mark.parametrize(
    ("version", "changes", "message"),
    [
        ("6", {}, "newer jaxuq.*format version 6"),
        ("1", {"method": "future"}, "newer jaxuq.*method 'future'"),
        ("1", {"settings": {"rank": 4}}, "newer jaxuq.*setting 'rank'"),
        ("1", {"classes": 4}, "damaged.*state/counts"),
    ],
)
def test_files_written_from_the_documented_format(tmp_path, version, changes, message):
    with safetensors.safe_open(STORED, "numpy") as stored:
        metadata, tensors = stored.metadata(), stored.get_tensors()
    described = json.dumps(json.loads(metadata["detector"]) | changes)
    content = described.encode() + b"".join(
        tensors[k].tobytes() for k in sorted(tensors)
    )
    metadata |= {"format_version": version, "detector": described}
    metadata["sha256"] = hashlib.sha256(content).hexdigest()
    safetensors.numpy.save_file(tensors, tmp_path / "edited", metadata)
    with pytest.raises(ValueError, match=message):
        jaxuq.load(tmp_path / "edited")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    (tmp_path / "guard").write_text("old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        jaxuq.save(jaxuq.load(STORED), tmp_path / "guard")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_every_stored_type_of_the_library_has_an_explicit_name():
    def check(tree):
        if hasattr(tree, "_fields"):
            assert type(tree) in naming.SAVED
        return False

    others = ("rows", "results", "extension")
    for path in DATA.glob("v?_*.safetensors"):
        if not path.stem.endswith(others):
            jax.tree.leaves(jaxuq.load(path), is_leaf=check)
    names = [names.kind for names in naming.SAVED.values()]
    assert len(set(names)) == len(names)


def test_a_saved_type_may_be_renamed_and_gain_a_field(tmp_path, monkeypatch):
    old, calibrated = jaxuq.load(STORED), jaxuq.load(DATA / "v1_max_error.safetensors")
    learned = {"counts": np.arange(3)}
    learned = dataclasses.replace(calibrated._calibration, learned=learned)
    jaxuq.save(dataclasses.replace(old, _calibration=learned), tmp_path / "before")
    monkeypatch.delitem(naming.SAVED, type(old._state))

    class Renamed(NamedTuple):
        sizes: jax.Array
        gaussians: dict
        quantiles: dict
        added: None = None

    monkeypatch.setitem(naming.SAVED, Renamed, None)  # So that it is removed again.
    naming.saved_as("latent.State", sizes="counts")(Renamed)
    jaxuq.save(jaxuq.load(tmp_path / "before"), tmp_path / "after")
    for path in (STORED, tmp_path / "before", tmp_path / "after"):
        np.testing.assert_array_equal(jaxuq.load(path)._state.sizes, old._state.counts)
    assert list(jaxuq.load(tmp_path / "after")._calibration.learned) == ["sizes"]
    tensors = safetensors.numpy.load_file(tmp_path / "after")
    assert {"state/counts", "calibration/learned/counts"} <= tensors.keys()


METADATA = {"checkpoint": "run/é\n9000", "sha256": "ab12", "format": "orbax", "": ""}


@pytest.mark.parametrize("name", ["v1_latent", "v2_monitor"])
def test_metadata_is_read_back_whatever_its_keys(tmp_path, name):
    assert jaxuq.load_metadata(DATA / f"{name}.safetensors") == {}
    original = jaxuq.load(DATA / f"{name}.safetensors")
    jaxuq.save(original, path := tmp_path / "guard", metadata=METADATA)
    assert jaxuq.load_metadata(path) == METADATA
    jax.tree.map(np.testing.assert_array_equal, jaxuq.load(path), original)
    with safetensors.safe_open(path, "numpy") as stored:
        header, tensors = stored.metadata(), stored.get_tensors()
    assert header["checkpoint"] == METADATA["checkpoint"]
    assert (header["format"], header["format_version"]) == ("jaxuq", "5")
    safetensors.numpy.save_file(tensors, path, header | {"added": "by a registry"})
    assert jaxuq.load_metadata(path) == METADATA


@pytest.mark.parametrize("text", [b"ab12", b"9000"])
@pytest.mark.parametrize("count", [1, 2])
def test_changed_metadata_is_damage(tmp_path, text, count):
    jaxuq.save(jaxuq.load(STORED), path := tmp_path / "guard", metadata=METADATA)
    path.write_bytes(path.read_bytes().replace(text, b"7777", count))
    for read in (jaxuq.load, jaxuq.load_metadata):
        with pytest.raises(ValueError, match="damaged"):
            read(path)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ("step 9", "must be a dict"),
        ({"step": 9}, "'step' maps str to int"),
        ({9: "step"}, "9 maps int to str"),
        ({"path": "caf\udce9"}, "'path'.*not valid Unicode"),
    ],
)
def test_metadata_that_is_not_text(tmp_path, metadata, message):
    with pytest.raises(ValueError, match=message):
        jaxuq.save(jaxuq.load(STORED), tmp_path / "guard", metadata=metadata)
    assert not any(tmp_path.iterdir())


def test_metadata_past_the_limit_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(jaxuq.InputError, match="may take 30,000,000"):
        jaxuq.save(
            jaxuq.load(STORED), tmp_path / "guard", metadata={"a": "x" * 51_000_000}
        )
    assert not [*tmp_path.iterdir()]
