"""The weights of a large model lie in a file of their own, which ONNX calls external data.

They are written once, to a temporary folder. Every copy of the graph that is checked or timed refers to that file.
"""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx.external_data_helper import uses_external_data

from qwidget.errors import QwidgetError
from qwidget.export.onnx.lowered import Lowered
from qwidget.files import PathLike, parse_target, replacing

LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the nodes
_LARGEST_IN_MEMORY = 2**28
_SMALLEST_EXTERNAL = 1024  # bytes; shape inference reads small tensors, and only from the graph's own file
_WEIGHTS = "weights"


@contextlib.contextmanager
def using_the_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise disk_fault(error.strerror or error) from error


def disk_fault(cause: object) -> QwidgetError:
    return QwidgetError(
        f"Could not write a temporary file to the disk ({cause}). Free some space, or point TMPDIR to a larger disk."
    )


def set_weights_aside(model: ir.Model) -> tempfile.TemporaryDirectory[str] | None:
    """If the model is large, move its weights to a new folder, one tensor at a time."""
    tensors = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    if sum(tensor.nbytes for tensor in tensors if tensor) <= min(_LARGEST_IN_MEMORY, LARGEST_FILE):
        return None
    with using_the_disk():
        folder = tempfile.TemporaryDirectory(prefix="qwidget-")
        ir.external_data.unload_from_model(model, folder.name, _WEIGHTS, size_threshold_bytes=_SMALLEST_EXTERNAL)
    return folder


@contextlib.contextmanager
def loadable(lowered: Lowered) -> Iterator[bytes | str]:
    """The model as a runtime can load it: its bytes, or a path beside its weights."""
    if lowered.folder is None:
        yield lowered.model.SerializeToString()
        return
    path = Path(lowered.folder.name, f"{uuid.uuid4().hex}.onnx")
    try:
        with using_the_disk():
            path.write_bytes(lowered.model.SerializeToString())
        yield str(path)
    finally:
        path.unlink(missing_ok=True)


def size_of(lowered: Lowered) -> int:
    """In bytes, with its external data."""
    return lowered.model.ByteSize() + (Path(lowered.folder.name, _WEIGHTS).stat().st_size if lowered.folder else 0)


def save(lowered: Lowered, path: PathLike) -> None:
    """Write one file, or beyond 2 GiB that file and `<its name>.data`. An old pair stays whole if this fails."""
    model = lowered.model
    if lowered.folder is not None:
        model = onnx.ModelProto()
        model.CopyFrom(lowered.model)
        if size_of(lowered) > LARGEST_FILE:
            _save_pair(model, Path(lowered.folder.name, _WEIGHTS), path)
            return
        onnx.load_external_data_for_model(model, lowered.folder.name)
    with replacing(path) as temporary:
        temporary.write_bytes(model.SerializeToString())


def _save_pair(model: onnx.ModelProto, weights: Path, path: PathLike) -> None:
    target = Path(os.path.realpath(parse_target(path)))
    data = target.with_name(f"{target.name}.data")
    if target.exists() and not target.is_file():
        raise QwidgetError(
            f"Could not write {path}: a model over 2 GiB takes two files, so it needs a plain file name."
        )
    if os.path.lexists(data) and not _refers_to(target, data.name):
        raise QwidgetError(
            f"Could not write {path}: a model over 2 GiB keeps its weights in {data}, and that file exists and belongs "
            "to something else. Remove it, or choose another name."
        )
    for entry in _locations(model.graph):
        entry.value = data.name
    with contextlib.ExitStack() as undo:
        with replacing(target) as graph_file, replacing(data) as data_file:
            graph_file.write_bytes(model.SerializeToString())
            shutil.copyfile(weights, data_file)
            old = data.with_name(f".{uuid.uuid4().hex[:12]}.tmp")
            if data.exists():
                shutil.copymode(data, data_file)
                undo.callback(_put_back, old, data)
                data.rename(old)
            else:
                undo.callback(data.unlink, missing_ok=True)
        undo.pop_all()
    old.unlink(missing_ok=True)


def _put_back(old: Path, data: Path) -> None:
    if os.path.lexists(old):
        old.replace(data)


def _refers_to(path: Path, name: str) -> bool:
    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    except (OSError, DecodeError):
        return False
    return any(entry.value == name for entry in _locations(graph))


def _locations(graph: onnx.GraphProto) -> Iterator[onnx.StringStringEntryProto]:
    for tensor in filter(uses_external_data, graph.initializer):
        yield from (entry for entry in tensor.external_data if entry.key == "location")
    for attribute in (each for node in graph.node for each in node.attribute if each.HasField("g")):
        yield from _locations(attribute.g)
