"""Rewrites that change no value, and give a QDQ graph the patterns that ONNX Runtime turns into integer kernels."""

import numpy as np
import onnx_ir as ir

from qwidget.export.onnx.qdq import Writer
from qwidget.export.onnx.schemes import BYTES

RUNTIME_DOMAIN = "com.microsoft"
_BLOCK_SIZES = (16, 32, 64, 128, 256)  # those that MatMulNBits has kernels for


def keep_bias_apart(product: ir.Node, writer: Writer) -> None:
    """At fixed sizes ONNX Runtime joins a product and its bias in a Gemm between reshapes.

    That runs in float unless a quantizer follows, and with signed codes the runtime then rejects its own nodes.
    It only takes a bias with one axis.
    """
    left, readers = product.inputs[0], product.outputs[0].consumers()
    if left is None or left.shape is None or not left.shape.is_static() or len(left.shape) < 3:
        return
    if [reader.op_type for reader in readers] == ["Add"]:
        for position, bias in enumerate(readers[0].inputs):
            if bias and bias.const_value is not None and len(bias.const_value.shape) == 1:
                spread = bias.const_value.numpy().reshape(*[1] * (len(left.shape) - 1), -1)
                readers[0].replace_input_with(position, writer.constant("bias", spread, bias.const_value.dtype))


def split_gemm(gemm: ir.Node, writer: Writer) -> None:
    """A Gemm with a float bias gets an integer kernel only before a quantizer. A MatMul always does."""
    left, right, bias = (*gemm.inputs, None)[:3]
    options = {name: each.value for name, each in gemm.attributes.items()}
    is_plain = (options.get("alpha", 1), options.get("beta", 1), options.get("transA", 0)) == (1, 1, 0)
    source, weights = _dequantizer(left), _dequantizer(right)
    if bias is None or not is_plain or source is None or weights is None or _is_quantized_next(gemm):
        return
    if options.get("transB"):
        codes = weights.inputs[0]
        if codes is None or codes.const_value is None or len(weights.outputs[0].uses()) > 1:
            return
        stored = writer.constant("codes", codes.const_value.numpy().T, codes.const_value.dtype)
        weights.replace_input_with(0, stored)
        weights.outputs[0].shape = stored.shape
        if "axis" in weights.attributes:
            weights.attributes["axis"] = ir.AttrInt64("axis", 1 - weights.attributes["axis"].as_int())
    product = writer.op("MatMul", [source.outputs[0], weights.outputs[0]], ir.DataType.FLOAT)
    product.shape = gemm.outputs[0].shape
    matmul = writer.nodes.pop()
    gemm.prepend(matmul)
    # An Add after a MatMul would be joined with it again.
    _become(gemm, "Add" if multiply_codes(matmul, writer) else "Sum", [product, bias])


def multiply_codes(matmul: ir.Node, writer: Writer) -> bool:
    """After a dynamic range, write the product as MatMulInteger: only then does its kernel take the bias in too."""
    source, weights = (_dequantizer(factor) for factor in matmul.inputs)
    if source is None or weights is None:
        return False
    (left, left_scale, left_zero), (right, right_scale, right_zero) = (
        [each for each in node.inputs if each is not None] for node in (source, weights)
    )
    is_dynamic = (maker := left.producer()) is not None and maker.op_type == "DynamicQuantizeLinear"
    is_by_column = "axis" not in weights.attributes or weights.attributes["axis"].as_int() == 1
    if not is_dynamic or right.const_value is None or len(right.const_value.shape) != 2 or not is_by_column:
        return False
    if right.dtype == ir.DataType.INT8 and np.abs(right.const_value.numpy(), dtype=np.int16).max(initial=0) > 64:
        return False  # without VNNI it would saturate even with the optimizer off
    sums = writer.op("MatMulInteger", [left, right, left_zero, right_zero], ir.DataType.INT32)
    sums.shape = matmul.outputs[0].shape
    scale = writer.op("Mul", [left_scale, right_scale], ir.DataType.FLOAT)
    scale.shape = right_scale.shape
    wide = writer.op("Cast", [sums], ir.DataType.FLOAT, to=int(ir.DataType.FLOAT))
    matmul.prepend(writer.nodes)
    _become(matmul, "Mul", [wide, scale])
    return True


def multiply_blocks(matmul: ir.Node, writer: Writer) -> bool:
    """Write a product with a fenced weight as ONNX Runtime's MatMulNBits, which then keeps its input in float."""
    x, fenced = matmul.inputs
    fence = fenced.producer() if fenced else None
    weights = fence.inputs[0].producer() if fence and fence.op_type == "Sum" and fence.inputs[0] else None
    if x is None or weights is None or weights.op_type != "DequantizeLinear" or not weights.inputs[0]:
        return False
    if (codes := weights.inputs[0].const_value) is None or len(codes.shape) != 2 or not codes.dtype.is_integer():
        return False
    (inputs, outputs), bits = codes.shape.numpy(), codes.dtype.bitwidth
    block_size = weights.attributes.get_int("block_size")
    size = block_size or min(max(1 << (inputs - 1).bit_length(), 16), 128)  # a channel's scale serves all its blocks
    if weights.attributes.get_int("axis", 1) != (0 if block_size else 1) or size not in _BLOCK_SIZES or bits > 8:
        return False
    scale, zero_point = (
        np.broadcast_to(each.const_value.numpy(), (-(-inputs // size), outputs))
        for each in weights.inputs[1:]
        if each and each.const_value
    )

    def packed(values: np.ndarray, multiple: int) -> np.ndarray:
        """Unsigned, with a row for each output, and with two codes of 4 bits in a byte."""
        rows = values.astype(np.int16).T + (codes.dtype.is_signed() << bits - 1)
        rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % multiple)))
        return rows if bits == 8 else rows[:, ::2] | rows[:, 1::2] << 4

    stored = [
        writer.constant("codes", packed(codes.numpy(), size).reshape(outputs, -1, size * bits // 8), ir.DataType.UINT8),
        writer.constant("scale", scale.T, ir.DataType.FLOAT),
        writer.constant("zero_point", packed(zero_point, 8 // bits), ir.DataType.UINT8),
    ]
    _become(matmul, "MatMulNBits", [x, *stored])
    matmul.domain, matmul.version = RUNTIME_DOMAIN, None
    for name, value in {"K": inputs, "N": outputs, "bits": bits, "block_size": size}.items():
        matmul.attributes[name] = ir.AttrInt64(name, value)
    return True


def look_up_codes(gather: ir.Node, writer: Writer) -> None:
    """Look up a table's codes and dequantize only those, where the graph would dequantize all of it in every run."""
    table, ids = gather.inputs
    weights = _dequantizer(table)
    if weights is None or ids is None or gather.attributes.get_int("axis", 0) != 0:
        return
    codes, scale, zero_point = (each for each in weights.inputs if each is not None)
    if codes.const_value is None or codes.dtype is None or "axis" in weights.attributes:
        return
    rows = writer.op("Gather", [codes, ids], codes.dtype)
    rows.shape, name = gather.outputs[0].shape, gather.name
    gather.name, writer.nodes[0].name = writer.nodes[0].name, name
    gather.prepend(writer.nodes)
    _become(gather, "DequantizeLinear", [rows, scale, zero_point])


def quantize_number(node: ir.Node, writer: Writer) -> None:
    """A sum or product of codes and one number has an integer kernel if the number is a code too: one step, exactly."""
    for position, (number, other) in enumerate((node.inputs, node.inputs[::-1])):
        constant = None if number is None else ir.convenience.get_const_tensor(number)
        source = _dequantizer(other)
        if constant is None or constant.size != 1 or source is None or not _is_quantized_next(node):
            continue
        value, kind = constant.numpy(), source.inputs[0].dtype  # type: ignore[union-attr]
        if kind is not None and constant.dtype == ir.DataType.FLOAT and 1e-30 < abs(value.item()) < 1e30:
            parts = [
                writer.constant("codes", value > 0, kind),
                writer.constant("scale", abs(value).reshape(()), constant.dtype),
            ]
            parts.append(writer.constant("zero_point", (value < 0).reshape(()), kind))
            node.replace_input_with(position, writer.op("DequantizeLinear", parts, constant.dtype))
            node.prepend(writer.nodes)


def pool_globally(mean: ir.Node) -> None:
    """The exporter writes a global average pool as a ReduceMean, which has no integer kernel."""
    x, axes = (*mean.inputs, None)[:2]
    if x is None or x.shape is None or len(x.shape) < 3 or axes is None or axes.const_value is None:
        return
    is_spatial = sorted(np.ravel(axes.const_value.numpy()) % len(x.shape)) == list(range(2, len(x.shape)))
    keeps_axes = "keepdims" not in mean.attributes or mean.attributes["keepdims"].as_int()
    if is_spatial and keeps_axes and _dequantizer(x) and _is_quantized_next(mean):
        _become(mean, "GlobalAveragePool", [x])


def _become(node: ir.Node, op_type: str, inputs: list[ir.Value]) -> None:
    node.op_type = op_type
    node.attributes.clear()
    node.resize_inputs(len(inputs))
    for position, value in enumerate(inputs):
        node.replace_input_with(position, value)


def _dequantizer(x: ir.Value | None) -> ir.Node | None:
    """The node that makes `x` from 8-bit codes, without groups."""
    node = None if x is None else x.producer()
    if node is None or node.op_type != "DequantizeLinear" or "block_size" in node.attributes:
        return None
    return node if node.inputs[0] and node.inputs[0].dtype in BYTES else None


def _is_quantized_next(node: ir.Node) -> bool:
    readers = node.outputs[0].consumers()
    if len(readers) == 1 and readers[0].op_type in ("Relu", "Clip"):
        return _is_quantized_next(readers[0])
    return [reader.op_type for reader in readers] == ["QuantizeLinear"]
