"""A conv or linear layer as matrices, and why a layer may not take a repair."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qwidget.model.experts import STACKED_EXPERT
from qwidget.numerics.blocks import to_rows
from qwidget.numerics.borrowed import Borrowed
from qwidget.numerics.transforms import Transform, transformed
from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.sites.layout import Layout, Site
from qwidget.tape.graph import Graph
from qwidget.tape.tape import Node, Port, Tape


class Unfit(Exception):
    """The message says what keeps a repair from a layer."""


@dataclass(frozen=True)
class Geometry:
    """Which patches of its input a layer multiplies. A linear layer has no kernel."""

    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()  # as `F.pad` takes it
    dilation: tuple[int, ...] = ()
    groups: int = 1

    @property
    def channel_axis(self) -> int:
        return -len(self.kernel) - 1

    def patches(self, x: Tensor) -> Tensor:
        """`[group, position, input]`, with the inputs in the order of the weight's."""
        if not self.kernel:
            return x.reshape(1, -1, x.shape[-1])
        rank = len(self.kernel)
        x = F.pad(x.reshape(-1, *x.shape[self.channel_axis :]), self.padding)
        for axis, (size, stride, dilation) in enumerate(zip(self.kernel, self.stride, self.dilation, strict=True), 2):
            x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        inputs = x.shape[1] // self.groups * math.prod(self.kernel)
        return x.movedim(1, rank + 1).reshape(-1, self.groups, inputs).transpose(0, 1)


@dataclass(frozen=True, eq=False)
class MatrixLayer:
    site: Site
    input: int  # the operand that it multiplies
    geometry: Geometry

    @property
    def input_port(self) -> Port:
        return self.site.port._replace(position=self.input)

    def matrices(self, weight: Tensor) -> Tensor:
        """`[group, output, input]`"""
        return to_rows(weight, self.site.block_axes).unflatten(0, (self.geometry.groups, -1))

    def along_inputs(self, channels: Tensor) -> Tensor:
        """A value for each channel of the input, in a shape that broadcasts against the weight."""
        geometry, shape = self.geometry, self.site.shape
        if not geometry.kernel:
            return channels if self.site.axis == 0 else channels[:, None]
        by_group = channels.view(geometry.groups, -1, *[1] * len(geometry.kernel))
        return by_group if geometry.groups == 1 else by_group.repeat_interleave(shape[0] // geometry.groups, 0)

    def input_factors(self, transforms: Sequence[Transform], device: torch.device) -> Tensor | None:
        """`[group, input]`: what these transforms of the layer's input, which scale each channel, multiply by."""
        if not transforms:
            return None
        geometry, taps = self.geometry, math.prod(self.geometry.kernel)
        shape = geometry.groups * self.site.width // taps, *[1] * len(geometry.kernel)
        factors = transformed(torch.ones(shape, dtype=torch.float32, device=device), transforms)
        return factors.flatten().repeat_interleave(taps).view(geometry.groups, -1)


def matrix_layer(graph: Graph, layout: Layout, site: Site) -> MatrixLayer:
    tape, node = graph.find(site.port.key)
    op_type = node.call.op_type
    if op_type in kinds.TRANSPOSED_CONVOLUTIONS:
        raise Unfit("a transposed conv spreads each input over several outputs, so its inputs form no patches")
    is_conv = op_type in kinds.CONVOLUTIONS
    if not site.is_weight or not (is_conv or op_type in kinds.LINEAR_LAYERS):
        raise Unfit("only the weight of a conv or linear layer can be repaired")
    if isinstance(site.own_quantizer, Borrowed):
        raise Unfit("the model's own quantizer rounds it")
    source, weight = kinds.factors(op_type, len(node.inputs))
    if not is_conv and (len(site.shape) != 2 or weight != site.port.position or site.axis != (op_type != kinds.LINEAR)):
        raise Unfit("its weight is not one matrix on the right of its input")
    if twins := [twin.name for twin in layout.tied[site] if twin is not site]:
        raise Unfit(f"its weight is also used by {twins[0]}, which has other inputs")
    if node.inputs[source] not in tape.activations or not math.prod(site.shape):
        raise Unfit("it has no input to fit on")
    return MatrixLayer(site, source, _geometry(node, site.shape[2:]) if is_conv else Geometry())


def _geometry(node: Node, kernel: tuple[int, ...]) -> Geometry:
    def each_axis(position: int, name: str, default: int) -> Any:
        value = node.call.argument(position, name, default)
        values = (value,) if isinstance(value, int) else value
        return value if isinstance(value, str) else tuple(values) * (len(kernel) // len(values))

    stride, padding, dilation = each_axis(3, "stride", 1), each_axis(4, "padding", 0), each_axis(5, "dilation", 1)
    if isinstance(padding, str):
        totals = [(size - 1) * step * (padding == "same") for size, step in zip(kernel, dilation, strict=True)]
    else:
        totals = [2 * each for each in padding]
    sides = tuple(side for total in reversed(totals) for side in (total // 2, total - total // 2))
    return Geometry(kernel, stride, sides, dilation, node.call.argument(6, "groups", 1))


def check_bias(graph: Graph, layer: MatrixLayer) -> None:
    """Refuse a layer whose bias cannot take a correction without one more op, or without changing another layer."""
    site = layer.site
    tape, node = graph.find(site.port.key)
    position = kinds.bias_position(node.call.op_type)
    if site.folds is not None or (layer.geometry.kernel and len(node.inputs) < 3):
        return  # a conv's kernel adds a bias anyway
    readers = [tape.nodes[at].call.op_type for at in tape.readers[node.outputs[0]] if at >= 0]
    if node.scope.node and len(node.inputs) == position and readers == [kinds.ADD] and site.op.grid is None:
        return  # an ONNX MatMul, whose bias is a float Add already
    if position is None or position >= len(node.inputs):
        raise Unfit("it has no bias, and one more op would have to add it")
    if node.call.kwargs.keys() & {"alpha", "beta"} or tape.values[node.inputs[position]].shape != (
        site.shape[site.axis or 0],
    ):
        raise Unfit("its bias is not one plain value for each output")
    check_own(tape, node.inputs[position], "its bias")


def check_weight(tape: Tape, slot: int) -> None:
    """A model may transpose its weight as it runs, as in `x @ weight.T`."""
    step = tape.nodes[tape.producer[slot]] if slot in tape.producer else None
    if step and step.call.op_type in kinds.PERMUTATIONS and not step.scope.node and len(tape.readers[slot]) == 1:
        slot = step.inputs[0]
    check_own(tape, slot, "its weight")


def check_own(tape: Tape, slot: int, what: str) -> None:
    """Refuse a tensor that an export could not simply store with other values."""
    step = tape.nodes[tape.producer[slot]] if slot in tape.producer else None
    if step and STACKED_EXPERT in step.scope.classes and slot in tape.parameters:
        return  # an expert's own part of a stack
    if step and step.scope.node and step.kind is Kind.MOVE and not tape.named.get(slot):
        slot = step.inputs[0]  # an ONNX node holds it in another layout, as MatMul holds a linear layer's weight
    if slot not in tape.constants:
        raise Unfit(f"{what} is computed as the model runs")
    if sum(reader < 0 or slot in tape.data_inputs(tape.nodes[reader]) for reader in tape.readers[slot]) > 1:
        raise Unfit(f"{what}, {tape.constants[slot].name}, is used more than once")
