"""Imports run one way: each module may use only its own level and those above it."""

import ast
import graphlib
from pathlib import Path

import jaxuq

LEVELS = [
    "_types _checks _files _arrays _sharding",
    "_linalg _moments _quantiles _blocks _gaussians _ramp _confidence metrics "
    "_principal _clusters _patches _neighbors _diversity",
    "_stream _memory _reservoir _class_statistics _methods _capture _sampling",
    "_detector _fitting _scoring _calibration _intervals _selection _storage",
    "__init__",
    "_studies _offline",
    "_cli",
]
LEVEL = {name: i for i, names in enumerate(LEVELS) for name in names.split()}
PACKAGE = Path(jaxuq.__file__).parent


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxuq"):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (x.name for x in node.names if x.name.startswith("jaxuq"))


def level(module):
    return LEVEL[[*module.split("."), "__init__"][1]]


def test_imports_run_one_way():
    names = {
        ".".join(["jaxuq", *path.relative_to(PACKAGE).with_suffix("").parts]): path
        for path in PACKAGE.rglob("*.py")
    }
    names = {name.removesuffix(".__init__"): path for name, path in names.items()}
    graph = {}
    for name, path in names.items():
        used = {x if x in names else x.rpartition(".")[0] for x in imports(path)}
        for other in used:
            assert level(other) <= level(name), (name, other)
        graph[name] = used
    graphlib.TopologicalSorter(graph).prepare()  # Raises on a cycle.
