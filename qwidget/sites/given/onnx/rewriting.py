"""What every rewrite of a quantized node needs: the graph's constants and wiring, and ways to add float nodes."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx
import torch
from onnx import NodeProto, helper, numpy_helper

from qwidget.errors import QwidgetError
from qwidget.model.onnx.steps import MARK
from qwidget.numerics.dtypes import DType
from qwidget.numerics.grid import Grid
from qwidget.sites.given.onnx.coded import Coded, Mark, dtype_of, spread

DOMAIN = "qwidget"


class Rewriter:
    """A tensor of codes keeps its name, and holds from then on the float values that the codes stand for."""

    def __init__(self, graph: onnx.GraphProto, outer: "Rewriter | None" = None) -> None:
        self.nodes: list[NodeProto] = []
        self.added: list[onnx.TensorProto] = []
        self.coded: dict[str, Coded] = outer.coded if outer else {}  # by the name of the float initializer
        self.marks: dict[str, Mark] = outer.marks if outer else {}
        self.notes: list[str] = outer.notes if outer else []
        self.needed: set[str] = outer.needed if outer else set()  # the tensors that the new nodes read
        self.passing: dict[str, str] = {}  # the nodes that now only hand on an input, by their output
        self.makers = {name: node for node in graph.node for name in node.output}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.readers[name].append(node)
        self._outer, self._initializers = outer, {tensor.name: tensor for tensor in graph.initializer}

    def constant(self, name: str) -> np.ndarray | None:
        maker = self.makers.get(name)
        if name in self._initializers:
            return numpy_helper.to_array(self._initializers[name])
        if maker is None:
            return self._outer.constant(name) if self._outer else None
        if maker.op_type == "Constant":
            value = helper.get_attribute_value(maker.attribute[0])
            return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
        return self.constant(maker.input[0]) if maker.op_type == "Identity" else None

    def parameter(self, name: str) -> np.ndarray:
        """A scale or a zero point, which is zero if it has no name."""
        if (found := self.constant(name) if name else np.zeros((), np.uint8)) is None:
            raise QwidgetError(f"The quantized model computes the scale or zero point {name!r}, and none is stored.")
        return found

    def emit(self, op_type: str, inputs: list[str], outputs: list[str], name: str = "", **attributes: Any) -> str:
        domain, _, op_type = op_type.rpartition(".")
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, domain=domain, **attributes))
        return outputs[0]

    def mark(self, x: str, y: str, grid: Grid | None) -> str:
        self.marks[y] = Mark(y, grid)
        return self.emit(f"{DOMAIN}.{MARK}", [x], [y], mark=y)

    def grid(self, y: str, scale: str, zero_point: str, axis: int = 1, stored: np.dtype | None = None) -> Grid:
        scales, zeros = self.parameter(scale).astype(np.float32), self.parameter(zero_point)
        dtype = dtype_of(stored or zeros.dtype, y)
        if scales.ndim > 1 and scales.size > 1:
            raise QwidgetError(
                f"{y} has a stored scale for each block of an activation, which qwidget cannot simulate."
            )
        shape = () if scales.size == 1 else (-1,)
        zeros = np.broadcast_to(zeros.astype(np.int64).reshape(-1), scales.size).reshape(shape).copy()
        return Grid(dtype, dtype.qmin, dtype.qmax, scales.reshape(shape), zeros, axis if shape else None)

    def dequantized(self, x: str, scale: str, zero_point: str, axis: int = 1, block_size: int = 0) -> str:
        """The name of the float tensor for these codes."""
        if (codes := self.constant(x)) is None:
            return x
        return self.weight(x, codes, self.parameter(scale), self.parameter(zero_point), axis, block_size)

    def weight(
        self,
        name: str,
        codes: np.ndarray,
        scale: np.ndarray,
        zero_point: np.ndarray,
        axis: int,
        block_size: int = 0,
        dtype: DType | None = None,
    ) -> str:
        """An int32 is a bias, which gets no site."""
        scales, zeros = (spread(each, codes.shape, axis, block_size) for each in (scale, zero_point))
        is_bias = codes.dtype == np.int32
        dtype = dtype or dtype_of(np.dtype(np.int16) if is_bias else codes.dtype, name)
        coded = Coded(name, dtype, torch.from_numpy(codes.astype(np.float32)), scales, zeros, block_size)
        new = f"{name} as float {len(self.added)}"
        self.added.append(numpy_helper.from_array(coded.values.numpy().astype(scale.dtype), new))
        if not is_bias:
            self.coded[new] = coded
        return new

    def bias(self, name: str, *scales: str) -> str:
        """An integer kernel's bias is in steps of its input's scale times its weight's."""
        codes = self.constant(name) if name else None
        if codes is None:
            return name
        x_scale, w_scale = map(self.parameter, scales)
        return self.weight(name, codes, x_scale * w_scale, np.zeros(()), -1)


def attributes(node: NodeProto, *left_out: str) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute if each.name not in left_out}


def inputs(node: NodeProto, count: int) -> list[str]:
    """With an empty name for each optional one that is left out."""
    return [*node.input, *[""] * count][:count]
