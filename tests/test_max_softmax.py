import numpy as np
from scipy import special
from support import blobs

import jaxuq


def test_scores_are_the_largest_probability_and_raw_ones_never_saturate():
    rows, labels = blobs(widths=())
    detector = jaxuq.fit(rows, labels, jaxuq.MaxSoftmax())
    expected = special.softmax(rows.logits.astype(np.float64), 1).max(1)
    np.testing.assert_allclose(jaxuq.score(detector, rows), expected, rtol=1e-6)
    sure = jaxuq.Activations({}, np.array([[500.0, 0, 0], [0, 400, 0]]))
    found = jaxuq.score(detector, sure, raw=True)
    np.testing.assert_allclose(found, [500 - np.log(2), 400 - np.log(2)], rtol=1e-6)
