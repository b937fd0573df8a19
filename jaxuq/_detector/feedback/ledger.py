"""Which labels have been counted, so that none counts twice."""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector.feedback.memory import appended

_ENTRIES, _BLOCK = 8192, 32
MOST_LABELS = _ENTRIES * _BLOCK // 2  # Of one review


@saved_as("feedback.Ledger")
class Ledger(NamedTuple):
    """The latest entries, each for 32 labels of one review."""

    keys: Array  # [entries]
    counted: Array  # [entries], a bit for each label


def empty() -> Ledger:
    return Ledger(*np.zeros((2, _ENTRIES), np.uint32))


def keys(review: int, count: int) -> np.ndarray:
    """Distinct keys for so many parts of the review with this id. None is 0."""
    found = np.arange(count, dtype=np.uint32) * np.uint32(0x9E3779B1)
    return np.maximum(found + np.uint32(review), 1)


def entered(
    ledger: Ledger, review: int, given: np.ndarray
) -> tuple[Ledger, np.ndarray, bool]:
    """The ledger with the labels that are `given`, a mask of any shape.

    It also gives which of those are new, and whether the review itself is.
    """
    bits = np.pad(given.ravel(), (0, -given.size % _BLOCK))
    counted = np.packbits(bits).view(np.uint32)
    own, before = keys(review, len(counted)), np.zeros_like(counted)
    _, slots, again = np.intersect1d(ledger.keys, own, return_indices=True)
    before[again] = ledger.counted[slots]
    new = np.unpackbits((counted & ~before).view(np.uint8))[: given.size]
    after, fresh = np.array(ledger.counted), np.delete(np.arange(len(own)), again)
    after[slots] |= counted[again]
    found = Ledger(appended(ledger.keys, own[fresh]), appended(after, counted[fresh]))
    return found, new.reshape(given.shape).astype(bool), not len(again)
