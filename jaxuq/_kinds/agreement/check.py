"""The one check on labels, for every kind of output.

Labels are amiss if some simple rearrangement of them fits the answers far better: one
position along, in another order of classes or columns, with the other sign, or in other
units. Each kind proposes those that it has, and all are judged alike. Failing that,
they are amiss if the model does no better than chance on them.
"""

import abc
import dataclasses
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import special

from jaxuq._core import checks
from jaxuq._kinds.agreement.chance import LEVEL, Shuffled

MOST_CONFUSED = 5 / 7  # Under a weak model, gains may be this share of all changes.
_MOST_LISTED = 10


class Rearrangement(NamedTuple):
    """A guess at what is amiss with the labels.

    Attributes:
      losses: Each row's, once that is put right.
      message: Names the cause and the fix.
      judges: A mask of the rows that can confirm it, since they did not suggest it.
        None if a test of its own has confirmed it.
    """

    losses: np.ndarray
    message: str
    judges: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Pairs(abc.ABC):
    """Labels and a model's answers, in one form and in the order of their rows."""

    labels: np.ndarray
    answers: np.ndarray

    noun: ClassVar[str] = "labels"

    @abc.abstractmethod
    def losses(self, labels: np.ndarray) -> np.ndarray:
        """How badly the answers fit these `labels`, `[n]`."""

    @abc.abstractmethod
    def rearrangements(self, half: np.ndarray) -> Iterator[Rearrangement]:
        """Those of this kind. Only the rows in the mask `half` may suggest them."""

    @abc.abstractmethod
    def shuffled(self) -> Shuffled | None:
        """The rows on which the model does no better than chance, if any."""

    def take_turns(self) -> bool:
        """Whether labels come in a fixed cycle, so a shift is only another order."""
        return False


def other_order(noun: str, moves: dict[int, int]) -> str:
    """The sentence that names these `moves`, from a label to its column."""
    listed = [f"{noun} {k} is column {j}" for k, j in moves.items()]
    rest = ", and so on" * (len(moves) > _MOST_LISTED)
    return (
        f"The {noun}s seem to be in another order than the columns of `logits`: "
        f"{', '.join(listed[:_MOST_LISTED])}{rest}."
    )


def in_cycles(moves: dict[int, int]) -> dict[int, int]:
    """The `moves` that only exchange places among themselves."""
    while not moves.keys() >= {*moves.values()}:
        moves = {k: j for k, j in moves.items() if j in moves}
    return moves


def fits_far_better(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether the rows' gains are significantly over `MOST_CONFUSED` of their changes.

    For losses of 0 or 1 it is a binomial test. Other changes are counted in units of
    `Σ d² / Σ |d|`, so that a few large ones count as few.
    """
    gains = before.astype(np.float64) - after
    if not (gains > 0).any():
        return False
    gains *= np.abs(gains).sum() / np.square(gains).sum()
    gained, lost = gains.clip(0).sum(), -gains.clip(max=0).sum()
    return bool(special.betainc(gained, lost + 1, MOST_CONFUSED) < LEVEL)


def _shifts(
    pairs: Pairs, losses: np.ndarray, is_chance: bool
) -> Iterator[Rearrangement]:
    """Those that fit far better than shuffled labels, and add most of the skill.

    A forecast may repeat the last label. So that counts only for a model at chance.
    """
    chance = pairs.losses(np.random.default_rng(0).permutation(pairs.labels))
    causes = {
        1: (
            "next position's far better than its own. Hugging Face's models shift "
            "their labels themselves, and jaxuq does not. Pass the rows [:, :-1] with "
            f"the {pairs.noun} [:, 1:]."
        ),
        -1: (
            "previous position's far better than its own. They may have been shifted "
            "twice. Give each position what its own output predicts."
        ),
    }
    for step in (1, -1) if is_chance else (1,):
        moved = pairs.losses(np.roll(pairs.labels, -step, 0))
        skill, own_skill = (chance.mean() - x.mean() for x in (moved, losses))
        if skill > 2 * own_skill and fits_far_better(chance, moved):
            fault = f"The {pairs.noun} seem one position off: each answer fits the"
            yield Rearrangement(
                moved, f"{fault} {causes[step]}", np.ones(len(moved), bool)
            )


def check(pairs: Pairs) -> None:
    """Warns if the labels seem not to belong with the answers."""
    if not (count := len(pairs.labels)):
        return
    losses, shuffled = pairs.losses(pairs.labels), pairs.shuffled()

    def confirmed(guesses: Iterator[Rearrangement]) -> list[Rearrangement]:
        return [
            x
            for x in guesses
            if x.judges is None or fits_far_better(losses[x.judges], x.losses[x.judges])
        ]

    # A shift comes first: where each token suggests the next, a permutation fits too.
    is_chance = shuffled is not None and shuffled.is_whole
    found = [] if pairs.take_turns() else confirmed(_shifts(pairs, losses, is_chance))
    half = np.random.default_rng(count).random(count) < 0.5
    if found := found or confirmed(pairs.rearrangements(half)):
        checks.warn(min(found, key=lambda x: x.losses.sum()).message)
    elif shuffled:
        start, end, evidence = shuffled
        where = f", from {start:.0%} to {end:.0%} of the way through the rows"
        checks.warn(
            f"The model does no better than chance on these {pairs.noun}"
            f"{where * (not is_chance)}: {evidence}. They may be in another row order "
            "than the activations, as after a second pass over a loader that shuffles. "
            "Collect both in one pass."
        )
