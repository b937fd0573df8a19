"""Scores and decisions. All of it works under `jit`, `vmap` and `grad`."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import jax
import jax.numpy as jnp

from jaxuq._core import padding
from jaxuq._core.types import Activations, InputError, PyTree
from jaxuq._detector import path
from jaxuq._detector.detector import Detector, check_detector, check_threshold, replaced
from jaxuq._detector.path import Rows
from jaxuq._methods import LatentGaussian
from jaxuq._methods.protocol import Scores, scores_of
from jaxuq._numerics import conformal, gaussian

T = TypeVar("T")
Detect = Literal["both", "errors", "novelty"]

LOWEST = float(jnp.finfo(jnp.float32).min)


class Verdict(NamedTuple):
    """For each input: the prediction, its `score`, and whether to `accept` it."""

    prediction: jax.Array
    score: jax.Array
    accepted: jax.Array


jax.export.register_namedtuple_serialization(Verdict, serialized_name="jaxuq.Verdict")


class Evaluation(NamedTuple):
    """Everything that one evaluation of some rows gives."""

    verdict: Verdict
    scores: Scores  # With the lowest scores for rows that are not `valid`.
    valid: jax.Array
    p_value: jax.Array | None

    def raw(self, detect: Detect) -> jax.Array:
        """The raw score for one question, or the method's only one."""
        found = None if detect == "both" else getattr(self.scores, detect)
        return self.scores.raw if found is None else found


def judge(detector: Detector, rows: Rows) -> Evaluation:
    """The one pure function behind every question, each of which takes a part of it."""
    method, calibration = detector.method, detector._calibration
    real = True if rows.mask is None else rows.mask[:, None]
    logits = method.output.canonical(jnp.where(real, rows.logits, 0))
    prediction = jnp.asarray(method.output.predict(logits))
    valid = jnp.isfinite(logits).all(1)
    if rows.mask is not None:
        valid &= rows.mask
    logits = jnp.where(valid[:, None], logits, 0)
    state = replaced(detector._state, calibration.learned if calibration else None)
    found = scores_of(method, state, Activations(rows.layers, logits))
    for total in jax.tree.leaves((found.raw, found.errors, found.novelty)):
        valid &= jnp.isfinite(total)

    def floored(tree: PyTree, lowest: float) -> PyTree:
        return jax.tree.map(lambda x: jnp.where(valid, x, lowest), tree)

    least = 0 if method.bounded else LOWEST
    scores = floored(found._replace(log_probabilities=None), LOWEST)._replace(
        score=floored(found.score, least),
        score_parts=floored(found.score_parts, least),
        log_probabilities=found.log_probabilities,
    )
    if calibration is None:  # `check_threshold` guards an unbounded method's verdict.
        accepted, p_value = scores.score > 0.5, None
    else:
        group = calibration.group(prediction)
        accepted = scores.raw >= calibration.threshold[group]
        held_out = conformal.Ranked(calibration.scores, calibration.counts)
        p_value = jnp.where(valid, conformal.p_value(held_out, scores.raw, group), 0)
    verdict = Verdict(prediction, scores.score, accepted & valid)
    return Evaluation(verdict, scores, valid, p_value)


def evaluate(detector: Detector, activations: Activations) -> Evaluation:
    """All of the `Evaluation` at once, for tables that show most of it."""
    return path.run(judge, detector, activations)


def _part(detector: Detector, rows: Rows, name: str) -> Any:
    return operator.attrgetter(name)(judge(detector, rows))


def _score(detector: Detector, rows: Rows, raw: bool, detect: Detect) -> jax.Array:
    found = judge(detector, rows)
    if not raw and (detect == "both" or getattr(found.scores, detect) is None):
        return found.verdict.score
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


def accept(detector: Detector, activations: Activations) -> jax.Array:
    """Whether to trust each prediction, `[n]` of bool.

    A calibrated detector uses its threshold. Until then, a method whose scores lie from
    0 to 1 accepts those above 0.5, and any other raises a `ValueError`.
    """
    check_threshold(detector)
    return path.run(_part, detector, activations, "verdict.accepted")


def explain(
    detector: Detector, activations: Activations, *, raw: bool = False
) -> dict[str, jax.Array]:
    """Each layer's part in the score, `[n]` by name. The least part is most to blame.

    For `LatentGaussian` the parts multiply to the score. With `raw` they are positions
    on the ramp instead: 0 at the percentile `alpha`, 1 at `beta`, and unbounded. For
    every other method the `raw` parts add up to the raw score.
    """
    name = "scores.parts" if raw else "scores.score_parts"
    return path.run(_part, detector, activations, name)


def p_value(detector: Detector, activations: Activations) -> jax.Array:
    """Each row's conformal p-value against the calibration rows, `[n]`.

    For a row like those, the chance of a p-value of `p` or less is at most `p`. A row
    that cannot be scored gets 0.
    """
    result = path.run(_part, detector, activations, "p_value")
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


def _guarded(
    forward: Callable[..., Activations], detector: Detector, /, *args: Any, **kw: Any
) -> Verdict:
    activations = forward(*args, **kw)
    prediction, score, accepted = path.run(_part, detector, activations, "verdict")
    return Verdict(path.like_output(prediction, activations), score, accepted)


@dataclasses.dataclass(frozen=True)
class _InChunks:
    """Calls its first argument in chunks. It hashes, as a pytree's static part must."""

    most: int

    def __call__(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return padding.call_in_chunks(function, self.most, *args, **kwargs)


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
    """
    check_threshold(detector)
    padding.check_batch_size(batch_size)
    if hasattr(forward, "_only"):  # From `capture`, which can leave out other layers.
        forward = forward._only(detector.layers, batch_size)
    if jax.tree_util.all_leaves([forward]):
        forward = jax.tree_util.Partial(forward)
    guarded = jax.tree_util.Partial(_guarded, forward, detector)
    if batch_size is None:
        return guarded
    return jax.tree_util.Partial(_InChunks(batch_size), guarded)
