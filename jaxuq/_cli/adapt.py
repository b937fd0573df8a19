"""`jaxuq adapt`: a detector that also stops the clusters in saved traffic."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import flags

from jaxuq._cli import calibrating, options
from jaxuq._core import checks
from jaxuq._core.types import Activations, InputError
from jaxuq._detector.detector import Detector
from jaxuq._io import saved
from jaxuq._io.files import expanded
from jaxuq._io.storage import load, load_metadata, save
from jaxuq._traffic.adapting import adapt
from jaxuq._traffic.clusters import FALSE_ALARM, Cluster, discover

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
    calibrating.define(values)


def _arguments(
    detector: Detector, held_out: saved.Saved, asked: dict[str, Any]
) -> dict[str, Any]:
    """The keywords of `calibrate`: from the flags, the file and the old request."""
    labels = calibrating.labels(held_out, detector.method, "max_error" in asked)
    arguments = asked | calibrating.arrays(held_out, labels)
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


def run(values: flags.FlagValues, paths: list[Path]) -> None:
    if not values.held_out:
        raise InputError(
            "Give --held_out=FILE: familiar rows, kept out of training, which the "
            "traffic is compared with."
        )
    held_out_path, asked = expanded(values.held_out), calibrating.asked(values)
    out = options.output_file(values.out, [*paths, held_out_path])
    with options.stages() as stage:
        detector = load(paths[0])
        held_out = options.rows_for(detector, held_out_path)
        arguments = _arguments(detector, held_out, asked)

        def traffic() -> Iterator[Activations]:
            for count, path in enumerate(paths[1:], 1):
                stage(f"reading the traffic: file {count} of {len(paths) - 1}")
                rows = options.rows_for(detector, path).activations
                with saved.errors_in(path):
                    checks.conform(rows, detector._signature)
                yield rows
            stage("searching and learning")

        found = discover(detector, traffic, held_out.activations, values.false_alarm)
        chosen = _chosen(values.clusters, found)
        with saved.errors_in(held_out.path):
            adapted = adapt(
                detector,
                traffic,
                held_out.activations,
                [*chosen.values()],
                **arguments,
            )
    save(adapted, out, metadata=load_metadata(paths[0]))
    lines = [
        f"Cluster {number} is {x.share:.1%} of the traffic, and is "
        + ("stopped." if number in chosen else "left alone.")
        for number, x in enumerate(found, 1)
    ] or ["No cluster was found, so the detector is only calibrated anew."]
    options.announce(out, "\n".join([*lines, f"Wrote {out}: {adapted}"]))
