"""Rows that wait for their later targets, since `joint` can count only a whole row."""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector.feedback.memory import appended

_ROWS = 4096


@saved_as("tracking.Waiting")
class Waiting(NamedTuple):
    """The newest row is last. An empty place has the key 0."""

    keys: Array  # [rows]
    counts: Array  # [rows], of the targets that have come
    worst: Array  # [rows, 2], their largest scaled error below the centre, and above


def empty(outputs: int) -> Waiting:
    """With one output no row waits, so it has a single place."""
    keys = np.zeros(_ROWS if outputs > 1 else 1, np.uint32)
    return Waiting(keys, keys.astype(np.int32), np.zeros((len(keys), 2), np.float32))


def entered(
    waiting: Waiting, keys: np.ndarray, errors: np.ndarray
) -> tuple[Waiting, np.ndarray, np.ndarray]:
    """With some rows' new `errors`, from `levels.by_side`, which are NaN in a gap.

    It also gives the `worst` of each row that is now whole, or NaN for any other, and
    which rows had no target before.
    """
    counts, worst = np.sum(~np.isnan(errors[..., 0]), 1), np.fmax.reduce(errors, 1)
    _, places, again = np.intersect1d(waiting.keys, keys, return_indices=True)
    counts[again] += waiting.counts[places]
    worst[again] = np.fmax(worst[again], waiting.worst[places])
    is_whole = counts == errors.shape[1]

    def with_rows(before: Array, rows: np.ndarray) -> np.ndarray:
        emptied = np.zeros_like(before[places])
        others = np.concatenate([emptied, np.delete(before, places, 0)])
        return appended(others, rows[~is_whole].astype(before.dtype))

    waiting = Waiting(*map(with_rows, waiting, (keys, counts, worst)))
    is_first = ~np.isin(np.arange(len(keys)), again)
    return waiting, np.where(is_whole[:, None], worst, np.nan), is_first
