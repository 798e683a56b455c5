"""A quantizer as ONNX nodes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qwidget.export.layers import QuantizedLayer
from qwidget.export.onnx.schemes import ISOLATED, is_narrow, storage, weight_storage
from qwidget.numerics.blocks import Axes, Blocks, from_rows
from qwidget.numerics.grid import Grid
from qwidget.numerics.quantizer import Encoded, Quantizer
from qwidget.numerics.stored import Stored

_FLOAT = ir.DataType.FLOAT
_LARGEST = float(np.finfo(np.float32).max)


class Writer:
    """Collects in `nodes` what takes the place of one placeholder. Values are named after its site."""

    def __init__(self, graph: ir.Graph, name: str, taken: set[str | None], *, portable: bool) -> None:
        self.nodes: list[ir.Node] = []
        self._graph, self._name, self._taken, self._portable = graph, name, taken, portable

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

    def weight(self, layer: QuantizedLayer, dtype: ir.DataType, order: list[int], signed: bool) -> ir.Value:
        """The weight, stored in its quantizer's own type, with its dimensions in this `order`."""
        quantizer = layer.quantizer
        if quantizer is None or not quantizer.dtype.scaled:
            stored = dtype if quantizer is None else storage(quantizer.dtype)

            def values() -> ir.Tensor:  # made as it is written, so that a large model is never copied whole
                weight = layer.weight if quantizer is None else quantizer(layer.weight)
                return _tensor(_array(weight.permute(order)), stored)

            lazy = ir.LazyTensor(values, stored, ir.Shape([layer.weight.shape[axis] for axis in order]))
            return self._cast(self._initializer("weight", lazy), dtype)
        codes, scale, zero_point = layer.encode()
        kind = weight_storage(quantizer.dtype, signed=signed)
        shift = 0 if kind == storage(quantizer.dtype) else 128
        encoded, shape = Encoded(codes + shift, scale, zero_point + shift), tuple(layer.weight.shape)
        if isinstance(quantizer, Grid):
            return self._cast(self._channels(encoded, kind, quantizer.axis, order), dtype)
        assert isinstance(quantizer, Blocks | Stored)
        if isinstance(quantizer, Blocks):
            return self._cast(
                self._blocks(encoded, kind, quantizer.axes, quantizer.scheme.group_size, shape, order), dtype
            )
        if scale.numel() == 1:
            whole = encoded._replace(codes=from_rows(encoded.codes, quantizer.axes, shape))
            return self._cast(self._channels(whole, kind, None, order), dtype)
        tile = quantizer.tile_rows if len(scale) > 1 else len(codes)
        by_row = Encoded(encoded.codes, *(each.repeat_interleave(tile, 0)[: len(codes)] for each in encoded[1:]))
        return self._cast(self._blocks(by_row, kind, quantizer.axes, quantizer.group_size, shape, order), dtype)

    def _channels(self, encoded: Encoded, kind: ir.DataType, axis: int | None, order: list[int]) -> ir.Value:
        """From codes of the weight's shape, with one scale or one for each entry of `axis`."""
        shape = () if axis is None else (-1,)
        codes, scale, zero_point = encoded
        stored = Encoded(codes.permute(order), scale.reshape(shape), zero_point.expand(scale.shape).reshape(shape))
        return self._dequantize(stored, kind, **({} if axis is None else {"axis": order.index(axis % len(order))}))

    def _blocks(
        self,
        encoded: Encoded,
        kind: ir.DataType,
        axes: Axes | None,
        group_size: int | None,
        shape: tuple[int, ...],
        order: list[int],
    ) -> ir.Value:
        """From codes in rows. ONNX's blocks run along one axis, so those of a conv are reshaped afterwards."""
        inner = [axis % len(shape) for axis in (range(len(shape)) if axes is None else axes)]
        outer = [axis for axis in range(len(shape)) if axis not in inner]
        # A compiler may take int4 only in blocks, even where one block spans the row.
        has_blocks = encoded.scale.shape[1] > 1 or (self._portable and group_size is not None)
        if len(outer) <= 1 and not has_blocks:
            whole = encoded._replace(codes=from_rows(encoded.codes, axes, shape))
            return self._channels(whole, kind, outer[0] if outer else None, order)
        size = group_size if has_blocks else encoded.codes.shape[1]
        if len(inner) == 1:
            parts = (
                from_rows(rows, axes, (*shape[: inner[0]], rows.shape[1], *shape[inner[0] + 1 :])).permute(order)
                for rows in encoded
            )
            return self._dequantize(Encoded(*parts), kind, axis=order.index(inner[0]), block_size=size)
        moved = [*outer, *inner]
        sizes = self.constant("shape", np.array([shape[axis] for axis in moved]), ir.DataType.INT64)
        result = self.op("Reshape", [self._dequantize(encoded, kind, axis=1, block_size=size), sizes], _FLOAT)
        result.shape = ir.Shape([shape[axis] for axis in moved])
        if moved != order:
            result = self.op("Transpose", [result], _FLOAT, perm=[moved.index(axis) for axis in order])
            result.shape = ir.Shape([shape[axis] for axis in order])
        return result

    def _dequantize(self, encoded: Encoded, kind: ir.DataType, **attributes: Any) -> ir.Value:
        codes, scale, zero_point = map(_array, encoded)
        inputs = [self.constant("codes", codes, kind), *self._parameters(scale, zero_point, kind)]
        return self.op("DequantizeLinear", inputs, _FLOAT, **attributes)

    def fence(self, x: ir.Value) -> ir.Value:
        """`x` unchanged, behind a node that no optimizer removes or fuses across."""
        return x if self._portable else self.op("Sum", [x], x.dtype or _FLOAT)

    def splice_after(self, x: ir.Value, step: Callable[["Writer", ir.Value], ir.Value]) -> ir.Value:
        """Put a step between a node's result and all of its readers."""
        readers, maker = list(x.uses()), x.producer()
        assert maker is not None
        result = step(self, x)
        maker.append(self.nodes)
        for reader, position in readers:
            reader.replace_input_with(position, result)
        return result

    def constant(self, role: str, array: np.ndarray, dtype: ir.DataType) -> ir.Value:
        return self._initializer(role, _tensor(array, dtype))

    def _initializer(self, role: str, tensor: ir.Tensor | ir.LazyTensor) -> ir.Value:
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
