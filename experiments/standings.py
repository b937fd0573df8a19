"""Prints today's default beside the releases' and the best peer, on every problem.

Run it before each change to a default. It takes the flags of `jaxuq compare`.
"""

import runpy
import sys
from pathlib import Path

RECORDS = Path(__file__).parents[1] / "docs" / "results"
FLAGS = "--problems=all --holdout=0,4,7 --questions=auroc --methods=default"

if __name__ == "__main__":
    sys.argv[1:1] = ["compare", *FLAGS.split(), f"--beside={RECORDS}"]
    runpy.run_module("jaxuq", run_name="__main__")
