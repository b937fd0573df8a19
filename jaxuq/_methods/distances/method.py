"""The recommended method: is the answer wrong, is the input new, is it junk?"""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import outputs
from jaxuq._core.types import Activations, Array, PyTree
from jaxuq._data import reservoir
from jaxuq._data.reservoir import Sample
from jaxuq._methods.distances import joint, left_out, novelty, stacking, support
from jaxuq._methods.distances.state import Classifier, State
from jaxuq._methods.protocol import Scores
from jaxuq._methods.registry import register_method
from jaxuq._methods.shared import settings, validation
from jaxuq._methods.shared.by_class import FEWEST_ROWS, ByClass
from jaxuq._numerics import weighted

# The distances' greatest share of the stack, and the rows a class that earn half of it.
_DISTANCES_SHARE, _HALF_SHARE_ROWS = 0.9, 30
_LEAST_RATE, _DOUBTFUL_LOG_ODDS = 0.01, -1
_FEWEST_HELD_OUT = 400  # With so many labelled rows, a quarter refit the stack.
_RARE = 0.1  # A class is rare with under this share of the mean class's rows.


def _coefficients(
    measures: Array, labels: np.ndarray, weights: np.ndarray, rows_a_class: float
) -> np.ndarray:
    """The stack's weights: fitted to distances and to logits apart, and then averaged.

    The model has seen these rows, so they cannot tell how far to trust its logits.
    The distances count for more, the more rows they were fitted to.
    """
    share = _DISTANCES_SHARE * rows_a_class / (rows_a_class + _HALF_SHARE_ROWS)
    possible = measures[np.arange(len(labels)), -1, labels] > stacking.LOWEST_LOGIT
    of_distances = stacking.fit(measures[:, :-1], labels, weights)
    of_logits = stacking.fit(measures[:, -1:], labels, weights * possible)
    return np.append(share * of_distances, (1 - share) * of_logits).astype(np.float32)


def _optimism(errors: np.ndarray, measures: Array, aside: Sample) -> float:
    """By how much the log-odds of validation rows exceed those of new rows.

    The model has seen these rows, and the patches have not. If it errs far less often
    than they do, it has memorised them, and its last layers have too. Log-odds that are
    low already show that the distances were not misled.
    """
    right, weights = aside.correct, aside.weights
    patches_err = measures[:, 0].argmax(1) != aside.labels
    rates = weighted.mean(np.stack([patches_err, ~right], 1), weights) + _LEAST_RATE
    room = validation.threshold(errors[right], weights[right])[0] - _DOUBTFUL_LOG_ODDS
    return max(min(np.log(rates[0] / rates[1]), room), 0)


@register_method("distances")
@dataclasses.dataclass(frozen=True)
class LatentDistances(ByClass):
    """The recommended method, which detects wrong answers, novel inputs and junk.

    In each layer, rows are scaled to unit length and reduced to their principal axes,
    where each class is a Gaussian. The layers are also weighted and joined in one
    space, where each class is a few flat patches. With `w ≥ 0`,

        probabilities = softmax(w · logits − Σ w log(squared distance))

    is a second classifier. `detect="errors"` is its log-odds for the model's answer.
    `detect="novelty"` is low if the row lies unusually far from the nearest class.
    A row far from all training rows in any layer is junk. The joint score is a soft
    minimum of the three.

    The weights are learnt on training rows that were set aside. Each score is above 0.5
    for 95% of the right answers among them, with an allowance for a model that has
    memorised them. Only `calibrate` gives a guarantee. With 400 labelled rows, it also
    refits the second classifier.

    Attributes:
      rows: The most training rows to sample. Memory and time follow this.
      patches: The most patches for a class. Over all classes there are at most 640, or
        one each. Fewer are quicker to score, and more help large classes.
      layers: The names of the layers to use. By default, all.
      rare_classes: For a class with fewer than two correctly classified rows, raise an
        `"error"`, always `"reject"` predictions of it, or `"warn"` and judge them as
        well as its rows allow, as `fit` does when it is given no method.
    """

    _: dataclasses.KW_ONLY
    rows: int = reservoir.ROWS
    patches: int = 64

    bounded = True
    reads_input = True
    needs_finite = False
    protects_classes = True
    _rare_choices = ("error", "reject", "warn")

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.check_count(self, "rows")
        settings.check_count(self, "patches")

    def _working_values(self, rows: int, layers: int, classes: int) -> int:
        return left_out.working_values(rows, layers, classes)

    def fit(self, sample: Sample) -> State:
        counts = self._correct_counts(sample, self.rows)
        layers, output = sample.activations.layers, sample.activations.logits
        softmax = np.array([outputs.are_probabilities(output)])
        if softmax:
            rows = Activations(layers, stacking.logits_of(output, softmax))
            sample = sample._replace(activations=rows)
        sets = left_out.validation_sets(sample)
        fitted, aside, distances = left_out.fit(sample, sets, self.patches)
        labels, weights, right = aside.labels, aside.weights, aside.correct
        logits = np.asarray(aside.activations.logits)
        measures = stacking.with_logits(
            distances.to_classes, logits, stacking.LOWEST_LOGIT
        )

        rows_a_class = len(sample.labels) / np.count_nonzero(fitted.present)
        coefficients = _coefficients(measures, labels, weights, rows_a_class)
        second = stacking.stacked(coefficients, measures)
        errors = np.asarray(stacking.log_odds(second, logits.argmax(1)))
        errors = errors - _optimism(errors, measures, aside)
        tails = support.fit(distances, labels, weights)
        outlying = support.outlyingness(tails, distances)
        evidence = novelty.Evidence(distances, measures, outlying)
        familiarity = novelty.fit(evidence, aside, right, coefficients)
        familiar = familiarity.score(evidence)
        support_margin = tails.limit - outlying.max((1, 2))
        threshold = validation.threshold(errors[right], weights[right])
        return State(
            counts=counts,
            are_probabilities=softmax,
            lowest_logit=np.array([stacking.LOWEST_LOGIT], np.float32),
            geometry=fitted,
            classifier=Classifier(coefficients, threshold),
            margins=stacking.margins(measures, weights),
            novelty=familiarity,
            support=tails,
            joint=joint.fit(errors, familiar, support_margin, right, weights),
        )

    def rows_to_tune(self, state: State, held_out: int) -> int:
        counts = np.asarray(state.counts)
        counts = counts[counts >= FEWEST_ROWS]
        # A rare class needs every one of its held-out rows for the threshold.
        spared = held_out >= _FEWEST_HELD_OUT and counts.min() >= _RARE * counts.mean()
        return held_out // 4 if spared else 0

    def learn(
        self, state: State, held_out: Activations, labels: Array
    ) -> Mapping[str, PyTree]:
        return jax.device_get(state).learn(held_out, labels)

    def evaluate(self, state: State, activations: Activations) -> Scores:
        scores = state.evaluate(activations)
        if self.rare_classes != "reject":
            return scores
        rare = jnp.asarray(state.counts < FEWEST_ROWS)[activations.logits.argmax(1)]
        return scores._replace(raw=jnp.where(rare, -jnp.inf, scores.raw))

    def embed(self, state: State, activations: Activations) -> Array:
        return state.embed(activations)

    def unused_layers(self, state: State) -> list[str]:
        return state.unused_layers()
