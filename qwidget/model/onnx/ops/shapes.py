"""Ops that make, reshape, join and split tensors, and sequences of them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qwidget.model.onnx.known import Known
from qwidget.model.onnx.ops.table import Ints, op, require, scalar, torch_pads
from qwidget.ops.decompositions import one_op


@op("Shape")
def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Known:
    return Known.of(list(x.shape[start:end]))


@op("Size")
def _size(x: Tensor) -> Known:
    return Known.of(x.numel())


@op("ConstantOfShape")
def _constant_of_shape(shape: Ints, *, value: Known | None = None, device: Any) -> Tensor:
    number, dtype = (0, torch.float32) if value is None else (scalar(value.numbers), value.dtype)
    return torch.full(shape, number, dtype=dtype, device=device)


@op("Range")
def _range(start: Tensor, limit: Any, delta: Any, *, stash_type: int = 1) -> Tensor:
    first, step = start.item(), scalar(delta)
    count = max(math.ceil((scalar(limit) - first) / step), 0)
    return (torch.arange(count, device=start.device) * step + first).to(start.dtype)


@op("Reshape")
def _reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)])


@op("Flatten")
def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.flatten(1) if axis == 1 < x.dim() else x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze")
def _squeeze(x: Tensor, axes: Ints | int | None = None) -> Tensor:
    return x.squeeze() if axes is None or axes == [] else x.squeeze(axes)


@op("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Ints | int) -> Tensor:
    axes = axes if isinstance(axes, list) else [axes]
    for axis in sorted(axis % (x.dim() + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@op("Transpose")
def _transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.dim()))))


@op("Expand")
def _expand(x: Tensor, shape: Ints) -> Tensor:
    own = (1,) * len(shape) + tuple(x.shape)
    wanted = [1] * (x.dim() - len(shape)) + shape
    return x.expand([own[axis] if wanted[axis] == 1 else wanted[axis] for axis in range(-len(wanted), 0)])


@op("Tile")
def _tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(repeats)


@op("Concat")
def _concat(*inputs: Tensor, axis: int) -> Tensor:
    return torch.cat(inputs, axis)


@op("Split")
def _split(x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int) -> Any:
    size, part = x.shape[axis], -(-x.shape[axis] // outputs)
    return x.split(split or [max(min(part, size - part * index), 0) for index in range(outputs)], axis)


@op("Pad")
def _pad(x: Tensor, pads: Ints, value: Any = None, axes: Ints | None = None, *, mode: str = "constant") -> Tensor:
    if axes is not None:
        given = {axis % x.dim(): index for index, axis in enumerate(axes)}
        pads = [pads[given[axis] + side] if axis in given else 0 for side in (0, len(axes)) for axis in range(x.dim())]
    require(all(size + min(a, 0) + min(b, 0) >= 0 for size, a, b in zip(x.shape, pads, pads[x.dim() :], strict=False)))
    if mode == "constant":
        return F.pad(x, torch_pads(pads), "constant", scalar(value or 0))
    return pad(x, pads, mode)


@one_op
def pad(x: Tensor, pads: Ints, mode: str) -> Tensor:
    """Torch's own only repeats values along the last axes."""
    require(min(pads) >= 0)
    for axis, size in enumerate(x.shape):
        if pads[axis] or pads[axis + x.dim()]:
            index = torch.arange(-pads[axis], size + pads[axis + x.dim()], device=x.device)
            reflected = size - 1 - (index % max(2 * size - 2, 1) - size + 1).abs()
            by_mode = {"edge": index.clamp(0, size - 1), "wrap": index % size, "reflect": reflected}
            x = x.index_select(axis, by_mode[mode])
    return x


@op("Trilu")
def _triangle(x: Tensor, k: Any = 0, *, upper: int = 1) -> Tensor:
    return x.triu(scalar(k)) if upper else x.tril(scalar(k))


@op("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@op("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = F.pixel_unshuffle(x, blocksize)
    return x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x


@op("SplitToSequence")
def _split_to_sequence(x: Tensor, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    return list(x.unbind(axis) if split is None and not keepdims else x.split(split or 1, axis))


@op("SequenceConstruct")
def _sequence(*inputs: Tensor) -> list[Tensor]:
    return list(inputs)


@op("SequenceEmpty")
def _empty_sequence(*, dtype: int = 1) -> list[Tensor]:
    return []


@op("SequenceAt")
def _sequence_at(sequence: list[Tensor], position: Any) -> Tensor:
    return sequence[int(scalar(position))]


@op("SequenceInsert")
def _sequence_insert(sequence: list[Tensor], x: Tensor, position: Any = None) -> list[Tensor]:
    position = len(sequence) if position is None else scalar(position)
    return [*sequence[:position], x, *sequence[position:]]


@op("SequenceLength")
def _sequence_length(sequence: list[Tensor]) -> Known:
    return Known.of(len(sequence))


@op("ConcatFromSequence")
def _concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(sequence, axis) if new_axis else torch.cat(sequence, axis)
