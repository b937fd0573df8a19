"""Linear regressions that forget, and that stay at zero until they explain something.

There is one for each cell and output. They are fitted in NumPy.
"""

from typing import NamedTuple

import numpy as np

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics.newton import Prior

_JITTER = 1e-5  # Of the diagonal, which outweighs the rounding of float32.


@saved_as("tracking.Stack")
class Stack(NamedTuple):
    coefficients: Array  # [cells, outputs, inputs]
    gram: Array  # [cells, outputs, inputs, inputs]
    moments: Array  # [cells, outputs, inputs], of the inputs with the response


def empty(cells: int, outputs: int, prior: Prior) -> Stack:
    inputs = len(prior.mean)
    zeros = np.zeros((cells, outputs, inputs), np.float32)
    return Stack(zeros, np.zeros((*zeros.shape, inputs), np.float32), zeros)


def totals(values: np.ndarray, cell: np.ndarray, cells: int) -> np.ndarray:
    """The sum of each cell's rows, `[cells, ...]`."""
    found = np.zeros((cells, *values.shape[1:]))
    np.add.at(found, cell, values)
    return found


def _shrunk(gram: np.ndarray, moments: np.ndarray, prior: Prior) -> np.ndarray:
    """The posterior mean, with the positive-part factor of James and Stein (1961).

    Useless inputs lower the weighted squares by about 1 each, which gives a factor near
    0. So where the calibration still holds, little noise is added to it.
    """
    identity = np.eye(len(prior.mean))
    precision = gram + identity * (prior.precisions + _JITTER * gram)
    pulled = moments + prior.precisions * prior.mean
    mean = np.linalg.solve(precision, pulled[..., None])
    gain = np.sum(mean[..., 0] * (2 * moments - (gram @ mean)[..., 0]), -1)
    return mean[..., 0] * (1 - len(identity) / gain.clip(len(identity)))[..., None]


def taught(
    stack: Stack,
    prior: Prior,
    kept: np.ndarray,
    cell: np.ndarray,
    inputs: np.ndarray,
    responses: np.ndarray,
    precisions: np.ndarray,
) -> Stack:
    """After more rows.

    Args:
      stack: Before them.
      prior: Of each regression's coefficients.
      kept: The share of its earlier rows' weight that each keeps, `[cells, outputs]`.
      cell: Each row's, `[n]`.
      inputs: `[n, outputs, inputs]`.
      responses: `[n, outputs]`.
      precisions: Of the responses, or 0 in a gap.
    """
    coefficients, gram, moments = map(np.array, stack)
    cells, index = np.unique(cell, return_inverse=True)
    weighted, kept = inputs * precisions[..., None], kept[cells, :, None]
    products = weighted[..., None] * inputs[:, :, None]
    gram[cells] = kept[..., None] * gram[cells] + totals(products, index, len(cells))
    products = weighted * responses[..., None]
    moments[cells] = kept * moments[cells] + totals(products, index, len(cells))
    coefficients[cells] = _shrunk(gram[cells].astype(float), moments[cells], prior)
    return Stack(coefficients, gram, moments)
