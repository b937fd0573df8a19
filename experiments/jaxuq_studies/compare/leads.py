"""Tables of AUROCs, of the default's lead over its peers, and of junk let through."""

import itertools

import pandas as pd

from jaxuq_studies.compare import resume
from jaxuq_studies.compare.questions import brier, labels, rare, shift, traffic
from jaxuq_studies.compare.questions.ranking import QUESTIONS, UNLABELLED
from jaxuq_studies.holdout.detectors import OURS
from jaxuq_studies.reporting import tables

_JUNK = {
    "Accepted": ("default", "accepted"),
    "`NOVEL`": ("default", "novel"),
    "`p_correct`": ("default", "p_correct"),
    "Above chance": ("default", "excess"),
    "Sets of one class": ("default", "one_class"),
    "neighbors: accepted": ("neighbors", "accepted"),
    "softmax: accepted": ("softmax", "accepted"),
    "softmax: above chance": ("softmax", "excess"),
}


def means(rows: pd.DataFrame, column: str, by: str = "method") -> pd.DataFrame:
    """A method in each row and a problem in each column, as means over the splits."""
    found = rows.pivot_table(column, by, "problem", sort=False)
    return found.reindex(columns=rows["problem"].unique())


def peers(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[~rows["method"].map(resume.method_of).isin(OURS)]


def lead(rows: pd.DataFrame, question: str, method: str) -> pd.Series:
    """For each problem, the points of AUROC by which `method` is above every peer."""
    ours = means(rows, question).loc[method]
    return 100 * (ours - means(peers(rows), question).max()).reindex(ours.index)


def single_peer(rows: pd.DataFrame, question: str) -> pd.Series:
    """Each problem's AUROC for the peer with the best mean, which names the series.

    A peer that lacks a problem is passed over, unless all do.
    """
    aurocs = means(peers(rows), question)
    counts = aurocs.count(axis=1)
    return aurocs.loc[aurocs[counts == counts.max()].mean(axis=1).idxmax()]


def single_lead(rows: pd.DataFrame, question: str, method: str) -> pd.Series:
    """As `lead`, but over one peer for all problems, as a user would have."""
    peer = single_peer(rows, question)
    return (100 * (means(rows, question).loc[method] - peer)).rename(peer.name)


def summary(rows: pd.DataFrame) -> str:
    """Means over the problems, with the lead on the worst problem in brackets."""
    body = []
    for method, question in _contests(rows):
        single = single_lead(rows, question, method)
        leads = single, lead(rows, question, method)
        ours = 100 * means(rows, question).loc[method].mean()
        cells = (f"{x.mean():+.1f} ({x.min():+.1f})" for x in leads)
        body.append(
            [f"{method}, {question}", f"{ours:.1f}", f"`{single.name}`", *cells]
        )
    header = ["Mean (worst)", "AUROC", "Best single peer", "Lead over it"]
    return tables.markdown([*header, "Lead over each problem's best"], body)


def _contests(rows: pd.DataFrame) -> list[tuple[str, str]]:
    """Each form of the default that has rows, with each question that peers have."""
    ours = [x for x in ("default", UNLABELLED) if x in rows["method"].to_numpy()]
    asked = [x for x in QUESTIONS if peers(rows)[x].notna().any()]
    return list(itertools.product(ours, asked))


def _aurocs(rows: pd.DataFrame, question: str) -> str:
    """The best of a problem is bold."""
    aurocs = (100 * means(rows, question)).round(1)
    cells = aurocs.map(tables.number, digits=1)
    cells = cells.mask(aurocs == aurocs.max(), "**" + cells + "**")
    return tables.markdown([f"AUROC, {question}", *cells], [*cells.itertuples()])


def _leads(title: str, found: dict[str, pd.Series]) -> str:
    leads = pd.DataFrame(found).T
    cells = leads.assign(Mean=leads.mean(axis=1), Worst=leads.min(axis=1))
    cells = cells.map("{:+.2f}".format).mask(cells.isna(), "-")
    return tables.markdown([title, *cells], [*cells.itertuples()])


def _few_rows(rows: pd.DataFrame) -> list[str]:
    rows = rows.assign(
        lead=100 * (rows["errors"] - rows["softmax_errors"]),
        method=rows["method"] + ", " + rows["case"],
    )
    found = {str(name): x for name, x in means(rows, "lead").iterrows()}
    return [_leads("Lead over the softmax at errors", found)]


def _junk(rows: pd.DataFrame) -> list[str]:
    """In percent. The worst is that of one problem and kind, over its splits."""
    rows = rows.assign(excess=rows.get("p_correct", float("nan")) - rows["chance"])
    found, columns = [], {}
    for title, (method, column) in _JUNK.items():
        if (own := rows[rows["method"] == method]).empty:
            continue
        shares = 100 * means(own, column, "case")
        if title == "Accepted":
            cells = shares.map(tables.number, digits=1)
            header = ["Junk that the default accepts", *cells]
            found.append(tables.markdown(header, [*cells.itertuples()]))
        worst = pd.Series.min if column == "novel" else pd.Series.max
        kinds = [*shares.iterrows(), ("all", pd.Series(shares.to_numpy().ravel()))]
        columns[title] = {k: f"{x.mean():.1f} ({worst(x):.1f})" for k, x in kinds}
    cells = pd.DataFrame(columns).fillna("-")
    header = ["Junk: mean (worst)", *cells]
    return [tables.markdown(header, [*cells.itertuples()]), *found]


def _calibration(rows: pd.DataFrame) -> str:
    errors, floors = (
        means(rows, column).map(tables.number)
        for column in ("calibration_error", "noise_floor")
    )
    cells = errors + " (" + floors + ")"
    header = ["Calibration error (noise floor)", *cells]
    return tables.markdown(header, [*cells.itertuples()])


def _ranking(rows: pd.DataFrame) -> list[str]:
    found, contests = [], _contests(rows)
    if contests:
        leads = {f"{m}, {x}": lead(rows, x, m) for m, x in contests}
        found.append(_leads("Lead over the best peer", leads))
    if contests and rows["problem"].nunique() > 1:
        leads = {f"{m}, {x}": single_lead(rows, x, m) for m, x in contests}
        found = [summary(rows), *found, _leads("Lead over the best single peer", leads)]
    found += [_aurocs(rows, x) for x in QUESTIONS if rows[x].notna().any()]
    accuracy = means(rows, "accuracy").mean().map(tables.number)
    found.append(tables.markdown(["Model", *accuracy.index], [["Accuracy", *accuracy]]))
    if "calibration_error" in rows:
        found.append(_calibration(rows))
    return found


def text(rows: pd.DataFrame) -> str:
    """Every table that the rows are enough for."""
    makers = {
        "auroc": _ranking,
        "junk": _junk,
        "few_rows": _few_rows,
        "shift": shift.text,
        "rare": rare.text,
        "brier": brier.text,
        "traffic": traffic.text,
        "marked": labels.marked_text,
        "worth": labels.worth_text,
    }
    asked = [x for x in makers if (rows["question"] == x).any()]
    found = (table for x in asked for table in makers[x](rows[rows["question"] == x]))
    return "\n\n".join(found) + "\n"


def savings(rows: pd.DataFrame, column: str) -> pd.Series:
    """The share by which the default's label sets are below each problem's smallest."""
    sizes = means(rows, column)
    return 1 - sizes.loc["default"] / sizes.drop("default").min()


def label_sets(rows: pd.DataFrame) -> str:
    """The rows of `benchmarks/label_sets.py`, at the asked and the reached coverage."""
    asked, matched = (
        means(rows, column).map(tables.number, digits=2)
        for column in ("size", "matched_size")
    )
    asked += " (" + means(rows, "coverage").map(tables.number) + ")"
    found = []
    for title, cells, column in (
        ("Size at a test coverage of 0.99", matched, "matched_size"),
        ("Size (coverage) when asked for 0.99", asked, "size"),
    ):
        saved = savings(rows, column)
        last = [f"Saving, {saved.mean():.0%} on average", *(f"{x:.0%}" for x in saved)]
        found.append(tables.markdown([title, *cells], [*cells.itertuples(), last]))
    return "\n\n".join(found) + "\n"
