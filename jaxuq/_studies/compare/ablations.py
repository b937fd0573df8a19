"""The default method with one part left out. No test row is read."""

import argparse
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxuq
from jaxuq._detector.scoring import Detect
from jaxuq._methods.distances.method import State
from jaxuq._studies.compare import pretrained, problems, ranking
from jaxuq._studies.compare.trial import Trial
from jaxuq._studies.models import backbone
from jaxuq._studies.reporting import tables

# The problems that the constants were chosen on.
_SMALL, _NOVEL_CLASS = ("4x256", "fashion"), 9
_PRETRAINED = "clinc", "banking", "cifar", "sst2"


def _without(state: State, measures: slice, terms: slice) -> State:
    """Sets some coefficients of the classifier, and some gains of novelty, to zero."""
    coefficients = jnp.asarray(state.classifier.coefficients).at[measures].set(0)
    gains = jnp.asarray(state.novelty.gains).at[terms].set(0)
    return state._replace(
        classifier=state.classifier._replace(coefficients=coefficients),
        novelty=state.novelty._replace(gains=gains),
    )


def variants(trial: Trial) -> Iterator[tuple[str, jaxuq.Detector]]:
    """The default without held-out labels, and then with each part left out."""
    detector = jaxuq.fit(*trial.train)
    yield "the whole method", detector
    state = detector._state
    unlimited = state.support._replace(limit=state.support.limit + 1e3)
    for name, changed in (
        ("no patches", _without(state, slice(1), slice(1))),
        ("no plain Mahalanobis terms", _without(state, slice(0), slice(6, None))),
        ("no logits", _without(state, slice(-1, None), slice(5, 6))),
        ("no test for junk", state._replace(support=unlimited)),
    ):
        yield name, dataclasses.replace(detector, _state=jax.device_put(changed))
    for name, settings in (
        ("8 patches a class", {"patches": 8}),
        ("last layer alone", {"layers": [trial.last]}),
    ):
        method = dataclasses.replace(detector.method, **settings)
        yield name, jaxuq.fit(*trial.train, method)


def _cell(detector: jaxuq.Detector, trial: Trial) -> str:
    def scores(detect: Detect) -> jax.Array:
        return jaxuq.score(detector, trial.test.activations, raw=True, detect=detect)

    found = np.array(list(ranking.aurocs(scores, trial.test).values()))
    return " / ".join(f"{x:.1f}" for x in 100 * found)


def table(trials: Iterator[tuple[str, Trial]]) -> str:
    """AUROCs in percent for errors / novelty / both, with a column for each trial."""
    columns = {
        name: {part: _cell(x, trial) for part, x in variants(trial)}
        for name, trial in trials
    }
    parts = next(iter(columns.values()))
    body = [[part, *(cells[part] for cells in columns.values())] for part in parts]
    return tables.markdown(["Errors / novelty / both", *columns], body)


def _trials(out: Path, cifar100: str, sst2: str) -> Iterator[tuple[str, Trial]]:
    images = problems.Library("mnist", problems.FASHION, backbone.NAME, out)
    models = pretrained.Library(out, cifar100, sst2=sst2)
    images.check(problems.PROBLEMS[name].data for name in _SMALL)
    models.check(_PRETRAINED)
    for name in _SMALL:
        dataset = problems.development(images.load(problems.PROBLEMS[name].data))
        yield name, problems.trial(name, dataset, _NOVEL_CLASS, out)
    for name in _PRETRAINED:
        yield name, models.trial(name, 0, developing=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/compare"))
    parser.add_argument("--cifar100", default="tfds:cifar100")
    parser.add_argument("--sst2", required=True)
    print(table(_trials(**vars(parser.parse_args()))))
