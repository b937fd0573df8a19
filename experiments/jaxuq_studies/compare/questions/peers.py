"""The AUROCs of the peers that have layers or settings to choose, each at its best."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import special

import jaxuq
from jaxuq.extend import CLASSES, Sample
from jaxuq_studies.annotations import Array
from jaxuq_studies.compare import resume
from jaxuq_studies.compare.experiment import Experiment
from jaxuq_studies.compare.questions.ranking import QUESTIONS, aurocs, ranks
from jaxuq_studies.compare.trial import LabelledRows, Trial, hidden
from jaxuq_studies.holdout import delta_knn, detectors, nci, scale

# For GEN: OpenOOD's exponents, and its counts with smaller ones. Defaults come first.
GAMMAS = (0.1, 0.01, 0.5, 1, 2, 5, 10)
TOPS = (100, 2, 5, 10, 20, 50, 1000)
ORDERS = range(10)  # Of the p-norm, as in Cattelan and Silva's code.
# For SCALE and NCI: the sweeps of their authors' code, with its default first.
PERCENTILES = (85, 50, 55, 60, 65, 70, 75, 80, 90, 95, 97, 99)
ALPHAS = (1e-4, 1e-3, 1e-2, 1e-1)
# For Δ-KNN: each `k` with each weight of the margin. Its code's defaults come first.
NEIGHBOURS_AND_WEIGHTS = tuple(
    itertools.product((25, 1, 5, 10, 50), (0, 3, 0.01, 0.03, 0.1, 0.3, 1, 10))
)
_BANK_SHARE = 100  # NNGuide's authors keep one training row in so many.
_SWEEPS: dict[str, tuple[Callable[..., jax.Array], Sequence[Any]]] = {
    "scale": (scale.sweep, PERCENTILES),
    "nci": (nci.sweep, ALPHAS),
    "delta_knn": (delta_knn.sweep, NEIGHBOURS_AND_WEIGHTS),
}


def _aurocs(raw: Array, rows: LabelledRows) -> resume.Row:
    return aurocs(lambda _: raw, rows)


def _best(
    found: Iterable[jaxuq.Detector], held_out: LabelledRows | None
) -> jaxuq.Detector:
    """The best at the held-out rows' errors, or the first if there are none."""
    if not held_out:
        return next(iter(found))
    return max(found, key=lambda detector: ranks(detector, held_out)["errors"])


def mahalanobis(method: str, experiment: Experiment) -> Iterator[resume.Row]:
    """One fit serves the plain and the relative score, on one layer and on all."""
    trial = experiment.trial()
    detector = experiment.fitted(method.replace("_relative", ""), layers=None)
    detector = detector.retune(relative="_relative" in method)
    parts = jaxuq.explain(detector, trial.test.activations, raw=True)

    def row(name: str, layers: Iterable[str]) -> resume.Row:
        raw = np.asarray(sum(parts[x] for x in layers))
        return {"method": name, **_aurocs(raw, trial.test)}

    yield row(method, [trial.last])
    yield row(f"{method} (all layers)", parts)


def dimensions(rank: int, width: int) -> int:
    """Those of ViM's code, or fewer where rows of this rank would leave no residual."""
    published = 1000 if width >= 2048 else 512 if width >= 768 else width // 2
    fitting = (x for x in (published, width // 2) if 0 < x < rank)
    return next(fitting, max(rank // 2, 1))


def on_residuals(method: str, experiment: Experiment) -> Iterator[resume.Row]:
    """ViM and SIRC."""
    train, _, test, last, *_ = experiment.trial()
    layer = np.asarray(train.activations.layers[last])
    rank = min(len(layer), int(layer.any(0).sum()))  # At most: dead units add none.
    kept = dimensions(rank, layer.shape[1])
    yield {"method": method, **ranks(experiment.fitted(method, dimensions=kept), test)}


def nnguide(method: str, experiment: Experiment) -> Iterator[resume.Row]:
    """With every training row as a neighbour, and with the authors' share of them."""
    train, _, test, last, *_ = experiment.trial()
    yield {"method": method, **ranks(experiment.fitted(method), test)}
    bank = np.random.default_rng(0).permutation(len(train.labels))[::_BANK_SHARE]
    if len(bank) >= jaxuq.NNGuide.k:
        detector = detectors.fitted(method, *train.take(bank), last)
        yield {"method": f"{method} (1% of rows)", **ranks(detector, test)}


def _logits_as_layer(rows: LabelledRows) -> LabelledRows:
    logits = rows.activations.logits
    layers = {"logits": np.nan_to_num(logits, neginf=0)}
    return rows._replace(activations=jaxuq.Activations(layers, logits))


def trust(method: str, experiment: Experiment) -> Iterator[resume.Row]:
    """On the hidden layer that suits the held-out rows, and on the logits."""
    train, held_out, test, last, *_ = experiment.trial()
    layers = dict.fromkeys([last, *hidden(train.activations)])
    best = _best((experiment.fitted(method, layers=x) for x in layers), held_out)
    yield {"method": method, "case": min(best.layers), **ranks(best, test)}
    detector = detectors.fitted(method, *_logits_as_layer(train), "logits")
    yield {"method": f"{method} (logits)", **ranks(detector, _logits_as_layer(test))}


def gen_scores(logits: Array) -> Iterator[np.ndarray]:
    """`GEN`'s raw scores at every setting, from one sort and with nothing compiled."""
    logits = np.asarray(CLASSES.canonical(np.asarray(logits)), float)
    log_p = -np.sort(-special.log_softmax(logits, axis=1))
    # The winner's 1 − p is the losers' sum, which does not round to zero.
    log_rest = special.logsumexp(log_p[:, 1:], axis=1, keepdims=True)
    terms = log_p + np.hstack([log_rest, np.log1p(-np.exp(log_p[:, 1:]))])
    for gamma in GAMMAS:
        sums = np.logaddexp.accumulate(gamma * terms, axis=1)
        for top in dict.fromkeys(min(top, sums.shape[1]) for top in TOPS):
            yield -sums[:, top - 1]


def _each_setting(
    scores: Callable[[jaxuq.Activations], Iterable[Array]], trial: Trial
) -> tuple[pd.DataFrame, int]:
    """The test rows' AUROCs, and the setting that ranks held-out errors best."""

    def ranked(rows: LabelledRows) -> pd.DataFrame:
        return pd.DataFrame(_aurocs(raw, rows) for raw in scores(rows.activations))

    spare = trial.held_out
    best = ranked(spare)["errors"].fillna(0).argmax() if spare else 0
    return ranked(trial.test), int(best)


def _highest(found: pd.DataFrame, best: int) -> resume.Row:
    """Held-out rows cannot tell what suits novel ones, so there the best counts."""
    row: resume.Row = {question: found[question].max() for question in QUESTIONS}
    return row | {"errors": found["errors"][best]}


def gen(method: str, experiment: Experiment) -> Iterator[resume.Row]:
    """At the best of its settings."""
    experiment.fitted(method)  # Refuses the outputs that it cannot read.
    found = _each_setting(lambda rows: gen_scores(rows.logits), experiment.trial())
    yield {"method": method, **_highest(*found)}


def _swept(method: str, experiment: Experiment) -> tuple[pd.DataFrame, int]:
    """`_each_setting` for a peer that scores all its settings in one program."""
    sweep, settings = _SWEEPS[method]
    trial = experiment.trial()
    peer = experiment.fitted(method).method  # Refuses the rows that it cannot read.

    def read(rows: jaxuq.Activations) -> jaxuq.Activations:
        layers = {trial.last: np.asarray(rows.layers[trial.last], np.float32)}
        logits = CLASSES.canonical(np.asarray(rows.logits, np.float32))
        return jaxuq.Activations(layers, logits)

    train, labels = trial.train
    state = peer.fit(Sample(read(train), labels, np.ones(len(labels))))
    program = jax.jit(lambda state, rows: sweep(state, rows, settings))

    def scores(rows: jaxuq.Activations) -> np.ndarray:
        raw = np.asarray(program(state, read(rows)))
        return np.where(np.isfinite(raw), raw, -np.inf)

    return _each_setting(scores, trial)


def on_the_head(method: str, experiment: Experiment) -> Iterator[resume.Row]:
    """SCALE and NCI, at their authors' default and at the best of their sweep."""
    found, best = _swept(method, experiment)
    yield {"method": method, **found.loc[0]}
    yield {"method": f"{method} (best)", **_highest(found, best)}


def on_errors(method: str, experiment: Experiment) -> Iterator[resume.Row]:
    """Δ-KNN alone and with the margin, and as it ranks held-out errors best."""
    found, best = _swept(method, experiment)
    yield {"method": method, **found.loc[0]}
    yield {"method": f"{method} (with margin)", **found.loc[1]}
    case = "k={}, weight={}".format(*NEIGHBOURS_AND_WEIGHTS[best])
    yield {"method": f"{method} (best)", "case": case, **found.loc[best]}


def pnorm(method: str, experiment: Experiment) -> Iterator[resume.Row]:
    """The order with the least AURC on held-out rows, if it beats the softmax there."""
    _, held_out, test, *_ = experiment.trial()
    tried = {f"p={p}": experiment.fitted(method).retune(p=p) for p in ORDERS}
    case = "p=0"
    if held_out:
        tried = {"softmax": experiment.fitted("softmax")} | tried
        risks = {
            name: jaxuq.metrics.aurc(
                jaxuq.score(detector, held_out.activations, raw=True), held_out.correct
            )
            for name, detector in tried.items()
        }
        case = min(risks, key=risks.__getitem__)
    yield {"method": method, "case": case, **ranks(tried[case], test)}


MEASURES: dict[str, Callable[[str, Experiment], Iterator[resume.Row]]] = {
    **{x: mahalanobis for x in detectors.NAMES if x.startswith("mahalanobis")},
    "vim": on_residuals,
    "sirc": on_residuals,
    "nnguide": nnguide,
    "trust": trust,
    "gen": gen,
    "pnorm": pnorm,
    "scale": on_the_head,
    "nci": on_the_head,
    "delta_knn": on_errors,
}
