"""`calibrate`: its arguments, and the checks on held-out rows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import checks
from jaxuq._core.groups import Groups, encoded, names
from jaxuq._core.sharding import check_on_host, to_host
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._data import copies
from jaxuq._data.labels import Real, real_positions
from jaxuq._detector import identity, intervals, leakage, path, thresholds, tuning
from jaxuq._detector.detector import DEFAULT_KEEP, Calibration, Detector, check_detector
from jaxuq._detector.path import Rows
from jaxuq._detector.scoring import judge
from jaxuq._detector.thresholds import Cells
from jaxuq._kinds import Output
from jaxuq._kinds.forms import check_form


def calibrate(
    detector: Detector,
    held_out: Activations,
    keep: float | None = None,
    *,
    per_class: bool = False,
    groups: Groups = None,
    labels: Array | None = None,
    scale: Array | None = None,
    max_error: float | None = None,
    confidence: float | None = None,
) -> Detector:
    """Returns the detector with a threshold for `accept`, and with p-values.

    With `keep`, the threshold is split-conformal (Vovk et al., 2005): a new row is
    accepted with probability at least `keep` and, if no raw scores tie, less than
    `keep + 1/(n + 1)`. With `labels` and `max_error`, the error rate among accepted
    predictions is at most `max_error`, with probability `confidence` (Angelopoulos et
    al., Learn then Test, 2021).

    Both assume that held-out and new rows are independent draws from one distribution,
    and that neither the network nor the detector was fitted on the held-out rows.
    Neither promises anything about novel inputs. Positions count as rows, though they
    are not independent: `docs/language.md` says what holds for them.

    With `groups` or `per_class`, each group or class gets its own guarantee. Those with
    too few rows for that share a threshold, and a warning names them.

    With neither, the default methods see to it that no predicted class loses much more
    than a fifth of its rows at `keep=0.95`. They raise such a class's low scores.

    A classifier's `labels` also prepare `assess` and `label_set`. Where it pays, some
    rows then tune the method's weights and the label sets' temperature. Whatever has a
    guarantee is set on the other rows. Likewise, up to a quarter of a regressor's
    targets weigh the estimates of its error, and the others set the intervals.

    Args:
      detector: From `fit` or `adapt`. An earlier calibration is replaced. What `adapt`
        learnt stays, and the held-out rows that helped it are left out.
      held_out: Familiar rows, set aside from training.
      keep: The share of familiar rows to accept. 0.95 unless `max_error` is given.
      per_class: Set a threshold, and give the guarantee, for each predicted class.
      groups: An integer or a name for each input. Whatever uses the calibration then
        needs `groups` too.
      labels: The true classes of `held_out`. For a regressor, its targets, for
        `interval`, with NaN in any gaps. For a `Probe`, whether each answer is right.
      scale: A regressor's own standard deviation for each prediction, as from a
        variance head or an ensemble. It gets the weight that the targets show it to
        deserve. `interval` then needs `scale` too.
      max_error: The error rate to allow among accepted predictions.
      confidence: How sure the bound `max_error` must be. 0.95 by default.

    Raises:
      ValueError: If there are too few rows; the message says how many are needed. Or
        if the rows come from another model than the fit's.
    """
    check_detector(detector)
    check_on_host("calibrate", detector, held_out, labels, scale)
    output = detector.method.output
    if np.ndim(per_class):
        raise InputError("`per_class` is True or False. Pass an array as `groups`.")
    if per_class:
        output.require("per_class")
    if max_error is not None or confidence is not None:
        output.require("max_error")
    if scale is not None:
        output.require("interval")
        if labels is None:
            raise InputError("`scale` is for intervals. Pass the targets as `labels`.")
    goal = check_goal(keep, labels is not None, max_error, confidence)
    if per_class and not detector._classes:
        raise InputError("`per_class` needs a classifier's predictions. Leave it out.")
    held_out = leakage.unspent(detector, held_out)
    rows, shape = path.admit(detector, held_out, groups, scale, lone_row=False)
    checks.check_target_axes(labels, held_out.logits, len(shape))
    real = real_positions(shape, rows.logits.shape[1], rows.mask, labels, output)
    inputs = len(np.unique(real.numbering[:, 0]))
    if max_error is not None and inputs < len(real.flat):
        checks.warn(
            "`max_error` assumes independent rows, and the positions of one input are "
            "not, so the bound may fail more often than `confidence` allows. For the "
            "guarantee, let `mask` keep one random position of each held-out input."
        )
    rows = rows._replace(mask=None)
    if len(real.flat) < len(rows.logits):  # Rows with no padding stay on their devices.
        rows = jax.tree.map(lambda x: to_host(x)[real.flat], rows)
    are_probabilities, hashes = _check_rows(detector, rows, real.numbering)
    intervals.check_scale(rows, real.numbering)
    detector = dataclasses.replace(detector, _calibration=None)
    identity.check_weights(detector, held_out)
    identity.check_described(detector, rows)
    if real.labels is not None:
        answers = output.answers_to(checks.as_float32(to_host(rows.logits)))
        output.check_agreement(real.labels, np.asarray(answers))
    known, cells = _cells(rows, groups, detector._classes if per_class else 1)

    if real.labels is None or not output.outcomes(detector._signature.classes):
        calibration = _on_every_row(detector, rows, real, hashes, goal, cells)
    else:
        calibration = tuning.calibrate_with_labels(
            detector, rows, real.labels, goal, cells, are_probabilities, hashes
        )
    several = np.array([inputs], np.int32) if inputs < len(real.flat) else None
    calibration = dataclasses.replace(calibration, inputs=several, **known)
    calibration = jax.tree.map(jnp.asarray, calibration)
    return dataclasses.replace(detector, _calibration=calibration)


def _on_every_row(
    detector: Detector,
    rows: Rows,
    real: Real,
    hashes: np.ndarray,
    goal: dict[str, float],
    cells: Cells,
) -> Calibration:
    """Thresholds with no tuning, and for intervals the errors that have a size."""
    found = jax.tree.map(to_host, path.answer(judge, detector, rows))
    calibration = thresholds.for_cells(detector, found, None, goal, cells)
    output, labels = detector.method.output, real.given_labels
    if labels is None or (errors := output.errors(rows.logits, labels)) is None:
        return calibration
    _, first, of_row = np.unique(
        real.numbering[:, 0], return_index=True, return_inverse=True
    )
    order = copies.shuffled(hashes[first])[of_row]
    scaled = intervals.scaled_errors(detector, found, rows, errors, order, cells)
    return dataclasses.replace(calibration, errors=scaled)


def _cells(rows: Rows, groups: Groups, classes: int) -> tuple[dict[str, Any], Cells]:
    """A `Calibration`'s fields for the groups that have rows, and those rows' cells."""
    if rows.groups is None or not len(rows.groups):
        return {}, Cells(np.zeros(len(rows.logits), int), [""], classes)
    known, group = np.unique(to_host(rows.groups), return_inverse=True)
    name = names(to_host(groups))
    given = [name[k] for k in known]
    fields = {"groups": known, "group_names": encoded(given)}
    return fields, Cells(group, [f" in group {x!r}" for x in given], classes)


def check_goal(
    keep: float | None,
    labelled: bool,
    max_error: float | None,
    confidence: float | None,
) -> dict[str, float]:
    """What `calibrate` is asked for, with the defaults filled in."""
    if max_error is None and confidence is None:
        goal = {"keep": DEFAULT_KEEP if keep is None else keep}
    elif max_error is not None and labelled and keep is None:
        goal = {
            "confidence": 0.95 if confidence is None else confidence,
            "max_error": max_error,
        }
    else:
        raise InputError(
            "Give either `keep`, to accept a share of the rows on average, or both "
            "`labels` and `max_error`, to bound the error rate at some `confidence`."
        )
    for name, value in goal.items():
        checks.check_share(name, value)
    return {name: float(value) for name, value in goal.items()}


def _inspect(
    _: None, rows: Rows, output: Output
) -> tuple[Activations, Array, Array, Array]:
    """Columns that are NaN unless finite; forms; fingerprints, and what they hash."""
    columns = jax.tree.map(
        lambda x: jnp.where(jnp.isfinite(x).all(1, keepdims=True), 0, jnp.nan),
        Activations(rows.layers, output.canonical(rows.logits)),
    )
    hashes = copies.fingerprints(rows.layers, rows.logits)
    hashed = copies.columns(rows.layers, rows.logits)
    return columns, output.forms(rows.logits), hashes, hashed


def _check_rows(
    detector: Detector, rows: Rows, numbering: np.ndarray
) -> tuple[bool, np.ndarray]:
    """Checks rows where they are. Gives whether they hold probabilities, and hashes."""
    method = detector.method
    found = path.answer(_inspect, None, rows, method.output)
    finite, forms, hashes, hashed = jax.tree.map(to_host, found)
    checks.check_finite(finite, numbering)
    leakage.check_held_out(detector, hashes, copies.tell_apart(hashed))
    count, columns = rows.logits.shape
    check_form(forms.all(0), count, columns, method.needs_logits)
    probabilities, _, binary = forms.all(0)
    return bool(probabilities and not binary and columns > 1), hashes[:, 0]
