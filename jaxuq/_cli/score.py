"""`jaxuq score`: a CSV of scores and decisions for saved activations."""

from pathlib import Path
from typing import get_args

import numpy as np
from absl import flags

from jaxuq._cli import options
from jaxuq._core.checks import check_share
from jaxuq._core.types import InputError
from jaxuq._detector.detector import Detector
from jaxuq._detector.identity import MODEL_CHANGED, model_changed
from jaxuq._detector.intervals.ends import Side
from jaxuq._detector.scoring import LOWEST
from jaxuq._io import saved, spreadsheet
from jaxuq._report import table

ARGUMENTS = "DETECTOR ROWS"


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("out", "scores.csv", "The file to write.", values)
    text = "The share of labels that label sets or intervals cover."
    flags.DEFINE_float("coverage", table.COVERAGE, text, flag_values=values)
    text = "Which end of a regressor's interval to bound."
    flags.DEFINE_enum("side", "both", get_args(Side), text, values)
    options.define_class_names(values)


def _conformal_columns(
    values: flags.FlagValues, detector: Detector, rows: saved.Saved
) -> dict[str, np.ndarray]:
    own = table.own_spread(detector, rows)
    try:
        return table.conformal_columns(
            detector, rows, values.coverage, values.side, own
        )
    except InputError as error:  # The detector has no labels for them, or too few.
        for name in options.given(values, ["coverage", "side"]):
            raise InputError(
                f"--{name} needs `jaxuq fit --held_out` with labels. {error}"
            ) from error
        return {}


def run(values: flags.FlagValues, paths: list[Path]) -> None:
    names_path = options.class_names_file(values.class_names)
    out = options.output_file(values.out, [*paths, names_path])
    check_share("--coverage", values.coverage)
    with options.stages() as stage:
        detector = options.detector_in(paths[0])
        if values.side != "both":
            detector.method.output.require("interval")
        names = options.class_names(values.class_names)
        rows = options.rows_for(detector, paths[1], names)
        stage(f"scoring {len(rows.activations.logits):,} rows")
        verdicts = table.verdicts(detector, rows, table.evaluated(detector, rows))
        if changed := model_changed(detector, rows.activations):
            verdicts = table.uncalibrated(verdicts)
        else:
            verdicts = verdicts.assign(**_conformal_columns(values, detector, rows))
    spreadsheet.write(verdicts, out)
    text = f"Wrote {out}: {verdicts['accepted'].sum()} of {len(verdicts)} rows accepted"
    if unscored := (verdicts["raw_score"] <= LOWEST).sum():
        text += f"\n{unscored} rejected for holding NaN or infinity, or a rare class"
    options.announce(out, text)
    if changed:
        options.alert(
            f"{paths[1]}: {MODEL_CHANGED} Until then these verdicts mean nothing, and "
            "the columns that rest on held-out rows are left out."
        )
