"""A quantizer as ONNX nodes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qwidget.numerics.grid import Grid

_FLOAT = ir.DataType.FLOAT
_LARGEST = float(np.finfo(np.float32).max)
_STORAGE = {
    "qint4": ir.DataType.INT4,
    "qint8": ir.DataType.INT8,
    "quint8": ir.DataType.UINT8,
    "qint16": ir.DataType.INT16,
    "fp8": ir.DataType.FLOAT8E4M3FN,
    "fp16": ir.DataType.FLOAT16,
    "bf16": ir.DataType.BFLOAT16,
}


class Writer:
    """Collects in `nodes` what takes the place of one placeholder. Values are named after its site."""

    def __init__(self, graph: ir.Graph, name: str, taken: set[str | None]) -> None:
        self.nodes: list[ir.Node] = []
        self._graph, self._name, self._taken = graph, name, taken

    def activation(self, x: ir.Value, grid: Grid, *, keep_non_finite: bool = False) -> ir.Value:
        """`x` on the grid."""
        assert x.dtype is not None
        if not grid.dtype.scaled:
            return self._cast(self._cast(x, _STORAGE[grid.dtype.name]), x.dtype)
        wide = source = self._cast(x, _FLOAT)
        if (grid.qmin, grid.qmax) != (grid.dtype.qmin, grid.dtype.qmax):  # QuantizeLinear only knows its type's ends
            source = self._clamp(wide, grid.low, grid.high, grid.axis)
        parameters = self._parameters(grid, grid.axis)
        codes = self.op("QuantizeLinear", [source, *parameters], _STORAGE[grid.dtype.name], **_axis(grid.axis))
        result = self.op("DequantizeLinear", [codes, *parameters], _FLOAT, **_axis(grid.axis))
        if max(-grid.low.min(), grid.high.max()) > _LARGEST:  # the grid of a mask ends just beyond float32
            result = self._clamp(result, np.array(-_LARGEST), np.array(_LARGEST), None)
        if keep_non_finite:
            tests = [self.op(test, [wide], ir.DataType.BOOL) for test in ("IsInf", "IsNaN")]
            result = self.op("Where", [self.op("Or", tests, ir.DataType.BOOL), wide, result], _FLOAT)
        return self._cast(result, x.dtype)

    def weight(self, weight: Tensor, grid: Grid | None, dtype: ir.DataType, order: list[int]) -> ir.Value:
        """The weight, stored in the grid's own type, with its dimensions in this `order`."""
        values = weight.detach().cpu().to(torch.promote_types(weight.dtype, torch.float32))
        if grid is None:
            return self.constant("weight", values.permute(order).numpy(), dtype)
        storage = _STORAGE[grid.dtype.name]
        if not grid.dtype.scaled:
            return self._cast(self.constant("weight", values.permute(order).numpy(), storage), dtype)
        # The simulation's own values go back to codes, so that no tie is rounded another way.
        scale, zero_point = (torch.tensor(_along(x, grid.axis, values.dim())) for x in (grid.scale, grid.zero_point))
        codes = grid(values).float() / scale
        codes = (codes.round_() + zero_point if grid.dtype.is_integer else codes).clamp_(grid.qmin, grid.qmax)
        axis = None if grid.axis is None else order.index(grid.axis % len(order))
        stored = self.constant("codes", codes.permute(order).numpy(), storage)
        return self._cast(
            self.op("DequantizeLinear", [stored, *self._parameters(grid, axis)], _FLOAT, **_axis(axis)), dtype
        )

    def fence(self, x: ir.Value) -> ir.Value:
        """`x` unchanged, behind a node that no optimizer removes or fuses across."""
        return self.op("Sum", [x], x.dtype or _FLOAT)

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
        tensor = ir.Tensor(np.asarray(array).astype(dtype.numpy(), order="C"), dtype, name=self._fresh(role))
        value = ir.Value(name=tensor.name, shape=tensor.shape, type=ir.TensorType(dtype), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def op(self, op_type: str, inputs: list[ir.Value], dtype: ir.DataType, **attributes: Any) -> ir.Value:
        """An elementwise node."""
        name = self._fresh(op_type)
        result = ir.Value(name=name, shape=inputs[0].shape, type=ir.TensorType(dtype))
        self.nodes.append(ir.node(op_type, inputs, attributes, outputs=[result], name=name))
        return result

    def _parameters(self, grid: Grid, axis: int | None) -> list[ir.Value]:
        shape = () if axis is None else (-1,)
        zero_point = np.broadcast_to(grid.zero_point, grid.scale.shape).astype(np.float32)
        return [
            self.constant("scale", grid.scale.reshape(shape), _FLOAT),
            self.constant("zero_point", zero_point.reshape(shape), _STORAGE[grid.dtype.name]),
        ]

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


def _axis(axis: int | None) -> dict[str, int]:
    return {} if axis is None else {"axis": axis}


def _along(array: np.ndarray, axis: int | None, rank: int) -> np.ndarray:
    if axis is None or array.size == 1:
        return array.reshape(())
    return array.reshape([-1 if each == axis % rank else 1 for each in range(rank)])
