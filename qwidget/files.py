"""Writing a file whole or not at all."""

import contextlib
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from qwidget.errors import QwidgetError

PathLike = str | os.PathLike[str]

_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def parse_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not isinstance(name := os.fspath(path), str):
        raise QwidgetError(f"path is the name of the file; got {path!r}.")
    try:
        if b"\0" not in os.fsencode(name):
            return Path(os.path.expanduser(name))
    except UnicodeError:
        pass
    raise QwidgetError(f"path holds a character that no file's name can; got {name!r}.")


def parse_target(path: PathLike) -> Path:
    """The path of a file to write. Call it before long work, so that a slip costs none of it."""
    target = parse_path(path)
    if os.path.isdir(target) or os.fspath(path).endswith(("/", os.sep)):
        raise QwidgetError(f"Could not write {os.fspath(path)!r}: it is a folder. Add a file name.")
    if not os.path.isdir(target.parent):
        raise QwidgetError(f"Could not write {path}: its folder does not exist. Create it first.")
    if os.path.isfile(target) and is_read_only(target):
        raise QwidgetError(f"Could not write {path}: the file is read-only. Make it writable, or choose another name.")
    return target


def is_read_only(path: Path) -> bool:
    """A rename asks only the folder, and the superuser may write anywhere, so the mode is read too."""
    return not (os.access(path, os.W_OK) and path.stat().st_mode & _WRITABLE)


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary path to write to. It becomes `path` if the block ends well, and vanishes otherwise."""
    target = parse_target(path)
    is_stream = os.path.exists(target) and not os.path.isfile(target)
    try:
        with _pouring_into(target) if is_stream else _renaming_to(Path(os.path.realpath(target))) as temporary:
            yield temporary
    except OSError as error:
        raise QwidgetError(
            f"Could not write {path}: {error.strerror or error}. Check the folder and the free space."
        ) from error


@contextlib.contextmanager
def _renaming_to(target: Path) -> Iterator[Path]:
    temporary = target.parent / f".{uuid.uuid4().hex[:12]}.tmp"
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def _pouring_into(target: Path) -> Iterator[Path]:
    """For a pipe or a device, such as /dev/null, which a rename would destroy."""
    with tempfile.TemporaryDirectory() as folder:
        temporary = Path(folder, "whole")
        yield temporary
        with temporary.open("rb") as source, target.open("wb") as stream:
            shutil.copyfileobj(source, stream)
