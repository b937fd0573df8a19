"""`jaxuq regression`: regressors trained without some of their inputs."""

import itertools
from collections.abc import Callable
from pathlib import Path

import pandas as pd
from absl import flags

from jaxuq import InputError
from jaxuq_studies.commands import seeded
from jaxuq_studies.commands.progress import progress
from jaxuq_studies.data import compounds, tabular
from jaxuq_studies.files import expanded
from jaxuq_studies.regression import figures, materials, materials_figures, study
from jaxuq_studies.regression.study import Region, Settings
from jaxuq_studies.reporting import results

ARGUMENTS = ""

_TASKS = {"matbench": compounds.TASKS} | {name: (name,) for name in compounds.TASKS}
_SOURCES = *tabular.PUBLIC, *_TASKS
_FOR_TABLES = "column", "regions", "target", "ignore", "categories", "decimal", "passes"


def define(values: flags.FlagValues) -> None:
    texts = {
        "table": (None, f"A CSV file, or {', '.join(_SOURCES)}; else all of these."),
        "column": (None, "The input that has the regions; else the first numeric one."),
        "regions": ("90,100:40,60", "Pairs of its percentiles, to hold out in turn."),
        "out": ("results/regression", "The folder for the results."),
    }
    values.define_each(flags.DEFINE_string, texts)
    lists = {
        "target": (None, "The columns to predict."),
        "ignore": (None, "Columns to leave out."),
        "categories": (None, "Columns whose numbers are only names."),
    }
    values.define_each(flags.DEFINE_list, lists)
    flags.DEFINE_enum("decimal", None, [".", ","], "The mark, if not a point.", values)
    seeded.define(values)
    usual = Settings()
    counts = {
        "steps": (usual.steps, "Training steps for each network."),
        "members": (
            usual.members,
            f"Networks in the ensemble; for Matbench, {materials.MEMBERS}.",
        ),
        "passes": (usual.passes, "MC-dropout passes."),
    }
    values.define_each(flags.DEFINE_integer, counts, lower_bound=2)


def _regions(values: flags.FlagValues) -> list[Region]:
    text = values.regions
    ends = values.parse_numbers("regions", text)
    regions = list(dict.fromkeys(map(Region, ends[::2], ends[1::2])))
    if len(ends) % 2 or not ends or not all(0 <= a < b <= 100 for a, b in regions):
        raise InputError(
            f"--regions takes pairs of percentiles, such as 90,100:40,60, not {text!r}."
        )
    return regions


def _run_tables(values: flags.FlagValues, say: Callable[[str], None]) -> None:
    regions, seeds = _regions(values), seeded.seeds(values)
    settings = Settings(values.steps, values.members, values.passes)
    targets, ignore, categories = (
        [name.lower() for name in names or ()]
        for names in (values.target, values.ignore, values.categories)
    )
    column = values.column and values.column.strip().lower()
    found = [
        tabular.load(source, targets, column, ignore, categories, values.decimal)
        for source in ([values.table] if values.table else tabular.PUBLIC)
    ]
    for table, region in itertools.product(found, regions):
        region.rows(table)

    for table in found:
        say(table.summary)
    parts = []
    for table, region, seed in itertools.product(found, regions, seeds):
        parts.append(study.run(table, region, seed, settings))
        say(f"{table.name} without percentiles {region}: seed {seed} done")
    rows = pd.concat(parts, ignore_index=True)
    data = [table.summary for table in found]
    seeded.conclude(values, rows, "regression", figures, data, say)


def _run_materials(values: flags.FlagValues, say: Callable[[str], None]) -> None:
    tasks, seeds = _TASKS[values.table or "matbench"], seeded.seeds(values)
    members = values.members if values["members"].present else materials.MEMBERS
    parts = []
    for task, seed in itertools.product(map(compounds.load, tasks), seeds):
        parts.append(materials.run(task, seed, values.steps, members))
        say(f"{task.name} without {', '.join(materials.UNSEEN)}: seed {seed} done")
    rows, data = (
        pd.concat(parts, ignore_index=True),
        {"tasks": tasks, "members": members},
    )
    seeded.conclude(
        values, rows, "materials", materials_figures, data, say, "materials"
    )


def run(values: flags.FlagValues, paths: list[Path]) -> None:
    say = progress()
    results.check_writable(expanded(values.out))
    if values.table not in _TASKS:
        _run_tables(values, say)
    elif given := [name for name in _FOR_TABLES if values[name].present]:
        raise InputError(f"--{given[0]} is for tables, not for Matbench. Leave it out.")
    if not values.table or values.table in _TASKS:
        _run_materials(values, say)
