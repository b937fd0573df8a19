"""Each cell's recent scores, in fixed memory. Older rows count for less and less."""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics.conformal import LOWEST

# In units about the centre, finest there. Saved detectors depend on these.
_EDGES = np.sinh(np.linspace(-4, 4, 255, dtype=np.float32))
CENTRE = 0.05  # The share of the held-out scores below it
_POOLED_ROWS = 20  # That each cell borrows from all, at the start


@saved_as("feedback.Histogram")
class Histogram(NamedTuple):
    counts: Array  # [cells, bins]
    centre: Array  # [1]
    unit: Array  # [1], from the centre to the held-out median

    def lower_edges(self) -> Array:
        """Of the bins. The first reaches down to the lowest score."""
        xp = self.counts.__array_namespace__()
        lowest = xp.full(1, LOWEST, np.float32)
        return xp.concat([lowest, self.centre + self.unit * _EDGES])

    def quantile(self, share: float | Array) -> Array:
        """A score for each cell with at most this `share` of its rows below it.

        A new row counts as one of those, as in conformal prediction.
        """
        xp, up_to = self.counts.__array_namespace__(), 1 + self.counts.cumsum(1)
        return xp.take(self.lower_edges(), (up_to <= share * up_to[:, -1:]).sum(1))

    def added(
        self, scores: Array, cell: Array, weights: np.ndarray, horizon: float
    ) -> "Histogram":
        """With more rows. `horizon` rows of a cell fade its earlier ones by `e`."""
        new = np.zeros(self.counts.shape)
        bins = np.searchsorted(self.lower_edges()[1:], scores, "right")
        np.add.at(new, (cell, bins), weights)
        counts = self.counts * np.exp(-new.sum(1, keepdims=True) / horizon) + new
        return self._replace(counts=np.where(counts > 1e-6, counts, 0).astype("f4"))

    def lowered(self, penalties: Array) -> "Histogram":
        """As if each row had lost one of the `penalties`, drawn at random."""
        edges = np.asarray(self.lower_edges())
        bins = np.searchsorted(edges[1:], edges[:, None] - penalties, "right")
        moves = np.zeros((len(edges), len(edges)), np.float32)
        np.add.at(moves, (np.arange(len(edges))[:, None], bins), 1 / len(penalties))
        return self._replace(counts=self.counts @ moves)


def started(scores: Array, cell: Array, cells: int, horizon: float) -> Histogram:
    """From held-out rows, which count as `horizon` rows of a cell at the most."""
    centre, median = np.quantile(scores, [CENTRE, 0.5]) if len(scores) else (0, 0)
    unit = median - centre or np.std(scores if len(scores) else 0) or 1
    scale = np.array([[centre], [unit]], np.float32)
    blank = Histogram(np.zeros((cells, len(_EDGES) + 1), np.float32), *scale)
    own = blank.added(scores, cell, np.ones(len(scores)), horizon).counts
    own *= horizon / own.sum(1, keepdims=True).clip(horizon)
    pooled = _POOLED_ROWS * own.sum(0) / max(own.sum(), _POOLED_ROWS)
    return blank._replace(counts=own + pooled)
