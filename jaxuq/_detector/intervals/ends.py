"""`interval`: the ends around each prediction."""

from fractions import Fraction
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.checks import check_share
from jaxuq._core.groups import Groups
from jaxuq._core.own_spread import NAMES, Quantiles
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._detector import path
from jaxuq._detector.calibration.targets import MARGIN, ScaledErrors
from jaxuq._detector.detector import Detector, check_groups
from jaxuq._detector.evaluation import Evaluation
from jaxuq._detector.intervals.placing import Side, placed
from jaxuq._detector.intervals.scale import estimates
from jaxuq._detector.scoring import as_calibrated, points
from jaxuq._detector.tracking import judging, learner
from jaxuq._detector.tracking.record import Tracking
from jaxuq._kinds.output import NO_INTERVALS
from jaxuq._numerics import conformal

# With fewer beyond each end, one factor for both is the less noisy. Saved detectors are
# scored with this.
_TAIL_ROWS = 10


def interval(
    detector: Detector,
    activations: Activations,
    coverage: float = 0.9,
    *,
    side: Side = "both",
    groups: Groups = None,
    scale: Array | None = None,
    quantiles: Quantiles = None,
    joint: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """The low and high ends around each prediction, which part where errors are likely.

    They are split-conformal, with each error divided by its expected size (Papadopoulos
    et al., 2008). Each output of a familiar row lies between its ends with probability
    at least `coverage`, under the assumptions of `calibrate`. Each end follows the
    errors on its side. It stops at a limit, such as zero, that none of the `n` training
    and held-out targets has passed, which costs at most `1 / (n + 1)` of the coverage.

    For novel rows they tend to the spread of the targets, but nothing is promised. A
    row that cannot be scored gets infinite ends.

    After `update`, the coverage holds over time instead, under any drift. The ends then
    lie around the corrected prediction, which the guard gives if it is to `amend`.

    Args:
      detector: A `LatentRegression`, calibrated with the held-out targets as `labels`.
      activations: The rows to score.
      coverage: The share of targets to cover. Static under `jit`.
      side: `"upper"` gives a bound that targets stay below with that probability, and a
        low end of minus infinity. `"lower"` is the reverse. Static under `jit`.
      groups: Each row's group, if `calibrate` had them. Those with too few held-out
        rows pool them. If that is not enough, or the group is unknown, the ends are
        infinite.
      scale: The model's own standard deviation for each prediction, if `calibrate` had
        one. Under `jit`, one that is not positive gives infinite ends.
      quantiles: Likewise its own low and high quantiles, as `calibrate` takes them.
      joint: Cover all the outputs of a row at once, with that probability. It rests on
        the held-out rows that have every target. Static under `jit`.

    Returns:
      Two arrays of the shape of the predictions.
    """
    check_groups(detector, groups, activations)
    check_share("coverage", coverage)
    if not isinstance(side, str) or side not in get_args(Side):
        raise InputError(f"`side` is one of {get_args(Side)}, not {side!r}.")
    errors = scaled_errors(detector)
    check_own_spread(detector, scale, quantiles)
    coverage = conformal.checked(coverage, len(errors.each.scores))
    joint = bool(joint) and len(errors.weights) > 1
    if (joint and errors.joint is None) or (side != "both" and errors.signed is None):
        raise InputError(
            "An earlier release kept too little of the held-out rows for "
            f"`{'joint' if side == 'both' else 'side'}`. Call jaxuq.calibrate on this "
            "detector again."
        )
    if joint:
        _check_joint(errors, coverage)
    settings = coverage, side, joint
    ends = path.run(
        _ends,
        detector,
        activations,
        *settings,
        groups=groups,
        scale=scale,
        quantiles=quantiles,
    )
    low, high = (path.like_output(x, detector, activations) for x in ends)
    return low, high


def scaled_errors(detector: Detector) -> ScaledErrors:
    """What the held-out targets gave, which the detector must have."""
    errors = None if detector._calibration is None else detector._calibration.labelled
    if not isinstance(errors, ScaledErrors):
        raise InputError(NO_INTERVALS)
    return errors


def check_own_spread(
    detector: Detector, scale: Array | None, quantiles: Quantiles
) -> None:
    """Refuses either unless the calibration had it, and its lack if it did."""
    given = detector._calibration.request.given if detector._calibration else ()
    for name, own in zip(NAMES, (scale, quantiles), strict=True):
        if own is None and name in given:
            raise InputError(
                f"This detector is calibrated with {'a ' * (name == 'scale')}`{name}`. "
                "Give each prediction's here."
            )
        if own is not None and name not in given:
            raise InputError(
                f"This detector has no `{name}`. Give that to jaxuq.calibrate first."
            )


def _check_joint(errors: ScaledErrors, coverage: float) -> None:
    assert errors.joint is not None
    rows, outputs = len(errors.joint.scores), len(errors.weights)
    if rows < (needed := conformal.fewest_rows(coverage)):
        raise InputError(
            f"joint=True at coverage={coverage} needs at least {needed} held-out rows "
            f"with every target, but its quantile had {rows}. Add such rows, or leave "
            f"`joint` out and ask for coverage={1 - (1 - coverage) / outputs:.4g}."
        )


def error_sizes(detector: Detector, found: Evaluation, rows: path.Rows) -> jax.Array:
    """Each error's expected size below and above the prediction, `[n, outputs, 2]`.

    They are positive, or NaN for a row that cannot be scored. An end is the prediction,
    less or plus a conformal factor times one of them.
    """
    expected = estimates(detector, found, rows.scale, rows.quantiles)
    return jnp.asarray(expected.sizes(scaled_errors(detector).weights))


def _bounds(
    held_out: conformal.Ranked, coverage: Any, cell: jax.Array, upper: bool = True
) -> jax.Array:
    """`Ranked.bound` for each column, `[n, columns]`."""
    return jax.vmap(lambda x: x.bound(coverage, cell, upper), 1, 1)(held_out)


def _one_sided(signed: conformal.Ranked, coverage: Any, cell: jax.Array) -> jax.Array:
    """The factors of a lower and of an upper bound, `[n, outputs, 2]`."""
    below, above = (_bounds(signed, coverage, cell, upper) for upper in (False, True))
    found = jnp.stack([-below, above], axis=2)
    return found * (1 + MARGIN * jnp.sign(found))


def factors(
    errors: ScaledErrors, cell: jax.Array, coverage: float, side: Side, joint: bool
) -> jax.Array:
    """The conformal factors for rows in each `cell`, in the shape of `error_sizes`.

    Both ends share the misses equally, where there are enough held-out rows to place
    each. For one `side`, the other's factor means nothing. A negative factor puts a
    bound on the other side of the prediction.
    """
    if joint:
        odds = errors.joint if side == "both" else errors.joint_sides
        assert odds is not None
        totals = jnp.asarray(errors.totals)[None, :, None]
        return _bounds(odds, coverage, cell)[:, None] * totals.repeat(2, axis=2)
    if errors.signed is not None and side != "both":
        return _one_sided(errors.signed, coverage, cell)
    shared = _bounds(errors.each, coverage, cell)[..., None].repeat(2, axis=2)
    if errors.signed is None:
        return shared
    tail = (1 - Fraction(str(coverage))) / 2
    enough = jnp.isfinite(_bounds(errors.signed, 1 - tail / _TAIL_ROWS, cell))
    own = _one_sided(errors.signed, 1 - tail, cell).clip(0)
    return jnp.where(enough[..., None], own, shared)


def _ends(
    detector: Detector, rows: path.Rows, coverage: float, side: Side, joint: bool
) -> tuple[jax.Array, jax.Array]:
    found, errors = as_calibrated(detector, rows), scaled_errors(detector)
    assert detector._calibration is not None
    tracking, where = detector._calibration.feedback, points(detector, rows)
    cell = detector._calibration.cell(rows.groups, found.predicted_class)
    each = factors(errors, cell, coverage, side, joint)
    unbounded = np.array([[[side == "upper", side == "lower"]]])
    each = jnp.where(unbounded, jnp.inf, each)
    sizes = error_sizes(detector, found, rows)

    def calibrated() -> tuple[Array, Array]:
        return placed(found.verdict.prediction, sizes, each, errors.limits)

    if not isinstance(tracking, Tracking):
        return jax.tree.map(jnp.asarray, calibrated())

    def followed() -> tuple[Array, Array]:
        read = judging.evidence(tracking, found, where, cell, sizes)
        learnt = tracking.levels.factors(read.cell, coverage, side, joint)
        return placed(
            learner.centres(tracking.learner, read),
            learner.sizes(tracking.learner, read),
            jnp.where(jnp.isfinite(each), learnt, each),
            tracking.limits,
        )

    return jax.lax.cond(tracking.seen > 0, followed, calibrated)
