"""A quantizer as ONNX nodes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qwidget.export.layers import QuantizedLayer
from qwidget.export.onnx.lowered import Style
from qwidget.export.onnx.schemes import ISOLATED, is_narrow, storage, weight_storage
from qwidget.numerics.blocks import Blocks, from_rows
from qwidget.numerics.dtypes import DType
from qwidget.numerics.grid import Grid
from qwidget.numerics.quantizer import Encoded, Quantizer

_FLOAT = ir.DataType.FLOAT
_LARGEST = float(np.finfo(np.float32).max)


class Writer:
    """Collects in `nodes` what takes the place of one placeholder. Values are named after its site."""

    def __init__(self, graph: ir.Graph, name: str, taken: set[str | None], style: Style) -> None:
        self.nodes: list[ir.Node] = []
        self._graph, self._name, self._taken = graph, name, taken
        self._portable, self._style = style.portable, style

    def activation(self, x: ir.Value, quantizer: Quantizer, *, keep_non_finite: bool = False) -> ir.Value:
        """`x`, quantized and back."""
        assert x.dtype is not None
        if not quantizer.dtype.scaled:
            return self._cast(self._cast(x, storage(quantizer.dtype)), x.dtype)
        wide = self._cast(x, _FLOAT)
        if keep_non_finite:
            tests = [self.op(test, [wide], ir.DataType.BOOL) for test in ("IsInf", "IsNaN")]
            is_kept = self.op("Or", tests, ir.DataType.BOOL)
        if isinstance(quantizer, Grid):
            result = self._static(wide, quantizer)
        elif keep_non_finite:  # they must not set the range
            result = self._dynamic(self._where(is_kept, self.constant("zero", np.zeros(()), _FLOAT), wide))
        else:
            result = self._dynamic(wide)
        return self._cast(self._where(is_kept, wide, result) if keep_non_finite else result, x.dtype)

    def _static(self, x: ir.Value, grid: Grid) -> ir.Value:
        overflows = max(-grid.low.min(), grid.high.max()) > _LARGEST  # the grid of a mask ends just beyond float32
        if overflows and self._portable:
            reach = np.maximum(grid.zero_point - grid.qmin, grid.qmax - grid.zero_point)
            largest = np.nextafter(np.asarray(_LARGEST / reach, np.float32), np.float32(0))
            grid = dataclasses.replace(grid, scale=np.asarray(np.minimum(grid.scale, largest)))
        if is_narrow(grid):
            x = self._clamp(x, grid.low, grid.high, grid.axis)
            x = self.fence(x) if storage(grid.dtype) in ISOLATED else x
        shape = () if grid.axis is None else (-1,)
        zero_point = np.broadcast_to(grid.zero_point, grid.scale.shape)
        parameters = self._parameters(grid.scale.reshape(shape), zero_point.reshape(shape), storage(grid.dtype))
        axis = {} if grid.axis is None else {"axis": grid.axis}
        codes = self.op("QuantizeLinear", [x, *parameters], storage(grid.dtype), **axis)
        result = self.op("DequantizeLinear", [codes, *parameters], _FLOAT, **axis)
        if overflows and not self._portable:
            return self._clamp(result, np.array(-_LARGEST), np.array(_LARGEST), None)
        return result

    def _dynamic(self, x: ir.Value) -> ir.Value:
        byte, scalar = ir.DataType.UINT8, ir.Shape([])
        results = [
            ir.Value(name=self._fresh(role), shape=shape, type=ir.TensorType(dtype))
            for role, shape, dtype in (
                ("codes", x.shape, byte),
                ("scale", scalar, _FLOAT),
                ("zero_point", scalar, byte),
            )
        ]
        self.nodes.append(ir.node("DynamicQuantizeLinear", [x], outputs=results, name=self._fresh("range")))
        return self.op("DequantizeLinear", results, _FLOAT)

    def weight(self, layer: QuantizedLayer, dtype: ir.DataType, order: list[int]) -> ir.Value:
        """The weight, stored in its quantizer's own type, with its dimensions in this `order`."""
        quantizer = layer.quantizer
        if quantizer is None or not quantizer.dtype.scaled:
            stored = dtype if quantizer is None else storage(quantizer.dtype)

            def values() -> ir.Tensor:  # made as it is written, so that a large model is never copied whole
                weight = layer.weight if quantizer is None else quantizer(layer.weight)
                return _tensor(_array(weight.permute(order)), stored)

            lazy = ir.LazyTensor(values, stored, ir.Shape([layer.weight.shape[axis] for axis in order]))
            return self._cast(self._initializer("weight", lazy), dtype)
        if isinstance(quantizer, Blocks):
            return self._cast(self._blocks(layer.encode(), quantizer, tuple(layer.weight.shape), order), dtype)
        assert isinstance(quantizer, Grid)
        return self._cast(self._channels(layer.encode(), quantizer.dtype, quantizer.axis, order), dtype)

    def _channels(self, encoded: Encoded, dtype: DType, axis: int | None, order: list[int]) -> ir.Value:
        """From codes of the weight's shape, with one scale or one for each entry of `axis`."""
        shape = () if axis is None else (-1,)
        codes, scale, zero_point = encoded
        stored = Encoded(codes.permute(order), scale.reshape(shape), zero_point.expand(scale.shape).reshape(shape))
        return self._dequantize(stored, dtype, **({} if axis is None else {"axis": order.index(axis % len(order))}))

    def _blocks(self, encoded: Encoded, blocks: Blocks, shape: tuple[int, ...], order: list[int]) -> ir.Value:
        """From codes in rows. ONNX's blocks run along one axis, so those of a conv are reshaped afterwards."""
        inner = [axis % len(shape) for axis in (range(len(shape)) if blocks.axes is None else blocks.axes)]
        outer = [axis for axis in range(len(shape)) if axis not in inner]
        count = encoded.scale.shape[1]
        # A compiler may take int4 only in blocks, even where one block spans the row.
        is_block = self._portable and blocks.scheme.group_size is not None
        if count == 1 and len(outer) <= 1 and not is_block:
            whole = encoded._replace(codes=from_rows(encoded.codes, blocks.axes, shape))
            return self._channels(whole, blocks.dtype, outer[0] if outer else None, order)
        size = blocks.scheme.group_size if count > 1 or is_block else encoded.codes.shape[1]
        if len(inner) == 1:
            parts = (
                from_rows(rows, blocks.axes, (*shape[: inner[0]], rows.shape[1], *shape[inner[0] + 1 :])).permute(order)
                for rows in encoded
            )
            return self._dequantize(Encoded(*parts), blocks.dtype, axis=order.index(inner[0]), block_size=size)
        moved = [*outer, *inner]
        sizes = self.constant("shape", np.array([shape[axis] for axis in moved]), ir.DataType.INT64)
        result = self.op("Reshape", [self._dequantize(encoded, blocks.dtype, axis=1, block_size=size), sizes], _FLOAT)
        result.shape = ir.Shape([shape[axis] for axis in moved])
        if moved != order:
            result = self.op("Transpose", [result], _FLOAT, perm=[moved.index(axis) for axis in order])
            result.shape = ir.Shape([shape[axis] for axis in order])
        return result

    def _dequantize(self, encoded: Encoded, dtype: DType, **attributes: Any) -> ir.Value:
        codes, scale, zero_point = map(_array, encoded)
        stored = weight_storage(dtype, signed=self._style.signed_weights)
        if stored != storage(dtype):
            codes, zero_point = codes + 128, zero_point + 128
        inputs = [self.constant("codes", codes, stored), *self._parameters(scale, zero_point, stored)]
        return self.op("DequantizeLinear", inputs, _FLOAT, **attributes)

    def fence(self, x: ir.Value) -> ir.Value:
        """`x` unchanged, behind a node that no optimizer removes or fuses across."""
        return x if self._portable else self.op("Sum", [x], x.dtype or _FLOAT)

    def splice_after(self, x: ir.Value, step: Callable[["Writer", ir.Value], ir.Value]) -> ir.Value:
        """Put a step between a node's result and all of its readers."""
        readers, maker = list(x.uses()), x.producer()
        assert maker is not None
        result = step(self, x)
        self._graph.insert_after(maker, self.nodes)
        for reader, position in readers:
            reader.replace_input_with(position, result)
        return result

    def constant(self, role: str, array: np.ndarray, dtype: ir.DataType) -> ir.Value:
        return self._initializer(role, _tensor(array, dtype))

    def _initializer(self, role: str, tensor: ir.TensorProtocol) -> ir.Value:
        tensor.name = self._fresh(role)
        value = ir.Value(name=tensor.name, shape=tensor.shape, type=ir.TensorType(tensor.dtype), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def op(self, op_type: str, inputs: list[ir.Value], dtype: ir.DataType, **attributes: Any) -> ir.Value:
        """An elementwise node."""
        name = self._fresh(op_type)
        result = ir.Value(name=name, shape=inputs[0].shape, type=ir.TensorType(dtype))
        self.nodes.append(ir.node(op_type, inputs, attributes, outputs=[result], name=name))
        return result

    def _parameters(self, scale: np.ndarray, zero_point: np.ndarray, stored: ir.DataType) -> list[ir.Value]:
        return [
            self.constant("scale", scale, _FLOAT),
            self.constant("zero_point", zero_point.astype(np.float32), stored),
        ]

    def _where(self, condition: ir.Value, if_true: ir.Value, if_false: ir.Value) -> ir.Value:
        return self.op("Where", [condition, if_true, if_false], _FLOAT)

    def _clamp(self, x: ir.Value, low: np.ndarray, high: np.ndarray, axis: int | None) -> ir.Value:
        rank = len(x.shape or ())
        ends = [self.constant("end", _along(end, axis, rank), _FLOAT) for end in (low, high)]
        if axis is None:
            return self.op("Clip", [x, *ends], _FLOAT)
        return self.op("Min", [self.op("Max", [x, ends[0]], _FLOAT), ends[1]], _FLOAT)

    def _cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        return x if x.dtype == dtype else self.op("Cast", [x], dtype, to=int(dtype))

    def _fresh(self, role: str) -> str:
        name, number = f"{self._name}/{role}", 1
        while name in self._taken:
            number += 1
            name = f"{self._name}/{role}_{number}"
        self._taken.add(name)
        return name


def _tensor(array: np.ndarray, dtype: ir.DataType) -> ir.Tensor:
    return ir.Tensor(np.asarray(array).astype(dtype.numpy(), order="C"), dtype)


def _array(x: Tensor) -> np.ndarray:
    return x.detach().to("cpu", torch.float32).numpy()


def _along(array: np.ndarray, axis: int | None, rank: int) -> np.ndarray:
    if axis is None or array.size == 1:
        return array.reshape(())
    return array.reshape([-1 if each == axis % rank else 1 for each in range(rank)])
