"""Times LatentGaussian against SciPy, and against the machine's matrix products.

Run `python benchmarks/latent.py [ARCH ...]` on an idle machine.
"""

import dataclasses
import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import Case, Work, cases, race, report, timed
from scipy.stats import multivariate_normal

import jaxuq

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


def product_rate() -> float:
    """Float32 operations a second in one large matrix product."""
    x = jnp.ones((2048, 2048))
    product = functools.partial(jnp.dot, x, x, precision="highest")
    timed(product)
    return 2 * len(x) ** 3 / race(5, product)[0]


def main(case: Case, rate: float) -> None:
    # A symmetric or triangular product takes width² operations for each row. Scoring
    # needs one. Fitting needs two: for the covariance, and for the percentiles.
    squares = sum(x.shape[1] ** 2 for x in case.train.layers.values())
    correct = np.sum(case.train.logits.argmax(1) == case.labels)

    def versus(
        what: str, rounds: int, rows: int, *both: Work
    ) -> tuple[Any, Any, float]:
        (found, cold), (expected, first) = map(timed, both)
        report(f"{what}, with compilation", cold, first, "SciPy")
        ours, theirs = race(rounds, *both)
        report(what, ours, theirs, "SciPy")
        least = rows * squares / rate
        print(
            f"    {least / ours:.0%} of the matrix-product rate; all of it would give "
            f"{theirs / least:.1f} x"
        )
        return found, expected, ours

    detector, references, _ = versus(
        "fit",
        3,
        2 * correct,
        functools.partial(jaxuq.fit, case.train, case.labels, METHOD),
        functools.partial(scipy_fit, case.train, case.labels),
    )
    found, expected, ours = versus(
        "score",
        7,
        len(case.test.logits),
        functools.partial(jaxuq.score, detector, jax.device_put(case.test)),
        functools.partial(scipy_score, references, case.test),
    )
    np.testing.assert_allclose(found, expected, atol=5e-3)
    _, every = timed(lambda: scipy_score(references, case.test, every_class=True))
    report("score, SciPy on every class", ours, every, "SciPy")
    print(f"  largest difference in a score: {np.abs(found - expected).max():.1e}")


if __name__ == "__main__":
    rate = product_rate()
    print(f"Matrix products: {rate / 1e9:.0f} GFLOP/s")
    for case in cases(sys.argv[1:]):
        main(case, rate)
