"""The ops into which ONNX Runtime's optimizer fuses several nodes, as the steps that they stand for."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qwidget.model.onnx.ops.elementwise import silu
from qwidget.model.onnx.ops.layers import conv, gemm, layer_norm, matmul, rms_norm
from qwidget.model.onnx.ops.table import TABLE, Ints, op, require


def _plus(x: Tensor, *others: Tensor | None) -> Tensor:
    return sum((other for other in others if other is not None), x)


@op("com.microsoft.BiasGelu")
def _bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias)


@op("com.microsoft.FastGelu")
def _fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.gelu(_plus(x, bias), approximate="tanh")


@op("com.microsoft.QuickGelu")
def _quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return silu(x, alpha)


@op("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor | None, ...]:
    total = _plus(x, bias, skip)
    return layer_norm(total, gamma, beta, epsilon=epsilon), None, None, total


@op("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor | None, ...]:
    total = _plus(x, bias, skip)
    return rms_norm(total, gamma, epsilon=epsilon), None, None, total


@op("com.microsoft.EmbedLayerNormalization")
def _embed_layer_norm(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    if position_ids is None:
        position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
    total = F.embedding(input_ids, words) + F.embedding(position_ids, positions)
    if segment_ids is not None and segments is not None:
        total = total + F.embedding(segment_ids, segments)
    lengths = (torch.zeros_like(input_ids) if mask is None else mask).sum(1, dtype=torch.int32)
    return layer_norm(total, gamma, beta, epsilon=epsilon), lengths, total


def _activate(x: Tensor, activation: str, parameters: list[Any]) -> Any:
    if not activation:
        return x
    require(activation in TABLE)
    function, signature = TABLE[activation]
    return function(x, **dict(zip(list(signature.parameters)[1:], parameters, strict=False)))


@op("com.microsoft.FusedConv")
def _fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: list[float] | None = None,
    **options: Any,
) -> Any:
    return _activate(_plus(conv(x, weight, bias, **options), addend), activation, activation_params or [])


@op("com.microsoft.FusedGemm")
def _fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    constant: tuple[bool, ...],
    **options: Any,
) -> Any:
    parameters = [each for each in (activation_alpha, activation_beta, activation_gamma) if each is not None]
    return _activate(gemm(a, b, c, constant=constant, **options), activation, parameters)


@op("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def _fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
    constant: tuple[bool, ...],
) -> Tensor:
    def arranged(x: Tensor, flags: Ints) -> Tensor:
        x = x.movedim(0, -2) if flags[1] else x
        return x.transpose(-1, -2) if flags[0] and x.dim() > 1 else x

    y = matmul(arranged(a, [transA, transBatchA]), arranged(b, [transB, transBatchB]), constant=constant)
    return y if alpha == 1 else y * alpha
