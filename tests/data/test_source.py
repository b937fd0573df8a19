"""Looking at the first batches changes nothing that a pass then gives."""

import numpy as np

from jaxuq import Activations
from jaxuq._data.source import Source


def test_a_preview_is_bounded_and_outlasts_a_loader_that_refills_its_arrays():
    made = []

    def batches():
        x = np.zeros((400, 2))
        for number in range(5):
            made.append(number)
            x[:] = number
            yield Activations({"a": x}, x), x

    source = Source(batches)
    assert len(list(source.preview())) == len(made) == 3
    found = [(x.layers["a"][0, 0], x.logits[0, 0], y[0, 0]) for x, y in source]
    assert found == [(number,) * 3 for number in range(5)]
    assert made == [0, 1, 2, 3, 4]
    assert len(list(source)) == 5
