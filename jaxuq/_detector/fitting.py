"""Fitting a detector, on one array or on batches."""

import dataclasses
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

from jaxuq._core import checks
from jaxuq._core.sharding import check_on_host
from jaxuq._core.types import INPUT_LAYER, Activations, Array, InputError
from jaxuq._data.audit import Audit
from jaxuq._data.sampled import SampledStream
from jaxuq._data.source import Batches, Source
from jaxuq._data.training import recorded
from jaxuq._detector.detector import Detector
from jaxuq._inputs.record import Watcher
from jaxuq._methods import Method
from jaxuq._methods.defaults import method_for_batches
from jaxuq._methods.protocol import fit_state


def fit(
    activations: Activations, labels: Array | None = None, method: Method | None = None
) -> Detector:
    """Fits a detector to a network's activations on its training set.

    The arrays may be sharded among devices and processes. In the second case every
    process calls `fit`, and gets the same detector.

    Args:
      activations: The training rows, computed with dropout off.
      labels: The true classes, as indices into the columns of the logits, `[n]` or
        `[n, 1]`, or one-hot. For a multi-label model, zeros and ones in the shape of
        the logits. Those of -100 are ignored. For `LatentRegression`, the targets, and
        for `Probe`, whether each answer is right.
      method: The settings, such as `LatentGaussian(alpha=3, beta=50)`. The default is
        now `LatentDistances(rare_classes="warn")`, or with no labels
        `LatentNeighbors()`. If 5% of the rows have several labels or none, or fewer
        that the model answers rightly, it is `LatentMultiLabel()`. A later release may
        improve on them: name a method to keep it.

    Raises:
      ValueError: For rows that are not finite, labels out of range, too few rows, or a
        fit too large for the memory.
    """
    check_on_host("fit", activations, labels)
    _check_method(method)
    return _fit(Source(lambda: [(activations, labels)]), method, one_batch=True)


def fit_batches(
    batches: Batches | Callable[[], Batches], method: Method | None = None
) -> Detector:
    """Gives the detector that `fit` would, without holding all the rows at once.

    Args:
      batches: Pairs `(activations, labels)` of any sizes, or activations alone.
        `LatentGaussian` and `Combined` read them more than once, and so need a list, a
        data loader, or a function that returns a fresh iterator.
      method: As for `fit`. The default is chosen from the whole of a list, and from
        the first 1,024 rows of anything else.
    """
    check_on_host("fit_batches")
    _check_method(method)
    if isinstance(batches, Activations):
        raise InputError("These are the activations of one batch. Use jaxuq.fit.")
    if isinstance(batches, Iterator) and method and method.rereads:
        raise InputError(
            f"{type(method).__name__} reads the batches more than once, but "
            f"this {type(batches).__name__} can be read only once. Pass a list, or a "
            "function that makes it afresh: fit_batches(lambda: my_batches())."
        )
    return _fit(Source(batches if callable(batches) else lambda: batches), method)


def _check_method(method: Method | None) -> None:
    if not isinstance(method, Method | None):
        raise InputError(
            f"`method` must be settings such as jaxuq.LatentGaussian(), not {method!r}."
        )
    if method and (
        stray := vars(method).keys() - {x.name for x in dataclasses.fields(method)}
    ):
        raise InputError(
            f"{type(method).__name__}.{min(stray)} is no field, so jit and files would "
            "ignore it. Declare every setting in a @dataclasses.dataclass(frozen=True)."
        )
    try:
        hash(method)
    except TypeError as error:
        raise InputError(
            f"The settings of {type(method).__name__} must hash, to be static under "
            f"jit ({error}). Use tuples in the place of lists and arrays."
        ) from error


def _layers(method: Method, given: checks.Signature) -> list[str]:
    """Those to read. The input is one if the method wants it, or has no other."""
    chosen = given.narrowed(method.layers)
    wanted = method.reads_input or method._names(INPUT_LAYER) or len(chosen.widths) == 1
    return [name for name, _ in chosen.widths if wanted or name != INPUT_LAYER]


def _fit(batches: Source, method: Method | None, one_batch: bool = False) -> Detector:
    method = method or method_for_batches(batches.preview())
    activations, labels = batches.peek()
    labelled = labels is not None
    given = checks.signature_of(activations, method.output.any_rank)
    del activations, labels  # They would be held for the whole fit.
    name = type(method).__name__
    if method.needs_labels and not labelled:
        raise InputError(
            f"{name} needs labels. Pass them, or leave `method` out to detect novel "
            "inputs alone."
        )
    if method.needs_logits != "nothing" and not given.classes:
        raise InputError(
            f"{name} needs logits, and there are none. To detect novel inputs alone, "
            f"leave the labels out, and the method. {checks.FOR_MARKS}"
        )
    audit = Audit(method.output, method.needs_layers, method.needs_logits)
    layers = _layers(method, given)
    stream = SampledStream(batches, layers, one_batch, method.output, audit)
    watches = method.reads_input and INPUT_LAYER in layers and len(layers) > 1
    watcher = Watcher(stream) if watches else None
    with jax.set_mesh(None):  # Each device works alone; `stream` recalls the mesh.
        state = fit_state(method, stream)
        training = recorded(stream, audit)
        inputs = jax.tree.map(jnp.asarray, watcher and watcher.finish())
    is_left_out = watches and inputs is None
    signature = stream.given.without(INPUT_LAYER) if is_left_out else stream.given
    return Detector(method, signature, state, _training=training, _inputs=inputs)
