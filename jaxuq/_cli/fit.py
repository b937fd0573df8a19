"""`jaxuq fit`: a detector from saved activations."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from absl import flags

from jaxuq._cli import calibrating, options
from jaxuq._core import checks
from jaxuq._core.types import InputError
from jaxuq._data.labels import real_positions
from jaxuq._data.source import Batch
from jaxuq._detector.calibration.chain import calibrate
from jaxuq._detector.fitting import fit_batches
from jaxuq._detector.splitting import fit_and_calibrate
from jaxuq._io import saved
from jaxuq._io.files import expanded
from jaxuq._io.storage import save
from jaxuq._kinds import Output
from jaxuq._methods import METHODS, Combined, Method
from jaxuq._methods.defaults import method_for
from jaxuq._methods.registry import name_of

ARGUMENTS = "TRAIN..."

_NAMES = [name for name in METHODS if name != "combined"]
_TEXTS = {
    "percentiles": (None, "Alpha and beta, such as 3,50."),
    "covariance": (None, "full, or shared by all classes."),
    "labels": (None, "What probe's labels are: right, for booleans, or classes."),
    "rare_classes": (None, "error, or always reject them."),
}
_COUNTS = {
    "rows": (None, "The most training rows to sample."),
    "patches": (None, "The most patches for a class."),
    "landmarks": (None, "The most rows that multi_label compares a row with."),
    "components": (None, "The most Gaussians for a class, in mixture."),
    "dimensions": (None, "Principal axes, in mixture, vim and sirc."),
    "k": (None, "Which neighbour to measure to, or how many nnguide averages."),
    "top": (None, "How many of the largest probabilities gen sums over."),
}
_NUMBERS = {
    "ridge": (None, "Added to the standardised covariance."),
    "well_predicted": (None, "The share of training rows that regression keeps."),
    "gamma": (None, "The exponent of gen."),
}
_SWITCHES = {
    "relative": (None, "Measure mahalanobis against one Gaussian for all rows."),
    "sigmoid": (None, "Read 'logits' as the outputs of sigmoids, in multi_label."),
    "normalize": (None, "Unit-length rows, in mahalanobis; --nonormalize for knn."),
}
_SETTINGS = (*_TEXTS, *_COUNTS, *_NUMBERS, *_SWITCHES)


def define(values: flags.FlagValues) -> None:
    texts = {
        "out": ("detector.safetensors", "The file to write."),
        "method": (
            None,
            f"One of {', '.join(_NAMES)}, or several to combine. By default, the "
            "recommended one for the arrays that the first file has.",
        ),
        "held_out": (None, "A file of rows to calibrate on, with any labels."),
    }
    options.define(values, flags.DEFINE_string, texts | _TEXTS)
    flags.DEFINE_list("layers", None, "Arrays to use. By default, all.", values)
    options.define(values, flags.DEFINE_integer, _COUNTS)
    options.define(values, flags.DEFINE_bool, _SWITCHES)
    options.define(values, flags.DEFINE_float, _NUMBERS)
    calibrating.define(values)
    flags.DEFINE_bool("split", False, "Calibrate on half of the one file.", values)


def _takes(name: str, setting: str) -> bool:
    fields = [field.name for field in dataclasses.fields(METHODS[name])]
    return ("alpha" if setting == "percentiles" else setting) in fields


def _method(values: flags.FlagValues, default: Method) -> Method:
    settings = options.given(values, _SETTINGS)
    if values.method is None and not settings:
        return default
    if values.method is not None:
        names = options.choices("method", values.method, _NAMES)
    elif default.needs_labels and not all(
        _takes(name_of(default), x) for x in settings
    ):
        names = ("subspaces",)  # Its flags have always worked with no --method.
    else:
        names = (name_of(default),)
        settings = {k: x for k, x in vars(default).items() if k in _SWITCHES} | settings
    for setting in settings:
        if not any(_takes(name, setting) for name in names):
            takers = " or ".join(name for name in _NAMES if _takes(name, setting))
            raise InputError(f"--{setting} applies only to --method={takers}.")
    if settings.pop("percentiles", None) is not None:
        pair, *others = options.percentiles(values.percentiles)
        if others:
            raise InputError("--percentiles takes one pair here, such as 3,50.")
        settings["alpha"], settings["beta"] = pair
    methods = [
        METHODS[name](**{k: v for k, v in settings.items() if _takes(name, k)})
        for name in names
    ]
    return Combined(methods) if len(methods) > 1 else methods[0]


def _check_calibration(
    values: flags.FlagValues, method: Method, paths: list[Path]
) -> None:
    if values.split and (values.held_out or len(paths) > 1):
        raise InputError("--split takes one file, and no --held_out.")
    source = "--held_out=FILE: rows kept out of training. Or use --split on one file."
    calibrates = values.held_out or values.split
    if (asked := calibrating.asked(values)) and not calibrates:
        raise InputError(f"--{next(iter(asked))} needs {source}")
    if not method.bounded and not calibrates:
        raise InputError(
            f"--method={values.method} has no threshold of its own. Set one with "
            + source
        )
    if values.held_out and any(map(expanded(values.held_out).samefile, paths)):
        raise InputError(
            "--held_out is a training file. Give rows kept out of training."
        )


def _plan(values: flags.FlagValues, path: Path) -> tuple[Method, list[str], str]:
    """From the first file: the method, the layers, and a note on what it lacks."""
    named = [METHODS[x] for x in options.items(values.method or "") if x in METHODS]
    kinds = [x.output for x in named if isinstance(x.output, Output)]  # Or a property
    any_rank = any(kind.any_rank for kind in kinds)
    first = saved.read(path, values.layers or None, any_rank=any_rank)
    columns = first.activations.logits.shape[1]
    lacks = "labels" if columns else "logits"
    labelled = bool(columns) and first.labels is not None
    note = f"\n{path} has no array named {lacks!r}, so this detects novel inputs alone."
    labels = first.labels if labelled and values.method is None else None
    with saved.errors_in(path):
        default = method_for(first.activations, labels)
    method = _method(values, default)
    chosen = labelled or values.method is not None
    return method, list(first.activations.layers), "" if chosen else note


def _batch(rows: saved.Saved, method: Method) -> Batch:
    """A training file's rows, checked here so that a fault names the file."""
    # Labels also balance the sample, for a method that can do without.
    usable = rows.labels is not None and rows.activations.logits.shape[1]
    labels = rows.known_labels(method.output) if method.needs_labels or usable else None
    count, columns = rows.activations.logits.shape
    real = real_positions((count,), columns, None, labels, method.output)
    kept = rows.activations[real.flat] if len(real.flat) < count else rows.activations
    with saved.errors_in(rows.path):
        checks.check_finite(kept, real.numbering)
    return rows.activations, labels


def run(values: flags.FlagValues, paths: list[Path]) -> None:
    held_out_path = expanded(values.held_out) if values.held_out else None
    out = options.output_file(values.out, [*paths, held_out_path])
    with options.stages() as stage:
        method, layers, note = _plan(values, paths[0])
        _check_calibration(values, method, paths)
        held_out_path = paths[0] if values.split else held_out_path
        read = functools.partial(saved.read, any_rank=method.output.any_rank)
        held_out = read(held_out_path, layers) if held_out_path else None
        names: dict[Path, np.ndarray] = {}
        held_out = held_out.in_order_of(names) if held_out else None
        needed = calibrating.needs_labels(values) or (
            values.split and method.needs_labels
        )
        labels = calibrating.labels(held_out, method, needed) if held_out else None

        def batches() -> Iterator[Batch]:
            for count, path in enumerate(paths, 1):
                stage(f"fitting: file {count} of {len(paths)}")
                yield _batch(read(path, layers).in_order_of(names), method)
            stage("fitting")

        if held_out is None:
            detector = fit_batches(batches, method)
        else:
            finish = (
                functools.partial(fit_and_calibrate, method=method)
                if values.split
                else functools.partial(calibrate, fit_batches(batches, method))
            )
            stage("calibrating")
            asked = calibrating.asked(values) | calibrating.arrays(held_out, labels)
            with saved.errors_in(held_out.path):
                detector = finish(held_out.activations, **asked)
    save(detector, out)
    options.announce(out, f"Wrote {out}: {detector}{note}")
