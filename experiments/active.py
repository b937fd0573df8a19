"""The same as `jaxuq active`. Pass --help for the flags."""

import sys

from jaxuq._cli.main import main

if __name__ == "__main__":
    sys.exit(main(["active", *sys.argv[1:]]))
