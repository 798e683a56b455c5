"""Ops that pick values, or write them, by position."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qwidget.model.onnx.ops.table import Ints, op, require, scalar
from qwidget.model.programs import off_tape

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _from_the_start(indices: Tensor, size: int) -> Tensor:
    """ONNX counts negative indices from the end."""
    indices = indices if indices.dtype == torch.int64 else indices.long()
    return torch.where(indices < 0, indices + size, indices)


@op("Slice")
def _slice(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    index = [slice(None)] * x.dim()
    for start, end, axis, step in zip(starts, ends, axes or range(len(starts)), steps or [1] * len(ends), strict=True):
        size = x.shape[axis]
        start, end, _ = slice(max(start, -size), end, step).indices(size)
        if step < 0:  # torch only steps forwards
            x, start, end = x.flip(axis), size - 1 - start, size - 1 - end
        index[axis] = slice(start, end, min(abs(step), size + 1))
    return x[tuple(index)]


@op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0, constant: tuple[bool, ...]) -> Tensor:
    if constant[0] and x.dim() == 2 and axis in (0, -2) and x.is_floating_point() and indices.dim():
        has_negative = off_tape(lambda: bool((indices < 0).any()))
        return F.embedding(_from_the_start(indices, x.shape[0]) if has_negative else indices, x)
    if constant[1] and not indices.dim():
        return x.select(axis, int(indices.item()))
    return x[(slice(None),) * (axis % x.dim()) + (indices,)]


@op("GatherElements")
def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_the_start(indices, x.shape[axis]))


@op("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = (
        torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (indices.dim() - 2 - axis))
        for axis in range(batch_dims)
    )
    return x[(*batches, *indices.unbind(-1))]


@op("ScatterElements", "Scatter")
def _scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    require(reduction in ("none", *_REDUCTIONS))
    indices = _from_the_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@op("ScatterND")
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    require(reduction in ("none", "add"))
    return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")


@op("NonZero")
def _non_zero(x: Tensor) -> Tensor:
    require(x.dim())
    return x.nonzero().t()


@op("Compress")
def _compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return (x.flatten() if axis is None else x).index_select(axis or 0, condition.nonzero()[:, 0])


@op("OneHot")
def _one_hot(indices: Tensor, depth: Any, values: Tensor, *, axis: int = -1) -> Tensor:
    classes = torch.arange(math.trunc(scalar(depth)), device=indices.device)
    is_hot = _from_the_start(indices, len(classes)).unsqueeze(-1) == classes
    return torch.where(is_hot.movedim(-1, axis), values[1], values[0])
