"""JAX fixes its count of devices as it starts, so these run in new processes."""

import contextlib
import os
import socket
import subprocess
import sys

import pytest
from support import ROOT

TESTS = ROOT / "tests"
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True, params=["main", "others"])
def cases(request, monkeypatch):
    monkeypatch.setenv("SHARDED_CASES", request.param)


def run_together(*argument_lists):
    program = [sys.executable, TESTS / "programs" / "sharded.py"]
    options = {
        "env": os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(TESTS)])},
        "stdout": subprocess.PIPE,
        "text": True,
    }
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(subprocess.Popen([*program, *a], **options))
            for a in argument_lists
        ]
        for process in processes:
            stack.callback(process.kill)
        return [process.communicate(timeout=1500)[0] for process in processes]


def test_four_devices_equal_one():
    assert "all equal" in run_together([])[0]


def test_two_processes_equal_one_device():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    for printed in run_together([address, "0"], [address, "1"]):
        assert "all equal" in printed
