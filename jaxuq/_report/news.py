"""What is new in some files of traffic: their clusters, each followed through all."""

import dataclasses
import string
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from pandas.api.types import is_float_dtype

from jaxuq._core.sharding import to_host
from jaxuq._detector import path, scoring
from jaxuq._detector.detector import Detector
from jaxuq._detector.identity import model_changed
from jaxuq._io.saved import Saved, errors_in
from jaxuq._report import charts, examples, table
from jaxuq._traffic.clusters import FALSE_ALARM, Cluster, found_in
from jaxuq._traffic.membership import EDGE
from jaxuq._traffic.survey import FEWEST_TRAFFIC, Survey, surveyed

_MOST_DRAWN, _MOST_PREDICTIONS, _EXAMPLES = 4, 3, 5
_LEAST_FALSE_ALARM = 0.001


class Found(NamedTuple):
    """A cluster, as it was in the first file that showed it.

    Attributes:
      name: Its number in a lone file, as `jaxuq adapt --clusters` takes it. Among
        several files it is a letter, since `adapt` would search those as one.
      file: The place of that file among all.
      cluster: What `discover` gave.
      least: The least membership among its rows, which any other must reach.
      taken_for: The guard's commonest answers for its rows.
      examples: Its most typical rows.
      figure: Its rows among the others, for the first few clusters.
    """

    name: str
    file: int
    cluster: Cluster
    least: float
    taken_for: str
    examples: list[examples.Example]
    figure: Figure | None


def _taken_for(answers: np.ndarray) -> str:
    """The commonest answers, or the range that most numbers lie in."""
    if is_float_dtype(predictions := pd.Series(answers)):
        return "{:.3g} to {:.3g}".format(*predictions.quantile([0.1, 0.9]))
    shares = predictions.value_counts(normalize=True)[:_MOST_PREDICTIONS]
    return ", ".join(
        f"{name}\N{NO-BREAK SPACE}({share:.0%})" for name, share in shares.items()
    )


def _picture(survey: Survey, cluster: Cluster) -> Figure:
    pool, inside = survey.pool, np.isin(survey.rows, cluster.rows)
    distances = np.linalg.norm(pool.points - pool.points[inside].mean(0), axis=1)
    return charts.cluster(distances, pool.familiarity(), pool.is_traffic, inside)


def _memberships(
    detector: Detector, rows: Saved, clusters: list[Cluster]
) -> np.ndarray:
    """`[clusters, rows]`, with 0 for a row that cannot be scored."""
    if not clusters:
        return np.zeros((0, len(rows.activations)))
    with errors_in(rows.path):
        points, valid = path.run(scoring.embedded, detector, rows.activations)
    values = [x._adaptation.memberships[0].of(to_host(points)) for x in clusters]
    return np.where(to_host(valid), values, 0)


def members(
    detector: Detector, rows: Saved, file: int, known: list[Found]
) -> np.ndarray:
    """The cluster of each row of that `file`, as a place among the `known`, or -1.

    A row in two belongs to the later one, as one of a new topic with an old footer.
    """
    places = np.full(len(rows.activations), -1)
    clusters = [found.cluster for found in known]
    for place, values in enumerate(_memberships(detector, rows, clusters)):
        places[values >= known[place].least] = place
    for place, found in enumerate(known):
        if found.file == file:
            places[found.cluster.rows] = place
    return places


def search(
    detector: Detector, files: Iterable[Saved], count: int, held_out: Saved
) -> list[Found]:
    """Searches each of so many `files`, without the rows of the clusters found so far.

    So a new cluster is not diluted by earlier weeks, nor joined to an old one. The
    files share the chance of a false alarm.
    """
    known: list[Found] = []
    false_alarm = max(FALSE_ALARM / count, _LEAST_FALSE_ALARM)
    names = string.ascii_uppercase if count > 1 else range(1, 27)
    for file, rows in enumerate(files):
        evaluation = table.evaluated(detector, rows)
        earlier = _memberships(detector, rows, [found.cluster for found in known])
        left = evaluation.valid & (earlier < EDGE).all(0)
        is_small = count > 1 and left.sum() < FEWEST_TRAFFIC
        if is_small or model_changed(detector, rows.activations):
            continue
        traffic = dataclasses.replace(rows.activations, mask=left)
        with (
            errors_in(f"{rows.path} beside {held_out.path}"),
            surveyed(detector, traffic, held_out.activations) as survey,
        ):
            clusters = found_in(detector, survey, false_alarm)
        new = names[len(known) :], clusters, _memberships(detector, rows, clusters)
        for name, cluster, values in zip(*new, strict=False):
            least = float(values[cluster.rows].min())
            answers = evaluation.verdict.prediction[cluster.rows]
            shown = [*table.tabulated(detector, rows, "", answers).values()]
            taken_for = "; ".join(map(_taken_for, shown[:_MOST_PREDICTIONS]))
            typical = [examples.of(rows, row) for row in cluster.examples[:_EXAMPLES]]
            figure = _picture(survey, cluster) if len(known) < _MOST_DRAWN else None
            known.append(
                Found(str(name), file, cluster, least, taken_for, typical, figure)
            )
    return known
