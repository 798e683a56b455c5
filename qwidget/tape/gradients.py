"""Backward passes over a tape, node by node, so that many probes need the memory of few."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qwidget.model.onnx import FOREIGN
from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.tape.layer_results import LayerResults
from qwidget.tape.layers import input_gradients, is_fixed_layer, live_rows
from qwidget.tape.replay import Values, replay
from qwidget.tape.tape import Call, Node, Tape, map_arguments, tensors_in

Gradients = Mapping[int, Tensor]
"""The gradient of each probe that reaches a slot, by the probe's number."""

_SMALL_BYTES = 1 << 24  # gradients up to this size are held, and go through a layer, together


class Arrival(NamedTuple):
    slot: int
    gradients: Gradients
    rows: Tensor | None  # at the result of a linear layer, its `live_rows`


class Backpropagation:
    """A float replay that gives every node a small autograd graph of its own, but for the layers, which need none."""

    def __init__(self, tape: Tape, inputs: Values, layer_results: LayerResults) -> None:
        self._tape, self._layer_results = tape, layer_results
        self.layers: dict[str, list[Tensor]] = {}  # the operands of each
        self._graphs: dict[str, tuple[dict[int, Tensor], list[Tensor]]] = {}
        self.values = replay(tape, inputs, self._record, keep=range(len(tape.values)))

    def _record(self, call: Call, operands: list[Tensor]) -> Any:
        tape = self._tape
        node = tape.nodes[tape.index[call.key]]
        if is_fixed_layer(tape, node):
            self.layers[call.key] = operands
            return self._layer_results.run(call, operands)
        slots = node.inputs if any(map(tape.is_float, node.outputs)) else ()
        leaves = {
            position: operands[position].detach().requires_grad_()
            for position, slot in enumerate(slots)
            if slot in tape.activations and tape.is_float(slot)
        }
        with torch.enable_grad():
            operands = [leaves.get(position, operand) for position, operand in enumerate(operands)]
            if call.writes is not None:
                operands[call.writes] = operands[call.writes].clone()
            # An error passes through a detach like any other change.
            result = operands[0] if call.op_type in kinds.DETACHES else _differentiable(call).run(operands)
        self._graphs[call.key] = leaves, tensors_in(result)
        return map_arguments(result, Tensor, Tensor.detach)

    def backward(self, seeds: Mapping[int, Gradients]) -> Iterator[Arrival]:
        """Each slot with its finished gradients, from the last node to the first. A seed is read only when needed."""
        pending: dict[int, dict[int, Tensor]] = {}
        for node in reversed(self._tape.nodes):
            arrived = [self._arrival(node, slot, seeds.get(slot, {}), pending.pop(slot, {})) for slot in node.outputs]
            yield from arrived
            step = self._through_layer if node.call.key in self.layers else self._through_graph
            for slot, probe, gradient in step(node, arrived):
                sums = pending.setdefault(slot, {})
                sums[probe] = sums[probe] + gradient if probe in sums else gradient

    def _arrival(self, node: Node, slot: int, seeds: Gradients, later: Gradients) -> Arrival:
        """A probe belongs to one slot, so its seed and its gradients from later nodes never meet."""
        gradients = {**seeds, **later} if seeds and later else seeds or later
        if not gradients or not self._tape.is_float(slot) or self.values[slot].nbytes * len(gradients) > _SMALL_BYTES:
            return Arrival(slot, gradients, None)
        gradients = dict(gradients)  # a lazy one is then made once
        is_linear = node.call.op_type == kinds.LINEAR and node.call.key in self.layers
        return Arrival(slot, gradients, live_rows(list(gradients.values())) if is_linear else None)

    def _through_graph(self, node: Node, arrivals: Sequence[Arrival]) -> Iterator[tuple[int, int, Tensor]]:
        arrived = [each.gradients for each in arrivals]
        leaves, results = self._graphs.get(node.call.key, ({}, []))
        for probe in {probe for gradients in arrived for probe in gradients} if leaves else ():
            for position, gradient in zip(leaves, _one_step(leaves, results, arrived, probe), strict=False):
                if gradient is not None:
                    yield node.inputs[position], probe, gradient

    def _through_layer(self, node: Node, arrivals: Sequence[Arrival]) -> Iterator[tuple[int, int, Tensor]]:
        (x, weight, *_), (slot, gradients, rows) = self.layers[node.call.key], arrivals[0]
        probes = list(gradients) if node.inputs[0] in self._tape.activations else []
        together = max(_SMALL_BYTES // max(self.values[slot].nbytes, x.nbytes, 1), 1)
        for some in (probes[start : start + together] for start in range(0, len(probes), together)):
            found = input_gradients(node.call, x, weight, [gradients[probe] for probe in some], rows)
            yield from ((node.inputs[0], probe, gradient) for probe, gradient in zip(some, found, strict=True))


def _differentiable(call: Call) -> Call:
    """cuDNN has no backward for a recurrent layer in eval mode. Training mode without dropout computes the same."""
    if call.op_type not in kinds.RECURRENT or len(call.args) != 9:  # a cell has neither argument
        return call
    dropout = 5 if isinstance(call.args[3], bool) else 6  # a packed sequence brings its lengths along
    return replace(call, args=(*call.args[:dropout], 0.0, True, *call.args[dropout + 2 :]))


def _one_step(
    leaves: Mapping[int, Tensor], results: Sequence[Tensor], arrived: Sequence[Gradients], probe: int
) -> Sequence[Tensor | None]:
    pairs = [(r, g[probe]) for r, g in zip(results, arrived, strict=True) if probe in g and r.requires_grad]
    if not pairs:
        return ()
    outputs, cotangents = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, list(leaves.values()), cotangents, retain_graph=True, allow_unused=True)


def upstream(tape: Tape, slots: Iterable[int]) -> set[int]:
    """`slots`, and all that they are computed from."""
    found = set(slots)
    for node in reversed(tape.nodes):
        if node.kind is not Kind.FILL and not found.isdisjoint(node.outputs):
            found.update(tape.data_inputs(node))
    return found


def unseen_by_gradients(tape: Tape, outputs: Iterable[int]) -> tuple[set[int], set[int]]:
    """The slots whose effect on `outputs` gradients cannot tell, and those of which they tell only part.

    The first lie before a step such as `round`; the second before a decision: a comparison, an index or a branch.
    """
    relevant = upstream(tape, outputs)
    steps: list[int] = []
    decisions: list[int] = []
    for node in tape.nodes:
        used = [slot for slot in node.outputs if slot in relevant]
        floats = [slot for slot in tape.data_inputs(node) if tape.is_float(slot)]
        if used and _is_step(tape, node, used):
            steps += floats
        elif node.kind is Kind.GUARD or (node.kind is not Kind.FILL and not all(map(tape.is_float, used))):
            decisions += floats
    return upstream(tape, steps), upstream(tape, decisions)


def _is_step(tape: Tape, node: Node, used: list[int]) -> bool:
    """Whether values go on through this node, but no gradient comes back. Complex and sparse tensors get none here."""
    op_type = node.call.op_type
    if op_type in kinds.STEPWISE or op_type == FOREIGN or kinds.is_custom(node.call):
        return True
    if op_type in kinds.TO_INTEGER and tape.is_integer(used[0]):
        return node.inputs[0] not in tape.counts
    return not all(tape.is_float(slot) or tape.is_integer(slot) for slot in used)
