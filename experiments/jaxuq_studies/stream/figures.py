"""The stream study's tables and figures for classifiers, from its rows."""

from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxuq_studies.reporting import results, tables

_COUNTS = ["rows", "reviewed", "wrong", "accepted", "wrong_accepted"]
_WINDOW = 10  # The most batches that a curve's point is taken over
_STYLES = {
    "frozen": ("Frozen guard", "#D55E00", "-"),
    "softmax": ("Softmax", "#000000", "-"),
    "refit": ("Last layer refitted", "#009E73", "-"),
    "update": ("With update", "#0072B2", "-"),
    "amend": ("With update, amending", "#56B4E9", "-"),
}


def read(path: Path) -> pd.DataFrame:
    numbers, texts = ["seed", "start", "max_error", *_COUNTS], ["stream", "method"]
    rows = results.read_rows(path, numbers, texts)
    results.check_whole(rows, path, [*texts, "seed", "start"], [*texts, *numbers])
    return rows


def _rates(counts: pd.DataFrame) -> pd.DataFrame:
    """In percent."""
    rates = {
        "error": counts["wrong_accepted"] / counts["accepted"],
        "reviews": counts["reviewed"] / counts["rows"],
        "accuracy": 1 - counts["wrong"] / counts["rows"],
    }
    return 100 * pd.DataFrame(rates)


def summary(rows: pd.DataFrame) -> pd.DataFrame:
    """The rates by stream and method over all seeds, and the worst seed's error."""
    keys = ["stream", "method"]
    by_seed = rows.groupby([*keys, "seed"], sort=False)[_COUNTS].sum()
    found = _rates(by_seed.groupby(keys, sort=False).sum())
    return found.assign(worst=_rates(by_seed)["error"].groupby(keys).max())


def text(rows: pd.DataFrame) -> str:
    """Errors among accepted answers with reviews in brackets, then the worst seeds."""
    found, methods = summary(rows), [*rows["method"].unique()]
    goals = 100 * rows.groupby("stream", sort=False)["max_error"].first()
    first, second = [], []
    for stream, goal in goals.items():
        own = found.loc[stream].reindex(methods)
        cells = own.map(tables.number, digits=1)
        reviews = own["reviews"].map(tables.number, digits=0)
        first.append([stream, f"{goal:g}", *(cells["error"] + " (" + reviews + ")")])
        second.append([stream, *(cells["worst"] + " (" + cells["accuracy"] + ")")])
    errors = tables.markdown(["Errors (reviews), %", "Goal", *methods], first)
    worst = tables.markdown(["Worst seed's errors (accuracy), %", *methods], second)
    return f"{errors}\n\n{worst}\n"


def _curves(axes: Axes, rows: pd.DataFrame, rate: str) -> None:
    """Of one stream. Each point pools the seeds, and the latest batches."""
    for method, group in rows.groupby("method", sort=False):
        counts = group.groupby("start")[_COUNTS].sum()
        window = min(_WINDOW, max(len(counts) // 8, 1))
        found = _rates(counts.rolling(window, min_periods=1).sum())[rate]
        label, colour, dashes = _STYLES.get(str(method), (method, "grey", ":"))
        axes.plot(found, dashes, color=colour, label=label)
    if rate == "error":
        goal = 100 * rows["max_error"].iloc[0]
        axes.axhline(goal, color="grey", linestyle="--", label="The goal")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)


def _every_stream(rows: pd.DataFrame) -> Figure:
    streams = rows.groupby("stream", sort=False)
    figure = Figure((max(8, 3.2 * len(streams)), 6), layout="constrained")
    grid = figure.subplots(2, len(streams), sharex="col", squeeze=False)
    for (top, bottom), (name, group) in zip(grid.T, streams, strict=True):
        _curves(top, group, "error")
        _curves(bottom, group, "reviews")
        top.set_title(name, parse_math=False)
        bottom.set(xlabel="Rows since the deployment", ylim=(0, 100))
    grid[0, 0].set_ylabel("Accepted answers that are wrong, %")
    grid[1, 0].set_ylabel("Rows reviewed, %")
    handles = grid[0, 0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=min(6, 2 * len(streams)))
    return figure


def _first_stream(rows: pd.DataFrame) -> Figure:
    figure = Figure((7, 3.2), layout="constrained")
    axes, name = figure.subplots(), rows["stream"].iloc[0]
    _curves(axes, rows[rows["stream"] == name], "error")
    axes.set(xlabel=f"Rows since the deployment ({name})", ylabel="Wrong, %")
    axes.set_title("Errors among the answers that the guard accepts")
    figure.legend(loc="outside right center")
    return figure


def draw(rows: pd.DataFrame, out: Path) -> None:
    """Writes `tables.md`, `stream.png`, and the first stream as `update.png`."""
    (out / "tables.md").write_text(text(rows), encoding="utf-8")
    _every_stream(rows).savefig(out / "stream.png", dpi=100)
    if len(pair := rows[rows["method"].isin(["frozen", "update"])]):
        _first_stream(pair).savefig(out / "update.png", dpi=110)
