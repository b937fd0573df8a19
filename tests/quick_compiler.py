"""A pytest plugin that trades the speed of compiled code for that of compiling it.

Compiling is most of the tests' time. Set OPTIMIZE=1 to test with the compiler settings
that users have, which takes about three times as long.
"""

import gc
import importlib.metadata
import os
from pathlib import Path

_XLA = "--xla_cpu_parallel_codegen_split_count=1"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # Later ones refuse it.
    _XLA += " --xla_cpu_use_fusion_emitters=false"

_QUICK = {
    "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {_XLA}".strip(),
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",
}
if not os.environ.get("OPTIMIZE") and _XLA not in os.environ.get("XLA_FLAGS", ""):
    os.environ.update(_QUICK)
# Runs share their compiled programs. JAX's key omits how far they were optimised.
_CACHE = Path(__file__).parents[1] / ".cache" / "programs"
_LEVEL = "optimized" if os.environ.get("OPTIMIZE") else "quick"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(_CACHE / _LEVEL))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each core has a worker already.
gc.set_threshold(100_000)  # Tracing makes many objects, and few cycles.

# For a process that must run as a user's does.
USUAL = {name: value for name, value in os.environ.items() if name not in _QUICK}
USUAL["JAX_COMPILATION_CACHE_DIR"] = str(_CACHE / "optimized")


def pytest_configure(config):
    """In `pyproject.toml`, this filter would import JAX before the settings above."""
    config.addinivalue_line("filterwarnings", "error::jaxuq.InputWarning")
