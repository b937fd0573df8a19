"""Writing a file whole or not at all."""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from jaxuq._core.types import InputError


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` as a shell reads it, which leaves a name such as `~draft` alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def file_path(name: str | os.PathLike[str]) -> Path:
    """`expanded`, unless `name` is a folder or is spelt as one, as `results/` is."""
    if os.path.basename(name) in ("", ".", "..") or expanded(name).is_dir():  # noqa: PTH119
        raise InputError(f"{name} is a folder. Name a file in it.")
    return expanded(name)


def is_stdout(path: Path) -> bool:
    """Whether `path` is where standard output goes, as `/dev/stdout` is."""
    try:
        return os.path.samestat(path.stat(), os.fstat(1))
    except OSError:
        return False


@contextlib.contextmanager
def _renamed_onto(path: Path, old: os.stat_result | None) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        scratch.touch(0o600 if old else 0o666)
        mode = stat.S_IMODE((old or scratch.stat()).st_mode)
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        if old and hasattr(os, "chown"):
            with contextlib.suppress(OSError):  # Only root may give a file away.
                os.chown(scratch, -1, old.st_gid)
                os.chown(scratch, old.st_uid, -1)
        scratch.chmod(mode)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def _copied_into(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder) / "partial"
        yield scratch
        with scratch.open("rb") as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)


def atomic(path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[Path]:
    """Yields a scratch path, whose content goes to `path` if the block succeeds.

    Symbolic links are followed, and a file keeps its mode and owner. The scratch file
    is renamed into place, so that a reader sees the old content or the new, whole.
    Where a rename would destroy something or is not allowed, the finished content is
    copied in: for a pipe, a device, a file with hard links, or a read-only folder.
    """
    path = file_path(path)
    try:
        old = path.stat()
    except FileNotFoundError:
        return _renamed_onto(path.resolve(), None)
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    plain = stat.S_ISREG(old.st_mode) and old.st_nlink == 1 and not is_stdout(path)
    if plain and os.access(path.resolve().parent, os.W_OK):
        return _renamed_onto(path.resolve(), old)
    return _copied_into(path)
