"""`jaxuq review`: a sheet of the rows to label."""

from pathlib import Path

import jax
from absl import flags

from jaxuq._cli import options
from jaxuq._core.types import InputError
from jaxuq._io import saved, sheets, typed_labels
from jaxuq._report import table
from jaxuq._review.reviewing import DEFAULT_AUDIT, review

ARGUMENTS = "DETECTOR ROWS"


def define(values: flags.FlagValues) -> None:
    text = "The sheet to write. By default, ROWS with the suffix .csv."
    flags.DEFINE_string("out", None, text, values)
    text = f"The share of accepted rows to add to the rejected, or {DEFAULT_AUDIT}."
    flags.DEFINE_float("audit", None, text, flag_values=values)
    text = "In the place of --audit, how many rows to pick in all."
    flags.DEFINE_integer("budget", None, text, 1, None, values)
    flags.DEFINE_integer("seed", 0, "Of the random draw.", 0, 2**31 - 1, values)
    text = "Show the guard's answers, though they may sway the labels."
    flags.DEFINE_bool("answers", False, text, values)
    options.define_class_names(values)


def _new_sheet(name: str) -> Path:
    """Neither it nor its review may exist, since labels would be lost with them."""
    out = options.output_file(name, [])
    if out.suffix.lower() != ".csv":
        raise InputError(f"--out={name} is a sheet, so its name must end in .csv.")
    for path in filter(Path.exists, (out, sheets.review_path(out))):
        raise InputError(
            f"{path} exists, and labels may be lost with it. Delete it, or choose "
            "another --out."
        )
    return out


def run(values: flags.FlagValues, paths: list[Path]) -> None:
    out = _new_sheet(values.out or str(paths[1].parent / f"{paths[1].stem}.csv"))
    with options.stages() as stage:
        detector = options.detector_in(paths[0])
        names = options.class_names(values.class_names)
        rows = options.rows_for(detector, paths[1], names)
        stage("choosing")
        asked = options.given(values, ["audit", "budget"])
        asked["groups"] = table.groups_of(detector, rows)
        with saved.errors_in(rows.path):
            key = jax.random.key(values.seed)
            picked = review(detector, rows.activations, key, **asked)
        answers, ends = {}, table.ends(detector, rows)
        if values.answers:
            answers = table.predictions(detector, rows, table.evaluated(detector, rows))
    sheets.write(out, detector, picked, rows, answers, ends)
    print(
        f"Wrote {out}, with {len(picked.rows):,} of {len(rows.activations):,} rows to "
        f"label. Keep {sheets.review_path(out).name} beside it.\n"
        + typed_labels.instruction(detector.method.output, rows.columns)
    )
