"""Traffic that should give no cluster, or one that must be told from another.

    python benchmarks/clusters.py [grown] [flood] [topic] [--out=results/compare]

`topic` uses `tickets.py`, and the others a perceptron on MNIST.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax
import tickets
from common import environment
from tickets import HELD_OUT, Tickets

import jaxuq
from jaxuq_studies.compare.trial import LabelledRows
from jaxuq_studies.data import sources
from jaxuq_studies.models import small_sets
from jaxuq_studies.reporting.tables import markdown
from jaxuq_studies.stream.problems import Perceptron

DRAWS, ROWS = 8, 2000
RARE, GROWN, JITTER = 0.014, 0.15, 0.003
WEEK, FOOTED_SHARE, TOPIC_SHARE, MARKED = 1500, 0.4, 0.08, 5
KINDS = "Topic", "Topic, with footer", "Known", "Known, with footer"
SCHEDULE = small_sets.Schedule(
    optax.softmax_cross_entropy_with_integer_labels, 2000, 64, 2e-3
)

Forward = Callable[[np.ndarray], jaxuq.Activations]


def with_share(
    is_digit: np.ndarray, share: float, count: int, random: np.random.Generator
) -> np.ndarray:
    """Distinct rows, of which about this share show the digit."""
    some = random.binomial(count, share)
    parts = (
        random.choice(np.flatnonzero(x), size, replace=False)
        for x, size in ((is_digit, some), (~is_digit, count - some))
    )
    return random.permutation(np.concatenate([*parts]))


@functools.cache
def trained(rare: int) -> tuple[Forward, jaxuq.Detector]:
    """A network for which this digit was rare, and its detector."""
    images, labels = sources.load("mnist").train
    rows = with_share(labels == rare, RARE, 20_000, np.random.default_rng(0))
    x, y, model = images[rows], labels[rows], Perceptron(10)
    params = small_sets.train(model, SCHEDULE, jax.random.key(0), x, y, len(x))
    forward = jaxuq.capture(model, params, call=lambda model, x: model(x).logits)
    return forward, jaxuq.fit(forward(x), y)


def grown(digits: tuple[int, ...] = (5, 9)) -> None:
    """A known digit grows from 1.4% of the rows to 15%."""
    images, labels = sources.load("mnist").test
    for digit in digits:
        (forward, detector), found = trained(digit), 0
        for seed in range(DRAWS):
            random = np.random.default_rng(seed)
            held_out = with_share(labels == digit, RARE, ROWS, random)
            rest = np.delete(np.arange(len(labels)), held_out)
            traffic = rest[with_share(labels[rest] == digit, GROWN, ROWS, random)]
            rows = forward(images[traffic]), forward(images[held_out])
            found += bool(jaxuq.discover(detector, *rows))
        print(f"  {digit}: a cluster in {found} of {DRAWS} draws", flush=True)


def flood(digit: int = 5) -> None:
    """Half of the traffic is one image, with jitter of 0.003."""
    (images, labels), (forward, detector) = sources.load("mnist").test, trained(digit)
    found = []
    for seed in range(DRAWS):
        random = np.random.default_rng(seed)
        held_out, x = np.split(
            images[with_share(labels == digit, RARE, 2 * ROWS, random)], 2
        )
        x[::2] = x[0] + random.normal(0, JITTER, x[::2].shape)
        traffic, familiar = forward(x), forward(held_out)
        floods = [c for c in jaxuq.discover(detector, traffic, familiar) if c.is_flood]
        inside = np.isin(np.arange(ROWS), [row for c in floods for row in c.rows])
        accepted = jaxuq.accept(
            jaxuq.adapt(detector, traffic, familiar, floods), traffic
        )
        halves = inside[::2], inside[1::2], accepted[::2], accepted[1::2]
        found.append([float(np.mean(x)) for x in (len(floods) == 1, *halves)])
    print(
        "  one flood in {:.0%} of draws, with {:.1%} of the copies and {:.1%} of the "
        "rest; `adapt` accepts {:.1%} and {:.1%}".format(*np.mean(found, 0))
    )


def week(
    data: Tickets, random: np.random.Generator
) -> tuple[LabelledRows, LabelledRows, np.ndarray, list[jaxuq.Activations]]:
    """Held-out rows, traffic, its marks, and fresh rows of each of the `KINDS`."""
    footed, rest = np.split(np.arange(len(data.known.labels)), [tickets.FOOTED])
    footed, rest = random.permutation(footed), random.permutation(rest)
    kinds = [
        *data.topic(random),
        data.known.take(np.r_[rest[HELD_OUT:], footed[::-1]]),
        data.footed.take(footed),
    ]
    shares = np.outer([TOPIC_SHARE, 1 - TOPIC_SHARE], [1 - FOOTED_SHARE, FOOTED_SHARE])
    sizes = np.round(WEEK * shares.ravel()).astype(int)
    parts = [x.take(np.arange(size)) for x, size in zip(kinds, sizes, strict=True)]
    fresh = [x.activations[size:][:512] for x, size in zip(kinds, sizes, strict=True)]
    traffic, marked = tickets.joined(*parts), np.full(sizes.sum(), -100)
    of_topic = random.choice(sizes[:2].sum(), MARKED, replace=False)
    chosen = np.r_[of_topic, -MARKED:0]
    marked[chosen] = traffic.labels[chosen]
    return data.known.take(rest[:HELD_OUT]), traffic, marked, fresh


def topic(data: Tickets) -> None:
    """A footer on 40% of the texts, and a new topic on 8%. Five of each are marked."""
    found = []
    for seed in range(DRAWS):
        (held_out, y), traffic, marked, fresh = week(data, np.random.default_rng(seed))
        plain = jaxuq.calibrate(data.detector, held_out, labels=y)
        given = plain, traffic.activations, held_out
        adapt = functools.partial(jaxuq.adapt, *given, jaxuq.discover(*given), labels=y)
        guards = plain, adapt(), adapt(marked=marked)
        found.append(
            [[np.mean(jaxuq.accept(x, rows)) for rows in fresh] for x in guards]
        )
    means = 100 * np.mean(found, 0)
    names = "before", "after `adapt`", "with marks"
    body = [
        [name, *(f"{x:.0f}" for x in line)]
        for name, line in zip(names, means, strict=True)
    ]
    print(markdown(["Percent accepted", *KINDS], body))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/compare"))
    parser.add_argument("parts", nargs="*", default=["grown", "flood", "topic"])
    flags = parser.parse_args()
    print(environment())
    parts: dict[str, Callable[[], None]] = {
        "grown": grown,
        "flood": flood,
        "topic": lambda: topic(tickets.load(flags.out)),
    }
    for chosen in flags.parts:
        parts[chosen]()
