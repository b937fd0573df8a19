"""`observe` gives a monitor rows or labels, and `judge` answers the rows too."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import checks, padding, positions
from jaxuq._core.groups import Groups
from jaxuq._core.sharding import check_on_host
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._detector import assessment, path, scoring
from jaxuq._detector.assessment import Assessment
from jaxuq._detector.detector import Detector, check_groups
from jaxuq._detector.evaluation import Verdict
from jaxuq._monitor import drift
from jaxuq._monitor import labels as of_labels
from jaxuq._monitor import rows as of_rows
from jaxuq._monitor.drift import Reading
from jaxuq._monitor.rows import Observed
from jaxuq._monitor.watching import Monitor, check_monitor
from jaxuq._review.labels import contents_of, returned
from jaxuq._review.reviewing import Review

Answer = tuple[Verdict, Assessment | None] | None

_MOST_NOISE = 0.25


def _read(
    detector: Detector, rows: path.Rows, names: tuple[str, ...], answers: bool
) -> tuple[Reading, Array, Answer]:
    """What the tests read, which rows are real, and any `answers` for `judge`."""
    found, answer = scoring.judge(detector, rows), None
    if answers:
        assesses = "assess" not in detector.method.output.refused
        said = assessment.assessed(detector, found, rows) if assesses else None
        answer = found.verdict, said
    real = jnp.ones_like(found.valid) if rows.mask is None else rows.mask
    return drift.reading(found, names), real, answer


@functools.partial(jax.jit, static_argnums=0)
def _program(
    answers: bool,
    detector: Detector,
    tests: drift.Tests,
    before: Observed,
    rows: path.Rows,
    count: int,
) -> tuple[Observed, Answer]:
    """Every test after the first `count` rows, in one compiled program."""
    read, real, answer = path.answer(_read, detector, rows, (*tests,), answers)
    real &= jnp.arange(real.shape[0]) < count
    return of_rows.observed(tests, before, read, real), answer


def _with_rows(
    monitor: Monitor, activations: Activations, groups: Groups, answers: bool
) -> tuple[Monitor, Answer]:
    detector, plan, state = monitor.detector, monitor._plan, monitor._rows
    rows, shape = path.admit(detector, activations, groups)
    if len(shape) > 1:
        checks.warn(
            "The false-alarm rate assumes independent rows, and the positions of one "
            "input are not. Observe one random position of each."
        )
    left = rows.logits.shape[0]

    def of_chunk(chunk: path.Rows) -> Answer:
        nonlocal state, left
        before, count = state, min(left, chunk.logits.shape[0])
        state, answer = _program(answers, detector, plan.of_rows, before, chunk, count)
        if left := left - count:
            jax.block_until_ready(before)  # Or chunks would pile up in memory.
        return answer

    answer = padding.in_chunks(of_chunk, rows)
    if len(shape) != 1:
        answer = padding.rearrange(lambda x: positions.unflattened(x, shape), answer)
    return Monitor(detector, plan, state, monitor._labels), answer


def _with_labels(
    monitor: Monitor, review: Review, labels: Any, noise: float
) -> Monitor:
    if monitor._labels is None:
        raise InputError(
            "This monitor has no test of labels. Make one with "
            "jaxuq.watch(detector, on='accuracy')."
        )
    contents = contents_of(review, monitor.detector)
    check_on_host("observe, with a review,", monitor, labels)
    if np.shape(noise) or not 0 <= noise <= _MOST_NOISE:
        raise InputError(f"`noise` is a share from 0 to {_MOST_NOISE}, not {noise!r}.")
    given, tests = returned(monitor.detector, contents, labels), monitor._plan.of_labels
    after = of_labels.observed(tests, monitor._labels, contents, given, float(noise))
    return dataclasses.replace(monitor, _labels=after)


def observe(
    monitor: Monitor,
    activations: Activations | None = None,
    *,
    review: Review | None = None,
    labels: Any = None,
    noise: float = 0.0,
) -> Monitor:
    """The monitor after some rows, or after the labels of a review, or both.

    Rows count in their order, and batching does not matter. Those that `mask` marks as
    padding do not count. One that cannot be scored counts as unfamiliar.

    Labels count for `on="accuracy"`, each for the rows that it stands for, and only
    once. So give a review again, with all its labels so far, when more have come. Give
    every review, even one with no label. Labels are taken on the host.

    Args:
      monitor: From `watch`.
      activations: Rows of the traffic.
      review: From `review`, with the monitor's detector or another of the same fit.
      labels: For the review's rows, as `update` takes them. Whether a row has one may
        depend on its verdict, but not on whether its answer is right.
      noise: As for `update`.
    """
    check_monitor(monitor)
    if isinstance(activations, Review) or (review is None) != (labels is None):
        raise InputError(
            "Give a review and its labels by name: "
            "jaxuq.observe(monitor, review=review, labels=labels)."
        )
    if review is not None:
        monitor = _with_labels(monitor, review, labels, noise)
    elif activations is None:
        raise InputError("Give some `activations`, or a `review` and its `labels`.")
    if activations is None:
        return monitor
    return _with_rows(monitor, activations, None, answers=False)[0]


def judge(
    monitor: Monitor, activations: Activations, *, groups: Groups = None
) -> tuple[Verdict, Assessment | None, Monitor]:
    """The rows' verdict, their assessment, and the monitor after them.

    These are what `guard`, `assess` and `observe` give, but each row is scored once. A
    regressor has no assessment, and gets None.

    Args:
      monitor: From `watch`. Its detector judges the rows.
      activations: The rows.
      groups: Each row's group, if `calibrate` had them.
    """
    check_monitor(monitor)
    check_groups(monitor.detector, groups, activations)
    monitor, answer = _with_rows(monitor, activations, groups, answers=True)
    assert answer is not None
    verdict, said = answer
    prediction = path.like_output(verdict.prediction, monitor.detector, activations)
    return verdict._replace(prediction=prediction), said, monitor
