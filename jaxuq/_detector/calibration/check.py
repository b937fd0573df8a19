"""Step 1: checks the request and the held-out rows."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import checks, own_spread
from jaxuq._core.groups import Groups, encoded, names
from jaxuq._core.own_spread import Quantiles
from jaxuq._core.sharding import to_host
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._data import copies, projections, selection
from jaxuq._data.labels import Real, real_positions
from jaxuq._detector import identity, leakage, path
from jaxuq._detector.calibration.cells import Cells, KnownGroups
from jaxuq._detector.calibration.held_out import HeldOut
from jaxuq._detector.calibration.quantiles import Rule
from jaxuq._detector.calibration.request import Request
from jaxuq._detector.detector import Detector
from jaxuq._detector.evaluation import Evaluation
from jaxuq._detector.path import Rows
from jaxuq._kinds import Output
from jaxuq._kinds.forms import check_form

_ENOUGH_WHOLE, _FEW_PARTIAL = 100, 0.1  # Rows with every label; a share without


def check_request(detector: Detector, request: Request) -> None:
    """Refuses what this kind of output cannot give."""
    output = detector.method.output
    if request.per_class:
        output.require("per_class")
    if request.max_error is not None:
        output.require("max_error")
    if request.amend:
        output.require("amend")
    for name in sorted({*own_spread.NAMES} & {*request.given}):
        output.require("interval")
        if "labels" not in request.given:
            raise InputError(
                f"`{name}` is for intervals. Pass the targets as `labels`."
            )
    if request.per_class and not detector._classes:
        raise InputError("`per_class` needs a classifier's predictions. Leave it out.")


def _inspect(
    _: None, rows: Rows, output: Output
) -> tuple[Activations, Array, Array, Array, Array]:
    """Columns that are NaN unless finite; forms; and what tests for leakage read."""
    columns = jax.tree.map(
        lambda x: jnp.where(jnp.isfinite(x).all(1, keepdims=True), 0, jnp.nan),
        Activations(rows.every_layer, output.canonical(rows.logits)),
    )
    hashes = copies.fingerprints(rows.layers, rows.logits)
    hashed = copies.columns(rows.layers, rows.logits)
    spaced = projections.columns(rows.layers, rows.logits)
    return columns, output.forms(rows.logits), hashes, hashed, spaced


def _take(rows: Rows, chosen: np.ndarray) -> Rows:
    """Rows with no padding stay on their devices."""
    rows = rows._replace(mask=None)
    if len(chosen) == len(rows.logits):
        return rows
    return jax.tree.map(lambda x: to_host(x)[chosen], rows)


def _real(rows: Rows, shape: tuple[int, ...], labelled: Real, output: Output) -> Real:
    """The rows that count, with a label or not.

    A missing label also marks padding, in a sequence or in a row that is not finite.
    """
    every = real_positions(shape, rows.logits.shape[1], rows.mask, None, output)
    counted = np.isin(every.flat, np.r_[labelled.flat, labelled.others])
    if len(shape) == 1 and not counted.all():
        columns, *_ = path.answer(_inspect, None, _take(rows, every.flat), output)
        values = np.hstack([*map(to_host, jax.tree.leaves(columns))])
        counted |= np.isfinite(values).all(1)
    return Real(every.flat[counted], every.numbering[counted], None, None)


def _check_rows(
    detector: Detector, rows: Rows, numbering: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Checks rows where they are. Gives keys, and whether they hold probabilities."""
    method = detector.method
    found = path.answer(_inspect, None, rows, method.output)
    finite, forms, hashes, hashed, spaced = jax.tree.map(to_host, found)
    checks.check_finite(finite, numbering)
    telling = copies.tell_apart(hashed)
    leakage.check_held_out(detector, hashes, telling, spaced)
    count, columns = rows.logits.shape
    check_form(forms.all(0), count, columns, method.needs_logits)
    probabilities, _, binary = forms.all(0)
    keys = hashes[:, telling.argmax()]
    return keys, bool(probabilities and not binary and columns > 1)


def _cells(detector: Detector, rows: Rows, groups: Groups, per_class: bool) -> Cells:
    closed = tuple(detector.method.rejected_classes(detector._state))
    classes = detector._classes if per_class else 1
    if rows.groups is None or not len(rows.groups):
        return Cells(np.zeros(len(rows.logits), int), None, classes, closed)
    ids, group = np.unique(to_host(rows.groups), return_inverse=True)
    name = names(to_host(groups))
    known = KnownGroups(ids, encoded([name[k] for k in ids]))
    return Cells(group, known, classes, closed)


def _whole(labels: np.ndarray, request: Request) -> np.ndarray:
    """The labelled rows whose answers can be judged: those with every label, if enough.

    An answer that agrees with the known labels may be wrong in the others.
    """
    whole = (labels != checks.IGNORED).reshape(len(labels), -1).all(1)
    gaps = f"{np.sum(~whole)} of {len(whole)} held-out rows have unknown labels"
    if whole.sum() >= min(_ENOUGH_WHOLE, len(whole) / 2):
        if np.mean(~whole) > _FEW_PARTIAL:
            checks.warn(
                f"{gaps}, so the guarantees rest on the other {whole.sum()}. They hold "
                "if labels are missing at random. Label more rows in full."
            )
        return whole
    fix = f"Label at least {_ENOUGH_WHOLE} random rows in full."
    if request.max_error is not None:
        raise InputError(f"{gaps}, so `max_error` would miss their errors. {fix}")
    checks.warn(
        f"{gaps}, so label sets cover only the known ones, and `p_correct` is too "
        f"high. {fix}"
    )
    return np.ones(len(whole), bool)


def _with_labels(
    held_out: HeldOut,
    logits: np.ndarray,
    labelled: Real,
    places: np.ndarray,
    output: Output,
    request: Request,
) -> HeldOut:
    """With the labels of the rows at these `places`, whose outputs are the `logits`."""
    labels, given = labelled.labels, labelled.given_labels
    assert labels is not None
    assert given is not None
    if not len(places):
        raise InputError("No held-out row has a label. Give some, or leave them out.")
    answers = output.answers_to(checks.as_float32(logits))
    output.check_agreement(labels, np.asarray(answers))

    def spread(x: np.ndarray, elsewhere: float) -> np.ndarray:
        found = np.full((len(held_out.keys), *x.shape[1:]), elsewhere, x.dtype)
        found[places] = x
        return found

    if (errors := output.errors(logits, given)) is not None:
        errors = spread(errors, np.nan)
        return held_out._replace(known=~np.isnan(errors), errors=errors)
    known = (spread(_whole(labels, request), False) | held_out.other)[:, None]
    return held_out._replace(known=known, labels=spread(labels, 0))


def checked(
    detector: Detector,
    activations: Activations,
    request: Request,
    labels: Array | None,
    groups: Groups,
    scale: Array | None,
    quantiles: Quantiles,
) -> tuple[Rows, HeldOut]:
    """The held-out rows without their padding, and what else is known of them."""
    output = detector.method.output
    rows, shape = path.admit(
        detector, activations, groups, scale, quantiles, lone_row=False
    )
    checks.check_target_axes(labels, activations.logits, len(shape))
    labelled = real_positions(
        shape, rows.logits.shape[1], rows.mask, labels, output, others=True
    )
    real = _real(rows, shape, labelled, output)
    rows, places = _take(rows, real.flat), real.flat.searchsorted(labelled.flat)
    _, inputs = np.unique(real.numbering[:, 0], return_inverse=True)
    if request.max_error is not None and inputs.max(initial=-1) + 1 < len(inputs):
        checks.warn(
            "`max_error` assumes independent rows, and the positions of one input are "
            "not, so the bound may fail more often than `confidence` allows. For the "
            "guarantee, let `mask` keep one random position of each held-out input."
        )
    keys, are_probabilities = _check_rows(detector, rows, real.numbering)
    if request.has_own_spread:
        path.check_own_spread(_take(rows, places), labelled.numbering)
    identity.check_weights(detector, activations)
    identity.check_described(detector, rows)
    cells = _cells(detector, rows, groups, request.per_class)
    unknown, other = np.zeros((len(keys), 1), bool), np.isin(real.flat, labelled.others)
    held_out = HeldOut(cells, inputs, keys, are_probabilities, unknown, other)
    if labels is None:
        return rows, held_out
    logits = to_host(rows.logits)[places]
    return rows, _with_labels(held_out, logits, labelled, places, output, request)


def check_selection(held_out: HeldOut, found: Evaluation, request: Request) -> None:
    """Catches labels that follow the score, as those of rejected rows do."""
    familiar, cell = (
        ~held_out.other,
        held_out.cells.of(np.asarray(found.predicted_class)),
    )
    labelled, raw = held_out.labelled[familiar], np.asarray(found.scores.raw)[familiar]
    if not (side := selection.bias(raw, labelled, cell[familiar])):
        return
    cause = (
        f"The {labelled.sum()} held-out rows with a label are no random sample of all "
        f"{len(labelled)}: their scores are {side}"
    )
    fix = (
        "Give only the labels of rows chosen at random. If a missing label marks "
        "padding, drop that row: it counts for `keep`. If it marks a row of no known "
        "class, give jaxuq.OTHER in its place."
    )
    if request.max_error is not None:
        raise InputError(f"{cause}, so they cannot bound `max_error`. {fix}")
    checks.warn(f"{cause}. That biases `p_correct`, label sets and intervals. {fix}")


def check_label_counts(known: np.ndarray, rule: Rule, fewest: int) -> None:
    """Names the cells that have enough rows, but under the `fewest` labels."""
    cells, cell = rule.cells, rule.cell
    counts = np.min([np.bincount(cell, x, cells.size) for x in known.T], 0).astype(int)
    few = (counts < fewest) & (np.bincount(cell, None, cells.size) >= fewest)
    if known.any() and cells.size > 1 and few.any():
        checks.warn(
            "Label sets or intervals are shared, with no guarantee of their own, among "
            f"the rows{cells.listed(few, counts, 'labelled')}. Label at least {fewest} "
            "rows of each."
        )
