"""The distance to the k-th nearest training row."""

import dataclasses

import jax

from jaxuq._core.types import Activations, Array, InputError
from jaxuq._data import reservoir
from jaxuq._data.reservoir import Sample
from jaxuq._methods.protocol import Method, Scores, summed
from jaxuq._methods.registry import register_method
from jaxuq._methods.shared import settings
from jaxuq._numerics import knn, matrices
from jaxuq._numerics.knn import Bank


def check_rows(sample: Sample, k: int) -> None:
    """Refuses a sample that is too small to hold `k` neighbours."""
    if (count := len(sample.labels)) < k:
        raise InputError(
            f"k={k} needs as many training rows, but there are {count}. Lower `k`."
        )


@register_method("knn")
@dataclasses.dataclass(frozen=True)
class NearestNeighbors(Method):
    """Minus the distance to the `k`-th nearest training row, summed over layers.

    The search is exact, within the sample. As published, it reads the last hidden layer
    alone: pass `layers=["logits:input"]`.

    Attributes:
      k: Which neighbour to measure to.
      normalize: Scale every row to unit length first.
      rows: The most training rows to keep.

    References:
      Sun, Ming, Zhu and Li, Out-of-Distribution Detection with Deep Nearest Neighbors,
      2022.
    """

    k: int = 50
    _: dataclasses.KW_ONLY
    normalize: bool = True
    rows: int = reservoir.ROWS

    needs_labels = False
    needs_logits = "nothing"

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.check_count(self, "k")
        settings.check_count(self, "rows", self.k)
        settings.check_switch(self, "normalize")

    def _features(self, rows: Array) -> Array:
        return matrices.normalized(rows) if self.normalize else rows

    def summarize(
        self, activations: Activations, labels: Array
    ) -> tuple[Activations, Array]:
        return Activations(activations.layers, activations.logits[:, :0]), labels

    def fit(self, sample: Sample) -> dict[str, Bank]:
        check_rows(sample, self.k)
        layers = sample.activations.layers.items()
        return {name: knn.bank(self._features(x), self.k) for name, x in layers}

    def evaluate(self, state: dict[str, Bank], activations: Activations) -> Scores:
        def part(bank: Bank, rows: Array) -> jax.Array:
            return -matrices.lengths(knn.offsets(bank, self.k, self._features(rows)))

        return summed(
            {k: part(bank, activations.layers[k]) for k, bank in state.items()}
        )
