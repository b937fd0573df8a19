"""Any output, whose answers someone has marked as right or wrong."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import checks
from jaxuq._core.sharding import to_host
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._kinds import synthetic
from jaxuq._kinds.output import (
    NO_INTERVALS,
    NOT_COMBINED,
    Output,
    Request,
    no_prediction,
)


@dataclasses.dataclass(frozen=True)
class Marked(Output):
    """Any logits or none, with labels that say whether each answer is right."""

    columns = "logits"
    refused: ClassVar[Mapping[Request, str]] = {
        "interval": NO_INTERVALS,
        "amend": "Marks do not say what the right answer was. Leave `amend` out.",
        "Combined": NOT_COMBINED,
    }
    marks_errors = True

    def predict(self, logits: Array) -> Array:
        return logits if logits.shape[-1] else no_prediction(logits)

    def labels(
        self, labels: Array, rows: int, columns: int, first_row: checks.Numbering = 0
    ) -> np.ndarray:
        """Whether each answer is right, as bool `[rows]`."""
        values = to_host(labels)
        if not checks.is_real(values.dtype) or values.shape not in ((rows,), (rows, 1)):
            raise InputError(
                f"Labels are {values.dtype}{list(values.shape)}, but this method takes "
                f"one boolean for each of the {rows} rows: whether its answer is right."
            )
        values = values.reshape(rows)
        if not (known := (values == 0) | (values == 1)).all():
            where = checks.row_name(first_row, known.argmin()).capitalize()
            raise InputError(
                f"{where} has the label {values[known.argmin()]}, but this method "
                "takes whether each answer is right. Pass booleans, such as "
                "predictions == labels."
            )
        return values.astype(bool)

    def answers(self, prediction: Array) -> Array:
        """Every answer claims to be right."""
        return prediction.__array_namespace__().ones(prediction.shape[0], np.int32)

    def outcomes(self, columns: int) -> int:
        return 2

    def log_probabilities(
        self, logits: jax.Array, raw: jax.Array, stated: jax.Array | None
    ) -> jax.Array:
        """The raw score is the log-odds that the answer is right."""
        return jax.nn.log_sigmoid(jnp.stack([-raw, raw], 1))

    def example(self, rows: int, seed: int) -> tuple[Activations, np.ndarray]:
        return synthetic.blobs(rows, seed)[0], np.ones(rows, bool)

    def training_example(self, rows: int) -> tuple[Activations, np.ndarray]:
        """Wrong answers are blends, to be told by any layer."""
        (found, _), right = self.example(rows, 0), np.arange(rows) % 3 > 0
        mixed = jax.tree.map(
            lambda x, blend: np.where(right[:, None], x, blend),
            found,
            synthetic.blended(found),
        )
        return mixed, right


MARKED = Marked()
