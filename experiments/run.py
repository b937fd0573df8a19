"""The same as `jaxuq holdout`. Pass --help for the flags."""

import sys

from jaxuq._cli.main import main

if __name__ == "__main__":
    sys.exit(main(["holdout", *sys.argv[1:]]))
