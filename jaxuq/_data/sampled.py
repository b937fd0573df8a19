"""A stream that samples its first pass, to recognise the same model later."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxuq._core.types import Activations
from jaxuq._data import reservoir, stream
from jaxuq._data.origin import axes, head
from jaxuq._kinds import Output

_HEAD_INPUT = "logits:input"  # As `capture` names it.
_MOST_OF_ERROR = 0.2
_MASKED_BELOW = -1e3  # Half precision masks classes with -1e4.
_LEAST_PROBABILITY, _LEAST_IN_FLOAT16 = 1e-36, 1e-4  # Smaller ones have lost digits.


class _Sample:
    """The rows of least priority so far, which batching and sharding do not change."""

    def __init__(self, example: Activations, names: Sequence[str], size: int) -> None:
        self._names = names
        self.columns = head.sampled_columns(example.logits.shape[1])
        self._priority = np.full(size, np.iinfo(np.uint32).max, np.uint32)
        self._rows = jax.tree.map(
            lambda x: np.zeros((size, x.shape[1]), np.float32), self._read(example)
        )

    def _read(self, rows: Activations) -> Activations:
        layers = {name: rows.layers[name] for name in self._names}
        return Activations(layers, np.asarray(rows.logits)[:, self.columns])

    def update(self, rows: Activations, priority: np.ndarray) -> None:
        size = len(self._priority)
        new = np.flatnonzero(priority < self._priority.max())
        if not len(new):
            return
        kept = np.zeros(size + len(new), bool)
        kept[np.argpartition(np.r_[self._priority, priority[new]], size)[:size]] = True
        slots, new = np.flatnonzero(~kept[:size]), new[kept[size:]]
        self._priority[slots] = priority[new]
        for target, source in zip(
            *map(jax.tree.leaves, (self._rows, self._read(rows))), strict=True
        ):
            target[slots] = source[new]

    def merged(self, source: stream.Stream) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The layers and outputs of the sample of all processes, in random order."""

        def merge(a: Any, b: Any) -> Any:
            both = jax.tree.map(lambda *xs: np.concatenate(xs), a, b)
            best = np.argsort(both[0])[: len(a[0])]
            return jax.tree.map(lambda x: x[best], both)

        priority, rows = source.merge_processes(merge, (self._priority, self._rows))
        filled = np.count_nonzero(priority < np.iinfo(np.uint32).max)
        order = np.argsort(priority)[:filled]
        return jax.tree.map(lambda x: x[order], (rows.layers, rows.logits))


class SampledStream(stream.Stream):
    """Keeps rows of the first pass, to recover the model's head and principal axes."""

    _samples: tuple[_Sample, _Sample] | None = None

    def __iter__(self) -> Iterator[stream.TrainingRows]:
        if self._samples is not None:
            yield from super().__iter__()
            return
        example, widths = self.blank().activations, dict(self.signature.widths)
        names = [_HEAD_INPUT] if _HEAD_INPUT in widths else [*widths]
        names = [x for x in names if widths[x] <= head.WIDEST and self.given.classes]
        size = head.rows_needed(max((widths[x] for x in names), default=0))
        samples = _Sample(example, names, size), _Sample(example, [*widths], axes.ROWS)
        for rows in super().__iter__():
            priority = reservoir.priority(rows)
            for sample in samples:
                sample.update(rows.activations, priority)
            yield rows
        self._samples = samples

    def heads(self, forms: np.ndarray, error: np.ndarray) -> dict[str, head.Head]:
        """The head, under the name of its layer, for outputs of these `forms`.

        A layer that has memorised the targets also gives any other outputs that match
        them, such as an ensemble's mean. So a head must fit far within their `error`.
        """
        if self._samples is None or not self.given.classes or not self.given.widths:
            return {}
        found = head.find(*self._for_head(self._samples[0], forms))
        columns, outputs = self._samples[0].columns, np.array([self.signature.classes])
        return {
            name: x._replace(columns=columns[x.columns], outputs=outputs)
            for name, x in found.items()
            if x.noise < _MOST_OF_ERROR * error
        }

    def behind_link(self, forms: np.ndarray) -> str | None:
        """The layer that the outputs come from by a head which is not affine."""
        if self._samples is None or not self.given.classes or not self.given.widths:
            return None
        layers, y, _, centre = self._for_head(self._samples[0], forms)
        return head.behind_link(layers, y, centre)

    def _for_head(
        self, sample: _Sample, forms: np.ndarray
    ) -> tuple[dict[str, np.ndarray], np.ndarray, float, bool]:
        """The arguments of `head.find`."""
        layers, logits = sample.merged(self)
        probabilities, logs, _ = forms & (self.given.classes > 1)
        y = on_head_scale(self.output, logits, probabilities)
        return layers, y, head.roundoff(logits), probabilities or logs

    def principal_axes(self) -> dict[str, axes.Axes]:
        """Each layer's principal axes, if its rows clearly favour them."""
        if self._samples is None or not self.given.widths:
            return {}
        layers, _ = self._samples[1].merged(self)
        return {name: found for name, x in layers.items() if (found := axes.fit(x))}


def on_head_scale(output: Output, y: np.ndarray, probabilities: bool) -> np.ndarray:
    """Outputs on the scale of the head, with NaN where they no longer show it."""
    if probabilities:
        is_float16 = head.roundoff(y) == np.finfo(np.float16).eps / 2
        least = _LEAST_IN_FLOAT16 if is_float16 else _LEAST_PROBABILITY
        return np.log(np.where(y > least, y, np.nan))
    return np.where(y > _MASKED_BELOW, y, np.nan) if output.masks else y
