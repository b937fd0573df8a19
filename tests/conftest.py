import gc
import itertools
from pathlib import Path

import jax
import numpy as np
import pytest
from support import METHODS, ROOT, pictures

from jaxuq._cli.main import main

_SHARING = {*METHODS, "classes", "multi-label", "regression"}
_TESTS_RUN = itertools.count()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The studies are slow. And tests that compile the same programs share a worker.

    Those are a file's tests of one method or kind of output, or else all of its tests.
    """
    for item in items:
        if item.path.is_relative_to(ROOT / "tests" / "studies"):
            item.add_marker(pytest.mark.slow)
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        names = [getattr(x, "kind", x) for x in values if isinstance(x, str | tuple)]
        names = [x for x in names if isinstance(x, str) and x in _SHARING]
        item.add_marker(pytest.mark.xdist_group("-".join([item.path.stem, *names[:1]])))


@pytest.fixture(autouse=True)
def _room_to_compile():
    """Linux allows a process 65,530 memory mappings, and compiled programs use them."""
    mappings = Path("/proc/self/maps")
    is_due = next(_TESTS_RUN) % 10 == 0 and mappings.exists()  # Reading them is slow.
    if is_due and mappings.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def tiny_arrays():
    (x_train, y_train), (x_test, y_test) = pictures(4000, 0), pictures(400, 1)
    y_test[::25] = (y_test[::25] + 1) % 4  # So that every method makes mistakes.
    return {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, tiny_arrays):
    """Flags for a study that takes seconds."""
    path = tmp_path_factory.mktemp("data") / "tiny.npz"
    np.savez(path, **tiny_arrays)
    sizes = "--arch=2x16", "--passes=5", "--members=2", "--target_accuracy=0.85"
    return [f"--dataset={path}", *sizes]


@pytest.fixture
def command(capsys):
    """Runs `jaxuq` and gives what it printed."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed

    return run


@pytest.fixture
def refusal(capsys):
    """Runs `jaxuq`, which must fail, and gives its one message."""

    def run(*arguments):
        assert main([str(argument) for argument in arguments]) == 1
        lines = capsys.readouterr().err.splitlines()
        (message,) = (line for line in lines if not line.startswith("["))
        assert message.startswith("error: ")
        return message

    return run


@pytest.fixture
def untuned_intervals(monkeypatch):
    """Every held-out target sets the quantile, so that covered rows can be counted."""
    monkeypatch.setattr("jaxuq._detector.calibration.split._MOST_TUNING_TARGETS", 0)
