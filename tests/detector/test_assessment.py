"""`assess`, `label_set`, and the guarantees beside weights that labels tune."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from support import METHODS, blobs, copied, curve

import jaxuq
from jaxuq import Reason, extend

TRAIN, LABELS = blobs(3600, noise=2.5)
POOL, POOL_LABELS = blobs(6000, seed=1, noise=2.5)
HELD_OUT, HELD_OUT_LABELS, TEST = POOL[:2000], POOL_LABELS[:2000], POOL[2000:2200]
CHOSEN = {k: METHODS[k] for k in ("distances", "softmax", "mahalanobis")}
OTHERS = {"default": None, **{k: x for k, x in METHODS.items() if k not in CHOSEN}}


@pytest.fixture(
    scope="module",
    params=[*CHOSEN, *(pytest.param(k, marks=pytest.mark.slow) for k in OTHERS)],
)
def detector(request):
    return jaxuq.fit(TRAIN, LABELS, (CHOSEN | OTHERS)[request.param])


@pytest.fixture(scope="module")
def guard(detector):
    return jaxuq.calibrate(detector, HELD_OUT, keep=0.95, labels=HELD_OUT_LABELS)


def test_probabilities_are_calibrated(guard):
    rows, labels = POOL[2000:], POOL_LABELS[2000:]
    found, correct = jaxuq.assess(guard, rows), rows.logits.argmax(1) == labels
    assert jaxuq.metrics.calibration_error(found.p_correct, correct) < 0.03
    np.testing.assert_allclose(found.probabilities.sum(1), 1, 1e-5)
    # The logits are N(5 · one-hot, 2.5²), so the posterior is their softmax at 0.8.
    best = special.log_softmax(0.8 * rows.logits, 1)[np.arange(4000), labels].mean()
    assert np.log(found.probabilities)[np.arange(4000), labels].mean() > best - 0.005
    for level in (0.05, 0.5):
        assert np.mean(found.familiarity <= level) == pytest.approx(level, abs=0.04)


@pytest.mark.slow
def test_transforms_and_files_change_nothing(guard, tmp_path):
    def everything(guard, rows):
        asked = (jaxuq.score(guard, rows, detect=x) for x in ("errors", "novelty"))
        found = jaxuq.assess(guard, rows), jaxuq.label_set(guard, rows, 0.95), *asked
        return jax.tree.map(jnp.float32, found)

    expected = everything(guard, TEST)
    jaxuq.save(guard, tmp_path / "guard")
    loaded = jaxuq.load(tmp_path / "guard")
    chex.assert_trees_all_equal(loaded, guard)
    with jax.numpy_rank_promotion("raise"):
        for changed in (everything, jax.vmap(everything, (None, 0))):
            found = jax.jit(changed)(loaded, TEST)
            chex.assert_trees_all_close(found, expected, atol=1e-3)
    assert jaxuq.label_set(guard, TEST[:0]).shape == (0, 3)

    def both(x):
        rows = jaxuq.Activations({"a": x[:, :6], "b": x[:, 6:16]}, x[:, 16:])
        return jaxuq.assess(guard, rows), jaxuq.label_set(guard, rows, 0.95)

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 19"), jnp.float32)
    exported = jax.export.deserialize(
        jax.export.export(jax.jit(both))(shape).serialize()
    )
    found = exported.call(np.hstack(jax.tree.leaves(TEST)))
    chex.assert_trees_all_close(
        jax.tree.map(jnp.float32, found), expected[:2], atol=1e-3
    )


def test_reasons(detector):
    # The model is wrong about 14% of rows, and the threshold must lie above those.
    guard = jaxuq.calibrate(detector, HELD_OUT, keep=0.8, labels=HELD_OUT_LABELS)
    rows = copied(TEST)
    rows.layers["a"][0, 0] = rows.logits[1, 0] = np.nan
    for layer in rows.layers.values():
        layer[2:50] *= -30
    found, accepted = jaxuq.assess(guard, rows), jaxuq.accept(guard, rows)
    np.testing.assert_array_equal(found.reason == Reason.ACCEPTED, accepted)
    np.testing.assert_array_equal(found.reason == Reason.INVALID, np.arange(200) < 2)
    np.testing.assert_array_equal([found.p_correct[:2], found.familiarity[:2]], 0)
    np.testing.assert_allclose(found.probabilities[:2], 1 / 3, 1e-6)
    assert jaxuq.label_set(guard, rows)[:2].all()
    novel = np.mean(found.reason[2:50] == Reason.NOVEL)
    assert novel > 0.25 if guard.method.needs_layers else novel == 0


def draws(size, repeats):
    for seed in range(repeats):
        order = np.random.default_rng(seed).permutation(len(POOL_LABELS))
        yield order[:size], order[size : size + 500]


@pytest.mark.slow
@pytest.mark.parametrize("size", [100, 400])
@pytest.mark.parametrize("detector", CHOSEN, indirect=True)
def test_keep_and_coverage_hold_by_simulation(detector, size):
    shares = []
    for held, new in draws(size, 150):
        guard = jaxuq.calibrate(detector, POOL[held], 0.9, labels=POOL_LABELS[held])
        sets = np.asarray(jaxuq.label_set(guard, POOL[new], 0.9))
        covered = sets[np.arange(500), POOL_LABELS[new]]
        shares.append([np.mean(jaxuq.accept(guard, POOL[new])), covered.mean()])
    mean, error = np.mean(shares, 0), np.std(shares, 0) / 150**0.5
    assert (mean > 0.9 - 3 * error).all()
    assert (mean < 0.9 + 2 / size + 3 * error).all()


@pytest.mark.slow
@pytest.mark.parametrize(("size", "bound"), [(100, 0.3), (600, 0.1)])
@pytest.mark.parametrize("detector", ["distances"], indirect=True)
def test_the_error_bound_holds_by_simulation(detector, size, bound):
    wrong, risks = POOL.logits.argmax(1) != POOL_LABELS, []
    for held, _ in draws(size, 60):
        try:
            guard = jaxuq.calibrate(
                detector, POOL[held], labels=POOL_LABELS[held], max_error=bound
            )
        except ValueError:
            continue
        risks.append(wrong[np.asarray(jaxuq.accept(guard, POOL))].mean())
    assert len(risks) > 40
    assert np.mean(np.array(risks) > bound) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, jaxuq.MaxSoftmax()])
def test_classes_missing_from_the_held_out_rows(method):
    train, pool = (blobs(6000, seed, widths=(16,), classes=120) for seed in (0, 1))
    detector, shares = jaxuq.fit(*train, method), []
    for held, new in draws(100, 150):
        assert len(set(pool[1][held])) < 90
        guard = jaxuq.calibrate(detector, pool[0][held], 0.9, labels=pool[1][held])
        sets = np.asarray(jaxuq.label_set(guard, pool[0][new], 0.9))
        covered = sets[np.arange(500), pool[1][new]]
        shares.append([np.mean(jaxuq.accept(guard, pool[0][new])), covered.mean()])
    np.testing.assert_allclose(np.mean(shares, 0), 0.905, atol=0.015)


@extend.register_method("test_memoriser")
@dataclasses.dataclass(frozen=True)
class Memoriser(extend.Method):
    """Overfits as far as a method can: it trusts only the rows that it learnt from."""

    def fit(self, sample):
        return {"keys": np.zeros(1, np.float32), "labels": np.zeros(1, np.int32)}

    def learn(self, state, held_out, labels):
        return {"keys": held_out.layers["a"][:, 0], "labels": labels}

    def evaluate(self, state, activations):
        same = activations.layers["a"][:, :1] == state["keys"][None]
        known = 50 * same @ jax.nn.one_hot(state["labels"], 3)
        raw = activations.logits.max(1) + known.sum(1)
        logs = activations.logits + known
        return extend.Scores(raw, {}, novelty=raw, log_probabilities=logs)


def test_rows_that_tune_weights_set_no_threshold():
    detector = jaxuq.fit(TRAIN, LABELS, Memoriser())
    guard = jaxuq.calibrate(detector, HELD_OUT, 0.9, labels=HELD_OUT_LABELS)
    assert np.sum(jaxuq.score(guard, HELD_OUT) > 30) == 1000
    rows, labels = POOL[2000:], POOL_LABELS[2000:]
    shares = (
        jaxuq.accept(guard, rows).mean(),
        np.mean(jaxuq.assess(guard, rows).familiarity > 0.1),
        jaxuq.label_set(guard, rows)[np.arange(4000), labels].mean(),
    )
    np.testing.assert_allclose(shares, 0.9, atol=0.03)
    again = jaxuq.calibrate(guard, HELD_OUT)  # Replaces what was learnt, too.
    chex.assert_trees_all_equal(again, jaxuq.calibrate(detector, HELD_OUT))


def test_the_rows_that_tune_do_not_depend_on_their_order():
    detector = jaxuq.fit(TRAIN, LABELS, Memoriser())
    rows, labels = HELD_OUT[:280], HELD_OUT_LABELS[:280]
    first, second = (
        jaxuq.calibrate(detector, rows[order], labels=labels[order])
        for order in (np.arange(280), np.argsort(rows.logits.max(1)))
    )
    assert first._calibration.rows == 140
    np.testing.assert_array_equal(
        first._calibration.thresholds.scores.scores,
        second._calibration.thresholds.scores.scores,
    )


def test_keep_holds_for_rows_sorted_by_score():
    detector, scores = jaxuq.fit(TRAIN, LABELS, Memoriser()), POOL.logits.max(1)
    kept = []
    for held, _ in draws(280, 100):
        held = held[np.argsort(scores[held])]
        guard = jaxuq.calibrate(detector, POOL[held], labels=POOL_LABELS[held])
        kept.append(np.mean(scores >= guard.raw_threshold.item()))
    assert np.mean(kept) == pytest.approx(134 / 141, abs=0.006)


@pytest.mark.parametrize("size", [76, 80])
@pytest.mark.parametrize("method", [CHOSEN["distances"], Memoriser()])
def test_few_labels_leave_the_guard_as_it_was(method, size):
    detector, rows = jaxuq.fit(TRAIN, LABELS, method), HELD_OUT[:size]
    guard = jaxuq.calibrate(detector, rows, labels=HELD_OUT_LABELS[:size])
    np.testing.assert_allclose(
        jaxuq.p_value(guard, TEST), jaxuq.p_value(jaxuq.calibrate(detector, rows), TEST)
    )
    assert not jaxuq.watch(guard).alarm


@pytest.mark.parametrize(("size", "left"), [(2000, 1500), (400, 300), (399, 399)])
@pytest.mark.parametrize("detector", ["distances"], indirect=True)
def test_the_default_tunes_on_a_quarter_of_400_rows_or_more(detector, size, left):
    found = jaxuq.calibrate(detector, POOL[:size], labels=POOL_LABELS[:size])
    assert found._calibration.rows == left
    assert (found._calibration.learned is None) == (left == size)


@pytest.mark.parametrize("detector", ["softmax"], indirect=True)
def test_sets_that_are_never_empty(guard):
    sets = np.asarray(jaxuq.label_set(guard, TEST, 0.6))
    empty = ~sets.any(1)
    assert empty.sum() > 20
    expected = np.where(
        empty[:, None], np.eye(3, dtype=bool)[TEST.logits.argmax(1)], sets
    )
    found = jax.jit(lambda x: jaxuq.label_set(guard, x, 0.6, allow_empty=False))(TEST)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "method", [jaxuq.LatentDistances, jaxuq.LatentGaussian, jaxuq.Mahalanobis]
)
def test_a_class_that_is_always_rejected_keeps_its_accuracy(method):
    seen = LABELS < 2
    detector = jaxuq.fit(TRAIN[seen], LABELS[seen], method(rare_classes="reject"))
    guard = jaxuq.calibrate(detector, HELD_OUT, per_class=True, labels=HELD_OUT_LABELS)
    rare = POOL.logits.argmax(1) == 2
    rows = copied(POOL[rare][:200])
    rows.layers["a"][0, 0] = rows.logits[1, 2] = np.nan
    found = jaxuq.assess(guard, rows)
    assert (found.reason == Reason.INVALID).all()
    np.testing.assert_array_equal(found.p_correct[:2], 0)
    np.testing.assert_allclose(
        found.p_correct[2:], np.mean(POOL_LABELS[rare] == 2), atol=0.03
    )


@pytest.mark.parametrize("kind", ["right", "classes"])
def test_a_probe_knows_no_familiarity(kind):
    labels = LABELS if kind == "classes" else TRAIN.logits.argmax(1) == LABELS
    detector = jaxuq.fit(TRAIN, labels, jaxuq.Probe(labels=kind))
    found = jaxuq.assess(jaxuq.calibrate(detector, HELD_OUT), TEST)
    assert np.isnan(found.familiarity).all()
    assert set(found.reason.tolist()) == {Reason.ACCEPTED, Reason.AMBIGUOUS}


def test_label_sets_follow_per_class():
    def draw(size, seed):
        """Class 2 is rare, and the model seldom sees it."""
        random = np.random.default_rng(seed)
        labels = random.choice(3, size, p=[0.45, 0.45, 0.1])
        logits = np.diag([4, 4, 0.5])[labels] + random.normal(size=(size, 3))
        return jaxuq.Activations({}, logits), labels

    detector = jaxuq.fit(*draw(100, 0), jaxuq.MaxSoftmax())
    (held_out, truth), (rows, labels) = draw(20_000, 1), draw(20_000, 2)
    pooled, separate = (
        np.asarray(jaxuq.label_set(guard, rows))[np.arange(20_000), labels]
        for per_class in (False, True)
        for guard in [
            jaxuq.calibrate(detector, held_out, labels=truth, per_class=per_class)
        ]
    )
    assert pooled[labels == 2].mean() < 0.5
    assert separate[labels == 2].mean() == pytest.approx(0.9, abs=0.02)
    for k in range(3):  # A set meets two guarantees, so it exceeds the easier one.
        assert 0.88 < separate[labels == k].mean() < 0.98
        assert 0.88 < separate[rows.logits.argmax(1) == k].mean() < 0.98

    never = np.minimum(truth, 1)  # A class with no held-out row cannot be ruled out.
    guard = jaxuq.calibrate(detector, held_out, labels=never, per_class=True)
    assert jaxuq.label_set(guard, rows)[:, 2].all()


def test_label_sets_by_hand():
    logits = np.stack([np.arange(1.0, 20) / 4, np.zeros(19)], 1)
    rows, labels = jaxuq.Activations({}, logits), np.arange(19) % 9 == 0
    detector = jaxuq.fit(rows, labels, jaxuq.MaxSoftmax())
    guard = jaxuq.calibrate(detector, rows, labels=labels)
    # Class 1 was true at gaps of 0.25, 2.5 and 4.75. ⌊0.1 × 20⌋ = 2 drops the last.
    queries = jaxuq.Activations({}, np.array([[2.5, 0], [2.6, 0], [0, 2.4], [0, 3]]))
    expected = [[1, 1], [1, 0], [1, 1], [0, 1]]
    np.testing.assert_array_equal(jaxuq.label_set(guard, queries), expected)
    with pytest.raises(ValueError, match=r"at least 99 held-out rows.*had 19"):
        jaxuq.label_set(guard, queries, 0.99)


@pytest.mark.parametrize("method", [None, jaxuq.Mahalanobis()])
@pytest.mark.parametrize("squash", [special.softmax, special.log_softmax])
def test_a_model_that_ends_in_a_softmax_gets_the_same_answers(method, squash):
    def answers(change):
        train, held_out, test = (
            jaxuq.Activations(x.layers, change(x.logits))
            for x in (TRAIN, HELD_OUT, TEST)
        )
        detector = jaxuq.fit(train, LABELS, method)
        guard = jaxuq.calibrate(detector, held_out, labels=HELD_OUT_LABELS)
        found = jaxuq.assess(guard, test)
        return found.p_correct, found.probabilities

    expected = answers(lambda x: x)
    chex.assert_trees_all_close(answers(lambda x: squash(x, 1)), expected, atol=5e-3)


def test_a_masked_class_has_probability_zero(guard):
    rows = copied(TEST)
    rows.logits[:, 2] = -np.inf
    np.testing.assert_array_equal(jaxuq.assess(guard, rows).probabilities[:, 2], 0)
    assert not jaxuq.label_set(guard, rows, 0.99)[:, 2].any()


def test_what_needs_labels_says_so():
    detector = jaxuq.fit(TRAIN, LABELS, jaxuq.Energy())
    unlabelled = jaxuq.calibrate(detector, HELD_OUT)
    found = jaxuq.assess(unlabelled, TEST)
    np.testing.assert_array_equal(found.familiarity, jaxuq.p_value(unlabelled, TEST))
    assert "p_correct" not in repr(found)
    for detect in ("errors", "novelty"):
        np.testing.assert_array_equal(
            jaxuq.score(detector, TEST, detect=detect), jaxuq.score(detector, TEST)
        )
    regressor = jaxuq.fit(*curve(1000), jaxuq.LatentRegression())
    faults = {
        "`p_correct` needs held-out labels.*labels=": lambda: found.p_correct,
        "`probabilities` needs held-out labels": lambda: found.probabilities,
        "Label sets need held-out labels": lambda: jaxuq.label_set(unlabelled, TEST),
        "assess needs held-out rows": lambda: jaxuq.assess(detector, TEST),
        "`detect` is one of": lambda: jaxuq.score(detector, TEST, detect="ood"),
        "between 0 and 1": lambda: jaxuq.label_set(unlabelled, TEST, 90),
        "is for classifiers": lambda: jaxuq.label_set(regressor, curve()[0]),
    }
    for message, fault in faults.items():
        with pytest.raises(ValueError, match=message):
            fault()
