"""The calls of all tapes of a model, merged into one order and named."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.tape.tape import Node, Port, Tape
from qwidget.tape.tracing.recorder import input_name

_NOT_OPS = (Kind.ALIAS, Kind.FILL, Kind.GUARD, Kind.MARKER, Kind.OPAQUE)


class Graph:
    """Batches may take different paths, so a call may be on some tapes only. The first to have it describes it."""

    def __init__(self, tapes: Sequence[Tape]) -> None:
        self.tapes = list(tapes)
        self.keys = _merged_order(self.tapes)
        self._home = {key: tape for tape in reversed(self.tapes) for key in tape.index}
        self.names = self._name_ops({})
        """The name of each call that is an op, by key, in call order."""

    def find(self, key: str) -> tuple[Tape, Node]:
        tape = self._home[key]
        return tape, tape.nodes[tape.index[key]]

    def appearances(self, key: str) -> Iterator[tuple[Tape, Node]]:
        return ((tape, tape.nodes[tape.index[key]]) for tape in self.tapes if key in tape.index)

    def source(self, key: str, position: int) -> Port | None:
        """The result that a call reads as this operand; None for a constant."""
        tape, node = self.find(key)
        return producer_of(tape, node.inputs[position])

    def rename(self, given: Mapping[str, str | None]) -> None:
        """Name these calls so, ops or not, and number the rest anew. None leaves a call without a name."""
        self.names = self._name_ops(given)

    def _name_ops(self, given: Mapping[str, str | None]) -> dict[str, str]:
        ops = [(tape, node) for tape, node in map(self.find, self.keys) if given.get(node.call.key, _is_op(tape, node))]
        per_scope = Counter(node.scope for _, node in ops)
        principal = {node.scope: node for _, node in sorted(ops, key=_importance) if node.scope.node}
        uses: Counter[str] = Counter()
        names: dict[str, str] = {}
        taken: set[str] = set()
        for tape, node in ops:
            scope = node.scope
            if chosen := given.get(node.call.key):
                base = chosen
            elif node.kind is Kind.INPUT:
                parameter = input_name(node.call.key)
                base = f"input.{tape.input_names.get(parameter, parameter)}"
            elif scope.node:
                is_principal = node.call.op_type == principal[scope].call.op_type
                base = scope.node if is_principal else f"{scope.node}.{node.call.op_type}"
            elif scope.path and scope.is_leaf and per_scope[scope] == 1:
                base = scope.path
            else:
                base = f"{scope.path}.{node.call.op_type}" if scope.path else node.call.op_type
            name = base
            while name in taken:
                uses[base] += 1
                name = f"{base}({uses[base]})"
            taken.add(name)
            names[node.call.key] = name
        return names


def producer_of(tape: Tape, slot: int) -> Port | None:
    if slot not in tape.producer:
        return None
    node = tape.nodes[tape.producer[slot]]
    return Port(node.call.key, node.outputs.index(slot))


def _importance(op: tuple[Tape, Node]) -> tuple[bool, bool, int]:
    """An ONNX node may take several calls. Its name goes to its first layer, or else to the last that computes."""
    tape, node = op
    is_layer = node.call.op_type in kinds.GEMMS | kinds.RECURRENT | kinds.NORMS | {kinds.ATTENTION}
    computes = (node.kind is Kind.COMPUTE or node.call.op_type in kinds.MAX_POOLS) and tape.is_float(node.outputs[0])
    return is_layer, computes, -node.outputs[0] if is_layer else node.outputs[0]


def _is_op(tape: Tape, node: Node) -> bool:
    if node.kind is Kind.INPUT:
        return tape.is_float(node.outputs[0]) and bool(tape.readers[node.outputs[0]])
    return node.kind not in _NOT_OPS and not tape.activations.isdisjoint(node.outputs)


def _merged_order(tapes: Sequence[Tape]) -> list[str]:
    """Every key once. A call that only a later tape makes goes just before the next call they share."""
    order: list[str] = []
    for tape in tapes:
        known = set(order)
        before: dict[str, list[str]] = {}
        new: list[str] = []
        for key in tape.index:
            if key not in known:
                new.append(key)
            elif new:
                before[key], new = new, []
        order = [key for shared in order for key in (*before.get(shared, ()), shared)] + new
    return order
