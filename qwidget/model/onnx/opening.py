"""From a float ONNX file to its module."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.model.onnx.checking import check
from qwidget.model.onnx.feeds import Input
from qwidget.model.onnx.module import OnnxModel
from qwidget.model.onnx.ops.table import torch_dtype
from qwidget.model.onnx.reading import OnnxFile, read
from qwidget.model.onnx.running import Pass
from qwidget.model.onnx.steps import Program
from qwidget.model.programs import off_tape

QUANTIZED = (
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantize", "QLinear", "QGemm", "QAttention", "QEmbed"),
    *("MatMulInteger", "ConvInteger", "MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"),
)


def open_float(source: Any) -> OnnxModel:
    file = read(source)
    graph = file.model.graph
    if node := next((node for node in graph.all_nodes() if node.op_type.startswith(QUANTIZED)), None):
        raise QwidgetError(
            f"{file.name} is already quantized: it has a {node.op_type} node. "
            "Pass the float file that it was made from as the model, and this one as quantized=."
        )
    return module_of(file)


def module_of(file: OnnxFile) -> OnnxModel:
    given = (value for value in file.model.graph.inputs if not value.is_initializer())
    inputs = {value.name or "": _input(value, file.name) for value in given}
    return OnnxModel(Program(file), inputs, _run)


def _input(value: ir.Value, file: str) -> Input:
    try:
        dtype = torch_dtype(value.type.dtype if isinstance(value.type, ir.TensorType) else 0)
    except NotImplementedError:
        raise QwidgetError(
            f"The input {value.name!r} of {file} is a {value.type}, and only tensors of numbers can be fed. "
            "Cut the graph after its first nodes, with onnx.utils.extract_model."
        ) from None
    if value.shape is None:
        return Input(dtype, None)
    sizes = (size if isinstance(size, int) else size.value or "?" for size in value.shape)
    return Input(dtype, tuple("?" if isinstance(size, int) and size < 0 else size for size in sizes))


def _run(program: Program, feeds: dict[str, Tensor]) -> dict[str, Any]:
    if program.notes is None:
        program.notes = off_tape(lambda: check(program, feeds))
    run = Pass(program, next((x.device for x in feeds.values()), torch.device("cpu")))
    outputs = run.outputs(feeds)
    program.feeds.setdefault(tuple(run.branches), feeds)
    return outputs
