"""`jaxuq report`: an HTML page on saved activations."""

from pathlib import Path

from absl import flags

from jaxuq._cli import options
from jaxuq._detector.identity import MODEL_CHANGED
from jaxuq._io.files import atomic, expanded
from jaxuq._io.storage import load, load_metadata
from jaxuq._report import groups, news, page

ARGUMENTS = "DETECTOR ROWS"


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("out", "report.html", "The file to write.", values)
    flags.DEFINE_string("novel", None, "A file of unfamiliar rows to compare.", values)
    text = "A file of familiar rows, beside which to find what is new."
    flags.DEFINE_string("held_out", None, text, values)
    flags.DEFINE_integer("least", 25, "The most rows in each list.", 1, None, values)
    options.define_class_names(values)


def run(values: flags.FlagValues, paths: list[Path]) -> None:
    novel_path = expanded(values.novel) if values.novel else None
    held_out_path = expanded(values.held_out) if values.held_out else None
    names_path = options.class_names_file(values.class_names)
    out = options.output_file(
        values.out, [*paths, novel_path, held_out_path, names_path]
    )
    with options.stages() as stage:
        detector = load(paths[0])
        names = options.class_names(values.class_names)
        rows = options.rows_for(detector, paths[1], names)
        novel = options.rows_for(detector, novel_path) if novel_path else None
        stage("scoring")
        scored = groups.split(detector, rows, novel)
        found = None
        if held_out_path and not scored.changed:
            stage("searching for clusters")
            found = news.of(detector, rows, options.rows_for(detector, held_out_path))
        stage("drawing")
        metadata = load_metadata(paths[0])
        html = page.render(detector, scored, rows, values.least, metadata, found)
    with atomic(out) as scratch:
        scratch.write_text(html, encoding="utf-8", errors="backslashreplace")
    options.announce(out, f"Wrote {out}")
    for path in scored.changed:
        options.alert(f"{path}: {MODEL_CHANGED}")
