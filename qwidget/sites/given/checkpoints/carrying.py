"""Following a change of one tensor along the tape, up to the next layers that have weights.

It needs no data. Each op on the way runs twice on made-up values, as in the float model and as in the changed one.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.tape.replay import replay
from qwidget.tape.tape import Node, Tape, tensors_in

_STRAY = 1e-3  # the share of a tensor's energy that a factor for each channel may leave unexplained


class Change(NamedTuple):
    plain: Tensor
    changed: Tensor
    origin: str  # the name of what was changed first

    def factors(self) -> Tensor | None:
        """What each channel of the last axis was multiplied by; None if the change is of another kind."""
        x, y = (each.reshape(-1, each.shape[-1]) for each in (self.plain, self.changed))
        energy = x.square().sum(0)
        found = torch.where(energy > 0, (x * y).sum(0) / energy, 1)
        is_explained = (y - x * found).square().sum() <= _STRAY * y.square().sum()
        return found if is_explained and found.isfinite().all() and found.all() else None


class Arrival(NamedTuple):
    """Where a change ends: at an operand of a layer; or, without a node, at an output or an op that cannot run."""

    change: Change
    slot: int
    node: Node | None


def made_up(tape: Tape, slot: int) -> Tensor:
    value = tape.values[slot]
    if value.dtype.is_floating_point and len(value.shape) > 1 and not value.shape[0]:  # an expert that got no rows
        value = value._replace(shape=(1, *value.shape[1:]))
    if not value.dtype.is_floating_point:  # a mask lets everything through, and an index takes the first
        return torch.full(value.shape, value.dtype == torch.bool, dtype=value.dtype, device=value.device)
    generator = torch.Generator().manual_seed(slot)
    # Positive, so that any op takes them, and widely spread, so that a sum does not pass for a factor.
    values = torch.empty(value.shape, dtype=torch.float32, device="cpu").uniform_(0.1, 2, generator=generator)
    return values.to(value.device)


def carry(
    tape: Tape,
    starts: Mapping[int, Callable[[], Change]],
    layers: Collection[str],
    goes_on: Callable[[Change], bool] = lambda _: True,
) -> Iterator[Arrival]:
    """`starts` makes the change of each slot when it is first read. `layers` are the keys of the calls that end one."""
    live: dict[int, Change] = {}
    pending = {reader for slot in starts for reader in tape.readers[slot]} - {-1}
    yield from (Arrival(make(), slot, None) for slot, make in starts.items() if -1 in tape.readers[slot])
    while pending:
        pending.remove(position := min(pending))
        node = tape.nodes[position]
        live |= {slot: starts[slot]() for slot in node.inputs if slot in starts and slot not in live}
        reached = [slot for slot in tape.data_inputs(node) if slot in live and node.kind is not Kind.FILL]
        if node.call.key in layers:
            yield from (Arrival(live[slot], slot, node) for slot in reached)
        elif reached and node.kind is not Kind.GUARD:
            results = _through(tape, node, live, live[reached[0]].origin)
            if results is None:
                yield Arrival(live[reached[0]], reached[0], None)
            for slot, change in zip(node.outputs, results or (), strict=False):
                if goes_on(change):
                    live[slot] = change
                    pending.update(each for each in tape.readers[slot] if each >= 0)
                    yield from [Arrival(change, slot, None)] * (-1 in tape.readers[slot])
        live = {slot: change for slot, change in live.items() if max(tape.readers[slot], default=-1) > position}


def _through(tape: Tape, node: Node, live: Mapping[int, Change], origin: str) -> list[Change] | None:
    if node.kind is Kind.OPAQUE or not all(map(tape.is_float, node.outputs)):
        return None
    if node.call.op_type in kinds.CASTS:  # in 16 bits, the factors would come out rounded
        return [live[node.inputs[0]]]
    if node.call.op_type == "tensor_split" and node.inputs[-1] in tape.activations and len(node.inputs) == 2:
        return [live[node.inputs[0]]] * len(node.outputs)  # any of these rows may go to any expert
    others = {slot: _unchanged(tape, slot) for slot in node.inputs if slot not in live}

    def run(side: int) -> list[Tensor]:
        operands = [others[slot] if slot in others else live[slot][:2][side] for slot in node.inputs]
        if (target := node.call.writes) is not None:
            operands[target] = operands[target].clone()
        return [each.float() for each in tensors_in(node.call.run(operands))]

    try:
        return [Change(plain, changed, origin) for plain, changed in zip(run(0), run(1), strict=True)]
    except (RuntimeError, IndexError):  # made-up indices and masks do not suit every op
        return None


def _unchanged(tape: Tape, slot: int) -> Tensor:
    value = made_up(tape, slot) if slot in tape.activations else replay(tape, {}, want=[slot])[slot]
    return value.float() if value.is_floating_point() else value
