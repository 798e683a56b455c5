"""GPTQ (Frantar et al., 2022): round one input at a time, and let the later ones make up for each error.

With the Hessian factored as M D M', M unit upper triangular, the layer's error is the norm of (W - Q) M sqrt(D). So
column j is best rounded from its own value plus the earlier errors times column j of M. That is GPTQ's update
without its matrix inverse (Chee et al., 2023).
"""

import torch
from torch import Tensor

from qwidget.jobs import Job, Progress
from qwidget.numerics.dtypes import DType

DAMPING = 0.1  # of the mean diagonal. The usual 0.01 overfits the few thousand tokens that an analysis has
_BLOCK = 128


def gptq_codes(
    weight: Tensor, hessian: Tensor, scale: Tensor, zero_point: Tensor, dtype: DType, *, clip: bool = True
) -> Job[Tensor]:
    """Codes for `weight[group, output, input]`, under `hessian[group, input, input]`.

    `scale` and `zero_point` are those of nearest rounding, for each weight. Inputs go in order of their energy.
    """
    order = hessian.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    feedback = _feedback(hessian, order)
    yield Progress(0, 1)
    by_input = order[:, :, None].expand(-1, -1, weight.shape[1])
    weight, scale, zero_point = (each.float().mT.gather(1, by_input) for each in (weight, scale, zero_point))
    first, last = dtype.qmin - zero_point, dtype.qmax - zero_point
    codes, errors = torch.empty_like(weight), torch.empty_like(weight)
    inputs = weight.shape[1]
    for start in range(0, inputs, _BLOCK):
        block = slice(start, start + _BLOCK)
        targets = torch.baddbmm(weight[:, block], feedback[:, block, :start], errors[:, :start])
        for j in range(start, min(start + _BLOCK, inputs)):
            at, earlier = slice(j, j + 1), slice(start, j)
            target = torch.baddbmm(targets[:, j - start, None], feedback[:, at, earlier], errors[:, earlier])
            code = dtype.round_(target.div_(scale[:, at]))
            codes[:, at] = code.clamp_(first[:, at], last[:, at]) if clip else code
            torch.addcmul(weight[:, at], code, scale[:, at], value=-1, out=errors[:, at])
        yield Progress(start + _BLOCK, inputs)
    return torch.empty_like(codes).scatter_(1, by_input, codes + zero_point).mT


def _feedback(hessian: Tensor, order: Tensor) -> Tensor:
    """M transposed. The damping makes a singular Hessian definite, and leaves a dead input to nearest rounding."""
    backwards = order.flip(1)
    arranged = torch.stack([each[index][:, index] for each, index in zip(hessian, backwards, strict=True)])
    diagonal = arranged.diagonal(dim1=1, dim2=2)
    arranged /= diagonal.mean(1).clamp_min(torch.finfo(hessian.dtype).tiny)[:, None, None]
    diagonal += DAMPING
    lower, failed = torch.linalg.cholesky_ex(arranged)
    lower /= lower.diagonal(dim1=1, dim2=2).clone()[:, None]
    # Only sums that overflowed fail. With no feedback, their weights go to the nearest code.
    return lower.flip(1, 2).mT.masked_fill((failed != 0)[:, None, None], 0).nan_to_num_(0, 0, 0).contiguous()
