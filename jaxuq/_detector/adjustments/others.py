"""Lowers the scores of rows like those that were marked `OTHER`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector.adjustments import membership
from jaxuq._detector.adjustments.membership import Membership
from jaxuq._detector.adjustments.standing import Embed, Standing
from jaxuq._detector.feedback.memory import appended

# Saved detectors are scored with these, so they never change.
ADDED_DIMENSIONS, _HEIGHT = 1, 0.3
_STEEPNESS = 4

_MARKED, _CLEARED, _HELD_OUT, _CENTRES = 128, 256, 384, 192
_SHARPNESS, _RIDGE = 1.0, 1.0
_ONSET, _LIKE = 0.8, 0.98  # The shares of held-out rows with a likeness of 0; under 1
# From the one to the other. A mistaken mark among familiar rows raises theirs by less.
_LEAST_RISE = 0.2
_GAIN = 2.5  # Times the gap from the held-out scores' median to the 5th percentile


def on_sphere(points: Array) -> Array:
    """Points of a method's space at unit length, so that far ones stay comparable."""
    xp = points.__array_namespace__()
    height = xp.full((points.shape[0], ADDED_DIMENSIONS), _HEIGHT, np.float32)
    raised = xp.concat([points, height], axis=1)
    return raised / xp.sqrt(xp.square(raised).sum(1, keepdims=True))


def known_share(likeness: Array) -> Array:
    """The probability that a row is of a known class. It is ½ at a likeness of 1."""
    return 1 / (1 + likeness**_STEEPNESS)


def discounted_odds(odds: Array, likeness: Array) -> Array:
    """The log-odds that a row is of a known class, and then answered rightly."""
    xp = odds.__array_namespace__()
    return odds - xp.log1p(likeness**_STEEPNESS * (1 + xp.exp(odds.clip(max=30))))


@saved_as("others.Others")
class Others(NamedTuple):
    """A regression of the marked rows against known ones. Its shapes never change.

    Attributes:
      marked: The latest rows that were marked `OTHER`, `on_sphere`. Empty rows are 0.
      cleared: Likewise those that got the label of a class.
      held_out: Likewise some familiar rows.
      membership: Its weights are 0 until a row is marked.
      ramp: The memberships at which a row's *likeness* begins, and is 1, `[2]`.
      gain: What a likeness of 1 takes from the raw score, `[1]`.
    """

    marked: Array
    cleared: Array
    held_out: Array
    membership: Membership
    ramp: Array
    gain: Array

    @property
    def is_active(self) -> jax.Array | np.bool_:
        return self.membership.weights.any()

    def likeness(self, points: Array) -> Array:
        """Of points `on_sphere`."""
        onset, like = self.ramp[0], self.ramp[1]
        return (self.membership.of(points) - onset).clip(0) / (like - onset)

    def adjusted(self, rows: Standing, embed: Embed) -> Standing:
        likeness = jax.lax.cond(
            self.is_active,
            lambda points: self.likeness(on_sphere(points)),
            lambda points: jnp.zeros_like(rows.scores.raw),
            embed(),
        )
        rows = rows.with_raw(rows.scores.raw - self.gain * likeness)
        return rows._replace(likeness=likeness)


def empty(dimensions: int) -> Others:
    """For a method's space of so many `dimensions`."""
    dimensions += ADDED_DIMENSIONS
    rows = (np.zeros((n, dimensions), "f2") for n in (_MARKED, _CLEARED, _HELD_OUT))
    centres, one = np.zeros((_CENTRES, dimensions), np.float32), np.ones(1, np.float32)
    blank = Membership(centres, _SHARPNESS * one, np.zeros(_CENTRES, np.float32))
    return Others(*rows, blank, np.array([0, 1], np.float32), one)  # type: ignore[call-arg, arg-type]


def _with_new(earlier: Array, points: np.ndarray) -> np.ndarray:
    """A row that comes again, as held-out ones do each week, pushes no other out."""
    had = {x.tobytes() for x in np.asarray(earlier)}
    is_new = [x.tobytes() not in had for x in points.astype(earlier.dtype)]
    return appended(earlier, points[np.array(is_new, bool)])


def with_labels(others: Others, points: np.ndarray, is_other: np.ndarray) -> Others:
    """With more labelled points `on_sphere`. They take effect once it is `refitted`."""
    return others._replace(
        marked=_with_new(others.marked, points[is_other]),
        cleared=_with_new(others.cleared, points[~is_other]),
    )


def with_held_out(others: Others, points: np.ndarray, raw: np.ndarray) -> Others:
    """With these familiar points in the place of any earlier ones, and their scores."""
    low, median = np.quantile(raw, [0.05, 0.5]) if len(raw) else (0, 0)
    return others._replace(
        held_out=appended(np.zeros_like(others.held_out), points),
        gain=np.array([_GAIN * (median - low or 1)], np.float32),
    )


def refitted(others: Others) -> tuple[Others, np.ndarray]:
    """With each held-out row's likeness, had that row been left out of the fit.

    Few familiar rows get a likeness of 1, and none if the marked ones lie apart.
    """
    marked, cleared, held_out = (
        np.asarray(x[x.any(1)], np.float32) for x in others[:3]
    )
    if not (len(marked) and len(held_out)):
        return others, np.zeros(len(held_out))
    points = np.concatenate([marked, cleared, held_out])
    is_marked = np.arange(len(points)) < len(marked)
    regression = membership.regression(points, is_marked, _CENTRES, _SHARPNESS, _RIDGE)
    found, values = regression.fit(is_marked)
    familiar = values[-len(held_out) :]
    onset, like = np.quantile(familiar, [_ONSET, _LIKE])
    like = max(like, np.median(values[is_marked]) / 2, onset + _LEAST_RISE)
    blank = jax.tree.map(np.zeros_like, others.membership)
    others = others._replace(
        membership=jax.tree.map(appended, blank, found),
        ramp=np.array([onset, like], np.float32),
    )
    return others, (familiar - onset).clip(0) / (like - onset)
