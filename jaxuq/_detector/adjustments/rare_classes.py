"""Keeps a threshold from rejecting most of a class, as it would a rare one.

Take the `n` held-out rows together with a new one. A predicted class that has
significantly more than its share of the rejected rows is *capped*: only a few of its
lowest rows stay eligible for rejection. Each cell rejects its `m` lowest eligible rows,
where `m = ⌊(1 − keep)(n + 1)⌋` for the cell's `n`.

`keep` holds, in three steps.

1. That rule ignores which row is the new one, and rejects `m` of `n + 1` exchangeable
   rows. So it rejects the new one with probability at most `1 − keep`.
2. The new row is not known when calibrating, so it is judged by the least cap that its
   class can have, with it or without. If it is then rejected, the rule has it eligible.
3. It also has fewer than `m` eligible rows below it, so the rule rejects it too. That
   is plain if it is among the `m` lowest of all. If not, it changes no other class's
   cap, and the threshold is the `m`-th lowest eligible held-out score.

Junk belongs to no class, or a few corrupt rows could open a class to all of it.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from jaxuq._core.checks import abridged, warn
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector import margins
from jaxuq._detector.adjustments.standing import Embed, Standing
from jaxuq._detector.calibration.quantiles import Rule
from jaxuq._numerics import conformal

_CONFIDENCE = 0.99
_KEPT_POWER, _FAMILIAR_POWER = 4, 2  # Of `keep`. At 0.95 they give 0.81 and 0.90.
_FEW_ROWS = 30  # A usual class with fewer gets its share on average, not surely.
_CHANCE_CAPS = 0.25  # How many classes are capped on average, if all are alike.
# However many classes there are, one with so many rows is tested at these levels.
_ENOUGH_ROWS, _CAP_LEVEL, _NOVEL_LEVEL = 22, 0.02, 0.2
_RARE, _RARE_LEVEL = 0.25, 1e-3  # Of the mean number of rows in a class; of the test
_FEWEST_ROWS = 10  # With fewer, a class keeps under 80% more than one time in ten.
_MOST_COST = 0.1  # The share of accepted rows that `max_error` may give up for a lift.


@saved_as("calibration.RareClasses")
class Lift(NamedTuple):
    """Raises the rows of a capped class that are not eligible above every threshold.

    Attributes:
      starts: For each class, the least raw score that is raised, `[classes]`.
      target: What that score becomes, `[1]`.
      end: From here on, scores stay as they are, `[1]`.
      novelty_limits: With a novelty score from here on, a row is usual for its class,
        `[classes]`.
    """

    starts: Array
    target: Array
    end: Array
    novelty_limits: Array

    def raised(self, raw: Array, classes: Array) -> Array:
        """An increasing map for each class."""
        xp = raw.__array_namespace__()
        start = xp.take(self.starts, classes)
        slope = (self.end - self.target) / (self.end - start)
        inside = (start < self.target) & (start <= raw) & (raw < self.end)
        return xp.where(inside, self.target + slope * (raw.clip(start) - start), raw)

    def adjusted(self, rows: Standing, embed: Embed) -> Standing:
        raw, classes = rows.scores.raw, rows.predicted_class
        xp = raw.__array_namespace__()
        usual = rows.novelty >= xp.take(self.novelty_limits, classes)
        raw = xp.where(rows.junk, raw, self.raised(raw, classes))
        return rows.with_raw(raw)._replace(usual=usual)


class Classes(NamedTuple):
    """The held-out rows' predicted classes."""

    of_rows: np.ndarray  # [n], which is `total` for junk and for rows with no score
    total: int

    def sizes(self, rows: np.ndarray | None = None) -> np.ndarray:
        """How many rows, or how many of these `rows`, each class has."""
        found = np.bincount(self.of_rows, rows, self.total + 1)
        return found[:-1].astype(int)

    def ranks(self, scores: np.ndarray) -> np.ndarray:
        """How many rows of its class come before each, by ascending score."""
        order, found = np.lexsort((scores, self.of_rows)), np.empty(len(scores), int)
        ascending = self.of_rows[order]
        found[order] = np.arange(len(order)) - ascending.searchsorted(ascending)
        return found

    def nth(self, scores: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """Each class's score of that rank, from 1, or infinity if it has too few."""
        found = np.full(self.total + 1, np.inf, np.float32)
        rows = self.ranks(scores) + 1 == np.append(ranks, 0)[self.of_rows]
        found[self.of_rows[rows]] = scores[rows]
        return found[:-1]

    def are_rare(self) -> np.ndarray:
        sizes = self.sizes()
        chance = special.bdtr(sizes, sizes.sum(), 1 / self.total) * self.total
        return (sizes < _RARE * sizes.mean()) & (chance < _RARE_LEVEL)


def _tolerance_rank(sizes: np.ndarray, share: float) -> np.ndarray:
    """The highest rank whose score `share` of each class exceeds, at `_CONFIDENCE`.

    What exceeds the `k`-th lowest of `s` scores is Beta(s + 1 − k, k) (Wilks, 1941).
    Where no rank is sure enough, it is the first.
    """
    distinct, index = np.unique(sizes, return_inverse=True)
    risks = (special.bdtr(np.arange(s), s, 1 - share) for s in distinct)
    return np.array([max(np.sum(x <= 1 - _CONFIDENCE), 1) for x in risks])[index]


def _stands_out(
    low: np.ndarray, sizes: np.ndarray, rate: float, level: float
) -> np.ndarray:
    """Whether so many `low` rows are too many for each class, by a binomial test."""
    levels = np.maximum(_CHANCE_CAPS / len(sizes), level * (sizes >= _ENOUGH_ROWS))
    return special.bdtrc(low - 1, sizes, rate) < levels


def _caps(
    classes: Classes, below: np.ndarray, low: np.ndarray, rule: Rule
) -> tuple[np.ndarray, np.ndarray]:
    """How many rows of each class are eligible: for a new row, and as they are.

    Args:
      classes: Of the held-out rows.
      below: Which of them the plain thresholds reject.
      low: Those, and the rows that mark the thresholds, which a new row may displace.
      rule: Under `max_error`, only rare classes are capped.
    """
    keep, sizes, rows = rule.request.keep, classes.sizes(), len(low)
    share, rate, candidates = keep**_KEPT_POWER, 1 - keep, np.ones(len(sizes), bool)
    if rule.request.max_error is not None:
        rate, candidates = max(below.mean(), rate), classes.are_rare()

    def caps(low: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        usual = (sizes < _FEW_ROWS) & (2 * sizes * classes.total > rows)
        on_average = np.ceil((1 - share) * sizes).astype(int)
        fair = np.where(usual, on_average, _tolerance_rank(sizes, share))
        capped = candidates & _stands_out(low, sizes, rate, _CAP_LEVEL)
        return np.where(capped, fair, rows + 1)

    count = classes.sizes(low)
    with_new = np.minimum(count + 1, classes.sizes(below) + rule.cells.size)
    if_low, if_high = caps(with_new, sizes + 1), caps(count, sizes + 1)
    held_out = caps(count, sizes)
    return np.min([if_low, if_high, held_out], 0), held_out


def _markers(scores: np.ndarray, rule: Rule) -> np.ndarray:
    """For each row, the lowest of these scores that its cell would accept."""
    least = rule.thresholds(scores).least[rule.cell]
    found = np.full(rule.cells.size, np.inf, np.float32)
    np.minimum.at(found, rule.cell, np.where(scores >= least, scores, np.inf))
    return found[rule.cell]


def _novelty_limits(novelty: np.ndarray, classes: Classes, keep: float) -> np.ndarray:
    """For a class with too many low scores, one that `keep²` of it reaches. Else ∞."""
    novelty, sizes = margins.less_margins(novelty), classes.sizes()
    low = classes.sizes(novelty <= np.quantile(novelty, 1 - keep, method="lower"))
    limits = classes.nth(novelty, _tolerance_rank(sizes, keep**_FAMILIAR_POWER))
    return np.where(_stands_out(low, sizes, 1 - keep, _NOVEL_LEVEL), limits, np.inf)


def _named(classes: Classes, chosen: np.ndarray) -> str:
    sizes = classes.sizes()
    named = [f"class {k} ({sizes[k]} held out)" for k in np.flatnonzero(chosen)]
    return abridged(named)


def _warn_of_few_rows(classes: Classes, low: np.ndarray) -> None:
    """Among many classes, one that is never predicted may be unused."""
    sizes = classes.sizes()
    at_risk = (2 * classes.sizes(low) >= sizes) & ((sizes > 0) | (classes.total == 2))
    if (few := at_risk & classes.are_rare() & (sizes < _FEWEST_ROWS)).any():
        warn(
            f"Most answers of a rare class may be rejected: {_named(classes, few)}. "
            f"Hold out more rows, until at least {_FEWEST_ROWS} are predicted as each."
        )


def fit(
    raw: np.ndarray, novelty: np.ndarray, classes: Classes, rule: Rule
) -> tuple[Lift, np.ndarray]:
    """The lift for new rows, and the held-out rows' scores under their own caps."""
    keep, zeros = rule.request.keep, np.zeros(classes.total, np.float32)
    limits = _novelty_limits(novelty, classes, keep)
    identity = Lift(zeros, zeros[:1], zeros[:1] + 1, limits)
    if rule.request.per_class or np.isinf(plain := _markers(raw, rule)).all():
        return identity, raw
    _warn_of_few_rows(classes, raw <= plain)
    least, caps = _caps(classes, raw < plain, raw <= plain, rule)
    exempt = classes.ranks(raw) >= np.append(caps, len(raw))[classes.of_rows]
    ranked_last = np.where(exempt, raw.max(), raw)
    markers = _markers(ranked_last, rule) if exempt.any() else plain
    is_costly = np.sum(ranked_last >= markers) < (1 - _MOST_COST) * np.sum(raw >= plain)
    if is_costly and rule.request.max_error is not None:
        warn(
            f"max_error={rule.request.max_error} leaves no room for the errors of a "
            f"rare class, so most of its answers are rejected: "
            f"{_named(classes, caps < classes.sizes())}. Raise `max_error`, or "
            "give `keep` in its place."
        )
        return identity, raw

    # Raised rows come to lie among the lowest accepted ones, and outrank no others.
    # A cell that runs out of eligible rows takes its threshold among them.
    markers = np.where(markers < raw.max(), markers, plain)
    target = markers[np.isfinite(markers)].max(keepdims=True)
    above = np.sort(raw[raw > target])
    span = len(raw) + 1 - conformal.rank(len(raw), keep)
    end = above[span : span + 1] if span < len(above) else target + 1 + abs(target)
    starts = np.minimum(classes.nth(margins.less_margins(raw), least), target)
    lift = Lift(starts, target, end, limits)
    own = lift._replace(starts=np.minimum(classes.nth(raw, caps + 1), target))
    raised = own.raised(raw, classes.of_rows.clip(max=classes.total - 1))
    return lift, np.where(exempt, raised, raw)
