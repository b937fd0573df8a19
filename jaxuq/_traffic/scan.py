"""A scan statistic: the ball of unfamiliar rows that the held-out rows most lack.

Traffic and held-out rows are pooled. The candidate balls and their prior weights come
from the pool alone, with no regard to which row is which, so shuffling that gives the
exact null distribution of the best score (Kulldorff, 1997; Westfall and Young, 1993).
Rows that depend on their neighbours are shuffled in whole runs.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special, stats

from jaxuq._numerics import conformal, knn

_LEVELS = 0.5, 0.25, 0.1  # Balls are drawn among these least familiar shares.
_CENTRES = 256  # At each level
_SMALLEST, _LARGEST, _GROWTH = 8, 1024, 1.5  # Of a ball, in rows
_SMOOTHING = 20  # Neighbours
_PRIOR_OFFSET = 4  # Added to a ball's rank
_SMALLER_CONTROL = 2  # Steps of size below its ball
_ENRICHMENTS = 2.0 ** np.arange(-4, 6.5, 0.5)  # Of the odds that a row is traffic
_EM_STEPS = 50
_FEWEST_OF_CLASS = 2  # Held-out rows
_GROWN_LEVEL, _BESIDE = 1e-3, 0.2  # Of the test; a class's share of a ball
_TINY = 1e-300


class Pool(NamedTuple):
    """Distinct rows of the traffic and of the held-out set."""

    points: np.ndarray  # [n, dimensions], in the method's space
    novelty: np.ndarray  # [n], the raw score, which is low for an unfamiliar row
    is_traffic: np.ndarray  # [n]
    classes: np.ndarray  # [n], as predicted, or 0
    runs: np.ndarray  # [n], an id that dependent rows share, all of one side

    def take(self, rows: np.ndarray) -> "Pool":
        return Pool(*(x[rows] for x in self))

    def odds(self) -> float:
        """How many rows of the traffic there are for each held-out row."""
        return self.is_traffic.sum() / np.sum(~self.is_traffic)

    def is_familiar(self) -> np.ndarray:
        """Which rows are at least as familiar as half of the held-out ones."""
        return self.novelty >= np.median(self.novelty[~self.is_traffic])

    def is_usual(self) -> np.ndarray:
        """Those, and likewise within a class: a rare one is unfamiliar throughout."""
        novelty, classes = (x[~self.is_traffic] for x in (self.novelty, self.classes))
        medians = [
            np.median(novelty[rows]) if len(rows) >= _FEWEST_OF_CLASS else np.inf
            for rows in conformal.members(novelty, classes, self.classes.max() + 1)
        ]
        return self.is_familiar() | (self.novelty >= np.take(medians, self.classes))

    def familiarity(self) -> np.ndarray:
        """Each row's rank in the pool, between 0 and 1."""
        return stats.rankdata(self.novelty) / (len(self.novelty) + 1)


class Ball(NamedTuple):
    rows: np.ndarray  # Indices into the pool
    p_value: float


def _sizes(most: int) -> np.ndarray:
    steps = np.log(min(most, _LARGEST) / _SMALLEST) / np.log(_GROWTH)
    return (_SMALLEST * _GROWTH ** np.arange(int(steps) + 1)).astype(int)


def _centres(points: np.ndarray, strangeness: np.ndarray) -> np.ndarray:
    """The strangest rows that are not beside a stranger one, so that they spread."""
    k = min(-(-2 * len(points) // _CENTRES), len(points))
    beside = knn.nearest_rows(points, points, k)
    covered, centres = np.zeros(len(points), bool), []
    for row in np.argsort(-strangeness):
        if not covered[row]:
            centres.append(row)
            covered[beside[row]] = True
    return np.array(centres[:_CENTRES])


def _counts(members: np.ndarray, sizes: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """The marks among each centre's first `members`, `[centres, sizes, shuffles]`."""
    centres, most = members.shape
    rings = np.searchsorted(sizes, np.arange(most), "right")
    rows = (len(sizes) * np.arange(centres)[:, None] + rings).ravel()
    entries = np.ones(len(rows), np.int16), (rows, members.ravel())
    matrix = sparse.csr_array(entries, (centres * len(sizes), len(marks)))
    return (matrix @ marks).reshape(centres, len(sizes), -1).cumsum(1, np.int16)


def _posteriors(counts: np.ndarray, size: int, rates: np.ndarray) -> np.ndarray:
    """Of each control's rate of held-out rows, `[centres, rates]`, by empirical Bayes.

    The prior is the nonparametric maximum-likelihood one (Kiefer and Wolfowitz, 1956).
    Where the mix of classes is as before, it has all its mass at one rate.
    """
    likelihoods = stats.binom.pmf(counts[:, None], size, rates) + _TINY
    posteriors = np.ones_like(likelihoods)
    for _ in range(_EM_STEPS):
        posteriors = likelihoods * posteriors.mean(0)
        posteriors /= posteriors.sum(1, keepdims=True)
    return posteriors


def _beyond_the_mix(
    pool: Pool, centres: np.ndarray, sizes: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Minus the log p-value of each ball's `counts`, if only the mix has changed.

    A known class that has become commoner has more familiar rows too, and a new class
    has not. So a ball must be richer in traffic than its controls, the familiar rows
    nearest to it, and than familiar rows are anywhere, in case none is near.
    """
    familiar = pool.take(pool.is_familiar())
    control_sizes = np.minimum(sizes, len(familiar.points))
    controls = knn.nearest_rows(centres, familiar.points, control_sizes[-1])
    held_out = (~familiar.is_traffic[controls]).cumsum(1)[:, control_sizes - 1]
    rates = 1 / (1 + pool.odds() * _ENRICHMENTS)
    pairs = zip(held_out.T, control_sizes, strict=True)
    posteriors = np.stack([_posteriors(x, size, rates) for x, size in pairs], 1)
    smaller = np.maximum(np.arange(len(sizes)) - _SMALLER_CONTROL, 0)
    tails = stats.binom.cdf(counts[..., None], sizes[:, None], rates)
    beliefs = posteriors, posteriors[:, smaller], posteriors.mean(0)
    return -np.log(np.max([(x * tails).sum(2) for x in beliefs], 0) + _TINY)


def _beyond_grown_classes(
    pool: Pool, members: np.ndarray, sizes: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Likewise, for the balls at a predicted class whose usual rows have plainly grown.

    A small class fills only a part of its controls, which would understate its growth.
    Its errors lie beside it under other names, and have grown as much. A ball that only
    touches it has the excess of that part.
    """
    usual, found = pool.take(pool.is_usual()), np.full(counts.shape, np.inf)
    rows, held_out = (np.bincount(usual.classes, x) for x in (None, ~usual.is_traffic))
    rate = 1 / (1 + pool.odds())
    chances = stats.binom.cdf(held_out, rows, rate) * len(rows)
    for k in np.flatnonzero(chances < _GROWN_LEVEL):
        share = (pool.classes[members] == k).cumsum(1)[:, sizes - 1] / sizes
        prior = held_out[k] + 0.5, rows[k] - held_out[k] + 0.5
        tails = stats.betabinom.pmf(np.arange(sizes[-1] + 1), sizes[:, None], *prior)
        as_the_class = tails.cumsum(1)[np.arange(len(sizes)), counts]
        mixed_rate = rate + share * (prior[0] / sum(prior) - rate)
        as_a_mix = stats.binom.cdf(counts, sizes, mixed_rate)
        tail = np.where(share >= _BESIDE, as_the_class, as_a_mix)
        found = np.minimum(found, -np.log(tail + _TINY))
    return found


def _best_at_level(
    pool: Pool, rows: np.ndarray, strangeness: np.ndarray, marks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The best ball among `rows`, and the best score under each column of `marks`."""
    points, sizes = pool.points[rows], _sizes(len(rows) // 2)
    centres = _centres(points, strangeness)
    members = knn.nearest_rows(points[centres], points, sizes[-1])
    # The balls that look most like a new class get most of the false-alarm rate.
    promise = (strangeness - strangeness.mean())[members].cumsum(1)[:, sizes - 1]
    ranks = stats.rankdata(-promise / np.sqrt(sizes)).reshape(promise.shape)
    prior = (ranks + _PRIOR_OFFSET) ** -2 + ranks.size**-1.5

    counts = _counts(members, sizes, marks[rows])
    rate = 1 - pool.is_traffic.mean()
    tails = stats.binom.cdf(np.arange(sizes[-1] + 1), sizes[:, None], rate)
    evidence = -np.log(tails + _TINY).astype(np.float32)
    scores = evidence[np.arange(len(sizes))[:, None], counts]
    # Only the observed score is lowered, which keeps the test valid.
    centroids = points[members[:, :_SMALLEST]].mean(1)
    beyond = _beyond_the_mix(pool, centroids, sizes, counts[..., 0])
    by_class = _beyond_grown_classes(pool, rows[members], sizes, counts[..., 0])
    scores[..., 0] = np.min([scores[..., 0], beyond, by_class], 0)
    scores += np.log(prior, dtype=np.float32)[..., None]
    centre, size = np.unravel_index(scores[..., 0].argmax(), prior.shape)
    return rows[members[centre, : sizes[size]]], scores.max((0, 1))


def best_ball(pool: Pool, shuffles: int, random: np.random.Generator) -> Ball:
    """The ball with the best score, and the share of `shuffles` that reach it."""
    familiarity = pool.familiarity()
    levels = [np.flatnonzero(familiarity <= x) for x in _LEVELS]
    levels = [rows for rows in levels if len(rows) >= 2 * _SMALLEST]
    if not levels or pool.is_traffic.all() or not pool.is_traffic.any():
        return Ball(np.zeros(0, int), 1.0)
    # A new class is unfamiliar throughout, and an odd row has familiar neighbours.
    around = knn.nearest_rows(pool.points[levels[0]], pool.points, _SMOOTHING)
    strangeness = np.zeros(len(familiarity))
    strangeness[levels[0]] = -special.ndtri(familiarity)[around].mean(1)

    _, first, run = np.unique(pool.runs, return_index=True, return_inverse=True)
    marks = np.tile((~pool.is_traffic[first]).astype(np.int16), (1 + shuffles, 1))
    random.permuted(marks[1:], axis=1, out=marks[1:])
    marks = marks.T[run]
    found = [_best_at_level(pool, x, strangeness[x], marks) for x in levels]
    best = np.max([scores for _, scores in found], 0)
    rows, _ = max(found, key=lambda x: x[1][0])
    return Ball(rows, float(np.mean(best >= best[0])))
