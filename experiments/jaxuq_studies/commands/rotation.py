"""`jaxuq rotation`: confidence and uncertainty on rotated digits."""

import dataclasses
import math
from pathlib import Path

import pandas as pd
from absl import flags

from jaxuq import InputError
from jaxuq_studies.commands import study_flags
from jaxuq_studies.commands.progress import progress
from jaxuq_studies.data import sources
from jaxuq_studies.files import expanded
from jaxuq_studies.holdout.settings import record
from jaxuq_studies.reporting import results, tables
from jaxuq_studies.rotation import figures, study

ARGUMENTS = ""


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_float("angle", 90, "Degrees, anticlockwise.", flag_values=values)
    flags.DEFINE_bool("transpose", False, "Transpose instead of rotating.", values)
    flags.DEFINE_integer("epochs", 10, "Epochs to follow.", 1, None, values)
    flags.DEFINE_integer("step", 15, "Degrees between angles, to 180.", 1, 180, values)
    study_flags.define_study(
        values,
        arch="4x256",
        methods="default,latent,softmax,mc_dropout,ensemble,mc_dropout_mean,ensemble_mean",
        out="results/rotation",
    )


def _table(rows: pd.DataFrame, keys: list[str], titles: dict[str, str]) -> str:
    body = [
        [*(str(row[key]) for key in keys), *(tables.number(row[c]) for c in titles)]
        for row in rows.to_dict("records")
    ]
    return tables.markdown([*map(str.capitalize, keys), *titles.values()], body)


def run(values: flags.FlagValues, paths: list[Path]) -> None:
    say, out = progress(), expanded(values.out)
    if values.transpose and values["angle"].present:
        raise InputError("Give --angle or --transpose, not both.")
    if not math.isfinite(values.angle):
        raise InputError(f"--angle must be a number of degrees, not {values.angle}.")
    settings = study_flags.one_settings(values)
    if values.percentiles and len(settings.percentiles) > 1:
        raise InputError("--percentiles takes one pair here, such as 3,50.")
    middle = settings.percentiles[len(settings.percentiles) // 2]
    settings = dataclasses.replace(settings, percentiles=(middle,))
    angle = None if values.transpose else values.angle
    turn = "transposed" if values.transpose else f"turned by {angle:g}°"
    results.check_writable(out)
    dataset = sources.load(values.dataset)
    study_flags.check_plans(dataset, [settings])

    frames = []
    for frame in study.by_epoch(dataset, settings, angle, values.epochs):
        frames.append(frame)
        say(f"epoch {len(frames)} of {values.epochs}")
    points = pd.concat(frames, ignore_index=True)
    summary = study.summarise(points)
    steps = [*range(0, 180, values.step), 180]
    angles = study.by_angle(dataset, settings, steps, say, out)

    with results.publish(out, say) as scratch:
        for name, rows in {
            "points": points,
            "epochs": summary,
            "angles": angles,
        }.items():
            results.write_rows(rows, scratch / f"{name}.csv")
        own = {"turn": turn, "epochs": values.epochs, "step": values.step}
        results.write_json(
            record(settings, dataset, values.dataset) | own, scratch / "settings.json"
        )
        figures.drift(summary, turn).savefig(scratch / "drift.png", dpi=100)
        figures.angles(angles).savefig(scratch / "angles.png", dpi=100)
        (scratch / "scatter").mkdir()
        for epoch in range(1, values.epochs + 1):
            figure = figures.scatter(points, epoch, turn)
            figure.savefig(scratch / "scatter" / f"epoch{epoch:02d}.png", dpi=100)

    ends = summary[
        summary["epoch"].isin([1, values.epochs]) & (summary["label"] == "all")
    ]
    titles = {
        name: name.replace("_", " ").capitalize()
        for name in ["accuracy", *study.MEASURES]
    }
    print(f"\n{_table(ends, ['epoch', 'view'], titles)}\n")
    titles = {"accepted": "Accepted", "accuracy_accepted": "Accuracy of those"}
    print(_table(angles[angles["angle"] % 45 == 0], ["angle", "method"], titles))
    gaps = study.claims(angles).groupby("method", sort=False)["gap"].mean()
    titles = {"gap": "Mean gap of stated and true accuracy"}
    print(f"\n{_table(gaps.reset_index(), ['method'], titles)}")
    print(f"\nWrote the numbers, the scatter plots and two summary figures in {out}")
