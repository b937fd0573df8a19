"""A fitted detector."""

import dataclasses
from typing import Any

import jax

from jaxuq._core.checks import Signature
from jaxuq._core.groups import Groups, warn_of_unknown
from jaxuq._core.types import Activations, Array, InputError, PyTree
from jaxuq._data.training import Training
from jaxuq._detector.adjustments.clusters import Adaptation
from jaxuq._detector.adjustments.others import Others
from jaxuq._detector.adjustments.standing import Adjustment
from jaxuq._detector.calibration.record import Calibration
from jaxuq._inputs.record import Inputs
from jaxuq._methods import Method


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Detector:
    """What `fit` returns: a pytree of arrays, to pass to `score` and `accept`.

    Attributes:
      method: The settings that it was fitted with.
    """

    method: Method = dataclasses.field(metadata={"static": True})
    _signature: Signature = dataclasses.field(metadata={"static": True})
    _state: PyTree
    _calibration: Calibration | None = None
    _training: Training | None = None
    _adaptation: Adaptation | None = None
    _inputs: Inputs | None = None  # Without it, a layer named `input` is a hidden one.
    _others: Others | None = None
    _amends: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def layers(self) -> dict[str, int]:
        """The name and width of each layer that it expects."""
        return dict(self._signature.widths)

    @property
    def raw_threshold(self) -> Array | None:
        """The least raw score accepted, by group, then class. None if uncalibrated."""
        return None if self._calibration is None else self._calibration.thresholds.least

    @property
    def _classes(self) -> int:
        """How many classes its predictions fall into, or 0."""
        return self.method.output.classes(self._signature.classes)

    @property
    def _by_group(self) -> bool:
        return self._calibration is not None and self._calibration.groups is not None

    @property
    def _adjustments(self) -> tuple[Adjustment, ...]:
        """The changes to the method's scores, in their order."""
        learnt = tuple(x for x in (self._adaptation, self._others) if x is not None)
        return learnt + (self._calibration.adjustments if self._calibration else ())

    def retune(self, **settings: Any) -> "Detector":
        """A copy with new values for settings that need no new fit.

        They are `LatentGaussian`'s percentiles, `Mahalanobis.relative`, and `GEN`'s.
        """
        for name in settings:
            if name not in self.method.tunable:
                raise InputError(
                    f"`{name}` cannot change after fitting; for this method, "
                    f"{list(self.method.tunable)} can. Fit again."
                )
        if self._calibration is not None:
            raise InputError(
                "New settings would void this detector's calibration. Retune the "
                "detector that `fit` returned, then calibrate that."
            )
        method = dataclasses.replace(self.method, **settings)
        return dataclasses.replace(self, method=method)

    def __repr__(self) -> str:
        goal = self._calibration and self._calibration.request.goal
        columns = self.method.output.columns
        adapted = ", adapted" * bool(self._adaptation) + ", amends" * self._amends
        return (
            f"Detector({self.method}, layers={self.layers}, "
            f"{columns}={self._signature.classes}, calibration={goal}{adapted})"
        )


def replaced(state: PyTree, fields: dict[str, PyTree] | None) -> PyTree:
    """A dict or `NamedTuple`, with new values for these `fields`."""
    if not fields:
        return state
    if not isinstance(state, dict) and not hasattr(state, "_replace"):
        raise InputError("`learn` needs a state with names: a dict or a NamedTuple.")
    return state | fields if isinstance(state, dict) else state._replace(**fields)


def check_detector(detector: Detector) -> None:
    """Catches swapped arguments, and a method passed in the place of its fit."""
    if not isinstance(detector, Detector):
        raise InputError(
            "Expected a detector from jaxuq.fit or jaxuq.load, not "
            f"{type(detector).__name__}. Check the order of the arguments."
        )


def check_groups(
    detector: Detector, groups: Groups, activations: Activations | None = None
) -> None:
    """Refuses `groups` that the calibration lacks, and their lack where it has some.

    It warns of unknown groups among the real rows of the `activations`.
    """
    check_detector(detector)
    if detector._by_group == (groups is None):
        raise InputError(
            "This detector is calibrated by group. Give each row's as `groups`."
            if groups is None
            else "This detector has no groups. Give `groups` to jaxuq.calibrate first."
        )
    if (calibration := detector._calibration) and calibration.groups is not None:
        mask = activations.mask if isinstance(activations, Activations) else None
        warn_of_unknown(groups, mask, *calibration.groups)


def check_threshold(detector: Detector) -> None:
    """Refuses a detector that can rank rows, but not yet accept them."""
    check_detector(detector)
    if detector._calibration is None and not detector.method.bounded:
        raise InputError(
            f"{type(detector.method).__name__} has no threshold of its own. Set one "
            "with jaxuq.calibrate(detector, held_out), or `jaxuq fit --held_out`."
        )
