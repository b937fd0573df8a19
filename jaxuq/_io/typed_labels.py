"""Labels as people type them into a sheet, in the form that `update` takes."""

import collections
import difflib
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from jaxuq._core.checks import IGNORED, OTHER, abridged
from jaxuq._core.types import InputError
from jaxuq._io.spreadsheet import folded
from jaxuq._kinds import Output

_NO_TAG = -1
_FOR_ANY = {"OTHER": OTHER, str(OTHER): OTHER, str(IGNORED): IGNORED}
_FOR_TAGS = {"none": _NO_TAG, "(none)": _NO_TAG}
_MARKS = {
    **dict.fromkeys(["right", "correct", "yes", "y", "true", "1"], 1),
    **dict.fromkeys(["wrong", "incorrect", "no", "n", "false", "0"], 0),
}


def headings(output: Output, columns: int) -> list[str]:
    """Of the sheet's empty columns. Each of several targets has its own."""
    if output.outcomes(columns) or columns == 1:
        return ["label"]
    return [f"label:{k}" for k in range(columns)]


def instruction(output: Output, columns: int) -> str:
    """What to type."""
    if not output.outcomes(columns):
        return "Write each true value as a plain number."
    if output.marks_errors:
        return "Write whether each answer is `right` or `wrong`."
    if output.has_parts:
        return "Write each row's labels with | between them, or `none`."
    return "Write each row's class, or OTHER if it is of no known class."


class _Vocabulary:
    """The words that a label may be, and the rows that have some other word."""

    def __init__(self, names: Iterable[tuple[str, int]], words: dict[str, int]) -> None:
        self._exact = collections.defaultdict(set)
        self._folded = collections.defaultdict(set)
        for name, value in names:
            self._exact[name].add(value)
            self._folded[folded(name)].add(value)
        for word, value in words.items():
            self._folded[folded(word)].add(value)
        self._spellings = {folded(x): x for x in (*words, *self._exact)}
        self.unknown: dict[str, list[str]] = collections.defaultdict(list)

    def meanings(self, word: str) -> set[int]:
        return self._exact.get(word) or self._folded.get(folded(word), set())

    def value(self, word: str, row: int) -> int:
        if len(meanings := self.meanings(word)) > 1:
            raise InputError(
                f"The label {word!r} in row {row} could mean several things. Spell a "
                "class just as it is named, and give no two the same name. For a row "
                f"of no known class, write {OTHER}."
            )
        if not meanings:
            self.unknown[word].append(str(row))
        return next(iter(meanings), IGNORED)

    def fault(self, word: str) -> str:
        """Where an `unknown` word stands, and what may have been meant."""
        close = difflib.get_close_matches(folded(word), self._spellings, 1)
        guess = f" (perhaps {self._spellings[close[0]]!r})" if close else ""
        rows = self.unknown[word]
        return f"{word!r} in row{'s' * (len(rows) > 1)} {abridged(rows)}{guess}"


def _tags(known: _Vocabulary, cell: str, row: int, columns: int) -> np.ndarray:
    words = [cell] if known.meanings(cell) else re.split("[|,;]", cell)
    if "|" in cell:  # A label's own name may then hold a comma.
        words = cell.split("|")
    values = {known.value(word.strip(), row) for word in words if word.strip()}
    if len(values) > 1 and values & {_NO_TAG, OTHER}:
        raise InputError(f"Row {row} has {cell!r}. Write `none` or OTHER alone.")
    if (least := min(values, default=IGNORED)) in (IGNORED, OTHER):
        return np.full(columns, least)
    return np.isin(np.arange(columns), [*values]).astype(int)


def _numbers(cells: pd.Series, point: str, comma: str) -> pd.Series:
    """Under this decimal `point`, and this `comma` for thousands. Otherwise NaN."""
    text = cells.str.normalize("NFKC").str.replace("−", "-").str.removeprefix("'")
    whole = rf"(?:\d*|[1-9]\d{{0,2}}(?:[{comma} '’]\d{{3}})+)"
    fits = text.str.fullmatch(rf"[-+]?{whole}(?:[{point}]\d*)?(?:[eE][-+]?\d+)?")
    plain = text.str.replace(f"[{comma} '’]", "", regex=True).str.replace(point, ".")
    values = pd.to_numeric(plain.where(fits), errors="coerce").astype(float)
    return values.where(values.abs() <= np.finfo(np.float32).max)


def _targets(table: pd.DataFrame) -> np.ndarray:
    """One decimal mark must fit the whole sheet, and the other must not differ."""
    cells = table.stack()
    cells = cells[cells != ""].astype(str)
    with_point, with_comma = _numbers(cells, ".", ","), _numbers(cells, ",", ".")
    best = max(with_point, with_comma, key=pd.Series.count)
    for (row, _), cell in cells[best.isna()].items():
        raise InputError(
            f"Row {row} has {cell!r}, which is no number, or has another decimal mark "
            "than the rest. Write a plain number, or leave it empty."
        )
    if with_point.count() == with_comma.count():
        for (row, _), cell in cells[with_point != with_comma].items():
            if "," in cell or table.attrs["separator"] != ",":
                raise InputError(
                    f"In row {row}, {cell!r} could be thousands or a fraction. Write "
                    "it with no mark for thousands, or with a fourth decimal."
                )
    everywhere = pd.MultiIndex.from_product(table.axes)
    return best.reindex(everywhere).to_numpy().reshape(table.shape)


def parsed(
    table: pd.DataFrame, output: Output, columns: int, names: list[str]
) -> np.ndarray:
    """From the cells under the `headings`, given the `names` of the logits' columns.

    An empty cell is a gap. Any other that is not understood is an error.
    """
    if not output.outcomes(columns):
        return _targets(table)
    numbered = [*_MARKS.items()] if output.marks_errors else []
    numbered += [(name, k) for k, name in enumerate(names)]
    words = _FOR_ANY | {"": IGNORED} | (_FOR_TAGS if output.has_parts else {})
    known, cells = _Vocabulary(numbered, words), table.iloc[:, 0].items()
    if output.has_parts:
        found = np.reshape(
            [_tags(known, x, row, columns) for row, x in cells], (-1, columns)
        )
    else:
        found = np.array([known.value(cell, row) for row, cell in cells])
    if faults := abridged([*map(known.fault, known.unknown)], "; "):
        listed = "" if output.marks_errors else f" It knows {abridged(names)}."
        raise InputError(
            f"The detector does not know the label {faults}. "
            f"{instruction(output, columns)} Or leave the cell empty.{listed}"
        )
    return found.astype(np.int32)
