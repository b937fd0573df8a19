"""A fitted detector."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxuq._core.checks import Signature
from jaxuq._core.groups import Groups, warn_of_unknown
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, Array, InputError, PyTree
from jaxuq._data.training import Training
from jaxuq._detector.probabilities import Scaling
from jaxuq._methods import Method
from jaxuq._methods.adaptation import Adaptation
from jaxuq._numerics import conformal
from jaxuq._numerics.conformal import Ranked
from jaxuq._numerics.rare_classes import Lift

DEFAULT_KEEP = 0.95


@saved_as("calibration.Labelled")
class ClassCalibration(NamedTuple):
    """What a classifier's held-out labels give: probabilities, and label sets."""

    are_probabilities: Array  # [1], whether the model's output is a softmax
    scaling: Scaling
    set_inverse_temperature: Array  # [1], from other rows than the scores below
    by_prediction: Ranked  # The log-probability of each true label
    by_label: Ranked  # The same, grouped by that label
    rejected_accuracy: Array | None = None  # [classes], if any are always rejected
    base_rates: Array | None = None  # From `Output.base_rates`


@saved_as("calibration.ScaledErrors")
class ScaledErrors(NamedTuple):
    """What a regressor's held-out targets give. Infinities pad the shorter columns."""

    weights: Array  # [outputs, terms], of an error's expected size, from other rows
    each: Ranked  # Errors over that size, [n, outputs], and counts, [cells, outputs]
    joint: Ranked | None = None  # One column: the odds of a row's most of any total
    totals: Array | None = None  # [outputs], of those rows' scaled errors
    own_term: Array | None = None  # [1], which term is the model's `scale`, if any


@saved_as("calibration.Profile")
class Profile(NamedTuple):
    """The held-out rows, as new traffic is compared with them."""

    scores: Mapping[str, Array]  # [n], of "novelty" and of "errors", each ascending
    classes: Array | None  # [classes], how many were predicted as each
    accuracy: Array | None  # [1]
    predictions: Array | None = None  # [n, outputs], a regressor's, each ascending


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Calibration:
    """Thresholds on the raw score, one for each cell.

    A cell is a group of rows or, under `per_class`, a predicted class within a group.
    Without `groups`, all rows are of one group.

    Attributes:
      threshold: The least raw score that is accepted, `[cells]`.
      scores: The held-out rows' raw scores, sorted by cell and then by value.
      counts: How many of those each cell has, `[cells]`.
      goal: What was asked for, as pairs of argument and value.
      errors: None without a regressor's targets.
      novelty: Like `scores`, for a method that has a separate novelty score.
      learned: The fields of the state that `Method.learn` replaced.
      held_out: None if release 0.1 calibrated it.
      labelled: None without a classifier's labels.
      inputs: How many inputs the rows came from, `[1]`, if any gave several positions.
      junk_limit: A row is junk if its `Scores.support` is less, `[1]`.
      junk_scale: This far past that limit, the model's answer counts half, `[1]`.
      groups: The ids of the groups, ascending.
      group_names: The groups as they were given, in that order, as the bytes of JSON.
      pools: The pool of each cell, `[cells]`, or -1, if some have too few rows. Those
        of one pool share their rows.
      lift: For a method that `protects_classes`, under one threshold for `keep`.
      novelty_limits: A row is novel only if its novelty score is below that of its
        `protected` class here, `[classes + 1]`.
      support_limits: Likewise for junk, and `Scores.support`.
      least_support: A row with less gets no protection from its class, `[1]`.
    """

    threshold: Array
    scores: Array
    counts: Array
    goal: tuple[tuple[str, float], ...] = dataclasses.field(metadata={"static": True})
    errors: ScaledErrors | None = None
    novelty: Array | None = None
    learned: dict[str, PyTree] | None = None
    held_out: Profile | None = None
    labelled: ClassCalibration | None = None
    inputs: Array | None = None
    junk_limit: Array | None = None
    groups: Array | None = None
    group_names: Array | None = None
    pools: Array | None = None
    lift: Lift | None = None
    novelty_limits: Array | None = None
    support_limits: Array | None = None
    junk_scale: Array | None = None
    least_support: Array | None = None

    @property
    def keep(self) -> float:
        """The share of rows to accept, or under `max_error` to call familiar."""
        return dict(self.goal).get("keep", DEFAULT_KEEP)

    @property
    def classes(self) -> int:
        """How many cells each group has: 1, unless there is one for each class."""
        return len(self.threshold) // (1 if self.groups is None else len(self.groups))

    def cell(self, groups: Array | None, prediction: jax.Array) -> jax.Array:
        """Each row's cell. Where its group is unknown, that is past the last."""
        own = prediction if self.classes > 1 else jnp.zeros(prediction.shape[0], "i4")
        if self.groups is None:
            return own
        if groups is None:
            return own + len(self.threshold)
        index = jnp.searchsorted(self.groups, groups)
        known = jnp.take(self.groups, index, mode="clip") == groups
        return own + jnp.where(known, index * self.classes, len(self.threshold))

    def protected(self, prediction: Array, support: Array | None) -> Array:
        """Each row's predicted class, or one past the last if it is plainly junk."""
        if support is None or self.least_support is None:
            return prediction
        assert self.novelty_limits is not None
        xp, junk = prediction.__array_namespace__(), len(self.novelty_limits) - 1
        return xp.where(support < self.least_support, junk, prediction)

    def p_value(self, held_out: Array, scores: jax.Array, cell: jax.Array) -> jax.Array:
        """Of `scores`, among those of the `held_out` rows that set their threshold."""
        ranked, fewest = Ranked(held_out, self.counts), conformal.fewest_rows(self.keep)
        if self.pools is not None:
            ranked, cell = conformal.pooled(
                ranked, self.pools, cell, fewest, borrow=True
            )
        return conformal.p_value(ranked, scores, cell)

    def bounds(
        self, held_out: Ranked, coverage: float, cell: jax.Array, upper: bool = False
    ) -> jax.Array:
        """`conformal.bounds`, which cells with too few rows for it give together."""
        if self.pools is not None:
            fewest = conformal.fewest_rows(coverage)
            held_out, cell = conformal.pooled(held_out, self.pools, cell, fewest)
        return conformal.bounds(held_out, coverage, cell, upper)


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

    @property
    def layers(self) -> dict[str, int]:
        """The name and width of each layer that it expects."""
        return dict(self._signature.widths)

    @property
    def raw_threshold(self) -> Array | None:
        """The least raw score accepted, by group, then class. None if uncalibrated."""
        return None if self._calibration is None else self._calibration.threshold

    @property
    def _classes(self) -> int:
        """How many classes its predictions fall into, or 0."""
        return self.method.output.classes(self._signature.classes)

    @property
    def _by_group(self) -> bool:
        return self._calibration is not None and self._calibration.groups is not None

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
        goal = self._calibration and dict(self._calibration.goal)
        columns = self.method.output.columns
        adapted = ", adapted" if self._adaptation else ""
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
        assert calibration.group_names is not None
        warn_of_unknown(groups, mask, calibration.groups, calibration.group_names)


def check_threshold(detector: Detector) -> None:
    """Refuses a detector that can rank rows, but not yet accept them."""
    check_detector(detector)
    if detector._calibration is None and not detector.method.bounded:
        raise InputError(
            f"{type(detector.method).__name__} has no threshold of its own. Set one "
            "with jaxuq.calibrate(detector, held_out), or `jaxuq fit --held_out`."
        )
