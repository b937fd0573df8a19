"""A user's own activation files, as a trial."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from jaxuq._core import checks
from jaxuq._core.positions import IGNORED
from jaxuq._core.types import InputError
from jaxuq._io import saved
from jaxuq._studies.compare.trial import Rows, Trial
from jaxuq._studies.data.corpora import NOVEL


def _rows(file: saved.Saved, signature: checks.Signature, labels: np.ndarray) -> Rows:
    with saved.errors_in(file.path):
        rows = checks.conform(file.activations, signature)
        rows = jax.tree.map(checks.as_float32, rows[labels != IGNORED])
        if not len(rows.logits):
            raise InputError("There are no rows. Save some.")
        checks.check_finite(rows, np.argwhere(labels != IGNORED))
    return Rows(rows, labels[labels != IGNORED])


def _test_labels(file: saved.Saved) -> np.ndarray:
    """As `known_labels`, but -1 marks a novel row."""
    if file.labels is None or file.labels.size != len(file.activations.logits):
        return file.known_labels()
    novel = file.labels.ravel() == NOVEL
    labels = np.where(novel, np.zeros((), file.labels.dtype), file.labels.ravel())
    return np.where(novel, NOVEL, file._replace(labels=labels).known_labels())


def _last(layers: list[str], last: str | None) -> str:
    if last is None and len(layers) == 1:
        return layers[0]
    if last is None or last not in layers:
        raise InputError(
            "The published methods read the layer that the logits are computed from. "
            f"Name it with --last: one of {', '.join(layers)}."
        )
    return last


def read(
    train: Path,
    test: Path,
    held_out: Path | None = None,
    novel: Path | None = None,
    layers: Sequence[str] | None = None,
    last: str | None = None,
) -> Trial:
    """Files as `jaxuq fit` reads them. The rows of `novel` join the test rows."""
    seen: dict[Path, np.ndarray] = {}
    first = saved.read(train, layers).in_order_of(seen)
    signature = checks.signature_of(first.activations)
    if not signature.classes:
        raise InputError(f"{train} has no array named 'logits'. Save the model's.")
    names = list(first.activations.layers)
    last = _last(names, last)
    fitted = _rows(first, signature, first.known_labels())

    file = saved.read(test, names).in_order_of(seen)
    tested = _rows(file, signature, _test_labels(file))
    if not tested.correct.any():
        raise InputError(
            f"{test}: the model is right on no row. Check that the labels index the "
            "columns of the logits."
        )
    spare = None
    if held_out:
        file = saved.read(held_out, names).in_order_of(seen)
        spare = _rows(file, signature, file.known_labels())
    parts = {"train": fitted, "held_out": spare, "test": tested}
    logits = {name: x.activations.logits for name, x in parts.items() if x}
    for a, b in itertools.combinations(logits, 2):
        if np.array_equal(logits[a], logits[b]):
            raise InputError(
                f"--{a} and --{b} hold the same rows. Give each rows of its own."
            )
    if novel:
        file = saved.read(novel, names)
        more = _rows(
            file, signature, np.full(len(file.activations.logits), NOVEL, "i4")
        )
        tested = jax.tree.map(lambda *x: np.concatenate(x), tested, more)
    if tested.correct.all():
        raise InputError(
            f"{test}: the model is right on every row, so there is nothing to detect. "
            "Give more rows, or unfamiliar ones with --novel=FILE."
        )
    return Trial(fitted, spare, tested, last)
