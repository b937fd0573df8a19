"""The method that `fit` picks when it is given none."""

from collections.abc import Iterable

import numpy as np

from jaxuq._core import checks, outputs, padding
from jaxuq._core.types import Activations, Array, InputError
from jaxuq._data import multi_hot
from jaxuq._data.source import Batch
from jaxuq._kinds.forms import first_rows
from jaxuq._methods.distances.method import LatentDistances
from jaxuq._methods.latent_neighbors import LatentNeighbors
from jaxuq._methods.multi_label.method import LatentMultiLabel
from jaxuq._methods.probe import Probe
from jaxuq._methods.protocol import Method

_MOST_CLASSES = 8192  # More are a vocabulary, most of which has no rows to model.
_LARGEST_LOGIT = 300  # Some language models have logits near -100.
_FEWEST_OUTPUTS, _PROBED = 32, 1024  # The second counts inputs.


def default_method(labelled: bool, classes: int) -> Method:
    """What `fit` picks for this many columns of logits, and one label a row or none."""
    if not labelled:
        return LatentNeighbors()
    if classes > _MOST_CLASSES:
        return Probe(labels="classes")
    return LatentDistances(rare_classes="warn")


def method_for(activations: Activations, labels: Array | None) -> Method:
    """What `fit` picks for these rows."""
    return method_for_batches([(activations, labels)])


def method_for_batches(batches: Iterable[Batch]) -> Method:
    """What `fit_batches` picks. It reads on only while the labels leave it open."""
    tally = multi_hot.Tally()
    for activations, labels in batches:
        if isinstance(labels, Method):
            raise InputError(
                "A method stands in the place of the labels. Pass method=."
            )
        columns = checks.signature_of(activations).classes
        if labels is None:
            _warn_of_regressor(activations, columns)
        if labels is None or columns < 2 or _shape(labels) != activations.logits.shape:
            break
        tally = tally.merge(multi_hot.tally(activations, labels))
        if tally.is_conclusive():
            break
    if tally.is_multi_label():
        return LatentMultiLabel(sigmoid=not tally.not_sigmoid)
    return default_method(labels is not None, columns)


def _warn_of_regressor(activations: Activations, columns: int) -> None:
    """With no labels, outputs are read as logits. These may plainly be quantities."""
    given = activations.logits, activations.mask
    if not columns or not padding.is_local(given):
        return
    x = first_rows(*given, _PROBED)
    x = x[np.isfinite(x) & (x > outputs.MASKED / 10)]
    if len(x) < _FEWEST_OUTPUTS:
        return
    always_yes = columns == 1 and x.min() >= 0 and x.max() > 1
    if always_yes or np.median(np.abs(x)) > _LARGEST_LOGIT:
        checks.warn(
            f"The outputs, near {np.median(x):.3g}, look like a regressor's, but with "
            "no labels they are read as logits, and each prediction is a class. For a "
            "regressor, pass the targets and method=jaxuq.LatentRegression(). To "
            "detect novel inputs alone, leave `logits` out."
        )


def _shape(labels: Array) -> tuple[int, ...]:
    try:
        return np.shape(labels)
    except ValueError as error:
        raise InputError(
            "The rows have different numbers of labels. Give zeros and ones in the "
            "shape of the logits, as sklearn's MultiLabelBinarizer makes them."
        ) from error
