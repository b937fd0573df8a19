"""Times LatentGaussian against SciPy, and every method against a forward pass.

Run `python benchmarks/speed.py [ARCH ...]` on an idle machine. Rows are the MNIST
activations of a network trained without the digit 7. Contenders take turns, after one
call each that is not counted, and the median time is kept. So compilation is left out,
but for the line that says otherwise.
"""

import dataclasses
import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import multivariate_normal

import jaxuq
from jaxuq._studies import judges, sources
from jaxuq._studies.data import hold_out
from jaxuq._studies.model import MLP, activations, logits
from jaxuq._studies.networks import Trainer
from jaxuq._studies.settings import PAPER, Arch, versions
from jaxuq._studies.training import Recipe

METHOD = jaxuq.LatentGaussian(alpha=3, beta=50)


@dataclasses.dataclass
class Reference:
    """One layer and class in float64 SciPy, factored once when it is fitted."""

    normal: Any
    low: float
    high: float

    @classmethod
    def fit(cls, rows: np.ndarray) -> "Reference":
        rows = rows.astype(np.float64)
        covariance = np.cov(rows, rowvar=False, bias=True)
        variance = np.diag(covariance)
        covariance += np.diag(METHOD.ridge * np.where(variance > 0, variance, 1))
        normal = multivariate_normal(rows.mean(0), covariance)
        return cls(
            normal, *np.percentile(normal.logpdf(rows), [METHOD.alpha, METHOD.beta])
        )

    def confidence(self, rows: np.ndarray) -> np.ndarray:
        t = np.clip(
            (self.normal.logpdf(rows) - self.low) / (self.high - self.low), 0, 1
        )
        with np.errstate(divide="ignore"):
            return (1 + np.tanh((np.pi * t - 1) / (2 * np.sqrt(t * (1 - t))))) / 2


Contenders = tuple[Callable[[], Any], ...]
References = dict[tuple[str, int], Reference]


def scipy_fit(train: jaxuq.Activations, labels: np.ndarray) -> References:
    predicted = train.logits.argmax(1)
    return {
        (name, k): Reference.fit(np.asarray(layer)[(labels == k) & (predicted == k)])
        for name, layer in train.layers.items()
        for k in range(train.logits.shape[1])
    }


def scipy_score(
    references: References, test: jaxuq.Activations, every_class: bool = False
) -> np.ndarray:
    predicted = test.logits.argmax(1)
    scores = np.ones(len(predicted))
    for (name, k), reference in references.items():
        layer, mine = np.asarray(test.layers[name]), predicted == k
        if every_class:
            scores[mine] *= reference.confidence(layer)[mine]
        else:
            scores[mine] *= reference.confidence(layer[mine])
    return scores


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    time.sleep(0.1)  # BLAS threads spin for a while, and would slow the next in turn.
    began = time.perf_counter()
    return jax.block_until_ready(work()), time.perf_counter() - began


def race(rounds: int, *contenders: Callable[[], Any]) -> list[float]:
    """Each contender's median seconds. All must be warm."""
    laps = [[timed(work)[1] for work in contenders] for _ in range(rounds)]
    return [statistics.median(seconds) for seconds in zip(*laps, strict=True)]


def report(what: str, ours: float, theirs: float) -> None:
    print(f"  {what:34}{ours:7.3f} s, SciPy {theirs:7.3f} s: {theirs / ours:5.1f} x")


def against_scipy(
    train: jaxuq.Activations, labels: np.ndarray, test: jaxuq.Activations
) -> jaxuq.Detector:
    fits: Contenders = (
        functools.partial(jaxuq.fit, train, labels, METHOD),
        functools.partial(scipy_fit, train, labels),
    )
    (detector, cold), (references, theirs) = map(timed, fits)
    report("fit, with compilation", cold, theirs)
    report("fit", *race(3, *fits))

    scores: Contenders = (
        functools.partial(jaxuq.score, detector, jax.device_put(test)),
        functools.partial(scipy_score, references, test),
    )
    (found, cold), (expected, theirs) = map(timed, scores)
    np.testing.assert_allclose(found, expected, atol=5e-3)
    report("score, with compilation", cold, theirs)
    ours, theirs = race(7, *scores)
    report("score", ours, theirs)
    report(
        "score, SciPy on every class",
        ours,
        *race(1, lambda: scipy_score(references, test, True)),
    )
    print(f"  largest difference in a score: {np.abs(found - expected).max():.1e}")
    return detector


def against_forward(
    model: MLP, params: Any, detector: jaxuq.Detector, images: Any
) -> None:
    # An ensemble's cost does not depend on its weights, so ten copies stand for it.
    stacked = jax.tree.map(lambda x: jnp.stack([x] * 10), params)
    forward = jax.jit(functools.partial(logits, model))
    latent = jax.jit(lambda p, d, x: jaxuq.score(d, activations(model, p, x)))
    contenders = {
        "forward": lambda: forward(params, images),
        "latent": lambda: latent(params, detector, images),
        "ensemble of 10": lambda: judges.ensemble_votes(model, stacked, images),
        "MC-dropout, 100 passes": lambda: judges.mc_dropout_votes(
            model, params, images, jax.random.key(0), 100
        ),
    }
    for work in contenders.values():
        timed(work)
    plain, *others = race(3, *contenders.values())
    for name, seconds in zip(list(contenders)[1:], others, strict=True):
        print(f"  {name:34}{seconds:7.3f} s: {seconds / plain:5.1f} forward passes")


def main(archs: list[Arch]) -> None:
    print(versions())
    task = hold_out(sources.load("mnist"), [7])
    for arch in archs:
        model = MLP(*arch, classes=9, rate=PAPER[arch].dropouts[-1])
        params = next(Trainer(model, Recipe(), seed=0).members(task.train, 1)).params
        train, test = (
            jax.device_get(activations(model, params, split.images))
            for split in (task.train, task.test)
        )
        print(f"{arch}: fitting {len(train.logits)} rows, scoring {len(test.logits)}")
        detector = against_scipy(train, task.train.labels, test)
        against_forward(model, params, detector, jnp.asarray(task.test.images))


if __name__ == "__main__":
    main(
        [
            arch
            for arch in reversed(PAPER)
            if str(arch) in sys.argv[1:] or not sys.argv[1:]
        ]
    )
