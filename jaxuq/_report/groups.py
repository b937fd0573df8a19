"""The rows of a report in groups, with the softmax's scores beside the detector's."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from jaxuq import metrics
from jaxuq._core.checks import IGNORED
from jaxuq._core.types import InputError
from jaxuq._detector.detector import Detector
from jaxuq._detector.identity import model_changed
from jaxuq._io.saved import Saved
from jaxuq._report import table

RIGHT, WRONG, NOVEL, UNLABELLED = "right answers", "wrong answers", "novel rows", "rows"
_FEWEST_ROWS = 10  # A share of fewer says little, unless it is far below the rest.


class Groups(NamedTuple):
    """Verdicts, with `softmax` log-odds and `label` wherever the rows have them.

    Attributes:
      rows: All of the main file's.
      labelled: Those that have a label, with the column `right`. None if none has.
      good: The groups that should be accepted: one, or none if every answer is wrong.
      bad: The groups that should be stopped, by name.
      changed: The files whose rows come from another model than the detector's.
      link: What the page calls the model's own confidence.
    """

    rows: pd.DataFrame
    labelled: pd.DataFrame | None
    good: dict[str, pd.DataFrame]
    bad: dict[str, pd.DataFrame]
    changed: list[Path]
    link: str

    @property
    def every(self) -> dict[str, pd.DataFrame]:
        return self.good | self.bad

    @property
    def reference(self) -> pd.DataFrame | None:
        """The rows that should be accepted."""
        return next(iter(self.good.values()), None)


def _scored(detector: Detector, saved: Saved) -> pd.DataFrame:
    if not len(saved.activations.logits):
        raise InputError(f"{saved.path} has no rows, so there is nothing to report.")
    rows = table.verdicts(detector, saved)
    rows["unknown_group"] = table.in_unknown_group(detector, saved)
    output, columns = detector.method.output, detector._signature.classes
    return rows.assign(**output.baselines(saved.activations.logits, columns))


def split(detector: Detector, saved: Saved, novel: Saved | None) -> Groups:
    """Scores both files, and tells right answers from wrong where labels allow."""
    rows, output = _scored(detector, saved), detector.method.output
    unfamiliar = None if novel is None else _scored(detector, novel)
    files = filter(None, [saved, novel])
    if changed := [x.path for x in files if model_changed(detector, x.activations)]:
        rows = table.uncalibrated(rows)
    labelled = None
    if saved.labels is not None and output.outcomes(detector._signature.classes):
        labels = saved.known_labels(output)
        known = (labels != IGNORED).reshape(len(labels), -1).any(1)
        shown = table.tabulated(detector, saved, "label", labels.clip(0))
        for name, column in shown.items():  # Just before the predictions
            place = rows.columns.get_loc("score") - len(shown)
            rows.insert(place, name, pd.Series(column, dtype=object).where(known))
        right = output.correct(saved.activations.logits, labels)
        labelled = rows.assign(right=right)[known] if known.any() else None
    good, bad = {UNLABELLED: rows}, {}
    if labelled is not None:
        right = labelled["right"]
        good, bad = {RIGHT: labelled[right]}, {WRONG: labelled[~right]}
    if unfamiliar is not None:
        bad[NOVEL] = unfamiliar
    good, bad = ({k: x for k, x in side.items() if len(x)} for side in (good, bad))
    return Groups(rows, labelled, good, bad, changed, output.link)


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


def stopped_by_softmax(good: pd.DataFrame, bad: pd.DataFrame) -> float:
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
