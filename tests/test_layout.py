"""The tree that `docs/architecture.md` describes."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest
from support import ROOT

import jaxuq
from jaxuq._core import checks

PACKAGE = ROOT / "jaxuq"
# A part of the package imports only from those before it.
ORDER = """
    _core _numerics _kinds metrics _data _inputs _methods _detector _review _monitor
    _traffic _capture _baselines _active _migrations _io _contract extend __init__
    _report _cli __main__
""".split()  # noqa: SIM905
STUDIES_ORDER = """
    __init__ annotations files data models reporting holdout active compare facts
    regression rotation stream commands
""".split()  # noqa: SIM905
MODULES = {
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for package in (PACKAGE, ROOT / "experiments" / "jaxuq_studies")
    for path in package.rglob("*.py")
}
USERS = [
    path
    for folder in ("experiments", "examples", "benchmarks")
    for path in (ROOT / folder).rglob("*.py")
]
PUBLIC = {x.__name__: x.__all__ for x in (jaxuq, jaxuq.extend, jaxuq.metrics)}
TYPE_TESTS = "isinstance", "issubclass"
KIND = (
    r"\b(CLASSES|REGRESSION|MARKED|Classes|Regression|Marked|Probe|output\.columns)"
    r"(\(\))?$"
)
NAMED_TUPLES_OWN = {"_asdict", "_fields", "_field_defaults", "_make", "_replace"}


def nodes(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def imported(path):
    for node in nodes(path):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxuq"):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)
        elif isinstance(node, ast.Import):
            yield from (x.name for x in node.names if x.name.startswith("jaxuq"))


def level(module):
    """The studies come after the whole library."""
    package, part, *_ = *module.split("."), "__init__"
    if package == "jaxuq":
        return ORDER.index(part)
    return len(ORDER) + STUDIES_ORDER.index(part)


def private_names(path):
    """What a file takes from jaxuq that is not public, and others' attributes."""
    for node in nodes(path):
        taken = []
        if isinstance(node, ast.Import):
            taken = [x.name.rpartition(".")[::2] for x in node.names]
        elif isinstance(node, ast.ImportFrom):
            taken = [(node.module, x.name) for x in node.names]
        elif isinstance(node, ast.Attribute) and not node.attr.startswith("__"):
            owner = ast.unparse(node.value)
            if owner in PUBLIC:
                taken = [(owner, node.attr)]
            elif node.attr.startswith("_") and owner != "self":
                yield from {node.attr} - NAMED_TUPLES_OWN
        for module, name in taken:
            if module.split(".")[0] == "jaxuq" and name not in PUBLIC.get(module, ()):
                yield f"{module}.{name}"


def test_studies_examples_and_benchmarks_use_public_names_only():
    found = {path.name: names for path in USERS if (names := [*private_names(path)])}
    assert not found


@pytest.mark.parametrize(
    "line",
    [
        "import jaxuq._core.types",
        "from jaxuq import _methods",
        "from jaxuq._core.types import InputError",
        "from jaxuq.metrics import np",
        "jaxuq._io.saved.read(path)",
        "detector._state",
    ],
)
def test_a_private_name_is_found(tmp_path, line):
    (tmp_path / "program.py").write_text(line)
    assert [*private_names(tmp_path / "program.py")]


def test_imports_run_one_way():
    graph = {name: set(imported(path)) for name, path in MODULES.items()}
    for name, used in graph.items():
        assert not {other for other in used if level(other) > level(name)}, name
    graphlib.TopologicalSorter(graph).prepare()  # Raises on a cycle.


def questions_of_kind(source):
    """Where code compares with a kind of output or a `Probe`, by object or by class."""
    for node in ast.walk(ast.parse(source)):
        asked = []
        if isinstance(node, ast.Compare):
            asked = [node.left, *node.comparators]
        elif isinstance(node, ast.Match):
            asked = [case.pattern for case in node.cases]
        elif isinstance(node, ast.Dict):
            asked = [key for key in node.keys if key]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in TYPE_TESTS:
            asked = node.args[1:]
        for part in asked:
            for x in part.elts if hasattr(part, "elts") else [part]:
                if re.search(KIND, ast.unparse(x)):
                    yield node.lineno


def test_nothing_asks_which_kind_of_output_it_has():
    found = {
        name: lines
        for name, path in MODULES.items()
        if path.is_relative_to(PACKAGE)
        and (lines := [*questions_of_kind(path.read_text(encoding="utf-8"))])
    }
    assert not found


@pytest.mark.parametrize(
    "line",
    [
        "method.output == REGRESSION",
        "output is not kinds.CLASSES",
        "output in (CLASSES, MARKED)",
        "output.columns == 'classes'",
        "{REGRESSION: curve}[output]",
        "isinstance(method, Probe)",
        "isinstance(output, Marked | Classes)",
        "match output:\n  case Regression(): pass",
    ],
)
def test_a_question_of_kind_is_found(line):
    assert [*questions_of_kind(line)]


def test_our_warnings_are_errors_in_the_tests():
    with pytest.raises(jaxuq.InputWarning):
        checks.warn("It is attributed to this file.")


def test_no_folder_is_crowded():
    for folder in {path.parent for path in MODULES.values()}:
        files = [path for path in folder.iterdir() if path.is_file()]
        assert len(files) <= (6 if folder == PACKAGE else 16), folder


@pytest.mark.slow
@pytest.mark.parametrize("command", ["fit", "score", "report", "adapt"])
def test_the_file_commands_load_no_study(command):
    code = f"""if True:
        import sys
        from jaxuq._cli.main import main
        main(["{command}", "--help"])
        print(*sys.modules)
    """
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert f"jaxuq._cli.{command}" in loaded
    assert not [name for name in loaded if name.startswith("jaxuq") and "stud" in name]
