"""Which value of a baseline model stands for which value of the model under analysis.

Names will not do: fusing renames layers, and folding removes batch norms. So both passes are described by what
preparing leaves alone: each layer by its name and weight shape, and each other op by what feeds it.
"""

from collections import Counter
from collections.abc import Hashable

from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.sites.fusion import unfolding_steps
from qwidget.tape.graph import Graph
from qwidget.tape.tape import Node, Port, Tape

_NORMALISED = "normalised"


def counterparts(tape: Tape, baseline: Tape) -> dict[Port, Port]:
    """For each result on `tape` that has one, the result on `baseline` that plays the same part."""
    numbers: dict[Hashable, int] = {}
    mine, theirs = _describe(tape, numbers), _describe(baseline, numbers)
    kept = set(mine.values())
    by_part = {part: port for port, part in theirs.items()}
    found = {}
    for port, part in mine.items():
        folded = (part[0], _NORMALISED)
        match = by_part.get(folded if folded in by_part and folded not in kept and not part[1] else part)
        if match is not None and _shape(tape, port) == _shape(baseline, match):
            found[port] = match
    return found


def _shape(tape: Tape, port: Port) -> tuple[int, ...]:
    return tape.values[tape.nodes[tape.index[port.key]].outputs[port.position]].shape


def _describe(tape: Tape, numbers: dict[Hashable, int]) -> dict[Port, tuple[int, Hashable]]:
    """The part of each result: a number for the op that computed it, and what has moved or normalised it since."""
    graph = Graph([tape])
    hidden = {key for keys in unfolding_steps(graph).values() for key in keys[1:-1]}
    origin: dict[int, int] = {}
    from_layer: set[int] = set()
    uses: Counter[Hashable] = Counter()
    parts: dict[Port, tuple[int, Hashable]] = {}

    def numbered(description: Hashable) -> int:
        uses[description] += 1
        return numbers.setdefault((description, uses[description]), len(numbers))

    for node in tape.nodes:
        key, op_type = node.call.key, node.call.op_type
        sources = [slot for slot in tape.data_inputs(node) if slot in origin and tape.is_float(slot)]
        first = origin[sources[0]] if sources else None
        is_silent = node.kind in (Kind.MARKER, Kind.ALIAS) or key in hidden or op_type == kinds.FAKE_QUANTIZE
        for position, slot in enumerate(node.outputs):
            port = Port(key, position)
            if first is not None and is_silent:
                origin[slot] = first
                from_layer.update([slot] * (sources[0] in from_layer))
                if node.kind is Kind.MARKER and (source := _port_of(tape, sources[0])) in parts:
                    parts[port] = parts[source]
            elif first is not None and op_type == kinds.BATCH_NORM and sources[0] in from_layer:
                origin[slot], parts[port] = first, (first, _NORMALISED)
            elif first is not None and node.kind is Kind.MOVE and op_type not in kinds.RELUS:
                origin[slot] = first
                parts[port] = first, ("moved", numbered((first, op_type, tape.values[slot].shape)))
            elif key in graph.names:
                origin[slot] = numbered(_identity(tape, node, position, [origin[each] for each in sources]))
                parts[port] = origin[slot], None
                from_layer.update([slot] * (op_type in kinds.AFFINE))
    return parts


def _port_of(tape: Tape, slot: int) -> Port:
    node = tape.nodes[tape.producer[slot]]
    return Port(node.call.key, node.outputs.index(slot))


def _identity(tape: Tape, node: Node, position: int, sources: list[int]) -> Hashable:
    if node.kind is Kind.INPUT:
        return node.call.key
    if node.call.op_type in kinds.AFFINE:
        name = next((word for word in reversed(node.scope.path.split(".")) if not word.isdigit()), "")
        return node.call.op_type, name, tape.values[node.inputs[1]].shape
    return node.call.op_type, position, tuple(sources)
