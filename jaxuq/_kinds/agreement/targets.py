"""A regressor's targets beside its predictions."""

import functools
import math
from collections.abc import Iterator

import numpy as np
from scipy import stats

from jaxuq._kinds.agreement.chance import Shuffled, Skill, at_chance, same_spread
from jaxuq._kinds.agreement.check import Rearrangement, check
from jaxuq._kinds.agreement.columns import Columns

_MOST_OUTPUTS = 512  # That are tested
_FEWEST_FOR_UNITS = 16
# In deviations. A change of regime can bias a model by several, but hardly by fifteen.
_BIASED, _FAR_ORIGIN = 3, 15
_FAR_SCALE = 3  # As a factor
_LEAST_GAIN = 1.2  # By which other units must divide the squared error.
_AGREEING_SIZES = 3  # Standard errors of a correlation


def check_targets(targets: np.ndarray, predictions: np.ndarray) -> None:
    """Warns if a regressor's targets, `[rows, outputs]`, do not match its outputs."""
    check(
        _Targets(
            *(x[:, :_MOST_OUTPUTS].astype(np.float64) for x in (targets, predictions))
        )
    )


class _Targets(Columns):
    noun = "targets"
    flip_advice = "Negate either the targets or the predictions."

    @functools.cached_property
    def units(self) -> np.ndarray:
        spreads = self.answers.std(0)
        return np.where(spreads > 0, spreads, np.inf)

    def flipped(self, labels: np.ndarray, answers: np.ndarray) -> np.ndarray:
        return answers.mean(0) + np.nanmean(labels, 0) - labels

    def rearrangements(self, half: np.ndarray) -> Iterator[Rearrangement]:
        yield from super().rearrangements(half)
        known = ~np.isnan(self.labels)
        for k in np.flatnonzero(known.sum(0) >= _FEWEST_FOR_UNITS):
            rows = known[:, k]
            if found := _other_units(self.labels[rows, k], self.answers[rows, k]):
                converted = self.answers.copy()
                converted[rows, k], sizes = found
                message = (
                    f"The targets of output {k} are about {sizes}, so they seem to be "
                    "in other units. Undo any standardisation of the predictions, or "
                    "apply it to the targets too. If instead the data have changed "
                    "this much, train the model again, or follow it with jaxuq.update."
                )
                # Two numbers, from all rows, are too few to fit them by luck.
                yield Rearrangement(self.losses(self.labels, converted), message, rows)
                return

    def shuffled(self) -> Shuffled | None:
        known = ~np.isnan(self.labels)
        rows = known[:, known.sum(0).argmax()]  # Those of the output with fewest gaps
        whole = np.ix_(rows, known[rows].all(0))
        return (
            _shuffled(self.labels[whole], self.answers[whole]) if rows.any() else None
        )


def _other_units(y: np.ndarray, f: np.ndarray) -> tuple[np.ndarray, str] | None:
    """The predictions `f` in the units of `y`, and both sizes, if those seem to differ.

    A biased or timid model is not meant. The origin must be very far off, or the scale
    off by a large factor which itself mends the fit, or which undoes a standardisation.
    """
    low, centres, high = np.quantile([y, f], [0.16, 0.5, 0.84], axis=1)
    spreads = (high - low) / 2  # Standard deviations, whatever the tails.
    if not spreads.all():
        return None
    offset, scale = np.ptp(centres) / spreads.max(), spreads[0] / spreads[1]
    moved, rescaled = (centres[0] + x * (f - centres[1]) for x in (1, scale))
    mends = np.median(np.abs(y - moved)) > 2 * np.median(np.abs(y - rescaled))
    # The mean of skewed targets is far from their bulk, but has the least squares.
    mends &= np.square(y - f).mean() > _LEAST_GAIN * np.square(y - rescaled).mean()
    is_standard = np.any((np.abs(centres) < 0.5) & (spreads > 0.3) & (spreads < 1.3))
    is_scaled = not 1 / _FAR_SCALE < scale < _FAR_SCALE
    # A weak model's predictions vary less than the targets, in the same units.
    is_steep = scale < 1 or scale * np.corrcoef(y, f)[0, 1] > _FAR_SCALE
    is_undone = is_standard and is_steep and offset > _BIASED
    if offset > _FAR_ORIGIN or (is_scaled and (mends or is_undone)):
        return rescaled, (
            f"{centres[0]:.4g} ± {spreads[0]:.3g}, but its predictions are "
            f"{centres[1]:.4g} ± {spreads[1]:.3g}"
        )
    return None


def _shuffled(targets: np.ndarray, predictions: np.ndarray) -> Shuffled | None:
    """`Pairs.shuffled`, for targets with no gap."""
    ranks = stats.rankdata(np.stack([targets, predictions]), axis=1)
    varies = np.ptp(ranks, axis=1).all(0)
    ranks = ranks[..., varies]
    if not (outputs := ranks.shape[-1]):
        return None
    y, f = stats.zscore(ranks, axis=1)
    best = np.mean(y * f, axis=0).argmax()  # One output that agrees shows the order.
    y, f = y[:, best], f[:, best]
    # Targets that are mostly zero, as rainfall is, can agree in size and not in rank.
    values = [x[:, varies][:, best] for x in (targets, predictions)]
    sizes_agree = np.corrcoef(values)[0, 1] * math.sqrt(len(y)) > _AGREEING_SIZES

    def skill(rows: np.ndarray) -> Skill | None:
        if not (np.ptp(y[rows]) and np.ptp(f[rows])):
            return None
        noise = 1 / math.sqrt(len(rows) - 1)
        luck = math.sqrt(2 * math.log(outputs)) * noise  # Of the best of several
        return Skill(np.corrcoef(y[rows], f[rows])[0, 1] - luck, noise, math.inf)

    def is_typical(rows: np.ndarray) -> bool:
        return all(same_spread(x[rows], np.delete(x, rows)) for x in (y, f))

    rows = at_chance(skill, is_typical, np.square(y - f))
    if rows is None or (sizes_agree and len(rows) == len(y)):
        return None
    found = np.corrcoef(y[rows], f[rows])[0, 1]
    evidence = f"their rank correlation with its predictions is {found:.2f}"
    return Shuffled.of(rows, len(y), evidence)
