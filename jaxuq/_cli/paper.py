"""`jaxuq paper`: every cell of the paper's Table 2."""

from pathlib import Path

import pandas as pd
from absl import flags

from jaxuq._cli import options
from jaxuq._studies import figures, judges, results, sources
from jaxuq._studies.settings import PAPER
from jaxuq._studies.sweep import Cell, Sweep
from jaxuq._types import InputError

ARGUMENTS = ""


def define(values: flags.FlagValues) -> None:
    options.define_holdout(values, "each")
    options.define_study(
        values,
        arch=",".join(map(str, PAPER)),
        methods=",".join(("latent", "softmax", *judges.VOTERS, *judges.MEANS)),
        out="results/paper",
    )
    flags.DEFINE_integer("shards", 1, "Processes or machines in all.", 1, None, values)
    flags.DEFINE_integer("shard", 0, "This one's index, from 0.", 0, None, values)


def run(values: flags.FlagValues, paths: list[str]) -> None:
    say, out = options.progress(), Path(values.out).expanduser()
    if values.shard >= values.shards:
        raise InputError(
            f"--shard counts from 0, so it must be below --shards={values.shards}."
        )
    plans = options.all_settings(values)
    results.check_writable(out)
    dataset = sources.load(values.dataset)
    experiments = options.held_out(values.holdout, dataset)
    options.check_plans(dataset, plans)

    cells = [Cell(settings, labels) for settings in plans for labels in experiments]
    found = Sweep(dataset, cells, out).run(say, values.shard, values.shards)
    if found is None:
        return
    with results.publish(out, say) as scratch:
        results.write_rows(pd.DataFrame(found), scratch / "results.csv")
        rows = figures.read(scratch / "results.csv")
        figures.draw(rows, scratch)
    print(f"\n{figures.text(rows)}\nWrote results.csv, tables.md and figures in {out}")
