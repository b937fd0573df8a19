"""Flags that several studies share."""

import re
from collections.abc import Sequence

import psutil
from absl import flags

from jaxuq import InputError
from jaxuq_studies.data.datasets import Dataset, check_holdout
from jaxuq_studies.holdout import authors, detectors, scorers
from jaxuq_studies.holdout.settings import Arch, Settings, published
from jaxuq_studies.models.training import Recipe

DATASET = "mnist, a folder of IDX files, an .npz, or tfds:NAME."
_READ_EVERY_LAYER = {
    name for name, x in detectors.by_name("").items() if x.needs_layers and not x.layers
}


def _arch(text: str) -> Arch:
    match = re.fullmatch(r"([1-9]\d*)[x×]([1-9]\d*)", text)
    if not match:
        raise InputError(f"--arch takes layers x width, such as 4x256, not {text!r}.")
    return Arch(int(match[1]), int(match[2]))


def _dropouts(values: flags.FlagValues) -> list[float]:
    text = values.dropout
    rates = values.parse_numbers("dropout", text)
    if not rates or not all(0 <= rate < 1 for rate in rates):
        raise InputError(f"--dropout must be at least 0 and below 1, not {text!r}.")
    return list(dict.fromkeys(rates))


def define_study(
    values: flags.FlagValues, *, arch: str, methods: str, out: str
) -> None:
    """The flags of every study, with this one's defaults."""
    texts = {
        "arch": (arch, "Hidden layers x their width."),
        "dropout": (None, "Dropout rate. By default the paper's for the architecture."),
        "methods": (methods, f"Any of {', '.join(scorers.NAMES)}."),
        "dataset": ("mnist", DATASET),
        "authors": (
            None,
            f"Do as the authors' code does, in any of: {', '.join(authors.PARTS)}.",
        ),
        "out": (out, "The folder for the results."),
    }
    values.define_each(flags.DEFINE_string, texts)
    flags.DEFINE_multi_string(
        "percentiles",
        None,
        "Pairs such as 3,50 or 2,10:3,50. By default the paper's.",
        values,
    )
    counts = {
        "passes": (Settings.passes, "MC-dropout passes."),
        "members": (Settings.members, "Networks in the ensemble."),
        "max_epochs": (Recipe.max_epochs, "Give up on a network after this many."),
    }
    values.define_each(flags.DEFINE_integer, counts, lower_bound=1)
    flags.DEFINE_integer("seed", 0, "Decides all random draws.", 0, 2**31 - 1, values)
    flags.DEFINE_float(
        "target_accuracy", Recipe.target, "Training stops here.", flag_values=values
    )


def define_holdout(values: flags.FlagValues, default: str) -> None:
    text = "The label to hold out, several together (3,7), or each in turn (each)."
    flags.DEFINE_string("holdout", default, text, values)


def define_development(values: flags.FlagValues) -> None:
    text = (
        "Evaluate on a fifth of the training images, and leave the test images alone."
    )
    flags.DEFINE_bool("development", False, text, values)


def all_settings(
    values: flags.FlagValues, dropouts: slice = slice(None)
) -> list[Settings]:
    """Settings for each architecture and rate: by default the paper's `dropouts`."""
    if not 0 <= values.target_accuracy <= 1:
        raise InputError(
            f"--target_accuracy must lie from 0 to 1, not {values.target_accuracy}."
        )
    given = values.percentiles and values.parse_percentiles(
        " ".join(values.percentiles)
    )
    parts = (
        values.parse_choices("authors", values.authors, authors.PARTS)
        if values.authors
        else ()
    )
    archs = dict.fromkeys(map(_arch, values.parse_items(values.arch) or [values.arch]))
    return [
        Settings(
            arch=arch,
            dropout=rate,
            percentiles=given or published(arch).percentiles,
            methods=values.parse_choices("methods", values.methods, scorers.NAMES),
            passes=values.passes,
            members=values.members,
            seed=values.seed,
            authors=tuple(sorted(parts)),
            recipe=Recipe(target=values.target_accuracy, max_epochs=values.max_epochs),
        )
        for arch in archs
        for rate in (
            published(arch).dropouts[dropouts]
            if values.dropout is None
            else _dropouts(values)
        )
    ]


def one_settings(values: flags.FlagValues) -> Settings:
    """The settings of a study of one network."""
    settings, *others = all_settings(values, slice(-1, None))
    if others:
        raise InputError(
            "--arch and --dropout take one value each here, with a decimal point. "
            "`jaxuq paper` sweeps over several."
        )
    return settings


def check_plans(dataset: Dataset, plans: Sequence[Settings]) -> None:
    """Refuses at once what would otherwise fail only after training."""
    rows, pixels = dataset.train.images.shape
    for settings in plans:
        if not settings.dropout and any("dropout" in m for m in settings.methods):
            raise InputError(
                "MC-dropout needs --dropout above 0. Raise it, or leave that method "
                "out, as in --methods=latent,ensemble."
            )
        depth, width = settings.arch
        weights = (pixels + (depth - 1) * width) * width
        floats = weights * (3 * scorers.members_needed(settings) + 4)
        if _READ_EVERY_LAYER & set(settings.methods):
            floats += depth * width * (rows + 2 * len(dataset.classes) * width)
        if 4 * floats > (free := psutil.virtual_memory().available):
            raise InputError(
                f"--arch={settings.arch} needs about {4 * floats / 1e9:.0f} GB, and "
                f"{free / 1e9:.0f} GB is free. Narrow it, or lower --members."
            )


def held_out(values: flags.FlagValues, dataset: Dataset) -> list[tuple[int, ...]]:
    """The sets of labels to hold out, one set for each experiment."""
    text = values.holdout
    words = values.parse_items(text)
    if words == ["each"]:
        sets: list[tuple[int, ...]] = [(label,) for label in dataset.classes]
    elif words and all(re.fullmatch(r"-?\d+", word) for word in words):
        sets = [tuple(sorted(set(map(int, words))))]
    else:
        raise InputError(
            f"--holdout takes a label, several such as 3,7, or each, not {text!r}. "
            f"The labels are {', '.join(map(str, dataset.classes))}."
        )
    for labels in sets:
        check_holdout(dataset, labels)
    return sets
