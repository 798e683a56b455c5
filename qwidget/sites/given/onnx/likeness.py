"""How alike two tensors are, as they stand or up to a factor for each channel."""

import torch
from torch import Tensor

_MASK, _CUT = 1e8, 1e2  # a tensor that holds a mask is cut, or the mask would hide every other difference


def distance(theirs: Tensor, ours: Tensor) -> float:
    """Relative to the size of the two, and whatever their shapes. Tensors of different sizes are 2 apart."""
    if theirs.numel() != ours.numel() or theirs.is_floating_point() != ours.is_floating_point():
        return 2.0
    a, b = (x.reshape(-1).float() for x in (theirs, ours))
    apart, size = (a - b).norm(), b.norm()
    if not apart + size < _MASK:
        a, b = (x.nan_to_num().clamp(-_CUT, _CUT) for x in (a, b))
        apart, size = (a - b).norm(), b.norm()
    return 0.0 if apart == 0 else min(float(apart / size), 2.0)


def is_same(theirs: Tensor, ours: Tensor) -> bool:
    """Up to the rounding of floats."""
    return distance(theirs, ours) <= (5e-3 if theirs.element_size() == 2 else 1e-4)


def scaled(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else (x * factor).to(x.dtype)


def best_factor(theirs: Tensor, ours: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The factor for each entry of `axes` that takes `ours` nearest to `theirs`. It is 1 where `ours` is all zero."""
    others = [axis for axis in range(ours.dim()) if axis not in axes]
    pairs = (theirs.float() * ours, ours.float().square())
    product, power = (each.sum(others, keepdim=True) if others else each for each in pairs)
    return torch.where((power > 0) & (product != 0), product / power, 1)


def shrunk(factor: Tensor) -> Tensor:
    """With the size 1 along each axis on which it does not change."""
    for axis in range(factor.dim()):
        if torch.equal(factor, (first := factor.narrow(axis, 0, 1)).expand_as(factor)):
            factor = first
    return factor.clone()
