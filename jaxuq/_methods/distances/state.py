"""The default method's fitted state, and its scores. All that they need is in it."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxuq._core import outputs
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, Array, PyTree
from jaxuq._methods.distances import geometry, novelty, stacking, support
from jaxuq._methods.distances.geometry import Distances, Geometry
from jaxuq._methods.distances.joint import Joint
from jaxuq._methods.distances.novelty import Novelty
from jaxuq._methods.distances.support import Support
from jaxuq._methods.protocol import Scores


@saved_as("distances.Classifier")
class Classifier(NamedTuple):
    """The stack of the distances and the logits. Held-out labels refit this alone."""

    coefficients: Array  # [2 + layers], in the order of `Distances`, then the logits
    threshold: Array  # [1], of the log-odds


@saved_as("distances.Fitted")
class State(NamedTuple):
    """The states of earlier releases have the same four methods, and `counts`."""

    counts: Array  # [classes], correctly classified rows in the sample
    are_probabilities: Array  # [1], whether the model ends in a softmax
    lowest_logit: Array  # [1], below the largest
    geometry: Geometry
    classifier: Classifier
    margins: Array  # [2 + layers], the unit of each of the classifier's measures
    novelty: Novelty
    support: Support
    joint: Joint

    def _measures(self, distances: Distances, output: Array) -> Array:
        logits = stacking.logits_of(output, self.are_probabilities)
        lowest = self.lowest_logit[None]
        return stacking.with_logits(distances.to_classes, logits, lowest)

    def evaluate(self, rows: Activations) -> Scores:
        """As `Method.evaluate`."""
        answers = rows.logits.argmax(1)
        distances = geometry.measure(self.geometry, rows.layers)
        measures = self._measures(distances, rows.logits)
        # The distances say nothing of an answer whose class had no rows.
        modelled = jnp.asarray(self.geometry.present)[answers, None]
        second = stacking.stacked(self.classifier.coefficients, measures)
        second = jnp.where(modelled, second, measures[:, -1])

        errors = stacking.log_odds(second, answers)
        outlying = support.outlyingness(self.support, distances)
        familiar = self.novelty.score(novelty.Evidence(distances, measures, outlying))
        margins = self.support.limit[None] - outlying.max(1)
        second = jnp.where(outputs.masked(rows.logits), outputs.MASKED, second)
        found = self.joint.scores(errors, familiar, margins, self.geometry.gaussians)
        return found._replace(
            errors=jnp.asarray(errors - self.classifier.threshold),
            log_probabilities=jax.nn.log_softmax(second),
        )

    def embed(self, rows: Activations) -> Array:
        """As `Method.embed`."""
        return self.geometry.space.joined(rows.layers)

    def learn(self, held_out: Activations, labels: Array) -> Mapping[str, PyTree]:
        """As `Method.learn`, for a state in NumPy."""
        distances = geometry.measured_on_host(self.geometry, held_out.layers)
        coefficients, threshold, _ = stacking.refit(
            self._measures(distances, held_out.logits),
            labels,
            self.geometry.present[None] & ~outputs.masked(held_out.logits),
            *self.classifier,
            self.margins,
        )
        return {"classifier": Classifier(coefficients, threshold)}

    def unused_layers(self) -> list[str]:
        """None: any layer can show that a row is junk."""
        return []
