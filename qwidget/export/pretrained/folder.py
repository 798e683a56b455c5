"""Filling a folder whole or not at all, beside whatever else its owner keeps there.

The manifest has a digest of each file that an export wrote. A later export replaces a file only if it still matches.
"""

import contextlib
import functools
import hashlib
import json
import operator
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qwidget.errors import QwidgetError
from qwidget.files import PathLike, is_read_only, parse_path, parse_target

MANIFEST = "qwidget.json"
_FORMAT, _VERSION = "qwidget-checkpoint", 1
# What a loader would take for a part of the checkpoint. vLLM reads every safetensors file in the folder.
_MODEL_FILES = ("*.safetensors", "*model*.bin", "*model*.h5", "*model*.msgpack", "*.index.json", "adapter_config.json")


@contextlib.contextmanager
def filling(path: PathLike, recipe: dict[str, Any]) -> Iterator[Path]:
    """An empty folder to write to. Its files and a manifest move to `path` if the block ends well."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise QwidgetError(f"folder is the name of a folder; got {path!r}.")
    try:
        target = Path(os.path.realpath(parse_path(path)))
        _check_folder(target)
        if target.is_dir():
            _earlier_files(target, {"config.json": None})  # before the long work; the real check is the one after it
        scratch = (target if target.is_dir() else target.parent) / f".{uuid.uuid4().hex[:12]}.tmp"
        new, old = scratch / "new", scratch / "old"
        try:
            scratch.mkdir(mode=0o700)
            new.mkdir()
            yield new
            digests = {each.name: _digest(each) for each in sorted(new.iterdir())}
            manifest = {"format": _FORMAT, "version": _VERSION, "files": list(digests), "sha256": digests}
            (new / MANIFEST).write_text(json.dumps(manifest | {"recipe": recipe}, indent=2) + "\n", encoding="utf-8")
            if target.is_dir():
                earlier = _earlier_files(target, digests)
                _settle(new, [target / name for name in earlier])
                _swap(target, new, old, earlier)
            else:
                _settle(new, [])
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


def _check_folder(target: Path) -> None:
    if target.exists() and not target.is_dir():
        raise QwidgetError(f"Could not write {target}: it is a file, and a checkpoint is a folder. Name another.")
    if not target.parent.is_dir():
        raise QwidgetError(f"Could not write {target}: the folder above it does not exist. Create it first.")
    if target.is_dir() and is_read_only(target):
        raise QwidgetError(f"Could not write {target}: the folder is read-only. Make it writable, or name another.")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _earlier_files(target: Path, coming: dict[str, Any]) -> set[str]:
    """The files to replace or remove. It refuses any other in the way. `coming` has the digests of the new ones."""
    present = set(os.listdir(target))
    written = _written_files(target)
    in_the_way = {each.name for pattern in _MODEL_FILES for each in target.glob(pattern)} | (present & coming.keys())
    ours = present & {MANIFEST}
    for name in sorted(in_the_way | (present & written.keys()), key=lambda name: (name.endswith(".json"), name)):
        path = target / name
        if name in written and written[name] is None:
            is_ours = path.is_file()
        else:
            known = {written.get(name), coming.get(name)} - {None}
            is_ours = bool(known) and path.is_file() and _digest(path) in known
        if is_ours:
            ours.add(name)
        elif name in in_the_way:
            whose = "which has changed since qwidget wrote it" if name in written else "which may be another model's"
            raise QwidgetError(
                f"{target} holds {name}, {whose}. The checkpoint would replace it or mix with it. "
                "Name another folder, or move that file away."
            )
    for name in ours:
        parse_target(target / name)
    return ours


def _written_files(target: Path) -> dict[str, str | None]:
    """What the manifest lists, with the digests. The first manifests had none."""
    manifest = target / MANIFEST
    if not manifest.exists():
        return {}
    with contextlib.suppress(ValueError, KeyError, TypeError):
        found = json.loads(manifest.read_text(encoding="utf-8"))
        if found["format"] == _FORMAT and found["version"] <= _VERSION:
            if "sha256" in found:
                return dict(found["sha256"])
            return dict.fromkeys(found["files"]) if _is_still_quantized(target) else {}
    raise QwidgetError(
        f"{manifest} is not the manifest of a checkpoint that this qwidget knows. Name another folder, or move it away."
    )


def _is_still_quantized(target: Path) -> bool:
    """Without digests, this tells an export from a float model that was saved over it."""

    def header(path: Path) -> bytes:  # of a safetensors file: its length, then JSON with the names of the tensors
        with path.open("rb") as file:
            return file.read(min(int.from_bytes(file.read(8), "little"), path.stat().st_size))

    config, single = target / "config.json", target / "model.safetensors"
    weights = [single] if single.is_file() else list(target.glob("model*.safetensors"))
    has_scales = not weights or any(b'_scale"' in header(each) for each in weights)
    return has_scales and (not config.is_file() or b'"compressed-tensors"' in config.read_bytes())


def _settle(folder: Path, earlier: list[Path]) -> None:
    """Each file gets the mode of the one it replaces. A new shard is as private as the earlier files of its kind."""
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in earlier}
    usual = stat.S_IMODE((folder / MANIFEST).stat().st_mode)  # safetensors lets only the owner read its files
    for path in folder.iterdir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        alike = (mode for name, mode in modes.items() if name.endswith(path.suffix))
        path.chmod(modes.get(path.name, functools.reduce(operator.and_, alike, usual)))


def _swap(target: Path, new: Path, old: Path, earlier: set[str]) -> None:
    old.mkdir()
    moves = [(target / name, old / name) for name in sorted(earlier)]
    moves += [(new / name, target / name) for name in sorted(os.listdir(new))]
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
