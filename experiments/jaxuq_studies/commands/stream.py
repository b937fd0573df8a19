"""`jaxuq stream`: guards through real drift, with the labels that come back."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd
from absl import flags

from jaxuq import InputError
from jaxuq_studies.commands import seeded
from jaxuq_studies.commands.progress import progress
from jaxuq_studies.compare.problems import pretrained
from jaxuq_studies.files import expanded
from jaxuq_studies.models import minilm
from jaxuq_studies.reporting import results
from jaxuq_studies.stream import (
    classifiers,
    figures,
    problems,
    regressor_figures,
    regressors,
)

ARGUMENTS = ""

_SHIPPED = "speakers", "speakers_reversed"
_STREAMS = *_SHIPPED, *problems.TABLES, "banking"


def define(values: flags.FlagValues) -> None:
    texts = {
        "streams": (
            None,
            f"Any of {', '.join(_STREAMS)}, or all of those, and bikes. By default the "
            "spoken digits in both orders, and each stream whose file is given.",
        ),
        "methods": (",".join(classifiers.METHODS), "The guards of classifiers."),
        "electricity": (None, "The CSV of the stream electricity."),
        "weather": (None, "The CSV of the stream weather."),
        "bikes": (None, "The CSV of the stream bikes, which is a regressor's."),
        "minilm": (minilm.NAME, "For banking: a name on the hub, or a folder."),
        "out": ("results/stream", "The folder for the results."),
    }
    values.define_each(flags.DEFINE_string, texts)
    text = "The share of the accepted rows that get a label."
    flags.DEFINE_float("audit", 0.05, text, 0.001, 1, values)
    seeded.define(values)


def _names(values: flags.FlagValues) -> list[str]:
    if values.streams is None:
        return [*_SHIPPED, *(x for x in (*problems.TABLES, "bikes") if values[x].value)]
    chosen = values.parse_choices(
        "streams", values.streams, [*_STREAMS, "bikes", "all"]
    )
    if "all" not in chosen:
        return [*chosen]
    return [*_STREAMS, *["bikes"] * bool(values.bikes or "bikes" in chosen)]


def _file(values: flags.FlagValues, name: str) -> Path:
    if not (path := values[name].value):
        raise InputError(
            f"The stream {name} does not ship with jaxuq. Give --{name}=FILE, which "
            "docs/stream.md describes."
        )
    return expanded(path)


def _source(values: flags.FlagValues, name: str) -> Callable[[int], problems.Stream]:
    """The stream for each seed. Its data are checked now, before any work."""
    if name in _SHIPPED:
        return functools.partial(problems.speakers, reverse=name != _SHIPPED[0])
    if name == "banking":
        library = pretrained.Library(expanded(values.out), minilm=values.minilm)
        library.check([name])
        return functools.partial(problems.banking, library)
    return problems.table(name, _file(values, name))


def _run_classifiers(
    values: flags.FlagValues,
    sources: dict[str, Callable[[int], problems.Stream]],
    methods: Sequence[str],
    say: Callable[[str], None],
) -> None:
    rows: list[dict[str, object]] = []
    for name, seed in itertools.product(sources, seeded.seeds(values)):
        batches = classifiers.compared(sources[name](seed), methods, values.audit, seed)
        rows += [{"stream": name} | x for x in batches]
        say(f"{name}, seed {seed} done")
    seeded.conclude(values, pd.DataFrame(rows), "stream", figures, [*sources], say)


def _run_bikes(
    values: flags.FlagValues, series: regressors.Series, say: Callable[[str], None]
) -> None:
    parts, peers = list[pd.DataFrame](), regressors.peers()
    if "mapie" not in peers:
        say("bikes runs without MAPIE, which is not installed")
    for seed in seeded.seeds(values):
        parts += regressors.run(series, seed)
        say(f"bikes, seed {seed} done")
    rows, data = pd.concat(parts, ignore_index=True), {"peers": peers}
    seeded.conclude(values, rows, "stream_bikes", regressor_figures, data, say, "bikes")


def run(values: flags.FlagValues, paths: list[Path]) -> None:
    say, names = progress(), _names(values)
    methods = values.parse_choices("methods", values.methods, classifiers.METHODS)
    results.check_writable(expanded(values.out))
    sources = {name: _source(values, name) for name in names if name != "bikes"}
    series = regressors.bikes(_file(values, "bikes")) if "bikes" in names else None
    if sources:
        _run_classifiers(values, sources, methods, say)
    if series is not None:
        _run_bikes(values, series, say)
