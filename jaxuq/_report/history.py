"""The figures of each file of traffic, here called a *week*, and of each cluster."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from jaxuq._core.types import InputError
from jaxuq._data import selection
from jaxuq._detector import accuracy
from jaxuq._detector.detector import Detector
from jaxuq._detector.identity import model_changed
from jaxuq._io.saved import Saved
from jaxuq._io.sheets import Sheet
from jaxuq._numerics import weighted
from jaxuq._report import labels, news, table
from jaxuq._report.labels import Rate

_TOLERANCE = 0.1  # A harmless cluster's error rate is at most this far above the usual.
_WIDEST_DOUBT = 0.25  # And its range ends at most this far above that.
_DEVIATIONS = 2  # Of the held-out rows' error rate, that are put down to chance
_FEWEST_USUAL = 10


class Outlook(NamedTuple):
    """A week against the held-out rows, with no use of its labels.

    Attributes:
      changes: By the name of the test that found each.
      estimate: Of the accuracy, if the held-out rows had labels.
      mix: Each class's share of the `rows` and of those `held_out`, by its name.
    """

    changes: dict[str, accuracy.Change]
    estimate: accuracy.AccuracyEstimate | None
    mix: pd.DataFrame | None


class Week(NamedTuple):
    """With a `sheet`, the verdicts are those of the detector that picked its rows.

    Attributes:
      path: Its file.
      rows: How many it has.
      accepted: How many of those were.
      unknown_groups: How many rows have each group that the held-out rows lacked.
      labelled: As `labels` gives them, with each row's `cluster` and any `group`.
      is_biased: Whether the accepted rows that have a label are no random sample.
      sheet: Where its labels came from, if not from the file.
      is_pending: Whether the detector has yet to learn from that.
      model_changed: Whether its rows come from another model than the detector's.
      outlook: None for another model, or without a profile of the held-out rows.
      members: How many rows each cluster has.
      passing: How many of those this detector accepts.
    """

    path: Path
    rows: int
    accepted: int
    unknown_groups: pd.Series
    labelled: pd.DataFrame
    is_biased: bool
    sheet: Path | None
    is_pending: bool
    model_changed: bool
    outlook: Outlook | None
    members: np.ndarray
    passing: np.ndarray

    @property
    def audited(self) -> pd.DataFrame:
        """The labelled rows that show how the accepted answers fare."""
        return self.labelled[self.labelled["accepted"] & (not self.is_biased)]

    @property
    def error(self) -> Rate | None:
        """Among the accepted answers."""
        return labels.errors(self.audited, whole=True)

    def among_all(self, event: pd.Series) -> Rate | None:
        """Its rate among all rows, if the labels stand for all."""
        is_whole = np.isclose(self.labelled["weight"].sum(), self.rows)
        return (
            labels.rate(self.labelled, event)
            if is_whole and not self.is_biased
            else None
        )

    @property
    def accuracy(self) -> Rate | None:
        return self.among_all(self.labelled["right"])

    @property
    def other(self) -> Rate | None:
        """The share of rows that are of no known class."""
        return self.among_all(self.labelled["other"])


def _outlook(detector: Detector, saved: Saved) -> Outlook | None:
    calibration = detector._calibration
    if not (calibration and (held_out := calibration.profile)):
        return None
    traffic, estimate, mix = accuracy.tally(detector, saved.activations), None, None
    if held_out.accuracy is not None:
        estimate = accuracy.estimate(calibration, traffic)
    if held_out.classes is not None:
        counts = {"rows": traffic.counts["classes"], "held_out": held_out.classes}
        shares = {name: np.asarray(x / x.sum()) for name, x in counts.items()}
        mix = pd.DataFrame(shares, detector.method.output.class_names(saved.names))
    return Outlook(accuracy.changes(held_out, traffic), estimate, mix)


def week(
    detector: Detector,
    saved: Saved,
    sheet: Sheet | None,
    place: int,
    clusters: list[news.Found],
) -> Week:
    """Of the file at this `place` among all."""
    if not (rows := len(saved.activations)):
        raise InputError(f"{saved.path} has no rows, so there is nothing to report.")
    found = table.evaluated(detector, saved)
    accepted, is_biased = np.asarray(found.verdict.accepted), False
    if sheet:
        labelled = labels.on_sheet(detector, saved, sheet)
    else:
        labelled = labels.in_file(detector, saved, found.verdict)
        has_label = np.isin(np.flatnonzero(accepted), labelled.index)
        scores = np.asarray(found.scores.raw)[accepted]
        is_biased = bool(selection.bias(scores, has_label, np.zeros(len(scores))))
    changed = model_changed(detector, saved.activations)
    members = news.members(detector, saved, place, [] if changed else clusters)
    labelled = labelled.assign(cluster=members[labelled.index.to_numpy(int)])
    unknown = np.zeros(0, str)
    if (groups := table.groups_of(detector, saved)) is not None:
        labelled = labelled.assign(group=groups[labelled.index.to_numpy(int)])
        unknown = groups[table.in_unknown_group(detector, saved)]
    return Week(
        saved.path,
        rows,
        int(sheet.review._contents.counts[1] if sheet else accepted.sum()),
        pd.Series(unknown).value_counts(),
        labelled,
        is_biased,
        sheet.path if sheet else None,
        bool(sheet and labels.is_pending(detector, sheet)),
        changed,
        None if changed else _outlook(detector, saved),
        np.bincount(members + 1, None, len(clusters) + 1)[1:],
        np.bincount(members[accepted] + 1, None, len(clusters) + 1)[1:],
    )


class Course(NamedTuple):
    """A cluster through the weeks.

    Attributes:
      found: As it first was.
      shares: Of each week's rows.
      span: The first and the last week with a third of the share it was found at.
      accepted: The share of its rows in that last week that this detector accepts.
      error: Of the answers for its labelled rows.
      other: The share of those that are of no known class.
      effect: What the labels show it to be, if they do.
    """

    found: news.Found
    shares: np.ndarray
    span: tuple[int, int]
    accepted: float
    error: Rate | None
    other: Rate | None
    effect: Literal["harmless", "harmful"] | None


def _effect(
    error: Rate | None, usual: float | None
) -> Literal["harmless", "harmful"] | None:
    if error is None or usual is None:
        return None
    if error.estimate > usual + _TOLERANCE:
        return "harmful" if error.low > usual + _TOLERANCE else None
    return "harmless" if error.high < usual + _TOLERANCE + _WIDEST_DOUBT else None


def _by_usual_sizes(rows: pd.DataFrame) -> pd.DataFrame:
    """A regressor's, each right if its error is usual for the rows outside clusters.

    Its own interval may hold any target, since it widens for a novel row. The usual
    errors are weighted, since a sheet has far more than its share of rejected rows.
    """
    limits = {
        output: float(
            weighted.quantile(
                x["size"].to_numpy(), table.COVERAGE, x["weight"].to_numpy()
            )
        )
        for output, x in rows[rows["cluster"] < 0].groupby("output")
        if len(x) >= _FEWEST_USUAL
    }
    rows = rows[rows["output"].isin(limits)]
    return rows.assign(right=rows["size"] <= rows["output"].map(limits))


class History(NamedTuple):
    """All that a report says of its files, and where those are.

    Attributes:
      clusters: None unless they were searched for, beside the rows `held_out`.
    """

    detector: Detector
    path: Path
    held_out: Path | None
    weeks: list[Week]
    clusters: list[news.Found] | None

    @property
    def names(self) -> list[str]:
        """Of the weeks: as little of each path as tells them apart."""
        stems = [x.path.stem for x in self.weeks]
        return (
            stems if len({*stems}) == len(stems) else [str(x.path) for x in self.weeks]
        )

    @property
    def is_updated(self) -> bool:
        calibration = self.detector._calibration
        return calibration is not None and calibration.is_updated

    @property
    def goal(self) -> dict[str, float]:
        calibration = self.detector._calibration
        return calibration.request.goal if calibration else {}

    @property
    def error_goal(self) -> float | None:
        """`max_error`, or the share of targets that intervals may miss."""
        if table.has_intervals(self.detector):
            return round(1 - table.COVERAGE, 9)
        return self.goal.get("max_error")

    @property
    def error(self) -> Rate | None:
        """Among the accepted answers of all the weeks that have labels."""
        return labels.errors(pd.concat([x.audited for x in self.weeks]), whole=True)

    @property
    def usual_error(self) -> float | None:
        """Of all answers: on the held-out rows, or else outside the clusters."""
        if table.has_intervals(self.detector):
            return self.error_goal
        profile = self.detector._calibration and self.detector._calibration.profile
        if profile and profile.accuracy is not None:
            return 1 - float(profile.accuracy[0])
        rows = pd.concat([x.labelled for x in self.weeks])
        found = labels.errors(rows[rows["cluster"] < 0])
        return None if found is None else found.estimate

    def has_fallen(self, week: Week) -> bool:
        """Whether its labels show more wrong answers than held-out rows can explain."""
        calibration, usual = self.detector._calibration, self.usual_error
        if not (calibration and (now := week.accuracy)) or usual is None:
            return False
        doubt = _DEVIATIONS * np.sqrt(usual * (1 - usual) / calibration.rows)
        return bool(1 - now.high > usual + doubt)

    def course(self, place: int) -> Course:
        """Of one of the `clusters`."""
        assert self.clusters
        found, rows = self.clusters[place], pd.concat([x.labelled for x in self.weeks])
        rows = _by_usual_sizes(rows) if "size" in rows else rows
        rows = rows[rows["cluster"] == place]
        shares = np.array([x.members[place] / x.rows for x in self.weeks])
        present = np.flatnonzero(shares >= shares[found.file] / 3).tolist()
        last, error = self.weeks[present[-1]], labels.errors(rows)
        return Course(
            found,
            shares,
            (present[0], present[-1]),
            last.passing[place] / last.members[place],
            error,
            labels.rate(rows, rows["other"]),
            _effect(error, self.usual_error),
        )

    @property
    def courses(self) -> list[Course]:
        return [self.course(place) for place in range(len(self.clusters or ()))]
