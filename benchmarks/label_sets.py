"""The default's conformal label sets against MAPIE's, on problems of many classes.

    pip install mapie
    python benchmarks/label_sets.py [--cifar100=SOURCE] [--out=results/compare]

Activations are shared with `jaxuq compare`, through `--out`. MAPIE gets the softmax at
the held-out rows' temperature, and those rows to conformalise on.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from mapie.classification import SplitConformalClassifier
from sklearn.base import BaseEstimator, ClassifierMixin

import jaxuq
from jaxuq_studies.compare import leads
from jaxuq_studies.compare.problems import pretrained
from jaxuq_studies.compare.questions import ranking
from jaxuq_studies.compare.trial import LabelledRows
from jaxuq_studies.holdout import detectors
from jaxuq_studies.reporting import results

COVERAGE = 0.99
LEVELS = [0.95, 0.97, *(np.arange(980, 998) / 1000).tolist()]


class Given(ClassifierMixin, BaseEstimator):
    """A fitted classifier whose inputs are its probabilities."""

    def fit(self, x: np.ndarray, y: None = None) -> "Given":
        self.classes_ = np.arange(x.shape[1])
        return self

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        return x

    def predict(self, x: np.ndarray) -> np.ndarray:
        return x.argmax(1)


@jax.jit
def at_every_level(
    detector: jaxuq.Detector, rows: jaxuq.Activations
) -> list[jax.Array]:
    return [jaxuq.label_set(detector, rows, coverage) for coverage in LEVELS]


def label_sets(
    train: LabelledRows, held_out: LabelledRows, test: LabelledRows
) -> Iterator[tuple[str, np.ndarray]]:
    """Each method's sets, `[n, classes, levels]`."""
    detector = detectors.fitted("default", *train, "")
    detector = jaxuq.calibrate(
        detector, held_out.activations, keep=0.95, labels=held_out.labels
    )
    yield "default", np.stack(at_every_level(detector, test.activations), axis=-1)

    spare, tested = (
        np.exp(ranking.tempering(held_out)(rows.activations.logits))
        for rows in (held_out, test)
    )
    for name in ("lac", "aps", "raps", "top_k"):
        # MAPIE refuses a level too high for its rows, and tunes RAPS on a tenth.
        count = len(spare) // 10 if name == "raps" else len(spare)
        levels = [x for x in LEVELS if count * (1 - x) > 1]
        if COVERAGE not in levels:
            continue
        peer = SplitConformalClassifier(
            Given().fit(spare), levels, name, prefit=True, random_state=0
        )
        peer.conformalize(spare, held_out.labels)
        smallest = {"include_last_label": "randomized"}  # Read by APS and RAPS.
        yield f"mapie_{name}", peer.predict_set(tested, smallest)[1]


def measure(sets: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """At the level 0.99, and between the levels whose test coverages enclose 0.99.

    The set of all classes stands in for a level above the highest.
    """
    coverages, sizes = sets[np.arange(len(labels)), labels].mean(0), sets.sum(1).mean(0)
    asked, order = LEVELS.index(COVERAGE), np.lexsort((sizes, coverages))
    curve = np.append(coverages[order], 1), np.append(sizes[order], sets.shape[1])
    return {
        "coverage": coverages[asked],
        "size": sizes[asked],
        "matched_size": np.interp(COVERAGE, *curve),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar100", default=pretrained.Library.cifar)
    parser.add_argument("--out", type=Path, default=Path("results/compare"))
    flags = parser.parse_args()
    library = pretrained.Library(flags.out, flags.cifar100)
    problems = {
        name: problem
        for name, problem in pretrained.PROBLEMS.items()
        if problem.data != "sst2" and not problem.classes
    }
    library.check(problems)
    found = []
    for name, problem in problems.items():
        for split in problem.splits:
            train, held_out, test, *_ = library.trial(name, split)
            assert held_out
            known = test.take(test.known)
            for method, sets in label_sets(train, held_out, known):
                row = {"problem": name, "split": split, "method": method}
                found.append(row | measure(sets, known.labels))
    rows = pd.DataFrame(found)
    results.write_rows(rows, flags.out / "label_sets.csv")
    print(leads.label_sets(rows))


if __name__ == "__main__":
    main()
