"""One self-contained HTML page on what a detector stops, and at what cost."""

import base64
import html
import io
import string
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from pandas.api.types import is_numeric_dtype

from jaxuq import metrics
from jaxuq._detector.detector import Detector
from jaxuq._detector.scoring import LOWEST
from jaxuq._io.saved import Saved
from jaxuq._report import charts, opening
from jaxuq._report.groups import WRONG, Groups, by_group, stopped_by_softmax
from jaxuq._report.news import News

_WORST_CLASSES = 10
_LISTED = {
    "row": "Row",
    "id": "Id",
    "label": "Label",
    "prediction": "Prediction",
    "raw_score": "Raw score",
    "p_correct": "Probability right",
    "reason": "Verdict",
    "weakest_layer": "Weakest layer",
}


def _figure(title: str, figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=150)
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return f'<figure><h3>{title}</h3><img alt="{title}" src="{source}"></figure>'


def _html(table: pd.DataFrame) -> str:
    """The style sheet aligns the columns that are marked as text on the left."""
    marks = ["ids"] * ("Id" in table and not is_numeric_dtype(table["Id"]))
    for place, (_, x) in enumerate(table.items(), 1):
        if not (
            is_numeric_dtype(x)
            or x.dropna().astype(str).str.fullmatch(r"[\d.,]+%?").all()
        ):
            marks.append(f"text{place}")
    text = table.to_html(
        index=False, border=0, na_rep="", float_format="{:.4g}".format, classes=marks
    )
    return f'<div class="table">{text}</div>'


def _summary(groups: Groups) -> str:
    """Each group to stop, under the detector and under the softmax."""
    good = groups.reference
    if good is None or not groups.bad:
        return ""
    kept, lines = next(iter(groups.good)), []
    for name, bad in groups.bad.items():
        stopped = {"raw_score": 1 - bad["accepted"].mean()}
        if "softmax" in good:
            stopped["softmax"] = stopped_by_softmax(good, bad)
        for column, share in stopped.items():
            pair = good[column], bad[column]
            lines.append(
                {
                    "To stop": name,
                    "By": groups.link if column == "softmax" else "detector",
                    "Stopped": f"{share:.1%}",
                    "Stopped at 5% cost": f"{1 - metrics.fpr_at_tpr(*pair):.1%}",
                    "AUROC": f"{metrics.auroc(*pair):.3f}",
                }
            )
    return _html(pd.DataFrame(lines)) + (
        f'<p class="note">The cost is the share of the {kept} that is stopped. '
        "AUROC is the chance that one of them scores above a row to stop.</p>"
    )


def _news(news: News) -> str:
    if news.table.empty:
        return (
            "<h2>What is new</h2><p><strong>No cluster</strong> of new inputs was "
            "found. A small one, or one that is mixed in with the familiar rows, can "
            "be missed.</p>"
        )
    figures = "".join(_figure(*x) for x in news.figures)
    return (
        "<h2>What is new</h2><p>A cluster is a crowd of like rows that the held-out "
        "rows lack. Look at its typical rows. To stop it, run <code>jaxuq adapt</code> "
        "on these files, with its number in <code>--clusters</code>.</p>"
        f'{_html(news.table)}<div class="charts">{figures}</div>'
    )


def _worst_classes(rows: pd.DataFrame) -> pd.DataFrame:
    """True classes, by how many of their wrong answers were accepted."""
    wrong, accepted = ~rows["right"], rows["accepted"]
    counts = pd.DataFrame(
        {
            "Rows": 1,
            "Wrong": wrong,
            "Wrong and accepted": wrong & accepted,
            "Right but stopped": ~wrong & ~accepted,
        }
    )
    worst = counts.groupby(rows["label"].rename("Class")).sum()
    worst = worst[worst["Wrong"] > 0]
    worst = worst.nlargest(_WORST_CLASSES, ["Wrong and accepted", "Wrong"])
    mistaken = rows[wrong].groupby("label")["prediction"].agg(lambda p: p.mode()[0])
    return worst.assign(**{"Most often taken for": mistaken}).reset_index()


def _listed(rows: pd.DataFrame) -> pd.DataFrame:
    scored = rows["raw_score"] > LOWEST
    verdict = rows.get("reason", np.where(rows["accepted"], "accepted", "stopped"))
    rows = rows.assign(
        raw_score=rows["raw_score"].where(scored),
        reason=np.where(scored, verdict, "invalid"),
    )
    return rows[[name for name in _LISTED if name in rows]].rename(columns=_LISTED)


def _sections(groups: Groups, count: int) -> Iterator[str]:
    rows = groups.rows
    if "group" in rows:
        yield "<h2>By group</h2>" + _html(by_group(groups))
    if (wrong := groups.bad.get(WRONG)) is not None:
        if "label" in rows:
            yield "<h2>Worst classes</h2>" + _html(_worst_classes(groups.labelled))
        missed = wrong[wrong["accepted"]]
        shown = _listed(missed.nlargest(count, "raw_score")).drop(columns="Verdict")
        yield "<h2>Wrong answers that were accepted</h2>" + (
            f"<p>The {len(shown):,} most trusted of {len(missed):,}.</p>{_html(shown)}"
            if len(missed)
            else "<p>None.</p>"
        )
    yield (
        "<h2>Least trusted rows</h2><p>Look at these first. Rows count from 0. "
        "A row is invalid if it holds "
        "NaN or infinity, or if its predicted class had too few training rows.</p>"
        + _html(_listed(rows.nsmallest(count, "raw_score")))
    )


def _rule(detector: Detector) -> str:
    if detector._calibration is None:
        return "It is not calibrated, and accepts scores above 0.5."
    asked = detector._calibration.request.goal
    goal = ", ".join(f"{name}={value:g}" for name, value in asked.items())
    scope, rows = opening.scope(detector), detector._calibration.rows
    return f"Its threshold is set{scope} on {rows:,} held-out rows, with {goal}."


def _thresholds(detector: Detector, groups: Groups) -> np.ndarray:
    """On the raw score. Without calibration, the least that was accepted."""
    if detector.raw_threshold is not None:
        found = np.asarray(detector.raw_threshold, np.float64)
        return found[np.abs(found) < -LOWEST]
    rows = pd.concat(groups.every.values())
    return np.sort(rows["raw_score"][rows["accepted"]])[:1]


def _metadata(metadata: Mapping[str, str]) -> str:
    entries = "".join(
        f"<dt>{html.escape(key)}</dt><dd>{html.escape(value)}</dd>"
        for key, value in metadata.items()
    )
    return (
        f"<p>It was saved with this metadata.</p><dl>{entries}</dl>" if entries else ""
    )


def render(
    detector: Detector,
    groups: Groups,
    saved: Saved,
    count: int,
    metadata: Mapping[str, str],
    news: News | None = None,
) -> str:
    """The page for the file `saved`, with at most `count` rows in each list."""
    rows, (alerts, paragraphs, mix) = (
        groups.rows,
        opening.write(detector, groups, saved),
    )
    headline = f"{rows['accepted'].sum():,} of {len(rows):,} rows are accepted"
    held_out = None
    if detector._calibration and groups.labelled is None and not groups.changed:
        held_out = detector._calibration.thresholds.scores.scores
    drawn = charts.figures(groups, _thresholds(detector, groups), held_out, mix)
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return string.Template(template).substitute(
        name=html.escape(saved.path.name),
        headline="the model has changed" if groups.changed else headline,
        alerts="\n".join(f'<p class="alert">{text}</p>' for text in alerts),
        findings="\n".join(f"<p>{text}</p>" for text in paragraphs),
        summary=_summary(groups),
        news="" if news is None else _news(news),
        charts="\n".join(_figure(*chart) for chart in drawn),
        sections="\n".join(_sections(groups, count)),
        method=html.escape(str(detector.method)),
        layers=html.escape(", ".join(detector.layers) or "the logits"),
        rule=html.escape(_rule(detector)),
        metadata=_metadata(metadata),
    )
