"""A quantized file as a float graph: its constants dequantized, and a marker where it quantizes an activation."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import NodeProto
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.model.onnx.module import OnnxModel
from qwidget.model.onnx.opening import QUANTIZED, module_of
from qwidget.model.onnx.ops.table import op
from qwidget.model.onnx.reading import OnnxFile
from qwidget.model.onnx.steps import MARK
from qwidget.numerics.dtypes import DTYPES
from qwidget.numerics.grid import Grid
from qwidget.ops.decompositions import quantizer_marker
from qwidget.sites.given.onnx.coded import Coded, Mark, dtype_of
from qwidget.sites.given.onnx.kernels import KERNELS
from qwidget.sites.given.onnx.rewriting import DOMAIN, Rewriter, attributes, inputs

_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


class Lowered(NamedTuple):
    module: OnnxModel
    coded: dict[str, Coded]  # by the name of the module's parameter
    marks: dict[str, Mark]
    notes: list[str]


@op(f"{DOMAIN}.{MARK}")
def _marker(x: Tensor, *, mark: str) -> Tensor:
    marked: Tensor = quantizer_marker(x, mark)
    return marked


def lower(file: OnnxFile) -> Lowered:
    proto = onnx.ModelProto()
    proto.CopyFrom(file.proto)
    try:
        graph = _lower(proto.graph, None)
    except (ValueError, KeyError, IndexError, RuntimeError) as error:
        raise QwidgetError(f"The quantizers of {file.name} do not fit their tensors: {error}") from error
    model = ir.from_proto(proto)
    model.graph.sort()
    module = module_of(file._replace(proto=proto, model=model))
    module.program.notes = []  # the markers keep it from running in ONNX Runtime
    return Lowered(module, graph.coded, graph.marks, list(dict.fromkeys(graph.notes)))


def _lower(proto: onnx.GraphProto, outer: Rewriter | None) -> Rewriter:
    graph = Rewriter(proto, outer)
    for node in proto.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _lower(attribute.g, graph)
        if node.output[0] in graph.passing:
            graph.emit("Identity", [graph.passing[node.output[0]]], [node.output[0]])
        elif node.op_type in KERNELS:
            KERNELS[node.op_type](graph, node)
        elif not _rewrite(graph, node):
            if node.op_type.startswith(QUANTIZED):
                raise QwidgetError(f"qwidget cannot read the {node.op_type} node {node.name or node.output[0]!r}.")
            graph.nodes.append(NodeProto())
            graph.nodes[-1].CopyFrom(node)
    graph.needed.update(*(node.input for node in graph.nodes), (each.name for each in (*proto.input, *proto.output)))
    for index in reversed(range(len(proto.initializer))):  # codes and scales, which are most of the file
        if proto.initializer[index].name not in graph.needed:
            del proto.initializer[index]
    del proto.node[:], proto.value_info[:]
    proto.node.extend(graph.nodes)
    proto.initializer.extend(graph.added)
    return graph


def _rewrite(graph: Rewriter, node: NodeProto) -> bool:
    """Whether the node is part of a quantizer, and has been replaced."""
    (x, scale, zero), y = inputs(node, 3), node.output[0]
    if node.op_type == "QuantizeLinear":
        _quantize(graph, node)
    elif node.op_type == "DynamicQuantizeLinear":
        graph.mark(x, y, None)
    elif node.op_type == "DequantizeLinear":
        options = attributes(node)
        graph.emit(
            "Identity", [graph.dequantized(x, scale, zero, options.get("axis", 1), options.get("block_size", 0))], [y]
        )
    elif node.op_type == "Gather" and (parameters := _parameters_after(graph, y)) and graph.constant(x) is not None:
        graph.emit("Gather", [graph.dequantized(x, *parameters), node.input[1]], [y], node.name, **attributes(node))
    elif node.op_type == "Pad" and zero and (parameters := _parameters_after(graph, y)):
        operands = [x, scale, graph.dequantized(zero, *parameters), *node.input[3:]]
        graph.emit("Pad", operands, [y], node.name, **attributes(node))
    else:
        return _cast(graph, node) if node.op_type == "Cast" else node.op_type == "Add" and _second_bias(graph, node)
    return True


def _quantize(graph: Rewriter, node: NodeProto) -> None:
    (x, scale, zero), y, options = inputs(node, 3), node.output[0], attributes(node)
    stored = onnx.helper.tensor_dtype_to_np_dtype(options["output_dtype"]) if options.get("output_dtype") else None
    grid = graph.grid(y, scale, zero, options.get("axis", 1), stored)
    graph.mark(*_narrowed(graph, x, y, grid))


def _narrowed(graph: Rewriter, x: str, y: str, grid: Grid) -> tuple[str, str, Grid]:
    """ONNX has no type of 7 or 12 bits, say. It holds one as a wider type, with a `Clip` to its ends in front."""
    maker = graph.makers.get(x)
    if maker is not None and maker.op_type == "Sum" and len(maker.input) == 1:
        maker = graph.makers.get(maker.input[0])
    ends = [graph.constant(name) for name in maker.input[1:]] if maker and maker.op_type == "Clip" else []
    if maker is not None and len(ends) == 2 and grid.axis is None and grid.dtype.is_integer:
        for dtype in (each for each in DTYPES.values() if each.is_integer and each.bits < grid.dtype.bits):
            narrow = replace(grid, dtype=dtype, qmin=dtype.qmin, qmax=dtype.qmax)
            if all(
                a is not None and np.allclose(a, b, 1e-6, 0)
                for a, b in zip(ends, (narrow.low, narrow.high), strict=True)
            ):
                return maker.input[0], y, narrow
    return x, y, grid


def _parameters_after(graph: Rewriter, codes: str) -> tuple[str, str] | None:
    """The scale and zero point under which this tensor is read, if it holds codes."""
    for reader in graph.readers[codes]:
        if reader.op_type == "DequantizeLinear" or reader.op_type.startswith(("QLinear", "QGemm")):
            at = list(reader.input).index(codes)
            scale, zero = inputs(reader, at + 3)[at + 1 :]
            return scale, zero
    return None


def _second_bias(graph: Rewriter, node: NodeProto) -> bool:
    """A correction that is added to a product just before its bias is a part of that bias."""
    for x, bias in (node.input, reversed(node.input)):
        first = graph.makers.get(x)
        if first is not None and first.op_type == "Add" and len(graph.readers[x]) == 1:
            terms = [graph.constant(name) for name in (first.input[1], bias)]
            if terms[0] is not None and terms[1] is not None and terms[0].shape == terms[1].shape != ():
                graph.added.append(onnx.numpy_helper.from_array(terms[0] + terms[1], f"{x} summed"))
                graph.emit("Add", [first.input[0], f"{x} summed"], list(node.output), node.name)
                return True
    return False


def _cast(graph: Rewriter, node: NodeProto) -> bool:
    """A cast to float32 ends a 16-bit quantizer if it reads such a constant, or undoes a cast."""
    (x,), (y,), maker = node.input, node.output, graph.makers.get(node.input[0])
    if attributes(node)["to"] != onnx.TensorProto.FLOAT:
        return False
    if (held := graph.constant(x)) is not None and held.dtype.name in ("float16", "bfloat16"):
        graph.emit("Identity", [graph.weight(x, held, np.ones((), np.float32), np.zeros(()), 0)], [y])
    elif maker is not None and maker.op_type == "Cast" and (half := attributes(maker)["to"]) in _HALVES:
        dtype = dtype_of(onnx.helper.tensor_dtype_to_np_dtype(half), x)
        graph.mark(maker.input[0], y, Grid(dtype, dtype.qmin, dtype.qmax))
    else:
        return False
    return True
