"""GPTQ (Frantar et al., 2022): round one input at a time, and let the later ones make up for each error.

With the Hessian factored as M D M', M unit upper triangular, the layer's error is the norm of (W - Q) M sqrt(D). So
column j is best rounded from its own value plus the earlier errors times column j of M. That is GPTQ's update
without its matrix inverse (Chee et al., 2023).

The loop over the inputs launches a few small kernels for each, so many layers go through it together. Inside it all
arithmetic is elementwise, and products of matrices are made for each layer apart. A layer's codes therefore do not
depend on the company that it is in.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qwidget.jobs import Job, Progress
from qwidget.numerics.dtypes import DType

DAMPING = 0.1  # of the mean diagonal. The usual 0.01 overfits the few thousand tokens that an analysis has
BLOCK = 32


class Problem(NamedTuple):
    """The layers that read one input, with their outputs one after another. A conv may have several groups."""

    weight: Tensor  # `[group, output, input]`
    scale: Tensor  # `[group, output, run]`, for each run of inputs that share one
    zero_point: Tensor
    outputs: Sequence[int]  # how many each layer has
    hessian: Tensor  # `[group, input, input]`
    factors: Tensor | None = None  # `[group, input]`: what the inputs have been multiplied by since it was summed
    damping: Tensor | float = DAMPING


def input_energy(hessian: Tensor, factors: Tensor | None) -> Tensor:
    energy = hessian.diagonal(dim1=1, dim2=2)
    return energy if factors is None else energy * factors * factors


def damping(energy: Tensor, rows: int | None) -> Tensor | float:
    """For energies with a mean of 1. Given the `rows` of the Hessian, it is greater the fewer those are.

    It then goes by the median input. In a language model a few inputs can be so loud that the mean drowns the others.
    """
    if rows is None:
        return DAMPING
    usual = energy.where(energy > 0, math.nan).nanquantile(0.5, dim=1, keepdim=True).nan_to_num(1)
    return min(DAMPING + energy.shape[1] / rows, 1) * usual


def gptq_codes(problems: Sequence[Problem], dtype: DType, run: int, *, clip: bool = True) -> Job[list[Tensor]]:
    """The codes of each problem's weight. All have one shape, and a scale for every `run` inputs."""
    groups, outputs, inputs = problems[0].weight.shape
    device = problems[0].weight.device
    feedback = torch.empty(len(problems) * groups, inputs, inputs, dtype=torch.float32, device=device)
    errors = feedback.new_empty(len(feedback), inputs, outputs)  # a row holds its weights until it is rounded
    orders, layers = [], []
    for number, problem in enumerate(problems):
        own = slice(number * groups, (number + 1) * groups)
        orders.append(_write_feedback(problem, feedback[own]))
        errors[own] = problem.weight.mT.gather(1, orders[-1][:, :, None].expand(-1, -1, outputs))
        layers += [(feedback[own], each) for each in errors[own].split(list(problem.outputs), 2)]
        yield Progress(0, inputs)
    order = torch.cat(orders)[:, :, None]
    scale = torch.cat([each.scale.mT for each in problems]).float()
    zero_point = torch.cat([each.zero_point.mT for each in problems]).float()
    lowest, highest = torch.stack(zero_point.aminmax()).tolist()
    codes = torch.empty_like(errors.nan_to_num_(0, 0, 0))
    for start in range(0, inputs, BLOCK):
        block = slice(start, start + BLOCK)
        runs = (order[:, block] // run).expand(-1, -1, outputs)
        zeros = lowest if lowest == highest else zero_point.gather(1, runs)
        ends = (dtype.qmin - zeros, dtype.qmax - zeros) if clip else (-math.inf, math.inf)
        targets = errors[:, block].clone(memory_format=torch.contiguous_format)
        parts = (
            part
            for own, each in zip(targets.split(groups), problems, strict=True)
            for part in own.split(list(each.outputs), 2)
        )
        for part, (weights, earlier) in zip(parts, layers, strict=True) if start else ():
            part.baddbmm_(weights[:, block, :start], earlier[:, :start])
        _round_block(targets, errors[:, block], feedback[:, block, block], scale.gather(1, runs), ends, dtype)
        codes.scatter_(1, order[:, block].expand_as(targets), targets.add_(zeros))
        yield Progress(start + BLOCK, inputs)
    return list(codes.mT.split(groups))


def _round_block(
    targets: Tensor, weights: Tensor, feedback: Tensor, scale: Tensor, ends: Sequence[Tensor | float], dtype: DType
) -> None:
    """In place, the targets become codes less their zero point, and the weights become their errors."""
    count = targets.shape[1]
    firsts, lasts = (end.split(1, 1) if isinstance(end, Tensor) else [end] * count for end in ends)
    rows = zip(targets.split(1, 1), weights.split(1, 1), scale.split(1, 1), firsts, lasts, strict=True)
    for done, (code, weight, step, first, last) in enumerate(rows, 1):
        torch.clamp(dtype.round_(code.div_(step)), first, last, out=code)
        weight.addcmul_(code, step, value=-1)
        if done < count:
            targets[:, done:].addcmul_(feedback[:, done:, done - 1 : done], weight)


def _write_feedback(problem: Problem, out: Tensor) -> Tensor:
    """Write M transposed into `out`, and give the order of the inputs, which is that of their energy.

    The damping makes a singular Hessian definite, and leaves a dead input to nearest rounding.
    """
    hessian, factors = problem.hessian, problem.factors
    order = input_energy(hessian, factors).argsort(dim=1, descending=True, stable=True)
    backwards = order.flip(1)[:, :, None]
    torch.gather(hessian.gather(1, backwards.expand_as(out)), 2, backwards.mT.expand_as(out), out=out)
    if factors is not None:
        factors = factors[:, :, None].gather(1, backwards)
        out.mul_(factors.mT).mul_(factors)
    diagonal = out.diagonal(dim1=1, dim2=2)
    out /= diagonal.mean(1).clamp_min(torch.finfo(out.dtype).tiny)[:, None, None]
    out.nan_to_num_(0, 0, 0)  # sums that overflowed give no feedback, so their weights go to the nearest code
    diagonal += problem.damping
    lower, failed = torch.linalg.cholesky_ex(out)
    # The rounding errors of very long sums can outweigh the damping. Enough of it makes any finite matrix definite.
    while failed.any():
        diagonal += (failed != 0)[:, None] * diagonal.abs().mean(1, keepdim=True)
        lower, failed = torch.linalg.cholesky_ex(out, out=(lower, failed))
    torch.div(lower, lower.diagonal(dim1=1, dim2=2)[:, None], out=out)
    del lower
    out.copy_(out.flip(1, 2).mT)
    return order
