"""Several methods' scores as one, with no outlier data."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxuq._core.checks import Signature
from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, Array, InputError, PyTree
from jaxuq._data import reservoir
from jaxuq._data.stream import Stream, TrainingRows
from jaxuq._kinds.forms import LogitsNeed
from jaxuq._methods.protocol import Method, Scores, fit_state, scores_of, summed
from jaxuq._methods.registry import register_method
from jaxuq._methods.shared import validation
from jaxuq._numerics import weighted

_ASIDE = 4096  # Rows set aside, or a quarter of them all if that is fewer.
_ODDS = np.linspace(-5, 5, 21, dtype=np.float32)  # Saved files depend on these.


@saved_as("combined.State")
class State(NamedTuple):
    """Past the knots, log-odds follow the line from the middle one through the last."""

    members: tuple[PyTree, ...]
    knots: Array  # [members, 21], each raw score's quantiles at the log-odds `_ODDS`
    threshold: Array  # [1]


def _knots(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Knots that tie are spread from the middle, so that they strictly increase."""
    knots = weighted.quantile(scores, special.expit(_ODDS), weights).astype(np.float32)
    middle = len(knots) // 2
    # Steps follow the knots' spacing, and so neither their units nor their origin.
    gaps = np.diff(knots)
    typical = np.median(gaps[gaps > 0]) if gaps.any() else abs(knots[0]) or 1
    steps = np.maximum(1e-4 * typical, 4 * np.spacing(np.abs(knots)))
    for i in range(middle, len(knots) - 1):
        knots[i + 1] = max(knots[i + 1], knots[i] + steps[i])
    for i in range(middle, 0, -1):
        knots[i - 1] = min(knots[i - 1], knots[i] - steps[i])
    return knots


def _log_rank(knots: Array, raw: jax.Array) -> jax.Array:
    """The log of the share of scores below `raw`. Its odds run on past the knots."""
    low, middle, high = knots[0], knots[len(knots) // 2], knots[-1]
    valid = jnp.isfinite(raw)
    raw = jnp.where(valid, raw, middle)
    inside = jnp.clip(raw, low, high)
    beyond = (raw - inside) / jnp.where(raw < low, middle - low, high - middle)
    odds = jnp.interp(inside, knots, _ODDS) + _ODDS[-1] * beyond
    return jnp.where(valid, jax.nn.log_sigmoid(odds), -jnp.inf)


@register_method("combined")
@dataclasses.dataclass(frozen=True)
class Combined(Method):
    """Several methods as one, by Fisher's combination of their p-values.

    Some training rows are set aside, and the methods are fitted to the rest. Each raw
    score becomes the logarithm of its rank among the right answers set aside, so that
    no method's trust can outweigh another's alarm. The score is the sigmoid of their
    weighted mean, shifted to be above 0.5 for 95% of those right answers.
    It takes each method's one raw score, as fitted: held-out labels tune none of them.

    Attributes:
      methods: Any other methods, each with its own settings and `layers`.
      weights: A positive number for each. By default they are equal.

    References:
      Fisher, Statistical Methods for Research Workers, 1932.

    Examples:
      >>> from jaxuq import LatentGaussian, Margin
      >>> Combined([LatentGaussian(), Margin()]).weights
      (1.0, 1.0)
    """

    methods: Sequence[Method]
    weights: Sequence[float] | None = None

    rereads = True
    bounded = True

    @property
    def needs_layers(self) -> bool:  # type: ignore[override]
        return any(method.needs_layers for method in self.methods)

    @property
    def needs_logits(self) -> LogitsNeed:  # type: ignore[override]
        needs = (method.needs_logits for method in self.methods)
        return max("order", *needs, key=get_args(LogitsNeed).index)

    def __post_init__(self) -> None:
        super().__post_init__()
        methods = self.methods if isinstance(self.methods, Sequence) else ()
        if not methods or not all(isinstance(m, Method) for m in methods):
            raise InputError(
                "Combined takes a list of methods, such as [jaxuq.LatentGaussian(), "
                f"jaxuq.Margin()], not {self.methods!r}."
            )
        if any(isinstance(m, Combined) for m in methods):
            raise InputError("Combined does not nest. List all the methods in one.")
        for member in methods:
            member.output.require("Combined")
        given = np.ones(len(methods)) if self.weights is None else self.weights
        weights = np.asarray(given, float)
        positive = (weights > 0) & (weights < np.inf)
        if weights.shape != (len(methods),) or not positive.all():
            raise InputError(
                f"`weights` needs a positive number for each of the {len(methods)} "
                f"methods, not {self.weights!r}."
            )
        object.__setattr__(self, "methods", tuple(methods))
        object.__setattr__(self, "weights", tuple(weights.tolist()))

    def _names(self, layer: str) -> bool:
        return super()._names(layer) or any(m._names(layer) for m in self.methods)

    def _raw(self, members: PyTree, activations: Activations) -> list[jax.Array]:
        pairs = zip(self.methods, members, strict=True)
        return [scores_of(m, state, activations).raw for m, state in pairs]

    def _parts(self, state: State, raw: list[jax.Array]) -> dict[str, jax.Array]:
        weights = np.array(self.weights, np.float32)
        weights /= weights.sum()
        return {
            f"{i}:{type(method).__name__}": weights[i]
            * (_log_rank(state.knots[i], raw[i]) - state.threshold[0])
            for i, method in enumerate(self.methods)
        }

    def fit_stream(self, stream: Stream) -> State:
        signatures = [stream.signature.narrowed(m.layers) for m in self.methods]
        quarter = stream.mapped(lambda r: r.take(reservoir.priority(r) < 2**30))
        aside, priorities = reservoir.draw(quarter, _ASIDE)
        validation.check_size(aside.correct.sum())

        def rest(signature: Signature, rows: TrainingRows) -> TrainingRows:
            layers = {k: rows.activations.layers[k] for k, _ in signature.widths}
            rows = rows._replace(
                activations=Activations(layers, rows.activations.logits)
            )
            return rows.take(~np.isin(reservoir.priority(rows), priorities))

        members = tuple(
            fit_state(method, stream.mapped(functools.partial(rest, shape), shape))
            for method, shape in zip(self.methods, signatures, strict=True)
        )
        raw = np.array(jax.jit(self._raw)(members, aside.activations))
        usable = aside.correct & np.isfinite(raw).all(0)
        raw, weights = raw[:, usable], aside.weights[usable]
        if not raw.size:
            raise InputError("No row set aside can be scored by every method.")
        knots = np.stack([_knots(scores, weights) for scores in raw])
        state = State(members, knots, np.zeros(1, np.float32))
        parts = jax.jit(self._parts)(state._replace(members=()), list(raw))
        total = np.sum(list(parts.values()), 0)
        return state._replace(threshold=validation.threshold(total, weights))

    def evaluate(self, state: State, activations: Activations) -> Scores:
        return summed(self._parts(state, self._raw(state.members, activations)))

    def rejected_classes(self, state: State) -> list[int]:
        pairs = zip(self.methods, state.members, strict=True)
        return sorted({k for m, member in pairs for k in m.rejected_classes(member)})
