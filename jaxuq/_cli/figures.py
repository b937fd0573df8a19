"""`jaxuq figures`: tables and figures from saved rows, with no training."""

from pathlib import Path

from absl import flags

from jaxuq._cli import options
from jaxuq._studies import figures, results

ARGUMENTS = "RESULTS.csv"


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("out", "results/figures", "The folder to draw in.", values)


def run(values: flags.FlagValues, paths: list[str]) -> None:
    out = Path(values.out).expanduser()
    results.check_writable(out)
    rows = figures.read(Path(paths[0]))
    with results.publish(out, options.progress()) as scratch:
        figures.draw(rows, scratch)
    print(f"{figures.text(rows)}\nWrote tables.md and figures in {out}")
