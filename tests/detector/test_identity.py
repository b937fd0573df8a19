"""Other weights are noticed, and other inputs or precisions are not taken for them."""

import dataclasses
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from perceptron import forward, initial, trained
from scipy import special

import jaxuq
from jaxuq import extend
from jaxuq._detector.identity import model_changed
from jaxuq._migrations.heads import upgraded

SIZES = 24, 48, 48, 6


def inputs(rows, seed):
    random = np.random.default_rng(seed)
    labels = random.integers(6, size=rows)
    means = np.random.default_rng(99).normal(size=(6, 24))
    return np.float32(means[labels] + random.normal(size=(rows, 24))), labels


(X, Y), (NEW, NEW_Y) = inputs(2048, 0), inputs(512, 1)
CHANGES = {
    "none": NEW,
    "noise": NEW + np.random.default_rng(2).normal(0, 0.5, NEW.shape),
    "junk": np.random.default_rng(3).normal(0, 3, NEW.shape),
    "offset": NEW + 4,
    "negated": -NEW,
    "times 1000": 1000 * NEW,
    "zeros": 0 * NEW,
    "NaN": np.where(np.arange(512)[:, None] % 3, np.nan, NEW),
}
MASK = np.random.default_rng(4).random((2048, 6)) < 0.1
FORMS = {
    "logits": lambda x: x,
    "log-softmax": lambda x: special.log_softmax(x, 1),
    "softmax": lambda x: special.softmax(x, 1),
    "lone logit": lambda x: x[:, 0] - x[:, 1],
    "masked": lambda x: np.where(MASK[: len(x)], -np.inf, x),
    "regressor": lambda x: 300 + 40 * x[:, :2],
}


@dataclasses.dataclass(frozen=True)
class Any(extend.Method):
    needs_labels, needs_logits = False, "nothing"

    def evaluate(self, state, activations):
        return -activations.layers["hidden0"].sum(1)


class AnyRegressor(Any):
    output = extend.REGRESSION


@pytest.fixture(scope="module")
def weights():
    first = trained(initial(SIZES, 0), X, Y, 200)
    return {
        "first": first,
        "seed": trained(initial(SIZES, 1), X, Y, 200),
        "further": trained(first, X, Y, 20),
        "frozen head": trained(
            initial(SIZES, 1)[:-1] + first[-1:], X, Y, 200, 3e-3, True
        ),
    }


def rounded(rows, dtype):
    with np.errstate(over="ignore"):
        return jax.tree.map(lambda x: x.astype(dtype).astype(np.float32), rows)


@pytest.mark.parametrize("fitted_in", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("form", FORMS)
def test_only_other_weights_change_the_head(weights, form, fitted_in):
    def rows(name, x, dtype=np.float32):
        found = rounded(forward(weights[name], np.float32(x), dtype), np.float32)
        with np.errstate(all="ignore"):
            return jaxuq.Activations(found.layers, FORMS[form](found.logits))

    method = AnyRegressor() if form == "regressor" else Any()
    detector = jaxuq.fit(rounded(rows("first", X), fitted_in), method=method)
    assert [*detector._training.heads] == ["hidden1"]
    for name, x in CHANGES.items():
        for dtype in (np.float32, np.float16, jnp.bfloat16):
            for new in (rows("first", x, dtype), rounded(rows("first", x), dtype)):
                for size in (1, 9, 512):
                    assert not model_changed(detector, new[:size]), (name, dtype, size)
    assert model_changed(detector, rows("seed", NEW))
    if fitted_in == np.float32:
        assert model_changed(detector, rows("further", NEW))


def test_an_ensembles_mean_is_no_head_of_a_member_that_memorised_the_targets():
    random = np.random.default_rng(0)
    layer, weights = random.normal(size=(600, 8)), random.normal(size=8)
    own = layer @ weights
    targets = own + 1e-3 * random.normal(size=600)
    mean = (own + targets + 1e-3 * random.normal(size=600)) / 2

    def heads(outputs, labels):
        rows = jaxuq.Activations({"hidden0": layer}, outputs)
        return jaxuq.fit(rows, labels, AnyRegressor())._training.heads

    assert heads(mean, None)  # Only the targets give it away.
    assert not heads(mean, targets)
    assert heads(own, targets)


def test_what_the_fit_left_open_is_not_judged():
    """Dead units, a rank of 20, and fewer rows than units. New rows have full rank."""
    random = np.random.default_rng(0)
    head = random.normal(size=(100, 4))
    new = random.normal(size=(200, 100))
    for x in (
        random.normal(size=(900, 100)) * (np.arange(100) < 70),
        random.normal(size=(900, 20)) @ random.normal(size=(20, 100)) / 4,
        random.normal(size=(60, 100)),
        np.tile(random.normal(size=(60, 100)), (15, 1)),
    ):
        detector = jaxuq.fit(jaxuq.Activations({"hidden0": x}, x @ head), method=Any())
        assert not model_changed(
            detector, jaxuq.Activations({"hidden0": new}, new @ head)
        )
        other = jaxuq.Activations({"hidden0": x}, x @ (1.1 * head))
        assert model_changed(detector, other) == (len(np.unique(x, axis=0)) == 900)


def test_a_layer_that_is_nearly_the_head_is_not_taken_for_it(weights):
    rows = forward(weights["first"], X)
    early = jaxuq.Activations({"hidden0": rows.layers["hidden0"]}, rows.logits)
    assert jaxuq.fit(early, method=Any())._training.heads is None


def test_padding_and_batches_change_nothing(weights):
    rows = forward(weights["first"], X)
    detector = jaxuq.fit(rows, method=Any())
    batches = [rows[k : k + 100] for k in range(0, 2048, 100)]
    chex.assert_trees_all_equal(jaxuq.fit_batches(batches, Any()), detector)
    other = forward(weights["seed"], X)
    real = np.arange(2048) % 4 == 0
    for own, changed in ((real, False), (~real, True)):
        mixed = jax.tree.map(
            lambda x, y, own=own: np.where(own[:, None], x, y), rows, other
        )
        padded = dataclasses.replace(mixed, mask=real)
        padded = jax.tree.map(lambda x: x.reshape(-1, 8, *x.shape[1:]), padded)
        assert model_changed(detector, padded) == changed


def test_a_saved_detector_refuses_other_weights(weights, tmp_path):
    detector = jaxuq.fit(forward(weights["first"], X), Y, jaxuq.MaxSoftmax())
    detector = jaxuq.calibrate(detector, forward(weights["first"], NEW), labels=NEW_Y)
    jaxuq.save(detector, tmp_path / "detector")
    detector = jaxuq.load(tmp_path / "detector")
    for name in ("seed", "further"):
        for call in (jaxuq.calibrate, jaxuq.estimate_accuracy):
            with pytest.raises(ValueError, match=r"model has changed.*Fit again"):
                call(detector, forward(weights[name], NEW))


@pytest.mark.parametrize("method", [jaxuq.LatentNeighbors(), jaxuq.Mahalanobis()])
@pytest.mark.parametrize("layers", [["hidden0"], ["hidden0", "hidden1"]])
@pytest.mark.filterwarnings("ignore::jaxuq.InputWarning")  # All but one class are rare.
def test_another_body_is_refused_and_a_shift_is_not(weights, method, layers):
    method = dataclasses.replace(method, layers=layers)
    detector = jaxuq.fit(forward(weights["first"], X), Y, method)
    with pytest.raises(ValueError, match=r"does not describe.*Fit again"):
        jaxuq.calibrate(detector, forward(weights["frozen head"], NEW))
    noisy = NEW + np.random.default_rng(0).normal(0, 1.5, NEW.shape)
    for x in (noisy, NEW + 1, 3 * NEW, NEW[NEW_Y == 0]):
        rows = forward(weights["first"], np.float32(x))
        kept = jaxuq.accept(jaxuq.calibrate(detector, rows), rows).mean()
        assert 0.95 <= kept < 0.98  # Each row that marks a threshold passes it.


@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x.clip(-2, 2),
        lambda x: np.where(np.arange(6) < 4, x, np.float32(-100)),
        lambda x: x.round(1),
    ],
    ids=["clipped", "masked by -100", "rounded"],
)
def test_edited_outputs_are_no_other_model(edit):
    weights = initial(SIZES, 0)
    detector, new = jaxuq.fit(forward(weights, X), None, Any()), forward(weights, NEW)
    assert model_changed(detector, forward(initial(SIZES, 1), NEW))
    assert not model_changed(detector, jaxuq.Activations(new.layers, edit(new.logits)))


def headed(head, x=X, seed=0, classes=6):
    """Hand-built rows, whose outputs are `head(hidden, weights)`."""
    hidden = forward(initial(SIZES, 0), x).layers["hidden1"]
    matrix = np.random.default_rng(seed).normal(0, 0.3, (48, classes))
    return jaxuq.Activations({"hidden0": hidden}, np.float32(head(hidden, matrix)))


@pytest.mark.parametrize(
    ("classes", "changed"),
    [
        (20, slice(1, None, 2)),
        (20, [7]),
        (128, slice(1, None, 2)),
        (999, slice(900, None)),
    ],
)
def test_new_weights_for_some_classes_are_noticed(classes, changed):
    detector = jaxuq.fit(headed(np.matmul, classes=classes), method=Any())
    rows = headed(np.matmul, NEW, classes=classes)
    assert not model_changed(detector, rows)
    rows.logits[:, changed] = headed(np.matmul, NEW, 1, classes).logits[:, changed]
    assert model_changed(detector, rows)


def test_a_head_of_an_earlier_release_keeps_its_columns():
    detector = jaxuq.fit(headed(np.matmul, classes=20), method=Any())
    [(name, head)] = detector._training.heads.items()
    even = head._replace(
        columns=jnp.arange(10),
        weights=head.weights[:, ::2],
        intercept=head.intercept[::2],
        outputs=None,
    )
    training = detector._training._replace(heads={name: even})
    detector = upgraded(upgraded(dataclasses.replace(detector, _training=training)))
    assert not model_changed(detector, headed(np.matmul, NEW, classes=20))
    assert model_changed(detector, headed(np.matmul, NEW, 1, 20))


@pytest.mark.parametrize(
    "head",
    [
        lambda x, w: rounded(x, jnp.bfloat16) @ rounded(w, jnp.bfloat16),
        lambda x, w: rounded(rounded(x, jnp.bfloat16) @ w, jnp.bfloat16) + w[0],
        lambda x, w: special.log_softmax(rounded(x @ w, jnp.bfloat16), 1),
    ],
    ids=["operands", "then a bias", "then log-softmax"],
)
def test_products_in_bfloat16_may_be_returned_as_float32(head):
    detector = jaxuq.fit(headed(head), method=Any())
    for name, x in CHANGES.items():
        assert not model_changed(detector, headed(head, np.float32(x))), name
    assert model_changed(detector, headed(head, NEW, 1))


@pytest.mark.parametrize(
    "head",
    [
        lambda x, w: 16 * x / np.linalg.norm(x, axis=1, keepdims=True) @ w,
        lambda x, w: (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) @ w,
        lambda x, w: 30 * np.tanh(x @ w / 90),
        lambda x, w: 30 * np.tanh(x @ w / 30),
        lambda x, w: 30 * np.tanh(x @ w / 3),
    ],
    ids=["cosine", "layer norm", "barely capped", "capped", "saturated"],
)
def test_the_fit_warns_of_a_head_that_it_cannot_check(head):
    with pytest.warns(
        jaxuq.InputWarning, match="no affine function of layer 'hidden0'"
    ):
        assert jaxuq.fit(headed(head), method=Any())._training.heads is None


@pytest.mark.parametrize("noise", [0.1, 1, 100])
def test_rows_that_show_no_head_are_only_logged(noise, caplog):
    errors = np.random.default_rng(0).normal(0, noise, (len(X), 6))
    with caplog.at_level("INFO", "jaxuq"), warnings.catch_warnings(action="error"):
        jaxuq.fit(headed(lambda x, w: x @ w + errors), method=Any())
    assert "a change of model may go unnoticed" in caplog.text


@pytest.mark.parametrize("size", [1, 5, 100, 512])
@pytest.mark.parametrize("name", ["seed", "further"])
def test_traffic_is_refused_if_its_last_rows_are_of_another_model(weights, name, size):
    detector = jaxuq.fit(forward(weights["first"], X))
    held_out, x = forward(weights["first"], NEW), inputs(512, 2)[0]
    own, other = forward(weights["first"], x), forward(weights[name], x)
    mixed = jax.tree.map(lambda a, b: np.r_[a[:462], b[462:]], own, other)
    batches = [mixed[k : k + size] for k in range(0, 512, size)]
    with pytest.raises(jaxuq.InputError, match="In `traffic`: The model has changed"):
        jaxuq.discover(detector, batches, held_out)
