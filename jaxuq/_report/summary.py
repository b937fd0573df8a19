"""A report's answers and figures as plain data. The page and `--json` both show it."""

from typing import Any

from jaxuq._report import advice, changes, promise
from jaxuq._report.groups import Groups, comparisons
from jaxuq._report.history import History, Week
from jaxuq._report.labels import Rate


def _rate(rate: Rate | None) -> dict[str, Any] | None:
    return None if rate is None else rate._asdict()


def _week(history: History, name: str, week: Week) -> dict[str, Any]:
    guess = week.outlook.estimate if week.outlook else None
    return {
        "name": name,
        "file": str(week.path),
        "sheet": week.sheet and str(week.sheet),
        "rows": week.rows,
        "accepted": week.accepted,
        "share_accepted": week.accepted / week.rows,
        "labels": len(week.labelled),
        "status": promise.status(history, week),
        "error": _rate(week.error),
        "accuracy": _rate(week.accuracy),
        "other": _rate(week.other),
        "accuracy_without_labels": guess
        and {"estimate": guess.accuracy, "low": guess.low, "high": guess.high},
        "changes": sorted(week.outlook.changes) if week.outlook else None,
        "model_changed": week.model_changed,
    }


def _cluster(history: History, place: int) -> dict[str, Any]:
    course = history.course(place)
    found = course.found
    return {
        "name": found.name,
        "effect": course.effect,
        "found_in": history.names[found.file],
        "rows": int(history.weeks[found.file].members[place]),
        "p_value": float(found.cluster.p_value),
        "shares": course.shares.tolist(),
        "share_accepted": float(course.accepted),
        "error": _rate(course.error),
        "other": _rate(course.other),
        "taken_for": found.taken_for,
        "examples": [example.name for example in found.examples],
    }


def of(history: History, groups: Groups) -> dict[str, Any]:
    """`groups` are those of the last file. `docs/cli.md` lists the keys."""
    kept, names = promise.of(history), history.names
    clusters = [_cluster(history, i) for i in range(len(history.clusters or ()))]
    return {
        "detector": str(history.path),
        "goal": history.goal,
        "promise": {"status": kept.status, "text": " ".join(kept.sentences)},
        "changes": [
            event._asdict() | {"first": names[event.first], "last": names[event.last]}
            for event in changes.of(history)
        ],
        "actions": [action._asdict() for action in advice.of(history, kept.status)],
        "error": _rate(history.error),
        "error_goal": history.error_goal,
        "usual_error": history.usual_error,
        "weeks": [_week(history, *x) for x in zip(names, history.weeks, strict=True)],
        "clusters": None if history.clusters is None else clusters,
        "stopped": [*comparisons(groups)],
    }
