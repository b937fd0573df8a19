"""Writing a study's files without losing earlier ones, and reading its rows back."""

import contextlib
import io
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from jaxuq._types import InputError

KEYS = ["method", "arch", "dropout", "alpha", "beta"]


def check_writable(out: Path) -> None:
    """Fails before the work, if the results could not be written after it."""
    existing = next(p for p in (out, *out.absolute().parents) if p.exists())
    if not existing.is_dir():
        raise InputError(f"--out needs a folder, but {existing} is a file.")
    tempfile.TemporaryFile(dir=existing).close()


@contextlib.contextmanager
def publish(out: Path, say: Callable[[str], None]) -> Iterator[Path]:
    """Yields a scratch folder, whose files move to `out` if the block succeeds.

    Whatever they would replace moves to a numbered folder under `out/earlier`.
    """
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as name:
        yield Path(name)
        fresh = sorted(Path(name).iterdir())
        if stale := [old for new in fresh if (old := out / new.name).exists()]:
            numbered = (out / "earlier" / str(i) for i in itertools.count(1))
            earlier = next(folder for folder in numbered if not folder.exists())
            earlier.mkdir(parents=True)
            for old in stale:
                old.rename(earlier / old.name)
            say(f"moved the earlier results to {earlier}")
        for new in fresh:
            new.rename(out / new.name)


def write_rows(rows: pd.DataFrame, path: Path) -> None:
    rows.to_csv(path, index=False, float_format="%.6g", lineterminator="\n")


def write_json(content: Mapping[str, object], path: Path) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_rows(path: Path, numbers: list[str], texts: list[str]) -> pd.DataFrame:
    """Rows that `write_rows` wrote, even after a trip through a spreadsheet."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        header = next(
            (i for i, line in enumerate(lines) if "tn_ood" in line.lower()), 0
        )
        text = io.StringIO("\n".join(lines[header:]))
        rows = pd.read_csv(text, sep=None, engine="python", dtype=str, index_col=False)
    except Exception as error:  # The sniffer and the parser share no base class.
        raise InputError(
            f"{path} cannot be read as a table ({error}). Save it as a UTF-8 CSV."
        ) from error
    rows.columns = rows.columns.str.strip().str.lower()
    if missing := [name for name in (*texts, *numbers) if name not in rows]:
        raise InputError(
            f"{path} lacks the column {missing[0]!r}. Give the results.csv that "
            "`jaxuq holdout` or `jaxuq paper` wrote."
        )
    rows = rows[[*texts, *numbers]].fillna("").map(str.strip)
    rows = rows[(rows != "").any(axis=1)]
    if rows.empty:
        raise InputError(f"{path} has no rows. Run the study first.")
    for name in numbers:
        values = pd.to_numeric(rows[name], errors="coerce")
        if len(bad := rows[name][~np.isfinite(values) & (rows[name] != "")]):
            raise InputError(
                f"In {path}, the column {name!r} holds {bad.iloc[0]!r}. Write plain "
                "numbers with a decimal point."
            )
        rows[name] = values
    rows[texts] = rows[texts].map(str.lower)
    return rows.reset_index(drop=True)
