"""Labels that fit far better once they are rearranged, or no better than chance."""

import warnings

import numpy as np
import pytest
from scipy import signal
from support import blobs, curve

import jaxuq
from jaxuq._kinds.agreement import check_label_order, check_tags, check_targets

PRIORS = {
    "two": [1, 1],
    "many": [1] * 77,
    "fraud": [99, 1],
    "long tail": 1 / np.arange(1, 41),
}
SEEDS = range(10)


def bayes(prior, distance, seed, rows=8000):
    """Labels, and the best possible answers, for Gaussian classes."""
    random, prior = np.random.default_rng(seed), np.divide(prior, np.sum(prior))
    labels = random.choice(len(prior), rows, p=prior)
    x = random.normal(size=(rows, len(prior))) + distance * np.eye(len(prior))[labels]
    return labels, (distance * x + np.log(prior)).argmax(1)


def regressor(correlation, seed, outputs=1):
    predictions, noise = np.random.default_rng(seed).normal(size=(2, 2000, outputs))
    targets = correlation * predictions + np.sqrt(1 - correlation**2) * noise
    return np.exp(targets), predictions


def shuffled(labels, start=0):
    rest = np.random.default_rng(99).permutation(labels[start:])
    return np.concatenate([labels[:start], rest])


def count_warnings(text, check, cases):
    with warnings.catch_warnings(record=True, action="always") as found:
        for case in cases:
            check(*case)
    return sum(text in str(warning.message) for warning in found)


def test_fit_and_calibrate_name_shuffled_labels():
    rows, labels = blobs(600)
    batches = [(rows[i::3], shuffled(labels)[i::3]) for i in range(3)]
    with pytest.warns(jaxuq.InputWarning, match="no better than chance.*row order"):
        jaxuq.fit_batches(batches, jaxuq.MaxSoftmax())
    detector = jaxuq.fit(*blobs(seed=1), jaxuq.MaxSoftmax())
    with pytest.warns(jaxuq.InputWarning, match="no better than chance.*row order"):
        jaxuq.calibrate(detector, rows, labels=shuffled(labels))


def test_fit_names_shuffled_targets():
    rows, targets = curve(600, 0)
    with pytest.warns(
        jaxuq.InputWarning, match="no better than chance on these targets"
    ):
        jaxuq.fit(rows, shuffled(targets), jaxuq.LatentRegression())


@pytest.mark.parametrize("name", PRIORS)
def test_shuffled_labels_are_found_however_imbalanced(name):
    cases = [(shuffled(y), f) for y, f in (bayes(PRIORS[name], 3, s) for s in SEEDS)]
    assert count_warnings("chance on these labels:", check_label_order, cases) >= 9


@pytest.mark.parametrize("name", ["two", "many", "long tail"])
def test_a_shuffled_stretch_is_located(name):
    labels, predicted = bayes(PRIORS[name], 3, 0)
    with pytest.warns(
        jaxuq.InputWarning, match=r"chance.*from 7[45]% to (99|100)% of the way"
    ):
        check_label_order(shuffled(labels, 6000), predicted)


@pytest.mark.parametrize("name", PRIORS)
@pytest.mark.parametrize("distance", [0.7, 1.5, 3])
def test_real_models_raise_nothing_in_any_order(name, distance):
    for seed in SEEDS:
        labels, predicted = bayes(PRIORS[name], distance, seed, 3000)
        junk = np.where(np.arange(3000) < 700, predicted[0], predicted)
        check_label_order(labels, junk)
        check_label_order(labels[:500], predicted[:500])
        for order in (labels.argsort(), predicted.argsort()):
            check_label_order(labels[order], predicted[order])


@pytest.mark.parametrize("outputs", [1, 8])
@pytest.mark.parametrize(("start", "text"), [(0, "targets:"), (1000, "of the way")])
def test_shuffled_targets_are_found(outputs, start, text):
    cases = [regressor(0.9, seed, outputs) for seed in SEEDS]
    cases = [(shuffled(y, start), f) for y, f in cases]
    assert count_warnings(text, check_targets, cases) >= 9


@pytest.mark.parametrize("correlation", [0.15, 0.6, 0.8, 0.95])
def test_real_regressors_raise_nothing_in_any_order(correlation):
    for seed in SEEDS:
        targets, predictions = regressor(correlation, seed)
        for order in (np.arange(2000), targets.argsort(0), predictions.argsort(0)):
            check_targets(targets[order.ravel()], predictions[order.ravel()])
        useless, guesses = regressor(0, seed + 10, 3)
        check_targets(np.c_[useless, targets], np.c_[guesses, predictions])
        check_targets(targets, np.zeros_like(predictions))
        check_targets(targets[:2], predictions[:2])


@pytest.mark.parametrize("recall", [0, 0.2, 0.5, 0.9])
@pytest.mark.parametrize("other", [0, 1])
def test_a_rare_class_that_is_swapped_is_told_from_one_that_is_missed(recall, other):
    for seed in SEEDS:
        random = np.random.default_rng(seed)
        labels = random.choice(6, 1000, p=[0.34, 0.29, 0.14, 0.11, 0.07, 0.05])
        luck = random.random(1000)
        common = np.where(luck < 0.9, labels, random.integers(5, size=1000))
        predicted = np.where(labels == 5, np.where(luck < recall, 5, 0), common)
        check_label_order(labels, predicted)
        swap = np.arange(6)
        swap[[other, 5]] = 5, other
        with pytest.warns(jaxuq.InputWarning, match=f"label 5 is column {other}"):
            check_label_order(swap[labels], predicted)


def tokens(sequences, seed, follows=0.7):
    """A chain in which each token suggests the next, and the best guesses at that."""
    random, table = (
        np.random.default_rng(seed),
        np.random.default_rng(0).permutation(20),
    )
    found = random.integers(20, size=(sequences, 24))
    for t in range(1, 24):
        follow = random.random(sequences) < follows
        found[follow, t] = table[found[follow, t - 1]]
    return found, table[found]


@pytest.mark.parametrize("sequences", [40, pytest.param(3000, marks=pytest.mark.slow)])
def test_labels_that_are_the_input_tokens_are_one_position_off(sequences):
    inputs, guesses = tokens(sequences, 0)
    noise = np.random.default_rng(1).normal(size=(sequences, 24, 20))
    rows = jaxuq.Activations({}, 9 * np.eye(20)[guesses] + noise)
    detector = jaxuq.fit(rows[:, :-1], inputs[:, 1:], jaxuq.MaxSoftmax())
    message = r"one position off.*next.*labels \[:, 1:\]"
    with pytest.warns(jaxuq.InputWarning, match=message):
        jaxuq.fit(rows, inputs, jaxuq.MaxSoftmax())
    inputs, guesses = tokens(40, 1)
    rows = jaxuq.Activations({}, 9 * np.eye(20)[guesses] - noise[:40] ** 2)
    with pytest.warns(jaxuq.InputWarning, match=message):
        jaxuq.calibrate(detector, rows, labels=inputs)


def tagger(seed):
    logits, noise = np.random.default_rng(seed).normal(size=(2, 1000, 4))
    return logits + 0.4 * noise > 0.5, logits > 0.5


def quantities(seed, correlation=0.95):
    targets, predictions = regressor(correlation, seed, 3)
    return np.log(targets), predictions


@pytest.mark.parametrize(("step", "word"), [(1, "next"), (-1, "previous")])
def test_a_shift_is_named_for_every_kind(step, word):
    for check, (labels, answers) in {
        check_label_order: bayes(PRIORS["many"], 3, 0, 1000),
        check_tags: tagger(0),
        check_targets: quantities(0),
    }.items():
        with pytest.warns(jaxuq.InputWarning, match=f"one position off.*{word}"):
            check(np.roll(labels, step, 0), answers)


def test_classes_that_take_turns_are_permuted_and_not_shifted():
    with pytest.warns(jaxuq.InputWarning, match="label 0 is column 1, label 1 is"):
        check_label_order(np.arange(300) % 3, np.arange(1, 301) % 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: y[:, [2, 1, 0]], r"target 0 is column 2, target 2 is column 0\."),
        (lambda y: y[:, [1, 2, 0]], "target 0 is column 1, target 1 is column 2, t"),
        (lambda y: -y, "output 0, 1, 2 fall.*other sign"),
        (lambda y: y * [1, -1, 1], "output 1 fall.*other sign"),
    ],
)
@pytest.mark.parametrize("correlation", [0.8, 0.99])
def test_moved_and_flipped_targets_are_named(change, message, correlation):
    targets, predictions = quantities(0, correlation)
    gaps = np.random.default_rng(1).random(targets.shape) < 0.2
    for origins, units in ((0, 1), ([0, 5, 1e4], [1, 1e-3, 50])):
        y, f = (origins + units * x for x in (targets, predictions))
        for given in (y, np.where(gaps, np.nan, y)):
            with pytest.warns(jaxuq.InputWarning, match=message):
                check_targets(change(given), f)


def test_swapped_steps_of_a_forecast_are_named_though_they_correlate():
    steps, noise = np.random.default_rng(0).normal(size=(2, 500, 3))
    predictions = np.cumsum(steps * [1, 0.3, 0.3], 1)
    targets = predictions + 0.05 * noise
    check_targets(targets, predictions)
    with pytest.warns(jaxuq.InputWarning, match="target 1 is column 2, target 2 is"):
        check_targets(targets[:, [0, 2, 1]], predictions)


def test_a_label_whose_ones_mean_no_is_named():
    true, given = tagger(0)
    with pytest.warns(jaxuq.InputWarning, match="output 2 fall.*Give 1 where"):
        check_tags(true ^ (np.arange(4) == 2), given)


@pytest.mark.parametrize("memory", [0.3, 0.5, 0.8, 0.95])
def test_a_forecaster_that_a_regime_has_biased_gets_no_diagnosis(memory):
    for seed in range(3):
        shocks = np.random.default_rng(seed).normal(size=(1001, 1))
        series = signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], shocks, axis=0)
        y, f = series[1:], memory * series[:-1]
        late = np.arange(1000)[:, None] > 500
        for changed in (y, y + 4, y - 8, y + 6 * late, 1.6 * y + 5):
            for origin, unit in ((0, 1), (200, 30)):
                check_targets(origin + unit * changed, origin + unit * f)
