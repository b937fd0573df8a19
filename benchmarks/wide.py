"""What every function and command costs for each default, in plain forward passes.

Run `python benchmarks/wide.py` on an idle machine. It prints Markdown tables. The two
networks have random hidden layers and a least-squares head, and no constant of jaxuq
was chosen on them. A call is cold the first time that this process makes it, though it
may reuse what an earlier function compiled. The second network gets only the chief
functions, unless you pass `--everything`.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from common import Work, environment

import jaxuq
from jaxuq_studies.reporting.tables import markdown

CLASSES, FACTORS, HELD_OUT = 12, 16, 2000
OWN_FUNCTIONS: dict[str, list[Callable[..., Any]]] = {
    "classifier": [jaxuq.assess, jaxuq.label_set],
    "multi-label": [jaxuq.assess, jaxuq.label_set],
    "embeddings": [jaxuq.assess],
    "regressor": [jaxuq.interval],
}
DEFAULTS = [*OWN_FUNCTIONS]
# Compiling is most of a run, so only these are timed on every network.
CHIEF = "accept", "interval", "observe", "guard", "capture", "fit", "calibrate"
TIMED_SECONDS, FEWEST_CALLS = 0.1, 3  # For each warm figure

Column = dict[str, str]  # A cell for each function


class Perceptron(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(3):
            x = nn.gelu(nn.Dense(512)(x))
        return x


class Transformer(nn.Module):
    """Two blocks on eight tokens."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dense(64)(x.reshape(len(x), 8, -1))
        x += self.param("positions", nn.initializers.normal(1), (1, 8, 64))
        for _ in range(2):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x))
            x += nn.Dense(64)(nn.gelu(nn.Dense(128)(nn.LayerNorm()(x))))
        return nn.LayerNorm()(x).mean(1)


class Network(nn.Module):
    body: nn.Module
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(self.outputs, name="head")(self.body(x))


BODIES = {"perceptron": Perceptron, "transformer": Transformer}


class Split(NamedTuple):
    inputs: jax.Array
    rows: jaxuq.Activations
    labels: Any


class Case(NamedTuple):
    """One default on one network. A twentieth of the test rows are of a new kind."""

    default: str
    network: Network
    variables: Any
    forward: Callable[..., jaxuq.Activations]
    train: Split
    held_out: Split
    test: Split

    @property
    def method(self) -> jaxuq.LatentRegression | None:
        return jaxuq.LatentRegression() if self.default == "regressor" else None


def drawn(default: str, rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs that lie around twelve centres, and their labels or targets."""
    world, random = np.random.default_rng(0), np.random.default_rng(seed)
    classes = random.integers(CLASSES, size=rows)
    factors = random.normal(world.normal(size=(CLASSES, FACTORS))[classes])
    inputs = factors @ world.normal(size=(FACTORS, 64)) / FACTORS**0.5
    labels = {
        "multi-label": (factors[:, :6] > 1).astype(int),
        "regressor": random.normal(factors[:, :1] + np.sin(factors[:, 1:2]), 0.3),
    }
    return inputs.astype(np.float32), labels.get(default, classes)


def prepared(body: nn.Module, default: str, rows: int) -> Case:
    sizes = rows, HELD_OUT, rows
    inputs, labels = zip(
        *(drawn(default, size, seed) for seed, size in enumerate(sizes, 1)), strict=True
    )
    inputs[2][::20] = 0.2 * inputs[2][::20] + 2
    goals = np.eye(CLASSES)[labels[0]] if labels[0].ndim == 1 else labels[0]
    goals = goals if default == "regressor" else 8 * goals - 4

    network = Network(body, goals.shape[1])
    params = jax.jit(network.init)(jax.random.key(0), inputs[0][:1])["params"]
    hidden = np.asarray(jax.jit(body.apply)({"params": params["body"]}, inputs[0]))
    features = np.c_[hidden, np.ones(rows)]
    gram = features.T @ features + np.eye(features.shape[1])
    head = jnp.float32(np.linalg.solve(gram, features.T @ goals))
    variables = {"params": params | {"head": {"kernel": head[:-1], "bias": head[-1]}}}

    forward = jaxuq.capture(network, variables)
    splits = (
        Split(jnp.asarray(x), forward(x), None if default == "embeddings" else y)
        for x, y in zip(inputs, labels, strict=True)
    )
    return Case(default, network, variables, forward, *splits)


def once(work: Work) -> tuple[Any, float]:
    began = time.perf_counter()
    return jax.block_until_ready(work()), time.perf_counter() - began


def cold_and_warm(work: Work) -> tuple[float, float]:
    """The seconds of the first call, and the median of later ones."""
    (_, cold), laps = once(work), list[float]()
    while len(laps) < FEWEST_CALLS or sum(laps) < TIMED_SECONDS:
        laps.append(once(work)[1])
    return cold, float(np.median(laps))


def forward_passes(case: Case) -> list[float]:
    """The seconds of the plain network under `jit`, on one row and on all."""
    apply, inputs = jax.jit(case.network.apply), case.test.inputs
    calls = (functools.partial(apply, case.variables, x) for x in (inputs[:1], inputs))
    return [cold_and_warm(call)[1] for call in calls]


def on_rows(case: Case, detector: jaxuq.Detector) -> dict[str, tuple[Any, Any, Any]]:
    """For each function that `jit` takes: itself, its first argument, and its rows."""
    common = jaxuq.accept, jaxuq.score, jaxuq.explain, jaxuq.p_value
    functions = *common, *OWN_FUNCTIONS[case.default]
    rows, inputs = case.test.rows, case.test.inputs

    def nearest(arguments: Any, rows: jaxuq.Activations) -> Any:
        return jaxuq.nearest(arguments[0], rows, arguments[1])

    def call(function: Callable[..., Any], inputs: jax.Array) -> Any:
        return function(inputs)

    guard = jaxuq.guard(case.forward, detector, batch_size=2048)
    found: dict[str, tuple[Any, Any, Any]] = {
        **{function.__name__: (function, detector, rows) for function in functions},
        "observe": (jaxuq.observe, jaxuq.watch(detector), rows),
        "judge": (jaxuq.judge, jaxuq.watch(detector), rows),
        "nearest": (nearest, (detector, case.held_out.rows), rows),
        "guard": (call, guard, inputs),
    }
    if case.default == DEFAULTS[0]:
        found["capture"] = call, case.forward, inputs
    return found


def row_columns(case: Case, detector: jaxuq.Detector, whole: bool) -> list[Column]:
    """For one row and for all. A cell has the figure with `jit`, and then without."""
    passes, columns = forward_passes(case), [Column(), Column()]
    for name, (function, first, rows) in on_rows(case, detector).items():
        if not whole and name not in CHIEF:
            continue
        for batch, forward, column in zip(
            (rows[:1], rows), passes, columns, strict=True
        ):
            forms = jax.jit(function), function
            times = [cold_and_warm(functools.partial(x, first, batch)) for x in forms]
            warm = "/".join(f"{seconds / forward:.1f}" for _, seconds in times)
            cold = "/".join(f"{seconds:.1f}" for seconds, _ in times)
            column[f"`{name}`"] = f"{warm} ({cold})"
    return columns


def on_host(case: Case, detector: jaxuq.Detector, folder: Path) -> dict[str, Work]:
    """The functions that run outside `jit`, on all rows."""
    (_, train, labels), (_, held_out, held_labels), test = case[-3:]
    method, file = case.method, folder / "saved.safetensors"
    batches = [
        (train[part], None if labels is None else labels[part])
        for part in np.array_split(np.arange(len(train.logits)), 10)
    ]
    works: dict[str, Work] = {
        "fit": lambda: jaxuq.fit(train, labels, method),
        "fit_batches": lambda: jaxuq.fit_batches(batches, method),
        "fit_and_calibrate": lambda: jaxuq.fit_and_calibrate(train, labels, method),
        "calibrate": lambda: jaxuq.calibrate(detector, held_out, labels=held_labels),
        "watch": lambda: jaxuq.watch(detector),
        "discover": lambda: jaxuq.discover(detector, test.rows, held_out),
        "adapt": lambda: jaxuq.adapt(detector, test.rows, held_out, labels=held_labels),
        "select": lambda: jaxuq.select(detector, test.rows, 100),
        "save": lambda: jaxuq.save(detector, file),
        "load": lambda: jaxuq.load(file),
    }
    if test.labels is not None:
        key = jax.random.key(0)
        reviews: list[jaxuq.Review] = []
        works["review"] = lambda: reviews.append(
            jaxuq.review(detector, test.rows, key, budget=100)
        )
        works["update"] = lambda: jaxuq.update(
            detector, reviews[0], test.labels[reviews[0].rows]
        )
    if case.default in DEFAULTS[:2]:
        estimate = functools.partial(jaxuq.estimate_accuracy, detector, test.rows)
        works["estimate_accuracy"] = estimate
    return works


def fill_in(path: Path, case: Case) -> None:
    """Writes the true labels on a sheet of test rows."""
    sheet = pd.read_csv(path)
    labels = case.test.labels[sheet["id"].to_numpy()]
    if case.default == "multi-label":
        labels = ["|".join(map(str, np.flatnonzero(x))) or "none" for x in labels]
    sheet.assign(label=np.ravel(labels)).to_csv(path, index=False)


def commands(case: Case, folder: Path) -> Iterator[tuple[str, float]]:
    """Each one's seconds in a new process. No program is compiled before the first."""
    for name, (_, rows, labels) in zip(Case._fields[-3:], case[-3:], strict=True):
        arrays: dict[str, Any] = {**rows.layers, "logits": rows.logits}
        arrays |= {} if labels is None else {"labels": labels}
        np.savez(folder / f"{name}.npz", **arrays)
    method = " --method=regression" if case.default == "regressor" else ""
    lines = {
        "fit": f"train.npz --held_out=held_out.npz --out=guard.safetensors{method}",
        "score": "guard.safetensors test.npz --out=scores.csv",
        "report": "guard.safetensors test.npz --out=report.html",
        "adapt": "guard.safetensors test.npz --held_out=held_out.npz --out=adapted",
    }
    variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "programs")}

    def timed(name: str, line: str) -> tuple[str, float]:
        words = [sys.executable, "-m", "jaxuq", name, *line.split()]
        done, seconds = once(
            lambda: subprocess.run(
                words, cwd=folder, env=variables, capture_output=True, text=True
            )
        )
        if done.returncode:
            raise SystemExit(f"jaxuq {name} failed:\n{done.stderr}")
        return f"jaxuq {name}", seconds

    yield from (timed(name, line) for name, line in lines.items())
    if case.test.labels is not None:
        yield timed("review", "guard.safetensors test.npz --budget=100")
        fill_in(folder / "test.csv", case)
        yield timed("update", "guard.safetensors test.csv")


def measured(case: Case, whole: bool) -> list[Column]:
    """This default's column of each table."""
    fit = functools.partial(jaxuq.fit, case.train.rows, case.train.labels, case.method)
    fitted, cold_fit = once(fit)
    held_out, labels = case.held_out[1:]
    detector, cold_calibrate = once(
        lambda: jaxuq.calibrate(fitted, held_out, labels=labels)
    )
    colds = {"fit": cold_fit, "calibrate": cold_calibrate}
    by_rows, (_, forward) = row_columns(case, detector, whole), forward_passes(case)
    column = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for function, work in on_host(case, detector, folder).items():
            if not whole and function not in CHIEF:
                continue
            cold = colds[function] if function in colds else once(work)[1]
            column[f"`{function}`"] = f"{once(work)[1] / forward:.1f} ({cold:.1f})"
        jaxuq.save(detector, folder / "saved.safetensors")
        size = (folder / "saved.safetensors").stat().st_size
        column["File"] = f"{size / 1e6:.1f} MB"
        if whole:
            for command, seconds in commands(case, folder):
                column[f"`{command}`"] = f"({seconds:.1f})"
    return [*by_rows, column]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=BODIES, default=[*BODIES])
    parser.add_argument("--defaults", nargs="+", choices=DEFAULTS, default=DEFAULTS)
    parser.add_argument("--rows", type=int, default=10_000, help="To fit and to score.")
    parser.add_argument("--everything", action="store_true", help="On every network.")
    flags = parser.parse_args()
    warnings.simplefilter("ignore", jaxuq.InputWarning)
    print(environment())
    print("Cells are warm forward passes, and in brackets the seconds of a cold call.")
    many = f"{flags.rows:,} rows"
    for model in flags.models:
        jax.clear_caches()  # Compiled programs would use up the memory mappings.
        columns = {}
        for default in flags.defaults:
            case = prepared(BODIES[model](), default, flags.rows)
            whole = flags.everything or model == "perceptron"
            columns[default] = measured(case, whole)
        one, every = forward_passes(case)
        print(
            f"\nThe {model} takes {1e3 * one:.3f} ms for one row, and "
            f"{1e3 * every:.0f} ms for {many}.\n"
        )
        titles = "One row", many, f"On the host, {many}"
        for title, *own in zip(titles, *columns.values(), strict=True):
            names = dict.fromkeys(name for column in own for name in column)
            body = [[name, *(x.get(name, "") for x in own)] for name in names]
            print(markdown([title, *columns], body), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
