"""`jaxuq holdout`: one network and one held-out class, or each class in turn."""

from pathlib import Path

import pandas as pd
from absl import flags

from jaxuq_studies.commands import study_flags
from jaxuq_studies.commands.progress import progress
from jaxuq_studies.data import sources
from jaxuq_studies.files import expanded
from jaxuq_studies.holdout import study
from jaxuq_studies.holdout.settings import record
from jaxuq_studies.reporting import plots, results, tables

ARGUMENTS = ""


def define(values: flags.FlagValues) -> None:
    study_flags.define_holdout(values, "7")
    study_flags.define_study(
        values,
        arch="4x256",
        methods="latent,mc_dropout,ensemble,softmax,default",
        out="results/holdout",
    )


def run(values: flags.FlagValues, paths: list[Path]) -> None:
    say, out = progress(), expanded(values.out)
    settings = study_flags.one_settings(values)
    results.check_writable(out)
    dataset = sources.load(values.dataset)
    experiments = study_flags.held_out(values, dataset)
    study_flags.check_plans(dataset, [settings])

    found = []
    for labels in experiments:
        say(f"training {settings.arch} without {study.holdout_name(labels)}")
        found += study.run(dataset, labels, settings, say)
    rows = pd.DataFrame(found)
    described = record(settings, dataset, values.dataset) | {"holdout": experiments}
    with results.publish(out, say) as scratch:
        results.write_rows(rows, scratch / "results.csv")
        results.write_json(described, scratch / "settings.json")
        plots.histograms(rows).savefig(scratch / "histograms.png", dpi=110)

    rates = tables.rates_table(rows, rows["as_published"].all())
    print(
        f"\n{settings.arch}, dropout {settings.dropout:g}, held out: {values.holdout}"
    )
    print(rates, tables.LEGEND, sep="\n\n")
    if "paper" in rates:
        print("The paper's figures are means ± spreads over all ten held-out digits.")
    print("", tables.ranking_table(rows), "", tables.cost_table(rows), sep="\n")
    print(f"\nWrote results.csv, histograms.png and settings.json in {out}")
