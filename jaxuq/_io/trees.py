"""A pytree of arrays as named tensors, and its structure as JSON."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxuq._core.naming import SAVED, extensions_with, names_of
from jaxuq._core.types import InputError, PyTree

# "array", None, or one of {"dict": {...}}, {"list": [...]}, {"tuple": [...]} and
# {"fields": {...}, "type": name}, whose values are structures in turn.
Structure = Any
ARRAY = "array"
# From a stored `NamedTuple`'s name and fields, and the `module`, to today's.
Upgrade = Callable[[str, dict[str, PyTree], str], tuple[str, dict[str, PyTree]]]


def flatten(tree: PyTree, path: str, tensors: dict[str, np.ndarray]) -> Structure:
    """The structure of `tree`. Its arrays are put into `tensors`, under their paths."""

    def children(items: Any) -> dict[str, Structure]:
        return {str(key): flatten(x, f"{path}/{key}", tensors) for key, x in items}

    if tree is None:
        return None
    if isinstance(tree, jax.Array | np.ndarray):
        if path in tensors:
            raise InputError(f"Two arrays would be saved as {path!r}. Rename a layer.")
        tensors[path] = np.asarray(tree, order="C")
        return ARRAY
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        names = names_of(type(tree))
        fields = children(zip(names.fields.values(), tree, strict=True))
        return {"fields": fields, "type": names.kind}
    if type(tree) in (list, tuple):
        return {type(tree).__name__: list(children(enumerate(tree)).values())}
    if isinstance(tree, dict) and all(isinstance(key, str) for key in tree):
        return {"dict": children(tree.items())}
    raise InputError(
        f"The {type(tree).__name__} at {path!r} cannot be saved. Keep arrays in "
        "tuples, lists, NamedTuples, and dicts whose keys are strings."
    )


def _named_tuple(name: str, fields: tuple[str, ...], module: str) -> Any:
    """The class that a file means: ours by its name, and an extension's by its fields.

    A name with no dot is an extension's.
    """
    if "." in name:
        kinds = [
            kind
            for kind, names in SAVED.items()
            if name == names.kind
            and names.begin_with(fields)
            and len(fields) + len(kind._field_defaults) >= len(names.fields)
        ]
    else:
        kinds = extensions_with(fields)
        kinds.sort(key=lambda k: (k.__name__ != name, k.__module__ != module))
    if not kinds:
        raise InputError(
            f"its state has a {name} of {', '.join(fields)}, which is not defined "
            "here. Use the version of jaxuq, or of the extension, that saved it."
        )
    return kinds[0]


def saved_fields(state: PyTree) -> dict[str, str]:
    """The name in files of each field of a state, or nothing if it has no fields."""
    return names_of(type(state)).fields if hasattr(state, "_fields") else {}


def unflatten(
    structure: Structure,
    path: str,
    tensors: Mapping[str, np.ndarray],
    module: str,
    upgrade: Upgrade,
) -> PyTree:
    """The inverse of `flatten`. Of like `NamedTuple`s, it prefers that of `module`."""

    def children(items: Any) -> dict[Any, PyTree]:
        return {
            key: unflatten(x, f"{path}/{key}", tensors, module, upgrade)
            for key, x in items
        }

    match structure:
        case None:
            return None
        case "array":  # jnp.asarray would compile a program for each new shape.
            return jax.device_put(tensors[path])
        case {"fields": fields, "type": name}:
            name, values = upgrade(name, children(fields.items()), module)
            return _named_tuple(name, tuple(values), module)(*values.values())
        case {"list": items}:
            return list(children(enumerate(items)).values())
        case {"tuple": items}:
            return tuple(children(enumerate(items)).values())
        case {"dict": entries}:
            return children(entries.items())
    raise ValueError(f"{path} has an unknown structure")
