"""The file of a saved analysis: a ZIP of one JSON document and the bytes of its arrays."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
import numpy as np

from qwidget.errors import QwidgetError
from qwidget.files import PathLike, parse_path, replacing
from qwidget.storage.saved.schema import FORMAT, VERSION, Count, Document, Header, Shape

_DOCUMENT, _ARRAYS = "analysis.json", "arrays.bin"
LIMITS = {_DOCUMENT: 64 << 20, _ARRAYS: 1 << 30}  # in bytes, unpacked
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, msgspec.MsgspecError, RuntimeError),
    *(LookupError, ValueError, TypeError, OverflowError),
)


class _Array(msgspec.Struct):
    """Where an array lies in the second member, little-endian and in C order."""

    dtype: Literal["bool", "uint16", "int32", "int64", "float32", "float64"]
    shape: Shape
    offset: Count


def write(path: PathLike, document: Document) -> None:
    blob = bytearray()

    def put(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        place = _Array(value.dtype.name, value.shape, len(blob))
        blob.extend(value.astype(value.dtype.newbyteorder("<"), copy=False).tobytes())
        return place

    members: dict[str, bytes | bytearray] = {_DOCUMENT: msgspec.json.encode(document, enc_hook=put), _ARRAYS: blob}
    for name, content in members.items():
        if len(content) > LIMITS[name]:
            raise QwidgetError(
                f"The analysis is too large to save: its {name} would be over the limit of {LIMITS[name] >> 20} MiB. "
                "Save the recipe and the tables instead, or return fewer outputs with forward=."
            )
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=3)


def read(path: PathLike) -> Document:
    try:
        with parse_path(path).open("rb") as file, refusing_damage(path):
            if file.read(4) != b"PK\3\4":
                raise _foreign(path)
            if file.seek(0, 2) > sum(LIMITS.values()):
                raise _too_large(path, "it", sum(LIMITS.values()))
            with zipfile.ZipFile(file) as archive:
                if _DOCUMENT not in archive.namelist():
                    raise _foreign(path)
                text = _member(path, archive, _DOCUMENT)
                _check_version(path, text)
                return _decode(text, _member(path, archive, _ARRAYS))
    except OSError as error:
        raise QwidgetError(f"Could not read {path}: {error.strerror or error}. Check the path.") from error


@contextlib.contextmanager
def refusing_damage(path: PathLike, *more: type[Exception]) -> Iterator[None]:
    signs: tuple[type[Exception], ...] = (*_DAMAGE, *more)
    try:
        yield
    except signs as error:
        raise QwidgetError(
            f"{path} is damaged or cut short ({str(error)[:200]}). Copy it again, or save the analysis again."
        ) from error


def _member(path: PathLike, archive: zipfile.ZipFile, name: str) -> bytes:
    """No more is unpacked than the archive declares, and that is checked first."""
    info = archive.getinfo(name)
    if info.file_size > LIMITS[name]:
        raise _too_large(path, f"unpacked, its {name}", LIMITS[name])
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or info.header_offset < 0:
        raise ValueError(f"{name} is packed in a way that qwidget never uses")
    with archive.open(info) as member:
        return member.read(info.file_size)


def _check_version(path: PathLike, text: bytes) -> None:
    header = msgspec.json.decode(text, type=Header)
    if header.format != FORMAT:
        raise _foreign(path)
    if header.version > VERSION:
        raise QwidgetError(
            f"{path} has format version {header.version}, newer than the {VERSION} that this qwidget reads. "
            "Upgrade qwidget."
        )


def _decode(text: bytes, blob: bytes) -> Document:
    unclaimed = len(blob)

    def take(_: type, value: Any) -> np.ndarray:
        nonlocal unclaimed
        place = msgspec.convert(value, _Array)
        stored = np.dtype(place.dtype).newbyteorder("<")
        array = np.frombuffer(blob, stored, math.prod(place.shape), place.offset)
        unclaimed -= array.nbytes
        if unclaimed < 0:
            raise ValueError("arrays overlap")
        return array.astype(place.dtype).reshape(place.shape)

    return msgspec.json.decode(text, type=Document, dec_hook=take)


def _foreign(path: PathLike) -> QwidgetError:
    return QwidgetError(
        f"{path} is not a saved qwidget analysis. "
        "Give a file that Analysis.save wrote; a recipe opens with Recipe.load."
    )


def _too_large(path: PathLike, part: str, limit: int) -> QwidgetError:
    return QwidgetError(
        f"{path} is too large: {part} is over the limit of {limit >> 20} MiB. "
        "Analysis.save writes no such file; is it the right one?"
    )
