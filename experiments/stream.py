"""The same as `jaxuq stream`. Pass --help for the flags."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "stream")
    runpy.run_module("jaxuq", run_name="__main__")
