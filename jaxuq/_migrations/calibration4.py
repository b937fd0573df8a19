"""Calibrations up to format 4, which were one flat record, as today's chain."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.groups import encoded
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array, PyTree
from jaxuq._detector.adjustments.standing import Embed, Standing
from jaxuq._detector.calibration.cells import KnownGroups, pooling
from jaxuq._detector.calibration.labels import Doubt
from jaxuq._detector.calibration.quantiles import Thresholds
from jaxuq._detector.calibration.record import Calibration
from jaxuq._detector.calibration.request import Request
from jaxuq._detector.calibration.split import Sizes
from jaxuq._migrations import regression
from jaxuq._numerics import conformal
from jaxuq._numerics.conformal import Ranked

VERSIONS = "1", "2", "3", "4"
_STEP = 1e-12  # A `Doubt.scale` under which all junk gets the probabilities of a guess.


@saved_as("calibration.Lift")
class Lift(NamedTuple):
    starts: Array  # [classes + 1], the score of each that is raised to the threshold
    end: Array  # [1], above the threshold. From here on, scores stay as they are.


@saved_as("calibration.Limits")
class Limits(NamedTuple):
    """The score adjustment of releases 0.2 and 0.3, with their limits on support.

    Attributes:
      threshold: Of the only cell, if there is a `lift`.
      junk_limit: A row with less support is `NOVEL`, `[1]`.
      support_limits: But only if it has less than its class's here, `[classes + 1]`.
      novelty_limits: Likewise for an unfamiliar row, and its novelty score.
      least_support: A row with less counts as one past the last class, `[1]`.
    """

    threshold: Array
    lift: Lift | None
    junk_limit: Array | None
    support_limits: Array | None
    novelty_limits: Array | None
    least_support: Array | None

    def adjusted(self, rows: Standing, embed: Embed) -> Standing:
        classes, support = rows.predicted_class, rows.scores.support
        if self.novelty_limits is not None:
            if support is not None and self.least_support is not None:
                last = len(self.novelty_limits) - 1
                classes = jnp.where(support < self.least_support, last, classes)
            usual = rows.novelty >= jnp.take(self.novelty_limits, classes)
            rows = rows._replace(usual=usual)
        if support is not None and self.junk_limit is not None:
            junk = support < self.junk_limit
            if self.support_limits is not None:
                junk &= support < jnp.take(self.support_limits, classes)
            rows = rows._replace(novel=rows.novel | junk)
        if self.lift is None:
            return rows
        raw, start, end = rows.scores.raw, self.lift.starts[classes], self.lift.end
        slope = jnp.where(raw < start, 1, (end - self.threshold) / (end - start))
        raised = self.threshold + slope * (raw - start)
        is_raised = (start < self.threshold) & (raw < end)
        return rows.with_raw(jnp.where(is_raised, raised, raw))


@saved_as("conformal.PooledByCoverage")
class PooledByCoverage(NamedTuple):
    """A `Ranked` whose cells share their scores if they have too few for a coverage."""

    scores: Array  # [n]
    counts: Array  # [cells]
    kin: Array  # [cells], as for `pooling`

    def bound(self, coverage: float, cell: jax.Array, upper: bool = False) -> jax.Array:
        scores, counts, kin = map(jnp.asarray, self)
        small = (counts < conformal.fewest_rows(coverage)) & (kin >= 0)
        pool = jnp.append(jnp.where(small, kin, len(kin)), len(kin))
        padded = jnp.append(counts, len(scores) - counts.sum())
        of_rows = jnp.repeat(pool, padded, total_repeat_length=len(scores))
        _, shared = jax.lax.sort((of_rows, scores), num_keys=2)
        sizes = jax.ops.segment_sum(counts, pool[:-1], len(kin))
        pools = conformal.Pools(shared, sizes, jnp.where(small, kin, -1))
        return Ranked(scores, counts, pools).bound(coverage, cell, upper)


def _with_kin(table: Ranked | None, kin: Array | None) -> Any:
    if table is None or kin is None:
        return table
    scores, counts, _ = table
    of_columns = kin if counts.ndim == 1 else kin[:, None]
    return PooledByCoverage(scores, counts, jnp.broadcast_to(of_columns, counts.shape))


def _groups(fields: Mapping[str, PyTree]) -> KnownGroups | None:
    if (ids := fields.get("groups")) is None:
        return None
    if (names := fields.get("group_names")) is None:
        # Format 3 kept the ids alone, from which no name can be recovered.
        names = encoded([f"the group with id {k}" for k in ids.tolist()])
    return KnownGroups(ids, names)


def _thresholds(fields: Mapping[str, PyTree], keep: float) -> Thresholds:
    scores, counts, kin = fields["scores"], fields["counts"], fields.get("pools")
    novelty = scores if fields.get("novelty") is None else fields["novelty"]
    kin = np.full(len(counts), -1) if kin is None else np.asarray(kin)
    pools = pooling(np.asarray(counts), kin, conformal.fewest_rows(keep), borrow=True)
    tables = (pools.applied(Ranked(x, counts)) for x in (scores, novelty))
    return Thresholds(fields["threshold"], kin >= 0, *tables)


def _labelled(fields: Mapping[str, PyTree]) -> Any:
    kin, errors, found = (fields.get(x) for x in ("pools", "errors", "labelled"))
    if errors is not None:
        if isinstance(errors, jax.Array):
            errors = regression.scaled_errors(errors, fields["counts"])
        each, joint = (_with_kin(x, kin) for x in (errors.each, errors.joint))
        return errors._replace(each=each, joint=joint)
    if found is None:
        return None
    if (onset := fields.get("junk_limit")) is not None:
        scale = fields.get("junk_scale")
        scale = np.array([_STEP], np.float32) if scale is None else scale
        found = found._replace(doubt=Doubt(onset, scale))
    return found._replace(
        by_prediction=_with_kin(found.by_prediction, kin),
        by_label=_with_kin(found.by_label, kin),
    )


def upgraded(goal: Mapping[str, Any], fields: Mapping[str, PyTree]) -> Calibration:
    """From the goal in a file's description, and its tree of that name."""
    groups, labelled = _groups(fields), _labelled(fields)
    arrays = {
        "labels": labelled is not None or "max_error" in goal or None,
        "groups": groups,
        "scale": getattr(labelled, "own_term", None),
    }
    given = tuple(name for name, x in arrays.items() if x is not None)
    per_class = len(fields["threshold"]) > (1 if groups is None else len(groups.ids))
    request = Request(**goal, per_class=per_class, given=given)
    limits = Limits(*map(fields.get, Limits._fields))  # type: ignore[arg-type]
    has_limits = any(x is not None for x in limits[1:])
    rows = np.array([len(fields["scores"])], np.int32)
    if (profile := fields.get("held_out")) is not None:
        profile = profile._replace(joint=fields["scores"])
    calibration = Calibration(
        request,
        groups,
        Sizes(rows * (labelled is not None), fields.get("inputs")),
        fields.get("learned"),
        (limits,) if has_limits else (),
        _thresholds(fields, request.keep),
        labelled,
        profile,
    )
    return jax.tree.map(jnp.asarray, calibration)
