"""`jaxuq paper`: every cell of the paper's Table 2."""

from pathlib import Path

import pandas as pd
from absl import flags

from jaxuq import InputError
from jaxuq_studies.commands import study_flags
from jaxuq_studies.commands.progress import progress
from jaxuq_studies.data import sources
from jaxuq_studies.files import expanded
from jaxuq_studies.holdout import figures, scorers
from jaxuq_studies.holdout.settings import PAPER
from jaxuq_studies.holdout.sweep import Cell, Sweep
from jaxuq_studies.reporting import results

ARGUMENTS = ""


def define(values: flags.FlagValues) -> None:
    study_flags.define_holdout(values, "each")
    study_flags.define_study(
        values,
        arch=",".join(map(str, PAPER)),
        methods=",".join(("latent", "softmax", *scorers.VOTERS, *scorers.MEANS)),
        out="results/paper",
    )
    flags.DEFINE_integer("shards", 1, "Processes or machines in all.", 1, None, values)
    flags.DEFINE_integer("shard", 0, "This one's index, from 0.", 0, None, values)


def run(values: flags.FlagValues, paths: list[Path]) -> None:
    say, out = progress(), expanded(values.out)
    if values.shard >= values.shards:
        raise InputError(
            f"--shard counts from 0, so it must be below --shards={values.shards}."
        )
    plans = study_flags.all_settings(values)
    results.check_writable(out)
    dataset = sources.load(values.dataset)
    experiments = study_flags.held_out(values, dataset)
    study_flags.check_plans(dataset, plans)

    cells = [Cell(settings, labels) for settings in plans for labels in experiments]
    found = Sweep(dataset, cells, out).run(say, values.shard, values.shards)
    if found is None:
        return
    with results.publish(out, say) as scratch:
        results.write_rows(pd.DataFrame(found), scratch / "results.csv")
        rows = figures.read(scratch / "results.csv")
        figures.draw(rows, scratch)
    print(f"\n{figures.text(rows)}\nWrote results.csv, tables.md and figures in {out}")
