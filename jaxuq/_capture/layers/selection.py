"""Choosing layers: by name, by pattern, or by default."""

import fnmatch
import itertools
from collections.abc import Callable, Sequence

from jaxuq._capture.batch import Batch
from jaxuq._capture.layers import products
from jaxuq._capture.layers.catalogue import LOGITS_INPUT, Catalogue
from jaxuq._capture.program.graph import Call, Node, Value
from jaxuq._capture.reading import Reader
from jaxuq._capture.taps import INPUT
from jaxuq._core import checks
from jaxuq._core.types import InputError

_DEFAULT_COUNT = 3
_MOST_UNSEEN = 2  # So many successive products may always give no layer, unwarned.


def _depth(value: Value) -> int:
    return value.depth or 0


def _matches(name: str, pattern: str) -> bool:
    parts, globs = name.split("/"), pattern.split("/")
    return len(parts) == len(globs) and all(map(fnmatch.fnmatchcase, parts, globs))


def matching(layers: Catalogue, pattern: str) -> list[str]:
    """The layers that `pattern` names."""
    if layers.parts(pattern):
        return [pattern]
    names = layers.inputs if pattern.endswith(INPUT) else layers.outputs
    return [name for name in names if _matches(name, pattern)]


def unmatched(layers: Catalogue, patterns: Sequence[str]) -> list[str]:
    """The patterns that name no layer."""
    return [pattern for pattern in patterns if not matching(layers, pattern)]


def no_match(layers: Catalogue, pattern: str) -> InputError:
    """The error for a pattern that names no layer."""
    return InputError(
        f"No layer matches {pattern!r}. The layers are {list(layers.outputs)}; add "
        f"{INPUT!r} to a module's name for its input. What lies inside a scan over "
        "time, a while_loop, a cond, a kernel or a custom derivative cannot be read."
    )


def none_by_default(layers: Catalogue) -> InputError:
    """The error for a model in which the default finds nothing."""
    return InputError(
        "Found no hidden layer to capture by default. Choose with layers=... among "
        f"{list(layers.outputs)}, or name one with jaxuq.tap."
    )


def default(
    reader: Reader, fits: Callable[[str], bool] = lambda name: True
) -> list[str]:
    """The default layers: `logits:input` and a few hidden ones that `fits` allows."""
    layers = reader.known
    most_links = 0 if reader.segments.rows_are_nodes else 1  # Nodes come before edges.

    def is_usable(name: str) -> bool:
        parts = reader.usable(name)
        return any(len(x.route) <= most_links for x in parts) and fits(name)

    _warn_of_hidden_depth(reader)
    chosen = _over_the_depth(layers, is_usable)
    has_head = reader.usable(LOGITS_INPUT) and fits(LOGITS_INPUT)
    last = [LOGITS_INPUT] if has_head else []
    chosen += _for_other_inputs(layers, [*chosen, *last], is_usable)
    if layers.graph.has_logits and not has_head:
        checks.warn(
            f"The layers lack {LOGITS_INPUT!r}: the features that the classifier reads "
            "are inside a loop, or do not match the logits row for row. Choose with "
            "layers=..."
        )
    return chosen + last


def _for_other_inputs(
    layers: Catalogue, chosen: list[str], is_usable: Callable[[str], bool]
) -> list[str]:
    """The last layer of each tower that has none yet, and one for each unread input."""
    if len(layers.graph.inputs) < 2:
        return []
    hidden = {
        name: layer.value
        for name, layer in layers.outputs.items()
        if layers.head.hides(layer.value)
        and layers.graph.readers[layer.value]
        and is_usable(name)
    }
    names = sorted(hidden, key=lambda name: _depth(hidden[name]))
    deepest = {hidden[name].inputs: name for name in names}
    deep = [own for own, name in deepest.items() if _depth(hidden[name])]
    towers = [a for a in deep if any(not (a <= b or b <= a) for b in deep)]
    covered = [hidden[name].inputs for name in chosen if name in hidden]
    # Encoders that are joined before any chosen layer need none of their own.
    are_joined = set(covered).isdisjoint(towers)
    added = []
    for tower in sorted(towers, key=len, reverse=True):
        if not any(tower <= own and (are_joined or own in towers) for own in covered):
            added.append(deepest[tower])
            covered.append(tower)
    read = {i for k in chosen + added for x in layers.parts(k) for i in x.value.inputs}
    for name in reversed(names):
        if not hidden[name].inputs <= read:
            added.append(name)
            read |= hidden[name].inputs
    return added


def _over_the_depth(layers: Catalogue, is_usable: Callable[[str], bool]) -> list[str]:
    """A few hidden layers over the true depth, and a few of those named by `tap`."""
    total = layers.head.depth

    def usable(calls: dict[str, Call]) -> list[tuple[str, Value]]:
        """The first output of each call that can be used."""
        found = []
        for name, call in calls.items():
            good = [
                (name + k, x) for k, x in call.outputs.items() if is_usable(name + k)
            ]
            found += good[:1]
        return found

    def hidden(found: list[tuple[str, Value]]) -> list[tuple[str, Value]]:
        return [(name, x) for name, x in found if layers.head.hides(x)]

    modules = _modules(layers)
    carried = {x.origin for step in layers.graph.steps for x in step.outputs.values()}
    whole = {  # A step of a stack stands for its insides.
        name: call
        for name, call in _outside_blocks(modules, total).items()
        if not call.place.steps or carried & {x.origin for x in call.outputs.values()}
    }
    found = [
        (name, layers.outputs[name].value) for name in layers.found if is_usable(name)
    ]
    trunk = products.trunk(layers.graph, (x for _, x in found))
    main = [(name, x) for name, x in found if x in trunk and not x.place.steps]
    tapped = usable({k: c for k, c in layers.calls.items() if c.site.marked})
    marks = _spread([(name, x) for name, x in tapped if _depth(x) <= total])
    chosen = _spread(hidden([*main, *usable(whole)]))
    if not any(_depth(layers.outputs[name].value) for name in chosen):
        chosen = _spread(hidden([*found, *usable(modules)]))
    marked = {layers.outputs[name].value.origin for name in marks}
    return [k for k in chosen if layers.outputs[k].value.origin not in marked] + marks


def _count_in_depth(node: Node, batch: Batch) -> int:
    """The products with weights in a node. A scan over time counts as one."""
    is_over_time = node.name == "scan" and not (
        batch.probed and batch.axes([node.params["length"]])
    )
    count = node.products if products.weights_of(node) else 0
    return min(count, 1) if is_over_time else count


def _warn_of_hidden_depth(reader: Reader) -> None:
    """Warns if much of the model lies where no layer can be read."""
    layers, graph = reader.known, reader.known.graph
    depths: dict[Value, int] = {}  # With the products inside loops and kernels.
    counts = {
        node: _count_in_depth(node, reader.batch)
        for node in graph.live
        if node.results[0].is_data
    }
    for node, count in counts.items():
        before = max(depths.get(x, 0) for x in node.operands)
        depths.update(dict.fromkeys(node.results, before + count))
    total, advice = max(depths.values(), default=0), None
    for node, count in counts.items():
        if (count and node.name == "while") or count > max(1, total / 3):
            advice = advice or (
                f"those inside its {node.name} cannot be captured. Run the blocks in "
                "a Python loop or a scan over their weights"
            )
    parts = (x for name in (*layers.outputs, LOGITS_INPUT) for x in reader.usable(name))
    seen = sorted({0, total, *(depths.get(part.probed, 0) for part in parts)})
    gap = max((high - low for low, high in itertools.pairwise(seen)), default=0)
    if not advice and gap > max(_MOST_UNSEEN, total / 2):
        advice = (
            f"{gap} of its {total} successive products with weights give no layer with "
            "a row for each input. Pool one in the model and name it with jaxuq.tap"
        )
    if advice:
        checks.warn(
            f"The default layers do not span the model's depth: {advice}, or choose "
            "with layers=..."
        )


def _modules(layers: Catalogue) -> dict[str, Call]:
    return {name: call for name, call in layers.calls.items() if not call.site.marked}


def _outside_blocks(calls: dict[str, Call], total: int) -> dict[str, Call]:
    """The module calls to choose among: those that change their input, outside blocks.

    A block's output stands for the modules inside it. A backbone, which spans most of
    the depth, and a head, which ends in the logits, are not blocks.
    """

    def is_block(call: Call) -> bool:
        start = _depth(call.input) if call.input else 0
        end = max(map(_depth, call.outputs.values()), default=0)
        return end < total and 2 * (end - start) <= total

    blocks = tuple({call.site.path + "/" for call in calls.values() if is_block(call)})
    return {
        name: call
        for name, call in calls.items()
        if not call.site.identity and not call.site.path.startswith(blocks)
    }


def _spread(layers: Sequence[tuple[str, Value]]) -> list[str]:
    """Evenly spaced layers that end with the deepest. At one depth, the last.

    A shallow network's first layer takes the place of its second, since it alone still
    shows much of what the later ones learn to ignore.
    """
    by_depth = {_depth(x): name for name, x in layers}
    depths = sorted(by_depth.keys() - {0}) or list(by_depth)  # Embeddings come last.
    steps = range(1, _DEFAULT_COUNT + 1) if depths else ()
    places = {(step * len(depths) - 1) // _DEFAULT_COUNT for step in steps}
    if 0 < len(depths) < 2 * _DEFAULT_COUNT:
        places = places - {min(places)} | {0}
    return [by_depth[depths[place]] for place in sorted(places)]
