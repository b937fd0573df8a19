"""The public readers of files. `tests/studies/compare/test_own.py` has bad files."""

import numpy as np
import pytest
from support import blobs

import jaxuq

ROWS, LABELS = blobs(30)
ARRAYS = {**ROWS.layers, "logits": ROWS.logits, "labels": LABELS}


def test_padding_is_left_out_and_rows_of_no_class_stay(tmp_path):
    labels = np.append([-100, -1], LABELS[2:])
    np.savez(tmp_path / "rows", **ARRAYS | {"labels": labels})
    path = str(tmp_path / "rows.npz")
    assert jaxuq.load_arrays(path).keys() == ARRAYS.keys()
    found = jaxuq.load_activations(path, ["a"])
    np.testing.assert_array_equal(found.labels, labels[1:])
    np.testing.assert_allclose(
        found.activations.layers["a"], ROWS.layers["a"][1:], 1e-6
    )
    unlabelled = jaxuq.load_activations(path, like=found, labelled=False)
    assert unlabelled.labels.tolist() == [-1] * 30
    assert list(unlabelled.activations.layers) == ["a"]


@pytest.mark.parametrize("form", ["index", "name", "one-hot"])
def test_other_is_a_row_of_no_class(tmp_path, form):
    names = np.array(["owl", "other", "dog"])
    labels = {"index": LABELS.copy(), "one-hot": np.eye(3)[LABELS]}.get(form)
    if labels is None:
        labels = np.append(["-100", "OTHER", "-111"], names[LABELS[3:]])
    else:
        labels[0], labels[1:3] = -100, jaxuq.OTHER
    np.savez(tmp_path / "rows", **ARRAYS | {"labels": labels}, class_names=names)
    found = jaxuq.load_activations(tmp_path / "rows.npz")
    np.testing.assert_array_equal(found.labels, [-1, -1, *LABELS[3:]])


def test_texts_and_images_are_no_layers_unless_they_are_embeddings(tmp_path):
    inputs = {"Texts": ["a"] * 30, "images": np.zeros((30, 3, 8, 8))}
    embeddings = {"text": ROWS.logits, "image": ROWS.logits}
    np.savez(tmp_path / "rows", **ARRAYS, **inputs, **embeddings)
    found = jaxuq.load_activations(tmp_path / "rows.npz")
    assert {*found.activations.layers} == {"a", "b", "text", "image"}
    np.savez(tmp_path / "rows", **ARRAYS, images=np.zeros((29, 8, 8)))
    with pytest.raises(jaxuq.InputError, match=r"shape \[30, height, width\]"):
        jaxuq.load_activations(tmp_path / "rows.npz")


def test_classes_must_be_in_the_order_of_the_other_file(tmp_path):
    np.savez(tmp_path / "first", **ARRAYS, class_names=["owl", "cat", "dog"])
    np.savez(tmp_path / "second", **ARRAYS, class_names=["cat", "owl", "dog"])
    first = jaxuq.load_activations(tmp_path / "first.npz")
    with pytest.raises(jaxuq.InputError, match="Class 0 is 'cat'"):
        jaxuq.load_activations(tmp_path / "second.npz", like=first)
