"""The stream study's table and figure for a regressor, from its rows."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from jaxuq_studies.regression.study import COVERAGE
from jaxuq_studies.reporting import results, tables
from jaxuq_studies.stream.regressors import OTHER_COVERAGES

_KEYS = ["case", "method"]
_MEANS = ["score", "error", "coverage"]
_OURS = [f"coverage_{x}" for x in OTHER_COVERAGES]
_CASES = {"all": "All targets", "tenth": "A tenth of them", "shuffled": "No drift"}
_STYLES = {
    "frozen": ("Frozen", "#D55E00"),
    "aci": ("Adaptive conformal inference", "#000000"),
    "pid": ("Conformal PID", "#009E73"),
    "mapie": ("MAPIE", "#CC79A7"),
    "update": ("With update", "#0072B2"),
}


def read(path: Path) -> pd.DataFrame:
    numbers = ["seed", "start", "rows", "least", *_MEANS]
    rows = results.read_rows(path, numbers + _OURS, _KEYS)
    results.check_whole(rows, path, [*_KEYS, "seed", "start"], _KEYS + numbers)
    return rows


def summary(rows: pd.DataFrame) -> pd.DataFrame:
    """Means by case and method, and the least coverage of any window of any seed."""
    keys = [rows[name] for name in _KEYS]
    totals = rows[_MEANS + _OURS].mul(rows["rows"], axis=0).groupby(keys, sort=False)
    groups = rows.groupby(keys, sort=False)
    means = totals.sum(min_count=1).div(groups["rows"].sum(), axis=0)
    return means.assign(least=groups["least"].min())


def text(rows: pd.DataFrame) -> str:
    """Each interval score, with the coverage and its least in brackets."""
    found, cases = summary(rows), [*rows["case"].unique()]
    cells = found[["score", "coverage", "least"]].map(tables.number, digits=2)
    cells = cells["score"] + " (" + cells["coverage"] + ", " + cells["least"] + ")"
    body = [
        [method, *(cells.get((case, method), "-") for case in cases)]
        for method in rows["method"].unique()
    ]
    return tables.markdown(["Method", *(_CASES.get(x, x) for x in cases)], body) + "\n"


def draw(rows: pd.DataFrame, out: Path) -> None:
    """Writes `tables.md`, and the first case through time as `stream_bikes.png`."""
    (out / "tables.md").write_text(text(rows), encoding="utf-8")
    figure = Figure((9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    first = rows[rows["case"] == rows["case"].iloc[0]]
    for method, group in first.groupby("method", sort=False):
        means = group.groupby("start")[["coverage", "score"]].mean()
        label, colour = _STYLES.get(str(method), (method, "grey"))
        left.plot(means["coverage"], color=colour, label=label)
        right.plot(means["score"], color=colour)
    left.axhline(COVERAGE, color="grey", linestyle="--")
    left.set(ylabel=f"Coverage of {COVERAGE:.0%} intervals", ylim=(0, 1))
    right.set(ylabel="Interval score (lower is better)", ylim=0)
    for axes in (left, right):
        axes.set_xlabel("Hours since the deployment")
        axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=5)
    figure.savefig(out / "stream_bikes.png", dpi=110)
