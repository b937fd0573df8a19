"""What learning from labels costs, and what a label is worth on the drifting streams.

    python benchmarks/labels.py [PART ...] [--electricity=F] [--weather=F]

The parts are `cost`, `steady`, `bursts` and `worth`. Run `cost` on an idle machine.
`docs/stream.md` describes the files.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from common import cases, race, timed
from scipy import ndimage

import jaxuq
from jaxuq_studies.compare.problems import pretrained
from jaxuq_studies.compare.questions import labels as questions
from jaxuq_studies.compare.trial import LabelledRows
from jaxuq_studies.data import sources
from jaxuq_studies.data.datasets import hold_out
from jaxuq_studies.models.model import activations, logits
from jaxuq_studies.stream import classifiers, problems

SEEDS, HELD_OUT, LABELS, WINDOW = 3, 2000, 50, 500
BURST_SEEDS, BURSTS, BURST_ROWS = 10, 600, 10


def cost(_: argparse.Namespace) -> None:
    """On the 4x256 network, once the memory of labels is full."""
    (case,), labels = cases(["4x256"]), hold_out(sources.load("mnist"), [7]).test.labels
    rows = LabelledRows(case.test, np.where(labels < 0, jaxuq.OTHER, labels))
    held_out, y = rows.take(np.flatnonzero(labels >= 0)[:HELD_OUT])
    fitted = jaxuq.fit(case.train, case.labels)
    frozen = detector = jaxuq.calibrate(fitted, held_out, labels=y, max_error=0.02)
    seconds = []
    for batch in np.arange(8000, 10_000).reshape(-1, LABELS):
        traffic, y = rows.take(batch)
        review = functools.partial(jaxuq.review, detector, traffic, jax.random.key(0))
        picked, reviewing = timed(functools.partial(review, audit=1))
        detector, updating = timed(functools.partial(jaxuq.update, detector, picked, y))
        seconds.append((reviewing, updating))
    medians = (1000 * statistics.median(x[20:]) for x in zip(*seconds, strict=True))
    print("  50 rows: review {:.0f} ms, update {:.0f} ms".format(*medians))

    images, model = jnp.asarray(case.images), case.model
    forward = jax.jit(functools.partial(logits, model))
    guarded = jax.jit(lambda p, d, x: jaxuq.accept(d, activations(model, p, x)))
    works = [
        lambda: forward(case.params, images),
        lambda: guarded(case.params, frozen, images),
        lambda: guarded(case.params, detector, images),
    ]
    race(1, *works)
    alone, before, after = race(15, *works)
    print(f"  forward passes: {before / alone:.1f}, and {after / alone:.1f} updated")


def _steady_speakers(seed: int) -> problems.Stream:
    clips = jaxuq.load_arrays(problems.SPOKEN_DIGITS)
    order = np.random.default_rng(seed).permutation(len(clips["labels"]))
    x, y = clips["spectrograms"][order], clips["labels"][order].astype(int)
    return problems.deployed(x.reshape(len(x), -1), y, len(x) // 2, 0.05, seed)


def _steady_mnist(seed: int) -> problems.Stream:
    x, y = sources.load("mnist").train
    order = np.random.default_rng(seed).permutation(len(x))[:12_000]
    return problems.deployed(x[order], y[order], 6000, 0.05, seed)


def _banking(flags: argparse.Namespace, seed: int) -> problems.Stream:
    return problems.banking(pretrained.Library(flags.out), seed)


def _counts(
    source: Callable[[int], problems.Stream], methods: tuple[str, ...], seeds: int
) -> pd.DataFrame:
    """Of each method and seed, over the whole stream."""
    rows: list[dict[str, object]] = []
    for seed in range(seeds):
        rows += classifiers.compared(source(seed), methods, 0.05, seed)
    return pd.DataFrame(rows).groupby(["method", "seed"], sort=False).sum()


def steady(flags: argparse.Namespace) -> None:
    """With no drift: the percent of rows accepted, and of those that are wrong."""

    def banking(seed: int) -> problems.Stream:
        stream = _banking(flags, seed)
        known = stream.traffic.take(stream.traffic.labels != jaxuq.OTHER)
        return stream._replace(traffic=known)

    streams = {"speakers": _steady_speakers, "MNIST": _steady_mnist, "banking": banking}
    for name, source in streams.items():
        counts = _counts(source, ("frozen", "update"), SEEDS).groupby("method").sum()
        found = (
            f"{x.Index} {x.accepted / x.rows:.1%} ({x.wrong_accepted / x.accepted:.1%})"
            for x in counts.itertuples()
        )
        print(f"  {name}: {', '.join(found)}", flush=True)


def _bursty_speakers(seed: int) -> problems.Stream:
    """Each clip comes ten times in a row, slightly shifted and with fresh noise."""
    clips = jaxuq.load_arrays(problems.SPOKEN_DIGITS)
    random, who = np.random.default_rng(seed), clips["speakers"]
    chosen = random.permutation(len(who))[:BURSTS]
    rows = chosen[np.argsort(who[chosen], kind="stable")].repeat(BURST_ROWS)
    shifted = [
        ndimage.shift(clip, random.normal(0, 0.5, 2), order=1, mode="nearest").ravel()
        for clip in clips["spectrograms"][rows].astype(float)
    ]
    x, y = random.normal(shifted, 2), clips["labels"][rows].astype(int)
    return problems.deployed(x, y, len(x) // 2, 0.05, seed)


def bursts(_: argparse.Namespace) -> None:
    """New speakers in bursts, at a goal of 5%: errors (reviews), and by seed."""
    counts = _counts(_bursty_speakers, classifiers.METHODS, BURST_SEEDS)
    for method, seeds in counts.groupby("method", sort=False):
        x, errors = seeds.sum(), 100 * seeds["wrong_accepted"] / seeds["accepted"]
        pooled = f"{x.wrong_accepted / x.accepted:.1%} ({x.reviewed / x.rows:.0%})"
        print(f"  {method}: {pooled}, {sorted(errors.round(1))}", flush=True)


def worth(flags: argparse.Namespace) -> None:
    """In each stream's first, middle and last 500 rows, under a frozen guard."""
    streams: dict[str, Callable[[int], problems.Stream]] = {
        "speakers": problems.speakers,
        "speakers_reversed": functools.partial(problems.speakers, reverse=True),
        "banking": functools.partial(_banking, flags),
    }
    given = (name for name in problems.TABLES if getattr(flags, name))
    streams |= {name: problems.table(name, getattr(flags, name)) for name in given}
    rows = []
    for name, source in streams.items():
        stream = source(0)
        (held_out, y), goal = stream.held_out, stream.max_error
        fitted = jaxuq.fit(*stream.train)
        detector = jaxuq.calibrate(fitted, held_out, labels=y, max_error=goal)
        for start in np.linspace(0, len(stream.traffic.labels) - WINDOW, 3, dtype=int):
            window = stream.traffic.take(start + np.arange(WINDOW))
            rows.append({"problem": name} | questions.label_worth(detector, window))
    print(*questions.worth_text(pd.DataFrame(rows)))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cost, steady, bursts, worth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/compare"))
    for table in problems.TABLES:
        parser.add_argument(f"--{table}", type=Path)
    parser.add_argument("parts", nargs="*", default=[*parts])
    arguments = parser.parse_args()
    for chosen in arguments.parts:
        print(parts[chosen].__doc__)
        parts[chosen](arguments)
