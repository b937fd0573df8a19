"""`interval`: the ends around each prediction."""

from typing import Literal

import jax
import jax.numpy as jnp

from jaxuq._core.checks import check_share
from jaxuq._core.groups import Groups
from jaxuq._core.own_spread import Quantiles
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._detector import path
from jaxuq._detector.calibration.targets import ScaledErrors
from jaxuq._detector.detector import Detector, check_groups
from jaxuq._detector.intervals.scale import estimates
from jaxuq._detector.scoring import judge
from jaxuq._kinds.output import NO_INTERVALS
from jaxuq._numerics import conformal

Side = Literal["both", "lower", "upper"]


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
    at least `coverage`, under the assumptions of `calibrate`. Nothing is promised for
    novel rows. A row that cannot be scored gets infinite ends.

    Args:
      detector: A `LatentRegression`, calibrated with the held-out targets as `labels`.
      activations: The rows to score.
      coverage: The share of targets to cover. Static under `jit`.
      groups: Each row's group, if `calibrate` had them. Those with too few held-out
        rows pool them. If that is not enough, or the group is unknown, the ends are
        infinite.
      scale: The model's own standard deviation for each prediction, if `calibrate` had
        one. Under `jit`, one that is not positive gives infinite ends.
      joint: Cover all the outputs of a row at once, with that probability. It rests on
        the held-out rows that have every target. Static under `jit`.

    Returns:
      Two arrays of the shape of the predictions.
    """
    check_groups(detector, groups, activations)
    check_share("coverage", coverage)
    errors = None if detector._calibration is None else detector._calibration.labelled
    if not isinstance(errors, ScaledErrors):
        raise InputError(NO_INTERVALS)
    if (scale is None) != ("scale" not in detector._calibration.request.given):
        raise InputError(
            "This detector is calibrated with a `scale`. Give each prediction's here."
            if scale is None
            else "This detector has no `scale`. Give one to jaxuq.calibrate first."
        )
    coverage = conformal.checked(coverage, len(errors.each.scores))
    if joint := bool(joint) and len(errors.weights) > 1:
        _check_joint(errors, coverage)
    ends = path.run(
        _ends,
        detector,
        activations,
        coverage,
        joint,
        groups=groups,
        scale=scale,
        quantiles=quantiles,
    )
    low, high = (path.like_output(x, detector, activations) for x in ends)
    return low, high


def _check_joint(errors: ScaledErrors, coverage: float) -> None:
    if errors.joint is None:
        raise InputError(
            "An earlier release kept too little of the held-out rows for `joint`. Call "
            "jaxuq.calibrate on this detector again."
        )
    rows, outputs = len(errors.joint.scores), len(errors.weights)
    if rows < (needed := conformal.fewest_rows(coverage)):
        raise InputError(
            f"joint=True at coverage={coverage} needs at least {needed} held-out rows "
            f"with every target, but its quantile had {rows}. Add such rows, or leave "
            f"`joint` out and ask for coverage={1 - (1 - coverage) / outputs:.4g}."
        )


def _ends(
    detector: Detector, rows: path.Rows, coverage: float, joint: bool
) -> tuple[jax.Array, jax.Array]:
    found, calibration = judge(detector, rows), detector._calibration
    assert calibration is not None
    errors = calibration.labelled
    assert isinstance(errors, ScaledErrors)
    cell = calibration.cell(rows.groups, found.predicted_class)

    def quantile(held_out: conformal.Ranked) -> jax.Array:
        return held_out.bound(coverage, cell, upper=True)

    quantiles = jax.vmap(quantile, 1, 1)
    if joint and errors.joint is not None:
        factors = quantiles(errors.joint) * jnp.asarray(errors.totals)[None]
    else:
        factors = quantiles(errors.each)
    half = factors * (
        estimates(detector, found, rows.scale, rows.quantiles)[:, :, 0]
        * errors.weights[None]
    ).sum(2)
    centre, valid = found.verdict.prediction, jnp.isfinite(half)
    low = jnp.where(valid, centre - half, -jnp.inf)
    return low, jnp.where(valid, centre + half, jnp.inf)
