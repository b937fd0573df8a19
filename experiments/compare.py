"""The same as `jaxuq compare`. Pass --help for the flags."""

import sys

from jaxuq._cli.main import main

if __name__ == "__main__":
    sys.exit(main(["compare", *sys.argv[1:]]))
