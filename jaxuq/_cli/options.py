"""Defining flags and parsing their values, for every command."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rich.console
import rich.progress
from absl import flags

from jaxuq._core.types import InputError
from jaxuq._detector.detector import Detector, check_detector
from jaxuq._io import saved, sheets
from jaxuq._io.files import expanded, file_path, is_stdout
from jaxuq._io.room import is_out_of_memory
from jaxuq._io.storage import load
from jaxuq._methods import LatentGaussian


def define(
    values: flags.FlagValues,
    kind: Callable[..., Any],
    described: Mapping[str, tuple[Any, str]],
    **bounds: float,
) -> None:
    """Defines flags of one `kind`, each from its name, default and help."""
    for name, (default, text) in described.items():
        kind(name, default, text, flag_values=values, **bounds)


def given(values: flags.FlagValues, names: Sequence[str]) -> dict[str, Any]:
    """The values of those of these flags that the user gave."""
    return {name: values[name].value for name in names if values[name].present}


@contextlib.contextmanager
def stages() -> Iterator[Callable[[str], None]]:
    """Yields a function that names the work in hand, which only a terminal shows.

    Work that runs out of memory ends in a message.
    """
    display = rich.progress.Progress(
        rich.progress.SpinnerColumn(),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        console=rich.console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )
    task = display.add_task("reading", total=None)
    try:
        with contextlib.nullcontext() if display.disable else display:
            yield lambda text: display.update(task, description=text, refresh=True)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            "There is not enough memory for these rows. Free some, or split the rows "
            "among several files."
        ) from error


def define_class_names(values: flags.FlagValues) -> None:
    text = (
        "Names between commas, a text file with one a line, or an .npz that has them."
    )
    flags.DEFINE_string("class_names", None, text, values)


def class_names_file(text: str | None) -> Path | None:
    """The file that `--class_names` names, unless it lists the names itself."""
    if text is None or ("," in text and not os.path.exists(expanded(text))):  # noqa: PTH110
        return None
    return expanded(text)


def class_names(text: str | None) -> np.ndarray | None:
    if path := class_names_file(text):
        return saved.read_class_names(path)
    return None if text is None else np.array([x.strip() for x in text.split(",")])


def detector_in(path: Path) -> Detector:
    """Refuses the file of a review or a monitor."""
    detector = load(path)
    with saved.errors_in(path):
        check_detector(detector)
    return detector


def rows_and_sheets(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The files of rows among some arguments, and the sheets."""
    labelled = [x for x in paths if x.suffix.lower() in sheets.SUFFIXES]
    if not (rows := [x for x in paths if x not in labelled]):
        raise InputError("Give a file of rows too, as an .npz or a .safetensors.")
    return rows, labelled


def rows_for(
    detector: Detector, path: Path, class_names: np.ndarray | None = None
) -> saved.Saved:
    """A file's rows, with the layers and the kind of output that the detector reads."""
    return saved.read(path, detector.layers, class_names, detector._signature.any_rank)


def output_file(name: str, inputs: Sequence[Path | None], flag: str = "out") -> Path:
    """The file that a `flag` names, unless writing it would destroy an input."""
    out = file_path(name)
    # As it is written: `new/../a` is `a`, even if there is no folder `new`.
    target = Path(os.path.realpath(out))
    if target.is_file() and any(
        p and p.exists() and p.samefile(target) for p in inputs
    ):
        raise InputError(f"--{flag}={name} is also an input. Choose another name.")
    return out


def announce(out: Path, text: str) -> None:
    """Prints `text`, to standard error if standard output has the file's content."""
    print(text, file=sys.stderr if is_stdout(out) else sys.stdout)


def alert(text: str) -> None:
    """Prints a warning that no filter on warnings can hide."""
    print(f"warning: {text}", file=sys.stderr)


def items(text: str) -> list[str]:
    """The items of a list, between commas, spaces or the like."""
    return re.findall(r"[^\s,;:+()\[\]]+", text.lower())


def numbers(name: str, text: str) -> list[float]:
    try:
        return [float(item) for item in items(text)]
    except ValueError as error:
        raise InputError(f"--{name} takes numbers, not {text!r}.") from error


def percentiles(text: str) -> tuple[tuple[float, float], ...]:
    values = numbers("percentiles", text)
    if not values or len(values) % 2:
        raise InputError(
            f"--percentiles takes pairs, such as 3,50 or 2,10:3,50, not {text!r}."
        )
    pairs = dict.fromkeys(zip(values[::2], values[1::2], strict=True))
    for pair in pairs:
        LatentGaussian(*pair)  # Refuses a pair that is out of order.
    return tuple(pairs)


def choices(name: str, text: str, known: Sequence[str]) -> tuple[str, ...]:
    chosen = tuple(dict.fromkeys(item.replace("-", "_") for item in items(text)))
    if not chosen or not set(chosen) <= set(known):
        raise InputError(f"--{name} takes any of {','.join(known)}, not {text!r}.")
    return chosen


class Flags(flags.FlagValues):
    """What every command gets as its `values`.

    It brings this file's parsers to the studies, which import no private name.
    """

    define_each = define
    parse_items = staticmethod(items)
    parse_numbers = staticmethod(numbers)
    parse_percentiles = staticmethod(percentiles)
    parse_choices = staticmethod(choices)
