"""`jaxuq update`: a detector that has learnt from the labels on some sheets."""

from pathlib import Path

from absl import flags

from jaxuq._cli import options
from jaxuq._core.types import InputError
from jaxuq._io import saved, sheets
from jaxuq._io.files import expanded
from jaxuq._io.storage import load_metadata, save
from jaxuq._review.updating import update

ARGUMENTS = "DETECTOR SHEET..."


def define(values: flags.FlagValues) -> None:
    texts = {
        "out": ("updated.safetensors", "The file to write."),
        "review": (None, "The sheets' review, if it does not lie beside them."),
    }
    options.define(values, flags.DEFINE_string, texts)
    text = "The share of the labels that you know to be wrong."
    flags.DEFINE_float("noise", 0.0, text, flag_values=values)


def run(values: flags.FlagValues, paths: list[Path]) -> None:
    kept_in = expanded(values.review) if values.review else None
    inputs = [*paths, kept_in, *map(sheets.review_path, paths[1:])]
    out, lines = options.output_file(values.out, inputs), []
    with options.stages() as stage:
        detector = options.detector_in(paths[0])
        for path in paths[1:]:
            stage(f"learning from {path.name}")
            sheet, before = sheets.read(path, detector, kept_in), detector
            if not sheet.given.any():
                raise InputError(f"{path} has no label yet. Fill some in, and save it.")
            with saved.errors_in(path):
                detector = update(
                    before, sheet.review, sheet.labels, noise=values.noise
                )
            lines.append(
                f"{path}: {sheet.given.sum():,} of {len(sheet.given):,} rows have a "
                "label." + " The detector had learnt them all." * (detector is before)
            )
    save(detector, out, metadata=load_metadata(paths[0]))
    options.announce(out, "\n".join([*lines, f"Wrote {out}"]))
