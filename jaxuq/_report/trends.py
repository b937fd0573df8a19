"""The charts of a report's history, with a point for each week."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from jaxuq._report import charts

_MOST_TICKS, _LONGEST_NAME, _MOST_CLUSTERS = 8, 14, 6
_BLUE, _RED = "#0072B2", "#D55E00"
_COLOURS = {"harmful": _RED, "harmless": "#009E73", None: "grey"}
_MARKERS = "osD^vP"


def _axes(summary: Mapping[str, Any]) -> Axes:
    names = [week["name"][-_LONGEST_NAME:] for week in summary["weeks"]]
    axes = Figure((3.7, 2.5), layout="constrained").subplots()
    places = range(len(names))[:: -int(np.ceil(len(names) / _MOST_TICKS))]
    labels = [names[place] for place in places]
    axes.set_xticks(places, labels, parse_math=False, rotation=40, ha="right")
    axes.set_xlim(-0.4, len(names) - 0.6)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _finished(axes: Axes, goal: float | None = None) -> Figure:
    if goal is not None:
        axes.axhline(goal, color="black", linestyle=":", label="goal")
    axes.set_ylim(0, min(1.05 * axes.get_ylim()[1], 1.03))
    return charts.with_legend(axes)


def _accepted(summary: Mapping[str, Any]) -> Figure:
    axes, shares = _axes(summary), [x["share_accepted"] for x in summary["weeks"]]
    axes.plot(shares, "o-", color=_BLUE, label="accepted", clip_on=False)
    axes.set_ylim(0, 1)
    return _finished(axes, summary["goal"].get("keep"))


def _errors(summary: Mapping[str, Any]) -> Figure:
    axes, ends = _axes(summary), ("estimate", "low", "high")
    rates = [x["error"] or dict.fromkeys(ends, np.nan) for x in summary["weeks"]]
    estimates, lows, highs = ([rate[end] for rate in rates] for end in ends)
    axes.vlines(range(len(rates)), lows, highs, _RED, linewidth=5, alpha=0.3)
    axes.plot(estimates, "o", color=_RED, label="with its 90% range", clip_on=False)
    return _finished(axes, summary["error_goal"])


def _clusters(summary: Mapping[str, Any]) -> Figure:
    """Of many, it shows those that grew largest."""
    axes = _axes(summary)
    largest = sorted(summary["clusters"], key=lambda x: -max(x["shares"]))
    for cluster, marker in zip(largest[:_MOST_CLUSTERS], _MARKERS, strict=False):
        effect = cluster["effect"]
        label = ", ".join(filter(None, [cluster["name"], effect]))
        shares, colour = cluster["shares"], _COLOURS[effect]
        axes.plot(shares, marker=marker, color=colour, label=label, clip_on=False)
    return _finished(axes)


def figures(summary: Mapping[str, Any]) -> Iterator[tuple[str, Figure]]:
    """Each chart that a `summary` allows, with its title. One week allows none."""
    if len(summary["weeks"]) > 1:
        yield "Share of rows accepted", _accepted(summary)
        if summary["error"]:
            yield "Wrong among the accepted", _errors(summary)
        if summary["clusters"]:
            yield "Share of each cluster", _clusters(summary)
