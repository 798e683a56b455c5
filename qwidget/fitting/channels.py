"""How a factor for each channel passes through a call.

The channels of a tensor are written as *origins*: integers that broadcast against it, and that say for each value which
channel of the producer it comes from. They vary along one axis, or along two where a tensor is split into heads.
"""

import torch
from torch import Tensor

from qwidget.model.experts import STACKED_EXPERT
from qwidget.ops import kinds
from qwidget.ops.calls import Call
from qwidget.ops.kinds import Kind
from qwidget.tape.tape import Node, Tape, tensors_in
from qwidget.trees import Hole

_ROUTING = (kinds.GETITEM, "tensor_split")  # by which a stack hands whole rows to its experts
_VALUES = {kinds.ATTENTION: 2, **dict.fromkeys(kinds.STACKED_PRODUCTS, 1)}  # the operand whose rows they mix


def along(origins: Tensor, axis: int) -> Tensor:
    """A vector of origins along an axis that is counted from the end."""
    return origins.view(-1, *[1] * (-1 - axis))


def passing_operands(tape: Tape, node: Node) -> list[int]:
    """The positions of the operands on which a factor might come out as a factor on the results."""
    op_type, inputs = node.call.op_type, tape.data_inputs(node)
    if op_type == kinds.MUL:
        return list(range(len(inputs)))
    if op_type in _VALUES:
        is_plain = len(node.outputs) == 1 and not kinds.is_reflected(node.call.func)
        return [at for at in [_VALUES[op_type]] if is_plain and at < len(inputs) and inputs[at] in tape.activations]
    if op_type in kinds.CONCATENATIONS:  # as when values join an empty cache
        filled = [at for at, slot in enumerate(inputs) if all(tape.values[slot].shape)]
        return filled if len(filled) == 1 else []
    if op_type == kinds.DIV and not _divides_first_operand(node.call):
        return []
    return [0] if node.kind is Kind.MOVE or op_type in kinds.HOMOGENEOUS | kinds.AVERAGES else []


def _divides_first_operand(call: Call) -> bool:
    """In `1 / x` the first tensor is the divisor."""
    dividend = call.argument(0, "input")
    return isinstance(dividend, Hole) and dividend.index == 0 and not kinds.is_reflected(call.func)


class Carrier:
    """It remembers what each move did, since the blocks of a model repeat and trying a move is slow."""

    def __init__(self) -> None:
        self._moves: dict[tuple[object, ...], list[Tensor] | None] = {}

    def carry(self, tape: Tape, node: Node, at: int, origins: Tensor) -> list[Tensor] | None:
        """The origins of a call's results; None unless a factor on this operand comes out as a factor on them."""
        call = node.call
        if at not in passing_operands(tape, node) or not all(map(tape.is_float, node.outputs)):
            return None
        shape = tape.values[node.outputs[0]].shape
        if call.op_type in kinds.HOMOGENEOUS:
            is_kept = shape[-origins.dim()] == len(origins)
            return [origins] if is_kept and "rounding_mode" not in call.kwargs else None
        if call.op_type in _VALUES:
            return _through_attention(origins, tape.values[node.inputs[at]].shape, shape)
        is_routed = STACKED_EXPERT in node.scope.classes
        if is_routed and call.op_type in _ROUTING and len(tape.data_inputs(node)) > 1:
            return [origins] * len(node.outputs) if origins.dim() == 1 else None
        if len(tape.data_inputs(node)) > 1 and call.op_type not in kinds.CONCATENATIONS:
            return None
        shapes, arguments = [tape.values[slot].shape for slot in node.inputs], repr((call.args, call.kwargs))
        if is_routed:  # an expert may have got no rows, and its steps treat every row alike
            shapes = [(2, *each[1:]) for each in shapes]
        key = call.func, arguments, *shapes, at, origins.shape, origins.numpy().tobytes()
        if key not in self._moves or "..." in arguments:  # the text of a long array is abridged
            self._moves[key] = _tried(call, shapes, at, origins)
        return self._moves[key]


def _through_attention(origins: Tensor, values: tuple[int, ...], result: tuple[int, ...]) -> list[Tensor] | None:
    """Each row of the result is a weighted sum of rows of values, so a factor that all rows share comes through."""
    if len(values) < 2 or (origins.dim() > 1 and origins.shape[-2] > 1):
        return None
    if origins.dim() > 2 and origins.shape[-3] > 1:  # with grouped queries, several heads read one head of values
        origins = origins.repeat_interleave(result[-3] // origins.shape[-3], -3)
    return [origins]


def _tried(call: Call, shapes: list[tuple[int, ...]], at: int, origins: Tensor) -> list[Tensor] | None:
    """A move or an average can put the channels anywhere, or mix them. Running it on marked values tells."""
    operands = [torch.empty(shape, dtype=torch.float64, device="cpu") for shape in shapes]
    x, count = operands[at].uniform_(1, 2, generator=torch.Generator().manual_seed(0)), int(origins.max()) + 1
    plain, marked = (
        tensors_in(call.run([*operands[:at], each, *operands[at + 1 :]]))
        for each in (x.clone(), x * (1 + origins.double() / count))
    )
    found = [_read_marks((after / before - 1) * count) for before, after in zip(plain, marked, strict=True)]
    read = [each for each in found if each is not None]
    return read if len(read) == len(found) else None


def _read_marks(marks: Tensor) -> Tensor | None:
    """Padding is NaN: zero is zero under any factor."""
    whole = marks.round()
    if not marks.numel() or not marks.dim() or ((marks - whole).abs() > 1e-6).any():
        return None
    for axis in sorted(range(-marks.dim(), 0), key=lambda each: -marks.shape[each]):
        lines = whole.movedim(axis, 0).reshape(marks.shape[axis], -1)
        highest = lines.nan_to_num(0).amax(1)
        if ((lines == highest[:, None]) | lines.isnan()).all():
            return along(highest.long(), axis)
    for axis in range(whole.dim()):
        if (whole == (first := whole.narrow(axis, 0, 1))).all():
            whole = first
    # Heads that share the first axis with the samples would need other factors for a batch of another size.
    if len(whole) > 1 or whole.isnan().any():
        return None
    while len(whole) == 1:
        whole = whole[0]
    return whole.long()
