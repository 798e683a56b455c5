"""The quantizers of an ONNX file: the codes of a constant, and the marker of an activation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.numerics.dtypes import DTYPES, DType
from qwidget.numerics.grid import Grid

_DTYPES = {"float8_e4m3fn": "fp8", "float4_e2m1fn": "fp4", "float16": "fp16", "bfloat16": "bf16"}


class Coded(NamedTuple):
    """A constant that is `(codes - zero_point) * scale`. All three have its shape, so they move along with it."""

    name: str  # of the tensor in their file
    dtype: DType
    codes: Tensor
    scale: Tensor
    zero_point: Tensor
    block_size: int = 0

    @staticmethod
    def rounded(name: str, grid: Grid, x: Tensor) -> "Coded":
        codes, *parameters = grid.encode(x)
        scale, zero_point = (grid.spread(each, codes).float().expand_as(x) for each in parameters)
        return Coded(name, grid.dtype, codes, scale, zero_point)

    @property
    def values(self) -> Tensor:
        return (self.codes - self.zero_point) * self.scale

    @property
    def is_symmetric(self) -> bool:
        middle = (self.dtype.qmin + self.dtype.qmax + 1) // 2 if self.dtype.is_integer else 0
        return bool((self.zero_point == middle).all())

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Coded":
        return self._replace(codes=move(self.codes), scale=move(self.scale), zero_point=move(self.zero_point))


class Mark(NamedTuple):
    """A quantizer of an activation. Without a grid it is `DynamicQuantizeLinear`."""

    name: str  # of the tensor that it makes in their file
    grid: Grid | None

    @property
    def key(self) -> bytes:
        return self.grid.key if self.grid else b"dynamic"


def dtype_of(stored: np.dtype, where: str) -> DType:
    name = _DTYPES.get(stored.name, f"q{stored.name}")
    if name not in DTYPES:
        raise QwidgetError(f"{where} is quantized to {stored.name}, which qwidget cannot simulate.")
    return DTYPES[name]


def spread(parameter: np.ndarray, shape: tuple[int, ...], axis: int, block_size: int) -> Tensor:
    """A scale or zero point for each element, from those of the tensor, of each entry of `axis`, or of each block."""
    x = torch.from_numpy(np.array(parameter, np.float32))
    if x.numel() == 1:
        x = x.reshape(())
    elif block_size:
        x = x.repeat_interleave(block_size, axis).narrow(axis, 0, shape[axis])
    elif x.dim() == 1:
        x = x.view(-1, *[1] * (len(shape) - 1 - axis % len(shape)))
    return x.expand(shape)


def unpacked(data: np.ndarray, bits: int) -> np.ndarray:
    """The codes in each byte of the last axis, from its lowest bits upwards."""
    parts = data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return parts.reshape(*data.shape[:-1], -1)
