"""Filling a folder whole or not at all, beside whatever else its owner keeps there."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qwidget.errors import QwidgetError
from qwidget.files import PathLike

MANIFEST = "qwidget.json"
_FORMAT, _VERSION = "qwidget-checkpoint", 1
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "*.index.json")


@contextlib.contextmanager
def filling(path: PathLike, recipe: dict[str, Any]) -> Iterator[Path]:
    """An empty folder to write to. Its files and a manifest move to `path` if the block ends well."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise QwidgetError(f"folder is the name of a folder; got {path!r}.")
    target = Path(os.path.realpath(Path(path).expanduser()))
    try:
        earlier = _earlier_files(target)
        scratch = (target if target.is_dir() else target.parent) / f".{uuid.uuid4().hex[:12]}.tmp"
        new, old = scratch / "new", scratch / "old"
        try:
            new.mkdir(parents=True)
            yield new
            manifest = {"format": _FORMAT, "version": _VERSION, "files": sorted(os.listdir(new)), "recipe": recipe}
            (new / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
            _settle(new)
            if target.is_dir():
                _swap(target, new, old, earlier)
            else:
                new.rename(target)
        finally:
            shutil.rmtree(new, ignore_errors=True)
            for folder in (old, scratch):  # not if it still holds an old file that could not be put back
                with contextlib.suppress(OSError):
                    folder.rmdir()
    except OSError as error:
        raise QwidgetError(
            f"Could not write {path}: {error.strerror or error}. Check the folder and the free space."
        ) from error


def _earlier_files(target: Path) -> set[str]:
    """Those of an earlier export, which are ours to replace. Any other model's weights are not."""
    if not target.is_dir():
        if target.exists():
            raise QwidgetError(f"Could not write {target}: it is a file, and a checkpoint is a folder. Name another.")
        if not target.parent.is_dir():
            raise QwidgetError(f"Could not write {target}: the folder above it does not exist. Create it first.")
        return set()
    ours = _listed_files(target / MANIFEST).intersection(os.listdir(target))
    if others := sorted({each.name for pattern in _WEIGHTS for each in target.glob(pattern)} - ours):
        raise QwidgetError(
            f"{target} holds another model's weights ({others[0]}), which the checkpoint would replace or mix with. "
            "Name another folder, or move those away."
        )
    return ours


def _listed_files(manifest: Path) -> set[str]:
    if not manifest.exists():
        return set()
    with contextlib.suppress(ValueError, KeyError, TypeError):
        found = json.loads(manifest.read_text(encoding="utf-8"))
        if found["format"] == _FORMAT and found["version"] <= _VERSION:
            return set(found["files"])
    raise QwidgetError(
        f"{manifest} is not the manifest of a checkpoint that this qwidget knows. Name another folder, or move it away."
    )


def _settle(folder: Path) -> None:
    for path in folder.iterdir():
        shutil.copymode(folder / MANIFEST, path)  # safetensors lets only the owner read its files
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _swap(target: Path, new: Path, old: Path, earlier: set[str]) -> None:
    names = sorted(os.listdir(new))
    old.mkdir()
    present = [name for name in sorted({*names, *earlier}) if os.path.lexists(target / name)]
    moves = [(target / name, old / name) for name in present if not (target / name).is_dir()]
    moves += [(new / name, target / name) for name in names]
    begun = []
    try:
        for source, destination in moves:
            begun.append((source, destination))
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(begun):
            if not os.path.lexists(source):
                destination.rename(source)
        raise
    shutil.rmtree(old, ignore_errors=True)
