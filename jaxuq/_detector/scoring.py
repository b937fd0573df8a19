"""Scores and decisions. All of it works under `jit`, `vmap` and `grad`."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, get_args

import jax
import jax.numpy as jnp

from jaxuq._core import padding
from jaxuq._core.groups import Groups, ids
from jaxuq._core.types import INPUT_LAYER, Activations, Array, InputError, PyTree
from jaxuq._detector import path
from jaxuq._detector.adjustments import amendment, unusual_inputs
from jaxuq._detector.adjustments.standing import Standing
from jaxuq._detector.detector import (
    Detector,
    check_detector,
    check_groups,
    check_threshold,
    replaced,
)
from jaxuq._detector.evaluation import Detect, Evaluation, Verdict
from jaxuq._detector.feedback import judging
from jaxuq._detector.path import Rows
from jaxuq._detector.tracking import judging as tracking
from jaxuq._detector.tracking.record import Tracking
from jaxuq._methods import LatentGaussian
from jaxuq._methods.protocol import NoSpaceError, Scores, points_of, scores_of, with_raw
from jaxuq._numerics import gaussian
from jaxuq._numerics.conformal import LOWEST


def _canonical(detector: Detector, rows: Rows) -> tuple[Array, jax.Array]:
    """The outputs as methods get them, and which rows are real and have finite ones."""
    real = True if rows.mask is None else rows.mask[:, None]
    logits = detector.method.output.canonical(jnp.where(real, rows.logits, 0))
    valid = jnp.isfinite(logits).all(1)
    return logits, valid if rows.mask is None else valid & rows.mask


def embedded(detector: Detector, rows: Rows) -> tuple[jax.Array, jax.Array]:
    """The rows in the method's own space, and which of them are valid."""
    logits, valid = _canonical(detector, rows)
    finite = Activations(rows.layers, jnp.where(valid[:, None], logits, 0))
    points, in_range = points_of(detector.method, detector._state, finite)
    return points, valid & in_range


def points(detector: Detector, rows: Rows) -> jax.Array:
    """Likewise the points alone, which have no axes if the method has no space."""
    try:
        return embedded(detector, rows)[0]
    except NoSpaceError:
        return jnp.zeros((rows.logits.shape[0], 0), jnp.float32)


def _adjusted(
    detector: Detector, rows: Rows, scores: Scores, predicted_class: Array
) -> Standing:
    """The method's `scores` after each of the detector's adjustments."""
    none = jnp.zeros(scores.raw.shape, bool)
    flags = none, none, none, jnp.zeros_like(scores.raw)
    standing = Standing(scores, scores.raw, predicted_class, *flags)
    for adjustment in detector._adjustments:
        standing = adjustment.adjusted(standing, lambda: embedded(detector, rows)[0])
    if standing.scores.raw is scores.raw:
        return standing
    before = standing.scores._replace(raw=scores.raw)
    mended = with_raw(detector.method, before, standing.scores.raw)
    if detector._others is not None and len(detector._adjustments) == 1:
        # Until a row is marked, a method's own `score` stands.
        pick = functools.partial(jnp.where, detector._others.is_active)
        mended = jax.tree.map(pick, mended, before)
    return standing._replace(scores=mended)


def as_calibrated(detector: Detector, rows: Rows) -> Evaluation:
    """The evaluation without what `update` has learnt of the answers."""
    method, calibration = detector.method, detector._calibration
    logits, valid = _canonical(detector, rows)
    finite = Activations(rows.layers, jnp.where(valid[:, None], logits, 0))
    state = replaced(detector._state, calibration.learned if calibration else None)
    found = scores_of(method, state, finite)
    if detector._amends:
        found, own = amendment.amended(method, found, finite.logits)
        logits = jnp.where(valid[:, None], own, logits)
    prediction = jnp.asarray(method.output.predict(logits))
    predicted_class = method.output.classify(jnp.asarray(logits))
    if detector._inputs is not None and rows.inputs is not None:
        found = unusual_inputs.judged(method, found, detector._inputs, rows.inputs)
    standing = _adjusted(detector, rows, found, predicted_class)
    found = standing.scores
    for total in jax.tree.leaves((found.raw, found.errors, found.novelty)):
        valid &= jnp.isfinite(total)

    def floored(tree: PyTree, lowest: float) -> PyTree:
        return jax.tree.map(lambda x: jnp.where(valid, x, lowest), tree)

    own_raw = floored(standing.own_raw, LOWEST)
    least = 0 if method.bounded else LOWEST
    scores = floored(found.for_each_row(), LOWEST)._replace(
        score=floored(found.score, least),
        score_parts=floored(found.score_parts, least),
        log_probabilities=found.log_probabilities,
        error_terms=found.error_terms,
        error_growth=found.error_growth,
    )
    if calibration is None:  # `check_threshold` guards an unbounded method's verdict.
        accepted, p_value = scores.score > 0.5, None
    else:
        cell = calibration.cell(rows.groups, predicted_class)
        least_raw = jnp.take(calibration.thresholds.least, cell, fill_value=jnp.inf)
        accepted = scores.raw >= least_raw
        p_value = calibration.thresholds.scores.p_value(scores.raw, cell)
        p_value = jnp.where(valid, p_value, 0)
    verdict = Verdict(prediction, scores.score, accepted & valid)
    flags = standing.novel, standing.usual, standing.junk, standing.likeness
    return Evaluation(verdict, scores, valid, p_value, own_raw, predicted_class, *flags)


def judge(detector: Detector, rows: Rows) -> Evaluation:
    """The one pure function behind every question, each of which takes a part of it."""
    found = as_calibrated(detector, rows)
    if detector._calibration is None or detector._calibration.feedback is None:
        return found
    where = points(detector, rows)
    if isinstance(detector._calibration.feedback, Tracking):
        return tracking.followed(detector, found, where, rows.groups)
    return judging.followed(detector, found, rows.logits, where, rows.groups)


def readings(
    detector: Detector, rows: Rows, names: tuple[Any, ...]
) -> tuple[dict[str, Array], Array]:
    """Raw scores, `"classes"` or `"predictions"`, by name, and which rows are real."""
    found = judge(detector, rows)
    said = {"classes": found.predicted_class, "predictions": found.verdict.prediction}
    read = {x: said[x] if x in said else found.raw(x) for x in names}
    return read, jnp.ones_like(found.valid) if rows.mask is None else rows.mask


def evaluate(
    detector: Detector, activations: Activations, groups: Groups = None
) -> Evaluation:
    """All of the `Evaluation` at once, for tables that show most of it."""
    return path.run(judge, detector, activations, groups=groups)


def _part(detector: Detector, rows: Rows, name: str) -> Any:
    return operator.attrgetter(name)(judge(detector, rows))


def _score(detector: Detector, rows: Rows, raw: bool, detect: Detect) -> jax.Array:
    found = judge(detector, rows)
    if detect == "both" or getattr(found.scores, detect) is None:
        return found.scores.raw if raw else found.verdict.score
    squashed = detector.method.bounded and not raw
    return jax.nn.sigmoid(found.raw(detect)) if squashed else found.raw(detect)


def score(
    detector: Detector,
    activations: Activations,
    *,
    raw: bool = False,
    detect: Detect = "both",
) -> jax.Array:
    """How far to trust each prediction, `[n]`. Higher is more trustworthy.

    A row that holds NaN or infinity gets the lowest score, and affects no other. So
    does padding, where the activations have positions and the result has their shape.

    Args:
      detector: From `fit`, `calibrate` or `load`.
      activations: The rows to score.
      raw: Give the unsaturated score, which ranks rows in the same order but has no
        ties at 0 and 1. Use it for AUROC and other ranking metrics.
      detect: What a low score should mean: `"errors"` for a misclassification,
        `"novelty"` for an out-of-distribution input, or `"both"`, which `accept` uses.
        A method with a single score gives it for all three. Static under `jit`.
    """
    if not isinstance(detect, str) or detect not in get_args(Detect):
        raise InputError(f"`detect` is one of {get_args(Detect)}, not {detect!r}.")
    return path.run(_score, detector, activations, bool(raw), detect)


def accept(
    detector: Detector, activations: Activations, *, groups: Groups = None
) -> jax.Array:
    """Whether to trust each prediction, `[n]` of bool.

    A calibrated detector uses its threshold. Until then, a method whose scores lie from
    0 to 1 accepts those above 0.5, and any other raises a `ValueError`. One calibrated
    with `groups` needs them here too, and rejects the rows of a group that it lacks,
    with a warning.
    """
    check_threshold(detector)
    check_groups(detector, groups, activations)
    return path.run(_part, detector, activations, "verdict.accepted", groups=groups)


def _column_margins(detector: Detector, rows: Rows, raw: bool) -> jax.Array:
    assert detector._inputs is not None
    assert rows.inputs is not None
    margins = 1 - detector._inputs.limits.ratios(rows.inputs)
    real = True if rows.mask is None else rows.mask[:, None]
    margins = jnp.where(jnp.isfinite(margins) & real, margins, LOWEST)
    return margins if raw else jax.nn.sigmoid(margins)


def _column_names(detector: Detector, columns: Iterable[object] | bool) -> list[str]:
    check_detector(detector)
    if detector._inputs is None:
        raise InputError(
            "This detector has no statistics of the inputs. Fit a default method on "
            f"32 rows or more that have a layer named {INPUT_LAYER!r} and a hidden one."
        )
    width = detector.layers[INPUT_LAYER]
    names = [*map(str, range(width) if isinstance(columns, bool) else columns)]
    if isinstance(columns, str) or len(names) != width or len(set(names)) != width:
        raise InputError(
            f"`columns` must be True, or {width} distinct names: one for each column "
            f"of the layer {INPUT_LAYER!r}, in their order."
        )
    return names


def explain(
    detector: Detector,
    activations: Activations,
    *,
    raw: bool = False,
    columns: Iterable[object] | bool = False,
) -> dict[str, jax.Array]:
    """Each layer's part in the score, `[n]` by name. The least part is most to blame.

    For `LatentGaussian` the parts multiply to the score. With `raw` they are positions
    on the ramp instead: 0 at the percentile `alpha`, 1 at `beta`, and unbounded. For
    every other method the `raw` parts add up to the raw score.

    Args:
      detector: From `fit`, `calibrate` or `load`.
      activations: The rows to explain.
      raw: Give unsaturated parts.
      columns: The names of the columns of the layer `"input"`, or True to number them.
        The result then has those in the place of the layers. A table's column is 1 at
        its training median, if `raw`, and below 0 past its limit. Otherwise it is the
        sigmoid of that.
    """
    if columns is not False:
        names = _column_names(detector, columns)
        margins = path.run(_column_margins, detector, activations, bool(raw))
        return dict(zip(names, jnp.unstack(margins, axis=-1), strict=True))
    name = "scores.parts" if raw else "scores.score_parts"
    return path.run(_part, detector, activations, name)


def p_value(
    detector: Detector, activations: Activations, *, groups: Groups = None
) -> jax.Array:
    """Each row's conformal p-value against the calibration rows, `[n]`.

    For a row like those, the chance of a p-value of `p` or less is at most `p`. A row
    that cannot be scored gets 0. With `groups`, it is compared with its own group.
    """
    check_groups(detector, groups, activations)
    result = path.run(_part, detector, activations, "p_value", groups=groups)
    if result is None:
        raise InputError(
            "P-values need held-out rows to compare with. Call "
            "jaxuq.calibrate(detector, held_out) first."
        )
    return result


def log_density(detector: Detector, activations: Activations) -> dict[str, jax.Array]:
    """Each layer's Gaussian log-density under every class, `[n, classes]` by name.

    The detector's method must be `LatentGaussian`. `score` does not need this, and is
    quicker: it evaluates the predicted class alone. A row that is not finite gets
    minus infinity.
    """
    check_detector(detector)
    if not isinstance(detector.method, LatentGaussian):
        raise InputError(
            f"{type(detector.method).__name__} has no densities. Fit with "
            "method=jaxuq.LatentGaussian()."
        )
    return path.run(_log_densities, detector, activations)


def _log_densities(detector: Detector, rows: Rows) -> dict[str, jax.Array]:
    def of_layer(name: str, gaussians: gaussian.Gaussians) -> jax.Array:
        x = rows.layers[name]
        valid = jnp.isfinite(x).all(1, keepdims=True)
        if rows.mask is not None:
            valid &= rows.mask[:, None]
        every = gaussian.log_density(gaussians, jnp.where(valid, x, 0))
        return jnp.where(valid & ~jnp.isnan(every), every, -jnp.inf)

    return {k: of_layer(k, x) for k, x in detector._state.gaussians.items()}


def _verdict(
    forward: Callable[..., Activations],
    detector: Detector,
    groups: Groups,
    /,
    *args: Any,
    **kwargs: Any,
) -> Verdict:
    rows = forward(*args, **kwargs)
    found = path.run(_part, detector, rows, "verdict", groups=groups)
    prediction = path.like_output(found.prediction, detector, rows)
    found = found._replace(prediction=prediction)
    return padding.like(found, dict(rows.layers), (args, kwargs))


@dataclasses.dataclass(frozen=True)
class _Guard:
    """`_verdict` in chunks. It hashes, as a pytree's static part must."""

    batch_size: int | None

    def __call__(
        self, forward: Any, detector: Detector, /, *args: Any, **kwargs: Any
    ) -> Verdict:
        groups = None
        if detector._by_group:  # Otherwise the keyword is the model's.
            check_groups(detector, kwargs.get("groups"))
            groups = ids(kwargs.pop("groups"))
        verdict = functools.partial(_verdict, forward, detector)
        return padding.call_in_chunks(verdict, self.batch_size, groups, *args, **kwargs)


def guard(
    forward: Callable[..., Activations],
    detector: Detector,
    *,
    batch_size: int | None = None,
) -> Callable[..., Verdict]:
    """Joins a model and its detector, so that one forward pass gives a `Verdict`.

    Args:
      forward: Maps inputs to `Activations`, as the result of `capture` does.
      detector: Fitted on what `forward` gives.
      batch_size: Outside `jit`, pad the rows to a few sizes and judge at most this many
        at a time, so that new sizes compile nothing and memory stays level. Every array
        argument must have the batch first.

    Returns:
      A function with the arguments of `forward`, to wrap in `jax.jit`. It is also a
      pytree: pass it to a jitted function to keep large weights out of the program.
      If the detector is calibrated by group, it also takes the keyword `groups`.
      For PyTorch, call it outside `jit`. Its verdict is then in NumPy arrays.
    """
    check_threshold(detector)
    padding.check_batch_size(batch_size)
    if hasattr(forward, "_only"):  # From `capture`, which can leave out other layers.
        forward = forward._only(detector.layers, batch_size)
    if jax.tree_util.all_leaves([forward]):
        forward = jax.tree_util.Partial(forward)
    return jax.tree_util.Partial(_Guard(batch_size), forward, detector)
