"""One self-contained HTML page. Jinja2 escapes all that goes into its templates."""

import functools
import io
import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from pandas.api.types import is_numeric_dtype

from jaxuq._core.checks import abridged
from jaxuq._data import selection
from jaxuq._detector.identity import MODEL_CHANGED
from jaxuq._detector.scoring import LOWEST
from jaxuq._io.saved import Saved
from jaxuq._report import charts, examples, promise, table, trends
from jaxuq._report.groups import WRONG, Groups, by_group, worst, worst_classes
from jaxuq._report.history import History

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


def _png(figure: Figure) -> str:
    figure.savefig(png := io.BytesIO(), format="png", dpi=150)
    return examples.data_url(png)


def _cell(value: Any) -> str:
    if pd.isna(value):
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _marks(frame: pd.DataFrame) -> Iterator[str]:
    """The style sheet aligns the columns that are marked as text on the left."""
    if "Id" in frame and not is_numeric_dtype(frame["Id"]):
        yield "ids"
    for place, (_, x) in enumerate(frame.items(), 1):
        is_figure = x.dropna().astype(str).str.fullmatch(r"[\d.,]+%?").all()
        if not (is_numeric_dtype(x) or is_figure):
            yield f"text{place}"


def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxuq._report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": lambda share, digits=1: f"{share:.{digits}%}",
        "thousands": "{:,}".format,
        "quoted": "“{}”".format,
        "abridged": abridged,
        "png": _png,
        "cell": _cell,
        "marks": _marks,
    }
    return environment


def _listed(rows: pd.DataFrame) -> pd.DataFrame:
    if "raw_score" in rows:
        scored = rows["raw_score"] > LOWEST
        verdict = rows.get("reason", np.where(rows["accepted"], "accepted", "stopped"))
        rows = rows.assign(
            raw_score=rows["raw_score"].where(scored),
            reason=np.where(scored, verdict, "invalid"),
        )
    return rows[[name for name in _LISTED if name in rows]].rename(columns=_LISTED)


def _missed(history: History, groups: Groups) -> pd.DataFrame | None:
    """The last week's wrong answers that were accepted, the most trusted first."""
    if (wrong := groups.bad.get(WRONG)) is not None:
        rows = wrong[wrong["accepted"]].sort_values("raw_score", ascending=False)
        return _listed(rows).drop(columns="Verdict")
    if (rows := history.weeks[-1].audited).empty:
        return None
    rows = rows[~rows["right"]].sort_values("surplus", ascending=False)
    return _listed(rows.join(groups.rows.filter(["row", "id"])))


def _thresholds(history: History, groups: Groups) -> np.ndarray:
    """On the raw score. Without calibration, the least that was accepted."""
    if history.is_updated:  # Its verdicts also go by `p_correct`.
        return np.zeros(0)
    if history.detector.raw_threshold is not None:
        found = np.asarray(history.detector.raw_threshold, np.float64)
        return found[np.abs(found) < -LOWEST]
    rows = pd.concat(groups.every.values())
    return np.sort(rows["raw_score"][rows["accepted"]])[:1]


def _charts(history: History, groups: Groups) -> Iterator[tuple[str, Figure]]:
    calibration, outlook = history.detector._calibration, history.weeks[-1].outlook
    held_out = mix = None
    if calibration and groups.labelled is None and not groups.changed:
        held_out, mix = calibration.thresholds.scores.scores, outlook and outlook.mix
    return charts.figures(groups, _thresholds(history, groups), held_out, mix)


def _bias(groups: Groups) -> str:
    """Which way the scores of the labelled rows lean, if they plainly do."""
    if groups.labelled is None:
        return ""
    rows = groups.rows
    labelled = rows.index.isin(groups.labelled.index)
    return selection.bias(rows["raw_score"].to_numpy(), labelled, np.zeros(len(rows)))


def render(
    summary: Mapping[str, Any],
    history: History,
    groups: Groups,
    saved: Saved,
    count: int,
    metadata: Mapping[str, str],
) -> str:
    """The page of a `summary`. Its lists have `count` of the last file's rows."""
    detector, rows = history.detector, groups.rows
    spans = itertools.groupby(summary["changes"], operator.itemgetter("first", "last"))
    has_classes = WRONG in groups.bad and "label" in rows
    return (
        _templates()
        .get_template("page.html")
        .render(
            summary,
            history=history,
            last=history.weeks[-1],
            calibration=detector._calibration,
            has_intervals=table.has_intervals(detector),
            amends=detector._amends,
            guarantee=promise.guarantee(history),
            scope=promise.scope(detector) if detector._calibration else "",
            model_changed=MODEL_CHANGED,
            spans=[(when, [*events]) for when, events in spans],
            trends=[*trends.figures(summary)],
            groups=groups,
            bias=_bias(groups),
            worst=[*worst(groups)],
            charts=_charts(history, groups),
            by_group=by_group(groups) if "group" in rows else None,
            worst_classes=worst_classes(groups.labelled) if has_classes else None,
            missed=_missed(history, groups),
            least_trusted=_listed(rows.nsmallest(count, "raw_score")),
            count=count,
            has_inputs=saved.texts is not None or saved.images is not None,
            example=functools.partial(examples.of, saved),
            metadata=metadata,
        )
    )
