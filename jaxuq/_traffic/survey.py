"""One pass over any amount of traffic, and the bounded pool that is searched."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import padding
from jaxuq._core.checks import as_float32
from jaxuq._core.sharding import check_on_host, to_host
from jaxuq._core.types import Activations, InputError
from jaxuq._data import copies, projections
from jaxuq._detector import dependence, identity, leakage, path
from jaxuq._detector.calibration import split
from jaxuq._detector.detector import Detector, check_detector
from jaxuq._detector.scoring import embedded, judge
from jaxuq._traffic import floods
from jaxuq._traffic.floods import Flood
from jaxuq._traffic.scan import Pool

Traffic = Activations | Iterable[Activations] | Callable[[], Iterable[Activations]]

FEWEST_TRAFFIC, _FEWEST_HELD_OUT = 30, 100
_MOST_TRAFFIC, _MOST_HELD_OUT = 8192, 4096  # In the pool
_BLOCK = 4096
_CHECKED_TOGETHER = 64  # Fewer rows may not show that their model has changed.
_RUN = 2  # In spans of the held-out half, whose rows lie twice as far apart
_FAR = 10  # From the origin of the space, where familiar rows lie at about 1
_BYTES_IN_MEMORY = 2**23  # Of the traffic's records. More go to a temporary file.


class Survey(NamedTuple):
    """What was read of the traffic and of the held-out rows.

    Attributes:
      pool: A sample of the traffic and half of the held-out rows, without copies.
      rows: The index of each of its rows in the traffic. It is negative if held out.
      raw: Their raw scores.
      spent: The fingerprints of the held-out half.
      real: The rows of the traffic, without padding.
      blocks: Reads the `_records` of all valid rows of the traffic, afresh.
      floods: In the sample. The pool has one row of each.
    """

    pool: Pool
    rows: np.ndarray
    raw: np.ndarray
    spent: np.ndarray
    real: int
    blocks: Callable[[], Iterator[np.ndarray]]
    floods: list[Flood]


def _read(detector: Detector, rows: path.Rows) -> tuple[jax.Array, ...]:
    found, (points, _) = judge(detector, rows), embedded(detector, rows)
    scores = jnp.stack([found.raw("both"), found.raw("novelty")], 1)
    return points, scores, jnp.maximum(found.predicted_class, 0), found.valid


def _records(detector: Detector, rows: path.Rows, start: int) -> Iterator[np.ndarray]:
    """The index, class, scores and point of each valid row, a chunk at a time."""
    for chunk, real in padding.chunks(rows):
        points, scores, classes, valid = map(
            to_host, path.answer(_read, detector, chunk)
        )
        kept = np.flatnonzero(valid[:real])
        fields = [("row", "i8"), ("class", "i4"), ("scores", "f4", 2)]
        records = np.empty(len(kept), [*fields, ("point", "f2", points.shape[1:])])
        records["row"], records["scores"] = start + kept, scores[kept]
        records["class"], records["point"] = classes[kept], points[kept]
        start += len(valid)
        yield records


def _check_model(detector: Detector, name: str, activations: Activations) -> None:
    if identity.model_changed(detector, activations):
        raise InputError(f"In `{name}`: {identity.MODEL_CHANGED}")


def _admitted(detector: Detector, name: str, activations: Activations) -> path.Rows:
    check_on_host("discover", activations)
    rows, shape = path.admit(detector, activations, lone_row=False)
    if len(shape) > 1:
        raise InputError(
            f"`{name}` has positions {list(shape)}, and those of one input would pass "
            "for a cluster. Pool them, or give one random position of each input."
        )
    _check_model(detector, name, activations)
    return rows


def batches_of(traffic: Traffic) -> Iterable[Activations]:
    batches = traffic() if callable(traffic) else traffic
    if isinstance(batches, Activations) or hasattr(batches, "shape"):
        return [batches]  # type: ignore[list-item]  # An array is refused as a batch is.
    return batches


def _check_count(name: str, count: int, fewest: int) -> None:
    if count < fewest:
        raise InputError(
            f"`{name}` has {count} rows that can be scored, and clusters need at least "
            f"{fewest}. Give more: a thousand or two find a class of 5%."
        )


def _held_out(
    detector: Detector, held_out: Activations
) -> tuple[np.ndarray, np.ndarray]:
    """The records of the half that may be searched, and their fingerprints."""
    rows = _admitted(detector, "held_out", held_out)
    records = np.concatenate(list(_records(detector, rows, 0)))
    _check_count("held_out", len(records), _FEWEST_HELD_OUT)
    arrays = jax.tree.map(to_host, (rows.layers, rows.logits))
    hashed = np.asarray(copies.columns(*arrays))[records["row"]]
    hashes = np.asarray(copies.fingerprints(*arrays))[records["row"]]
    telling = copies.tell_apart(hashed)
    spaced = np.asarray(projections.columns(*arrays))[records["row"]]
    leakage.check_held_out(detector, hashes, telling, spaced)
    keys = hashes[:, telling.argmax()]
    half = np.flatnonzero(split.searching(keys))
    half = np.random.default_rng(0).permutation(half)[:_MOST_HELD_OUT]
    return records[half], keys[half]


def _real(rows: path.Rows) -> Activations:
    arrays = rows.every_layer, rows.logits, rows.mask
    layers, logits, mask = jax.tree.map(to_host, arrays)
    real = np.ones(len(logits), bool) if mask is None else mask != 0
    return jax.tree.map(as_float32, Activations(layers, logits)[real])


def _check_together(detector: Detector, batches: list[Activations]) -> None:
    if len(batches) > 1:
        joined = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
        _check_model(detector, "traffic", joined)


def _written(detector: Detector, traffic: Traffic, file: IO[bytes]) -> int:
    """Writes the traffic's records. Gives how many of its rows are not padding."""
    count = length = 0
    small: list[Activations] = []
    for batch in batches_of(traffic):
        rows = _admitted(detector, "traffic", batch)
        file.writelines(x.tobytes() for x in _records(detector, rows, length))
        mask, size = rows.mask, len(rows.logits)
        real = size if mask is None else int(np.count_nonzero(to_host(mask)))
        count, length = count + real, length + size
        if 0 < real < _CHECKED_TOGETHER:
            small.append(_real(rows))
        if sum(len(x.logits) for x in small) >= _CHECKED_TOGETHER:
            _check_together(detector, small)
            small = []
    _check_together(detector, small)
    return count


def _sample(blocks: Iterable[np.ndarray], count: int) -> np.ndarray:
    """A uniform sample of the `count` records."""
    chosen = np.random.default_rng(0).choice(count, min(count, _MOST_TRAFFIC), False)
    return np.concatenate(
        [x[chosen[chosen // _BLOCK == i] % _BLOCK] for i, x in enumerate(blocks)]
    )


def _run_length(held_out: np.ndarray) -> int:
    """How many consecutive rows must be shuffled together."""
    ordered = held_out[np.argsort(held_out["row"])]
    classes = ordered["class"] if ordered["class"].any() else None
    span = max(dependence.spans({"scores": ordered["scores"]}, classes).values())
    dependence.warn_of_long_runs(len(ordered), span)
    return round(_RUN * span) if span > 1 else 1


def _runs(rows: np.ndarray, length: int) -> np.ndarray:
    """As in `Pool`, for these indices, of which those of held-out rows are negative."""
    if length == 1:
        return np.arange(len(rows))
    return (np.argsort(np.argsort(rows)) - np.sum(rows < 0)) // length


def _distinct(held_out: np.ndarray, traffic: np.ndarray) -> np.ndarray:
    """Of an input's copies it keeps one at random, on whichever side that is."""
    records = np.random.default_rng(0).permutation(np.concatenate([held_out, traffic]))
    points = records["point"].astype(np.float32)
    # Beside a few huge rows, all others would look like copies.
    points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True) / _FAR, 1)
    keys = copies.keys(Activations({"": points}), near_within=np.zeros(len(points)))
    return records[np.unique(keys, return_index=True)[1]]


@contextlib.contextmanager
def surveyed(
    detector: Detector, traffic: Traffic, held_out: Activations
) -> Iterator[Survey]:
    """Reads the traffic once, so it may be a generator or a loader that shuffles."""
    check_detector(detector)
    check_on_host("discover", detector)
    if not detector.method.scores_novelty:
        raise InputError(
            f"{type(detector.method).__name__} has no novelty score, by which to find "
            "clusters. Fit with no `method`, or mark some rows for jaxuq.adapt."
        )
    # Its calibration saw all held-out rows, which would make them look familiar.
    detector = dataclasses.replace(detector, _calibration=None, _others=None)
    reference, spent = _held_out(detector, held_out)
    size = reference.itemsize
    with tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY) as file:

        def blocks() -> Iterator[np.ndarray]:
            file.seek(0)
            while data := file.read(_BLOCK * size):
                yield np.frombuffer(data, reference.dtype)

        real = _written(detector, traffic, file)
        valid = file.tell() // size
        _check_count("traffic", valid, FEWEST_TRAFFIC)
        sample, length = _sample(blocks(), valid), _run_length(reference)
        reference["row"] = ~reference["row"]
        found = floods.found_in(sample["point"], reference["point"])
        copied = [row for x in found for row in x.rows]
        records = _distinct(reference, np.delete(sample, copied))
        records = np.append(records, sample[[x.rows[0] for x in found]])
        rows, (raw, novelty) = records["row"], records["scores"].T
        points = records["point"].astype(np.float32)
        pool = Pool(points, novelty, rows >= 0, records["class"], _runs(rows, length))
        yield Survey(pool, rows, raw, spent, real, blocks, found)
