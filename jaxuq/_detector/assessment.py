"""Whether an answer is wrong, whether its input is new, and what else it could be."""

import dataclasses
import enum

import jax
import jax.numpy as jnp

from jaxuq._core import checks
from jaxuq._core.groups import Groups
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._detector import beliefs, path, probabilities
from jaxuq._detector.adjustments.others import known_share
from jaxuq._detector.calibration.labels import ClassCalibration
from jaxuq._detector.calibration.record import Calibration
from jaxuq._detector.detector import (
    Detector,
    check_detector,
    check_groups,
)
from jaxuq._detector.evaluation import Evaluation
from jaxuq._detector.feedback.record import Feedback, set_score
from jaxuq._detector.path import Rows
from jaxuq._detector.scoring import judge
from jaxuq._kinds.output import Request
from jaxuq._numerics import conformal

_CALL = "jaxuq.calibrate(detector, held_out, labels=y_held_out)"


class Reason(enum.IntEnum):
    """Why a prediction is accepted or rejected: the values of `Assessment.reason`."""

    ACCEPTED = 0
    NOVEL = 1
    AMBIGUOUS = 2
    INVALID = 3
    UNKNOWN_GROUP = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Assessment:
    """What `assess` gives: a pytree of arrays.

    Attributes:
      familiarity: The conformal p-value of the novelty score, `[n]`. It is NaN for a
        method that learns from right and wrong answers, which has no such score.
      reason: A `Reason` for each row, `[n]` of int32.
    """

    familiarity: jax.Array
    reason: jax.Array
    _p_correct: jax.Array | None
    _probabilities: jax.Array | None

    @property
    def p_correct(self) -> jax.Array:
        """The calibrated probability that the model's answer is right, `[n]`."""
        return _from_labels("p_correct", self._p_correct)

    @property
    def probabilities(self) -> jax.Array:
        """The calibrated probability of each class or label, `[n, classes]`."""
        if self._p_correct is not None and self._probabilities is None:
            raise InputError("Marked answers have no classes. Use `p_correct`.")
        return _from_labels("probabilities", self._probabilities)

    def __repr__(self) -> str:
        shown = (
            f"{k.lstrip('_')}={x!r}" for k, x in vars(self).items() if x is not None
        )
        return f"Assessment({', '.join(shown)})"


jax.export.register_pytree_node_serialization(
    Assessment,
    serialized_name="jaxuq.Assessment",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


def _from_labels(name: str, value: jax.Array | None) -> jax.Array:
    if value is None:
        raise InputError(f"`{name}` needs held-out labels. Call {_CALL} first.")
    return value


def _calibration(detector: Detector, name: Request) -> Calibration:
    check_detector(detector)
    detector.method.output.require(name)
    if detector._calibration is None:
        raise InputError(f"{name} needs held-out rows. Call {_CALL} first.")
    return detector._calibration


def _class_calibration(calibration: Calibration) -> ClassCalibration:
    if not isinstance(calibration.labelled, ClassCalibration):
        raise InputError(f"Label sets need held-out labels. Call {_CALL} first.")
    return calibration.labelled


def _p_correct_unscored(
    labelled: ClassCalibration, rows: Rows, predicted: Array
) -> Array | float:
    """For a sound row of a class that is always rejected, that class's accuracy."""
    if labelled.rejected_accuracy is None:
        return 0.0
    total = rows.logits.max(1) + sum(x.sum(1) for x in rows.every_layer.values())
    sound = jnp.isfinite(total) & (True if rows.mask is None else rows.mask)
    return jnp.where(sound, jnp.take(labelled.rejected_accuracy, predicted), 0)


def _feedback(calibration: Calibration) -> Feedback | None:
    return calibration.feedback if isinstance(calibration.feedback, Feedback) else None


def _believed(
    detector: Detector, found: Evaluation, rows: Rows
) -> tuple[jax.Array, jax.Array]:
    """`p_correct`, and each outcome's probability, after any `update`."""
    calibration, output = _calibration(detector, "assess"), detector.method.output
    labelled, valid = _class_calibration(calibration), found.valid
    logs = beliefs.class_scores(output, found, rows.logits, labelled.are_probabilities)
    right, shares, _ = beliefs.calibrated(output, labelled, found, logs)
    right *= known_share(found.likeness)
    if (feedback := _feedback(calibration)) and found.learnt:
        is_learnt = valid & (feedback.seen > 0)
        right = jnp.where(is_learnt, found.learnt.p_correct, right)
        learnt = jnp.exp(found.learnt.logs)
        shares = jnp.where(beliefs.by_row(is_learnt, shares), learnt, shares)
    unscored = _p_correct_unscored(labelled, rows, found.predicted_class)
    return jnp.where(valid, right, unscored), jnp.asarray(shares)


def p_correct(detector: Detector, found: Evaluation, rows: Rows) -> jax.Array:
    """As in `Assessment`, for `rows` with this evaluation."""
    return _believed(detector, found, rows)[0]


def assessed(detector: Detector, found: Evaluation, rows: Rows) -> Assessment:
    """The assessment of `rows` with this evaluation."""
    calibration = _calibration(detector, "assess")
    valid, cell = found.valid, calibration.cell(rows.groups, found.predicted_class)
    familiarity = calibration.thresholds.novelty.p_value(found.raw("novelty"), cell)
    familiarity = jnp.where(valid, familiarity, 0)
    if not detector.method.scores_novelty:
        familiarity = jnp.full_like(familiarity, jnp.nan)
    unfamiliar = (familiarity <= 1 - calibration.request.keep) & ~found.usual
    is_novel = found.novel | (found.likeness >= 1)
    reasons = {
        Reason.INVALID: ~valid,
        Reason.UNKNOWN_GROUP: cell >= calibration.cells,
        Reason.ACCEPTED: found.verdict.accepted,
        Reason.NOVEL: is_novel | (unfamiliar & detector.method.needs_layers),
    }
    reason = jnp.select(
        [*reasons.values()], [x.value for x in reasons], Reason.AMBIGUOUS.value
    )
    result = Assessment(familiarity, jnp.int32(reason), None, None)
    if not isinstance(calibration.labelled, ClassCalibration):
        return result
    right, believed = _believed(detector, found, rows)
    shares = detector.method.output.of_columns(believed) if detector._classes else None
    return dataclasses.replace(result, _p_correct=right, _probabilities=shares)


def assess_rows(detector: Detector, rows: Rows) -> Assessment:
    return assessed(detector, judge(detector, rows), rows)


def assess(
    detector: Detector, activations: Activations, *, groups: Groups = None
) -> Assessment:
    """Says for each row how likely the answer is right, and how familiar the input is.

    A rejected row is `NOVEL` if its familiarity is at most `1 − keep` (0.05 under
    `max_error`), and otherwise `AMBIGUOUS`, as it always is for a method that reads the
    logits alone or learns from marks. An `INVALID` row, which is padding or cannot be
    scored, has a `p_correct` and a familiarity of 0, and uniform probabilities. But if
    just its class is always rejected, `p_correct` is that class's held-out accuracy. A
    row of a group that `calibrate` did not have is rejected as `UNKNOWN_GROUP`.

    The default methods call a row `NOVEL` only if it is also unusual for its predicted
    class, so that a rare class is not taken for a new one.

    The default method also tells junk, which lies far from all training rows. Rejected
    junk is `NOVEL`. The farther out a row lies, the nearer its probabilities come to
    those of a guess.

    Args:
      detector: A classifier's, from `calibrate`. `p_correct` and `probabilities` need
        it to have been given `labels`, and hold for familiar inputs.
      activations: The rows to assess.
      groups: Each row's group, if `calibrate` had them.
    """
    _calibration(detector, "assess")
    check_groups(detector, groups, activations)
    return path.run(assess_rows, detector, activations, groups=groups)


def _label_set(
    detector: Detector, rows: Rows, coverage: float, allow_empty: bool
) -> jax.Array:
    found, calibration = judge(detector, rows), _calibration(detector, "label_set")
    labelled, output = _class_calibration(calibration), detector.method.output
    logs = beliefs.class_scores(output, found, rows.logits, labelled.are_probabilities)
    tempered = probabilities.tempered(logs, labelled.set_inverse_temperature)
    logs = output.of_columns(jnp.asarray(tempered))
    predicted, classes = found.predicted_class, jnp.arange(logs.shape[1])[None]
    cell = calibration.cell(rows.groups, predicted)[:, None]
    # In its group, the cell that a row would have under each label.
    cells = cell + (classes - predicted[:, None]) * calibration.request.per_class
    least = jnp.minimum(
        labelled.by_prediction.bound(coverage, cell),
        labelled.by_label.bound(coverage, cells),
    )
    sets, junk = logs >= least, beliefs.trust(labelled, found) < coverage
    if (feedback := _feedback(calibration)) and found.learnt:
        learnt, is_learnt = output.of_columns(found.learnt.logs), feedback.seen > 0
        bounds = (
            jnp.take(x.quantile(1 - coverage), where, fill_value=-jnp.inf)
            for x, where in (
                (feedback.recent.by_prediction, cell),
                (feedback.recent.by_label, cells),
            )
        )
        sets = jnp.where(is_learnt, set_score(learnt) >= jnp.minimum(*bounds), sets)
        logs = jnp.where(is_learnt, learnt, logs)
        junk &= ~is_learnt | found.junk
    sets |= ~found.valid[:, None]
    if not allow_empty:
        sets |= ~sets.any(1, keepdims=True) & (classes == logs.argmax(1)[:, None])
    return output.widened(sets, logs, jnp.asarray(junk))


def label_set(
    detector: Detector,
    activations: Activations,
    coverage: float = 0.9,
    *,
    groups: Groups = None,
    allow_empty: bool = True,
) -> jax.Array:
    """The classes that each row could be, `[n, classes]` of bool.

    A familiar row's set holds its label with probability at least `coverage`, under the
    assumptions of `calibrate`. With `per_class` that holds within each true class and
    within each predicted class. The sets are split-conformal on the class probabilities
    (Sadinle, Lei and Wasserman, 2019), so one may be empty. That of a row that cannot
    be scored has every class, and that of junk never has just one.

    For a multi-label model, the set holds all of the row's labels with that
    probability. It has every label that is likelier than not, and junk's has all. Among
    the rows that have a label, sets miss at most 1.5 times as often as was asked.

    Args:
      detector: A classifier's, from `calibrate` with `labels`.
      activations: The rows to give sets for.
      coverage: The share of labels to cover. Static under `jit`.
      groups: Each row's group, if `calibrate` had them. Those with too few held-out
        rows pool them. If that is not enough, or the group is unknown, a set has every
        class.
      allow_empty: If false, an empty set gets the likeliest class. Static under `jit`.
    """
    calibration = _calibration(detector, "label_set")
    checks.check_share("coverage", coverage)
    check_groups(detector, groups, activations)
    if not detector._classes:
        raise InputError("Label sets need a classifier's logits, and its class labels.")
    rows = len(_class_calibration(calibration).by_prediction.scores)
    settings = conformal.checked(coverage, rows), bool(allow_empty)
    return path.run(_label_set, detector, activations, *settings, groups=groups)
