"""Tensors as small pictures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 320  # pixels, at most
_SMALLEST_SIDE = 4
_COLOURS = (1, 3)


@dataclass(frozen=True)
class Maps:
    """Levels from 0 to 255. The float model's map comes first, and a difference belongs to each of the others."""

    maps: list[np.ndarray]  # [height, width], or with three colours last
    differences: list[np.ndarray]
    span: tuple[float, float]  # what the levels of all the maps stand for
    largest: float  # what the last level of the differences stands for
    channels: int
    channel: int | None = None  # the one shown, if not all are


@dataclass(frozen=True)
class ClassMaps:
    """The likeliest class at each pixel, the float model's first."""

    maps: list[np.ndarray]
    differences: list[np.ndarray]
    changed: list[float]  # the share of the pixels whose class is not float's
    width: int


def as_planes(x: Tensor) -> Tensor | None:
    """One sample as [channel, height, width], if it has the shape of a picture."""
    x = x[None] if x.dim() == 2 else x
    if x.dim() == 3 and x.shape[2] in _COLOURS and x.shape[0] not in _COLOURS:
        x = x.movedim(2, 0)
    return x if x.dim() == 3 and min(x.shape[1:]) >= _SMALLEST_SIDE else None


def photo(x: Tensor) -> np.ndarray | None:
    """An input in grey or in colour, stretched from its least value to its greatest."""
    if x.dim() != 3 or (planes := as_planes(x)) is None or len(planes) not in _COLOURS:
        return None
    small = shrunk(planes.float())
    return _levels(small, *finite_span([small]))


def maps(planes: Sequence[Tensor]) -> Maps:
    """Of more channels than a picture has, the one with the most error."""
    errors = [distance(planes[0], each) for each in planes[1:]]
    channels, channel = len(planes[0]), None
    if channels not in _COLOURS:
        channel = int(torch.stack([each.square().sum((1, 2)) for each in errors]).sum(0).argmax())
        planes, errors = ([each[channel, None] for each in group] for group in (planes, errors))
    span, largest = finite_span(planes), finite_span(errors)[1]
    differences = [_levels(shrunk(each.amax(0, keepdim=True), peaks=True), 0, largest) for each in errors]
    return Maps([_levels(shrunk(each), *span) for each in planes], differences, span, largest, channels, channel)


def class_maps(planes: Sequence[Tensor]) -> ClassMaps:
    classes = [each.max(0, keepdim=True).indices for each in planes]
    changed = [(each != classes[0]).float() for each in classes[1:]]
    step = -(-max(classes[0].shape) // SIDE)
    return ClassMaps(
        [each[0, ::step, ::step].cpu().numpy().copy() for each in classes],
        [_levels(shrunk(each, peaks=True), 0, 1) for each in changed],
        [float(each.mean()) for each in changed],
        len(planes[0]),
    )


def distance(x: Tensor, y: Tensor) -> Tensor:
    """|y - x|. It is 0 where both hold the same infinity or NaN, and infinite where only one does."""
    found = (y - x).abs_()
    if found.sum().isfinite():
        return found
    return found.nan_to_num_(torch.inf, torch.inf).masked_fill_((x == y) | (x.isnan() & y.isnan()), 0)


def finite_span(tensors: Sequence[Tensor]) -> tuple[float, float]:
    finite = (each if each.sum().isfinite() else each[each.isfinite()] for each in tensors)
    ends = [float(end) for each in finite if each.numel() for end in each.aminmax()]
    return min(ends, default=0.0), max(ends, default=0.0)


def shrunk(planes: Tensor, *, peaks: bool = False, within: tuple[int, int] | None = None) -> Tensor:
    """Each pixel is the mean of those that it stands for or, so that no error is lost, their peak."""
    height, width = planes.shape[1:]
    factor = min(SIDE / max(height, width), 1)
    rows, columns = within or (max(round(height * factor), 1), max(round(width * factor), 1))
    pool = F.adaptive_max_pool2d if peaks else F.adaptive_avg_pool2d
    return pool(planes.cpu(), (min(rows, height), min(columns, width)))


def _levels(planes: Tensor, low: float, high: float) -> np.ndarray:
    shares = ((planes - low) / (high - low or 1)).nan_to_num(0).clamp(0, 1)
    return (shares * 255).round().to(torch.uint8).movedim(0, 2).squeeze(2).numpy()
