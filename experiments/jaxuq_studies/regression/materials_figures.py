"""The table and figure of the study of materials, from its rows."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from jaxuq import InputError
from jaxuq_studies.reporting import results, tables

_KEYS = ["task", "rows", "method"]
_REFERENCE = "ensemble"


def read(path: Path) -> pd.DataFrame:
    """With the column `ratio`: the interval score over the ensemble's, in that run."""
    rows = results.read_rows(path, ["seed", "score", "coverage", "passes"], _KEYS)
    results.check_whole(rows, path, [*_KEYS, "seed"], list(rows))
    reference = rows["score"].where(rows["method"] == _REFERENCE)
    runs = [rows[name] for name in ("task", "rows", "seed")]
    rows["ratio"] = rows["score"] / reference.groupby(runs).transform("max")
    if rows["ratio"].isna().any():
        raise InputError(f"{path} has a run with no {_REFERENCE}. Keep all its rows.")
    return rows


def _table(rows: pd.DataFrame, by: str, title: str, **last: pd.Series) -> str:
    """The mean ratio with the coverage in brackets, in a column for each value `by`."""
    means = rows.groupby(["method", by], sort=False)[["ratio", "coverage"]].mean()
    body = [
        [
            str(method),
            *(f"{a:.2f} ({b:.2f})" for a, b in each.to_numpy()),
            *(f"{x[method]:.1f}" for x in last.values()),
        ]
        for method, each in means.groupby("method", sort=False)
    ]
    return tables.markdown([title, *rows[by].unique(), *last], body)


def text(rows: pd.DataFrame) -> str:
    """Means over the tasks, with each cost in forward passes, and then each task."""
    passes = rows.groupby("method")["passes"].mean()
    found = [_table(rows, "rows", "Method", passes=passes)]
    for name, part in rows.groupby("rows", sort=False):
        found.append(_table(part, "task", str(name).capitalize()))
    return "\n\n".join(found) + "\n"


def draw(rows: pd.DataFrame, out: Path) -> None:
    """Writes `tables.md`, and every run's ratio as `materials.png`."""
    (out / "tables.md").write_text(text(rows), encoding="utf-8")
    panels = rows.groupby("rows", sort=False)
    figure = Figure((9, 3.6), layout="constrained")
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (name, panel) in zip(grid, panels, strict=True):
        for task, runs in panel.groupby("task", sort=False):
            axes.plot(runs["ratio"], runs["method"], "o", alpha=0.6, label=task)
        axes.axvline(1, color="grey", linewidth=1)
        axes.set(title=f"{name} compounds", xlabel="Interval score over the ensemble's")
        axes.grid(alpha=0.3)
    grid[0].invert_yaxis()
    legend = grid[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3)
    figure.savefig(out / "materials.png", dpi=110)
