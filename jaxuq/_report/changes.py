"""A report's second question: what changed, and when?"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxuq._detector.detector import Detector
from jaxuq._report.history import Course, History, Week

_SCORES = {  # What to say of a share that rose, of one that fell, and of the rows
    "novelty": (
        "Inputs are less familiar",
        "Inputs are more familiar",
        "are as unusual as the most unusual",
    ),
    "errors": (
        "More answers look wrong",
        "Fewer answers look wrong",
        "are as doubtful as the most doubtful",
    ),
}


class Event(NamedTuple):
    """Something that held from the `first` week to the `last`, which are places."""

    first: int
    last: int
    title: str
    detail: str


def _twin(detector: Detector) -> str | None:
    """The test to leave out for a method with one score, which both would repeat."""
    profile = detector._calibration and detector._calibration.profile
    if profile and np.array_equal(profile.scores["errors"], profile.scores["novelty"]):
        return "errors" if detector.method.needs_layers else "novelty"
    return None


def _in_week(history: History, week: Week) -> Iterator[tuple[str, str]]:
    """The title and the detail of each way in which it differs from held-out rows."""
    if week.model_changed:
        yield "The model is another one", "the detector was not fitted on it"
    if history.has_fallen(week) and (right := week.accuracy):
        shares = f"{1 - right.estimate:.0%} of all, against {history.usual_error:.0%}"
        yield "Labels show more wrong answers", shares
    if (other := week.other) and other.estimate:
        yield (
            "Some rows are of no known class",
            f"{other.estimate:.0%}, by their labels",
        )
    if week.outlook is None:
        return
    for test, (event, share, usual) in sorted(week.outlook.changes.items())[::-1]:
        if test == "classes":
            assert week.outlook.mix is not None
            title = "The mix of answers is different"
            what = f"are “{week.outlook.mix.index[event]}”, against"
        else:
            title, what = _SCORES[test][int(share < usual)], _SCORES[test][2]
        if test != _twin(history.detector):
            yield title, f"{share:.0%} {what} {usual:.0%} of the held-out rows"


def _runs(history: History) -> Iterator[Event]:
    """An event for each run of weeks with one change, in its last week's figures."""
    found = [dict(_in_week(history, week)) for week in history.weeks]
    for title in dict.fromkeys(itertools.chain(*found)):
        has = [title in x for x in found]
        for is_on, run in itertools.groupby(range(len(found)), has.__getitem__):
            if is_on:
                places = list(run)
                yield Event(places[0], places[-1], title, found[places[-1]][title])


def _of_cluster(course: Course) -> Event:
    detail = f"{course.shares[course.span[1]]:.0%} of the rows"
    if course.error:
        detail += f", with {course.error.estimate:.0%} wrong answers"
    effect = course.effect or "new"
    return Event(*course.span, f"Cluster {course.found.name} is {effect}", detail)


def of(history: History) -> list[Event]:
    """In the order in which they began."""
    events = [*map(_of_cluster, history.courses), *_runs(history)]
    return sorted(events, key=lambda event: (event.first, event.last))
