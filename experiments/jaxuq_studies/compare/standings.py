"""Today's default beside those of the releases, and each problem's best peer."""

from pathlib import Path

import pandas as pd

from jaxuq import InputError
from jaxuq_studies.compare import leads
from jaxuq_studies.compare.questions.ranking import QUESTIONS
from jaxuq_studies.reporting import tables

_KEYS = ["problem", "split"]


def recorded(folder: Path) -> pd.DataFrame:
    """The AUROCs in `folder`: each release's default, by its version, and the peers."""
    try:
        releases, benchmark = (
            pd.read_csv(folder / f"{name}.csv") for name in ("releases", "benchmark")
        )
    except FileNotFoundError as error:
        raise InputError(
            f"{error.filename} is missing. Give --beside a checkout's docs/results."
        ) from error
    peers = leads.peers(benchmark[benchmark["question"] == "auroc"])
    return pd.concat([releases.assign(is_peer=False), peers.assign(is_peer=True)])


def table(rows: pd.DataFrame, earlier: pd.DataFrame, question: str) -> pd.DataFrame:
    """In percent, with a line for each problem, over the splits that `rows` has."""
    today = rows.query("question == 'auroc' and method == 'default'")
    earlier = earlier.merge(today[_KEYS])
    releases, peers = (
        leads.means(earlier[earlier["is_peer"] == x], question) for x in (False, True)
    )
    ours = leads.means(today, question).loc["default"].dropna()
    found = releases.T.reindex(ours.index).assign(**{"Today": ours})
    found["Best peer"] = peers.max()
    found["Over the releases"] = ours - releases.max()
    found["Over the peer"] = ours - peers.max()
    return 100 * found


def text(rows: pd.DataFrame, earlier: pd.DataFrame) -> str:
    """A table for each question that the rows answer."""
    found = []
    for question in (x for x in QUESTIONS if rows[x].notna().any()):
        figures = table(rows, earlier, question)
        figures.loc["Mean"] = figures.mean()
        cells = figures.map(tables.number, digits=1)
        header = [f"AUROC, {question}", *cells]
        found.append(tables.markdown(header, [*cells.itertuples()]))
    return "\n\n".join(found) + "\n"
