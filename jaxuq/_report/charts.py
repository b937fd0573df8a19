"""The charts of the HTML report. Each is its own image, so that a page can reflow."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter
from scipy import special

from jaxuq import metrics
from jaxuq._core.types import Array
from jaxuq._detector.scoring import LOWEST
from jaxuq._report.groups import NOVEL, RIGHT, UNLABELLED, WRONG, Groups

_HELD_OUT = "held-out rows"
_COLOURS = {UNLABELLED: "#009E73", RIGHT: "#009E73", WRONG: "#D55E00", NOVEL: "#0072B2"}
_COLOURS[_HELD_OUT] = "#C8C8C8"
_MOST_CLASSES, _LONGEST_NAME = 12, 20
_BINS = 10
_FEWEST_IN_A_BIN = 5


def _axes(xlabel: str, ylabel: str) -> Axes:
    axes = Figure((4.6, 3.8), layout="constrained").subplots()
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def with_legend(axes: Axes, *more: Line2D) -> Figure:
    figure = axes.figure
    assert isinstance(figure, Figure)
    handles = [*axes.get_legend_handles_labels()[0], *more]
    figure.legend(handles=handles, loc="outside upper center", ncols=2, frameon=False)
    return figure


def _keys(groups: Groups) -> list[Line2D]:
    keys = [Line2D([], [], color="black", label="threshold", marker="o", linestyle="")]
    softmax = Line2D([], [], color="grey", linestyle="--", label=groups.link)
    return keys + [softmax] * ("softmax" in groups.rows)


def _edges(scores: dict[str, np.ndarray], thresholds: np.ndarray) -> np.ndarray:
    """Bins that leave out each group's far tails, and never straddle the threshold.

    The end bins lie beyond all thresholds, so the tails in them stay on their side.
    """
    scored = (x[x > LOWEST] for x in scores.values())
    ends = [np.percentile(x, [5, 99]) for x in scored if len(x)]
    edges = np.histogram_bin_edges(np.concatenate([*ends, thresholds]), 38)
    width = edges[1] - edges[0]
    if not len(thresholds):
        return edges
    first, last = (edges[[0, -1]] - thresholds.min()) // width
    edges = thresholds.min() + width * np.arange(first - 1, last + 3)
    return np.union1d(edges, thresholds.max())


def _mark(axes: Axes, thresholds: np.ndarray) -> None:
    if len(thresholds):
        label = "threshold" if len(thresholds) == 1 else "class thresholds"
        lines = axes.vlines(thresholds, 0, 1, transform=axes.get_xaxis_transform())
        lines.set(color="k", linestyle=":", alpha=len(thresholds) ** -0.3, label=label)


def _histograms(scores: dict[str, np.ndarray], thresholds: np.ndarray) -> Figure:
    axes = _axes("Raw score (the end bins hold the tails)", "Share of the group")
    edges = _edges(scores, thresholds)
    for name, raw in scores.items():
        shares = np.histogram(raw.clip(edges[0], edges[-1]), edges)[0] / len(raw)
        colour, fill = _COLOURS[name], name == _HELD_OUT
        axes.stairs(shares, edges, fill=fill, color=colour, lw=1.6, label=name)
    _mark(axes, thresholds)
    return with_legend(axes)


def _class_mix(mix: pd.DataFrame) -> Figure:
    """Of many classes, it shows those whose share moved most."""
    moved = (mix["rows"] - mix["held_out"]).abs().nlargest(_MOST_CLASSES)
    some = f" (the {len(moved)} that moved most)" * (len(moved) < len(mix))
    axes, mix = (
        _axes(f"Predicted class{some}", "Share"),
        mix[mix.index.isin(moved.index)],
    )
    places, names = np.arange(len(mix)), mix.index.astype(str).str[:_LONGEST_NAME]
    axes.bar(places, mix["held_out"], color=_COLOURS[_HELD_OUT], label=_HELD_OUT)
    axes.bar(places, mix["rows"], 0.4, color=_COLOURS[UNLABELLED], label=UNLABELLED)
    tilt, side = (40, "right") if names.str.len().max() > 3 else (0, "center")
    axes.set_xticks(places, names, parse_math=False, rotation=tilt, ha=side)
    return with_legend(axes)


def _acceptance(scores: dict[str, np.ndarray], thresholds: np.ndarray) -> Figure:
    axes = _axes("Threshold on the raw score", "Share accepted")
    edges = _edges(scores, thresholds)
    grid = np.linspace(edges[0], edges[-1], 200)
    for name, raw in scores.items():
        below = np.searchsorted(np.sort(raw), grid) / len(raw)
        axes.plot(grid, 1 - below, color=_COLOURS[name], label=name)
    _mark(axes, thresholds)
    return with_legend(axes)


def _roc(groups: Groups) -> Figure:
    ((good_name, good),) = groups.good.items()
    axes = _axes("Accepted, of those to stop", f"Accepted, of the {good_name}")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    for name, bad in groups.bad.items():
        colour = _COLOURS[name]
        axes.plot(
            *metrics.roc(good["raw_score"], bad["raw_score"]), color=colour, label=name
        )
        if "softmax" in good:
            curve = metrics.roc(good["softmax"], bad["softmax"])
            axes.plot(*curve, "--", color=colour, linewidth=1)
        axes.plot(bad["accepted"].mean(), good["accepted"].mean(), "ko", zorder=3)
    return with_legend(axes, *_keys(groups))


def _risk_coverage(rows: pd.DataFrame, groups: Groups) -> Figure:
    axes = _axes("Share accepted", "Error rate among them")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    curve = metrics.risk_coverage(rows["raw_score"], rows["right"])
    axes.plot(*curve, color=_COLOURS[WRONG], label="detector")
    if "softmax" in rows:
        curve = metrics.risk_coverage(rows["softmax"], rows["right"])
        axes.plot(*curve, "--", color="grey", linewidth=1)
    accepted = rows[rows["accepted"]]
    axes.plot(len(accepted) / len(rows), 1 - accepted["right"].mean(), "ko", zorder=3)
    return with_legend(axes, *_keys(groups))


def _reliability(rows: pd.DataFrame, groups: Groups) -> Figure:
    axes = _axes("Stated probability of being right", "Share right")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.plot([0, 1], [0, 1], color="lightgrey", linewidth=1)
    stated = {}
    if "p_correct" in rows:
        stated["detector"] = rows["p_correct"], "o-", _COLOURS[WRONG]
    if "softmax" in rows:
        stated[groups.link] = special.expit(rows["softmax"]), ".--", "grey"
    for name, (p, style, colour) in stated.items():
        bins = rows.assign(p=p).groupby(np.minimum(p * _BINS // 1, _BINS - 1))
        means = bins[["p", "right"]].mean()[bins.size() >= _FEWEST_IN_A_BIN]
        label = f"{name}, ECE {metrics.calibration_error(p, rows['right']):.3f}"
        axes.plot(means["p"], means["right"], style, color=colour, label=label)
    return with_legend(axes)


def cluster(
    distances: np.ndarray,
    familiarity: np.ndarray,
    is_traffic: np.ndarray,
    inside: np.ndarray,
) -> Figure:
    """The rows around a cluster's centre, with the held-out ones on top."""
    axes = _axes("Distance from the cluster's centre", "Familiarity, as a percentile")
    near = inside | (distances <= np.quantile(distances, 0.95))
    for name, rows, colour in (
        ("other rows", near & is_traffic & ~inside, _COLOURS[_HELD_OUT]),
        ("the cluster", inside, _COLOURS[NOVEL]),
        (_HELD_OUT, near & ~is_traffic, "black"),
    ):
        size = 4 if name == _HELD_OUT else 14
        axes.scatter(distances[rows], familiarity[rows], size, colour, lw=0, label=name)
    return with_legend(axes)


def figures(
    groups: Groups,
    thresholds: np.ndarray,
    held_out: Array | None,
    mix: pd.DataFrame | None,
) -> Iterator[tuple[str, Figure]]:
    """Each chart that these groups allow, with its title.

    They are drawn over any `held_out` raw scores. `mix` has each class's share of the
    `rows`, and of those `held_out`.
    """
    scores = {} if held_out is None else {_HELD_OUT: np.asarray(held_out, float)}
    scores |= {name: x["raw_score"].to_numpy(float) for name, x in groups.every.items()}
    if groups.good and groups.bad:
        yield "ROC curve", _roc(groups)
    if WRONG in groups.bad:
        yield "Risk and coverage", _risk_coverage(groups.labelled, groups)
    yield "Scores", _histograms(scores, thresholds)
    if mix is not None:
        yield "Mix of answers", _class_mix(mix)
    yield "Acceptance by threshold", _acceptance(scores, thresholds)
    if groups.labelled is not None and {"p_correct", "softmax"} & set(groups.rows):
        yield "Reliability diagram", _reliability(groups.labelled, groups)
