"""What every score adjustment takes and gives."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from jaxuq._core.types import Array
from jaxuq._methods.protocol import Scores

Embed = Callable[[], Array]  # Computes the rows' points in the method's space.


class Standing(NamedTuple):
    """Some rows' scores so far, and what explains them. Arrays are `[n]`.

    Attributes:
      scores: An adjustment may change `raw` alone: `score` and the parts follow it.
      own_raw: The raw score, without the changes that only serve the thresholds.
      predicted_class: From `Output.classify`.
      junk: Whether a row is junk.
      novel: Whether it is `NOVEL` if it is rejected, however familiar it seems.
      usual: Whether it is usual for its class, and so not `NOVEL` for being unfamiliar.
      likeness: To the rows that were marked `OTHER`. From 1 on, it counts as one.
    """

    scores: Scores
    own_raw: Array
    predicted_class: Array
    junk: Array
    novel: Array
    usual: Array
    likeness: Array

    @property
    def novelty(self) -> Array:
        return self.own_raw if self.scores.novelty is None else self.scores.novelty

    def with_raw(self, raw: Any) -> "Standing":
        return self._replace(scores=self.scores._replace(raw=raw))


class Adjustment(Protocol):
    """A pytree of arrays that changes each row's standing, whatever the other rows."""

    def adjusted(self, rows: Standing, embed: Embed) -> Standing: ...
