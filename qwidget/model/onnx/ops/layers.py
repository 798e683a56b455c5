"""Convolutions, products and norms."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qwidget.model.onnx.ops.table import Ints, op, require, torch_pads

_CONVOLUTIONS = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}  # by the rank of the input
_TRANSPOSED = {3: F.conv_transpose1d, 4: F.conv_transpose2d, 5: F.conv_transpose3d}


def window_pads(
    x: Tensor, kernel: Sequence[int], strides: Ints, dilations: Ints, pads: Ints | None, auto_pad: str
) -> Ints:
    """The padding of a conv or a pool, in ONNX's order."""
    if not auto_pad.startswith("SAME"):
        return pads if pads and auto_pad != "VALID" else [0] * 2 * len(kernel)
    totals = [
        max((-(-size // stride) - 1) * stride + (width - 1) * dilation + 1 - size, 0)
        for size, width, stride, dilation in zip(x.shape[2:], kernel, strides, dilations, strict=True)
    ]
    return _halves(totals, more_at_end=auto_pad == "SAME_UPPER")


def _halves(totals: Ints, *, more_at_end: bool) -> Ints:
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if more_at_end else more + less


@op("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    rank = weight.dim() - 2
    require(rank + 2 in _CONVOLUTIONS)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = window_pads(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    if pads[:rank] != pads[rank:]:
        x, pads = F.pad(x, torch_pads(pads)), [0] * rank
    return _CONVOLUTIONS[rank + 2](x, weight, bias, tuple(strides), tuple(pads[:rank]), tuple(dilations), group)


@op("ConvTranspose")
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    rank = weight.dim() - 2
    require(rank + 2 in _TRANSPOSED)
    strides, dilations, extra = strides or [1] * rank, dilations or [1] * rank, output_padding or [0] * rank
    axes = list(zip(x.shape[2:], weight.shape[2:], strides, dilations, extra, strict=True))
    full = [(size - 1) * stride + (width - 1) * dilation + 1 + more for size, width, stride, dilation, more in axes]
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] if output_shape else [size * stride for size, _, stride, _, _ in axes]
        totals = [size - goal for size, goal in zip(full, wanted, strict=True)]
        pads = _halves([max(total, 0) for total in totals], more_at_end=auto_pad == "SAME_UPPER")
        extra = [more - min(total, 0) for more, total in zip(extra, totals, strict=True)]
    pads = pads or [0] * 2 * rank
    is_even = pads[:rank] == pads[rank:]
    y = _TRANSPOSED[rank + 2](x, weight, bias, strides, pads[:rank] if is_even else 0, extra, group, dilations)
    return y if is_even else F.pad(y, [-each for each in torch_pads(pads)])


@op("MatMul")
def matmul(a: Tensor, b: Tensor, *, constant: tuple[bool, ...]) -> Tensor:
    is_layer = constant[1] and not constant[0] and b.dim() == 2 and b.is_floating_point()
    return F.linear(a, b.t()) if is_layer else torch.matmul(a, b)


@op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    constant: tuple[bool, ...],
) -> Tensor:
    require(a.is_floating_point())
    require(b.dim() == 2 or not transB)
    a = a.transpose(-1, -2) if transA else a
    c = None if c is None or not beta else c if beta == 1 else c * beta
    if constant[1] and b.dim() == 2:
        weight = b if transB else b.t()
        if c is not None and alpha == 1 and constant[2] and c.shape in ((len(weight),), (1, len(weight))):
            return F.linear(a, weight, c if c.dim() == 1 else c[0])
        y = F.linear(a, weight)
    else:
        y = torch.matmul(a, b.t() if transB else b)
    y = y if alpha == 1 else y * alpha
    return y if c is None else y + c


@op("Einsum")
def _einsum(*inputs: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *inputs)


@op("BatchNormalization")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int,
) -> Tensor:
    require(spatial and not training_mode and outputs == 1 and x.dim() > 1)
    return F.batch_norm(x, mean, variance, scale, bias, False, 0.0, epsilon)


@op("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return F.instance_norm(x, None, None, scale, bias, eps=epsilon)


@op("GroupNormalization")
def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if len(scale) != x.shape[1]:  # before opset 21, they have a value for each group
        scale, bias = (each.repeat_interleave(x.shape[1] // num_groups) for each in (scale, bias))
    return F.group_norm(x, num_groups, scale, bias, epsilon)


@op("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int = 1,
) -> Any:
    shape = tuple(x.shape[axis:])
    require(scale.shape == shape and (bias is None or bias.shape == shape))
    if outputs > 1:
        return torch.native_layer_norm(x, shape, scale, bias, epsilon)
    return F.layer_norm(x, shape, scale, bias, epsilon)


@op("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, outputs: int = 1
) -> Tensor:
    require(scale.shape == x.shape[axis:] and scale.dtype == x.dtype and outputs == 1)
    return F.rms_norm(x, list(scale.shape), scale, epsilon)


@op("LpNormalization")
def _lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    return F.normalize(x, p, axis, torch.finfo(x.dtype).tiny)


@op("LRN")
def _local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    require(size % 2)  # torch centres an even window the other way
    return F.local_response_norm(x, size, alpha, beta, bias)
