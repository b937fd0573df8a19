"""A report's first question: is the promise being kept?"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from scipy import stats

from jaxuq._core.checks import abridged
from jaxuq._detector.detector import Detector
from jaxuq._report import labels, table
from jaxuq._report.history import History, Week
from jaxuq._report.labels import Rate

Status = Literal["kept", "likely", "doubtful", "broken", "unknown"]
_LEVEL = 0.05  # As at each end of a range


class Promise(NamedTuple):
    """The answer for the last week, and plain sentences that give its grounds."""

    status: Status
    sentences: list[str]


def scope(detector: Detector) -> str:
    """What a calibrated detector has a threshold for, as the end of a sentence."""
    assert detector._calibration
    by_class = " for each predicted class" * detector._calibration.request.per_class
    return by_class + " in each group" * detector._by_group


def guarantee(history: History) -> str:
    """What is in force for the last week."""
    calibration, last = history.detector._calibration, history.weeks[-1]
    if calibration is None:
        return "No guarantee is in force, since the detector is not calibrated."
    if len(last.unknown_groups):
        return "The guarantee leaves out the rows of unknown groups."
    goal = {name: f"{100 * x:g}%" for name, x in history.goal.items()}
    if history.is_updated:
        covers = "The guarantee holds while labels keep coming back"
        keep = "about {keep} of the rows of known kinds are accepted"
        max_error = "in the long run, at most {max_error} of accepted answers are wrong"
    else:
        covers = "The guarantee covers inputs like the held-out rows"
        keep = "on average, at least {keep} are accepted"
        max_error = (
            "at most {max_error} of accepted answers are wrong, with {confidence} "
            "confidence"
        )
    promised = (keep if "keep" in goal else max_error).format(**goal)
    text = f"{covers}: {promised}{scope(history.detector)}."
    if table.has_intervals(history.detector):
        text += (
            f" Intervals are to hold {table.COVERAGE:.0%} of the targets, and an "
            "answer counts as wrong if its interval misses."
        )
    if calibration.thresholds.shared.any():
        text += " Those with too few held-out rows are covered together, not singly."
    if last.outlook and last.outlook.changes and not history.is_updated:
        text += " It may not hold for this traffic."
    return text


def _against(error: Rate | None, max_error: float) -> Status:
    if error is None:
        return "unknown"
    if error.estimate > max_error:
        return "broken" if error.low > max_error else "doubtful"
    if error.labels * max_error < 1:  # Even at the goal, they might show no error.
        return "unknown"
    return "kept" if error.high <= max_error else "likely"


def status(history: History, week: Week) -> Status:
    """Of one week. What misses `keep` or a coverage by chance alone counts as kept."""
    calibration, goal = history.detector._calibration, history.goal
    if calibration is None or (week.model_changed and not week.sheet):
        return "unknown"
    if "max_error" in goal:
        return _against(week.error, goal["max_error"]) if week.accepted else "kept"
    if table.has_intervals(history.detector) and history.has_fallen(week):
        return "broken"
    if not (rows := week.rows - week.unknown_groups.sum()):
        return "unknown"
    kept = goal["keep"] * calibration.rows
    chance = stats.betabinom.cdf(week.accepted, rows, kept, calibration.rows + 1 - kept)
    if chance < _LEVEL:
        return "broken"
    return "unknown" if history.error_goal and not week.error else "kept"


def _groups_above(week: Week, max_error: float) -> list[str]:
    if "group" not in week.audited:
        return []
    rates = (
        (name, labels.errors(rows)) for name, rows in week.audited.groupby("group")
    )
    return [f"“{name}”" for name, x in rates if _against(x, max_error) == "broken"]


def _grounds(history: History) -> Iterator[str]:
    weeks, names = history.weeks, history.names
    last, several = weeks[-1], len(weeks) > 1
    where = f"In {names[-1]}, the" if several else "The"
    text = f"{where} guard accepted {last.accepted / last.rows:.1%} of the rows"
    if error := last.error:
        text += f", and {error} of those answers were wrong, by {error.labels:,} labels"
    yield f"{text}."
    if last.is_biased:
        yield "Its labels follow the score, so they cannot measure the error rate."
    elif last.accepted and not error and history.error_goal:
        yield "No accepted row has a label, so the error rate is not measured."
    measured = sum(week.error is not None for week in weeks)
    if measured > bool(error):
        yield f"Over all the files with labels, {history.error} were wrong."
    if broken := [
        x
        for x, week in zip(names, weeks[:-1], strict=False)
        if status(history, week) == "broken"
    ]:
        yield f"Earlier, the goal was missed in {abridged(broken)}."
    if history.is_updated and any(x.error and not x.sheet for x in weeks):
        yield "A rate is too low where the guard has learnt from the file's labels."


def of(history: History) -> Promise:
    """A week within the goal is in doubt if a group misses it, or all weeks do."""
    last, max_error = history.weeks[-1], history.goal.get("max_error")
    if last.model_changed:
        return Promise(
            "broken", ["The model has changed, so no guarantee is in force."]
        )
    found, sentences = status(history, last), [*_grounds(history)]
    if max_error is not None:
        if groups := _groups_above(last, max_error):
            sentences.append(f"The goal is missed in the group {abridged(groups)}.")
        in_all = _against(history.error, max_error)
        if (groups and found != "broken") or (found, in_all) == ("likely", "broken"):
            found = "doubtful"
    return Promise(found, sentences)
