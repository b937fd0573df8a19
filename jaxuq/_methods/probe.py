"""A linear probe that learns from hidden layers whether an answer is right."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._data.reservoir import Sample
from jaxuq._kinds import CLASSES, MARKED, Output
from jaxuq._methods.protocol import Method, Scores, summed
from jaxuq._methods.registry import register_method
from jaxuq._methods.shared import lengths, settings
from jaxuq._numerics import logistic, matrices, pca, weighted

_LOGITS = "logits"
_AXES, _SPACE_AXES = 256, 64
_FEWEST = 5  # Of right answers, and of wrong ones.
_WIDEST_GAP = 30.0  # Between logits. A masked class would otherwise be an outlier.
_LOGIT_SCALE = 10.0  # Its square divides the penalty on what the logits say.


@saved_as("probe.Reader")
class Reader(NamedTuple):
    """A part of the log-odds: `(clip(x, low, high) − mean) · slopes + share`."""

    low: Array  # [width]
    high: Array  # [width]
    mean: Array  # [width]
    slopes: Array  # [width]
    share: Array  # [1], of the intercept


@saved_as("probe.Extent")
class Extent(NamedTuple):
    """How long a layer's rows are, from each unit's minimum and once standardised.

    Neither depends on the layer's origin. After a ReLU, the first is the plain length.
    """

    minimum: Array  # [width]
    mean: Array  # [width]
    scale: Array  # [width]
    from_minimum: lengths.Range
    standardized: lengths.Range

    def support(self, x: Array) -> jax.Array:
        """0 within both ranges. Half a spread past either, it is −1: junk."""
        standard = (x - self.mean[None]) * self.scale[None]
        beyond = (
            lengths.beyond(self.from_minimum, x - self.minimum[None]),
            lengths.beyond(self.standardized, standard),
        )
        return -2 * jnp.maximum(jnp.abs(beyond[0]), beyond[1])


@saved_as("probe.Readers")
class Readers(NamedTuple):
    used: dict[str, Reader]
    unused: dict[str, Array]  # [1], each layer's validation loss when read alone
    extents: dict[str, Extent] | None = None  # Of every layer
    axes: dict[str, Array] | None = None  # [width, dimensions], of the used layers


class _Inputs(NamedTuple):
    """Centred rows on a few axes, and each source's map from its own units to these."""

    rows: np.ndarray  # [n, axes]
    maps: dict[str, np.ndarray]  # {name: [width, axes]}


def _confidence(logits: Array, classes: bool) -> Array:
    """A few measures `[n, k]` of how sure the logits are, in NumPy or JAX."""
    xp = logits.__array_namespace__()
    if logits.shape[1] < 2:
        return xp.concat([logits, abs(logits)], axis=1)
    largest = logits.max(1)
    gaps = xp.maximum(logits - largest[:, None], -_WIDEST_GAP)
    is_top = logits.argmax(1)[:, None] == xp.arange(logits.shape[1])[None]
    others = xp.where(is_top, 0, xp.exp(gaps))
    rest = others.sum(1)
    entropy = xp.log1p(rest) - (others * gaps).sum(1) / (1 + rest)
    found = [-xp.log(rest), -xp.log(others.max(1)), entropy]
    if not classes:
        found += [largest + xp.log1p(rest), xp.abs(logits).min(1)]
    return xp.stack(found, axis=1)


def _scale(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """What gives each unit a variance of 1, or 0 if it has none."""
    spread = weighted.std(x, weights)
    varies = (x.max(0) > x.min(0)) & (spread > 0)
    return np.divide(1, spread, out=np.zeros_like(spread), where=varies)


def _extent(x: np.ndarray, weights: np.ndarray) -> Extent:
    mean, scale = (f(x, weights).astype(np.float32) for f in (weighted.mean, _scale))
    minimum = x.min(0).astype(np.float32)
    ranges = lengths.fit(x - minimum), lengths.fit((x - mean) * scale)
    return Extent(minimum, mean, scale, *ranges)


def _standardized(name: str, x: np.ndarray, weights: np.ndarray) -> _Inputs:
    """With unit variance in each unit, on the leading axes."""
    scale = _scale(x, weights)
    rows = (x - weighted.mean(x, weights)) * scale
    if x.shape[1] <= _AXES:
        return _Inputs(rows, {name: np.diag(scale)})
    axes = np.asarray(pca.fit(rows, _AXES).axes)
    return _Inputs(rows @ axes, {name: scale[:, None] * axes})


def _joined(parts: list[_Inputs], most: int | None = None) -> _Inputs:
    """Side by side, and then on at `most` so many axes."""
    rows = np.hstack([part.rows for part in parts])
    if most and rows.shape[1] > most:
        axes = np.asarray(pca.fit(rows, most).axes)
    else:
        axes = np.eye(rows.shape[1], dtype=np.float32)
    blocks = np.split(axes, np.cumsum([part.rows.shape[1] for part in parts])[:-1])
    maps = {
        name: x @ block
        for part, block in zip(parts, blocks, strict=True)
        for name, x in part.maps.items()
    }
    return _Inputs(rows @ axes, maps)


def _check(sample: Sample) -> None:
    rows, right = len(sample.labels), int(sample.labels.sum())
    if min(right, rows - right) < _FEWEST:
        advice = (
            "Mark answers that the model was not trained on, or harder ones."
            if 2 * right > rows
            else "Check the marks, which are true where right, or add easier rows."
        )
        raise InputError(
            f"Probe learns from at least {_FEWEST} right answers and {_FEWEST} wrong "
            f"ones, but of these {rows}, {right} are right. {advice}"
        )
    if _LOGITS in sample.activations.layers:
        raise InputError("Probe calls one of its parts 'logits'. Rename that layer.")


@register_method("probe")
@dataclasses.dataclass(frozen=True)
class Probe(Method):
    """The probability that an answer is right, by logistic regression on hidden layers.

    It serves any model whose answers can be marked: generation, multi-label models,
    retrieval. Fit it on answers that the model was not trained on. The raw score is the
    log-odds, and `explain` gives each layer's part in it.

    Units are standardised, and clipped to the range that they had in fitting. A layer
    is read on 256 principal axes, and several on 512. Logits add the top class's
    log-odds, its margin and the entropy; with `labels="right"` also their log-sum-exp
    and the smallest in size, which is a multi-label model's closest call. A single
    column is read as it is, and by its size.

    Layers are ranked by how well each does alone. Approximate leave-one-out
    cross-validation then picks the best 1, 2, 4, ... of them, and the ridge penalty.

    Once calibrated, it rejects as junk a row whose length in any layer is far from that
    of any training row, once standardised or measured from each unit's minimum.

    Attributes:
      labels: `"right"`, for one boolean a row, or `"classes"`, for true classes, which
        mark the top logit.
      rows: The most training rows to sample.

    Examples:
      >>> import jaxuq
      >>> hidden = np.random.default_rng(0).normal(size=(500, 8))
      >>> rows, right = Activations({"block": hidden}), hidden[:, 0] > 0
      >>> detector = jaxuq.fit(rows, right, Probe())
      >>> bool(np.mean(jaxuq.accept(detector, rows) == right) > 0.95)
      True

    References:
      Alain and Bengio, Understanding intermediate layers using linear classifier
      probes, 2016. Azaria and Mitchell, The Internal State of an LLM Knows When It's
      Lying, 2023.
    """

    _: dataclasses.KW_ONLY
    labels: str = "right"
    rows: int = 2**14

    bounded = True
    scores_novelty = False

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.check_count(self, "rows", 2 * _FEWEST)
        if not isinstance(self.labels, str) or self.labels not in ("right", "classes"):
            raise InputError(
                f"`labels` says what the labels are, 'right' or 'classes', not "
                f"{self.labels!r}. The labels themselves go to `fit`."
            )

    @property
    def output(self) -> Output:  # type: ignore[override]
        return CLASSES if self.labels == "classes" else MARKED

    @property
    def needs_logits(self) -> str:  # type: ignore[override]
        return "order" if self.labels == "classes" else "nothing"

    def summarize(
        self, activations: Activations, labels: np.ndarray
    ) -> tuple[Activations, Array]:
        layers, logits = activations.layers, activations.logits
        classes = self.labels == "classes"
        right = CLASSES.correct(logits, labels) if classes else labels
        return Activations(layers, _confidence(logits, classes)), right

    def fit(self, sample: Sample) -> Readers:
        _check(sample)
        right, weights = sample.labels.astype(bool), sample.weights.astype(np.float64)
        weights *= weights.sum() / (weights @ weights)  # To the effective sample size.
        sources = {k: np.asarray(x) for k, x in sample.activations.layers.items()}
        layers = {k: _standardized(k, x, weights) for k, x in sources.items()}
        beside = []
        if sample.activations.logits.shape[1]:
            sources[_LOGITS] = np.asarray(sample.activations.logits)
            said = _standardized(_LOGITS, sources[_LOGITS], weights)
            beside = [jax.tree.map(lambda x: _LOGIT_SCALE * x, said)]

        def trial(names: list[str]) -> tuple[logistic.Fit, Mapping[str, np.ndarray]]:
            hidden = _joined([layers[name] for name in names], 2 * _AXES)
            inputs = _joined([hidden, *beside])
            return logistic.validated(inputs.rows, right, weights), inputs.maps

        alone = {name: trial([name]) for name in layers}
        ranked = sorted(alone, key=lambda name: alone[name][0].loss)
        best, maps = alone[ranked[0]]
        while (count := len(maps) - len(beside)) < len(ranked):
            wider = trial(ranked[: 2 * count])
            if wider[0].loss >= best.loss:
                break
            best, maps = wider

        def reader(x: np.ndarray, to_axes: np.ndarray) -> Reader:
            mean, share = weighted.mean(x, weights), [best.intercept / len(maps)]
            found = x.min(0), x.max(0), mean, to_axes @ best.slopes, share
            return Reader(*(np.asarray(x, np.float32) for x in found))

        space = _joined([layers[name] for name in maps if name in layers], _SPACE_AXES)
        length = np.sqrt(np.square(space.rows).sum(1).mean()) or 1
        return Readers(
            {name: reader(sources[name], x) for name, x in maps.items()},
            {k: np.full(1, alone[k][0].loss, "f4") for k in ranked if k not in maps},
            {k: _extent(sources[k], weights) for k in ranked},
            {k: np.asarray(x / length, np.float32) for k, x in space.maps.items()},
        )

    def evaluate(self, state: Readers, activations: Activations) -> Scores:
        said = _confidence(jnp.asarray(activations.logits), self.labels == "classes")
        sources = {**activations.layers, _LOGITS: said}
        parts = {name: jnp.zeros(said.shape[0]) for name in state.unused}
        for name, (low, high, mean, slopes, share) in state.used.items():
            x = jnp.clip(sources[name], low[None], high[None]) - mean[None]
            parts[name] = matrices.dot(x, slopes) + share
        if state.extents is None:
            return summed(parts)
        supports = [x.support(sources[k]) for k, x in state.extents.items()]
        return summed(parts)._replace(support=jnp.stack(supports).min(0))

    def embed(self, state: Readers, activations: Activations) -> Array:
        if state.axes is None:
            return super().embed(state, activations)

        def part(name: str, axes: Array) -> jax.Array:
            low, high, mean, *_ = state.used[name]
            x = jnp.clip(activations.layers[name], low[None], high[None])
            return matrices.dot(x - mean[None], axes)

        return functools.reduce(jnp.add, map(part, state.axes, state.axes.values()))

    def unused_layers(self, state: Readers) -> list[str]:
        return list(state.unused)
