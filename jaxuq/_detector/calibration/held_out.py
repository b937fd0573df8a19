"""What the first step learns of the held-out rows, for the later ones."""

from typing import NamedTuple

import numpy as np

from jaxuq._detector.calibration.cells import Cells


class HeldOut(NamedTuple):
    """All but the activations of the held-out rows, without padding, on the host.

    Attributes:
      cells: Their groups.
      inputs: The number of the input that each is a position of, `[n]`.
      keys: Their fingerprints, `[n]`, which only copies share.
      are_probabilities: Whether the model's output is a softmax.
      known: Which labels are known: `[n, 1]`, or for a regressor `[n, outputs]`.
      other: Which rows are marked `OTHER`, `[n]`. Their labels count as known.
      labels: The true answers, for a kind of output that has `outcomes`.
      errors: A regressor's targets less its predictions, `[n, outputs]`, or NaN.
    """

    cells: Cells
    inputs: np.ndarray
    keys: np.ndarray
    are_probabilities: bool
    known: np.ndarray
    other: np.ndarray
    labels: np.ndarray | None = None
    errors: np.ndarray | None = None

    @property
    def labelled(self) -> np.ndarray:
        return np.asarray(self.known.any(1))
