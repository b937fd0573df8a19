"""Activations, labels and row names from a file of arrays."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxuq._core import checks, own_spread
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._data.labels import real_positions
from jaxuq._io.arrays import find, read_arrays, require
from jaxuq._kinds import CLASSES, Output

_NEVER_LAYERS = "logits", "labels", "label", "ids", "id", "class_names"
_NO_NAME = {
    "OTHER": checks.OTHER,
    str(checks.OTHER): checks.OTHER,
    str(checks.IGNORED): checks.IGNORED,
}
_CHANNELS = 1, 3, 4


class Saved(NamedTuple):
    """One file's rows. Logits that it lacks have no columns; anything else is None."""

    path: Path
    activations: Activations
    labels: np.ndarray | None
    ids: np.ndarray | None
    class_names: np.ndarray | None
    groups: np.ndarray | None = None
    scale: Array | None = None  # [rows, outputs]
    quantiles: Array | None = None  # [rows, outputs, 2]
    texts: np.ndarray | None = None
    images: np.ndarray | None = None  # [rows, height, width, channels]

    @property
    def columns(self) -> int:
        """Of its logits."""
        return int(self.activations.logits.shape[1])

    @property
    def names(self) -> np.ndarray:
        """Each class's name, or else its index."""
        if self.class_names is not None:
            return self.class_names
        return np.arange(CLASSES.width(self.columns))

    @property
    def own_spread(self) -> dict[str, Any]:
        """The keywords `scale` and `quantiles`, of which it may have neither."""
        found = {"scale": self.scale, "quantiles": self.quantiles}
        return {name: x for name, x in found.items() if x is not None}

    def known_labels(self, output: Output = CLASSES) -> np.ndarray:
        """The labels, which the file must have, checked. -100 and `OTHER` stay."""
        if self.labels is None:
            raise InputError(
                f"{self.path} has no array named 'labels'. Save each row's true answer "
                "under that name."
            )
        labels = self.labels
        with errors_in(self.path):
            if labels.dtype.kind in "SU" and self.class_names is not None:
                labels = _indices(_text(labels), self.class_names)
            rows, columns = self.activations.logits.shape
            real = real_positions((rows,), columns, None, labels, output, others=True)
        if not output.ignores:  # They stay as given, as float64 targets must.
            return labels
        assert real.labels is not None
        checked = np.full((rows, *real.labels.shape[1:]), checks.IGNORED, np.int32)
        checked[real.flat], checked[real.others] = real.labels, checks.OTHER
        return checked

    def in_order_of(self, seen: dict[Path, np.ndarray]) -> "Saved":
        """Refuses class names in another order than those `seen`, and adds to them."""
        if self.class_names is None:
            return self.named(next(iter(seen.values()), None))
        for path, names in seen.items():
            pairs = zip(self.class_names.flat, names.flat, strict=False)
            for k, (own, other) in enumerate(pairs):
                if own != other and own in names:
                    raise InputError(
                        f"Class {k} is '{own}' in {self.path} but '{other}' in {path}. "
                        "Give both the class names in the order of the model's logits, "
                        "and number the labels by that."
                    )
        seen[self.path] = self.class_names
        return self

    def named(self, class_names: np.ndarray | None) -> "Saved":
        """With these names, if there are any, for the columns of its logits."""
        if class_names is None:
            return self
        names = _text(class_names)
        classes = CLASSES.width(self.columns)
        if classes and names.shape != (classes,):
            raise InputError(
                f"{self.path} has {classes} classes, but class names of shape "
                f"{names.shape}. Give one for each, in the order of the logits."
            )
        return self._replace(class_names=names)


def _text(x: np.ndarray) -> np.ndarray:
    """Strings, in which whatever is not Unicode is escaped."""
    if x.dtype.kind != "S":
        x = np.strings.encode(x.astype(str), "utf-8", "backslashreplace")
    return np.strings.decode(x, "utf-8", "backslashreplace")


def _indices(labels: np.ndarray, names: np.ndarray) -> np.ndarray:
    index = _NO_NAME | {name: k for k, name in enumerate(names.tolist())}
    if unknown := np.setdiff1d(labels, [*index]).tolist():
        raise InputError(
            f"The label {unknown[0]!r} is not among the class names. For a row of no "
            f"known class write OTHER, and for one with no label {checks.IGNORED}."
        )
    unique, counts = np.unique(names, return_counts=True)
    if shared := np.intersect1d(labels, unique[counts > 1]).tolist():
        raise InputError(f"Several classes are named {shared[0]!r}. Label by index.")
    return np.vectorize(index.get, [int])(labels)


@contextlib.contextmanager
def errors_in(path: Path | str) -> Iterator[None]:
    """Names the file in any fault that the block finds in its rows."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _row_names(name: str, ids: np.ndarray | None, rows: int) -> np.ndarray | None:
    """Numbers, or else text."""
    if ids is None:
        return None
    if ids.shape not in ((rows,), (rows, 1)):
        raise InputError(f"{name!r} has shape {ids.shape}. Give one for each row.")
    ids = ids.ravel()
    if ids.dtype.kind in "biuf":
        return ids
    if ids.dtype.kind not in "SUMm":
        raise InputError(f"{name!r} holds {ids.dtype}. Save text, numbers or dates.")
    return _text(ids)


def _images(images: np.ndarray | None, rows: int) -> np.ndarray | None:
    """With their channels last."""
    if images is None:
        return None
    found = images[..., None] if images.ndim == 3 else images
    if found.ndim == 4 and found.shape[3] not in _CHANNELS:
        found = np.moveaxis(found, 1, 3)
    fits = found.ndim == 4 and len(found) == rows and found.shape[3] in _CHANNELS
    if not (fits and all(found.shape[1:]) and checks.is_real(found.dtype)):
        raise InputError(
            f"'images' is {images.dtype}{list(images.shape)}. Give pixels of shape "
            f"[{rows}, height, width], or with 1, 3 or 4 channels."
        )
    return found


def _pop(
    arrays: dict[str, np.ndarray], plural: str, layers: Collection[str], path: Path
) -> np.ndarray | None:
    """The array with this role, named in the plural or the singular."""
    others = {name: x for name, x in arrays.items() if name not in layers}
    key = find(others, [plural, plural.removesuffix("s")], path)
    return None if key is None else arrays.pop(key)


def read(
    path: Path,
    layers: Collection[str] | None = None,
    class_names: np.ndarray | None = None,
    any_rank: bool = False,
) -> Saved:
    """Reads the arrays that have a role, and `layers` or else every other array.

    With `any_rank`, the rows are a regressor's. Its outputs may have several axes, and
    are flattened, and `scale` and `quantiles` have roles too.
    """
    arrays = read_arrays(path)
    named = [name for name in layers or () if name.lower() not in _NEVER_LAYERS]
    logits, labels, ids, own_names = (
        _pop(arrays, role, named, path)
        for role in ("logits", "labels", "ids", "class_names")
    )
    scale, quantiles = (
        _pop(arrays, role, named, path) if any_rank and logits is not None else None
        for role in ("scales", "quantiles")
    )
    wide = [name for name, x in arrays.items() if x.shape[1:] not in ((), (1,))]
    groups = _pop(arrays, "groups", [*named, *wide], path)
    # A layer may be called `text` or `image` too.
    numbers = [name for name, x in arrays.items() if x.dtype.kind not in "SU"]
    texts = _pop(arrays, "texts", numbers, path)
    images = _pop(arrays, "images", [k for k, x in arrays.items() if x.ndim < 3], path)
    for name in layers or ():
        if name not in arrays:
            raise InputError(
                f"{path} has no layer {name!r}; it holds {list(arrays)}. Save the same "
                "layers, under the same names, in every file."
            )
    chosen = arrays if layers is None else {name: arrays[name] for name in layers}
    if odd := [name for name, x in chosen.items() if x.ndim != 2]:
        raise InputError(
            f"In {path}, {odd[0]!r} has shape {arrays[odd[0]].shape}, but a layer must "
            "be [rows, width]. Pool it, or name the layers with --layers."
        )
    if logits is not None and logits.ndim > 2 and not any_rank:
        raise InputError(
            f"In {path}, 'logits' has shape {logits.shape}. Give a row for each input, "
            "or for a regressor's outputs pass --method=regression."
        )
    with errors_in(path):
        activations = Activations(chosen, logits)
        signature = checks.signature_of(activations, any_rank)
        activations = checks.conform(activations, signature)
        checks.check_target_axes(labels, logits, 1)
        ids = _row_names("ids", ids, len(activations.logits))
        groups = _row_names("groups", groups, len(activations.logits))
        texts = _row_names("texts", texts, len(activations.logits))
        images = _images(images, len(activations.logits))
        outputs: Any = logits, activations.logits
        own = (
            None if scale is None else own_spread.conform_scale(scale, *outputs),
            None
            if quantiles is None
            else own_spread.conform_quantiles(quantiles, *outputs),
        )
    saved = Saved(path, activations, labels, ids, None, groups, *own, texts, images)
    return saved.named(own_names if class_names is None else class_names)


def read_class_names(path: Path) -> np.ndarray:
    """The array `class_names` of an `.npz`, or the lines of a text file."""
    if path.suffix.lower() == ".npz":
        arrays = read_arrays(path)
        return arrays[require(arrays, ["class_names", "class_name"], path)]
    try:
        lines = path.read_text(encoding="utf-8-sig").strip().split("\n")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as such.") from error
    return np.array([line.strip() for line in lines if line.strip()], str)
