"""The files that the `jaxuq` command reads, for programs."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxuq._core import checks
from jaxuq._core.checks import IGNORED, OTHER
from jaxuq._core.types import Activations, InputError
from jaxuq._io import saved
from jaxuq._io.arrays import read_arrays
from jaxuq._io.files import expanded

_NO_CLASS = -1


class ActivationFile(NamedTuple):
    """What `load_activations` gives.

    Attributes:
      path: The file that was read.
      activations: Its layers and logits, as finite float32 in NumPy.
      labels: Each row's column of the logits, `[n]`, or -1 if it is of no class,
        which a file marks with -1 or `OTHER`.
      class_names: The name of each column, if they are known.
    """

    path: Path
    activations: Activations
    labels: np.ndarray
    class_names: np.ndarray | None


def load_arrays(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Every array in an `.npz` or `.safetensors` file. Nothing is unpickled."""
    return read_arrays(expanded(path))


def _labels(file: saved.Saved) -> np.ndarray:
    """As `known_labels`, but -1 marks a row of no class."""
    labels = np.zeros(0) if file.labels is None else file.labels
    if labels.size == len(file.activations) and np.any(novel := labels == _NO_CLASS):
        file = file._replace(labels=np.where(novel, OTHER, labels))
    found = file.known_labels()
    return np.where(found == OTHER, _NO_CLASS, found)


def load_activations(
    path: str | os.PathLike[str],
    layers: Collection[str] | None = None,
    *,
    like: ActivationFile | None = None,
    labelled: bool = True,
) -> ActivationFile:
    """A classifier's rows, from a file as `jaxuq fit` takes it, checked.

    Args:
      path: An `.npz` or `.safetensors` file of layers, `logits` and `labels`. Rows
        whose label is -100 are left out.
      layers: The names of the layers to read. By default all, or those of `like`.
      like: Another file of the same model. This one must have the same widths, and
        name its classes in the same order.
      labelled: If false, any labels in the file are ignored, and every row gets -1.
    """
    if layers is None and like:
        layers = list(like.activations.layers)
    file = saved.read(expanded(path), layers)
    if labelled and like and like.class_names is not None:
        file = file.in_order_of({like.path: like.class_names})
    count, columns = file.activations.logits.shape
    if labelled and not columns:
        raise InputError(f"{file.path} has no array named 'logits'. Save the model's.")
    labels = _labels(file) if labelled else np.full(count, _NO_CLASS, np.int32)
    real = labels != IGNORED
    with saved.errors_in(file.path):
        rows = file.activations
        if like:
            rows = checks.conform(rows, checks.signature_of(like.activations))
        rows = jax.tree.map(checks.as_float32, rows[real])
        if not real.any():
            raise InputError("There are no rows. Save some.")
        checks.check_finite(rows, np.argwhere(real))
    return ActivationFile(file.path, rows, labels[real], file.class_names)
