"""What must hold for a method, whoever wrote it."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_, assert_allclose, assert_array_equal

from jaxuq import metrics
from jaxuq._core.types import Activations, Array, InputError, PyTree
from jaxuq._detector.assessment import assess
from jaxuq._detector.calibration.chain import calibrate
from jaxuq._detector.detector import Detector
from jaxuq._detector.fitting import fit, fit_batches
from jaxuq._detector.scoring import LOWEST, evaluate, score
from jaxuq._io.storage import load, save
from jaxuq._kinds import synthetic
from jaxuq._methods.protocol import Method


class Case:
    """A method, fitted to synthetic rows and calibrated on others."""

    def __init__(self, method: Method) -> None:
        self.method = method
        self.train, self.labels = method.output.training_example(4200)
        self.test, _ = method.output.example(200, 1)
        self.held_out, self.held_out_labels = method.output.example(200, 3)
        self.novel = synthetic.blended(self.test)
        self.detector = fit(self.train, self.labels, method)
        self.calibrated = calibrate(self.detector, self.held_out)


# These three share one compiled program, where `score` and `accept` have one each.
def _raw(detector: Detector, rows: Activations) -> np.ndarray:
    return np.asarray(evaluate(detector, rows).scores.raw)


def _score(detector: Detector, rows: Activations) -> np.ndarray:
    return np.asarray(evaluate(detector, rows).verdict.score)


def _accepted(detector: Detector, rows: Activations) -> np.ndarray:
    return np.asarray(evaluate(detector, rows).verdict.accepted)


def _assert_close(found: PyTree, expected: PyTree, tolerance: float = 1e-4) -> None:
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, tolerance, tolerance, equal_nan=False)


def ranking(case: Case) -> None:
    """Familiar rows score higher than novel ones, and `score` ranks as `raw` does."""
    raw = _raw(case.detector, case.test)
    auroc = metrics.auroc(raw, _raw(case.detector, case.novel))
    assert_(auroc > 0.7, f"The AUROC against blended rows is {auroc:.2f}.")
    scores = _score(case.detector, case.test)
    assert_((np.diff(scores[np.argsort(raw)]) >= -1e-6).all(), "The orders differ.")


def independence(case: Case) -> None:
    """A row's score does not depend on the other rows of its batch."""
    _assert_close(
        _raw(case.detector, case.test[3:4]), _raw(case.detector, case.test)[3]
    )


def transforms(case: Case) -> None:
    """`jit` and `vmap` change nothing, and it exports for any batch size."""

    def everything(detector: Detector, rows: Activations) -> PyTree:
        verdict, scores, _, p_value, *_ = evaluate(detector, rows)
        found = verdict.score, verdict.accepted, scores.score_parts, p_value
        return jax.tree.map(jnp.float32, found)

    def assert_same(found: PyTree, expected: PyTree) -> None:
        _assert_close(found[:-1], expected[:-1])
        # Rounding can take a score past a held-out one, which is one rank.
        assert_allclose(found[-1], expected[-1], atol=1 / len(case.test.logits))

    expected = everything(case.calibrated, case.test)
    closed_over = jax.jit(lambda rows: everything(case.calibrated, rows))
    assert_same(closed_over(case.test), expected)
    by_row = jax.jit(jax.vmap(everything, (None, 0)))
    assert_same(by_row(case.calibrated, case.test), expected)
    halves = jax.tree.map(lambda x: x.reshape(2, 100, -1), case.test)
    by_half = jax.vmap(score, (None, 0))(case.detector, halves)
    _assert_close(by_half.ravel(), _score(case.detector, case.test))
    (n,) = jax.export.symbolic_shape("n")
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((n, x.shape[1]), x.dtype), case.test
    )
    jax.eval_shape(score, case.detector, shapes)


def gradients(case: Case) -> None:
    """Gradients are finite, beside invalid rows too, and match central differences."""
    rows = jax.tree.map(np.array, case.test)
    rows.layers["a"][0, 0], rows.layers["b"][1], rows.logits[2, 0] = np.nan, 1e20, 1e30
    rows.logits[3, 0] = np.nan
    gradient = jax.grad(lambda x: score(case.detector, x).sum())(rows)
    leaves = jax.tree.leaves(gradient)
    assert_(all(np.isfinite(g).all() for g in leaves), "A gradient is not finite.")
    step = jax.tree.map(lambda g: 1e-3 * np.sign(g), gradient)
    up, down = (
        _score(case.detector, jax.tree.map(f, rows, step))
        for f in (np.add, np.subtract)
    )
    slope = np.abs(np.hstack(leaves)).sum(1)
    steep = slope > 0.1
    assert_(steep.any(), "The gradient vanishes.")
    error = np.median(np.abs((up - down) / 2e-3 - slope)[steep] / slope[steep])
    assert_(error < 0.01, f"The gradient is {error:.0%} off.")


def invalid_rows(case: Case) -> None:
    """A row that is not finite gets the lowest score, and affects no other."""
    valid = ~np.isin(np.arange(200), [5, 9])
    expected = np.where(valid, _raw(case.detector, case.test), LOWEST)
    for value in (np.nan, np.inf):
        rows = jax.tree.map(np.array, case.test)
        rows.layers["a"][5, 0] = rows.logits[9, 1] = value
        _assert_close(_raw(case.detector, rows), expected, 1e-6)


def batches(case: Case) -> None:
    """Batches of any size, most of which lack a class, give the same detector."""
    by_class = np.argsort(case.method.output.strata(case.labels))
    for size, order in ((1, by_class[::5]), (7, by_class), (4096, by_class)):
        parts = np.split(order, range(size, len(order), size))
        pairs = [(case.train[rows], case.labels[rows]) for rows in parts]
        whole = fit(case.train[order], case.labels[order], case.method)
        found = fit_batches(pairs, case.method)
        _assert_close(_score(found, case.test), _score(whole, case.test), 1e-3)


def merging(case: Case) -> None:
    """Merged statistics of two halves give the state of the whole, as devices need."""
    method = case.method
    if not method.writes("update"):
        return

    def statistics(mask: np.ndarray) -> PyTree:
        rows = jax.tree.map(lambda x: jnp.asarray(x * mask[:, None]), case.train)
        labels = jnp.asarray((case.labels.T * mask).T)
        return jax.jit(method.update)(method.init(rows[:1]), rows, labels, mask)

    first = np.arange(len(case.labels)) < 1000
    merged = jax.jit(method.merge)(statistics(first), statistics(~first))
    state = jax.tree.map(jnp.asarray, method.finalize(merged))
    found = dataclasses.replace(case.detector, _state=state)
    _assert_close(_raw(found, case.test), _raw(case.detector, case.test), 1e-3)


def dead_units(case: Case) -> None:
    """A unit that is zero in training and wakes gives a finite score, and no higher."""

    def with_unit(rows: Activations, value: float) -> Activations:
        rows = jax.tree.map(np.array, rows)
        for layer in rows.layers.values():
            layer[:, 2] = value
        return rows

    detector = fit(with_unit(case.train, 0), case.labels, case.method)
    before, after = (_raw(detector, with_unit(case.test, x)) for x in (0, 5))
    assert_((after > LOWEST).all(), "A score is not finite.")
    assert_((after <= before).all(), "A score rose.")


def half_precision(case: Case) -> None:
    """float16 and bfloat16 near 300 give what the same values give in float32."""
    for dtype in (np.float16, jnp.bfloat16):
        narrow = jax.tree.map(
            lambda x, dtype=dtype: (8 * x + 300).astype(dtype), (case.train, case.test)
        )
        found, expected = (
            _score(fit(train, case.labels, case.method), test)
            for train, test in (narrow, jax.tree.map(np.float32, narrow))
        )
        _assert_close(found, expected, 1e-5)


def _assert_same_verdicts(
    case: Case,
    change: Callable[[Activations], Activations],
    labels: np.ndarray | None = None,
) -> None:
    labels = case.labels if labels is None else labels
    detector = fit(change(case.train), labels, case.method)
    detector = calibrate(detector, change(case.held_out))
    for rows in (case.test, case.novel):
        flipped = np.mean(
            _accepted(detector, change(rows)) != _accepted(case.calibrated, rows)
        )
        assert_(flipped <= 0.02, f"{flipped:.0%} of the verdicts changed.")


def _with_logits(change: Callable[[Array], Array], rows: Activations) -> Activations:
    return Activations(rows.layers, change(rows.logits))


def _with_layers(function: Callable[[Array], Array], rows: Activations) -> Activations:
    return Activations(jax.tree.map(function, rows.layers), rows.logits)


def feature_scale(case: Case) -> None:
    """Calibrated verdicts do not depend on the units of the hidden layers."""
    for power in np.random.default_rng(0).uniform([-8, 4], [-4, 8]):
        scaled = functools.partial(np.multiply, np.float32(10**power))
        _assert_same_verdicts(case, functools.partial(_with_layers, scaled))


def feature_offset(case: Case) -> None:
    """Calibrated verdicts do not depend on the origin of the hidden layers."""

    def shifted(x: Array) -> Array:
        return x + np.random.default_rng(0).uniform(-1e4, 1e4, (1, x.shape[1]))

    _assert_same_verdicts(case, functools.partial(_with_layers, shifted))


def output_units(case: Case) -> None:
    """Calibrated verdicts ignore the origin of logits, and the units of targets."""
    for power, offset in np.random.default_rng(0).uniform(-1, 1, (2, 2)) * [8, 1e4]:
        of_outputs, of_labels = case.method.output.other_units(offset, 10**power)
        changed = functools.partial(_with_logits, of_outputs)
        _assert_same_verdicts(case, changed, np.asarray(of_labels(case.labels)))


def learning(case: Case) -> None:
    """What held-out labels teach is saved, and gives probabilities."""
    if not (case.detector._classes and case.method.writes("learn")):
        return
    detector = calibrate(case.detector, case.held_out, labels=case.held_out_labels)
    found = assess(detector, case.test).probabilities
    assert_(((found >= 0) & (found <= 1)).all(), "Some are not from 0 to 1.")
    if case.labels.ndim == 1:  # Each row has one class.
        _assert_close(found.sum(1), np.ones(200))
    _assert_saved(detector)


def _assert_saved(original: Detector) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save(original, Path(folder, "detector"))
        loaded = load(Path(folder, "detector"))
    # `map` also refuses trees whose settings or structures differ.
    jax.tree.map(assert_array_equal, loaded, original)


def saving(case: Case) -> None:
    """A saved detector comes back whole."""
    _assert_saved(case.detector)
    _assert_saved(case.calibrated)


CHECKS: dict[str, Callable[[Case], None]] = {
    check.__name__: check
    for check in (
        ranking,
        independence,
        transforms,
        gradients,
        invalid_rows,
        batches,
        merging,
        dead_units,
        half_precision,
        feature_scale,
        feature_offset,
        output_units,
        learning,
        saving,
    )
}


def check_method(method: Method, *, skip: Collection[str] = ()) -> None:
    """Fits `method` to small synthetic problems, and checks what every method keeps.

    - `ranking`: familiar rows score above blended ones, in the order of the raw score.
    - `independence`, `transforms`: a row's score is the same alone, under `jit` and
      under `vmap`, and it exports for any batch size.
    - `gradients`: they are finite, and match central differences.
    - `invalid_rows`: a row with NaN or infinity affects no other.
    - `batches`, `merging`: any batching or split among devices gives the same detector.
    - `dead_units`: a feature that was zero in training cannot raise a score.
    - `half_precision`: float16 and bfloat16 give the float32 result.
    - `feature_scale`, `feature_offset`, `output_units`: calibrated verdicts ignore the
      scale and origin of features, the origin of logits, and the units of targets.
    - `saving`, `learning`: the detector comes back whole, with what `learn` gave it.

    Args:
      method: Its `layers` are ignored: the problems have their own, 6 and 10 wide.
      skip: Checks that the method breaks by its definition, as a score that normalises
        its rows breaks `feature_offset`.

    Raises:
      AssertionError: It names the first check that fails, and what that check asks.
    """
    if not isinstance(method, Method):
        raise InputError(f"Pass an instance of a Method, not {method!r}.")
    if unknown := set(skip) - CHECKS.keys():
        raise InputError(f"`skip` names {min(unknown)!r}. Choose among {list(CHECKS)}.")
    case = Case(dataclasses.replace(method, layers=None))
    for name, check in CHECKS.items():
        try:
            if name not in skip:
                check(case)
        except (AssertionError, InputError) as error:
            raise AssertionError(
                f"{type(method).__name__} fails {name!r}. {check.__doc__}\n{error}"
            ) from error
