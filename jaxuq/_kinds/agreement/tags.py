"""A multi-label model's labels beside its answers."""

import math

import numpy as np

from jaxuq._kinds.agreement.chance import Shuffled, Skill, at_chance, same_spread
from jaxuq._kinds.agreement.check import check
from jaxuq._kinds.agreement.columns import Columns


def check_tags(true: np.ndarray, given: np.ndarray) -> None:
    """Warns if the booleans `true`, `[rows, labels]`, do not match those `given`."""
    check(_Tags(true.astype(np.float32), given.astype(np.float32)))


class _Tags(Columns):
    flip_advice = "Give 1 where a row has the label, and 0 where it does not."

    def flipped(self, labels: np.ndarray, answers: np.ndarray) -> np.ndarray:
        return 1 - labels

    def shuffled(self) -> Shuffled | None:
        true, given = self.labels, self.answers
        shared = (true * given).sum(1)

        def skill(rows: np.ndarray) -> Skill | None:
            p, q = true[rows].mean(0), given[rows].mean(0)
            if (room := np.minimum(p, q).sum() - p @ q) * len(rows) < 1:
                return None
            noise = math.sqrt((p * (1 - p)) @ (q * (1 - q)) / len(rows)) / room
            return Skill(
                (shared[rows].mean() - p @ q) / room, noise, room * len(rows) / 2
            )

        def is_typical(rows: np.ndarray) -> bool:
            counts = true.sum(1), given.sum(1)
            return all(same_spread(x[rows], np.delete(x, rows)) for x in counts)

        if (rows := at_chance(skill, is_typical, self.losses(true))) is None:
            return None
        p, q = true[rows].mean(0), given[rows].mean(0)
        evidence = (
            f"it finds {shared[rows].mean() / p.sum():.1%} of them, and would find "
            f"{p @ q / p.sum():.1%} of shuffled ones"
        )
        return Shuffled.of(rows, len(true), evidence)
