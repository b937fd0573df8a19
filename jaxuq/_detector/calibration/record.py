"""A calibration: the record of each step of the chain, in order."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxuq._core.sharding import to_host
from jaxuq._core.types import Array, PyTree
from jaxuq._detector.adjustments.standing import Adjustment
from jaxuq._detector.calibration.cells import KnownGroups
from jaxuq._detector.calibration.labels import ClassCalibration
from jaxuq._detector.calibration.profile import Profile
from jaxuq._detector.calibration.quantiles import Thresholds
from jaxuq._detector.calibration.request import Request
from jaxuq._detector.calibration.split import Sizes
from jaxuq._detector.calibration.targets import ScaledErrors
from jaxuq._detector.feedback.record import Feedback
from jaxuq._detector.tracking.record import Tracking


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Calibration:
    """What `calibrate` adds to a detector.

    Attributes:
      request: What was asked for.
      groups: None without `groups`.
      sizes: Of the split.
      learned: The fields of the state that tuning replaced, if any.
      adjustments: To the scores, in their order.
      thresholds: On the adjusted scores.
      labelled: What labels or a regressor's targets added, if there were any.
      profile: None if release 0.1 calibrated it.
      feedback: What `update` changes. None without labels, or before release 0.4.
    """

    request: Request = dataclasses.field(metadata={"static": True})
    groups: KnownGroups | None
    sizes: Sizes
    learned: dict[str, PyTree] | None
    adjustments: tuple[Adjustment, ...]
    thresholds: Thresholds
    labelled: ClassCalibration | ScaledErrors | None
    profile: Profile | None
    feedback: Feedback | Tracking | None = None

    @property
    def rows(self) -> int:
        """How many held-out rows set the thresholds."""
        return len(self.thresholds.scores.scores)

    @property
    def is_updated(self) -> bool:
        """Whether `update` has given it a label. It runs on the host."""
        return self.feedback is not None and bool(to_host(self.feedback.seen))

    @property
    def cells(self) -> int:
        return len(self.thresholds.least)

    def cell(self, groups: Array | None, predicted_class: Array) -> jax.Array:
        """Each row's cell. Where its group is unknown, that is past the last."""
        own = jnp.asarray(predicted_class, "i4") * self.request.per_class
        if self.groups is None:
            return own
        if groups is None:
            return own + self.cells
        ids = self.groups.ids
        index = jnp.searchsorted(ids, groups)
        known = jnp.take(ids, index, mode="clip") == groups
        return own + jnp.where(known, index * (self.cells // len(ids)), self.cells)
