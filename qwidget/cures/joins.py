"""Following the branches of a joined tensor: where each value came from, and what a grid does to it."""

import contextlib
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qwidget.numerics.quantizer import Quantizer
from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.tape.graph import Graph
from qwidget.tape.tape import Call, Node, Port, Tape

_FIRST_LABEL = 1 << 22  # exact in float32; the sum of two labels is no label, and nor is a number that a model writes


class Branch(NamedTuple):
    """The values that one operand of a join brought."""

    operand: Port
    source: str | None  # the name of the call that made them; None for a constant


@dataclass(frozen=True)
class BranchError:
    low: float = math.inf
    high: float = -math.inf
    elements: float = 0.0
    energy: float = 0.0
    noise: float = 0.0

    def __add__(self, other: "BranchError") -> "BranchError":
        sums = self.elements + other.elements, self.energy + other.energy, self.noise + other.noise
        return BranchError(min(self.low, other.low), max(self.high, other.high), *sums)

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def sqnr(self) -> float:
        return 10 * math.log10(self.energy / self.noise) if self.noise and self.energy else math.inf


class BranchTracker:
    """Runs each join a second time on labels in place of values. Labels follow a tensor while it stays whole."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._keys = graph, set(graph.keys)
        self._numbers: dict[Branch, int] = {}
        self._labels: dict[Port, Tensor] = {}
        self._readers_left: dict[Port, int] = {}

    def end_batch(self) -> None:
        self._labels.clear()

    def follow(self, call: Call, operands: list[Tensor]) -> tuple[list[Tensor | None], Tensor | None]:
        """The labels of the call's operands, and those of its result."""
        if call.key not in self._keys:
            return [None] * len(operands), None
        tape, node = self._graph.find(call.key)
        if len(node.inputs) != len(operands):  # another batch has another number of them
            return [None] * len(operands), None
        given = [self._take(call.key, position, x) for position, x in enumerate(operands)]
        made = None
        if len(node.outputs) == 1 and node.outputs[0] in tape.activations and tape.is_float(node.outputs[0]):
            with contextlib.suppress(RuntimeError):  # as from a call that counts on the strides of the real tensor
                if call.op_type in kinds.JOINS or node.kind is Kind.ALIAS:
                    made = self._join(call, node, operands, given)
                elif given and given[0] is not None:
                    made = _carry(call, tape, node, operands, given[0])
        if made is not None:
            self._labels[Port(call.key)] = made
            self._readers_left[Port(call.key)] = len(tape.readers[node.outputs[0]])
        return given, made

    def errors(self, x: Tensor, labels: Tensor, quantizer: Quantizer) -> dict[Branch, BranchError]:
        """What `quantizer` does to the finite values of each branch of `x`."""
        if labels.shape != x.shape:
            return {}
        numbers = (labels - _FIRST_LABEL).reshape(-1).cpu()
        values, rounded = (each.detach().reshape(-1).cpu().double() for each in (x, quantizer(x)))
        count = len(self._numbers)
        known = (numbers >= 0) & (numbers < count) & values.isfinite()
        index = torch.where(known, numbers, count).long()
        ends = (
            values.new_zeros(count + 1).scatter_reduce(0, index, values, how, include_self=False)
            for how in ("amin", "amax")
        )
        sums = (index.bincount(each, count + 1).double() for each in (None, values**2, (values - rounded) ** 2))
        table = torch.stack([*ends, *sums], 1).tolist()
        return {branch: BranchError(*row) for branch, row in zip(self._numbers, table, strict=False) if row[2]}

    def _take(self, key: str, position: int, x: Tensor) -> Tensor | None:
        source = self._graph.source(key, position) if self._labels else None
        if source is None or (labels := self._labels.get(source)) is None:
            return None
        self._readers_left[source] -= 1
        if not self._readers_left[source]:
            del self._labels[source]
        return labels if labels.shape == x.shape else None

    def _join(self, call: Call, node: Node, operands: list[Tensor], given: list[Tensor | None]) -> Tensor:
        stand_ins = []
        for position, (x, labels) in enumerate(zip(operands, given, strict=True)):
            if labels is not None:
                stand_ins.append(labels.clone() if position == call.writes else labels)
            elif x.is_floating_point():
                branch = Branch(Port(call.key, position, False), self._maker(call.key, position))
                is_blank = branch.source is None and (call.op_type in kinds.WRITES or node.kind is Kind.ALIAS)
                label = 0 if is_blank else _FIRST_LABEL + self._numbers.setdefault(branch, len(self._numbers))
                stand_ins.append(torch.full(x.shape, label, dtype=torch.float32, device=x.device))
            else:
                stand_ins.append(x)
        result = call.run(stand_ins)
        return stand_ins[call.writes] if call.writes is not None else result

    def _maker(self, key: str, position: int) -> str | None:
        source = self._graph.source(key, position)
        while source is not None and self._graph.find(source.key)[1].kind is Kind.ALIAS:
            source = self._graph.source(source.key, 0)
        return None if source is None else self._graph.names.get(source.key)


def _carry(call: Call, tape: Tape, node: Node, operands: list[Tensor], labels: Tensor) -> Tensor | None:
    """Through a move that keeps every value, or arithmetic with a number."""
    if call.op_type in kinds.CASTS or (call.op_type in kinds.ARITHMETIC and len(operands) == 1):
        return labels
    sizes = {math.prod(tape.values[slot].shape) for slot in (node.inputs[0], node.outputs[0])}
    if node.kind is Kind.MOVE and len(sizes) == 1 and call.op_type not in kinds.ORDERINGS:
        moved: Tensor = call.run([labels.clone(memory_format=torch.contiguous_format), *operands[1:]])
        return moved
    return None
