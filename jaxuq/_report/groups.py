"""The rows of a report in groups, with the softmax's scores beside the detector's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from jaxuq import metrics
from jaxuq._core.types import InputError
from jaxuq._detector.detector import Detector
from jaxuq._detector.evaluation import Verdict
from jaxuq._detector.identity import model_changed
from jaxuq._io.saved import Saved
from jaxuq._report import labels, table

RIGHT, WRONG, NOVEL, UNLABELLED = "right answers", "wrong answers", "novel rows", "rows"
_FEWEST_ROWS = 10  # A share of fewer says little, unless it is far below the rest.
_WORST_CLASSES = 10


class Groups(NamedTuple):
    """Verdicts, with `softmax` log-odds and `label` wherever the rows have them.

    Attributes:
      rows: All of the main file's.
      labelled: Those that have a label, with the column `right`. None if none has.
      good: The groups that should be accepted: one, or none if every answer is wrong.
      bad: The groups that should be stopped, by name.
      changed: The files whose rows come from another model than the detector's.
      link: What the page calls the model's own confidence.
      has_classes: Whether the predictions fall into classes.
    """

    rows: pd.DataFrame
    labelled: pd.DataFrame | None
    good: dict[str, pd.DataFrame]
    bad: dict[str, pd.DataFrame]
    changed: list[Path]
    link: str
    has_classes: bool

    @property
    def every(self) -> dict[str, pd.DataFrame]:
        return self.good | self.bad

    @property
    def reference(self) -> pd.DataFrame | None:
        """The rows that should be accepted."""
        return next(iter(self.good.values()), None)


def _scored(detector: Detector, saved: Saved) -> tuple[pd.DataFrame, Verdict]:
    if not len(saved.activations):
        raise InputError(f"{saved.path} has no rows, so there is nothing to report.")
    found = table.evaluated(detector, saved)
    rows = table.verdicts(detector, saved, found)
    rows["unknown_group"] = table.in_unknown_group(detector, saved)
    if not detector._amends:  # The model's confidence is in its own answers alone.
        output, columns = detector.method.output, detector._signature.classes
        rows = rows.assign(**output.baselines(saved.activations.logits, columns))
    return rows, found.verdict


def split(detector: Detector, saved: Saved, novel: Saved | None) -> Groups:
    """Scores both files, and tells right answers from wrong where labels allow."""
    rows, verdict = _scored(detector, saved)
    unfamiliar = None if novel is None else _scored(detector, novel)[0]
    files = filter(None, [saved, novel])
    if changed := [x.path for x in files if model_changed(detector, x.activations)]:
        rows = table.uncalibrated(rows)
    labelled, has_answers = None, not table.has_intervals(detector)
    if has_answers and len(known := labels.in_file(detector, saved, verdict)):
        rows = rows.join(known.filter(["label"]).astype(object))
        labelled = rows.join(known["right"], how="inner")
    good, bad = {UNLABELLED: rows}, {}
    if labelled is not None:
        right = labelled["right"]
        good, bad = {RIGHT: labelled[right]}, {WRONG: labelled[~right]}
    if unfamiliar is not None:
        bad[NOVEL] = unfamiliar
    good, bad = ({k: x for k, x in side.items() if len(x)} for side in (good, bad))
    link, has_classes = detector.method.output.link, bool(detector._classes)
    return Groups(rows, labelled, good, bad, changed, link, has_classes)


class Kept(NamedTuple):
    """How many rows of one class or group are accepted."""

    name: Any
    accepted: int
    rows: int


def least_kept(rows: pd.DataFrame, column: str) -> Kept | None:
    """The value of `column` with the least share of accepted rows, if it has several.

    One with very few rows counts only if chance cannot explain its share.
    """
    grouped = rows["accepted"].groupby(rows[column], dropna=False)
    found = grouped.agg(accepted="sum", rows="size", share="mean")
    if len(found) < 2:
        return None
    p = stats.binom.cdf(found["accepted"], found["rows"], rows["accepted"].mean())
    telling = (found["rows"] >= _FEWEST_ROWS) | (p * len(found) < 0.01)
    found = found[telling] if telling.any() else found
    found = found.sort_values(["share", "rows"], ascending=[True, False])
    return Kept(found.index[0], found["accepted"].iloc[0], found["rows"].iloc[0])


def worst(groups: Groups) -> Iterator[tuple[str, Kept]]:
    """The class and the group that keep the least of what should be accepted."""
    if (rows := groups.reference) is None:
        return
    kinds = {}
    if groups.has_classes:  # A right answer's prediction is its class.
        kinds["prediction"] = "class" if "right" in rows else "predicted class"
    if "group" in rows:
        kinds["group"] = "group"
    for column, kind in kinds.items():
        if kept := least_kept(rows[~rows["unknown_group"]], column):
            yield kind, kept


def worst_classes(rows: pd.DataFrame) -> pd.DataFrame:
    """True classes, by how many of their wrong answers were accepted."""
    wrong, accepted = ~rows["right"], rows["accepted"]
    counts = pd.DataFrame(
        {
            "Rows": 1,
            "Wrong": wrong,
            "Wrong and accepted": wrong & accepted,
            "Right but stopped": ~wrong & ~accepted,
        }
    )
    found = counts.groupby(rows["label"].rename("Class")).sum()
    found = found[found["Wrong"] > 0]
    found = found.nlargest(_WORST_CLASSES, ["Wrong and accepted", "Wrong"])
    mistaken = rows[wrong].groupby("label")["prediction"].agg(lambda p: p.mode()[0])
    return found.assign(**{"Most often taken for": mistaken}).reset_index()


def by_group(groups: Groups) -> pd.DataFrame:
    """For each of the file's own `groups`, the shares that guarantees are about."""
    rows, labelled = groups.rows, groups.labelled
    shares = {"Accepted": rows["accepted"]}
    if labelled is not None:
        wrong = 1.0 - labelled["right"]
        shares |= {"Wrong": wrong, "Wrong among accepted": wrong[labelled["accepted"]]}
    grouped = pd.DataFrame(shares).groupby(rows["group"].rename("Group"), dropna=False)
    means = grouped.mean().map("{:.1%}".format, na_action="ignore")
    return pd.concat([grouped.size().rename("Rows"), means], axis=1).reset_index()


def _stopped_by_softmax(good: pd.DataFrame, bad: pd.DataFrame) -> float:
    """The share of `bad` stopped when it accepts as many `good` as the detector does.

    Of several such thresholds it gets the strictest. Ties are split in expectation.
    """
    false_rate, true_rate = metrics.roc(good["softmax"], bad["softmax"])
    kept = good["accepted"].mean()
    end = max(int(np.argmax(true_rate >= kept - 1e-12)), 1) + 1
    return (
        float(1 - np.interp(kept, true_rate[end - 2 : end], false_rate[end - 2 : end]))
        if kept
        else 1.0
    )


def comparisons(groups: Groups) -> Iterator[dict[str, Any]]:
    """How well each group is stopped, by the detector and by the softmax."""
    if (good := groups.reference) is None:
        return
    for name, bad in groups.bad.items():
        stopped = {"raw_score": 1 - bad["accepted"].mean()}
        if "softmax" in good:
            stopped["softmax"] = _stopped_by_softmax(good, bad)
        for column, share in stopped.items():
            pair = good[column], bad[column]
            yield {
                "rows": name,
                "by": groups.link if column == "softmax" else "detector",
                "stopped": float(share),
                "stopped_at_5_percent": 1 - float(metrics.fpr_at_tpr(*pair)),
                "auroc": float(metrics.auroc(*pair)),
            }
