"""Nodes that compute on integers, each written as the float op that it stands for, with its quantizers around it."""

from collections.abc import Callable

import numpy as np
from onnx import NodeProto

from qwidget.errors import QwidgetError
from qwidget.numerics.dtypes import DTYPES
from qwidget.sites.given.onnx.coded import unpacked
from qwidget.sites.given.onnx.rewriting import Rewriter, attributes, inputs


def _requantized(
    graph: Rewriter, node: NodeProto, op_type: str, operands: list[str], scale: str, zero: str, **more: float
) -> None:
    y, options = node.output[0], attributes(node, "channels_last", "opset") | more
    graph.emit(op_type, operands, [f"{y} unrounded" if scale else y], node.name, **options)
    if scale:
        graph.mark(f"{y} unrounded", y, graph.grid(y, scale, zero))


def _conv(graph: Rewriter, node: NodeProto) -> None:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = inputs(node, 9)
    operands = [graph.dequantized(x, x_scale, x_zero), graph.dequantized(w, w_scale, w_zero, 0)]
    _requantized(graph, node, "Conv", [*operands, graph.bias(bias, x_scale, w_scale)], scale, zero)


def _gemm(graph: Rewriter, node: NodeProto) -> None:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = inputs(node, 9)
    options = attributes(node)
    operands = [
        graph.dequantized(a, a_scale, a_zero),
        graph.dequantized(b, b_scale, b_zero, 1 - options.get("transB", 0)),
    ]
    operands.append(graph.bias(bias, a_scale, b_scale))
    _requantized(graph, node, "Gemm", operands, scale, zero, beta=options.get("alpha", 1.0))  # it scales the bias too


def _triples(graph: Rewriter, names: list[str]) -> list[str]:
    return [graph.dequantized(names[at], names[at + 1], names[at + 2], -1) for at in range(0, len(names), 3)]


def _plain(count: int) -> Callable[[Rewriter, NodeProto], None]:
    """For an op that takes codes, a scale and a zero point for each of `count` inputs, and then the result's."""

    def rewrite(graph: Rewriter, node: NodeProto) -> None:
        *names, scale, zero = inputs(node, 3 * count + 2)
        _requantized(graph, node, node.op_type.removeprefix("QLinear"), _triples(graph, names), scale, zero)

    return rewrite


def _concat(graph: Rewriter, node: NodeProto) -> None:
    scale, zero, *names = node.input
    _requantized(graph, node, "Concat", _triples(graph, names), scale, zero)


def _where(graph: Rewriter, node: NodeProto) -> None:
    condition, *names, scale, zero = inputs(node, 9)
    _requantized(graph, node, "Where", [condition, *_triples(graph, names)], scale, zero)


def _integer_product(graph: Rewriter, node: NodeProto) -> None:
    """Its int32 result is cast to float, and multiplied by the product of the two scales."""
    a, b, a_zero, b_zero = inputs(node, 4)
    casts = graph.readers[node.output[0]]
    scalings = graph.readers[casts[0].output[0]] if [each.op_type for each in casts] == ["Cast"] else []
    others = [name for each in scalings if each.op_type == "Mul" for name in each.input if name != casts[0].output[0]]
    product = graph.makers.get(others[0]) if len(others) == len(scalings) == 1 else None
    if product is None or product.op_type != "Mul":
        raise QwidgetError(f"The scales of {node.name or node.output[0]!r} ({node.op_type}) cannot be found after it.")
    a_scale, b_scale = product.input
    if graph.constant(b_scale if graph.constant(a) is None else a_scale) is None:  # the weight's scale is stored
        a_scale, b_scale = b_scale, a_scale
    is_conv = node.op_type == "ConvInteger"
    operands = [graph.dequantized(a, a_scale, a_zero, -2), graph.dequantized(b, b_scale, b_zero, 0 if is_conv else -1)]
    graph.emit("Conv" if is_conv else "MatMul", operands, list(node.output), node.name, **attributes(node))
    graph.passing |= {casts[0].output[0]: node.output[0], scalings[0].output[0]: casts[0].output[0]}


def _biased_product(graph: Rewriter, node: NodeProto, a: str, b: str, bias: str) -> None:
    y = node.output[0]
    graph.emit("MatMul", [a, b], [f"{y} unbiased" if bias else y], node.name)
    if bias:
        graph.emit("Add", [f"{y} unbiased", bias], [y])


def _dynamic_matmul(graph: Rewriter, node: NodeProto) -> None:
    a, b, scale, zero, bias = inputs(node, 5)
    a = graph.mark(a, f"{node.output[0]} input", None)
    _biased_product(graph, node, a, graph.dequantized(b, scale, zero, -1), bias)


def _matmul_to_float(graph: Rewriter, node: NodeProto) -> None:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = inputs(node, 7)
    a, b = _triples(graph, [a, a_scale, a_zero, b, b_scale, b_zero])
    _biased_product(graph, node, a, b, bias)


def _attention(graph: Rewriter, node: NodeProto) -> None:
    x, w, bias, _, scale, mask, _, zero, past = inputs(node, 9)
    operands = [x, graph.dequantized(w, scale, zero, -1), bias, mask, past]
    graph.emit("com.microsoft.Attention", operands, list(node.output), node.name, **attributes(node))


def _embedding(graph: Rewriter, node: NodeProto) -> None:
    names = inputs(node, 18)
    tables = [name and graph.dequantized(name, names[8 + at], names[13 + at]) for at, name in enumerate(names[2:7])]
    operands = [*names[:2], *tables, names[7]]
    graph.emit("com.microsoft.EmbedLayerNormalization", operands, list(node.output), node.name, **attributes(node))


def _lstm(graph: Rewriter, node: NodeProto) -> None:
    """Its weights are stored transposed, with a scale for each direction and perhaps for each row."""
    x, w, r, *rest, w_scale, w_zero, r_scale, r_zero = inputs(node, 12)
    weights = []
    for name, *parameters in ((w, w_scale, w_zero), (r, r_scale, r_zero)):
        codes = graph.parameter(name).transpose(0, 2, 1)
        scale, zero = (graph.parameter(each).reshape(len(codes), -1, 1) for each in parameters)
        weights.append(graph.weight(name, codes, scale, zero, 0))
    x = graph.mark(x, f"{node.output[0]} input", None)
    graph.emit("LSTM", [x, *weights, *rest], list(node.output), node.name, **attributes(node))
    graph.notes.append("A quantized LSTM also rounds its hidden state at each step, which is not simulated.")


def _blocks(
    graph: Rewriter, name: str, codes: np.ndarray, scale: np.ndarray, zero: str, axis: int, size: int, bits: int
) -> str:
    """Unsigned codes lie around the middle of their range, unless they have zero points, which may be packed too."""
    zeros = graph.constant(zero) if zero else None
    if zeros is None:
        middle = 1 << bits - 1 if codes.dtype == np.uint8 else 0
        dtype = DTYPES[f"{'quint' if codes.dtype.name == 'uint4' else 'qint'}{bits}"]
        return graph.weight(name, codes.astype(np.int16) - middle, scale, np.zeros(()), axis, size, dtype)
    if zeros.dtype == np.uint8:
        zeros = unpacked(zeros.reshape(*scale.shape[:-1], -1), bits)[..., : scale.shape[-1]]
    dtype = DTYPES[f"{'qint' if codes.dtype.name.startswith('int') else 'quint'}{bits}"]
    return graph.weight(name, codes, scale, zeros.reshape(scale.shape), axis, size, dtype)


def _matmul_n_bits(graph: Rewriter, node: NodeProto) -> None:
    a, b, scale, zero, groups, bias = inputs(node, 6)
    options = attributes(node)
    rows, bits, size = options["N"], options.get("bits", 4), options["block_size"]
    if groups and not np.array_equal(graph.parameter(groups), np.arange(options["K"]) // size):
        raise QwidgetError(f"{node.name!r} (MatMulNBits) reorders its groups with g_idx, which qwidget cannot read.")
    codes = unpacked(graph.parameter(b).reshape(rows, -1), bits)[:, : options["K"]]
    weight = _blocks(graph, b, codes, graph.parameter(scale).reshape(rows, -1), zero, 1, size, bits)
    _biased_product(graph, node, a, graph.emit("Transpose", [weight], [f"{weight} transposed"]), bias)


def _block_lookup(graph: Rewriter, node: NodeProto) -> None:
    data, indices, scale, zero = inputs(node, 4)
    options, codes = attributes(node), graph.parameter(data)
    bits, axis, size = options.get("bits", 4), options.get("quantize_axis", 1), options.get("block_size", 128)
    codes = unpacked(codes, bits) if codes.dtype == np.uint8 else codes
    table = _blocks(graph, data, codes, graph.parameter(scale), zero, axis, size, bits)
    graph.emit("Gather", [table, indices], list(node.output), node.name, axis=options.get("gather_axis", 0))


KERNELS: dict[str, Callable[[Rewriter, NodeProto], None]] = {
    **{f"QLinear{name}": _plain(2) for name in ("MatMul", "Add", "Mul")},
    **{f"QLinear{name}": _plain(1) for name in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")},
    "QLinearConv": _conv,
    "QGemm": _gemm,
    "QLinearConcat": _concat,
    "QLinearWhere": _where,
    "MatMulInteger": _integer_product,
    "ConvInteger": _integer_product,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": _matmul_to_float,
    "QAttention": _attention,
    "QEmbedLayerNormalization": _embedding,
    "DynamicQuantizeLSTM": _lstm,
    "MatMulNBits": _matmul_n_bits,
    "GatherBlockQuantized": _block_lookup,
}
