import numpy as np
import pytest
from scipy import stats
from support import blobs

import jaxuq

TRAIN, LABELS = blobs(12_000)
TEST, TEST_LABELS = blobs(3000, seed=1)
RIGHT = TEST.logits.argmax(1) == TEST_LABELS
PAIR = jaxuq.Mahalanobis(), jaxuq.Margin()


def test_each_score_becomes_normal_and_95_of_100_right_answers_are_kept():
    detector = jaxuq.fit(TRAIN, LABELS, jaxuq.Combined(PAIR, [3, 4]))
    parts = jaxuq.explain(detector, TEST[RIGHT], raw=True)
    assert list(parts) == ["0:Mahalanobis", "1:Margin"]
    for part, weight in zip(parts.values(), (0.6, 0.8), strict=True):
        centred = np.asarray(part) - np.median(part)
        assert stats.kstest(centred / weight, "norm").statistic < 0.04
    assert jaxuq.accept(detector, TEST[RIGHT]).mean() == pytest.approx(0.95, abs=0.02)


def test_it_catches_what_either_method_does():
    detector = jaxuq.fit(TRAIN, LABELS, jaxuq.Combined(PAIR))
    moved = jaxuq.Activations({k: x + 20 for k, x in TEST.layers.items()}, TEST.logits)
    unsure = jaxuq.Activations(TEST.layers, TEST.logits / 100)
    assert not jaxuq.accept(detector, moved).any()
    assert jaxuq.accept(detector, unsure).mean() < 0.5


def test_rows_set_aside_are_kept_from_the_methods():
    """A nearest neighbour of its own would put every row set aside at distance 0."""
    detector = jaxuq.fit(TRAIN, LABELS, jaxuq.Combined([jaxuq.NearestNeighbors(1)]))
    assert jaxuq.accept(detector, TEST[RIGHT]).mean() == pytest.approx(0.95, abs=0.02)


def test_scores_that_all_tie_are_kept():
    rows = jaxuq.Activations({}, np.eye(3)[LABELS])
    detector = jaxuq.fit(rows, LABELS, jaxuq.Combined([jaxuq.Margin()]))
    assert jaxuq.accept(detector, rows).all()


def test_too_few_rows():
    with pytest.raises(ValueError, match="Fit on more rows"):
        jaxuq.fit(TRAIN[:2], LABELS[:2], jaxuq.Combined([jaxuq.Margin()]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "a list of methods"),
        ((PAIR[0],), "a list of methods"),
        (([jaxuq.Margin],), "a list of methods"),
        ((PAIR, [1]), "for each of the 2"),
        ((PAIR, [1, -1]), "positive"),
    ],
)
def test_bad_settings(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxuq.Combined(*arguments)
