"""What labels with a column for each output share: those may be moved, or flipped."""

import abc
import functools
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from jaxuq._core.checks import abridged
from jaxuq._kinds.agreement.check import Pairs, Rearrangement, in_cycles, other_order

_LEAST_CORRELATION = 0.3  # Of a label with the output that it is taken to belong to
_LEAST_GAIN = 0.3  # Over its own output's, unless the moves form a cycle


def standardised(x: np.ndarray) -> np.ndarray:
    """Each column with a mean of 0 and a variance of 1, and with 0 for NaN."""
    masked = np.ma.masked_invalid(x)
    centred = (masked - masked.mean(0)).filled(0)
    spread = np.sqrt(np.square(centred).sum(0) / masked.count(0).clip(1))
    return centred / np.where(spread > 0, spread, 1)


class Columns(Pairs):
    """Labels and answers are `[n, columns]`, and a label is NaN in a gap."""

    flip_advice: ClassVar[str]

    @abc.abstractmethod
    def flipped(self, labels: np.ndarray, answers: np.ndarray) -> np.ndarray:
        """Some columns of labels, turned about so as to suit these of the answers."""

    @functools.cached_property
    def units(self) -> np.ndarray:
        """What puts each column's errors on one footing."""
        return np.ones(self.answers.shape[1])

    def losses(
        self, labels: np.ndarray, answers: np.ndarray | None = None
    ) -> np.ndarray:
        """Where other `labels` have a gap that ours lack, it has its column's mean."""
        errors = np.abs(labels - (self.answers if answers is None else answers))
        means = np.ma.masked_invalid(errors).mean(0).filled(0)
        errors = np.where(np.isnan(errors), means, errors)
        return np.sum(errors / self.units, 1, where=~np.isnan(self.labels))

    def correlations(self, rows: np.ndarray) -> np.ndarray:
        """Of each column of labels with each of the answers, in these `rows`."""
        y, f = (standardised(x[rows]) for x in (self.labels, self.answers))
        return y.T @ f / np.sum(~np.isnan(self.labels[rows]), 0).clip(1)[:, None]

    def rearrangements(self, half: np.ndarray) -> Iterator[Rearrangement]:
        if not half.any():
            return
        found, noun = self.correlations(half), self.noun.removesuffix("s")
        if moves := _moves(found):
            moved = self.labels.copy()
            moved[:, list(moves.values())] = self.labels[:, list(moves)]
            message = f"{other_order(noun, moves)} Use the model's order."
            yield Rearrangement(self.losses(moved), message, ~half)
        if len(against := np.flatnonzero(found.diagonal() < -_LEAST_CORRELATION)):
            flipped = self.labels.copy()
            pair = (x[:, against] for x in (self.labels, self.answers))
            flipped[:, against] = self.flipped(*pair)
            message = (
                f"The {self.noun} of output {abridged([*map(str, against)])} fall as "
                f"the model's answers rise, so they seem to have the other sign. "
                f"{self.flip_advice}"
            )
            yield Rearrangement(self.losses(flipped), message, ~half)


def _moves(correlations: np.ndarray) -> dict[int, int]:
    """For each label that is paired best with another output, that output."""
    own, best = np.arange(len(correlations)), correlations.argmax(1)
    found = correlations[own, best]
    mutual = (correlations.argmax(0)[best] == own) & (found > _LEAST_CORRELATION)
    moves = {int(k): int(best[k]) for k in np.flatnonzero(mutual & (best != own))}
    gains, cycles = found - correlations.diagonal(), in_cycles(moves)
    return {k: j for k, j in moves.items() if k in cycles or gains[k] > _LEAST_GAIN}
