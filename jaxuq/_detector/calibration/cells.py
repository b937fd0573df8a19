"""Cells: the sets of rows that each get a guarantee, and the pools of small ones.

A cell is a group of rows or, under `per_class`, a predicted class within a group.
Without `groups`, all rows are of one group.
"""

import json
from typing import NamedTuple

import numpy as np

from jaxuq._core.checks import abridged
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics import conformal
from jaxuq._numerics.conformal import Ranked


@saved_as("calibration.Groups")
class KnownGroups(NamedTuple):
    """The groups that the held-out rows had."""

    ids: Array  # [groups], ascending
    names: Array  # As they were given, in that order, as the bytes of JSON


class Pooling(NamedTuple):
    """The arguments of `conformal.pooled`, each `[cells]`."""

    of_cells: np.ndarray  # The pool that each takes its rows from, or -1
    donors: np.ndarray  # The pool that each gives its rows to, or -1

    @property
    def small(self) -> np.ndarray:
        return self.of_cells >= 0

    def applied(self, own: Ranked) -> Ranked:
        """With the pools, if any cell needs one."""
        return conformal.pooled(own, *self) if self.small.any() else own


def pooling(
    counts: np.ndarray, kin: np.ndarray, fewest: int, *, borrow: bool = False
) -> Pooling:
    """The one treatment of small samples: cells with too few rows share them.

    Args:
      counts: The rows of each cell.
      kin: Cells with the same number here may share, and those with -1 may not.
      fewest: A cell with fewer rows is small.
      borrow: If a pool's small cells have too few rows even together, their kin give
        theirs too.
    """
    small = (counts < fewest) & (kin >= 0)
    totals = np.bincount(kin[small], counts[small], len(kin))[kin]
    lends = borrow & (totals < fewest) & np.isin(kin, kin[small])
    return Pooling(np.where(small, kin, -1), np.where(small | lends, kin, -1))


def label_weights(cell: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """Each label stands for its cell's rows, since cells may differ in their share.

    The weights sum to the labels' effective number (Kish, 1965), and are 0 elsewhere.
    """
    weights = labelled * (np.bincount(cell) / np.bincount(cell, labelled).clip(1))[cell]
    return weights * weights.sum() / max(weights @ weights, 1)


class Cells(NamedTuple):
    """How held-out rows are dealt among cells, on the host."""

    group: np.ndarray  # [n], an index into the `known` groups, or 0
    known: KnownGroups | None = None
    classes: int = 1  # More, if each class has a cell
    closed: tuple[int, ...] = ()  # The classes that are never accepted

    @property
    def groups(self) -> int:
        return 1 if self.known is None else len(self.known.ids)

    @property
    def size(self) -> int:
        return self.groups * self.classes

    def take(self, rows: np.ndarray) -> "Cells":
        return self._replace(group=self.group[rows])

    def of(self, classes: np.ndarray) -> np.ndarray:
        """Each row's cell, if these are the rows' classes."""
        return self.group * self.classes + (classes if self.classes > 1 else 0)

    def kin(self, fewest: int) -> np.ndarray:
        """Groups share with each other, and classes within a large enough group."""
        if self.classes == 1:
            return np.zeros(self.size, int)
        small = np.bincount(self.group, minlength=self.groups) < fewest
        of_groups = np.where(small, small.argmax(), np.arange(self.groups))
        kin = np.repeat(of_groups[:, None], self.classes, 1)
        kin[:, list(self.closed)] = -1
        return kin.ravel()

    def pooling(self, cell: np.ndarray, fewest: int, borrow: bool = False) -> Pooling:
        """For these rows, each in that `cell`."""
        counts = np.bincount(cell, minlength=self.size)
        return pooling(counts, self.kin(fewest), fewest, borrow=borrow)

    def places(self) -> list[str]:
        """Each cell as a message has it, after the word "rows"."""
        groups, classes = [""], [""]
        if self.known is not None:
            names = json.loads(np.asarray(self.known.names).tobytes())
            groups = [f" in group {name!r}" for name in names]
        if self.classes > 1:
            classes = [f" predicted as class {k}" for k in range(self.classes)]
        return [group + k for group in groups for k in classes]

    def listed(self, chosen: np.ndarray, counts: np.ndarray, what: str) -> str:
        """The `chosen` cells with their `counts`, as a message has them."""
        places = self.places()
        named = [f"{places[k]} ({counts[k]} {what})" for k in np.flatnonzero(chosen)]
        return abridged(named, ",")
