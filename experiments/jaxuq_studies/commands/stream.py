"""`jaxuq stream`: guards through real drift, with the labels that come back."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path

import pandas as pd
from absl import flags

import jaxuq
from jaxuq import InputError
from jaxuq_studies.commands import seeded
from jaxuq_studies.commands.progress import progress
from jaxuq_studies.compare.problems import pretrained
from jaxuq_studies.files import expanded
from jaxuq_studies.models import minilm
from jaxuq_studies.reporting import results
from jaxuq_studies.stream import classifiers, figures, problems

ARGUMENTS = ""

_SHIPPED = "speakers", "speakers_reversed"
_STREAMS = *_SHIPPED, *problems.TABLES, "banking"


def define(values: flags.FlagValues) -> None:
    texts = {
        "streams": (
            None,
            f"Any of {', '.join(_STREAMS)}, or all. By default the spoken digits in "
            "both orders, and each stream whose file is given.",
        ),
        "methods": (",".join(classifiers.METHODS), "The guards of classifiers."),
        "electricity": (None, "The CSV of the stream electricity."),
        "weather": (None, "The CSV of the stream weather."),
        "minilm": (minilm.NAME, "For banking: a name on the hub, or a folder."),
        "out": ("results/stream", "The folder for the results."),
    }
    values.define_each(flags.DEFINE_string, texts)
    text = "The share of the accepted rows that get a label."
    flags.DEFINE_float("audit", 0.05, text, 0.001, 1, values)
    seeded.define(values)


def _names(values: flags.FlagValues) -> list[str]:
    if values.streams is None:
        return [*_SHIPPED, *(x for x in problems.TABLES if values[x].value)]
    chosen = values.parse_choices("streams", values.streams, [*_STREAMS, "all"])
    return [*(_STREAMS if "all" in chosen else chosen)]


def _source(values: flags.FlagValues, name: str) -> Callable[[int], problems.Stream]:
    """The stream for each seed. Its data are checked now, before any work."""
    if name in _SHIPPED:
        return functools.partial(problems.speakers, reverse=name != _SHIPPED[0])
    if name == "banking":
        library = pretrained.Library(expanded(values.out), minilm=values.minilm)
        library.check([name])
        return functools.partial(problems.banking, library)
    if not (path := values[name].value):
        raise InputError(
            f"The stream {name} does not ship with jaxuq. Give --{name}=FILE, which "
            "docs/stream.md describes."
        )
    return problems.table(name, expanded(path))


def run(values: flags.FlagValues, paths: list[Path]) -> None:
    say, seeds = progress(), seeded.seeds(values)
    methods = values.parse_choices("methods", values.methods, classifiers.METHODS)
    results.check_writable(expanded(values.out))
    sources = {name: _source(values, name) for name in _names(values)}

    rows: list[dict[str, object]] = []
    for name, seed in itertools.product(sources, seeds):
        stream = sources[name](seed)
        default = jaxuq.fit(*stream.train)
        for method in methods:
            place = {"stream": name, "seed": seed, "method": method}
            batches = classifiers.run(stream, method, default, values.audit, seed)
            rows += [place | {"max_error": stream.max_error} | x for x in batches]
        say(f"{name}, seed {seed} done")
    seeded.conclude(values, pd.DataFrame(rows), "stream", figures, [*sources], say)
