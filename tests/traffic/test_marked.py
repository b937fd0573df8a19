"""Rows that are marked `OTHER`, or with their classes, wherever labels go."""

import functools

import crowds
import jax
import numpy as np
import pytest
from crowds import NEW, familiar, fitted, of_classes

import jaxuq
from jaxuq import OTHER, Activations, InputError
from jaxuq._kinds.synthetic import tags

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("crowds")]
HELD_OUT, LABELS = familiar(2000, 1)
FRESH, FRESH_LABELS = familiar(2000, 5)
UNSEEN = of_classes([NEW] * 2000, 6)[0]
MARKS = of_classes([NEW] * 5, 7)[0]


@functools.cache
def plain():
    return jaxuq.calibrate(fitted(), HELD_OUT, labels=LABELS)


def accepted(detector, rows):
    return float(jaxuq.accept(detector, rows).mean())


def stops_the_class(detector):
    assert accepted(detector, UNSEEN) < accepted(plain(), UNSEEN) / 2
    assert accepted(detector, FRESH) == pytest.approx(0.95, abs=0.025)
    assert np.median(jaxuq.assess(detector, UNSEEN).p_correct) < 0.4
    p_correct = jaxuq.assess(detector, FRESH).p_correct
    right = FRESH.logits.argmax(1) == FRESH_LABELS
    assert p_correct.mean() == pytest.approx(right.mean(), abs=0.03)


def test_five_marked_rows_are_all_the_traffic_that_adapt_needs():
    marked = [OTHER] * 5
    stops_the_class(jaxuq.adapt(plain(), MARKS, HELD_OUT, marked=marked, labels=LABELS))


def test_held_out_rows_may_be_marked():
    rows, labels = Activations.concatenate([HELD_OUT, MARKS]), [*LABELS, *[OTHER] * 5]
    stops_the_class(jaxuq.calibrate(fitted(), rows, labels=labels))


def test_one_set_of_rows_may_be_marked():
    rows, labels = familiar(5000, 8)
    rows, labels = Activations.concatenate([rows, MARKS]), np.r_[labels, [OTHER] * 5]
    stops_the_class(jaxuq.fit_and_calibrate(rows, labels))


def test_marks_do_not_hide_that_a_model_has_several_labels():
    rows, labels = tags(2000, 0)
    labels = np.where(np.arange(2000)[:, None] < 5, OTHER, labels)
    detector = jaxuq.fit_and_calibrate(rows, labels)
    assert isinstance(detector.method, jaxuq.LatentMultiLabel)


def test_reviewed_rows_may_be_marked():
    review = jaxuq.review(plain(), MARKS, jax.random.key(0), audit=1)
    stops_the_class(jaxuq.update(plain(), review, [OTHER] * 5))


def test_an_embedding_model_takes_marks():
    held_out, rows, unseen = (Activations(x.layers) for x in (HELD_OUT, MARKS, UNSEEN))
    before = jaxuq.calibrate(fitted("embeddings"), held_out)
    after = jaxuq.adapt(before, rows, held_out, marked=[OTHER] * 5)
    assert accepted(after, unseen) <= accepted(before, unseen) / 2
    assert accepted(after, Activations(FRESH.layers)) > 0.92


@pytest.mark.parametrize("is_known", [False, True], ids=["new", "learnt before"])
def test_a_cluster_is_let_through_if_its_marked_rows_were_right(is_known):
    rows, classes = crowds.traffic(2000, 2)
    before = crowds.adapted() if is_known else plain()
    chosen, answers = np.flatnonzero(classes == NEW)[:6], rows.logits.argmax(1)
    shares = []
    for labels in (answers, (answers + 1) % crowds.KNOWN):
        marked = np.full(2000, -100)
        marked[chosen] = labels[chosen]
        batches = (rows[i : i + 1000] for i in (0, 1000))  # Read once
        after = jaxuq.adapt(before, batches, HELD_OUT, marked=marked, labels=LABELS)
        shares.append(accepted(after, UNSEEN))
    assert shares[0] == pytest.approx(accepted(plain(), UNSEEN), abs=0.01)
    assert shares[1] < shares[0] / 2


def test_marking_the_same_rows_again_changes_nothing():
    options = {"marked": [OTHER] * 5, "labels": LABELS}
    once = jaxuq.adapt(plain(), MARKS, HELD_OUT, **options)
    twice = jaxuq.adapt(once, MARKS, HELD_OUT, **options)
    np.testing.assert_array_equal(*(jaxuq.score(x, FRESH) for x in (once, twice)))


@pytest.mark.parametrize("count", [4, 6])
def test_each_row_of_the_traffic_needs_a_mark_or_a_gap(count):
    with pytest.raises(InputError, match="Give a label for each, and -100"):
        jaxuq.adapt(plain(), MARKS, HELD_OUT, marked=[OTHER] * count, labels=LABELS)


def test_a_regressor_is_sent_to_update():
    rows, targets = familiar(200, 1, "regressor")
    with pytest.raises(InputError, match=r"jaxuq\.update"):
        jaxuq.adapt(fitted("regressor"), rows, rows, marked=targets)


def test_a_harmless_trait_that_the_marked_rows_share_is_not_stopped():
    """Two rows in five have an offset, as a footer gives, and so have all marks."""

    def footed(labels, seed):
        return of_classes(labels, seed, offset=4)[0]

    labels = np.r_[FRESH_LABELS[:800], [NEW] * 100]
    rows = crowds.joined(footed(labels, 3), familiar(1100, 2)[0])
    marked, harmless = np.full(2000, -100), footed(FRESH_LABELS, 4)
    marked[:5], marked[800:805] = labels[:5], OTHER
    unmarked = jaxuq.adapt(plain(), rows, HELD_OUT, labels=LABELS)
    after = jaxuq.adapt(plain(), rows, HELD_OUT, marked=marked, labels=LABELS)
    assert accepted(unmarked, harmless) < accepted(plain(), harmless) / 4
    assert accepted(after, harmless) > 0.85 * accepted(plain(), harmless)
    assert accepted(after, footed([NEW] * 2000, 5)) < 0.1
