"""The tensors of one quantized module, as compressed-tensors packs them."""

from collections.abc import Sequence

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import compress_mx_scale
from compressed_tensors.quantization import QuantizationScheme
from torch import Tensor

from qwidget.export.layers import Deployment
from qwidget.export.pretrained.modules import QuantizedModule
from qwidget.numerics.blocks import Blocks, to_rows
from qwidget.numerics.dtypes import DType
from qwidget.numerics.formats.nvfp4 import tensor_scale
from qwidget.numerics.grid import Grid
from qwidget.numerics.quantizer import Encoded, Quantizer
from qwidget.numerics.scheme import Scheme
from qwidget.numerics.stored import Stored


def encoded_rows(module: QuantizedModule) -> Encoded:
    """On the CPU: codes as `[outputs, inputs]`, and the others as `[outputs, groups]`, or `[1, 1]` for a tensor."""
    codes, scale, zero_point = (each.cpu() for each in module.layer.encode())
    if isinstance(module.layer.quantizer, Grid):
        return Encoded(to_rows(codes, module.site.block_axes), scale.reshape(-1, 1), zero_point.reshape(-1, 1))
    if len(scale) == len(codes) and module.weights is not None:  # a tile's scale may stand in each of its rows
        scale, zero_point = (each[:: module.weights.tile_rows].contiguous() for each in (scale, zero_point))
    return Encoded(codes.view(-1, module.site.width), scale, zero_point)


def spread(parameter: Tensor, codes: Tensor, module: QuantizedModule) -> Tensor:
    """A scale or a zero point for each code."""
    if module.weights is not None and module.weights.tile_rows > 1:
        parameter = parameter.repeat_interleave(module.weights.tile_rows, dim=0)[: len(codes)]
    return parameter.repeat_interleave(codes.shape[1] // parameter.shape[1], dim=1)


def packed(
    module: QuantizedModule, described: QuantizationScheme, float_dtype: torch.dtype, halves: Sequence[int] = (0, 1)
) -> dict[str, Tensor]:
    """By their names within the module. With quantized weights, they take the place of `weight`.

    An expert's gate and up projections are stored apart, so each takes one of the `halves` of the rows.
    """
    tensors = _input_tensors(module, float_dtype)
    if module.weights is None:
        return tensors
    dtype = module.weights.dtype
    codes, scale, zero_point = encoded_rows(module)
    if len(halves) == 1:
        codes, scale, zero_point = (
            each.chunk(2)[halves[0]].clone() if len(each) > 1 else each.clone() for each in (codes, scale, zero_point)
        )
    steps = codes - spread(zero_point, codes, module)
    if (size := module.weights.group_size) and (parts := codes.shape[1] // size // scale.shape[1]) > 1:
        scale, zero_point = (each.repeat_interleave(parts, dim=1) for each in (scale, zero_point))  # see in_one_scheme
    if module.weights.granularity == "tensor":
        scale, zero_point = scale.view(1), zero_point.view(1)
    # The library rounds as it packs. Under a scale of one, that leaves our codes as they are.
    unit = {"weight": steps.contiguous(), "weight_scale": torch.ones_like(scale)}
    if not module.weights.symmetric:
        unit["weight_zero_point"] = _signed(zero_point, dtype)
    tensors |= BaseCompressor.get_value_from_registry(described.format).compress(unit, described)
    if dtype.block is None:
        theirs = module.layer.quantizer
        tensors["weight_scale"] = scale.to(theirs.scale.dtype if isinstance(theirs, Stored) else float_dtype)
    elif dtype.block.has_tensor_scale:
        whole = _tensor_scale(module.layer.quantizer)
        tensors |= {"weight_scale": (scale / whole).to(torch.float8_e4m3fn), "weight_global_scale": 1 / whole}
    else:
        tensors["weight_scale"] = compress_mx_scale(scale, torch.uint8)
    return tensors


def _input_tensors(module: QuantizedModule, float_dtype: torch.dtype) -> dict[str, Tensor]:
    scheme, quantizer = module.inputs, module.layer.input_quantizer
    if scheme is not None and scheme.dtype.block:
        return {"input_global_scale": 1 / _tensor_scale(quantizer)}
    if scheme is None or scheme.dynamic:
        return {}
    return _static_tensors("input", scheme, quantizer, float_dtype)


def cache_tensors(deployment: Deployment, scheme: Scheme, float_dtype: torch.dtype) -> dict[str, Tensor]:
    """The scales of the key-value cache, by their names in the model."""
    tensors: dict[str, Tensor] = {}
    for site, quantizer in deployment.quantizers.items():
        if site.cache:
            stem = f"{site.cache.module}.{'k' if site.cache.is_keys else 'v'}"
            tensors |= _static_tensors(stem, scheme, quantizer, float_dtype)
    return tensors


def _static_tensors(stem: str, scheme: Scheme, grid: Quantizer | None, float_dtype: torch.dtype) -> dict[str, Tensor]:
    assert isinstance(grid, Grid)
    shape = (-1, 1, 1) if scheme.granularity == "channel" else (1,)  # a cache's scales for its heads
    tensors = {f"{stem}_scale": torch.tensor(grid.scale).view(shape).to(float_dtype)}
    if not scheme.symmetric:
        tensors[f"{stem}_zero_point"] = _signed(torch.tensor(grid.zero_point).view(shape), scheme.dtype)
    return tensors


def _signed(zero_point: Tensor, dtype: DType) -> Tensor:
    """The format's integers are all signed."""
    return (zero_point - int(dtype.qmin + dtype.qmax + 1) // 2).to(torch.int8)


def _tensor_scale(quantizer: Quantizer | None) -> Tensor:
    if isinstance(quantizer, Stored):
        return 1 / torch.tensor([quantizer.global_scale], dtype=torch.float32)
    assert isinstance(quantizer, Blocks)
    return tensor_scale(torch.tensor([quantizer.tensor_peak], dtype=torch.float32))
