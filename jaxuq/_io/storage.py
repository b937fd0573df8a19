"""A detector as one safetensors file. `docs/format.md` describes the format."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxuq._core.checks import Signature
from jaxuq._core.types import InputError, PyTree
from jaxuq._detector.calibration.record import Calibration
from jaxuq._detector.calibration.request import Request
from jaxuq._detector.detector import Detector, check_detector
from jaxuq._io import method_json, trees
from jaxuq._io.files import atomic, expanded
from jaxuq._io.room import room_for
from jaxuq._migrations import calibration4, heads, monitors, records, version1
from jaxuq._monitor.watching import Monitor
from jaxuq._review.reviewing import Review

FORMAT_VERSION = 5
_OWN_KEYS = "format", "format_version", "detector", "sha256"
_MOST_METADATA = 30_000_000  # A header holds it twice, and safetensors allows 100 MB.
_FOR_ROOM = "Free some memory, or fit a smaller detector, on fewer or narrower layers."


def _checksum(description: str, tensors: Mapping[str, np.ndarray]) -> str:
    checksum = hashlib.sha256(description.encode())
    for name in sorted(tensors):
        checksum.update(tensors[name].reshape(-1).view(np.uint8).data)
    return checksum.hexdigest()


def _rename_learned(fields: dict[str, Any], names: Mapping[str, str]) -> None:
    if learned := fields.get("learned"):
        fields["learned"] = {names.get(name, name): x for name, x in learned.items()}


def _checked_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(metadata, Mapping):
        raise InputError(
            f"`metadata` must be a dict from strings to strings, not "
            f"{type(metadata).__name__}. Pass, say, {{'checkpoint': 'step-9000'}}."
        )
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise InputError(
                f"`metadata` holds only strings, but its entry {key!r} maps "
                f"{type(key).__name__} to {type(value).__name__}. Convert it with str "
                "or json.dumps."
            )
        try:
            (key + value).encode()
        except UnicodeError as error:
            raise InputError(
                f"The entry {key!r} of `metadata` is not valid Unicode. Escape it with "
                "ascii."
            ) from error
    if (size := len(json.dumps(dict(metadata)))) > _MOST_METADATA:
        raise InputError(
            f"`metadata` takes {size:,} bytes as JSON, and may take "
            f"{_MOST_METADATA:,}. Keep it in a file of its own, and save that name."
        )
    return dict(metadata)


def _mirrored(metadata: Mapping[str, str]) -> dict[str, str]:
    """The user's entries that the header repeats, for any reader of safetensors."""
    return {key: value for key, value in metadata.items() if key not in _OWN_KEYS}


def _described(
    detector: Detector | Monitor, tensors: dict[str, np.ndarray]
) -> dict[str, Any]:
    """The JSON of a file. Its arrays are put into `tensors`."""
    monitor = None
    if isinstance(detector, Monitor):
        monitor = detector._plan, detector._rows, detector._labels
        detector = detector.detector
    check_detector(detector)
    calibration = detector._calibration
    fields = dict(vars(calibration)) if calibration else {}
    request = fields.pop("request", None)
    _rename_learned(fields, trees.saved_fields(detector._state))
    structure = {
        "state": trees.flatten(detector._state, "state", tensors),
        "calibration": trees.flatten(fields, "calibration", tensors),
        "training": trees.flatten(detector._training, "training", tensors),
        "adaptation": trees.flatten(detector._adaptation, "adaptation", tensors),
        "others": trees.flatten(detector._others, "others", tensors),
        "inputs": trees.flatten(detector._inputs, "inputs", tensors),
        "monitor": trees.flatten(monitor, "monitor", tensors),
    }
    return {
        **method_json.described(detector.method),
        "layers": detector.layers,
        "classes": detector._signature.classes,
        "calibration": request and request._asdict(),
        "structure": structure,
    }


def save(
    detector: Detector | Monitor | Review,
    path: str | os.PathLike[str],
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes the detector, with its settings and threshold, whole or not at all.

    A `Monitor` is written with its detector, and goes on where it was when loaded.

    Args:
      detector: A detector, a monitor or a review.
      path: The file to write, in the safetensors format.
      metadata: Up to 30 MB of your own text, such as a checkpoint's name, which
        `load_metadata` reads back. It belongs to the file, not to the detector. The
        safetensors header has it too, but for the keys that jaxuq uses there:
        `format`, `format_version`, `detector` and `sha256`.
    """
    metadata = {} if metadata is None else _checked_metadata(metadata)
    tensors: dict[str, np.ndarray] = {}
    if isinstance(detector, Review):
        structure = {"review": trees.flatten(detector._contents, "review", tensors)}
        described: dict[str, Any] = {"structure": structure}
    else:
        described = _described(detector, tensors)
    description = json.dumps(described | {"metadata": metadata})
    header = _mirrored(metadata) | {
        "format": "jaxuq",
        "format_version": str(FORMAT_VERSION),
        "detector": description,
        "sha256": _checksum(description, tensors),
    }
    with atomic(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(tensors, header))


def load(path: str | os.PathLike[str]) -> Detector | Any:
    """Reads a detector, monitor or review that `save` wrote. It needs no model.

    Raises:
      ValueError: If the file is cut off, damaged, foreign or from a newer jaxuq, or
        if its method is not registered.
    """
    path = expanded(path)
    stored = _read(path)
    described, tensors = stored.described, stored.tensors
    with room_for(path, path.stat().st_size, _FOR_ROOM), _faults_of(path):
        described = version1.with_structure(stored.version, described, tensors)
        structure = described.pop("structure")
        upgrade = functools.partial(records.upgraded, stored.version)
        read = functools.partial(_part, structure, tensors, upgrade)
        if "review" in structure:
            return Review(jax.tree.map(np.asarray, read("review", Review.__module__)))
        detector = heads.upgraded(_detector(read, stored.version, **described))
        monitor = read("monitor", Monitor.__module__)
        return detector if monitor is None else monitors.upgraded(detector, *monitor)


def load_metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    """The text that `save` was given as `metadata`, or `{}` if there was none.

    Raises:
      ValueError: If the file is cut off, damaged, foreign or from a newer jaxuq.
    """
    return _read(expanded(path)).metadata


class _Stored(NamedTuple):
    """A file's content, which matches its checksum."""

    version: str
    described: dict[str, Any]
    tensors: dict[str, np.ndarray]
    metadata: dict[str, str]


def _read(path: Path) -> _Stored:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name the file that jaxuq.save wrote.")
    try:
        with (
            room_for(path, path.stat().st_size, _FOR_ROOM),
            safetensors.safe_open(path, "numpy", backend="pread") as stored,
        ):
            header = stored.metadata() or {}
            _check_format(path, header)
            tensors = stored.get_tensors()
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is cut off or is not a safetensors file ({error}). Copy it "
            "again, or write it with jaxuq.save."
        ) from error
    with _faults_of(path):
        if _checksum(header["detector"], tensors) != header["sha256"]:
            raise ValueError("its checksum does not match")
        described = json.loads(header["detector"])
        metadata = described.pop("metadata", {})
        if not _mirrored(metadata).items() <= header.items():
            raise ValueError("its metadata is not what was saved")
    return _Stored(header["format_version"], described, tensors, metadata)


@contextlib.contextmanager
def _faults_of(path: Path) -> Iterator[None]:
    """Names the file in any fault that the block finds in its content."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path} cannot be loaded: {error}") from error
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Copy it again, or fit and save anew."
        ) from error


def _check_format(path: Path, header: Mapping[str, str]) -> None:
    if header.get("format") != "jaxuq":
        raise InputError(
            f"{path} is a safetensors file, but not a jaxuq detector. Name a file "
            "that jaxuq.save or `jaxuq fit` wrote."
        )
    known = [str(version) for version in range(1, FORMAT_VERSION + 1)]
    if (version := header.get("format_version")) not in known:
        raise InputError(
            f"{path} is from a newer jaxuq: this one does not know format version "
            f"{version}. Upgrade jaxuq."
        )


def _part(
    structure: Mapping[str, trees.Structure],
    tensors: Mapping[str, np.ndarray],
    upgrade: trees.Upgrade,
    name: str,
    module: str,
) -> PyTree:
    """One of a file's trees, or None if it has none of that name."""
    return trees.unflatten(structure.get(name), name, tensors, module, upgrade)


def _detector(
    read: Callable[[str, str], PyTree],
    version: str,
    method: str,
    settings: dict[str, Any],
    layers: dict[str, int],
    classes: int,
    calibration: dict[str, Any] | None,
) -> Detector:
    chosen = method_json.restored(method, settings)
    state, fields, *kept = (
        read(name, type(chosen).__module__)
        for name in (
            "state",
            "calibration",
            "training",
            "adaptation",
            "inputs",
            "others",
        )
    )
    signature = Signature(
        tuple(sorted(layers.items())), classes, chosen.output.any_rank
    )
    if calibration is None:
        return Detector(chosen, signature, state, None, *kept)
    _rename_learned(fields, {x: name for name, x in trees.saved_fields(state).items()})
    if version in calibration4.VERSIONS:
        calibrated = calibration4.upgraded(calibration, fields)
    else:
        request = Request(**calibration)._replace(given=tuple(calibration["given"]))
        calibrated = Calibration(request, **fields)
    detector = Detector(chosen, signature, state, calibrated, *kept)
    return dataclasses.replace(detector, _amends=calibrated.request.amend)
