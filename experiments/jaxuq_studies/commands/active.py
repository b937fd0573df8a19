"""`jaxuq active`: accuracy against labels spent, for several ways to choose them."""

import itertools
from pathlib import Path

import pandas as pd
from absl import flags

from jaxuq_studies.active import figures, study
from jaxuq_studies.commands import seeded, study_flags
from jaxuq_studies.commands.progress import progress
from jaxuq_studies.compare.problems import mnist
from jaxuq_studies.data import sources
from jaxuq_studies.data.datasets import digest
from jaxuq_studies.files import expanded
from jaxuq_studies.reporting import results

ARGUMENTS = ""


def define(values: flags.FlagValues) -> None:
    texts = {
        "methods": (",".join(study.STRATEGIES), "The ways to choose."),
        "starts": (",".join(study.STARTS), "With all classes, or with one missing."),
        "dataset": ("mnist", study_flags.DATASET),
        "out": ("results/active", "The folder for the results."),
    }
    values.define_each(flags.DEFINE_string, texts)
    seeded.define(values)
    usual = study.Settings()
    counts = {
        "pool": (usual.pool, "Training images to choose among."),
        "budget": (usual.budget, "Labels to spend in all."),
        "steps": (usual.steps, "Training steps in each round."),
        "passes": (usual.passes, "MC-dropout passes."),
    }
    values.define_each(flags.DEFINE_integer, counts, lower_bound=2)
    study_flags.define_development(values)


def run(values: flags.FlagValues, paths: list[Path]) -> None:
    say = progress()
    methods = values.parse_choices("methods", values.methods, list(study.STRATEGIES))
    starts = values.parse_choices("starts", values.starts, study.STARTS)
    seeds = seeded.seeds(values)
    settings = study.Settings(values.pool, values.budget, values.steps, values.passes)
    results.check_writable(expanded(values.out))
    dataset = sources.load(values.dataset)
    if values.development:
        dataset = mnist.development(dataset)
    for start in starts:
        study.task(dataset, start, seeds[0], settings)

    rows: list[dict[str, object]] = []
    for start, seed in itertools.product(starts, seeds):
        task = study.task(dataset, start, seed, settings)
        for method in methods:
            rows += study.run(task, method, settings)
            say(f"{start}, seed {seed}, {method}: accuracy {rows[-1]['accuracy']:.3f}")
    seeded.conclude(values, pd.DataFrame(rows), "active", figures, digest(dataset), say)
