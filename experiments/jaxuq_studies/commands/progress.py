"""Reporting a study's progress."""

import sys
import time
from collections.abc import Callable


def progress() -> Callable[[str], None]:
    """A function that prints a line, with the time so far, to standard error."""
    began = time.monotonic()

    def say(text: str) -> None:
        minutes, seconds = divmod(round(time.monotonic() - began), 60)
        print(f"[{minutes:3d}:{seconds:02d}] {text}", file=sys.stderr, flush=True)

    return say
