"""The same as `jaxuq paper`. Pass --help for the flags."""

import sys

from jaxuq._cli.main import main

if __name__ == "__main__":
    sys.exit(main(["paper", *sys.argv[1:]]))
