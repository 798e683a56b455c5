"""NormalFloat 4 (Dettmers et al., 2023): 16 quantiles of a normal distribution, times the peak of each block of 64."""

import functools

import torch
from torch import Tensor

from qwidget.numerics.elements import BlockFormat, DType

_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_CELLS = 32  # to a unit; so narrow that no cell has two midpoints between levels in it


@functools.cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """For each cell, the first midpoint that may lie in it; and the levels below and above that, in pairs."""
    levels = torch.tensor(_LEVELS, dtype=torch.float32, device=device)
    midpoints = (levels[:-1] + levels[1:]) / 2
    starts = torch.arange(-_CELLS, _CELLS + 1, dtype=torch.float32, device=device) / _CELLS
    first = torch.bucketize(starts - 0.25 / _CELLS, midpoints).clamp_max(len(midpoints) - 1)
    return midpoints[first], torch.stack([levels[first], levels[first + 1]], 1).view(-1)


def _round(x: Tensor) -> Tensor:
    """Two look-ups in place of a binary search, which takes several times as long."""
    midpoints, levels = _tables(x.device)
    flat = x.reshape(-1)
    cells = flat.nan_to_num().clamp_(-1, 1).add_(1).mul_(_CELLS).int()
    is_above = flat > midpoints.index_select(0, cells)
    return levels.index_select(0, cells.mul_(2).add_(is_above)).view(x.shape)


def peak_scales(peak: Tensor, _: DType, __: float) -> tuple[Tensor, Tensor]:
    scale = peak.clamp_min(torch.finfo(torch.float32).tiny)
    return scale, 1 / scale


NF4 = DType(
    "nf4",
    4,
    -1,
    1,
    round_=_round,
    top_step=_LEVELS[-1] - _LEVELS[-2],
    block=BlockFormat(64, 32, peak_scales, weights_only=True),
)
