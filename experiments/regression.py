"""The same as `jaxuq regression`. Pass --help for the flags."""

import sys

from jaxuq._cli.main import main

if __name__ == "__main__":
    sys.exit(main(["regression", *sys.argv[1:]]))
