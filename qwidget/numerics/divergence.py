"""The KL divergence between two sets of logits, row by row.

The textbook sum of p (log p - log q) cancels so badly that it needs float64. With d = y - x, less its mean under
p = softmax(x), the same number is log1p(sum of p (expm1(d) - d)). No term of that sum is negative, so float32 will do.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from qwidget.numerics.chunks import row_chunks, with_float64

_SERIES_BELOW = 0.04  # there, three terms of the series are nearer to expm1(d) - d than float32's subtraction is
_LARGEST_RISE = 50.0  # of a logit; beyond it, a probability that float32 rounds to zero may come to matter
_FEW = 1 << 12  # elements; for so few, float64 costs nothing


def divergences(x: Tensor, y: Tensor) -> Tensor:
    """KL(softmax(x) || softmax(y)) along the last axis, as float64, in the shape of the other axes.

    Equal rows give 0, whatever they hold. Otherwise a NaN, or a class that only `y` rules out, gives infinity.
    """
    if not x.numel():
        return with_float64(x.new_zeros(x.shape[:-1])).double()
    rows_x, rows_y = (each.reshape(-1, x.shape[-1] if x.dim() else 1) for each in (x, y))
    found = with_float64(quick_divergences(rows_x, rows_y)).double()
    missing = found.isnan().nonzero()[:, 0]
    step = len(row_chunks(rows_x)[0])
    for rows in missing.split(step) if len(missing) else ():
        found[rows] = _in_float64(rows_x[rows], rows_y[rows])
    return found.view(x.shape[:-1])


def quick_divergences(x: Tensor, y: Tensor) -> Tensor:
    """The same for two matrices, without waiting for the device. It is NaN for the rows that need float64."""
    is_narrow = all(each.is_floating_point() and each.element_size() <= 4 for each in (x, y))
    of_chunk = _in_float32 if is_narrow and x.numel() > _FEW else _in_float64
    return torch.cat(list(map(of_chunk, row_chunks(x), row_chunks(y))))


def _in_float32(x: Tensor, y: Tensor) -> Tensor:
    x, y = x.float(), y.float()
    weights = (x - x.amax(1, keepdim=True)).exp_()  # p times `total`; softmax adds up a long row less precisely
    total = weights.sum(1, keepdim=True)
    d = (y - x).nan_to_num_(0.0, math.inf, -math.inf)  # a class that both rule out has no weight
    scratch = torch.empty_like(d)
    for _ in range(2):  # the second takes off the rounding error of the first, which can outweigh a tiny KL
        d.sub_(torch.mul(weights, d, out=scratch).sum(1, keepdim=True) / total)
    is_safe = (d.amax(1) < _LARGEST_RISE) & y.amax(1).isfinite()
    # Each d is either large or tiny, and zero as the other kind. On a CPU that is far quicker than `torch.where`.
    large = F.hardshrink(d, _SERIES_BELOW)
    tiny = d.sub_(large)
    series = torch.mul(tiny, 1 / 24, out=scratch).add_(1 / 6).mul_(tiny).add_(1 / 2).mul_(tiny)
    terms = torch.expm1(large).sub_(large).addcmul_(series, tiny)
    return torch.where(is_safe, (terms.mul_(weights).sum(1) / total[:, 0]).log1p_(), math.nan)


def _in_float64(x: Tensor, y: Tensor) -> Tensor:
    x, y = with_float64(x), with_float64(y)
    log_p, log_q = x.log_softmax(1, dtype=torch.float64), y.log_softmax(1, dtype=torch.float64)
    p = log_p.exp()
    same = (x == y) | (x.isnan() & y.isnan())
    terms = torch.where(p == 0, 0, p * (log_p - log_q))
    return torch.where(same.all(1), 0, terms.sum(1).nan_to_num(math.inf, math.inf).clamp_min(0))
