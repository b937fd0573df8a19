"""Floods: one input that is sent over and over, perhaps with a little jitter.

A flood is a ball that is much smaller than the gaps between held-out rows, and yet
holds a share of the traffic that they rule out.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

from jaxuq._detector.adjustments.membership import Membership
from jaxuq._numerics import clustering, knn

FALSE_ALARM = 1e-5
EDGE = 0.5  # The membership at a flood's radius
_PROBES, _MOST_FLOODS = 256, 5
_FEWEST_ROWS, _LEAST_SHARE = 20, 0.01  # Fewer are retries.
_RADIUS = 0.5  # Of the gap between held-out rows
_NEIGHBOUR = 3  # Whose distance is the gap at a probe, since nearer ones may be copies
_ROUNDING = 3e-3  # Of a point's length. Points are kept in float16.
_RIM = 3  # In radii. What lies within it is no further flood.


class Flood(NamedTuple):
    membership: Membership
    rows: np.ndarray  # Indices into the traffic's points, the most central first
    p_value: float


def _distances(centres: np.ndarray, points: np.ndarray) -> np.ndarray:
    """`[centres, points]`, of float64 ones."""
    shifted = clustering.shifted_distances(centres, points)
    return np.sqrt(np.maximum(shifted + np.square(centres).sum(1)[:, None], 0))


def _radii(probes: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """They follow the usual gap or, in a dense class, the local one."""
    distinct = np.unique(held_out, axis=0)
    least = _ROUNDING * np.linalg.norm(probes, axis=1).clip(_ROUNDING)
    if len(distinct) <= _NEIGHBOUR:
        return least
    beside = distinct[knn.nearest_rows(distinct, distinct, 2)[:, 1]]
    usual = np.median(np.linalg.norm(distinct - beside, axis=1))
    local = np.partition(_distances(probes, distinct), _NEIGHBOUR - 1)[
        :, _NEIGHBOUR - 1
    ]
    return np.maximum(_RADIUS * np.minimum(usual, local), least)


def found_in(traffic: np.ndarray, held_out: np.ndarray) -> list[Flood]:
    """Among these points, the largest first, by Fisher's test on each of some balls."""
    traffic, held_out = np.float64(traffic), np.float64(held_out)  # type: ignore[assignment]
    probes = np.random.default_rng(0).permutation(traffic)[:_PROBES]
    radii = _radii(probes, held_out)
    inside, familiar = (
        np.sum(_distances(probes, x) <= radii[:, None], 1) for x in (traffic, held_out)
    )
    pooled = len(traffic) + len(held_out)
    tails = stats.hypergeom.cdf(familiar, pooled, len(held_out), inside + familiar)
    p_values = tails * len(probes)
    is_open = inside >= max(_FEWEST_ROWS, _LEAST_SHARE * len(traffic))
    is_open &= p_values <= FALSE_ALARM

    found: list[Flood] = []
    while is_open.any() and len(found) < _MOST_FLOODS:
        best = np.argmax(inside * is_open)
        probe, radius = probes[best : best + 1], radii[best]
        centre = traffic[_distances(probe, traffic)[0] <= radius].mean(0, keepdims=True)
        distances = _distances(centre, traffic)[0]
        rows = np.argsort(distances, kind="stable")[: np.sum(distances <= radius)]
        parts = centre, [-np.log(EDGE) / radius**2], [1]
        membership = Membership(*(np.asarray(x, np.float32) for x in parts))
        found.append(Flood(membership, rows, float(p_values[best])))
        is_open &= _distances(centre, probes)[0] > _RIM * radius
    return found
