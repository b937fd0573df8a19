"""The same as `jaxuq rotation`. Pass --help for the flags."""

import sys

from jaxuq._cli.main import main

if __name__ == "__main__":
    sys.exit(main(["rotation", *sys.argv[1:]]))
