"""The sentences that open a report, as HTML."""

import html
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxuq._data import selection
from jaxuq._detector import accuracy
from jaxuq._detector.detector import Detector
from jaxuq._detector.identity import MODEL_CHANGED
from jaxuq._io.saved import Saved
from jaxuq._report.groups import Groups, least_kept, stopped_by_softmax
from jaxuq._report.table import class_names

_MOST_NAMED = 10
_CHANGES = {  # What to say of a share that rose, of one that fell, and of its size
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


class Opening(NamedTuple):
    """What a report says first.

    Attributes:
      alerts: Faults that void the guarantee, a paragraph for each.
      paragraphs: The findings.
      mix: The share of each class among these answers and the held-out ones, if known.
    """

    alerts: list[str]
    paragraphs: list[str]
    mix: pd.DataFrame | None = None


def _quoted(name: Any) -> str:
    return f"“{html.escape(str(name))}”"


def _stopped(name: str, rows: pd.DataFrame) -> str:
    stopped = ~rows["accepted"]
    count = f"{stopped.sum():,} of {len(rows):,} {name}"
    return f"<strong>{count}</strong> ({stopped.mean():.1%})"


def _findings(groups: Groups) -> Iterator[str]:
    """The opening sentences."""
    good, bad = (
        " and ".join(_stopped(*group) for group in side.items())
        for side in (groups.good, groups.bad)
    )
    yield f"The detector stops {', at the cost of '.join(filter(None, [bad, good]))}."
    reference, rows = groups.reference, groups.labelled
    if reference is not None and groups.bad and "softmax" in reference:
        shares = (
            f"{stopped_by_softmax(reference, group):.1%} of the {name}"
            for name, group in groups.bad.items()
        )
        yield f"At the same cost, the {groups.link} stops {' and '.join(shares)}."
    if rows is not None and rows["accepted"].any():
        after, before = (1 - x["right"].mean() for x in (rows[rows["accepted"]], rows))
        yield f"The error rate goes from {before:.1%} to {after:.1%} of accepted rows."
    if rows is None and "softmax" in groups.rows:
        yield "With labels in the file, this page would count wrong answers too."


def _changes(
    detector: Detector, found: dict[str, accuracy.Change], names: np.ndarray
) -> Iterator[str]:
    """A method with one score has one thing to say of it."""
    profile = detector._calibration and detector._calibration.profile
    if profile and np.array_equal(profile.scores["errors"], profile.scores["novelty"]):
        twin = "errors" if detector.method.needs_layers else "novelty"
        found = {name: x for name, x in found.items() if name != twin}
    for test, (event, share, usual) in sorted(found.items(), reverse=True):
        if test == "classes":
            title = "The mix of answers is different"
            what = f"are {_quoted(names[event])}, against"
        else:
            title, what = _CHANGES[test][int(share < usual)], _CHANGES[test][2]
        yield f"{title}: {share:.0%} {what} {usual:.0%} of the held-out rows."


def _guarantee(detector: Detector) -> str:
    if (calibration := detector._calibration) is None:
        return "No guarantee is in force, since the detector is not calibrated."
    goal = {name: f"{100 * x:g}%" for name, x in calibration.request.goal.items()}
    promise = (
        "on average, at least {keep} are accepted"
        if "keep" in goal
        else "at most {max_error} of accepted answers are wrong, "
        "with {confidence} confidence"
    ).format(**goal) + scope(detector)
    text = f"The guarantee covers inputs like the held-out rows: {promise}."
    if calibration.thresholds.shared.any():
        text += " Those with too few held-out rows are covered together, not singly."
    return text


def _outlook(
    detector: Detector, saved: Saved, guarantee: str
) -> tuple[list[str], pd.DataFrame | None]:
    """Paragraphs on unlabelled traffic against the held-out rows, and the class mix."""
    calibration = detector._calibration
    if not (calibration and (held_out := calibration.profile)):
        advice = (
            "To compare this traffic with held-out rows, calibrate the detector anew."
        )
        return [guarantee, advice], None
    traffic = accuracy.tally(detector, saved.activations)
    names = detector.method.output.class_names(class_names(saved))
    said, mix = [], None
    if held_out.accuracy is not None:
        found = accuracy.estimate(calibration, traffic)
        said.append(
            f"The model is right on <strong>about {found.accuracy:.0%}</strong> of "
            f"these rows, probably from {found.low:.0%} to {found.high:.0%}. On the "
            f"held-out rows it was right on {held_out.accuracy[0]:.0%}. This estimate "
            "uses no labels and can be wrong: label a sample before a costly decision."
        )
    elif held_out.classes is not None:
        said.append("To estimate the accuracy here, calibrate with held-out labels.")
    if changes := accuracy.changes(held_out, traffic):
        how = " ".join(_changes(detector, changes, names))
        said.append(f"<strong>The traffic has changed.</strong> {how}")
        said.append(f"{guarantee} It may not hold for this traffic.")
    else:
        said += [
            "The traffic shows <strong>no change</strong> from the held-out rows.",
            guarantee,
        ]
    if held_out.classes is not None:
        counts = {
            "rows": traffic.counts["classes"],
            "held_out": np.asarray(held_out.classes),
        }
        mix = pd.DataFrame({name: x / x.sum() for name, x in counts.items()}, names)
    return said, mix


def scope(detector: Detector) -> str:
    """What a calibrated detector has a threshold for, as the end of a sentence."""
    assert detector._calibration
    by_class = " for each predicted class" * detector._calibration.request.per_class
    return by_class + " in each group" * detector._by_group


def _worst(groups: Groups) -> Iterator[str]:
    """The class and the group that keep the least of what should be accepted."""
    if (rows := groups.reference) is None:
        return
    rows, what = rows[~rows["unknown_group"]], next(iter(groups.good))
    kinds = {"group": "group"} if "group" in rows else {}
    if "softmax" in rows:  # A right answer's prediction is its class.
        kinds = {
            "prediction": "class" if "right" in rows else "predicted class"
        } | kinds
    for column, kind in kinds.items():
        if worst := least_kept(rows, column):
            share = worst.accepted / worst.rows
            yield (
                f"The {kind} that fares worst is <strong>{_quoted(worst.name)}</strong>"
                f": it keeps {worst.accepted:,} of its {worst.rows:,} {what} "
                f"({share:.1%})."
                if share < 1
                else f"No {kind} with enough rows to judge loses any of its {what}."
            )


def _unknown_groups(rows: pd.DataFrame) -> str:
    names = rows["group"][rows["unknown_group"]].value_counts().index
    listed = ", ".join(map(_quoted, names[:_MOST_NAMED]))
    more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
    return (
        f"<strong>{rows['unknown_group'].sum():,} of {len(rows):,} rows are in unknown "
        f"groups</strong>: {listed}{more}. The held-out rows had no such group, so all "
        "these rows are rejected. Spell each group as the held-out rows did, or "
        "calibrate with rows of it."
    )


def _labelled_part(groups: Groups) -> Iterator[str]:
    """Where only some rows have labels, what that does to the figures."""
    assert groups.labelled is not None
    rows = groups.rows
    if (labelled := rows.index.isin(groups.labelled.index)).all():
        return
    text = (
        f"Only {labelled.sum():,} of the {len(rows):,} rows have a label. What this "
        "page says of right and wrong answers is about those alone."
    )
    scores = rows["raw_score"].to_numpy()
    if side := selection.bias(scores, labelled, np.zeros(len(rows))):
        text += (
            f" <strong>They are no random sample:</strong> their scores are {side}. "
            "To measure the error rate, label rows at random."
        )
    yield text


def write(detector: Detector, groups: Groups, saved: Saved) -> Opening:
    """The opening for the file `saved`."""
    rows = groups.rows
    findings = [" ".join(x) for x in (_findings(groups), _worst(groups))]
    findings = [text for text in findings if text]
    alerts, guarantee = [], _guarantee(detector)
    if rows["unknown_group"].any():
        alerts = [_unknown_groups(rows)]
        guarantee = "The guarantee leaves out the rows of unknown groups."
    if groups.changed:
        files = " and ".join(html.escape(path.name) for path in groups.changed)
        alert = (
            f"<strong>{MODEL_CHANGED}</strong> Until then the verdicts on {files} "
            "mean nothing, and no guarantee is in force."
        )
        return Opening([alert, *alerts], findings)
    if groups.labelled is not None:
        return Opening(alerts, [*_labelled_part(groups), *findings, guarantee])
    outlook, mix = _outlook(detector, saved, guarantee)
    return Opening(alerts, [*outlook, *findings], mix)
