"""Reading an ONNX file with its external data, or saying what is wrong with it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx.inliner
import onnx_ir as ir

from qwidget.errors import QwidgetError
from qwidget.trees import printable


class OnnxFile(NamedTuple):
    """A model with all its data in memory, and with its functions inlined. Nothing may change it."""

    name: str
    path: Path | None
    proto: onnx.ModelProto
    model: ir.Model


def read(source: Any) -> OnnxFile:
    """`source` is a path or a `ModelProto`, which is copied."""
    proto = onnx.ModelProto()
    if isinstance(source, onnx.ModelProto):
        path, name = None, printable(source.graph.name or "the ONNX model")
        proto.CopyFrom(source)
    else:
        path = Path(os.fsdecode(source)).expanduser().absolute()
        name = printable(path.name)
        try:
            proto.ParseFromString(path.read_bytes())
        except OSError as error:
            raise QwidgetError(
                f"Could not read {path}: {error.strerror}. Give the path of an .onnx file, or a loaded torch model."
            ) from error
        except Exception as error:
            raise _damaged(name, path, "it cannot be parsed") from error
    if not (proto.graph.output and proto.opset_import):
        raise _damaged(name, path, "it has no outputs, or names no opset")
    for tensor in _tensors(proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            _load_external(tensor, name, path)
    try:
        proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
        model = ir.from_proto(proto)
        model.graph.sort()
    except Exception as error:
        raise _damaged(name, path, str(error.__cause__ or error)[:300]) from error
    read_values = [value for node in model.graph.all_nodes() for value in node.inputs]
    for value in (*read_values, *model.graph.outputs):
        if value is not None and not (value.producer() or value.is_initializer() or value.is_graph_input()):
            raise _damaged(name, path, f"no node makes the tensor {value.name!r}")
    return OnnxFile(name, path, proto, model)


def _damaged(name: str, path: Path | None, reason: str) -> QwidgetError:
    if path is not None and path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
        return QwidgetError(f"{name} is a Git LFS pointer, not the model itself. Run `git lfs pull` in its folder.")
    return QwidgetError(f"{name} is damaged, or is no ONNX model: {reason}. Download or export it again.")


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Initializers and attributes, in subgraphs and functions too."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type is not None:
                for child in [value] if hasattr(value, "ListFields") else value:
                    yield from _tensors(child)


def _load_external(tensor: onnx.TensorProto, name: str, path: Path | None) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if path is None:
        raise QwidgetError(
            f"{name} keeps {tensor.name!r} in the external file {location!r}, and a ModelProto does not say in which "
            "folder. Pass the model's path, or load it with its external data."
        )
    try:
        file = (path.parent / location).resolve()
        # In Hugging Face's cache, the model and its data are both links into one other folder.
        is_inside = file.is_relative_to(path.parent.resolve()) or file.parent == path.resolve().parent
        if not is_inside or Path(location).is_absolute() or ".." in Path(location).parts:
            raise QwidgetError(
                f"{name} keeps {tensor.name!r} in {location!r}, which is outside its own folder and is not read. "
                "Save the model again with its external data beside it."
            )
        if not file.is_file():
            raise QwidgetError(f"{name} keeps its weights in {location!r}, which is missing. Put it in {path.parent}.")
        size, offset = file.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise QwidgetError(f"{location!r} is too short to hold {tensor.name!r} of {name}. Copy it again.")
        with file.open("rb") as data:
            data.seek(offset)
            tensor.raw_data = data.read(length)
    except (OSError, ValueError, RuntimeError) as error:
        raise QwidgetError(f"Could not read {location!r}, the external data of {name}: {error}.") from error
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
