"""Writing a file whole or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from qwidget.errors import QwidgetError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary path to write to. It becomes `path` if the block ends well, and vanishes otherwise."""
    target = Path(path).expanduser().resolve()
    temporary = target.parent / f".{uuid.uuid4().hex[:12]}.tmp"
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        raise QwidgetError(
            f"Could not write {path}: {error.strerror or error}. Check the folder and the free space."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
