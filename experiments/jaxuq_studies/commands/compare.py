"""`jaxuq compare`: every detector on nineteen problems, or on a user's activations."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

import jax
import pandas as pd
from absl import flags

from jaxuq import InputError
from jaxuq_studies.commands import study_flags
from jaxuq_studies.commands.progress import progress
from jaxuq_studies.compare import leads, resume, standings, study
from jaxuq_studies.compare.experiment import Experiment
from jaxuq_studies.compare.problems import mnist, multi_label, own, pretrained, unusual
from jaxuq_studies.compare.questions import catalogue
from jaxuq_studies.compare.trial import Trial
from jaxuq_studies.data.datasets import Dataset, digest
from jaxuq_studies.files import expanded
from jaxuq_studies.holdout import detectors
from jaxuq_studies.models import backbone, dinov2, distilbert, minilm
from jaxuq_studies.reporting import results

ARGUMENTS = ""

_GROUPS = {
    "pretrained": [*pretrained.PROBLEMS],
    "unusual": [*unusual.PROBLEMS],
    "all": [*mnist.PROBLEMS, *pretrained.PROBLEMS, *unusual.PROBLEMS],
    "multi_label": [*multi_label.PROBLEMS],
}
_QUESTIONS = (*catalogue.NAMES, "rates")
_TABLES = {"compare": study.text, "multi_label": multi_label.text}
_SOURCES = {  # The flags that say where each kind of data and its model are.
    "mnist": ["dataset"],
    "fashion": ["fashion"],
    "features": ["fashion", "resnet18"],
    "cifar100": ["cifar100", "resnet18", "dinov2"],
    "photographs": ["cifar100"],
    "sst2": ["sst2", "distilbert", "minilm"],
}
_BENCHMARK = {
    "problems": (
        ",".join(mnist.PROBLEMS),
        f"Any of {', '.join(_GROUPS['all'])}: pretrained stands for clinc to "
        "sst2_100, unusual for the last four, and all for all. Or multi_label, for "
        f"{', '.join(multi_label.PROBLEMS)}, which have their own methods.",
    ),
    "questions": (
        ",".join(_QUESTIONS),
        f"What to measure, or also {', '.join(catalogue.SLOW)}. rates is for the first "
        "five problems.",
    ),
    "holdout": ("each", "Labels to hold out one at a time, such as 3,7, or each."),
    "dataset": ("mnist", "The data of 4x256, 2x1024 and cnn."),
    "fashion": (mnist.FASHION, "The data of fashion and resnet18."),
    "cifar100": (
        "tfds:cifar100",
        "The data of overfit and the cifar problems: tfds:NAME, an .npz or a folder.",
    ),
    "sst2": (None, "The data of sst2 and sst2_100: a CSV of text and label."),
    "nlupp": (None, "The data of nlupp_banking and nlupp_hotels: NLU++'s data folder."),
    "goemotions": (None, "The data of goemotions: a folder with its train.tsv."),
    "resnet18": (backbone.NAME, "A name on the hub, a folder, or a file of weights."),
    "dinov2": (dinov2.NAME, "A name on the hub, a folder, or a file of weights."),
    "minilm": (minilm.NAME, "A name on the hub, or a folder."),
    "distilbert": (
        distilbert.NAME,
        "A name on the hub, a folder, or a file of weights.",
    ),
}
_FILES = {
    "train": (None, "Your own activations, in place of --problems: training rows."),
    "test": (None, "Your labelled test rows. The label -1 marks a novel one."),
    "held_out": (None, "Your labelled rows to calibrate on, if you have any."),
    "novel": (None, "Your unfamiliar rows, if you have any."),
}


def define(values: flags.FlagValues) -> None:
    common = {
        "last": (None, "Your layer that the logits are computed from."),
        "methods": (",".join(detectors.NAMES), "The detectors to compare."),
        "beside": (None, "A folder of recorded rows, to set the default beside."),
        "out": ("results/compare", "The folder for the results."),
    }
    values.define_each(flags.DEFINE_string, _BENCHMARK | _FILES | common)
    flags.DEFINE_list("layers", None, "Your arrays to use. By default, all.", values)
    text = "In the first four problems, read capture's default layers, not every one."
    flags.DEFINE_bool("captured", True, text, values)
    study_flags.define_development(values)


def _of(name: str, split: int, out: Path, trial: Trial) -> Experiment:
    return Experiment(
        name, split, out, resume.fingerprint(trial.digest()), lambda: trial
    )


def _own(values: flags.FlagValues, out: Path) -> Experiment:
    if not (values.train and values.test):
        raise InputError("Your own activations need both --train=FILE and --test=FILE.")
    for name in (*_BENCHMARK, "captured", "development"):
        if values[name].present:
            raise InputError(f"--{name} does not apply to your own files. Drop it.")
    files = {name: expanded(path) for name in _FILES if (path := values[name].value)}
    return _of("own", 0, out, own.read(**files, layers=values.layers, last=values.last))


def _chosen(values: flags.FlagValues) -> tuple[tuple[str, ...], list[str]]:
    """What `--problems` names, and the problems that this stands for."""
    known = [*_GROUPS["all"], *_GROUPS["multi_label"], *_GROUPS]
    chosen = values.parse_choices("problems", values.problems, known)
    return chosen, [*dict.fromkeys(k for x in chosen for k in _GROUPS.get(x, [x]))]


def _multi_label(values: flags.FlagValues, out: Path) -> list[resume.Row]:
    folders = {x.flag: values[x.flag].value for x in multi_label.PROBLEMS.values()}
    library = multi_label.Library(out, folders, values.minilm, values.development)
    names = [x for x in _chosen(values)[1] if x in multi_label.PROBLEMS]
    for name in names:  # Data are checked before any work.
        library.corpus(name)
    say, found = progress(), list[resume.Row]()
    for name in names:
        found += library.rows(name)
        say(f"{name} done")
    return found


def _experiments(
    values: flags.FlagValues, out: Path, left_out: list[str]
) -> Iterator[tuple[Experiment, Dataset | None]]:
    """Data are checked before any work. Only what was not asked for is `left_out`."""
    say = progress()
    chosen, names = _chosen(values)
    names = [x for x in names if x not in multi_label.PROBLEMS]
    if values["holdout"].present and not names & mnist.PROBLEMS.keys():
        raise InputError("These problems have fixed splits. Drop --holdout.")
    images = mnist.Library(values.dataset, values.fashion, values.resnet18, out)
    models = pretrained.Library(
        out,
        values.cifar100,
        values.minilm,
        values.resnet18,
        values.sst2,
        values.distilbert,
        values.dinov2,
    )
    networks = unusual.Library(out, values.cifar100)
    fixed: dict[str, pretrained.Problem | unusual.Problem]
    fixed = {**pretrained.PROBLEMS, **unusual.PROBLEMS}

    def library(name: str) -> pretrained.Library | unusual.Library:
        return models if name in pretrained.PROBLEMS else networks

    load = functools.cache(
        functools.partial(images.load, developing=values.development)
    )
    say("reading the data, and running any backbone once")
    cells: list[tuple[str, int]] = []
    for name in names:
        data = (mnist.PROBLEMS.get(name) or fixed[name]).data
        try:
            if name in fixed:
                library(name).check([name])
            else:
                images.check([data])
                load(data)
        except InputError as error:
            given = any(values[x].present for x in _SOURCES.get(data, ["minilm"]))
            if given or (values["problems"].present and name in chosen):
                raise
            left_out.append(f"{name} is left out. {error}")
            say(left_out[-1])
            continue
        if name in fixed:
            cells += [(name, split) for split in fixed[name].splits]
        else:
            sets = study_flags.held_out(values, load(data))
            cells += [(name, label) for labels in sets for label in labels]

    def small(name: str, label: int) -> Trial:
        data = mnist.PROBLEMS[name].data
        junk = images.junk(data, values.development)
        shifted = functools.partial(images.shifted, data, values.development)
        inputs = values.captured, junk, shifted
        return mnist.trial(name, load(data), label, out, *inputs)

    for done, (name, split) in enumerate(cells, 1):
        if problem := mnist.PROBLEMS.get(name):
            dataset, build = load(problem.data), functools.partial(small, name, split)
            key = resume.fingerprint(digest(dataset), problem.recipe, values.captured)
            yield Experiment(name, split, out, key, build), dataset
        else:
            trial = library(name).trial(name, split, developing=values.development)
            yield _of(name, split, out, trial), None
        if done == len(cells) or cells[done][0] != name:
            jax.clear_caches()  # Compiled programs would use up the memory mappings.
        say(f"{name}, split {split}: {done} of {len(cells)} done")


def run(values: flags.FlagValues, paths: list[Path]) -> None:
    say, out = progress(), expanded(values.out)
    methods = values.parse_choices("methods", values.methods, detectors.NAMES)
    known = *_QUESTIONS, *catalogue.SLOW
    asked = values.parse_choices("questions", values.questions, known)
    results.check_writable(out)
    earlier = standings.recorded(expanded(values.beside)) if values.beside else None
    if values.beside and not ("default" in methods and "auroc" in asked):
        raise InputError("--beside needs the method default, and the question auroc.")
    found: dict[str, list[resume.Row]] = {"own": [], "compare": [], "benchmark": []}
    left_out: list[str] = []
    if any(values[name].present for name in (*_FILES, "last", "layers")):
        experiment = _own(values, out)
        for method in methods:
            found["own"] += catalogue.rows("auroc", method, experiment)
            say(f"{method} done")
    else:
        found["multi_label"] = _multi_label(values, out)
        for experiment, dataset in _experiments(values, out, left_out):
            for method, question in itertools.product(methods, asked):
                if question != "rates":
                    found["benchmark"] += catalogue.rows(question, method, experiment)
                elif dataset:
                    rates = study.rows(method, experiment, dataset, values.captured)
                    found["compare"] += rates
    frames = {name: pd.DataFrame(rows) for name, rows in found.items() if rows}
    if not frames:
        raise InputError(
            "No method can read these rows, for the reasons above, or none of "
            "--methods is asked these --questions on these problems."
        )
    texts = {}
    with results.publish(out, say) as scratch:
        for name, rows in frames.items():
            texts[name] = _TABLES.get(name, leads.text)(rows)
            results.write_rows(rows, scratch / f"{name}.csv")
            (scratch / f"{name}.md").write_text(texts[name], encoding="utf-8")
    if earlier is not None and "benchmark" in frames:
        texts["benchmark"] = standings.text(frames["benchmark"], earlier)
    written = ", ".join(f"{name}.csv and {name}.md" for name in frames)
    print("", *texts.values(), *left_out, f"Wrote {written} in {out}", sep="\n")
