"""`review`: the rows of some traffic that are to be labelled."""

import dataclasses
import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import checks
from jaxuq._core.groups import Groups
from jaxuq._core.naming import saved_as
from jaxuq._core.own_spread import Quantiles
from jaxuq._core.sharding import check_on_host, to_host
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._detector import assessment, identity, path, scoring
from jaxuq._detector.calibration.record import Calibration
from jaxuq._detector.detector import Detector, check_detector, check_groups
from jaxuq._detector.feedback import judging, ledger
from jaxuq._detector.feedback.following import Reviewed
from jaxuq._detector.intervals import ends
from jaxuq._detector.tracking import judging as tracking
from jaxuq._detector.tracking.levels import Levels
from jaxuq._detector.tracking.record import Tracking
from jaxuq._review import sampling

DEFAULT_AUDIT = 0.05


@saved_as("review.Judged")
class Judged(NamedTuple):
    """Some rows' verdicts, and what `update` needs of them. Arrays are `[n, ...]`."""

    accepted: Array
    valid: Array
    cell: Array
    details: Any  # A classifier's `Reviewed`, or a regressor's `Issued`


@saved_as("review.Contents")
class Contents(NamedTuple):
    """All that a `Review` holds.

    Attributes:
      rows: As in `Review`.
      chances: Likewise.
      judged: Of those rows.
      counts: How many rows of the traffic were rejected and accepted, `[2]`.
      expected: How many of each `p_correct` expected to be right, `[2]`.
      id: Tells it from any other review, `[1]`.
      stamp: The detector's, `[1]`.
      seen: How many rows that had learnt from, `[1]`.
      levels: A regressor's, which gave the rows their intervals.
    """

    rows: Array
    chances: Array
    judged: Judged
    counts: Array
    expected: Array
    id: Array
    stamp: Array
    seen: Array
    levels: Levels | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Review:
    """What `review` returns, to pass to `update` with the labels, and to `save`.

    It holds the picked rows as points of the detector's space, and no activations.
    """

    _contents: Contents

    @property
    def rows(self) -> np.ndarray:
        """The indices of the rows to label, ascending. Positions count as rows."""
        return np.array(self._contents.rows, int)

    @property
    def chances(self) -> np.ndarray:
        """The probability that each of the `rows` had of being picked."""
        return np.array(self._contents.chances)

    def __repr__(self) -> str:
        found = self._contents
        return (
            f"Review({len(found.rows)} of {found.counts.sum()} rows, of which "
            f"{found.judged.accepted.sum()} were accepted)"
        )


def calibration_of(detector: Detector) -> Calibration:
    """Refuses a detector that cannot learn from labels."""
    check_detector(detector)
    if detector._calibration is None or detector._calibration.feedback is None:
        raise InputError(
            "To learn from labels, a detector needs held-out ones, and more of them "
            "than release 0.3 kept. Call jaxuq.calibrate(detector, held_out, labels=y)."
        )
    return detector._calibration


def _judged(detector: Detector, rows: path.Rows) -> Judged:
    calibration, output = calibration_of(detector), detector.method.output
    found, points = scoring.judge(detector, rows), scoring.points(detector, rows)
    as_calibrated = scoring.as_calibrated(detector, rows)
    read, experts = judging.read(detector, as_calibrated, rows.logits, points)
    answers = jnp.int32(output.answers(found.verdict.prediction))
    p_correct = assessment.p_correct(detector, found, rows)
    details = Reviewed(
        read, experts, answers.reshape(read.evidence.answers.shape), p_correct
    )
    cell = calibration.cell(rows.groups, found.predicted_class)
    return Judged(found.verdict.accepted, found.valid, cell, details)


def _issued(detector: Detector, rows: path.Rows) -> Judged:
    found, points = (
        scoring.as_calibrated(detector, rows),
        scoring.points(detector, rows),
    )
    sizes = ends.error_sizes(detector, found, rows)
    found, details = tracking.issued(detector, found, points, rows.groups, sizes)
    cell = calibration_of(detector).cell(rows.groups, found.predicted_class)
    return Judged(found.verdict.accepted, found.valid, cell, details)


def _check_amount(audit: float | None, budget: int | None) -> None:
    if budget is None:
        checks.check_share("audit", DEFAULT_AUDIT if audit is None else audit, True)
    elif audit is not None:
        raise InputError("Give `audit`, a share, or `budget`, a count, but not both.")
    elif not isinstance(budget, int | np.integer) or budget is True or budget < 1:
        raise InputError(f"`budget` must be a positive whole number, not {budget!r}.")


def _key_data(key: jax.Array) -> bytes:
    try:
        return np.asarray(jax.random.key_data(key)).tobytes()
    except TypeError as error:
        raise InputError(
            f"`key` must be a PRNG key such as jax.random.key(0), not {key!r}."
        ) from error


def review(
    detector: Detector,
    traffic: Activations,
    key: jax.Array,
    *,
    audit: float | None = None,
    budget: int | None = None,
    groups: Groups = None,
    scale: Array | None = None,
    quantiles: Quantiles = None,
) -> Review:
    """Picks the rows to label: all that are rejected, and some of the accepted.

    Only that random audit can show how the accepted answers fare. Review with the
    detector that judged the traffic. It runs on the host.

    Args:
      detector: From `calibrate` with `labels`, or from `update`.
      traffic: The rows that it has judged. Padding is never picked.
      key: A PRNG key. The rows have a say in the draw too, so one key may serve often,
        unless the very same rows come again.
      audit: The share of the accepted rows to pick, 0.05 by default. 1 picks every row,
        for a forecaster whose targets all come in time.
      budget: In the place of `audit`, how many rows to pick in all. Any row may be
        picked, and for a classifier those whose answer is in doubt most often.
      groups: Each row's group, if `calibrate` had them.
      scale: A regressor's own standard deviations, if `calibrate` had them. They are
        those that `interval` got for these rows.
      quantiles: Likewise its own low and high quantiles.

    Raises:
      ValueError: If the model has changed since the detector was fitted.
    """
    feedback = calibration_of(detector).feedback
    assert feedback is not None
    check_on_host("review", detector, traffic, key, scale, quantiles)
    _check_amount(audit, budget)
    check_groups(detector, groups, traffic)
    if isinstance(feedback, Tracking):
        ends.check_own_spread(detector, scale, quantiles)
    elif scale is not None or quantiles is not None:
        raise InputError("`scale` and `quantiles` are for regressors. Leave them out.")
    seed = zlib.crc32(_key_data(key))
    if identity.model_changed(detector, traffic):
        raise InputError(identity.MODEL_CHANGED)
    rows, _ = path.admit(detector, traffic, groups, scale, quantiles, lone_row=False)
    if isinstance(feedback, Tracking):
        path.check_own_spread(rows, 0)
        judged = jax.tree.map(to_host, path.answer(_issued, detector, rows))
        levels, most = feedback.levels, ledger.MOST_LABELS // rows.logits.shape[1]
        p_correct = np.full(len(judged.accepted), 0.5)  # Each target tells as much.
    else:
        judged = jax.tree.map(to_host, path.answer(_judged, detector, rows))
        levels, most, p_correct = None, ledger.MOST_LABELS, judged.details.p_correct

    accepted, seen = judged.accepted, to_host(feedback.learner.memory.seen)
    real = np.ones_like(accepted) if rows.mask is None else to_host(rows.mask) != 0
    if budget is None:
        chances = sampling.for_audit(accepted, real, audit or DEFAULT_AUDIT)
    else:
        chances = sampling.for_budget(p_correct, real, budget)
    seed = zlib.crc32(to_host(rows.logits).tobytes() + p_correct.tobytes(), seed)
    picked = sampling.drawn(chances, (accepted, p_correct), np.random.default_rng(seed))
    if len(picked) > most:
        raise InputError(
            f"This review has {len(picked):,} rows to label, and one may have "
            f"{most:,}. Give a `budget`, or review the traffic in parts."
        )
    contents = Contents(
        picked.astype(np.int32),
        chances[picked].astype(np.float32),
        jax.tree.map(lambda x: x[picked], judged),
        np.bincount(accepted[real], None, 2).astype(np.int32),
        np.bincount(accepted[real], p_correct[real], 2).astype(np.float32),
        np.array([zlib.crc32(picked.tobytes() + seen.tobytes(), seed)], np.uint32),
        to_host(feedback.stamp),
        seen,
        jax.tree.map(to_host, levels),
    )
    return Review(contents)
