"""The function that `capture` returns."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxuq._capture import (
    arrays,
    batch,
    collection,
    independence,
    layout,
    masks,
    pooling,
    positions,
    provenance,
)
from jaxuq._capture.adapters.adapter import Adapter
from jaxuq._capture.inputs import layer as input_layer
from jaxuq._capture.inputs.uses import Use
from jaxuq._capture.layers import head, selection
from jaxuq._capture.layers.catalogue import LOGITS_INPUT, Catalogue, catalogue
from jaxuq._capture.layers.products import Layer
from jaxuq._capture.program import evaluation, graph
from jaxuq._capture.reading import Part, Reader
from jaxuq._capture.segments import Segments
from jaxuq._capture.taps import tapping
from jaxuq._core import checks, padding
from jaxuq._core.types import INPUT_LAYER, Activations, InputError, PyTree, Tag
from jaxuq._data.origin.weights import Fingerprint

_STATIC = {"static": True}


class Options(NamedTuple):
    """What `guard` may change about a captured model.

    Attributes:
      widths: The layers to compute, in the place of those given to `capture`.
      batch_size: The most rows in a chunk, if they are to be padded and chunked.
    """

    widths: tuple[tuple[str, int], ...] | None = None
    batch_size: int | None = None

    def only(self, widths: Mapping[str, int], batch_size: int | None) -> "Options":
        """The options for a guard that reads these layers."""
        return Options(tuple(widths.items()), batch_size or self.batch_size)


class Doubts(NamedTuple):
    """What is checked after the pass, when values can be read.

    Attributes:
      masks: The user's masks that are not boolean.
      blank: Which rows are pooled from no real position.
    """

    masks: list[jax.Array]
    blank: jax.Array | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Forward:
    """Maps a model's arguments to `Activations`. A pytree of the model's weights."""

    _weights: list[jax.Array]
    _run: Callable[..., Any] = dataclasses.field(metadata=_STATIC)
    _options: Options = dataclasses.field(metadata=_STATIC)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Activations:
        arguments, inputs = arrays.split((args, kwargs))
        run = functools.partial(self._run, self._options, arguments, self._weights)
        size = self._options.batch_size
        found, doubts, usage = padding.call_in_chunks(run, size, inputs)
        for mask in doubts.masks:
            checks.check_mask(mask)
        if doubts.blank is not None:
            pooling.warn_of_blank_rows(doubts.blank)
        if usage.value is None:
            return found
        fingerprint = provenance.joined(self._fingerprint, usage.value)
        return Activations(found.layers, found.logits, found.mask, fingerprint)

    @functools.cached_property
    def _fingerprint(self) -> Fingerprint | None:
        return provenance.of_weights(self._weights)

    def _only(self, widths: Mapping[str, int], batch_size: int | None) -> "Forward":
        """The same function, but computing just these layers. For `guard`."""
        return dataclasses.replace(
            self, _options=self._options.only(widths, batch_size)
        )


class Settings(NamedTuple):
    """The arguments of `capture`, checked.

    Attributes:
      widths: The layers' widths, if they were named by a detector.
      graph_type: What reads the traced program.
      find_head: What finds the classifier in that.
    """

    adapter: Adapter
    patterns: tuple[str, ...] | None
    pool: pooling.PoolFunction | None
    mask: Callable[..., Any] | None
    widths: Mapping[str, int]
    graph_type: type[graph.Graph] = graph.Graph
    find_head: Callable[[graph.Graph], head.Head] = head.find

    def under(self, options: Options) -> "Settings":
        """The same, with the layers that a guard wants."""
        settings = self
        if options.widths is not None:
            widths = dict(options.widths)
            settings = settings._replace(patterns=(*widths,), widths=widths)
        if settings.pool not in pooling.PLAIN:  # A custom pool may change the widths.
            settings = settings._replace(widths={})
        return settings


# Where a requested layer is missing, each of these may offer other settings to try.
FALLBACKS: list[Callable[[Settings, Catalogue], Settings | None]] = []


class Trace(NamedTuple):
    """A model's closed jaxpr, the shapes of its output, and its graph."""

    program: Any
    output: PyTree
    graph: graph.Graph


def trace(
    adapter: Adapter,
    weights: list[Any],
    arguments: arrays.Skeleton,
    inputs: list[Any],
    graph_type: type[graph.Graph] = graph.Graph,
) -> Trace:
    """Traces the model with its taps."""

    def model(weights: list[Any], inputs: list[Any]) -> PyTree:
        return adapter.run(weights, *arguments.fill(inputs))

    try:
        with tapping(True):
            program, output = jax.make_jaxpr(model, return_shape=True)(weights, inputs)
    except jax.errors.TracerBoolConversionError as error:
        raise InputError(
            "The model branches on a traced value, as it does when a flag is an "
            f"argument of a jitted function. {adapter.advice}"
        ) from error
    except jax.errors.TracerArrayConversionError as error:
        raise InputError(
            "The model turns an array into NumPy's, so JAX cannot trace it. Write it "
            "with jax.numpy, or build jaxuq.Activations from its arrays."
        ) from error
    except jax.errors.ConcretizationTypeError as error:
        raise InputError(
            "The model needs the values of an array to know a shape, so it cannot be "
            "compiled. Give jnp.repeat its total_repeat_length, and segment_sum its "
            "num_segments, from the shapes of the inputs."
        ) from error
    return Trace(program, output, graph.build(program, adapter.paths, graph_type))


def run(
    settings: Settings,
    options: Options,
    arguments: arrays.Skeleton,
    weights: list[jax.Array],
    inputs: list[jax.Array],
) -> tuple[Activations, Doubts, Tag]:
    """One forward pass, and its `Usage` of weights. The first three are static."""
    settings = settings.under(options)
    read = functools.partial(_read, options.batch_size, arguments, weights, inputs)
    real, reader = _with_layers(read, settings)
    given = masks.given(settings.mask, arguments, inputs, reader.batch, reader.segments)
    plan = planned(settings, options, real, reader, given)
    evaluate = functools.partial(evaluation.evaluate, real.program, weights + inputs)
    found = collection.collect(plan, evaluate, inputs)
    if uses := input_uses(settings.patterns, plan, inputs, given.positions):
        x = input_layer.of(uses, inputs, given.positions)
        found = dataclasses.replace(found, layers={**found.layers, INPUT_LAYER: x})
    usage = None
    if options.widths is None:  # A guard compares no weights.
        values = [reader.value(name, part) for (name, _), part in plan.parts.items()]
        usage = provenance.usage(real.program, real.graph, values)
    return found, _doubts(given, found, settings.pool is not None), Tag(usage)


def planned(
    settings: Settings,
    options: Options,
    real: Trace,
    reader: Reader,
    given: masks.Masks,
) -> collection.Plan:
    """Chooses the layers, and checks that they can be pooled and keep rows apart."""
    named = None
    if (patterns := settings.patterns) is not None:
        named = [k for x in patterns for k in selection.matching(reader.known, x)]
    output = _output(real, reader, settings.pool is not None)
    leading: pooling.Shape = (reader.batch.rows,)
    if settings.pool is None:
        shape = output and output.layout.shape
        leading = positions.leading_axes(reader, shape, named, given.positions)
        chosen = positions.choose(reader, leading, named)
    elif named is None:
        chosen = _default(reader, given.positions)
    else:
        chosen = {name: reader.parts(name) for name in named}
    if settings.pool is not None and options.widths is None:
        shapes = {name: parts[0].shape for name, parts in chosen.items()}
        pooling.check_masks(shapes, given.positions)
    _check_rows(reader, chosen, settings.adapter.advice)
    return collection.Plan(reader, chosen, output, settings.pool, leading, given)


def input_uses(
    patterns: tuple[str, ...] | None,
    plan: collection.Plan,
    inputs: list[Any],
    given: list[Any],
) -> list[Use]:
    """What the layer `input` holds, if it is wanted and no module has that name."""
    named = INPUT_LAYER in (patterns or ())
    if plan.reader.known.parts(INPUT_LAYER) or not (named or patterns is None):
        return []
    if len(plan.leading) == 1:
        return input_layer.usable(plan.reader, inputs, given, named=named)
    if named:
        raise input_layer.missing()
    return []


def check_patterns(layers: Catalogue, patterns: tuple[str, ...] | None) -> None:
    """Refuses a pattern that names no layer."""
    wanted = [x for x in patterns or () if x != INPUT_LAYER]
    if missing := selection.unmatched(layers, wanted):
        raise selection.no_match(layers, missing[0])


def _with_layers(
    read: Callable[[Settings], tuple[Trace, Reader]], settings: Settings
) -> tuple[Trace, Reader]:
    """Traces the model, trying the `FALLBACKS` if a requested layer is missing."""
    real, reader = read(settings)
    patterns = [x for x in settings.patterns or () if x != INPUT_LAYER]
    for fallback in FALLBACKS:
        if other := fallback(settings, reader.known):
            with contextlib.suppress(InputError):
                again, found = read(other)
                if not selection.unmatched(found.known, patterns):
                    settings, real, reader = other, again, found
    check_patterns(reader.known, settings.patterns)
    return real, reader


def _read(
    batch_size: int | None,
    arguments: arrays.Skeleton,
    weights: list[jax.Array],
    inputs: list[jax.Array],
    settings: Settings,
) -> tuple[Trace, Reader]:
    """Finds the batch and the layers, and checks the model's output and inputs."""
    adapter = settings.adapter
    traced = functools.partial(
        trace, adapter, weights, arguments, graph_type=settings.graph_type
    )
    real = traced(inputs)
    rows = find_batch(lambda probe: traced(probe).graph, inputs, real, adapter.advice)
    segments = Segments(real.graph, rows.rows)
    if batch_size and segments:
        raise InputError(
            "Graphs that are joined in one batch cannot be cut into chunks. Drop "
            "`batch_size`, and pad each batch to one of a few sizes."
        )
    if batch_size:
        check_rows_are_first(rows)
    known, found = (catalogue(x, settings.find_head) for x in (rows.graph, real.graph))
    return real, Reader(known, found, rows, segments, adapter.channels, settings.widths)


def find_batch(
    traced: Callable[[list[Any]], graph.Graph],
    inputs: list[Any],
    real: Trace,
    advice: str,
) -> batch.Batch:
    """Finds the batch axes, and refuses a model whose output is not logits or None."""
    if not real.graph.outputs or not (
        real.output is None or arrays.is_array(real.output)
    ):
        raise _not_logits(real)

    def check(probe: batch.Batch) -> None:
        independence.check(probe, probe.graph.outputs, advice)

    rows = batch.find(traced, inputs, real.graph, check)
    if not rows.graph.outputs[0].shape:
        raise _not_logits(real)
    return rows


def check_rows_are_first(rows: batch.Batch) -> None:
    """Refuses inputs that cannot be cut into chunks."""
    if any(x.ndim and rows.axes(x.shape) != [0] for x in rows.inputs):
        raise InputError(padding.ROWS_FIRST)


def _not_logits(real: Trace) -> InputError:
    return InputError(
        "The model must return logits, [n, classes], or a regressor's predictions, "
        f"but its output has the shape {jax.tree.map(jnp.shape, real.output)}. Pick "
        "them out, as in call=lambda model, x: model(x)[0]. For logits at each "
        "position pass pool=None, and for an embedding model have `call` return None."
    )


def _output(real: Trace, reader: Reader, is_pooled: bool) -> Part | None:
    """The model's output, with a layout that puts rows first and classes last."""
    rows, probe = reader.batch, reader.batch.graph
    if not probe.has_logits:
        return None
    (logits,) = probe.outputs
    if logits.is_complex:
        raise InputError(
            "The model's output is complex, but logits and predictions must be real. "
            "Make them so in `call`, such as call=lambda model, x: abs(model(x))."
        )
    shape = rows.rows, *logits.shape[1:]
    form = layout.Layout(shape, tuple(range(len(shape))), shape)
    if len(shape) > 2 and not probe.is_gradient:
        if is_pooled:  # Outputs with several axes must come from one row of features.
            read = [part.shape for part in reader.usable(LOGITS_INPUT)]
            if not read or any(len(x) > 2 for x in read):
                raise _not_logits(real)
        elif (where := rows.locate(logits)) is None:
            raise layout.no_rows("logits", logits, rows)
        else:
            form = layout.of(Layer(logits), where, rows.rows, reader.channels)
    elif len(shape) == 2:
        form = form._replace(positions=(1,))  # There may be one logit at each.
    return Part(logits, real.graph.outputs[0], form)


def _default(reader: Reader, given: list[jax.Array]) -> dict[str, list[Part]]:
    """The default layers to pool."""
    chosen = {}
    for name in selection.default(reader):
        parts = reader.parts(name)
        if bare := [x.shape for x in parts if not pooling.is_covered(x.shape, given)]:
            checks.warn(
                f"Layer {name!r} is left out: no mask fits its shape, {bare[0]}. Have "
                f"`mask` return a list that also holds one of shape {bare[0][:-1]}."
            )
        else:
            chosen[name] = parts
    if not chosen:
        raise selection.none_by_default(reader.known)
    return chosen


def _check_rows(reader: Reader, chosen: dict[str, list[Part]], advice: str) -> None:
    """Refuses layers or an output that depend on chance, or on other rows."""
    pairs = [(name, part) for name, parts in chosen.items() for part in parts]
    probed = [*reader.known.graph.outputs, *(part.probed for _, part in pairs)]
    independence.check(reader.batch, probed, advice)
    real = [*reader.found.graph.outputs, *(reader.value(*pair) for pair in pairs)]
    if operation := reader.segments.mixing(real):
        raise independence.mixed(operation, advice)
    independence.warn_if_in_doubt(reader.batch, probed, bool(reader.segments))


def _doubts(given: masks.Masks, found: Activations, is_pooled: bool) -> Doubts:
    numeric = [x for x in jax.tree.leaves(given) if x.dtype != bool]
    fitting = [x for x in given.positions if x.ndim > 1]
    if not is_pooled or not fitting:
        return Doubts(numeric, None)
    # One of a row's several texts may well be empty.
    blank = jnp.stack([pooling.blank_rows(x) for x in fitting]).all(0)
    return Doubts(numeric, blank if found.mask is None else blank & found.mask)
