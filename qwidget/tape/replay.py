"""Running a tape again, computing only what a change makes stale."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from qwidget.model.experts import STACKED_EXPERT
from qwidget.ops.kinds import Kind
from qwidget.tape.tape import Call, Interceptor, Node, Port, Tape, tensors_in

Values = dict[int, Tensor]


class Diverged(Exception):
    """With these values the real model would take another path than the tape."""


def run_plainly(call: Call, operands: list[Tensor]) -> Any:
    return call.run(operands)


def observing(look: Callable[[Port, Tensor], None], intercept: Interceptor = run_plainly) -> Interceptor:
    """`intercept`, with each call's operands shown to `look` before it runs, and its results after.

    A later call may write to a tensor, so `look` copies what it keeps.
    """

    def observed(call: Call, operands: list[Tensor]) -> Any:
        for position, operand in enumerate(operands):
            look(Port(call.key, position, False), operand)
        result = intercept(call, operands)
        for position, tensor in enumerate(tensors_in(result)):
            look(Port(call.key, position), tensor)
        return result

    return observed


def replay(
    tape: Tape,
    known: Mapping[int, Tensor],
    intercept: Interceptor = run_plainly,
    *,
    redo: Collection[int] = (),
    patches: Mapping[int, Tensor] | None = None,
    want: Collection[int] | None = None,
    keep: Collection[int] = (),
) -> Values:
    """The values of the slots in `want` (by default the model's outputs) and of those in `keep`.

    `known` holds values of an earlier run, the batch at least; it is never changed. The nodes at the
    positions in `redo` now behave differently, and `patches` replaces the values of some slots. All that
    lies downstream of those is computed again, and so is any needed value that `known` lacks. Values that
    are made from constants alone, such as a computed weight, need nothing to be known.
    """
    patches = patches or {}
    wanted = set(tape.outputs.values() if want is None else want)
    end = len(tape.nodes) if want is None else max((tape.producer.get(slot, -1) for slot in want), default=-1) + 1
    values = dict(known) if known or want is None else _stand_ins(tape, wanted)
    stale = _forget_downstream(tape, values, redo, patches, end)
    # Stale nodes that no output needs still run in a whole pass: Python may have read their value or shape.
    steps = _schedule(tape, values, wanted | set(keep), stale if want is None else set(), end)
    last_use = {slot: position for position in steps for slot in tape.nodes[position].inputs}
    disposable: set[int] = set()
    for position in steps:
        node = tape.nodes[position]
        operands = [values[slot] if slot in values else tape.constants[slot].frozen for slot in node.inputs]
        target = node.call.writes
        if target is not None and node.inputs[target] not in disposable:
            operands[target] = operands[target].clone()
        owns_results = target is not None or (node.fresh and node.kind is Kind.COMPUTE)
        for slot, result in zip(node.outputs, _checked(tape, node, intercept(node.call, operands)), strict=True):
            values[slot] = result
            if owns_results and len(tape.readers[slot]) == 1 and slot not in keep and slot not in wanted:
                disposable.add(slot)
        for slot in node.inputs:
            if last_use[slot] == position and slot not in keep and slot not in wanted:
                values.pop(slot, None)
    return {slot: tape.constants[slot].frozen for slot in wanted if slot in tape.constants} | values


def _stand_ins(tape: Tape, wanted: set[int]) -> Values:
    """Zeros for the activations that only lend their shape or dtype to constants, as in `weight.type_as(x)`."""
    if not tape.activations.isdisjoint(wanted):
        return {}
    found: Values = {}
    pending, seen = list(wanted), set(wanted)
    while pending:
        slot = pending.pop()
        if slot in tape.activations:
            value = tape.values[slot]
            found[slot] = torch.zeros((), dtype=value.dtype, device=value.device).expand(value.shape)
        elif slot in tape.producer:
            sources = set(tape.nodes[tape.producer[slot]].inputs) - seen
            pending += sources
            seen |= sources
    return found


def _forget_downstream(
    tape: Tape, values: Values, redo: Collection[int], patches: Mapping[int, Tensor], end: int
) -> set[int]:
    """Drop the values that the change makes stale, and return the positions of their nodes."""
    values.update(patches)
    changed = set(patches)
    stale = set(redo)
    start = min((*redo, *(tape.producer[slot] for slot in patches)), default=end)
    for position in range(start, end):
        node = tape.nodes[position]
        if position in stale or not changed.isdisjoint(node.inputs):
            stale.add(position)
            changed.update(node.outputs)
            for slot in node.outputs:
                values.pop(slot, None)
    return stale


def _schedule(tape: Tape, values: Values, wanted: set[int], forced: set[int], end: int) -> list[int]:
    missing = {slot for slot in wanted if slot not in values and slot not in tape.constants}
    first_forced = min(forced, default=end)
    steps = []
    for position in reversed(range(end)):
        if not missing and position < first_forced:
            break
        node = tape.nodes[position]
        if position in forced or not missing.isdisjoint(node.outputs):
            steps.append(position)
            missing.difference_update(node.outputs)
            missing.update(slot for slot in node.inputs if slot not in values and slot not in tape.constants)
    return steps[::-1]


def _checked(tape: Tape, node: Node, result: Any) -> list[Tensor]:
    """The result's tensors, provided that Python would see nothing new in them."""
    if node.kind is Kind.GUARD:
        if result != node.expected:
            raise Diverged(node.call.op_type)
        return []
    if isinstance(result, Tensor) and len(node.outputs) == 1 and result.shape == tape.values[node.outputs[0]].shape:
        return [result]  # the usual case, and much quicker to tell
    tensors = tensors_in(result)
    if STACKED_EXPERT in node.scope.classes:  # Python never reads how many rows an expert has
        return tensors
    if [tensor.shape for tensor in tensors] != [tape.values[slot].shape for slot in node.outputs]:
        raise Diverged(node.call.op_type)
    return tensors
