"""Is any label of the answer wrong, is the input new, is it junk?"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxuq._core.checks import IGNORED
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, Array, InputError, PyTree
from jaxuq._data import reservoir
from jaxuq._data.reservoir import Sample
from jaxuq._kinds import MULTI_LABEL, Output
from jaxuq._kinds.multi_label import MultiLabel, no_and_yes
from jaxuq._methods.distances import (
    geometry,
    joint,
    left_out,
    novelty,
    stacking,
    support,
)
from jaxuq._methods.distances.geometry import Distances, Geometry
from jaxuq._methods.distances.joint import Joint
from jaxuq._methods.distances.novelty import Novelty
from jaxuq._methods.distances.support import Support
from jaxuq._methods.multi_label import labeller
from jaxuq._methods.multi_label.labeller import Labeller
from jaxuq._methods.protocol import Method, Scores
from jaxuq._methods.registry import register_method
from jaxuq._methods.shared import lengths, settings, validation
from jaxuq._numerics import logistic, weighted
from jaxuq._numerics.blockwise import map_host_blocks

_FEWEST_ROWS = 16
_MOST_CLUSTERS, _CLUSTER_ROWS, _PATCHES = 256, 8, 64
_SIZES = 4  # Answers have 0, 1, 2, or more labels.
_FAMILIAR_SHARE = 0.98  # Within the limit on the mean over the layers.
# New answers are wrong far more often than training ones, so `calibrate` sets a lower
# threshold than the fit does. Junk must score below that one too.
_JUNK_DROP = 1
_FEWEST_RIGHT, _FEWEST_HELD_OUT = 20, 200


@saved_as("multi_label.Fitted")
class State(NamedTuple):
    geometry: Geometry
    novelty: Novelty
    support: Support
    mean_limit: Array  # [1], on the mean of a row's `support.outlyingness`
    usual_lengths: dict[str, lengths.Range]
    joint: Joint
    labeller: Labeller
    coefficients: Array  # [3], of the `Opinions`. Held-out labels refit these alone.
    size_offsets: Array  # [_SIZES], added to the log-odds of an answer of that size
    threshold: Array  # [1], of those log-odds


def _clustered(sample: Sample) -> tuple[Sample, np.ndarray]:
    """The rows as a classifier's, and the order that this puts them in.

    A row's class is its rarest label that has enough rows, so that the geometry has a
    model of each rare label. Class 0 has the rows with no such label.
    """
    has = sample.labels == 1
    counts = has.sum(0)
    enough = np.clip(np.sum(counts >= _CLUSTER_ROWS), 1, _MOST_CLUSTERS)
    by_count = has[:, np.argsort(-counts, kind="stable")[:enough]]
    clusters = MULTI_LABEL.strata(by_count)
    order = np.lexsort((np.random.default_rng(0).random(len(has)), clusters))
    rows, clusters = sample.take(order), clusters[order]
    one_hot = np.eye(enough + 1, dtype=np.float32)[clusters]
    found = Activations(rows.activations.layers, one_hot)
    return Sample(found, clusters, rows.weights), order


def _size_offsets(odds: Array, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """How much commoner each number of labels is than independent labels would make it.

    Where every row has a label, say, an answer with none is surely wrong.
    """
    p = special.expit(odds)
    stated = np.where(labels == IGNORED, p, labels)
    sizes = np.tile(np.eye(_SIZES)[0], (2, len(p), 1))  # Observed and expected
    for yes in np.stack([stated, p]).transpose(2, 0, 1):
        grown = sizes[..., :-1] * yes[..., None]
        sizes[..., :-1] -= grown
        sizes[..., 1:] += grown
    observed, expected = weights @ sizes + 1
    return np.log(observed / expected).astype(np.float32)


def _errors(odds: Array, logits: Array, size_offsets: Array) -> Array:
    """The log-odds that the model's whole answer is right."""
    xp, given = odds.__array_namespace__(), logits > 0
    size = xp.minimum(given.sum(1), len(size_offsets) - 1)
    whole = logistic.joint_log_odds(xp.where(given, odds, -odds))
    return whole + xp.take(size_offsets, size)


def _to_clusters(distances: Distances) -> Array:
    """Their measures, as `novelty` takes them. The logits say nothing of clusters."""
    squared = distances.to_classes
    return stacking.with_logits(squared, 0 * squared[:, 0], 0)


def _support_margins(tails: Support, mean_limit: Array, outlying: Array) -> Array:
    """How far each row lies within the support in each layer, `[n, layers]`.

    A classifier doubts its answer to junk, but here that gets a confident "no label".
    So a row that is fairly far out in all layers at once is junk too.
    """
    margins = tails.limit[None] - outlying.max(1)
    shortfall = margins.min(1) - (mean_limit - outlying.mean((1, 2)))
    return margins - shortfall.clip(0)[:, None]


@register_method("multi_label")
@dataclasses.dataclass(frozen=True)
class LatentMultiLabel(Method):
    """The default for a model with a sigmoid for each label.

    Kernel ridge regression on the hidden layers gives a second opinion on each label,
    which is averaged with the model's logit. It counts for less, the fewer training
    rows have the label, and not at all if none do. `detect="errors"` is the log-odds
    that every label is as the model says, corrected for how many labels rows have.

    Novel inputs and junk are detected as in `LatentDistances`, with each row's
    rarest label for its class. The joint score is a soft minimum of the three. It is
    above 0.5 for about 95% of right answers, but only `calibrate` gives a guarantee.
    With 200 labelled rows, that also refits the weights of the two opinions.

    Attributes:
      sigmoid: Whether `logits` holds the sigmoids' outputs, from 0 to 1.
      rows: The most training rows to sample. Memory and time follow this.
      landmarks: The most rows that the regression compares a row with. Fewer are
        quicker to score.
      layers: The names of the layers to use. By default, all.
    """

    _: dataclasses.KW_ONLY
    sigmoid: bool = False
    rows: int = reservoir.ROWS
    landmarks: int = 1024

    bounded = True
    reads_input = True
    needs_logits = "values"
    needs_finite = False
    protects_classes = True

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.check_count(self, "rows", _FEWEST_ROWS)
        settings.check_count(self, "landmarks")
        if not isinstance(self.sigmoid, bool):
            raise InputError(f"`sigmoid` is True or False, not {self.sigmoid!r}.")

    @property
    def output(self) -> Output:  # type: ignore[override]
        return MultiLabel(self.sigmoid)

    def _working_values(self, rows: int, layers: int, classes: int) -> int:
        clusters = min(classes, _MOST_CLUSTERS) + 1
        regression = 4 * rows * classes + 16 * min(rows, self.landmarks) ** 2
        return left_out.working_values(rows, layers, clusters) + regression

    def fit(self, sample: Sample) -> State:
        if len(sample.labels) < _FEWEST_ROWS:
            raise InputError(
                f"LatentMultiLabel needs {_FEWEST_ROWS} training rows, and there are "
                f"{len(sample.labels)}. Add rows."
            )
        clustered, order = _clustered(sample)
        sample, clusters = sample.take(order), clustered.labels
        sets = left_out.validation_sets(clustered)
        fitted, aside, distances = left_out.fit(clustered, sets, _PATCHES)
        weights, measures = aside.weights, _to_clusters(distances)
        tails = support.fit(distances, aside.labels, weights)
        outlying = support.outlyingness(tails, distances)
        means = outlying.mean((1, 2))
        mean_limit = weighted.quantile(means, [_FAMILIAR_SHARE], weights).astype("f4")
        support_margin = _support_margins(tails, mean_limit, outlying).min(1)
        of_clusters = stacking.fit(measures, aside.labels, weights)
        evidence = novelty.Evidence(distances, measures, outlying)
        familiarity = novelty.fit(evidence, aside, aside.correct, of_clusters)
        familiar = familiarity.score(evidence)

        rank = np.arange(len(clusters)) - np.searchsorted(clusters, clusters)
        landmarks = np.argsort(rank, kind="stable")[: self.landmarks]
        second, rows, opinions = labeller.fit(fitted.space, sample, sets, landmarks)
        logits, coefficients = rows.activations.logits, np.array([1, 1, 0], np.float32)
        odds = opinions.stacked(coefficients)
        size_offsets = _size_offsets(odds, rows.labels, weights)
        errors = np.asarray(_errors(odds, logits, size_offsets))
        right = np.asarray(MULTI_LABEL.correct(logits, rows.labels))
        # Among hundreds of labels, hardly any answer may be wholly right.
        right = right | (right.sum() < _FEWEST_RIGHT)
        return State(
            geometry=fitted,
            novelty=familiarity,
            support=tails,
            mean_limit=mean_limit,
            usual_lengths=jax.tree.map(lengths.fit, dict(sample.activations.layers)),
            joint=joint.fit(
                errors, familiar, support_margin, right, weights, _JUNK_DROP
            ),
            labeller=second,
            coefficients=coefficients,
            size_offsets=size_offsets,
            threshold=validation.threshold(errors[right], weights[right]),
        )

    def rows_to_tune(self, state: State, held_out: int) -> int:
        return held_out // 4 if held_out >= _FEWEST_HELD_OUT else 0

    def learn(
        self, state: State, held_out: Activations, labels: Array
    ) -> Mapping[str, PyTree]:
        space, second = jax.device_get((state.geometry.space, state.labeller))
        ask = functools.partial(labeller.opinions, space, second)
        prior = np.asarray(state.coefficients)
        return {"coefficients": map_host_blocks(ask, held_out).refit(prior, labels)}

    def embed(self, state: State, activations: Activations) -> Array:
        return state.geometry.space.joined(activations.layers)

    def evaluate(self, state: State, activations: Activations) -> Scores:
        layers, usual = activations.layers, sorted(state.usual_lengths.items())
        distances = geometry.measure(state.geometry, layers)
        outlying = support.outlyingness(state.support, distances)
        evidence = novelty.Evidence(distances, _to_clusters(distances), outlying)
        familiar = state.novelty.score(evidence)
        margins = _support_margins(state.support, state.mean_limit, outlying)
        margins -= jnp.stack([lengths.penalty(x, layers[k]) for k, x in usual], 1)

        opinions = labeller.opinions(state.geometry.space, state.labeller, activations)
        odds = opinions.stacked(state.coefficients)
        errors = _errors(odds, activations.logits, state.size_offsets)
        return state.joint.scores(errors, familiar, margins, layers)._replace(
            errors=jnp.asarray(errors - state.threshold),
            log_probabilities=no_and_yes(odds),
        )
