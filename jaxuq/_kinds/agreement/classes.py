"""A classifier's labels beside its predictions."""

import math
from collections.abc import Iterator

import numpy as np
from scipy import special, stats

from jaxuq._kinds.agreement.chance import LEVEL, Shuffled, Skill, at_chance, same_mix
from jaxuq._kinds.agreement.check import (
    MOST_CONFUSED,
    Pairs,
    Rearrangement,
    check,
    in_cycles,
    other_order,
)

_RARER = 4  # A class with this many times fewer rows than another is rare beside it.


def check_label_order(labels: np.ndarray, predicted: np.ndarray) -> None:
    """Warns if the labels seem to be in another order of classes, or of rows."""
    check(_Classes(labels, predicted))


class _Classes(Pairs):
    @property
    def classes(self) -> int:
        return int(max(self.labels.max(), self.answers.max())) + 1

    def losses(self, labels: np.ndarray) -> np.ndarray:
        return labels != self.answers

    def take_turns(self) -> bool:
        steps = self.labels[:-1].astype(np.int64) * self.classes + self.labels[1:]
        return len(np.unique(steps)) <= len(np.unique(self.labels))

    def rearrangements(self, half: np.ndarray) -> Iterator[Rearrangement]:
        labels, predicted, classes = self.labels, self.answers, self.classes
        right = np.mean(labels == predicted)
        for moves, judges in (
            (_permutation(labels[half], predicted[half], classes), ~half),
            (_swap(labels, predicted, classes), None),
        ):
            if moves:
                columns = np.arange(classes)
                columns[list(moves)] = list(moves.values())
                losses = self.losses(columns[labels])
                message = (
                    f"{other_order('label', moves)} With that permutation the model is "
                    f"{1 - losses.mean():.0%} right, not {right:.0%}. "
                    "Number the classes as the model does."
                )
                yield Rearrangement(losses, message, judges)

    def shuffled(self) -> Shuffled | None:
        labels, predicted, classes = self.labels, self.answers, self.classes
        right = labels == predicted

        def shares(rows: np.ndarray) -> list[np.ndarray]:
            counts = (
                np.bincount(x[rows], minlength=classes) for x in (labels, predicted)
            )
            return [x / len(rows) for x in counts]

        def skill(rows: np.ndarray) -> Skill | None:
            p, q = shares(rows)
            chance = p @ q
            if (room := np.minimum(p, q).sum() - chance) * len(rows) < 1:
                return None
            variance = chance + chance**2 - (p * q) @ (p + q)  # Fleiss et al., 1969
            noise = math.sqrt(max(variance, 0) / len(rows)) / room
            return Skill(
                (right[rows].mean() - chance) / room, noise, room * len(rows) / 2
            )

        def is_typical(rows: np.ndarray) -> bool:
            return all(
                same_mix(x[rows], np.delete(x, rows)) for x in (labels, predicted)
            )

        if (rows := at_chance(skill, is_typical, ~right)) is None:
            return None
        p, q = shares(rows)
        evidence = (
            f"it is {right[rows].mean():.1%} right, and would be {p @ q:.1%} right on "
            "shuffled ones"
        )
        return Shuffled.of(rows, len(labels), evidence)


def _permutation(
    labels: np.ndarray, predicted: np.ndarray, classes: int
) -> dict[int, int]:
    """For each label that is most taken for another column, that column."""
    pairs = labels.astype(np.int64) * classes + predicted
    pairs, counts = np.unique(pairs, return_counts=True)
    sizes = np.bincount(labels)
    shares = counts / (sizes[pairs // classes] + 4)  # Less for a class of few rows.
    true, taken = np.divmod(pairs[np.argsort(-shares, kind="stable")], classes)
    mutual = np.intersect1d(np.unique(true, True)[1], np.unique(taken, True)[1])
    found = sorted(zip(true[mutual].tolist(), taken[mutual].tolist(), strict=True))
    moves = {k: j for k, j in found if k != j}
    # A hard class may always be taken for another. So few moves must form cycles.
    return in_cycles(moves) if 2 * len(moves) <= np.count_nonzero(sizes) else moves


def _swap(labels: np.ndarray, predicted: np.ndarray, classes: int) -> dict[int, int]:
    """The columns of a pair of labels that is clearly swapped, if one is.

    It finds what `_permutation` cannot: a swap with a rare class that the model often
    misses. Swapping must mend over twice as many answers as it spoils. And one of two
    things must hold, of which neither does for a model that merely misses a class:

    - Each of the two answers makes the other label likelier, by Fisher's exact test.
    - The model gives most of a common class to a rare one.
    """
    codes = labels.astype(np.int64) * classes + predicted
    codes, counts = np.unique(codes, return_counts=True)

    def count(label: np.ndarray, column: np.ndarray) -> np.ndarray:
        place = codes.searchsorted(label * classes + column).clip(max=len(codes) - 1)
        return np.where(codes[place] == label * classes + column, counts[place], 0)

    a, b = np.divmod(codes, classes)
    table = np.stack([a, b, count(a, a), counts, count(b, a), count(b, b)])
    a, b, aa, ab, ba, bb = table[:, table[3] + table[4] > 2 * (table[2] + table[5])]
    sizes = np.bincount(labels, minlength=classes)
    present = np.count_nonzero(sizes)
    crossed = stats.hypergeom.cdf(aa, aa + ab + ba + bb, aa + ab, aa + ba)
    given_away = special.bdtrc(ab - 1, sizes[a], MOST_CONFUSED)
    is_rare = (sizes[b] > 0) & (_RARER * sizes[b] <= sizes[a])
    p = np.fmin(crossed, np.where(is_rare, given_away, 1))
    if p.min(initial=1) * present**2 < LEVEL:  # With Bonferroni's correction
        first, second = sorted(int(x[p.argmin()]) for x in (a, b))
        return {first: second, second: first}
    return {}
