"""Telling a multi-label model's labels from one-hot labels with a few faulty rows."""

import operator
from typing import NamedTuple

import numpy as np

from jaxuq._core import checks, outputs
from jaxuq._core.sharding import to_host
from jaxuq._core.types import Activations, Array
from jaxuq._data.labels import with_missing
from jaxuq._kinds.multi_label import MultiLabel, are_sigmoids

_LEAST_SHARE = 0.05  # Of rows that are not one-hot. Fewer may be faults.
_FEWEST_MATCHED = 10  # Of those fewer rows, to show that the model has learnt them.
_CONCLUSIVE_ROWS = 50


class Tally(NamedTuple):
    """Counts of labelled rows. Outputs are read only in batches with `irregular` rows.

    Attributes:
      rows: All of them.
      soft: With a value that is not 0, 1 or unknown.
      irregular: Not one-hot, if only because a label is unknown.
      multi_hot: Sure to have several labels or none.
      matched: Irregular, and answered just so if the outputs are read as multi-label.
      lead: How many more one-hot rows are answered rightly than wrongly, likewise.
      not_softmax: In a batch whose outputs are no softmax, nor its logarithm.
      not_sigmoid: In a batch with outputs outside 0 to 1.
    """

    rows: int = 0
    soft: int = 0
    irregular: int = 0
    multi_hot: int = 0
    matched: int = 0
    lead: int = 0
    not_softmax: int = 0
    not_sigmoid: int = 0

    def merge(self, other: "Tally") -> "Tally":
        return Tally(*map(operator.add, self, other))

    def is_multi_label(self) -> bool:
        """Whether irregular rows are common, or else the model has learnt them."""
        if self.soft or not self.multi_hot or not self.not_softmax:
            return False
        common = self.irregular >= _LEAST_SHARE * self.rows
        learnt = self.matched >= max(_FEWEST_MATCHED, self.irregular / 2)
        return common or (learnt and self.lead > 0)

    def is_conclusive(self) -> bool:
        """Whether further batches need not be looked at."""
        enough = self.irregular >= _CONCLUSIVE_ROWS and self.is_multi_label()
        return enough or self.soft > 0


def tally(activations: Activations, labels: Array) -> Tally:
    """Of one batch, whose labels have the shape of its logits."""
    values, missing = with_missing(labels)
    if not checks.is_real(values.dtype):
        return Tally(soft=1)
    unknown = missing | np.isnan(values) | (values == checks.IGNORED)
    real = ~unknown.all(-1) & ~(values == checks.OTHER).any(-1)
    if activations.mask is not None:
        real &= to_host(activations.mask).reshape(real.shape) != 0
    values, unknown = values[real], unknown[real]
    ones, gaps = (values == 1).sum(1), unknown.any(1)
    irregular = (ones != 1) | gaps
    counted = Tally(
        rows=len(values),
        soft=int(np.any((values != 0) & (values != 1) & ~unknown, 1).sum()),
        irregular=int(irregular.sum()),
        multi_hot=int(np.sum((ones > 1) | ((ones == 0) & ~gaps))),
    )
    if not counted.irregular:
        return counted

    logits = checks.as_float32(to_host(activations.logits)[real])
    sigmoid = are_sigmoids(logits)
    right = ((MultiLabel(sigmoid).answers_to(logits) == values) | unknown).all(1)
    with np.errstate(all="ignore"):
        probabilities, logarithms, _ = np.asarray(outputs.forms(logits).all(0))
    return counted._replace(
        matched=int(right[irregular].sum()),
        lead=int(np.where(right, 1, -1)[~irregular].sum()),
        not_softmax=0 if probabilities or logarithms else len(values),
        not_sigmoid=0 if sigmoid else len(values),
    )
