"""Following a batch's real positions, those that are not padding, through the calls of a tape.

Shapes alone cannot tell: an encoder and its decoder may be equally long, and a pooled vector as wide as either.
So each value gets a mask from those of its operands. A mask is true at real positions, and has the rank of its value,
with size 1 along the axes where it does not vary. A value without a mask counts whole.
"""

import contextlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from qwidget.ops import kinds
from qwidget.ops.calls import Call
from qwidget.ops.kinds import Kind, Shape
from qwidget.tape.tape import Node, Tape, tensors_in

Masks = Sequence[Tensor | None]


def follow(tape: Tape, seeds: Mapping[int, Tensor], indices: Mapping[str, Sequence[Tensor]]) -> dict[int, Tensor]:
    """The masks by slot, from those of the inputs. `indices` are the index tensors of the calls that gather."""
    masks = dict(seeds)
    origins = dict(seeds)  # the input that each value comes from, whether or not its positions could be followed
    samples = min(len(_rows(mask)) for mask in seeds.values())
    known: dict[tuple[object, ...], Tensor] = {}  # every layer makes the same few masks
    for node in tape.nodes:
        origin = next((origins[slot] for slot in node.inputs if slot in origins), None)
        if origin is None or node.kind is Kind.FILL:
            continue
        given = [masks.get(slot) for slot in tape.data_inputs(node)]
        found: Masks = ()
        if any(mask is not None for mask in given):
            with contextlib.suppress(RuntimeError, IndexError, TypeError, ValueError):  # a form that no rule covers
                found = _through(tape, node, given, indices.get(node.call.key, ()))
        for position, slot in enumerate(node.outputs):
            if slot in seeds:
                continue
            origins[slot], shape = origin, tape.values[slot].shape
            mask = found[position] if position < len(found) else None
            if node.kind is Kind.OPAQUE or node.call.op_type in kinds.ASSEMBLIES:
                mask = _assembled(origin, mask, shape, tape.is_integer(slot))
            if mask is None or not _fits(mask, shape):
                continue
            if not any(mask is each for each in given):
                mask = _compact(mask)
                if mask.numel() <= samples:  # one position stands for each sample, as after pooling
                    continue
                mask = known.setdefault((mask.shape, mask.numpy().tobytes()), mask)
            masks[slot] = mask
    return masks


def _through(tape: Tape, node: Node, masks: Masks, indices: Sequence[Tensor]) -> Masks:
    """The masks of a call's results."""
    call, op_type, first = node.call, node.call.op_type, masks[0]
    shapes = [tape.values[slot].shape for slot in tape.data_inputs(node)]
    results = [tape.values[slot].shape for slot in node.outputs]
    if op_type in kinds.LOOKUPS or (op_type == kinds.GETITEM and first is None):
        ids = next(mask for mask in masks if mask is not None)
        return [ids.reshape(*ids.shape, *[1] * (len(results[0]) - ids.dim()))] if len(masks) == 2 else []
    if op_type in kinds.MATMULS:
        return [_product(call, masks, shapes)]
    if op_type in kinds.CONCATENATIONS:
        kept = _broadcast(masks, results[0]) if op_type == "cat" else None
        real = torch.ones((), dtype=torch.bool)
        whole = [(real if mask is None else mask).expand(shape) for mask, shape in zip(masks, shapes, strict=True)]
        return [call.run(whole) if kept is None else kept]
    if op_type in kinds.RESHAPES:
        return [] if first is None else [first.expand(shapes[0]).reshape(results[0])]
    if op_type in kinds.REARRANGEMENTS:
        return [] if first is None else tensors_in(call.run([first.expand(shapes[0]), *(x.cpu() for x in indices)]))
    if op_type in kinds.AFFINE | kinds.RECURRENT | {kinds.ATTENTION}:
        return [] if first is None else [_layer(call, first, shapes, results[0])]
    if op_type in kinds.REDUCTIONS and len(masks) == 1 and first is not None:
        reduced = first.any(call.argument(1, "dim", call.kwargs.get("axis")), keepdim=len(results[0]) == first.dim())
        return [reduced] * len(results)
    count = 1 if op_type in kinds.WRITES else len(masks)
    return [_broadcast(masks[:count], result) for result in results]


def _broadcast(masks: Masks, result: Shape) -> Tensor | None:
    """For an op that leaves positions in place: the most detailed mask that suits the result."""
    aligned = [
        mask if mask.dim() == len(result) else mask[(None,) * (len(result) - mask.dim())]
        for mask in masks
        if mask is not None and mask.dim() <= len(result)
    ]
    return max((mask for mask in aligned if _fits(mask, result)), key=Tensor.numel, default=None)


def _layer(call: Call, mask: Tensor, shapes: Sequence[Shape], result: Shape) -> Tensor:
    """A layer mixes the channels of each position. A convolution may also change the number of positions."""
    if call.op_type not in kinds.CHANNELS_FIRST:
        return mask if mask.shape[-1] == 1 else mask.any(-1, keepdim=True)
    mask = mask.any(1 - len(shapes[1]), keepdim=True)
    if call.op_type != "conv1d" or mask.shape[-1] in (1, result[-1]):
        return mask
    stride, padding, dilation = (
        int(torch.as_tensor(0 if value == "valid" else value))
        for value in (call.argument(3, "stride", 1), call.argument(4, "padding", 0), call.argument(5, "dilation", 1))
    )
    # A frame is real if the convolution would also give it for the sequence without its padding.
    last = torch.arange(result[-1]) * stride + max((shapes[1][-1] - 1) * dilation - 2 * padding, 0)
    return mask[..., last.clamp(max=mask.shape[-1] - 1)]


def _product(call: Call, masks: Masks, shapes: Sequence[Shape]) -> Tensor:
    """An element of a product is real if any of its terms is."""
    factors = [
        torch.ones([1] * len(shape)) if mask is None else mask.float()
        for mask, shape in zip(masks, shapes, strict=True)
    ]
    if call.op_type == "einsum":
        return torch.as_tensor(call.run(factors)) > 0
    left, right = (factors[position] for position in kinds.factors(call.op_type, len(factors)))
    if call.op_type == "grouped_mm":
        return left.sum(-1, keepdim=True) > 0
    left, right = (right, left) if kinds.is_reflected(call.func) else (left, right)
    return left.sum(-1, keepdim=True) @ right.sum(-min(right.dim(), 2), keepdim=True) > 0


def _assembled(origin: Tensor, mask: Tensor | None, shape: Shape, is_integer: bool) -> Tensor | None:
    """A sequence that is put together step by step, or out of sight, has its input's positions if it has its shape.

    So do a decoder's ids, which are its labels moved along by one.
    """
    rows = _rows(origin)
    if is_integer and shape == rows.shape:
        return rows
    if mask is None and len(shape) > 2:
        mask = next((each for each in (rows, rows.T) if shape[:2] == each.shape), None)
        return None if mask is None else mask.reshape(*mask.shape, *[1] * (len(shape) - 2))
    return mask


def _rows(seed: Tensor) -> Tensor:
    """An input's mask as a matrix."""
    return torch.atleast_2d(seed.squeeze())


def _fits(mask: Tensor, shape: Shape) -> bool:
    return mask.dim() == len(shape) and all(ours in (1, size) for ours, size in zip(mask.shape, shape, strict=True))


def _compact(mask: Tensor) -> Tensor:
    """With size 1 along the axes where it is constant."""
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    for axis in range(mask.dim() - 1, 0, -1) if mask.numel() else ():
        if mask.shape[axis] > 1 and torch.equal(mask, (first := mask.narrow(axis, 0, 1)).expand_as(mask)):
            mask = first
    return mask.contiguous()
