"""Rows that were fitted on, copies, outputs of another form, and one set of rows."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from support import blobs, curve

import jaxuq
from jaxuq import extend
from jaxuq._kinds import agreement

TRAIN, LABELS = blobs(40_000, noise=2.5)
NEW, NEW_LABELS = blobs(500, seed=1, noise=2.5)
FORMS = {
    "logits": lambda x: x,
    "probabilities": lambda x: special.softmax(x, 1),
    "log-probabilities": lambda x: special.log_softmax(x, 1),
}


@extend.register_method("test_recorder")
@dataclasses.dataclass(frozen=True)
class Recorder(extend.Method):
    """Its score is a row's first logit, and it keeps those of its training rows."""

    needs_layers = False

    def fit(self, sample):
        return {"seen": sample.activations.logits[:, 0]}

    def evaluate(self, state, activations):
        return activations.logits[:, 0]


def bare(rows):
    return jaxuq.Activations({}, rows.logits)


def jittered(rows):
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: x * random.normal(1, 1e-6, x.shape), rows)


@pytest.fixture(scope="module")
def detector():
    return jaxuq.fit(TRAIN, LABELS, jaxuq.MaxSoftmax())


def test_fitted_rows_are_noticed(detector, tmp_path):
    jaxuq.save(detector, tmp_path / "detector")
    sample = sum(x.nbytes for x in detector._training.projections)
    assert (tmp_path / "detector").stat().st_size < 34_000 + sample
    half = jax.tree.map(lambda x, y: np.r_[x[:250], y[:250]], TRAIN, NEW)
    for rows, share in (
        (TRAIN[-500:], "100"),
        (jittered(TRAIN[:500]), "9.|100"),
        (half, "[456]."),
    ):
        with pytest.warns(jaxuq.InputWarning, match=f"fitted on about ({share})%"):
            jaxuq.calibrate(jaxuq.load(tmp_path / "detector"), rows)
    narrow = jaxuq.fit(bare(TRAIN), LABELS, jaxuq.MaxSoftmax())
    with pytest.warns(jaxuq.InputWarning, match="fitted on about 100%"):
        jaxuq.calibrate(narrow, bare(TRAIN[:500]))


@pytest.mark.parametrize("copies", [2, 10])
def test_copies_are_noticed(detector, copies):
    rows = NEW[np.arange(500) // copies]
    with pytest.warns(
        jaxuq.InputWarning, match=f"500 held-out rows are copies of {500 // copies},"
    ):
        jaxuq.calibrate(detector, rows)
    with pytest.warns(jaxuq.InputWarning, match="are copies of"):
        jaxuq.calibrate(detector, jittered(rows))


def test_rows_that_agree_by_chance_raise_no_warning(detector):
    common = NEW[np.maximum(np.arange(500), 200)]
    few = jax.tree.map(lambda x, y: np.r_[x[:10], y[10:]], TRAIN, NEW)
    for rows in (NEW, common, few):
        assert jaxuq.calibrate(detector, rows).raw_threshold.shape == (1,)
    for coarse in (np.round, lambda x: x.astype(jnp.bfloat16)):
        train, new = (
            jaxuq.Activations({}, coarse(x.logits[:, 0] - 2)) for x in (TRAIN, NEW)
        )
        jaxuq.calibrate(jaxuq.fit(train, LABELS == 0, jaxuq.MaxSoftmax()), new)


@pytest.mark.parametrize("fitted", FORMS)
@pytest.mark.parametrize("given", FORMS)
def test_an_output_of_another_form_is_noticed(fitted, given):
    train = jaxuq.Activations({}, FORMS[fitted](TRAIN.logits[:500]))
    detector = jaxuq.fit(train, LABELS[:500], Recorder())
    rows = jaxuq.Activations({}, FORMS[given](NEW.logits))
    jax.jit(jaxuq.score)(detector, rows)  # Values cannot be read here.
    jaxuq.score(detector, jaxuq.Activations({}, 0 * rows.logits))
    for call in (jaxuq.score, jaxuq.calibrate):
        if fitted == given:
            call(detector, rows)
            continue
        with pytest.warns(
            jaxuq.InputWarning, match=f"on {fitted}, but these rows have {given}"
        ):
            call(detector, rows)


def test_a_sigmoid_in_the_place_of_one_logit_is_noticed():
    odds = 2 * NEW.logits[:, 0] - 4
    detector = jaxuq.fit(jaxuq.Activations({}, odds), NEW_LABELS == 0, Recorder())
    for chance in (-np.abs(odds), special.expit(odds) / 5):
        jaxuq.score(detector, jaxuq.Activations({}, chance))
    with pytest.warns(jaxuq.InputWarning, match="these rows have probabilities"):
        jaxuq.score(detector, jaxuq.Activations({}, special.expit(odds)))


@pytest.mark.parametrize("name", ["fit", "fit_and_calibrate", "calibrate"])
def test_fitting_under_jit_says_where_it_runs(detector, name):
    def call(rows):
        arguments = (detector, rows) if name == "calibrate" else (rows, NEW_LABELS)
        return getattr(jaxuq, name)(*arguments)

    for traced in (lambda: jax.jit(call)(NEW), jax.jit(lambda: call(NEW))):
        with pytest.raises(ValueError, match=f"jaxuq.{name} runs on the host"):
            traced()


def test_one_set_of_rows_keeps_its_share_even_if_sorted():
    kept, scores = [], TRAIN.logits[:, 0]
    for rows in np.arange(40_000).reshape(-1, 400):
        rows = rows[np.argsort(scores[rows])]
        guard = jaxuq.fit_and_calibrate(TRAIN[rows], LABELS[rows], Recorder(), keep=0.9)
        kept.append(np.mean(scores >= guard.raw_threshold.item()))
    assert np.mean(kept) == pytest.approx(181 / 201, abs=0.007)
    rows = rows[::-1]
    again = jaxuq.fit_and_calibrate(TRAIN[rows], LABELS[rows], Recorder(), keep=0.9)
    chex.assert_trees_all_equal(
        again._calibration.thresholds.scores.scores,
        guard._calibration.thresholds.scores.scores,
    )


def test_copies_and_positions_stay_on_one_side():
    inputs = np.arange(200) % 100  # Of five positions, the last of which is padding.
    rows, labels = jax.tree.map(
        lambda x: x.reshape(100, 5, -1)[inputs], (NEW, NEW_LABELS)
    )
    rows = dataclasses.replace(rows, mask=np.tile(np.arange(5) < 4, (200, 1)))
    with pytest.warns(jaxuq.InputWarning, match="400 held-out rows are copies of 200"):
        guard = jaxuq.fit_and_calibrate(rows, labels, Recorder(), groups=inputs % 2)
    fitted = np.isin(rows.logits[..., 0], guard._state["seen"]).sum(1)
    np.testing.assert_array_equal(np.bincount(fitted), [100, 0, 0, 0, 100])
    assert guard.raw_threshold.shape == (2,)


def test_the_default_from_a_few_labelled_rows():
    guard = jaxuq.fit_and_calibrate(NEW[:200], NEW_LABELS[:200], keep=0.9)
    assert isinstance(guard.method, jaxuq.LatentDistances)
    assert jaxuq.accept(guard, TRAIN[:500]).mean() == pytest.approx(0.9, abs=0.08)
    broken = jax.tree.map(np.array, NEW)
    broken.logits[321] = np.nan
    with pytest.raises(ValueError, match="in row 321"):
        jaxuq.fit_and_calibrate(broken, NEW_LABELS, Recorder())


def test_fresh_rows_far_from_zero_are_not_taken_for_copies(recwarn):
    train, new = (
        jaxuq.Activations({k: x + 5000 for k, x in rows.layers.items()}, rows.logits)
        for rows in (TRAIN[:2000], NEW)
    )
    jaxuq.calibrate(jaxuq.fit(train, LABELS[:2000], jaxuq.Mahalanobis()), new)
    assert not recwarn


def moved(rows, offset):
    layers = {name: x + np.float32(offset) for name, x in rows.layers.items()}
    return jaxuq.Activations(layers, rows.logits)


@pytest.mark.parametrize(
    ("offset", "dtype"),
    [
        (0, np.float16),
        (0, jnp.bfloat16),
        (300, np.float32),
        (300, np.float16),
        (10_000, np.float32),
        (100_000, np.float64),
    ],
)
def test_fitted_rows_are_noticed_when_rounded_or_far_from_zero(offset, dtype):
    train, new = (moved(x, offset) for x in (TRAIN[:5000], NEW))
    detector = jaxuq.fit(train, LABELS[:5000], jaxuq.MaxSoftmax())
    jaxuq.calibrate(detector, jax.tree.map(lambda x: x.astype(dtype), new))
    with pytest.warns(jaxuq.InputWarning, match="fitted on about (9.|100)%"):
        jaxuq.calibrate(detector, jax.tree.map(lambda x: x.astype(dtype), train[:500]))


@pytest.mark.parametrize("offset", [300, 10_000, 1e6])
def test_rows_far_from_zero_are_halved(offset):
    guard = jaxuq.fit_and_calibrate(moved(NEW, offset), NEW_LABELS, Recorder())
    assert len(guard._state["seen"]) == 250


@pytest.mark.parametrize("common", [1, 3])
def test_common_inputs_fall_in_both_halves(common):
    inputs = np.r_[np.arange(300) % common, np.arange(300, 2000)]
    guard = jaxuq.fit_and_calibrate(TRAIN[inputs], LABELS[inputs], Recorder())
    for score in TRAIN.logits[:common, 0]:
        fitted = np.sum(guard._state["seen"] == score)
        assert fitted * common / 300 == pytest.approx(0.5, abs=0.15)


def test_targets_in_other_units_are_noticed():
    (train, fitted), (rows, targets) = curve(600), curve(300, seed=1)
    detector = jaxuq.fit(train, fitted, jaxuq.LatentRegression())
    noisy = targets + np.random.default_rng(0).normal(0, 8, targets.shape)
    for sound in (targets + 1, 1.5 * targets, noisy):
        jaxuq.calibrate(detector, rows, labels=sound)
    for other in (300 + 40 * targets, targets + 273, 40 * targets, targets / [1, 1000]):
        with pytest.warns(jaxuq.InputWarning, match="in other units"):
            jaxuq.calibrate(detector, rows, labels=other)
    with pytest.warns(jaxuq.InputWarning, match="in other units"):
        jaxuq.fit(train, 300 + 40 * fitted, jaxuq.LatentRegression())


@pytest.mark.parametrize("kind", ["rainfall", "claims", "lognormal"])
def test_the_mean_of_skewed_targets_is_in_their_units_and_order(kind):
    for random in map(np.random.default_rng, range(5)):
        mean = np.exp(0.8 * random.normal(size=(2000, 1)))
        factors = {
            "rainfall": random.binomial(1, 0.18, 2000) * random.exponential(5.6, 2000),
            "claims": random.gamma(0.04, 25, 2000),
            "lognormal": random.lognormal(-3.125, 2.5, 2000),
        }
        targets = mean * factors[kind][:, None]
        agreement.check_targets(targets, mean)  # A warning is an error here.
        with pytest.warns(jaxuq.InputWarning, match="other units"):
            agreement.check_targets(targets + 300, mean)
