"""The rows of some traffic that have a label, and what those say of each cluster."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxuq._core.checks import IGNORED, OTHER
from jaxuq._core.sharding import check_on_host, to_host
from jaxuq._core.types import Activations, InputError
from jaxuq._data.labels import real_positions, with_missing
from jaxuq._detector import identity, path, scoring
from jaxuq._detector.adjustments import others
from jaxuq._detector.adjustments.clusters import Adaptation
from jaxuq._detector.adjustments.membership import Membership
from jaxuq._detector.adjustments.others import Others
from jaxuq._detector.detector import Detector
from jaxuq._traffic.survey import Traffic, batches_of

# Of a cluster's marks, the share that must be of known classes, and of those the share
# that must be right, for it to be harmless. Likeness stops any that are `OTHER`.
_KNOWN_SHARE, _RIGHT_SHARE = 0.25, 0.6
_TYPICAL, _MOST_TYPICAL = 0.5, 200  # A membership; rows of one cluster
_SUSPECT_SHARE = 0.15  # Of those, which may be `OTHER` too


class Marks(NamedTuple):
    """For each row that has a label, and can be scored."""

    points: np.ndarray  # [n, dimensions], in the method's space
    other: np.ndarray  # [n], whether its label is `OTHER`
    right: np.ndarray  # [n], whether the guard's answer is its label


def _read(detector: Detector, rows: path.Rows) -> tuple[jax.Array, ...]:
    found = scoring.judge(detector, rows)
    return scoring.embedded(detector, rows)[0], found.verdict.prediction, found.valid


class Marker:
    """Reads the marked rows as the traffic passes, which it may do only once."""

    def __init__(self, detector: Detector, traffic: Traffic, labels: Any) -> None:
        check_on_host("adapt", detector, labels)
        if not detector.method.output.ignores:
            raise InputError(
                "`marked` takes classes and jaxuq.OTHER, which a regressor lacks. Give "
                "its targets to jaxuq.update."
            )
        self._detector, self._traffic = detector, traffic
        values, missing = with_missing(labels)
        self._labels = np.ma.array(values, mask=missing)
        if not self._labels.ndim:
            raise self._miscounted("more")
        self.rows = len(self._labels)
        self._found: list[Marks] = []
        self.batches = self._passing()

    def _miscounted(self, rows: object) -> InputError:
        return InputError(
            f"`marked` has shape {self._labels.shape}, but the traffic has {rows} "
            f"rows. Give a label for each, and {IGNORED} for a row that has none."
        )

    def _marks(self, batch: Activations, first: int) -> Marks:
        detector, output = self._detector, self._detector.method.output
        rows, shape = path.admit(detector, batch, lone_row=False)
        if len(labels := self._labels[first : first + len(batch)]) < len(batch):
            raise self._miscounted(f"at least {first + len(batch)}")
        if identity.model_changed(detector, batch):
            raise InputError(f"In `traffic`: {identity.MODEL_CHANGED}")
        columns = detector._signature.classes
        if not columns and np.isin(labels.compressed(), (IGNORED, OTHER)).all():
            columns = 1  # An embedding model has no classes, and needs none for these.
        given = shape, columns, batch.mask, labels, output, first
        real = real_positions(*given, others=True)
        assert real.labels is not None
        chosen = np.concatenate([real.flat, real.others])
        marked = jax.tree.map(lambda x: to_host(x)[chosen], rows)
        points, prediction, valid = map(to_host, path.answer(_read, detector, marked))
        right, known = np.zeros(len(chosen), bool), len(real.flat)
        right[:known] = output.agrees(output.answers(prediction[:known]), real.labels)
        other = np.arange(len(chosen)) >= known
        return Marks(points[valid], other[valid], right[valid])

    def _passing(self) -> Iterator[Activations]:
        count = 0
        for batch in batches_of(self._traffic):
            self._found.append(self._marks(batch, count))
            count += len(batch)
            yield batch
        if count != self.rows or not self._found:
            raise self._miscounted(count)

    def marks(self) -> Marks:
        """It reads whatever `batches` has not yet given."""
        for _ in self.batches:
            pass
        return Marks(*map(np.concatenate, zip(*self._found, strict=True)))


def _are_harmless(learnt: Adaptation, marks: Marks) -> np.ndarray:
    """For each cluster, whether its marked rows were answered rightly."""
    inside = learnt.values(marks.points) >= learnt.least_membership
    known, right = ((inside & x).sum(1) for x in (~marks.other, marks.right))
    is_known = (known >= _KNOWN_SHARE * inside.sum(1)) & (right > 0)
    return np.asarray(is_known & (right >= _RIGHT_SHARE * known))


def _typical(cluster: Membership, marked: np.ndarray) -> np.ndarray:
    """Rows of a harmless cluster, `on_sphere`, but for those like the `marked` ones.

    A marked row may share the cluster's harmless trait, such as a footer. These rows
    show that the trait is not what makes it `OTHER`.
    """
    inside = np.asarray(cluster.centres[cluster.of(cluster.centres) >= _TYPICAL])
    points = np.asarray(others.on_sphere(inside[:_MOST_TYPICAL]))
    if not (len(marked) and len(points)):
        return points
    centre = points.mean(0)
    likeness = ((points - centre) @ (marked - centre).T).max(1)
    return points[likeness <= np.quantile(likeness, 1 - _SUSPECT_SHARE)]


def applied(
    marks: Marks, learnt: Adaptation | None, earlier: Others | None
) -> tuple[Adaptation | None, Others]:
    """The clusters that are not harmless, and the marks, to be calibrated."""
    found = jax.tree.map(to_host, earlier) or others.empty(marks.points.shape[1])
    points = np.asarray(others.on_sphere(marks.points))
    if learnt is not None:
        is_harmless = _are_harmless(learnt, marks)
        for cluster in itertools.compress(learnt.memberships, is_harmless):
            typical = _typical(cluster, points[marks.other])
            found = others.with_labels(found, typical, np.zeros(len(typical), bool))
        kept = tuple(itertools.compress(learnt.memberships, ~is_harmless))
        learnt = learnt._replace(memberships=kept, gains=learnt.gains[~is_harmless])
        learnt = learnt if kept else None
    return learnt, others.with_labels(found, points, marks.other)
