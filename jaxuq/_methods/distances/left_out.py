"""The distances of training rows under a geometry that was fitted without them."""

import jax
import numpy as np

from jaxuq._data.reservoir import Sample
from jaxuq._methods.distances import geometry
from jaxuq._methods.distances.geometry import Distances, Geometry
from jaxuq._methods.shared import validation

_MOST_CROSS_VALIDATED = 2048
_VALIDATION_ROWS, _VALIDATION_DISTANCES = 4096, 2**23  # The second bounds memory.


def working_values(rows: int, layers: int, classes: int) -> int:
    """As `Method._working_values`: for the fit, or then for its validation."""
    distances = min(rows * classes * (2 + layers), 4 * _VALIDATION_DISTANCES)
    return max(2 * rows * classes, 5 * distances)


def validation_sets(sample: Sample) -> list[np.ndarray]:
    """Masks of rows to leave out in turn: each fold of a small sample, or else one set.

    The single set takes each class in proportion to the data, but gives a rare class an
    equal share. It takes at most a third of any class.
    """
    count, classes = sample.activations.logits.shape
    room = _VALIDATION_DISTANCES // (classes * (2 + len(sample.activations.layers)))
    most = int(np.clip(room, 512, _VALIDATION_ROWS))
    folds = validation.folds(sample, most=most)
    used = np.unique(folds[folds >= 0])
    if count <= _MOST_CROSS_VALIDATED:
        return [folds == fold for fold in used]
    shares = np.bincount(sample.labels, sample.weights) / sample.weights.sum()
    wanted = most * np.maximum(shares, 1 / classes)[sample.labels]
    taken = np.round(len(used) * wanted / np.bincount(sample.labels)[sample.labels])
    return [(folds >= 0) & (folds < np.clip(taken, 1, max(len(used) // 3, 1)))]


def fit(
    sample: Sample, sets: list[np.ndarray], patches: int
) -> tuple[Geometry, Sample, Distances]:
    """Fits the geometry. Also gives the `sets`' rows, and their left-out distances."""
    validation.check_size(sum(np.sum(sample.correct & aside) for aside in sets))
    logits, labels, found = sample.activations.logits, sample.labels, []
    for aside in sets:
        space, coordinates = geometry.fit_space(sample, ~aside)
        rest, rows = [y[~aside] for y in coordinates], sample.take(aside)
        fitted = geometry.fit(space, rest, logits[~aside], labels[~aside], patches)
        found.append((rows, geometry.measured_on_host(fitted, rows.activations.layers)))
    rows, distances = jax.tree.map(lambda *x: np.concatenate(x), *found)
    # A class's validation rows stand for all of its training rows.
    weights = np.bincount(labels, sample.weights)[rows.labels]
    weights /= np.bincount(rows.labels)[rows.labels]
    rows = rows._replace(weights=(weights / weights.mean()).astype(np.float32))
    # The last space is kept, since new axes would change the scale of the distances.
    return geometry.fit(space, coordinates, logits, labels, patches), rows, distances
