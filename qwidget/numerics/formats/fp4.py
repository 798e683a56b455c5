"""The 4-bit floats of bitsandbytes: eight magnitudes and a sign, times the peak of each block of 64."""

import torch
from torch import Tensor

from qwidget.numerics.elements import BlockFormat, DType
from qwidget.numerics.formats.nf4 import peak_scales

_TWELFTHS = (0, 0.0625, 2, 3, 4, 6, 8, 12)


def _round(x: Tensor) -> Tensor:
    levels = x.new_tensor(_TWELFTHS) / 12
    return levels[torch.bucketize(x.abs().contiguous(), (levels[:-1] + levels[1:]) / 2)].copysign_(x)


FP4 = DType("fp4", 4, -1, 1, round_=_round, top_step=1 / 3, block=BlockFormat(64, 32, peak_scales, weights_only=True))
