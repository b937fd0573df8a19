"""Choosing a subcommand, parsing its flags, and turning faults into one message."""

import contextlib
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jax
from absl import flags

from jaxuq._cli.options import Flags
from jaxuq._core.types import InputError
from jaxuq._io.files import expanded

# Each names a module with `ARGUMENTS`, `define(values)` and `run(values, paths)`.
_PRODUCT = {
    "fit": "Fit a detector to saved activations.",
    "score": "Score saved activations into a CSV.",
    "report": "Write an HTML report on one file of rows, or on one for each week.",
    "review": "Write a sheet of the rows to label.",
    "update": "Teach a detector the labels on a sheet.",
    "adapt": "Teach a detector to stop what is new in saved traffic.",
}
_STUDIES = {
    "holdout": "Train without a class, and compare methods at rejecting it.",
    "paper": "Run that study over all of the paper's settings, resumably.",
    "figures": "Draw a study's tables and figures from its saved rows.",
    "compare": "Compare every detector on nineteen problems, or on your rows.",
    "stream": "Follow guards through real drift, as labels come back.",
    "rotation": "Study confidence on rotated digits.",
    "regression": "Compare a regressor's uncertainty on a held-out region of inputs.",
    "active": "Compare ways to choose which images to label.",
    "facts": "Compare ways to tell when a language model makes a fact up.",
}
COMMANDS = _PRODUCT | _STUDIES
_HELP = {"-h", "--help"}
_CACHE_BYTES = 2**27


def _usage() -> str:
    lines = (f"  {name:12}{summary}" for name, summary in COMMANDS.items())
    return "\n".join(["usage: jaxuq COMMAND [--help] ...", "", *lines])


def _help(name: str, arguments: str, values: flags.FlagValues) -> str:
    lines = [
        f"usage: jaxuq {name} {arguments}".rstrip() + " [flags]",
        COMMANDS[name],
        "",
    ]
    for flag in (values[key] for key in values):
        plain = flag.default is None or flag.boolean
        default = "" if plain else f" Default: {flag.default}."
        lines += [f"  --{flag.name}", flags.text_wrap(flag.help + default, 80, " " * 6)]
    return "\n".join(lines)


def _run(name: str, argv: Sequence[str]) -> None:
    if name not in COMMANDS:
        raise InputError(f"There is no command {name!r}. Use {', '.join(COMMANDS)}.")
    folder = "jaxuq_studies.commands" if name in _STUDIES else "jaxuq._cli"
    command = importlib.import_module(f"{folder}.{name}")
    values = Flags()
    command.define(values)
    if _HELP.intersection(argv):
        print(_help(name, command.ARGUMENTS, values))
        return
    try:
        _, *paths = values([name, *argv])
    except flags.Error as error:
        fault = str(error).rstrip(". ")
        raise InputError(f"{fault}. See `jaxuq {name} --help`.") from error
    wanted = len(command.ARGUMENTS.split())
    if len(paths) < wanted or (len(paths) > wanted and "..." not in command.ARGUMENTS):
        raise InputError(
            f"`jaxuq {name}` takes {command.ARGUMENTS or 'only --flag=value'}, not "
            f"{' '.join(paths) or 'nothing'}. See `jaxuq {name} --help`."
        )
    command.run(values, [expanded(path) for path in paths])


def _keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache and trims it, unless the user has placed it."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxuq"
    with contextlib.suppress(OSError):  # Without a home, every run compiles.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            # JAX's own limit needs another package, and fails on entries without it.
            room, files = _CACHE_BYTES, folder.glob("*-cache")
            for path in sorted(files, key=os.path.getatime, reverse=True):
                if (room := room - path.stat().st_size) < 0:
                    path.unlink()


def _in_flags(message: object) -> str:
    """The library's advice, as a command spells it."""
    text = str(message).replace("method=jaxuq.Probe()", "--method=probe")
    text = text.replace("method=jaxuq.LatentMultiLabel()", "--method=multi_label")
    text = text.replace("method=jaxuq.LatentMultiLabel(sigmoid=True)", "--sigmoid")
    return text.replace("method=jaxuq.LatentRegression()", "--method=regression")


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `jaxuq` with these arguments, and gives its exit status."""
    if argv is None:  # The process is ours to configure.
        argv = sys.argv[1:]
        if argv and argv[0] in _PRODUCT:
            _keep_compiled_programs()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal has "±".
    if not argv or argv[0] in _HELP:
        print(_usage())
        return 0
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _run(argv[0], argv[1:])
    except (InputError, OSError) as error:
        print(f"error: {_in_flags(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 0
