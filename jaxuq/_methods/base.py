"""What a detection method provides."""

import abc
import dataclasses
from typing import ClassVar, NamedTuple

import jax

from jaxuq._checks import Signature
from jaxuq._stream import Stream
from jaxuq._types import Activations, PyTree


class Trust(NamedTuple):
    """A score for each row, and each layer's part in it."""

    total: jax.Array
    parts: dict[str, jax.Array]


class Evidence(NamedTuple):
    """A method's view of some rows, on its own scale and on one without ties.

    A row whose `raw` total is not finite is one that the method cannot judge.
    """

    score: Trust
    raw: Trust


@dataclasses.dataclass(frozen=True)
class Method(abc.ABC):
    """The settings of a detection method. Its fitted state is arrays alone."""

    _passes: ClassVar[int]  # How often `_fit` reads the rows.
    _tunable: ClassVar[tuple[str, ...]] = ()  # Settings that `_fit` does not read.
    _lowest: ClassVar[float] = 0.0  # The score of a row that cannot be judged.
    _cutoff: ClassVar[float] = 0.5  # Until calibration, scores above it are accepted.

    @abc.abstractmethod
    def _fit(self, stream: Stream) -> PyTree:
        """The state for these training rows."""

    @abc.abstractmethod
    def _shapes(self, signature: Signature) -> PyTree:
        """The state as `jax.ShapeDtypeStruct`s, with -1 for sizes set by the rows."""

    @abc.abstractmethod
    def _evaluate(self, state: PyTree, activations: Activations) -> Evidence:
        """Judges float32 rows, or one row with no leading axis.

        The logits are finite. A layer may not be: that row's result is thrown away, but
        it must leave other rows, and all gradients, finite.
        """

    def _rejected_classes(self, state: PyTree) -> list[int]:
        """The classes whose predictions are never accepted."""
        return []
