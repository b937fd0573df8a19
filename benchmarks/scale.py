"""Peak memory and time of `fit_batches` and `select` as the job grows tenfold.

Run `python benchmarks/scale.py [default]` on an idle Linux or macOS machine. Each case
has its own process. Its time includes compilation, and leaves out making the rows.
"""

import concurrent.futures
import multiprocessing
import resource
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Literal, NamedTuple

import jax
import numpy as np
from common import environment

import jaxuq

BATCH = 4096


class Case(NamedTuple):
    covariance: Literal["full", "shared"] | None  # None stands for the default method.
    classes: int
    width: int
    rows: int
    picks: int = 0  # If any, the rows are a pool for `select`.
    layers: int = 1


def batches(
    case: Case, seed: int = 1
) -> Iterator[tuple[jaxuq.Activations, np.ndarray]]:
    """Fresh uniform noise about a mean for each class, the same on every pass."""
    random = np.random.default_rng(seed)
    means = np.random.default_rng(0).random((case.classes, case.width), np.float32)
    one_hot = np.eye(case.classes, dtype=np.float32)
    for start in range(0, case.rows, BATCH):
        labels = random.integers(case.classes, size=min(BATCH, case.rows - start))
        rows = random.random((case.layers, len(labels), case.width), np.float32)
        rows += means[labels]
        layers = {f"layer{i}": x for i, x in enumerate(rows)}
        yield jaxuq.Activations(layers, 9 * one_hot[labels]), labels


def measure(case: Case) -> tuple[float, float, float]:
    """Seconds, peak gigabytes, and the share of familiar rows accepted as a check."""
    # Few rows for a class matter to new rows, and not to the time or the memory.
    warnings.simplefilter("ignore", jaxuq.InputWarning)
    making = 0.0

    def stream() -> Iterator[tuple[jaxuq.Activations, np.ndarray]]:
        nonlocal making
        began = time.perf_counter()
        for batch in batches(case):
            making += time.perf_counter() - began
            yield batch
            began = time.perf_counter()

    method = (
        jaxuq.LatentGaussian(3, 50, covariance=case.covariance)
        if case.covariance
        else None
    )
    if case.picks:
        detector = jaxuq.fit_batches(lambda: batches(case._replace(rows=10**5)), method)
        began = time.perf_counter()
        picked = jaxuq.select(detector, (rows for rows, _ in stream()), case.picks)
        assert len(set(picked)) == case.picks
    else:
        began = time.perf_counter()
        detector = jax.block_until_ready(jaxuq.fit_batches(stream, method))
    seconds = time.perf_counter() - began - making
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gigabytes = peak / 1e9 * (1 if sys.platform == "darwin" else 1024)
    # `LatentGaussian`'s percentiles hold for its training rows, and the default's
    # threshold for new ones.
    seed = 1 if case.covariance else 2
    accepted = jaxuq.accept(detector, next(batches(case, seed))[0])
    return seconds, gigabytes, float(np.mean(accepted))


def run(case: Case) -> tuple[float, float]:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        seconds, gigabytes, kept = pool.submit(measure, case).result()
    assert kept > 0.8, f"The detector keeps only {kept:.0%} of familiar rows."
    print(f"{case}: {seconds:.1f} s, {gigabytes:.2f} GB, {kept:.0%} kept", flush=True)
    return seconds, gigabytes


if __name__ == "__main__":
    print(environment())
    for large, grown in (
        (Case(None, 100, 512, 10**6), "rows"),
        (Case(None, 1000, 512, 30_000), "classes"),
        (Case(None, 10, 2560, 30_000), "width"),
        (Case(None, 40, 256, 30_000, layers=20), "layers"),
        (Case("full", 10, 512, 2_000_000), "rows"),
        (Case("shared", 1000, 2048, 10**6), "rows"),
        (Case("full", 10, 512, 10**6, picks=100), "rows"),
    ):
        if sys.argv[1:] == ["default"] and large.covariance:
            continue
        small = large._replace(**{grown: getattr(large, grown) // 10})
        few, many = run(small), run(large)
        time_ratio, memory_ratio = np.divide(many, few)
        print(f"  {grown} x 10: time x {time_ratio:.1f}, memory x {memory_ratio:.2f}")
