"""Whether the monitor tells harm from change, and what it costs on one row.

    python benchmarks/monitor.py [harm] [limit] [footer] [mix] [series] [cost]

All but `limit` and `series` use `tickets.py`. Each draw takes its 750 held-out rows and
its traffic with replacement, so that the two differ only by the change that is made.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tickets
from common import environment
from scipy import signal
from tickets import HELD_OUT, Tickets

import jaxuq
from jaxuq_studies.compare.trial import LabelledRows

DRAWS, WEEK = 20, 512
FALL, FOOTED_SHARE, QUIET_LABELS, MOST_LABELS = 0.08, 0.4, 300, 1000
AMOUNTS: list[dict[str, Any]] = [{"budget": 50}, {"audit": 0.05}]
WINDOW, CORRELATION, STEPS = 24, 0.95, 20_480
KEY = jax.random.key(0)

Random = np.random.Generator


def drawn(rows: LabelledRows, count: int, random: Random) -> LabelledRows:
    return rows.take(random.integers(len(rows.labels), size=count))


def mixed(
    usual: LabelledRows, odd: LabelledRows, share: float, count: int, random: Random
) -> LabelledRows:
    some = random.binomial(count, share)
    both = tickets.joined(drawn(usual, count - some, random), drawn(odd, some, random))
    return both.take(random.permutation(count))


def calibrated(data: Tickets, held_out: LabelledRows) -> jaxuq.Detector:
    rows, labels = held_out
    return jaxuq.calibrate(data.detector, rows, labels=labels)


def reviewed(
    monitor: jaxuq.Monitor,
    week: Callable[[], LabelledRows],
    most: int,
    amount: dict[str, Any],
) -> jaxuq.Monitor:
    """After the review that raises the alarm, or that makes `most` labels more."""
    end = monitor.labelled + most
    while monitor.labelled < end and not monitor.alarm:
        rows, labels = week()
        review = jaxuq.review(monitor.detector, rows, KEY, **amount)
        monitor = jaxuq.observe(monitor, review=review, labels=labels[review.rows])
    return monitor


def harm(data: Tickets) -> None:
    """Labels until the alarm, when a new topic costs 8 points of accuracy."""
    share, delays = FALL / data.known.correct.mean(), dict[str, list[Any]]()
    for seed in range(DRAWS):
        random = np.random.default_rng(seed)
        detector = calibrated(data, drawn(data.known, HELD_OUT, random))
        new = jaxuq.watch(detector, on="accuracy")
        usual = functools.partial(drawn, data.known, WEEK, random)
        topic, _ = data.topic(random)
        harmed = functools.partial(mixed, data.known, topic, share, WEEK, random)
        for amount in AMOUNTS:
            rested = reviewed(new, usual, QUIET_LABELS, amount)
            for start, monitor in (("at once", new), ("after a quiet start", rested)):
                end = reviewed(monitor, harmed, MOST_LABELS, amount)
                delay = end.labelled - monitor.labelled if end.alarm else np.inf
                delays.setdefault(f"{amount}, {start}", []).append(delay)
    for case, found in delays.items():
        print(f"  {case}: a median of {np.median(found):.0f} labels", flush=True)


def limit(_: object) -> None:
    """False alarms where the accuracy has fallen by just the tolerance."""

    def answered(count: int, error: float, random: Random) -> LabelledRows:
        margin = random.random(count)
        logits = np.stack([2 + margin, 0 * margin], 1, dtype=np.float32)
        wrong = random.random(count) < 4 * error * (1 - margin) ** 3
        return LabelledRows(jaxuq.Activations({}, logits), wrong.astype(int))

    alarms, streams, replicas = np.zeros(2, int), 100, 4
    fitted = jaxuq.fit(
        answered(9, 0, np.random.default_rng(0))[0], None, jaxuq.Margin()
    )
    for seed in range(streams):
        random = np.random.default_rng(seed)
        held_out, labels = answered(WEEK, 0.1, random)
        detector = jaxuq.calibrate(fitted, held_out, 0.8, labels=labels)
        monitors = [
            jaxuq.watch(detector, 0.2, on="accuracy", tolerance=0.05)
        ] * replicas
        amount: dict[str, Any] = {"audit": 0.2} if seed % 2 else {"budget": 200}
        merged = False
        for _ in range(4):
            for i, monitor in enumerate(monitors):
                rows, labels = answered(2048, 0.15, random)
                review = jaxuq.review(detector, rows, KEY, **amount)
                accepted = np.array(jaxuq.accept(detector, rows), int)[review.rows]
                gaps = (
                    random.random(len(accepted)) < random.uniform(0, 0.6, 2)[accepted]
                )
                labels = np.where(gaps, -100, labels[review.rows])
                monitors[i] = jaxuq.observe(monitor, review=review, labels=labels)
            merged |= bool(monitors[0].merge(*monitors[1:]).alarm)
        alarms += bool(monitors[0].alarm), merged
    print(
        f"  with gaps, at false_alarm=0.2: {alarms[0]} of {streams} streams, and "
        f"{alarms[1]} with {replicas} replicas merged"
    )


def footer(data: Tickets) -> None:
    """Alarms when 40% of the texts get a footer. Updates see other texts than tests."""
    plain = data.known.correct[: tickets.FOOTED].mean()
    print(f"  right: {data.footed.correct.mean():.1%} with it, {plain:.1%} without")
    alarms = []
    for seed in range(DRAWS):
        random = np.random.default_rng(seed)
        detector = calibrated(data, drawn(data.known, HELD_OUT, random))
        halves = np.split(random.permutation(tickets.FOOTED), 2)
        early, late = (
            functools.partial(mixed, data.known, rows, FOOTED_SHARE, WEEK, random)
            for rows in map(data.footed.take, halves)
        )
        accuracy = jaxuq.watch(detector, on="accuracy")
        accuracy = reviewed(accuracy, early, MOST_LABELS, AMOUNTS[seed % 2])
        novelty = jaxuq.watch(detector, on=("novelty", "errors"))
        for _ in range(3):
            rows, labels = early()
            novelty = jaxuq.observe(novelty, rows)
            review = jaxuq.review(detector, rows, KEY)
            detector = jaxuq.update(detector, review, labels[review.rows])
        updated = novelty.with_detector(detector)
        for _ in range(4):
            updated = jaxuq.observe(updated, late().activations)
        alarms.append([x.alarm for x in (accuracy, novelty, updated)])
    names = f"accuracy, in {MOST_LABELS} labels", "scores", "scores after three updates"
    for name, count in zip(names, np.sum(alarms, 0), strict=True):
        print(f"  {name}: an alarm in {count} of {DRAWS} draws", flush=True)


def mix(data: Tickets) -> None:
    """Alarms within 900 rows, when some intents go from 15% of the traffic to 42%."""
    alarms: dict[str, int] = {}
    for seed in range(DRAWS):
        random, labels = np.random.default_rng(seed), data.known.labels
        others = random.choice(labels.max() + 1, 9, replace=False)
        for name, classes in (("transfers", data.transfers), ("any nine", others)):
            inside = np.isin(labels, classes)
            parts = data.known.take(~inside), data.known.take(inside)
            detector = calibrated(data, mixed(*parts, 0.15, HELD_OUT, random))
            new = jaxuq.watch(detector, on=("novelty", "errors", "classes"))
            rested = jaxuq.observe(new, mixed(*parts, 0.15, 2048, random).activations)
            changed = mixed(*parts, 0.42, 900, random).activations
            found = {
                "at once": jaxuq.observe(new, changed),
                "after 2,048 rows": jaxuq.observe(rested, changed),
                "no change": rested,
            }
            for start, x in found.items():
                case = f"{name}, {start}"
                alarms[case] = alarms.get(case, 0) + int(x.evidence["classes"] >= 1)
    for case, count in alarms.items():
        print(f"  {case}: an alarm in {count} of {DRAWS} draws", flush=True)


def series(_: object) -> None:
    """A forecaster of random features, on sliding windows of a stationary series."""
    world = np.random.default_rng(0)
    first, second = world.normal(size=(WINDOW, 32)) / 5, world.normal(size=(32, 32)) / 5

    def windows(count: int, random: Random, spread: float = 1) -> LabelledRows:
        shocks = random.normal(0, spread * (1 - CORRELATION**2) ** 0.5, count + 200)
        steps = signal.lfilter([1], [1, -CORRELATION], shocks).astype(np.float32)
        x = np.lib.stride_tricks.sliding_window_view(steps, WINDOW + 1)[-count:]
        hidden = np.tanh(x[:, :-1] @ first, dtype=np.float32)
        layers = {"a": hidden, "b": np.tanh(hidden @ second, dtype=np.float32)}
        forecast = CORRELATION * x[:, -2:-1]
        return LabelledRows(jaxuq.Activations(layers, forecast), x[:, -1:])

    fitted = jaxuq.fit(*windows(4000, world), jaxuq.LatentRegression())
    alarms = []
    for seed in range(DRAWS):
        random = np.random.default_rng([seed, 1])
        held_out, stream = (windows(x, random).activations for x in (2048, STEPS))
        monitor, unaware = (
            jaxuq.watch(jaxuq.calibrate(fitted, x), on=("novelty", "predictions"))
            for x in (held_out, held_out[random.permutation(2048)])
        )
        wider = windows(2048, random, 2).activations
        pairs = (monitor, stream), (unaware, stream), (monitor, wider)
        alarms.append([jaxuq.observe(*x).alarm for x in pairs])
    names = (
        f"{STEPS:,} stationary rows",
        "the same, with the held-out rows shuffled",
        "2,048 rows of twice the spread",
    )
    for name, count in zip(names, np.sum(alarms, 0), strict=True):
        print(f"  {name}: an alarm in {count} of {DRAWS} streams", flush=True)


def cost(data: Tickets) -> None:
    """Each call's median time on one row, over that of `accept`. They take turns."""
    detector = calibrated(data, data.known.take(np.arange(HELD_OUT)))
    row = jax.device_put(data.known.activations[:1])
    forms: dict[str, Callable[..., Any]] = {
        "plain": lambda function: function,
        "jit": jax.jit,
        "jit, with the monitor donated": functools.partial(jax.jit, donate_argnums=0),
    }
    for name, form in forms.items():
        monitor = jax.tree.map(jax.numpy.copy, jaxuq.watch(detector))
        accept = jaxuq.accept if name == "plain" else jax.jit(jaxuq.accept)
        observe, judge, laps = form(jaxuq.observe), form(jaxuq.judge), []
        for _ in range(300):
            times = [time.perf_counter()]
            accept(detector, row).block_until_ready()
            times.append(time.perf_counter())
            monitor = observe(monitor, row)
            monitor.seen.item()
            times.append(time.perf_counter())
            *_, monitor = judge(monitor, row)
            monitor.seen.item()
            laps.append(np.diff([*times, time.perf_counter()]))
        alone, *others = np.median(laps, 0)
        ratios = "observe {:.2f}, judge {:.2f}".format(*(x / alone for x in others))
        print(f"  {name}: accept takes {1e6 * alone:.0f} µs; {ratios}", flush=True)


if __name__ == "__main__":
    parts: dict[str, Callable[[Any], None]] = {
        part.__name__: part for part in (harm, limit, footer, mix, series, cost)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/compare"))
    parser.add_argument("parts", nargs="*", default=[*parts])
    flags = parser.parse_args()
    print(environment())
    needs_tickets = {*flags.parts} - {"limit", "series"}
    loaded = tickets.load(flags.out) if needs_tickets else None
    for chosen in flags.parts:
        print(parts[chosen].__doc__)
        parts[chosen](loaded)
