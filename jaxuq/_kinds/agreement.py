"""Whether labels belong with a model's predictions: by class, and row for row."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from jaxuq._core import checks

_LEVEL = 0.01  # Of each test
_MOST_CONFUSED = 5 / 7  # A weak model may give this share of a class to one rival.
_RARER = 4  # A class with this many times fewer rows than another is rare beside it.
_MODEST_SKILL = 0.25  # Rows must rule out this much before they are called shuffled.
_SHORTEST_STRETCH = 64  # In rows
_STRETCH_ERRORS = 5.0  # Standard errors, which allow for picking the worst stretch
_ATYPICAL = 1e-4  # The p-value at which a stretch is unlike the other rows
_ROW_ORDER = (
    "They may be in another row order than the activations, as after a second pass "
    "over a loader that shuffles. Collect both in one pass."
)
_FEWEST_FOR_UNITS = 16
_FAR_ORIGIN, _FAR_SCALE = 3, 3  # In deviations, and as a factor.
_LEAST_GAIN = 1.2  # By which other units must divide the squared error.
_AGREEING_SIZES = 3  # Standard errors of a correlation


class Skill(NamedTuple):
    """Agreement on a scale from 0, for rows in random order, to 1, for the best order.

    Attributes:
      value: Cohen's kappa over its largest possible value, or Spearman's correlation.
      noise: Its standard deviation over random orders.
      trials: How many independent answers a skill between 0 and 1 would rest on.
    """

    value: float
    noise: float
    trials: float

    def is_chance(self, rather_than: float, standard_errors: float) -> bool:
        """Whether chance explains it, and a true skill of `rather_than` does not."""
        spread = math.sqrt(
            self.noise**2 + rather_than * (1 - rather_than) / self.trials
        )
        return (
            self.value < -special.ndtri(_LEVEL) * self.noise
            and self.value < rather_than - standard_errors * spread
        )


def check_label_order(labels: np.ndarray, predicted: np.ndarray) -> None:
    """Warns if the labels seem to be in another order of classes, or of rows."""
    if not len(labels):
        return
    classes = int(max(labels.max(), predicted.max())) + 1
    columns = _permutation(labels, predicted, classes)
    if (columns == np.arange(classes)).all():
        columns = _swap(labels, predicted, classes)
    right = predicted == labels
    if len(moved := np.flatnonzero(columns != np.arange(classes))):
        listed = [f"label {k} is column {columns[k]}" for k in moved[:10]]
        checks.warn(
            "The labels seem to be in another order than the columns of `logits`: "
            f"{', '.join(listed)}{', and so on' * (len(moved) > 10)}. With that "
            f"permutation the model is {np.mean(predicted == columns[labels]):.0%} "
            f"right, not {right.mean():.0%}. Number the classes as the model does."
        )
        return

    def shares(rows: np.ndarray) -> list[np.ndarray]:
        counts = (np.bincount(x[rows], minlength=classes) for x in (labels, predicted))
        return [x / len(rows) for x in counts]

    def skill(rows: np.ndarray) -> Skill | None:
        p, q = shares(rows)
        chance = p @ q
        if (room := np.minimum(p, q).sum() - chance) * len(rows) < 1:
            return None
        variance = chance + chance**2 - (p * q) @ (p + q)  # Fleiss et al., 1969
        noise = math.sqrt(max(variance, 0) / len(rows)) / room
        return Skill((right[rows].mean() - chance) / room, noise, room * len(rows) / 2)

    def is_typical(rows: np.ndarray) -> bool:
        return all(_same_mix(x[rows], np.delete(x, rows)) for x in (labels, predicted))

    if (rows := _at_chance(skill, is_typical, ~right)) is not None:
        p, q = shares(rows)
        checks.warn(
            "The model does no better than chance on these labels"
            f"{_where(rows, len(labels))}: it is {right[rows].mean():.1%} right, and "
            f"would be {p @ q:.1%} right on shuffled ones. {_ROW_ORDER}"
        )


def check_targets(targets: np.ndarray, predictions: np.ndarray) -> None:
    """Warns if a regressor's targets, `[rows, outputs]`, do not match its outputs."""
    _check_units(targets, predictions)
    known = ~np.isnan(targets)
    rows = known[:, known.sum(0).argmax()]  # Those of the output with the fewest gaps
    whole = np.ix_(rows, known[rows].all(0))
    check_target_order(targets[whole], predictions[whole])


def _check_units(targets: np.ndarray, predictions: np.ndarray) -> None:
    """Warns if a change of origin and scale would remove nearly all of the error.

    A biased or timid model is not meant: the origin must be off by several of the
    targets' deviations, or the scale by a large factor.
    """
    both, known = np.stack([targets, predictions], dtype=np.float64), ~np.isnan(targets)
    for k in np.flatnonzero(known.sum(0) >= _FEWEST_FOR_UNITS):
        y, f = pair = both[:, known[:, k], k]
        low, centres, high = np.quantile(pair, [0.16, 0.5, 0.84], axis=1)
        spreads = (high - low) / 2  # Standard deviations, whatever the tails.
        if not spreads.all():
            continue
        offset, scale = np.ptp(centres), spreads[0] / spreads[1]
        rescaled = centres[0] + scale * (f - centres[1])
        gain = np.median(np.abs(y - f)) > 2 * np.median(np.abs(y - rescaled))
        # The mean of skewed targets is far from their bulk, but has the least squares.
        gain &= np.square(y - f).mean() > _LEAST_GAIN * np.square(y - rescaled).mean()
        if offset > _FAR_ORIGIN * spreads.max() or (
            gain and not 1 / _FAR_SCALE < scale < _FAR_SCALE
        ):
            checks.warn(
                f"The targets of output {k} are about {centres[0]:.4g} ± "
                f"{spreads[0]:.3g}, but its predictions are {centres[1]:.4g} ± "
                f"{spreads[1]:.3g}, so they seem to be in other units. Undo any "
                "standardisation of the predictions, or apply it to the targets too."
            )
            return


def check_target_order(targets: np.ndarray, predictions: np.ndarray) -> None:
    """Warns if a regressor's targets, `[rows, outputs]`, seem in another row order."""
    if not len(targets):
        return
    ranks = stats.rankdata(np.stack([targets, predictions]), axis=1)
    varies = np.ptp(ranks, axis=1).all(0)
    ranks = ranks[..., varies]
    if not (outputs := ranks.shape[-1]):
        return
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
        return all(_same_spread(x[rows], np.delete(x, rows)) for x in (y, f))

    rows = _at_chance(skill, is_typical, np.square(y - f))
    if rows is not None and not (sizes_agree and len(rows) == len(y)):
        checks.warn(
            "The model does no better than chance on these targets"
            f"{_where(rows, len(y))}: their rank correlation with its predictions is "
            f"{np.corrcoef(y[rows], f[rows])[0, 1]:.2f}. {_ROW_ORDER}"
        )


def _at_chance(
    skill: Callable[[np.ndarray], Skill | None],
    is_typical: Callable[[np.ndarray], bool],
    losses: np.ndarray,
) -> np.ndarray | None:
    """The rows that seem shuffled, if any do: all of them, or a stretch.

    A stretch must fall far below the other rows. Its labels and its predictions must
    also each be typical, as they are after a shuffle, and are not in sorted rows or in
    a run of junk that gets one answer.
    """
    every = np.arange(len(losses))
    if (whole := skill(every)) is None:
        return None
    if whole.is_chance(_MODEST_SKILL, -special.ndtri(_LEVEL)):
        return every
    for rows in _worst_stretches(losses):
        inside, outside = skill(rows), skill(np.delete(every, rows))
        if not inside or not outside or outside.value < 2 * _MODEST_SKILL:
            continue
        if inside.is_chance(outside.value / 2, _STRETCH_ERRORS) and is_typical(rows):
            return rows
    return None


def _same_mix(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two samples of classes pass a chi-squared test."""
    classes = max(a.max(), b.max()) + 1
    table = np.stack([np.bincount(x, minlength=classes) for x in (a, b)])
    return stats.chi2_contingency(table[:, table.any(0)]).pvalue > _ATYPICAL


def _same_spread(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two samples of numbers pass a Kolmogorov-Smirnov test."""
    return stats.ks_2samp(a, b, method="asymp").pvalue > _ATYPICAL


def _worst_stretches(losses: np.ndarray) -> Iterator[np.ndarray]:
    """The consecutive rows with the most loss: half of all, a quarter, and so on."""
    total, length = np.r_[0, np.cumsum(losses)], len(losses)
    while (length := length // 2) >= _SHORTEST_STRETCH:
        start = np.argmax(total[length:] - total[:-length])
        yield np.arange(start, start + length)


def _where(rows: np.ndarray, count: int) -> str:
    if len(rows) == count:
        return ""
    start, end = rows[0] / count, (rows[-1] + 1) / count
    return f", from {start:.0%} to {end:.0%} of the way through the rows"


def _permutation(labels: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """The column that each label seems to stand for.

    Half of the rows propose it, by matching each label with the column that it is most
    taken for. A binomial test on the other half must confirm it.
    """
    half = np.random.default_rng([classes, len(labels)]).random(len(labels)) < 0.5
    pairs = labels[half].astype(np.int64) * classes + predicted[half]
    pairs, counts = np.unique(pairs, return_counts=True)
    sizes = np.bincount(labels[half])
    shares = counts / (sizes[pairs // classes] + 4)  # Less for a class of few rows.
    true, taken = np.divmod(pairs[np.argsort(-shares, kind="stable")], classes)
    mutual = np.intersect1d(np.unique(true, True)[1], np.unique(taken, True)[1])
    moves = {k: j for k, j in zip(true[mutual], taken[mutual], strict=True) if k != j}
    # A hard class may always be taken for another. So few moves must form cycles.
    is_few = 2 * len(moves) <= np.count_nonzero(sizes)
    while is_few and not moves.keys() >= {*moves.values()}:
        moves = {k: j for k, j in moves.items() if j in moves}
    columns = np.arange(classes)
    columns[list(moves)] = list(moves.values())
    before, after = (predicted == x for x in (labels, columns[labels]))
    gained, lost = np.sum(after & ~before & ~half), np.sum(before & ~after & ~half)
    if gained and special.bdtrc(gained - 1, gained + lost, _MOST_CONFUSED) < _LEVEL:
        return columns
    return np.arange(classes)


def _swap(labels: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """The column of each label, with the pair of classes swapped that clearly is.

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
    given_away = special.bdtrc(ab - 1, sizes[a], _MOST_CONFUSED)
    is_rare = (sizes[b] > 0) & (_RARER * sizes[b] <= sizes[a])
    p = np.fmin(crossed, np.where(is_rare, given_away, 1))
    columns = np.arange(classes)
    if p.min(initial=1) * present**2 < _LEVEL:  # With Bonferroni's correction
        pair = np.array([a[p.argmin()], b[p.argmin()]])
        columns[pair] = pair[::-1]
    return columns


_LEAST_CORRELATION, _LEAST_GAIN_OF_COLUMN, _FEWEST_SHARED = 0.5, 0.3, 10


def check_tags(true: np.ndarray, given: np.ndarray) -> None:
    """Warns if a multi-label model's labels do not match its answers."""
    if fault := _other_order(true, given):
        checks.warn(fault)


def _other_order(true: np.ndarray, given: np.ndarray) -> str:
    """What is amiss if the labels seem in another order of columns, or of rows."""
    rows, p, q = len(true), true.mean(0), given.mean(0)
    shared = true.T.astype(np.float32) @ given.astype(np.float32)
    spreads = np.sqrt(np.outer(p * (1 - p), q * (1 - q)))
    correlations = (shared / rows - np.outer(p, q)) / np.maximum(spreads, 1e-12)
    own, best = np.arange(len(p)), correlations.argmax(1)
    least = np.maximum(
        correlations.diagonal() + _LEAST_GAIN_OF_COLUMN, _LEAST_CORRELATION
    )
    moved = (correlations.argmax(0)[best] == own) & (correlations[own, best] > least)
    if len(moved := np.flatnonzero(moved & (shared[own, best] >= _FEWEST_SHARED))):
        listed = ", ".join(f"label {k} is column {best[k]}" for k in moved[:10])
        return (
            "The labels seem to be in another order than the columns of `logits`: "
            f"{listed}{', and so on' * (len(moved) > 10)}. Use the model's order."
        )
    if (room := np.minimum(p, q).sum() - p @ q) * rows < 1:
        return ""
    noise = math.sqrt(np.square(spreads.diagonal()).sum() / rows) / room
    skill = Skill((shared.trace() / rows - p @ q) / room, noise, room * rows / 2)
    if not skill.is_chance(_MODEST_SKILL, 2.33):
        return ""
    return (
        "The model does no better than chance on these labels: it finds "
        f"{shared.trace() / true.sum():.1%} of them, and would find "
        f"{p @ q / p.sum():.1%} of shuffled ones. They may be in another row order "
        "than the activations. Collect both in one pass."
    )
