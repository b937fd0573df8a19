"""`LatentRegression` on skewed or bounded targets of any size, and far from data."""

import numpy as np
import pytest

import jaxuq

pytestmark = pytest.mark.slow

TRAIN, HELD_OUT, TEST = slice(3000), slice(3000, 4000), slice(4000, None)
RANDOM = np.random.default_rng(0)
X, NOISE = RANDOM.normal(size=(9000, 6)), RANDOM.normal(size=9000)
WEIGHTS, BIASES = RANDOM.normal(size=(6, 32)), RANDOM.normal(size=32)
SIGNAL = (X[:, 0] + np.sin(2 * X[:, 1])) / 1.2


def network(predictions, x=X, **layers):
    hidden = np.maximum(x @ WEIGHTS + BIASES, 0)
    return jaxuq.Activations({"hidden": hidden, **layers}, np.float32(predictions))


def guarded(rows, targets):
    detector = jaxuq.fit(rows[TRAIN], targets[TRAIN], jaxuq.LatentRegression())
    return jaxuq.calibrate(detector, rows[HELD_OUT], labels=targets[HELD_OUT])


def covered(guard, rows, targets):
    low, high = np.array(jaxuq.interval(guard, rows))
    return (low <= targets) & (targets <= high)


@pytest.mark.filterwarnings("ignore:The outputs are no affine function")
@pytest.mark.parametrize("level", [1, 0, -1])
def test_series_of_every_size_are_covered_alike(level):
    """The layers see each series over its size, as in most forecasters."""
    sizes = 10 ** np.random.default_rng(1).uniform(0, 3, 9000)
    forecasts = sizes * (level + 0.2 * SIGNAL)
    rows, targets = network(forecasts), forecasts * (1 + 0.1 * NOISE)
    found = covered(guarded(rows, targets), rows[TEST], targets[TEST])
    decades = np.log10(sizes[TEST]).astype(int)
    shares = np.bincount(decades, found) / np.bincount(decades)
    assert np.all((shares > 0.8) & (shares < 0.98))


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_of_lognormal_predictions_keep_their_share(sign):
    sizes = np.exp(SIGNAL)
    rows = network(sign * sizes, X * np.sqrt(sizes)[:, None])
    targets = sign * sizes * np.exp(0.3 * NOISE)
    guard, top = guarded(rows, targets), 4000 + np.argsort(sizes[TEST])[-50:]
    assert jaxuq.accept(guard, rows[top]).mean() > 0.7
    assert covered(guard, rows[top], targets[top]).mean() > 0.8
    assert jaxuq.accept(guard, rows[TEST]).mean() == pytest.approx(0.95, abs=0.02)
    assert jaxuq.accept(guard, network(sign * sizes, X[::-1] * 20)[TEST]).mean() < 0.05


@pytest.mark.parametrize(("origin", "unit"), [(0, 1), (-0.3123456789, 0.7), (5, -1)])
def test_targets_that_are_mostly_at_their_limit(origin, unit):
    random, chance = np.random.default_rng(2), 1 / (1 + np.exp(1.8 - SIGNAL))
    amounts = (random.random(9000) < chance) * random.exponential(size=9000)
    rows, targets = network(origin + unit * chance), origin + unit * amounts
    guard = guarded(rows, targets)
    found, wet = covered(guard, rows[TEST], targets[TEST]), amounts[TEST] > 0
    assert found[~wet].mean() > 0.98
    assert found[wet].mean() > 0.6
    ends = (np.array(jaxuq.interval(guard, rows[TEST])) - origin) / unit
    assert ends.min() > -1e-6


def test_positive_targets_get_no_negative_end_until_one_is_negative():
    means = np.exp(0.5 * SIGNAL)
    rows, targets = network(means), np.random.default_rng(3).gamma(0.5, 2 * means)
    guard = guarded(rows, targets)
    low, high = np.array(jaxuq.interval(guard, rows[TEST]))
    assert low.min() >= 0
    assert np.mean(high < targets[TEST]) == pytest.approx(0.05, abs=0.02)
    assert np.median((high - means[TEST]) / (means[TEST] - low)) > 2
    again = jaxuq.calibrate(guard, rows[HELD_OUT], labels=targets[HELD_OUT] - 0.5)
    assert np.median(jaxuq.interval(again, rows[TEST])[0]) < -0.3


def test_an_input_that_no_training_row_had_gets_the_spread_of_the_targets():
    """The hidden layer shows nothing, and the usual errors are a fiftieth of that."""
    inputs, targets = np.c_[X, np.zeros(9000)], SIGNAL + 0.02 * NOISE
    guard = guarded(network(SIGNAL, input=inputs), targets)
    widths, spread = [], np.ptp(np.quantile(targets, [0.05, 0.95]))
    for value in (0, 1, 10, 1e6):
        inputs[:, -1] = value
        rows = network(SIGNAL, input=inputs)[TEST]
        widths.append(np.ptp(jaxuq.interval(guard, rows), axis=0).mean() / spread)
    assert widths[0] < 0.05
    assert widths[1] > 3 * widths[0]  # Only just past its limit
    assert 0.4 < widths[2] < widths[3] < 1.2
    assert covered(guard, rows, targets[TEST][::-1]).mean() > 0.85


def test_intervals_tend_to_the_spread_of_the_targets_with_distance_alone():
    targets = SIGNAL + 0.05 * NOISE
    guard, unrelated = guarded(network(SIGNAL), targets), targets[TEST][::-1]
    rows = (network(SIGNAL, X + shift)[TEST] for shift in (0, 3, 30))
    near, middle, far = (covered(guard, x, unrelated).mean() for x in rows)
    assert near < middle < far
    assert far > 0.85


def test_a_rotation_changes_no_verdict_even_of_large_forces():
    forces = X[:, :3] * np.exp(X[:, :1])
    guard = guarded(network(forces), forces + 0.1 * NOISE[:, None])
    rotation, _ = np.linalg.qr(WEIGHTS[:3, :3])
    before, after = (network(x)[TEST] for x in (forces, forces @ rotation))
    np.testing.assert_array_equal(
        jaxuq.accept(guard, after), jaxuq.accept(guard, before)
    )


@pytest.mark.parametrize(
    "outputs", [3e5 + 5e4 * SIGNAL, 2 + np.exp(SIGNAL), -4e3 + X[:, :3]]
)
def test_quantities_with_no_targets_are_not_silently_taken_for_logits(outputs):
    with pytest.warns(jaxuq.InputWarning, match="a regressor's.*LatentRegression"):
        jaxuq.fit(network(outputs)[:500])


def test_logits_with_no_labels_are_let_be():
    for logits in (SIGNAL, SIGNAL - 9, 10 * X - 100, np.where(X > 0, X, -1e9)):
        jaxuq.fit(network(logits)[:500])  # A warning is an error here.
