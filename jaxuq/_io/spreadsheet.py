"""A CSV that is safe to open in a spreadsheet, and one that a spreadsheet has saved."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from jaxuq._core.types import InputError
from jaxuq._io.files import atomic

_FORMULA = r"^(?=\s*[=+\-@＝＋－＠]|[\t\r])"
_SEPARATORS = ",;\t|"
_TITLE_LINES = 50


def write(table: pd.DataFrame, path: Path, encoding: str = "utf-8") -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    table = table.copy()
    texts = table.select_dtypes(exclude=["number", "bool"])
    for name in texts:
        table[name] = texts[name].str.replace(_FORMULA, "'", regex=True)
    # Readers end a row at a carriage return, which minimal quoting may leave bare.
    returns = any("\r" in text for text in (*table, *texts.to_numpy().flat))
    quoting = csv.QUOTE_NONNUMERIC if returns else csv.QUOTE_MINIMAL
    with atomic(path) as scratch:
        table.to_csv(scratch, index=False, quoting=quoting, encoding=encoding)


def folded(cell: str) -> str:
    """One spelling for all that a typist or a spreadsheet makes of a name or an id."""
    text = unicodedata.normalize("NFKC", cell).casefold()
    text = re.sub(r"[\s_]+", " ", text).strip().removeprefix("'").removesuffix(".")
    whole_number = re.fullmatch(r"0*(\d+)([.,]0{1,2})?", text)
    return whole_number[1] if whole_number else text


def _header(lines: list[str], column: str, beside: Sequence[str]) -> tuple[int, str]:
    """The place and separator of the first line that has these names."""
    for place, line in enumerate(lines[:_TITLE_LINES]):
        for separator in _SEPARATORS:
            names = {folded(cell.strip(' "\n')) for cell in line.split(separator)}
            if column in names and names.intersection(beside):
                return place, separator
    raise InputError(
        f"None of the first {_TITLE_LINES} lines names the column {column!r} beside "
        f"{' or '.join(map(repr, beside))}. Keep the header, and save as a UTF-8 CSV."
    )


def _records(lines: list[str], start: int, separator: str) -> list[list[str]]:
    reader = csv.reader(
        lines[start:], delimiter=separator, skipinitialspace=True, strict=True
    )
    records: list[list[str]] = []
    try:
        records.extend([cell.strip() for cell in record] for record in reader)
    except csv.Error as error:
        raise InputError(
            f"Row {start + len(records) + 1} cannot be read ({error}). Close its "
            "quotation marks, or save it again from a spreadsheet."
        ) from error
    return records


def read(path: Path, column: str, beside: Sequence[str]) -> pd.DataFrame:
    """Stripped text under `folded` names, with rows numbered as in a spreadsheet.

    The header has `column` and one of those `beside` it, and may stand under a title.
    A column with no name is called "". The separator is kept in `attrs`.
    """
    # Text in another encoding does no harm, unless a caller needs it and finds it odd.
    lines = io.StringIO(path.read_text("utf-8-sig", "replace")).readlines()
    start, separator = _header(lines, column, beside)
    records = _records(lines, start, separator)
    width = max(map(len, records))
    padded = [record + [""] * (width - len(record)) for record in records]
    cells = pd.DataFrame(padded, range(start + 1, start + 1 + len(records)))
    header = cells.iloc[0]
    table = cells[(cells != header).any(axis=1)]  # Joined files repeat their header.
    table = table.set_axis([*map(folded, header)], axis=1)
    table.attrs["separator"] = separator
    return table
