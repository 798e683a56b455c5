"""Pools, resizing and sampling."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qwidget.model.onnx.ops.layers import window_pads
from qwidget.model.onnx.ops.table import Ints, op, require, torch_pads
from qwidget.ops.decompositions import one_op


def _pool(name: str, x: Tensor) -> Any:
    require(3 <= x.dim() <= 5)
    return getattr(F, f"{name}{x.dim() - 2}d")


def _torch_can_pad(pads: Ints, kernel: Ints) -> bool:
    rank = len(kernel)
    return pads[:rank] == pads[rank:] and all(2 * pad <= width for pad, width in zip(pads, kernel, strict=False))


@op("MaxPool")
def _max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
    outputs: int,
) -> Tensor:
    require(outputs == 1)
    rank, pool = len(kernel_shape), _pool("max_pool", x)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = window_pads(x, kernel_shape, strides, dilations, pads, auto_pad)
    if not _torch_can_pad(pads, kernel_shape):
        # A window that reaches past the edge holds the edge too, so repeating it changes no maximum.
        require(max(dilations) == 1 and not (ceil_mode and auto_pad == "NOTSET"))
        x, pads, ceil_mode = F.pad(x, torch_pads(pads), "replicate"), [0] * rank, 0
    result: Tensor = pool(x, kernel_shape, strides, pads[:rank], dilations, bool(ceil_mode))
    return result


@op("AveragePool")
def _average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Any:
    require(max(dilations or [1]) == 1)
    rank, pool = len(kernel_shape), _pool("avg_pool", x)
    strides = strides or [1] * rank
    pads = window_pads(x, kernel_shape, strides, [1] * rank, pads, auto_pad)
    if _torch_can_pad(pads, kernel_shape):
        return pool(x, kernel_shape, strides, pads[:rank], bool(ceil_mode), bool(count_include_pad))
    require(not ceil_mode)
    means = pool(F.pad(x, torch_pads(pads)), kernel_shape, strides)
    if count_include_pad:
        return means
    return means / pool(F.pad(torch.ones_like(x[:1, :1]), torch_pads(pads)), kernel_shape, strides)


@op("GlobalAveragePool")
def _global_average_pool(x: Tensor) -> Any:
    return _pool("adaptive_avg_pool", x)(x, 1)


@op("GlobalMaxPool")
def _global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.dim())), keepdim=True)


@op("Resize", "Upsample")
def _resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Tensor:
    if opset < 11:
        scales, coordinate_transformation_mode, nearest_mode = scales or roi, "asymmetric", "floor"
    require(not (antialias or exclude_outside) and keep_aspect_ratio_policy == "stretch" and x.is_floating_point())
    require(coordinate_transformation_mode != "tf_crop_and_resize")
    shape, factors = list(x.shape), [1.0] * x.dim()
    for index, axis in enumerate(axes or range(x.dim())):
        factors[axis] = sizes[index] / shape[axis] if sizes else scales[index]
        shape[axis] = sizes[index] if sizes else math.floor(shape[axis] * factors[axis] * (1 + 2**-24))
    how = cubic_coeff_a if mode == "cubic" else nearest_mode
    return interpolate(x, shape, factors, mode, coordinate_transformation_mode, how)


@one_op
def interpolate(x: Tensor, shape: Ints, factors: list[float], mode: str, coordinates: str, how: Any) -> Tensor:
    """One axis at a time. `how` is the way to round for the nearest value, or the coefficient of the cubic."""
    repeats = (mode, coordinates, how) == ("nearest", "asymmetric", "floor") and set(factors) <= {1, 2, 4, 8}
    if repeats and x.dim() == 4 and factors[:2] == [1, 1]:
        return F.interpolate(x, shape[2:])
    for axis, (old, new, factor) in enumerate(zip(x.shape, shape, factors, strict=True)):
        if old == new and factor == 1:
            continue
        at = _source_positions(torch.arange(new, dtype=torch.float32, device=x.device), old, factor, coordinates)
        if mode == "nearest":
            x = x.index_select(axis, _ROUNDINGS[how](at).long().clamp(0, old - 1))
            continue
        terms = []
        for offset in (0, 1) if mode == "linear" else (-1, 0, 1, 2):
            distance = (at.floor() + offset - at).abs()
            weight = 1 - distance if mode == "linear" else _cubic(distance, how)
            values = x.index_select(axis, (at.floor() + offset).long().clamp(0, old - 1))
            terms.append(values * weight.to(x.dtype).view(-1, *[1] * (x.dim() - 1 - axis)))
        x = sum(terms[1:], terms[0])
    return x.view(shape)


_ROUNDINGS: dict[str, Any] = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "round_prefer_floor": lambda at: torch.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: torch.floor(at + 0.5),
}


def _source_positions(index: Tensor, old: int, factor: float, coordinates: str) -> Tensor:
    new = len(index)
    if coordinates == "asymmetric":
        return index / factor
    if coordinates == "align_corners":
        return index * (old - 1) / max(new - 1, 1)
    if coordinates == "tf_half_pixel_for_nn":
        return (index + 0.5) / factor
    if coordinates == "pytorch_half_pixel" and new == 1:
        return index
    shift = old / 2 * (1 - new / (old * factor)) if coordinates == "half_pixel_symmetric" else 0
    return (index + 0.5) / factor - 0.5 + shift


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return torch.where(distance <= 1, near, a * (((distance - 5) * distance + 8) * distance - 4))


@op("GridSample", "com.microsoft.GridSample")
def _grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    require(x.dim() == 4 or (x.dim() == 5 and "cubic" not in mode))
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid, mode, padding_mode, bool(align_corners))
