"""`jaxuq adapt`: a detector that also stops the clusters in saved traffic."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from jaxuq._cli import calibrating, options
from jaxuq._core import checks
from jaxuq._core.types import Activations, InputError
from jaxuq._detector.detector import Detector
from jaxuq._io import saved, sheets
from jaxuq._io.files import expanded
from jaxuq._io.storage import load_metadata, save
from jaxuq._report import table
from jaxuq._traffic.adapting import adapt
from jaxuq._traffic.clusters import FALSE_ALARM, Cluster, discover
from jaxuq._traffic.survey import FEWEST_TRAFFIC

ARGUMENTS = "DETECTOR TRAFFIC..."


def define(values: flags.FlagValues) -> None:
    texts = {
        "out": ("adapted.safetensors", "The file to write."),
        "held_out": (None, "A file of familiar rows, with any labels. It is needed."),
        "clusters": (
            None,
            "Those to stop, such as 1,3 in the report. By default, all.",
        ),
    }
    options.define(values, flags.DEFINE_string, texts)
    text = "The chance of finding a cluster in clean traffic."
    flags.DEFINE_float("false_alarm", FALSE_ALARM, text, flag_values=values)
    text = "Learn from the traffic's own `labels`, as from any sheets among the files."
    flags.DEFINE_bool("marked", False, text, values)
    calibrating.define(values)


def _arguments(
    values: flags.FlagValues, detector: Detector, held_out: saved.Saved
) -> dict[str, Any]:
    """The keywords of `calibrate`: from the flags, the file and the old request."""
    labels = calibrating.labels(
        held_out, detector.method, calibrating.needs_labels(values)
    )
    arguments = calibrating.asked(values) | calibrating.arrays(held_out, labels)
    if detector._calibration is None:
        return arguments
    with saved.errors_in(held_out.path):
        return detector._calibration.request.repeated(arguments)


def _chosen(text: str | None, found: list[Cluster]) -> dict[int, Cluster]:
    numbered = dict(enumerate(found, 1))
    if text is None:
        return numbered
    wanted = options.numbers("clusters", text)
    if not wanted or not set(wanted) <= numbered.keys():
        raise InputError(
            f"--clusters={text} is not among the {len(found)} that were found, which "
            "count from 1. `jaxuq report --held_out` lists them."
        )
    return {number: x for number, x in numbered.items() if number in wanted}


def _marks(
    detector: Detector, rows: saved.Saved, sheet: sheets.Sheet | None, use_own: bool
) -> np.ndarray:
    """A label for each row, from its sheet or else from its file, or -100."""
    output, count = detector.method.output, len(rows.activations)
    marks = np.full((count, *[rows.columns] * output.has_parts), checks.IGNORED)
    if use_own and rows.labels is not None:
        # A model that has no classes can still have rows marked `OTHER`.
        is_checked = output.outcomes(rows.columns)
        marks = rows.known_labels(output) if is_checked else rows.labels
    if sheet:
        marks[sheet.review.rows[sheet.given]] = sheet.labels[sheet.given]
    return marks


def _marked(
    detector: Detector, paths: list[Path], sheet_paths: list[Path], use_own: bool
) -> np.ndarray | None:
    """The labels of all the traffic, if any are to be used."""
    if not (sheet_paths or use_own):
        return None
    if not detector.method.output.ignores:
        raise InputError(
            "Sheets and --marked give classes, which a regressor lacks. Give its "
            "targets to `jaxuq update` first, and leave them out here."
        )
    returned = [sheets.read(path, detector) for path in sheet_paths]
    parts, matched = [], []
    for path in paths:
        rows = options.rows_for(detector, path)
        if sheet := sheets.of_rows(rows, returned):
            matched.append(sheet.path)
        parts.append(_marks(detector, rows, sheet, use_own))
    sheets.check_matched(returned, matched)
    marked = np.concatenate(parts)
    if (marked == checks.IGNORED).all():
        raise InputError(
            "No row of the traffic has a label. Fill in a sheet, or for --marked save "
            f"an array named 'labels', with {checks.IGNORED} for a row that has none."
        )
    return marked


def _stopped(detector: Detector, paths: list[Path]) -> np.ndarray | None:
    """Which rows of the traffic it rejects, unless it needs groups that they lack."""
    parts = []
    for rows in (options.rows_for(detector, path) for path in paths):
        if detector._by_group and rows.groups is None:
            return None
        parts.append(~table.evaluated(detector, rows).verdict.accepted)
    return np.concatenate(parts)


def _outcome(
    number: int, cluster: Cluster, is_chosen: bool, stopped: np.ndarray | None
) -> str:
    text = f"Cluster {number} is {cluster.share:.1%} of the traffic"
    if stopped is not None:
        text += f", and {stopped[cluster.rows].mean():.0%} of its rows are now stopped"
    return f"{text}." + " It was left alone." * (not is_chosen)


def run(values: flags.FlagValues, paths: list[Path]) -> None:
    if not values.held_out:
        raise InputError(
            "Give --held_out=FILE: familiar rows, kept out of training, which the "
            "traffic is compared with."
        )
    held_out_path = expanded(values.held_out)
    files, sheet_paths = options.rows_and_sheets(paths[1:])
    inputs = [*paths, held_out_path, *map(sheets.review_path, sheet_paths)]
    out = options.output_file(values.out, inputs)
    with options.stages() as stage:
        detector = options.detector_in(paths[0])
        held_out = options.rows_for(detector, held_out_path)
        arguments = _arguments(values, detector, held_out)
        marked = _marked(detector, files, sheet_paths, values.marked)

        def traffic() -> Iterator[Activations]:
            for count, path in enumerate(files, 1):
                stage(f"reading the traffic: file {count} of {len(files)}")
                rows = options.rows_for(detector, path).activations
                with saved.errors_in(path):
                    checks.conform(rows, detector._signature)
                yield rows
            stage("searching and learning")

        found, familiar = [], held_out.activations
        is_searched = marked is None or (
            len(marked) >= FEWEST_TRAFFIC and detector.method.scores_novelty
        )
        if is_searched:
            found = discover(detector, traffic, familiar, values.false_alarm)
        chosen = _chosen(values.clusters, found)
        with saved.errors_in(held_out.path):
            clusters = [*chosen.values()]
            adapted = adapt(
                detector, traffic, familiar, clusters, marked=marked, **arguments
            )
        stopped = _stopped(adapted, files) if found else None
    save(adapted, out, metadata=load_metadata(paths[0]))
    lines = [_outcome(i, x, i in chosen, stopped) for i, x in enumerate(found, 1)]
    only = ", so the detector is only calibrated anew" * (marked is None)
    lines = lines or [f"No cluster was found{only}."]
    options.announce(out, "\n".join([*lines, f"Wrote {out}: {adapted}"]))
