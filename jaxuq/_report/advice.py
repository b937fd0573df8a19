"""A report's third question: what should I do now?"""

import shlex
from collections.abc import Iterator
from typing import NamedTuple

from jaxuq._report.history import Course, History
from jaxuq._report.promise import Status

_BUDGET = 100
_FEW_ACCEPTED = 0.1  # Of a harmful cluster's rows


class Action(NamedTuple):
    """A step to take, and any command that takes it."""

    text: str
    command: str | None = None


def _command(history: History, name: str, *arguments: object) -> str:
    return shlex.join(map(str, ["jaxuq", name, history.path, *arguments]))


def _for_labels(history: History, status: Status) -> Iterator[Action]:
    calibration, last = history.detector._calibration, history.weeks[-1]
    assert calibration is not None
    if pending := [week.sheet for week in history.weeks if week.is_pending]:
        text = "Teach the guard the labels that it has not had, and serve the new one."
        yield Action(text, _command(history, "update", *pending))
    is_amiss = status in ("broken", "doubtful")
    has_changed = history.has_fallen(last) or (last.outlook and last.outlook.changes)
    if not (is_amiss or status == "unknown" or has_changed):
        return
    if calibration.feedback is None or calibration.request.has_own_spread:
        yield Action("Calibrate on recent rows, with their labels if you can get them.")
    elif last.sheet is None:
        text = f"Label a sheet of {history.names[-1]}, for the guard to learn from."
        yield Action(
            text, _command(history, "review", last.path, f"--budget={_BUDGET}")
        )
    elif last.accepted and last.labelled.empty and status == "unknown":
        yield Action(f"Fill in {last.sheet}.")
    elif is_amiss or status == "unknown":
        yield Action(
            "Label more of the next file, and sooner: the guard corrects itself only "
            "as labels come. Include its accepted rows."
        )


def _for_cluster(history: History, course: Course) -> Iterator[Action]:
    name, weeks = f"cluster {course.found.name}", history.weeks
    if course.effect is None:
        yield Action(
            f"Read the examples of {name} below. Labels will show if it harms."
        )
    if course.effect == "harmless" and course.accepted < 0.5:
        yield Action(
            f"This guard accepts only {course.accepted:.0%} of {name}, which is "
            "harmless. Fit it again, with such rows among those to train and hold out."
        )
    if course.effect != "harmful":
        return
    if course.accepted > _FEW_ACCEPTED and not any(x.is_pending for x in weeks):
        latest = [week for week in weeks if len(week.labelled)][-1]
        can_mark = history.detector.method.output.ignores
        files = [latest.path, *[latest.sheet or "--marked"] * can_mark]
        yield Action(
            f"Stop {name}, of which this guard still accepts {course.accepted:.0%}.",
            _command(history, "adapt", *files, f"--held_out={history.held_out}"),
        )
    if course.other and course.other.estimate > 0.5:
        yield Action(f"Give the model a class for {name}, and train it again.")
    else:
        yield Action(f"Train the model again, with rows like those of {name}.")


def _actions(history: History, status: Status) -> Iterator[Action]:
    last = history.weeks[-1]
    if last.model_changed:
        yield Action("Fit the detector again, on this model's training rows.")
        return
    if len(last.unknown_groups):
        yield Action("Spell each group as the held-out rows did, or calibrate with it.")
    if history.detector._calibration is None:
        yield Action("Fit with --held_out, which gives the detector a guarantee.")
    else:
        yield from _for_labels(history, status)
    for course in history.courses:
        if course.span[1] == len(history.weeks) - 1:
            yield from _for_cluster(history, course)
    is_explained = any(x.effect == "harmful" for x in history.courses)
    if history.has_fallen(last) and not is_explained:
        yield Action("If the model stays this often wrong, train it on recent rows.")
    can_search = history.held_out is None and history.detector.method.scores_novelty
    if can_search and last.outlook and "novelty" in last.outlook.changes:
        yield Action("To see what is new, run this report with --held_out.")


def of(history: History, status: Status) -> list[Action]:
    """The most pressing first, given the `status` of the promise."""
    return [*_actions(history, status)] or [Action("Nothing more. Carry on as before.")]
