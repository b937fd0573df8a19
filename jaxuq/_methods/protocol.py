"""What a detection method provides, and how the library calls it."""

import abc
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.checks import LARGEST_NORM
from jaxuq._core.types import Activations, Array, InputError, PyTree
from jaxuq._data import accumulation, reservoir
from jaxuq._data.reservoir import Sample
from jaxuq._data.stream import Stream
from jaxuq._kinds import CLASSES, Output
from jaxuq._kinds.forms import LogitsNeed
from jaxuq._methods.shared.growth import Growth

_FARTHEST = 6e4  # Of a coordinate, so that float16 holds it and float32 its square.


class NoSpaceError(InputError):
    """The method cannot `embed` rows."""


class Scores(NamedTuple):
    """What `Method.evaluate` may return. Arrays are `[n]`, higher for more trust.

    Attributes:
      raw: The unsaturated score. Where it is not finite, the row is rejected.
      parts: Each layer's part in `raw`, for `explain`.
      score: What `jaxuq.score` gives, in the order of `raw`. By default the sigmoid of
        `raw` for a `bounded` method, and `raw` itself for any other.
      score_parts: The `parts` on that scale, with the same default.
      errors: A raw score for misclassification alone. By default, `raw`.
      novelty: A raw score for out-of-distribution inputs alone. By default, `raw`.
      log_probabilities: `[n, classes]`, for `assess` and `label_set`, or for
        `MULTI_LABEL` those of no and yes, `[n, labels, 2]`. By default they come from
        the logits.
      support: Below 0 outside the support of the training data. From there on, `assess`
        takes the probabilities towards those of a guess, and is half way at −1.5. Below
        −1 a row is junk, which a calibrated detector rejects before any other.
      error_terms: For a regressor, `[n, outputs, terms]`: estimates of each error's
        size, none negative, whose sum is positive. It sets the widths of intervals, and
        `calibrate` weighs the terms if it has rows to spare. By default there is one,
        `Method.error_scale`. With `[n, outputs, 2, terms]`, errors below and above the
        prediction each have their own.
      error_growth: `[n, outputs]`, a factor on those terms and on the model's own.
    """

    raw: jax.Array
    parts: Mapping[str, jax.Array]
    score: jax.Array | None = None
    score_parts: Mapping[str, jax.Array] | None = None
    errors: jax.Array | None = None
    novelty: jax.Array | None = None
    log_probabilities: jax.Array | None = None
    support: jax.Array | None = None
    error_terms: jax.Array | None = None
    error_growth: jax.Array | Growth | None = None

    def for_each_row(self) -> "Scores":
        """Without the arrays that have more than one number for a row."""
        return self._replace(
            log_probabilities=None, error_terms=None, error_growth=None
        )


@dataclasses.dataclass(frozen=True)
class Method(abc.ABC):
    """A detection method: a frozen dataclass of settings, with no fitted state in it.

    A subclass writes `evaluate` and one way to fit:

    - `fit`, on a sample of at most `rows` training rows (a setting of that name, or
      65,536);
    - `init`, `update`, `merge` and `finalize`, on every row in constant memory;
    - `fit_stream`, for several passes;
    - none, if it learns nothing from the training rows.

    The state is arrays in dicts, tuples, lists and `NamedTuple`s.

    Attributes:
      layers: The names of the layers to use. By default, all that `fit` is given.
      output: What the model's output is: `CLASSES`, `MULTI_LABEL`, `REGRESSION` or
        `MARKED`.
      bounded: Whether scores lie from 0 to 1, and those above ½ are accepted until the
        detector is calibrated.
      needs_layers: Whether it reads hidden layers.
      needs_labels: Whether the fit reads labels. Where there are none, it gets zeros.
      needs_logits: What it reads of the logits: `"nothing"`, so they may be absent,
        as `[n, 0]`; their `"order"`, which probabilities keep; their `"differences"`,
        which log-probabilities keep; or their `"values"`. Outputs that have lost this
        are refused.
      needs_finite: Whether `evaluate` must get zeros for a row that is not finite. If
        NaN can reach no other row and stall no loop, False saves a copy of each layer.
      protects_classes: Whether `calibrate` raises the low scores of a predicted class
        that would otherwise lose most of its rows. Such a method gives no `score`.
      reads_input: Whether the detector rejects rows whose layer `"input"` is past the
        training inputs' limits. Such a method is `bounded`, and gives no `score`. No
        method is shown that layer unless it is the only one, or, without this, unless
        `layers` names it.
      rereads: Whether `fit_stream` makes more than one pass.
      tunable: Settings that the fit does not read, which `Detector.retune` may change.
    """

    layers: Sequence[str] | None = dataclasses.field(default=None, kw_only=True)

    output: ClassVar[Output] = CLASSES
    bounded: ClassVar[bool] = False
    needs_layers: ClassVar[bool] = True
    needs_labels: ClassVar[bool] = True
    needs_logits: ClassVar[LogitsNeed] = "order"
    needs_finite: ClassVar[bool] = True
    protects_classes: ClassVar[bool] = False
    reads_input: ClassVar[bool] = False
    rereads: ClassVar[bool] = False
    tunable: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        if self.layers is not None:  # Settings are static under `jit`, so must hash.
            names = [self.layers] if isinstance(self.layers, str) else self.layers
            object.__setattr__(self, "layers", tuple(names))

    @property
    def scores_novelty(self) -> bool:
        """Whether its scores tell familiar inputs from new ones, for `assess`."""
        return not self.output.marks_errors

    @abc.abstractmethod
    def evaluate(
        self, state: PyTree, activations: Activations
    ) -> jax.Array | Mapping[str, jax.Array] | Scores:
        """Scores finite float32 rows, under `jit`. A row must not depend on others.

        Returns:
          The raw score `[n]`, or a dict of each layer's part in it, or `Scores`.
        """

    def embed(self, state: PyTree, activations: Activations) -> Array:
        """The rows as points of a space where like inputs lie near, `[n, dimensions]`.

        It runs under `jit`. `discover`, `adapt` and `nearest` need it, and without it
        `update` learns nothing of where the model errs. The training rows
        should lie around the origin, with a mean squared length of about 1.
        """
        raise NoSpaceError(
            f"{type(self).__name__} has no space in which to compare rows. Fit with no "
            "`method`, or for a regressor with method=jaxuq.LatentRegression()."
        )

    def fit(self, sample: Sample) -> PyTree:
        """The state for a sample of the training rows. It runs outside `jit`."""
        raise self._missing("fit")

    def summarize(
        self, activations: Activations, labels: np.ndarray
    ) -> tuple[Activations, Array]:
        """What the sample keeps of a NumPy batch: not a whole vocabulary, say."""
        return activations, labels

    def init(self, example: Activations) -> PyTree:
        """The statistics of no rows, for rows of the widths of `example`."""
        raise self._missing("init")

    def update(
        self, statistics: PyTree, activations: Activations, labels: Array, mask: Array
    ) -> PyTree:
        """Adds the rows where `mask` is true, under `jit`. The others are zeros."""
        raise self._missing("update")

    def merge(self, a: PyTree, b: PyTree) -> PyTree:
        """The statistics of the rows of both, under `jit`."""
        raise self._missing("merge")

    def finalize(self, statistics: PyTree) -> PyTree:
        """The state for the statistics of all rows. It runs outside `jit`."""
        raise self._missing("finalize")

    def fit_stream(self, stream: Stream) -> PyTree:
        """The state for the training rows. Each iteration of `stream` is one pass."""
        if self.writes("fit"):
            rows = getattr(self, "rows", reservoir.ROWS)
            sample, _ = reservoir.draw(
                stream, rows, self.summarize, self._working_values
            )
            return self.fit(sample)
        if any(map(self.writes, ("init", "update", "merge", "finalize"))):
            return self.finalize(accumulation.accumulate(self, stream))
        for _ in stream:  # Bad rows are refused as ever.
            pass
        return {}

    def learn(
        self, state: PyTree, held_out: Activations, labels: Array
    ) -> Mapping[str, PyTree]:
        """New values for some fields of the state, from labelled held-out rows.

        `calibrate` passes some of its rows, in NumPy, and sets thresholds on the rest.
        """
        return {}

    def rows_to_tune(self, state: PyTree, held_out: int) -> int:
        """How many of so many labelled rows are worth taking from the guarantees.

        They go to `learn`, and set the label sets' temperature, which needs few.
        """
        return held_out // (2 if self.writes("learn") else 16)

    def error_scale(self, state: PyTree, raw: Array) -> jax.Array:
        """A regressor's expected error at these raw scores, `[n, outputs]` or `[n, 1]`.

        It sets the widths of intervals, up to a factor for each output, unless
        `evaluate` gives `Scores.error_terms`.
        """
        return jnp.ones((raw.shape[0], 1), jnp.float32)

    def target_limits(self, state: PyTree) -> Array | None:
        """The least and greatest possible targets, `[outputs, 2]`, where intervals end.

        `calibrate` drops any that a held-out target passes.
        """
        return None

    def rejected_classes(self, state: PyTree) -> Sequence[int]:
        """The classes whose predictions are never accepted, so need no threshold."""
        return []

    def unused_layers(self, state: PyTree) -> Sequence[str]:
        """The layers that have no weight in the score, so are never to blame."""
        return []

    def writes(self, name: str) -> bool:
        """Whether this method's class overrides the function `name`."""
        return getattr(type(self), name) is not getattr(Method, name)

    def _names(self, layer: str) -> bool:
        """Whether its settings ask for this layer by name."""
        return layer in (self.layers or ())

    def _working_values(self, rows: int, layers: int, classes: int) -> int:
        """How many floats `fit` holds beyond copies of the sample and of one layer."""
        return 0

    def _missing(self, name: str) -> InputError:
        return InputError(
            f"{type(self).__name__} has no `{name}`. Write `fit`, or all of `init`, "
            "`update`, `merge` and `finalize`."
        )


def fit_state(method: Method, stream: Stream) -> PyTree:
    """The state on the device, for a stream of just the layers that `method` uses."""
    name = type(method).__name__
    if method.needs_layers and not stream.signature.widths:
        raise InputError(
            f"{name} needs at least one hidden layer. With logits alone, use "
            "MaxSoftmax."
        )
    state = method.fit_stream(stream)
    try:
        return jax.tree.map(jnp.asarray, state)
    except TypeError as error:
        raise InputError(
            f"The state of {name} must hold arrays alone, but: {error}"
        ) from error


def summed(parts: Mapping[str, jax.Array], valid: jax.Array | bool = True) -> Scores:
    """The sum of `parts`, with the rows that are not `valid` rejected."""
    return Scores(jnp.where(valid, sum(parts.values()), -jnp.inf), parts)


def _as_scores(method: Method, found: PyTree, rows: int) -> Scores:
    if isinstance(found, Mapping):
        found = summed(found)
    elif not isinstance(found, Scores):
        found = Scores(found, {type(method).__name__: found})
    for x in jax.tree.leaves(found.for_each_row()):
        if jnp.shape(x) != (rows,):
            raise InputError(
                f"{type(method).__name__}.evaluate gave a score of shape "
                f"{jnp.shape(x)} for {rows} rows. Give one number for each row."
            )
    found = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), found)
    squash = jax.nn.sigmoid if method.bounded else jnp.asarray
    return found._replace(
        parts=dict(found.parts),
        score=squash(found.raw) if found.score is None else found.score,
        score_parts=dict(found.score_parts or jax.tree.map(squash, found.parts)),
    )


def _zeroed(x: Array, keep: Array) -> jax.Array:
    return jnp.where(keep[:, None], x, 0)


@jax.custom_jvp
def zeroed_for_gradients(x: Array, keep: Array) -> Array:
    """`x` itself, but `_zeroed` where it is differentiated."""
    return x


zeroed_for_gradients.defjvp(
    lambda xs, tangents: (_zeroed(*xs), _zeroed(tangents[0], xs[1]))
)


def _admitted(
    method: Method, activations: Activations
) -> tuple[Activations, jax.Array]:
    """The layers that `method` reads, and which rows are finite and can be squared.

    The others become zeros, which keeps other rows and all gradients finite.
    """
    layers = {
        name: x
        for name, x in activations.layers.items()
        if method.layers is None or name in method.layers
    }
    valid = jnp.ones(activations.logits.shape[0], bool)
    zeroed = _zeroed if method.needs_finite else zeroed_for_gradients
    for name, x in layers.items():
        if method.needs_layers:
            in_range = jnp.square(x).sum(1) < LARGEST_NORM**2
            layers[name] = zeroed(x, in_range)
        else:  # A sum is finite only if its terms are, and is quicker to test.
            in_range = jnp.isfinite(x.sum(1))
        valid &= in_range
    return Activations(layers, activations.logits), valid


@functools.partial(jax.jit, static_argnums=0)  # Every question shares one trace.
def scores_of(method: Method, state: PyTree, activations: Activations) -> Scores:
    """`method.evaluate` with its defaults, for finite logits and any layers.

    A row whose layers are not finite, or too large to square, gets a `raw` of -∞.
    """
    admitted, valid = _admitted(method, activations)
    scores = _as_scores(method, method.evaluate(state, admitted), valid.shape[0])
    return scores._replace(raw=jnp.where(valid, scores.raw, -jnp.inf))


def points_of(
    method: Method, state: PyTree, activations: Activations
) -> tuple[jax.Array, jax.Array]:
    """`method.embed` likewise, and which rows are valid. The others lie at 0."""
    admitted, valid = _admitted(method, activations)
    points = jnp.clip(method.embed(state, admitted), -_FARTHEST, _FARTHEST)
    valid &= jnp.isfinite(points).all(1)
    return _zeroed(points, valid), valid


def with_raw(method: Method, scores: Scores, raw: jax.Array) -> Scores:
    """With another raw score, whose gain is shared equally among the parts."""
    gain = jnp.where(jnp.isfinite(raw), raw - scores.raw, 0)
    parts = {name: x + gain / len(scores.parts) for name, x in scores.parts.items()}
    squash = jax.nn.sigmoid if method.bounded else jnp.asarray
    score, score_parts = jax.tree.map(squash, (raw, parts))
    return scores._replace(raw=raw, parts=parts, score=score, score_parts=score_parts)
