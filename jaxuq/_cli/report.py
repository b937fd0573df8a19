"""`jaxuq report`: an HTML page on files of saved activations, in the order of time."""

import json
from collections.abc import Iterator
from pathlib import Path

from absl import flags

from jaxuq._cli import options
from jaxuq._core.types import InputError
from jaxuq._detector.identity import MODEL_CHANGED
from jaxuq._io import sheets
from jaxuq._io.files import atomic, expanded, is_stdout
from jaxuq._io.saved import Saved
from jaxuq._io.storage import load_metadata
from jaxuq._report import groups, history, news, page, summary

ARGUMENTS = "DETECTOR ROWS..."


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("out", "report.html", "The file to write.", values)
    text = "Also write the figures as JSON: beside the page, or with =FILE there."
    as_text = flags.ArgumentParser[str]()  # A bare --json gives it "true".
    values["json"] = flags.Flag(as_text, None, "json", "false", text, boolean=True)
    flags.DEFINE_string("novel", None, "A file of unfamiliar rows to compare.", values)
    text = "A file of familiar rows, beside which to find what is new."
    flags.DEFINE_string("held_out", None, text, values)
    flags.DEFINE_integer("least", 25, "The most rows in each list.", 1, None, values)
    options.define_class_names(values)


def _json_file(given: str, out: Path, inputs: list[Path | None]) -> Path | None:
    if given == "false":
        return None
    name = str(out.with_suffix(".json")) if given == "true" else given
    if (path := options.output_file(name, inputs, "json")).resolve() == out.resolve():
        raise InputError(f"The page and the JSON would both be {out}. Name another.")
    return path


def run(values: flags.FlagValues, paths: list[Path]) -> None:
    files, sheet_paths = options.rows_and_sheets(paths[1:])
    novel_path = expanded(values.novel) if values.novel else None
    held_out_path = expanded(values.held_out) if values.held_out else None
    inputs = [*paths, novel_path, held_out_path, *map(sheets.review_path, sheet_paths)]
    inputs.append(options.class_names_file(values.class_names))
    out = options.output_file(values.out, inputs)
    json_path = _json_file(values.json, out, inputs)
    with options.stages() as stage:
        detector = options.detector_in(paths[0])
        names = options.class_names(values.class_names)
        returned = [sheets.read(path, detector) for path in sheet_paths]

        def each(work: str) -> Iterator[Saved]:
            """Holds one file at a time."""
            for count, path in enumerate(files, 1):
                stage(f"{work}: file {count} of {len(files)}")
                yield options.rows_for(detector, path, names)

        clusters, weeks = None, []
        if held_out_path:
            held_out = options.rows_for(detector, held_out_path)
            clusters = news.search(detector, each("searching"), len(files), held_out)
        for place, rows in enumerate(each("scoring")):
            sheet = sheets.of_rows(rows, returned)
            weeks.append(history.week(detector, rows, sheet, place, clusters or []))
        sheets.check_matched(returned, [x.sheet for x in weeks if x.sheet])
        if all(week.model_changed for week in weeks):
            clusters = None

        stage("drawing")
        past = history.History(detector, paths[0], held_out_path, weeks, clusters)
        novel = options.rows_for(detector, novel_path) if novel_path else None
        last = groups.split(detector, rows, novel)
        figures, metadata = summary.of(past, last), load_metadata(paths[0])
        html = page.render(figures, past, last, rows, values.least, metadata)
    with atomic(out) as scratch:
        scratch.write_text(html, encoding="utf-8", errors="backslashreplace")
        if json_path:
            with atomic(json_path) as data:
                data.write_text(json.dumps(figures, indent=1, allow_nan=False), "utf-8")
    text = f"Wrote {out}" + f" and {json_path}" * bool(json_path)
    options.announce(json_path if json_path and is_stdout(json_path) else out, text)
    changed = [x.path for x in weeks if x.model_changed] + last.changed
    for path in dict.fromkeys(changed):
        options.alert(f"{path}: {MODEL_CHANGED}")
