"""Step 6, for classes or marks: the probabilities and label sets that labels add."""

from typing import NamedTuple

import numpy as np

from jaxuq._core.checks import IGNORED
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector import probabilities
from jaxuq._detector.adjustments import others
from jaxuq._detector.calibration.cells import label_weights
from jaxuq._detector.calibration.held_out import HeldOut
from jaxuq._detector.calibration.split import Roles
from jaxuq._detector.evaluation import Evaluation
from jaxuq._detector.probabilities import Scaling
from jaxuq._kinds import Output
from jaxuq._numerics import conformal
from jaxuq._numerics.conformal import Ranked

_DOUBTED_SHARE = 0.01  # The most held-out rows whose answers count less than fully.
_DOUBT_SCALE = 1.5  # Chosen on the development rows and shifts of `jaxuq compare`.
# For each row that a set could miss, so many that none can miss count in its quantile.
_MOST_TRIVIAL = 0.5


@saved_as("calibration.Doubt")
class Doubt(NamedTuple):
    """Outside the training rows' support, probabilities fall towards a guess's."""

    onset: Array  # [1], the `Scores.support` below which they begin to
    scale: Array  # [1], this far below that, they are half way

    def trust(self, support: Array) -> Array:
        """The weight of the model's answer, beside that of the guess."""
        return 1 / (1 + ((self.onset - support).clip(0) / self.scale) ** 2)


@saved_as("calibration.Labelled")
class ClassCalibration(NamedTuple):
    """What a classifier's held-out labels give: probabilities, and label sets."""

    are_probabilities: Array  # [1], whether the model's output is a softmax
    scaling: Scaling
    set_inverse_temperature: Array  # [1], from other rows than the scores below
    by_prediction: Ranked  # The log-probability of each true label
    by_label: Ranked  # The same, in the cell of that label
    rejected_accuracy: Array | None = None  # [classes], if any are always rejected
    base_rates: Array | None = None  # From `Output.base_rates`
    doubt: Doubt | None = None  # For a method with `Scores.support`


def _lowered_logs(logs: np.ndarray) -> np.ndarray:
    """Log-probabilities, less a margin for rounding."""
    return (logs * (1 + 1e-4) - 1e-6).astype(np.float32)


def _thinned(rows: np.ndarray, trivial: np.ndarray, group: np.ndarray) -> np.ndarray:
    """The `rows`, without so many `trivial` ones that sets could miss all the others.

    Every set covers a row with no label. With few of those in the quantile, the sets
    miss the other rows at most `1 + _MOST_TRIVIAL` times as often as was asked.
    """
    kept = rows.copy()
    for k in np.unique(group[rows & trivial]):
        own = rows & (group == k)
        most = max(int(_MOST_TRIVIAL * np.sum(own & ~trivial)), 1)
        kept[np.flatnonzero(own & trivial)[most:]] = False
    return kept


def _doubt(found: Evaluation, rows: np.ndarray) -> Doubt | None:
    """A network that overfits has new rows farther out than its training rows."""
    if found.scores.support is None:
        return None
    support = np.where(found.valid, found.scores.support, 0)[rows]
    onset = np.quantile(support, [_DOUBTED_SHARE], method="lower").clip(max=0)
    return Doubt(onset, np.array([_DOUBT_SCALE], np.float32))


def _closed_accuracy(
    closed: tuple[int, ...], classes: int, predicted: np.ndarray, right: np.ndarray
) -> np.ndarray | None:
    """Of each class that is always rejected, by Laplace's rule."""
    if not closed:
        return None
    hits, seen = (np.bincount(predicted, x, classes) for x in (right, None))
    accuracy = np.isin(np.arange(classes), closed) * (hits + 1) / (seen + 2)
    return accuracy.astype(np.float32)


def fit(
    output: Output,
    held_out: HeldOut,
    roles: Roles,
    found: Evaluation,
    logs: np.ndarray,
    fewest: int,
) -> ClassCalibration:
    """Fits the probabilities on all labels, and the sets on those that did not tune.

    Args:
      output: The kind of output.
      held_out: With labels.
      roles: Of its rows.
      found: Their evaluation.
      logs: Their log-probabilities.
      fewest: Cells with fewer labels pool them.
    """
    assert held_out.labels is not None
    labels, cells = held_out.labels.astype(np.int32), held_out.cells
    known, valid = held_out.labelled & ~roles.searching, np.asarray(found.valid)
    answers = np.asarray(output.answers(found.verdict.prediction))
    right = np.asarray(output.agrees(answers, labels)) & ~held_out.other
    errors, own = found.raw("errors"), found.scores.log_probabilities is not None
    predicted = np.asarray(found.predicted_class)
    weights = label_weights(cells.of(predicted), known) * valid
    # A row marked `OTHER` is answered wrongly, and no class could cover it.
    weights *= others.known_share(found.likeness)
    classes = np.where(
        held_out.other.reshape(-1, *[1] * (labels.ndim - 1)), IGNORED, labels
    )
    scaling = probabilities.fit(
        logs, answers, np.asarray(errors), classes, right, weights, own=own
    )
    known &= ~held_out.other
    tuning = roles.tuning[:, 0] & known & valid
    inverse = probabilities.fit_temperature(logs, labels, tuning)
    true = output.least_true(np.asarray(probabilities.tempered(logs, inverse)), labels)
    # An invalid row's set has every class, so it is covered at any threshold.
    true = np.where(valid, true, 0)

    def ranked(classes: np.ndarray, rows: np.ndarray) -> Ranked:
        cell = cells.of(classes)[rows]
        own = conformal.ranked(true[rows], cell, cells.size, _lowered_logs)
        return pools.applied(own)

    rows = known & roles.calibrating[:, 0]
    pools = cells.take(rows).pooling(cells.of(predicted)[rows], fewest)
    trivial = output.always_covered(labels)
    return ClassCalibration(
        np.array([held_out.are_probabilities]),
        scaling,
        inverse,
        ranked(predicted, rows),
        ranked(labels, _thinned(rows, trivial, cells.group)),
        _closed_accuracy(cells.closed, logs.shape[1], predicted[known], right[known]),
        output.base_rates(labels[known]),
        _doubt(found, ~roles.searching & ~held_out.other),
    )
