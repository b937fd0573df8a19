"""A review as a sheet to label, and the labels on a sheet that has come back.

The review itself lies beside its sheet. Each line has a *key*, which names the review
and the row, and which no spreadsheet takes for a number or a date.
"""

import collections
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

from jaxuq._core.checks import IGNORED, as_float32
from jaxuq._core.types import InputError
from jaxuq._detector.detector import Detector
from jaxuq._io import spreadsheet, typed_labels
from jaxuq._io.saved import Saved, errors_in
from jaxuq._io.spreadsheet import folded
from jaxuq._io.storage import load, load_metadata, save
from jaxuq._kinds.output import Table
from jaxuq._review.reviewing import Review

SUFFIXES = ".csv", ".tsv", ".txt"
_LONGEST_TEXT = 32_000  # A spreadsheet's cell holds 32,767 characters.


class Sheet(NamedTuple):
    """A sheet that has come back.

    Attributes:
      path: Its file.
      review: That it was written for.
      traffic: The `fingerprint` of the rows that were reviewed.
      labels: For `review.rows`, as `update` takes them.
      ends: A regressor's intervals for those rows, as they were, `[2, n, outputs]`.
    """

    path: Path
    review: Review
    traffic: str
    labels: np.ndarray
    ends: np.ndarray | None

    @property
    def given(self) -> np.ndarray:
        """Which of the review's rows have a label."""
        is_gap = np.isnan if self.labels.dtype.kind == "f" else lambda x: x == IGNORED
        return ~is_gap(self.labels).all(tuple(range(1, self.labels.ndim)))


def review_path(sheet: Path) -> Path:
    """Where a sheet's review is kept."""
    return sheet.with_suffix(".review.safetensors")


def fingerprint(rows: Saved) -> str:
    """Tells a file's rows from any others, whatever it is called."""
    found, checksum = rows.activations, hashlib.sha256()
    for x in jax.tree.leaves(found.logits if found.logits.size else found.layers):
        checksum.update(as_float32(x).tobytes())
    return checksum.hexdigest()


def of_rows(rows: Saved, returned: list[Sheet]) -> Sheet | None:
    """The one sheet that is about these rows, if there is one."""
    own = fingerprint(rows) if returned else None
    found = [sheet for sheet in returned if sheet.traffic == own]
    if len(found) > 1:
        raise InputError(
            f"Both {found[0].path} and {found[1].path} are about {rows.path}. Give "
            "one, with all its labels."
        )
    return found[0] if found else None


def check_matched(returned: list[Sheet], matched: list[Path]) -> None:
    """Refuses a sheet that was about none of the files."""
    for path in (sheet.path for sheet in returned if sheet.path not in matched):
        raise InputError(
            f"{path} is about none of these files of rows. Give the one that "
            "`jaxuq review` had, or leave the sheet out."
        )


def _keys(review: Review) -> list[str]:
    return [f"r{review._contents.id[0]:08x}-{row}" for row in review.rows]


def write(
    path: Path,
    detector: Detector,
    review: Review,
    rows: Saved,
    answers: Table,
    ends: np.ndarray | None,
) -> None:
    """Writes the review and its sheet. Any `answers` and `ends` are for all `rows`.

    The lines are shuffled, so that those filled in from the top are a random sample.
    """
    picked = review.rows
    ids = (picked if rows.ids is None else rows.ids[picked]).astype(str)
    table = pd.DataFrame({"key": _keys(review), "id": ids}, dtype=str)
    if rows.texts is not None:
        table["text"] = [text[:_LONGEST_TEXT] for text in rows.texts[picked]]
    for name, column in answers.items():
        table[name] = column[picked]
    for name in typed_labels.headings(detector.method.output, rows.columns):
        table[name] = ""
    about = {
        "ids": [*ids],
        "names": [] if detector.method.output.marks_errors else [*map(str, rows.names)],
        "traffic": fingerprint(rows),
        "ends": None if ends is None else ends[:, picked].tolist(),
    }
    save(review, review_path(path), metadata={"sheet": json.dumps(about)})
    shuffled = table.sample(frac=1, random_state=0)
    spreadsheet.write(shuffled, path, "utf-8-sig")  # By its mark, Excel knows UTF-8.


def _column(table: pd.DataFrame, name: str) -> pd.Series:
    found = table.loc[:, table.columns == name]
    if found.shape[1] > 1:
        raise InputError(f"Several columns are named {name!r}. Keep one.")
    return found[name] if name in found else pd.Series("", table.index, str, name)


def _check_strays(table: pd.DataFrame, is_labelled: pd.Series) -> None:
    """Refuses what may be a label, but is to the right of every named column."""
    strays = table.iloc[:, np.flatnonzero(table.columns != "")[-1] + 1 :]
    for row, cells in strays[~is_labelled & (strays != "").any(axis=1)].iterrows():
        raise InputError(
            f"Row {row} has no label, but has {max(cells)!r} in a column with no name. "
            "Move it to the label's column, or name that column."
        )


def _places(table: pd.DataFrame, review: Review, ids: list[str]) -> Iterator[int]:
    """Of each line among the review's rows, by its key or else by its id."""
    by_key = {key: place for place, key in enumerate(_keys(review))}
    by_id = collections.defaultdict(list)
    for place, name in enumerate(ids):
        by_id[folded(name)].append(place)
    columns = _column(table, "key"), _column(table, "id")
    for row, key, name in zip(table.index, *columns, strict=True):
        keyed, named = by_key.get(folded(key)), by_id.get(folded(name), [])
        if key and keyed is None:
            raise InputError(
                f"Row {row} has the key {key!r}, which is not of this review. Leave "
                "the keys as they were, and keep each sheet with its own review."
            )
        if keyed is None and len(named) != 1:
            raise InputError(
                f"Row {row} has no key, and {len(named)} rows of the review have its "
                f"id, {name!r}. Put its key back, or delete the row."
            )
        if keyed is not None and name and named and keyed not in named:
            raise InputError(
                f"Row {row} has the key of {ids[keyed]!r}, but the id {name!r}. Undo "
                "any sorting that moved only some of the columns."
            )
        yield named[0] if keyed is None else keyed


def _gathered(labels: np.ndarray, places: pd.Series, count: int) -> np.ndarray:
    """The lines' labels in the order of a review's rows. Repeated lines must agree."""
    gap = np.nan if labels.dtype.kind == "f" else IGNORED
    found = np.full((count, *labels.shape[1:]), gap, labels.dtype)
    first: dict[int, int] = {}
    for (row, place), label in zip(places.items(), labels, strict=True):
        if place in first and not np.array_equal(found[place], label, equal_nan=True):
            raise InputError(
                f"Rows {first[place]} and {row} give one input different labels. "
                "Keep the right one."
            )
        found[place], first[place] = label, row
    return found


def read(path: Path, detector: Detector, kept_in: Path | None = None) -> Sheet:
    """Reads a sheet in any order, whole or in part, and the review `kept_in` a file."""
    kept_in = kept_in or review_path(path)
    if not path.exists():
        raise InputError(f"There is no file {path}. Check the path.")
    if not kept_in.exists() or "sheet" not in (metadata := load_metadata(kept_in)):
        raise InputError(
            f"{path} needs the file that `jaxuq review` wrote beside it, and that is "
            f"not {kept_in}. Move it there."
        )
    review, about = load(kept_in), json.loads(metadata["sheet"])
    assert isinstance(review, Review)
    output, columns = detector.method.output, detector._signature.classes
    headings = typed_labels.headings(output, columns)
    with errors_in(path):
        table = spreadsheet.read(path, headings[0], ["key", "id"])
        for name in sorted({*headings} - {*table}):
            raise InputError(f"The column {name!r} is missing. Put it back.")
        cells = pd.concat([_column(table, name) for name in headings], axis=1)
        is_labelled = (cells != "").any(axis=1)
        _check_strays(table, is_labelled)
        table, cells = table[is_labelled], cells[is_labelled]
        places = pd.Series([*_places(table, review, about["ids"])], table.index)
        cells.attrs = table.attrs
        labels = typed_labels.parsed(cells, output, columns, about["names"])
        labels = _gathered(labels, places, len(review.rows))
    ends = about["ends"] and np.reshape(about["ends"], (2, *labels.shape))
    return Sheet(path, review, about["traffic"], labels, ends)
