"""Corrects the calibrated probabilities by the labels that came back.

The experts of the `Memory` regress the probabilities' residuals. A first logistic
regression stacks them with those probabilities, and a second turns the result into the
log-odds that the answer is right. Both learn from what the experts said of a row before
they had its label.

An answer has one part or, for a multi-label model, one for each label. `opinion` takes
NumPy's arrays or JAX's.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxuq._core import outputs
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector import probabilities
from jaxuq._detector.adjustments.others import discounted_odds
from jaxuq._detector.feedback import filtering, memory
from jaxuq._detector.feedback.filtering import Posterior
from jaxuq._detector.feedback.memory import EXPERTS, NARROWEST, WIDEST, Memory
from jaxuq._numerics import logistic
from jaxuq._numerics.newton import Prior

# Saved detectors are scored with these, so they never change.
WIDEST_LOG_ODDS = 15
_SATURATION = 4  # Log-odds beyond about this get a slope of their own.
# A row begins to count as proven, and wholly does, at these predictions of Cohen's κ:
# by the narrowest expert, and by the widest, which sees a trait that classes share.
_PROVEN_NEARBY, _PROVEN_TRAIT = (0.2, 0.5), (0.35, 0.65)

_MOST_COLUMNS = 256  # More outcomes share them, told apart by their probabilities.
_HALF_LIFE = 200  # In labels
_CHANGED, _HANDICAP = 6, 0.02  # In nats, and in nats for each label
# The first slope is held firmly, or both regressions would correct for one sure error.
_STACK = Prior(np.r_[1, 0, [0.7] * EXPERTS], np.r_[100, 4, [0.3] * EXPERTS])
_CORRECTNESS = Prior(np.array([1.0, 0, 1, 1, 0, 0]), np.array([30.0, 30, 4, 4, 2, 2]))


@saved_as("feedback.Learner")
class Learner(NamedTuple):
    memory: Memory  # Of the residuals, and last Cohen's κ for the rows that are new
    stack: Posterior
    correctness: Posterior
    change: Array  # [1], the evidence that the calibrated probabilities no longer hold

    @property
    def has_changed(self) -> Array:
        return self.change[0] > _CHANGED


@saved_as("feedback.Evidence")
class Evidence(NamedTuple):
    """What the calibrated detector says of some rows, before any correction."""

    logs: Array  # [n, parts, outcomes], which outside the support tend to a guess's
    undoubted: Array  # [n, parts, outcomes], which do not
    answers: Array  # [n, parts]
    odds: Array  # [n], that all parts are right
    unfamiliarity: Array  # [n], from 0 for a familiar row towards 1
    likeness: Array  # [n], to the rows that were marked `OTHER`

    def p_correct_odds(self) -> Array:
        """The `odds`, lowered for the `likeness`."""
        return discounted_odds(self.odds, self.likeness)


class Opinion(NamedTuple):
    """What the learner says of them."""

    logs: Array  # [n, parts, outcomes]
    answers: Array  # [n, parts]
    odds: Array  # [n]
    proven: Array  # [n], from 0 to 1: whether rows just like it proved right
    stacked: Array  # [n, parts, coefficients, outcomes], the first regression's inputs
    inputs: Array  # [n, coefficients], the second's


def started(dimensions: int, parts: int, outcomes: int) -> Learner:
    """One that changes nothing."""
    blank = memory.empty(dimensions, min(parts * outcomes, _MOST_COLUMNS) + 1)
    weights = map(filtering.started, (_STACK, _CORRECTNESS))
    return Learner(blank, *weights, np.zeros(1, np.float32))  # type: ignore[call-arg, arg-type]


def _odds(logs: Array, answers: Array) -> Array:
    found = probabilities.log_odds(logs, answers)
    return found.clip(-WIDEST_LOG_ODDS, WIDEST_LOG_ODDS)


def _ramp(x: Array, low: float, high: float) -> Array:
    return ((x - low) / (high - low)).clip(0, 1)


def opinion(learner: Learner, rows: Evidence, experts: Array, amend: bool) -> Opinion:
    """From what the `experts` predict. Only with `amend` may the answers change."""
    xp, (_, parts, outcomes) = rows.logs.__array_namespace__(), rows.logs.shape
    residuals = experts[..., :-1]
    if parts * outcomes > residuals.shape[2]:
        residuals = residuals[..., np.arange(parts * outcomes) % residuals.shape[2]]
    residuals = residuals.reshape(-1, EXPERTS, parts, outcomes).swapaxes(1, 2)
    possible = ~outputs.masked(rows.undoubted)
    doubt = rows.undoubted.clip(-WIDEST_LOG_ODDS) - rows.logs.clip(-WIDEST_LOG_ODDS)
    stacked = xp.concat([xp.stack([rows.logs, doubt], axis=2), residuals], axis=2)
    logits = (stacked * learner.stack.mean[None, None, :, None]).sum(2)
    logs = probabilities.log_softmax(xp.where(possible, logits, outputs.MASKED))
    answers = logs.argmax(2).astype(np.int32) if amend else rows.answers

    proven = xp.maximum(
        _ramp(experts[:, NARROWEST, -1], *_PROVEN_NEARBY),
        _ramp(experts[:, WIDEST, -1], *_PROVEN_TRAIT),
    )
    odds, calibration = _odds(logs, answers), rows.odds - _odds(rows.logs, rows.answers)
    columns = [
        odds,
        odds - _SATURATION * xp.tanh(odds / _SATURATION),
        calibration,
        discounted_odds(odds + calibration, rows.likeness) - odds - calibration,
        rows.unfamiliarity * (1 - proven),
        xp.ones_like(odds),
    ]
    inputs = xp.stack(columns, axis=1)
    odds = (inputs * learner.correctness.mean[None]).sum(1)
    return Opinion(logs, answers, odds, proven, stacked, inputs)


def agrees(answers: Array, labels: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Whether each row's `answers` are right, as far as its labels tell."""
    return np.asarray(((answers == labels) | (labels < 0)).all(1) & ~other)


class Lesson(NamedTuple):
    """The labels of some rows."""

    keys: np.ndarray  # [n], of the rows
    labels: np.ndarray  # [n, parts], negative where a part has none
    other: np.ndarray  # [n], whether the row is of none of the classes
    weights: np.ndarray  # [n], in the regression for correctness
    noise: float  # The share of labels that are wrong

    def agrees(self, answers: Array) -> np.ndarray:
        return agrees(answers, self.labels, self.other)

    def soundness(self, logs: Array) -> np.ndarray:
        """The probability that each label is no mistake, `[n, parts]`."""
        p = np.exp(np.take_along_axis(logs, self.labels.clip(0)[..., None], 2))[..., 0]
        mistaken = self.noise * (1 - p) / (logs.shape[2] - 1)
        return 1 - mistaken / (mistaken + (1 - self.noise) * p + 1e-30)


def _targets(rows: Evidence, said: Opinion, lesson: Lesson, columns: int) -> np.ndarray:
    """A part with no label has no residual. `OTHER` lowers every outcome."""
    count, parts, outcomes = rows.logs.shape
    residuals = (lesson.labels[..., None] == np.arange(outcomes)) - np.exp(rows.logs)
    residuals *= ((lesson.labels >= 0) | lesson.other[:, None])[..., None]
    flat = residuals.reshape(count, -1)
    folded = np.pad(flat, ((0, 0), (0, -flat.shape[1] % columns)))
    chance = float(outcomes) ** -parts
    kappa = (lesson.agrees(said.answers) - chance) / (1 - chance)
    kappa = np.where(lesson.other, -1, kappa)
    return np.c_[folded.reshape(count, -1, columns).sum(1), kappa]


def _change(before: Array, rows: Evidence, said: Opinion, lesson: Lesson) -> np.ndarray:
    """Page's CUSUM of how much better the learner foresaw which answers are right.

    It is capped, so that it can fall again. The answers are the calibrated detector's.
    """
    odds = said.odds + _odds(said.logs, rows.answers) - _odds(said.logs, said.answers)
    sign = np.where(lesson.agrees(rows.answers), 1, -1)
    gains = special.log_expit(sign * odds) - special.log_expit(
        sign * rows.p_correct_odds()
    )
    return np.clip(before + np.sum(gains - _HANDICAP), 0, 3 * _CHANGED).astype(
        np.float32
    )


def taught(
    learner: Learner,
    points: Array,
    rows: Evidence,
    experts: Array,
    lesson: Lesson,
    newness: np.ndarray,
    amend: bool,
) -> Learner:
    """After the `lesson`, about rows of which the `experts` had said this.

    A right answer vouches for unfamiliar rows like it by its `newness`, from 0 to 1.
    """
    kept = math.pow(0.5, len(points) / _HALF_LIFE)
    said = opinion(learner, rows, experts, amend)
    targets = _targets(rows, said, lesson, learner.memory.targets.shape[1] - 1)
    targets[:, -1] *= newness

    # No coefficient can explain a label that the model has ruled out.
    labels, stack = lesson.labels, learner.stack
    true = np.take_along_axis(said.logs, labels.clip(0)[..., None], 2)[..., 0]
    if (used := (labels >= 0) & (true > outputs.MASKED / 10)).any():
        weights = lesson.soundness(said.logs)[used]
        loss = logistic.multinomial_loss(said.stacked[used], labels[used], weights)
        stack = filtering.updated(stack, loss, _STACK, kept)

    right = lesson.agrees(said.answers).astype(float)
    if lesson.noise:  # One step of expectation–maximisation
        right = special.expit(said.odds - (2 * right - 1) * special.logit(lesson.noise))
    loss = logistic.binary_loss(np.asarray(said.inputs, float), right, lesson.weights)
    return Learner(
        memory.taught(learner.memory, lesson.keys, np.asarray(points), targets),
        stack,
        filtering.updated(learner.correctness, loss, _CORRECTNESS, kept),
        _change(learner.change, rows, said, lesson),
    )
