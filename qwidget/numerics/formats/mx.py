"""OCP Microscaling: blocks of 32 share a power of two, rounded down, so a block's largest values may clip."""

import math

import torch
from torch import Tensor

from qwidget.numerics.elements import E2M1, E4M3, BlockFormat, DType


def _scales(peak: Tensor, dtype: DType, _: float) -> tuple[Tensor, Tensor]:
    power = (peak.view(torch.int32) & 0x7F800000).view(torch.float32)  # the exponent alone
    scale = (power / 2 ** math.floor(math.log2(dtype.qmax))).clamp_min_(torch.finfo(torch.float32).tiny)
    return scale, 1 / scale


_MX = BlockFormat(size=32, scale_bits=8, scales=_scales)
MXFP8 = DType("mxfp8", 8, -448, 448, round_=E4M3, top_step=32, block=_MX)
MXFP4 = DType("mxfp4", 4, -6, 6, round_=E2M1, top_step=2, block=_MX)
