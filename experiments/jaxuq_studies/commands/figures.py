"""`jaxuq figures`: tables and figures from saved rows, with no training."""

from pathlib import Path

from absl import flags

from jaxuq_studies.active import figures as active_figures
from jaxuq_studies.commands.progress import progress
from jaxuq_studies.facts import figures as facts_figures
from jaxuq_studies.files import expanded
from jaxuq_studies.holdout import figures as holdout_figures
from jaxuq_studies.regression import figures as regression_figures
from jaxuq_studies.regression import materials_figures
from jaxuq_studies.reporting import results
from jaxuq_studies.stream import figures as stream_figures
from jaxuq_studies.stream import regressor_figures

ARGUMENTS = "RESULTS.csv"

_STUDIES = {
    "paper": holdout_figures,
    "regression": regression_figures,
    "materials": materials_figures,
    "active": active_figures,
    "facts": facts_figures,
    "stream": stream_figures,
    "bikes": regressor_figures,
}


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_enum("study", "paper", _STUDIES, "The one that wrote them.", values)
    flags.DEFINE_string("out", "results/figures", "The folder to draw in.", values)


def run(values: flags.FlagValues, paths: list[Path]) -> None:
    out, study = expanded(values.out), _STUDIES[values.study]
    results.check_writable(out)
    rows = study.read(paths[0])
    with results.publish(out, progress()) as scratch:
        study.draw(rows, scratch)
    print(f"{study.text(rows)}\nWrote tables.md and figures in {out}")
