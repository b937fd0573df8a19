"""A detector's verdict on each saved row, as a table."""

import functools
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxuq._core.checks import as_float32
from jaxuq._core.groups import ids
from jaxuq._core.own_spread import NAMES, check_values
from jaxuq._core.types import Array, InputError
from jaxuq._detector.assessment import Reason, assess, label_set
from jaxuq._detector.detector import Detector, check_threshold
from jaxuq._detector.evaluation import Evaluation
from jaxuq._detector.intervals.ends import Side, interval
from jaxuq._detector.scoring import evaluate
from jaxuq._io.saved import Saved, errors_in
from jaxuq._kinds.output import Table

PART = "part:"
COVERAGE = 0.9  # Of the intervals that a report measures
_CALIBRATED = ["p_value", "p_correct", "familiarity", "reason"]


def groups_of(detector: Detector, saved: Saved) -> np.ndarray | None:
    """The file's groups, if the detector is calibrated by group."""
    if detector._by_group and saved.groups is None:
        raise InputError(
            f"{saved.path} has no array named 'groups', and the detector is calibrated "
            "by group. Save each row's group under that name."
        )
    return saved.groups if detector._by_group else None


def in_unknown_group(detector: Detector, saved: Saved) -> np.ndarray:
    """Which rows are in a group that the detector is not calibrated for."""
    if (groups := groups_of(detector, saved)) is None:
        return np.zeros(len(saved.activations.logits), bool)
    assert detector._calibration
    assert detector._calibration.groups
    return ~np.isin(ids(groups), np.asarray(detector._calibration.groups.ids))


def uncalibrated(table: pd.DataFrame) -> pd.DataFrame:
    """Without the columns that hold only for the model of the held-out rows."""
    return table.drop(columns=_CALIBRATED, errors="ignore")


def tabulated(detector: Detector, saved: Saved, name: str, answers: Array) -> Table:
    """Predictions, labels or an interval's ends, as their kind of output shows them."""
    output, columns = detector.method.output, detector._signature.classes
    return output.tabulated(name, answers, columns, saved.names)


def evaluated(detector: Detector, saved: Saved) -> Evaluation:
    """Of a file's rows, on the host."""
    check_threshold(detector)
    if detector._signature.classes and not saved.columns:
        raise InputError(
            f"{saved.path} has no array named 'logits', and the detector is fitted "
            "with them. Save the model's output under that name."
        )
    groups = groups_of(detector, saved)
    with errors_in(saved.path):
        return jax.device_get(evaluate(detector, saved.activations, groups))


def predictions(detector: Detector, saved: Saved, found: Evaluation) -> Table:
    """The guard's answers, and the model's too if it may amend those."""
    columns = tabulated(detector, saved, "prediction", found.verdict.prediction)
    if not detector._amends:
        return columns
    own = detector.method.output.answers_to(as_float32(saved.activations.logits))
    return columns | tabulated(detector, saved, "model_prediction", own)


def _assessment(detector: Detector, saved: Saved) -> Table:
    if detector._calibration is None or "assess" in detector.method.output.refused:
        return {}
    found = assess(detector, saved.activations, groups=groups_of(detector, saved))
    found = jax.device_get(found)
    reasons = np.array([reason.name.lower() for reason in sorted(Reason)])
    columns = {"familiarity": found.familiarity, "reason": reasons[found.reason]}
    if detector._calibration.labelled is None:
        return columns
    return {"p_correct": found.p_correct, **columns}


def verdicts(detector: Detector, saved: Saved, found: Evaluation) -> pd.DataFrame:
    """A row for each input. `weakest_layer` is empty where a row cannot be scored."""
    verdict, scores, valid = found.verdict, found.scores, found.valid
    unused = detector.method.unused_layers(detector._state)
    parts = {name: x for name, x in scores.parts.items() if name not in unused}
    weakest = np.array(list(parts))[np.argmin(list(parts.values()), 0)] if parts else ""
    columns: dict[str, Any] = {"row": np.arange(len(valid))}
    columns |= {"id": saved.ids, "group": saved.groups}
    columns |= predictions(detector, saved, found)
    columns |= {
        "score": verdict.score,
        "raw_score": scores.raw,
        "accepted": verdict.accepted,
        "p_value": found.p_value,
        "weakest_layer": np.where(valid, weakest, ""),
        **{PART + name: part for name, part in (scores.score_parts or {}).items()},
        **_assessment(detector, saved),
    }
    return pd.DataFrame({k: v for k, v in columns.items() if v is not None})


def own_spread(detector: Detector, saved: Saved) -> dict[str, Any]:
    """The file's `scale` and `quantiles`, checked, if the calibration had them."""
    given = detector._calibration.request.given if detector._calibration else ()
    for name in sorted({*NAMES} & {*given} - saved.own_spread.keys()):
        raise InputError(
            f"{saved.path} has no array named {name!r}, and the detector is calibrated "
            "with one. Save each prediction's under that name."
        )
    found = {name: x for name, x in saved.own_spread.items() if name in given}
    scale, quantiles = map(found.get, NAMES)
    with errors_in(saved.path):
        check_values(scale, quantiles, saved.activations.logits, None, 0)
    return found


def has_intervals(detector: Detector) -> bool:
    """Whether it is a regressor's, and was calibrated with targets."""
    calibration, refused = detector._calibration, detector.method.output.refused
    return bool(calibration and calibration.labelled and "interval" not in refused)


def ends(detector: Detector, saved: Saved) -> np.ndarray | None:
    """Of each row's intervals, `[2, n, outputs]`, if it `has_intervals`."""
    if not has_intervals(detector):
        return None
    asked = {"groups": groups_of(detector, saved), **own_spread(detector, saved)}
    return np.array(interval(detector, saved.activations, COVERAGE, **asked))


def conformal_columns(
    detector: Detector, saved: Saved, coverage: float, side: Side, own: dict[str, Any]
) -> Table:
    """A regressor's intervals, given its `own_spread`, or label sets as text."""
    groups = groups_of(detector, saved)
    if "interval" not in detector.method.output.refused:
        low, high = interval(
            detector, saved.activations, coverage, side=side, groups=groups, **own
        )
        shown = functools.partial(tabulated, detector, saved)
        return shown("low", low) | shown("high", high)
    sets = np.asarray(label_set(detector, saved.activations, coverage, groups=groups))
    names = saved.names.astype(str)
    return {"label_set": np.array([" | ".join(names[row]) for row in sets], object)}
