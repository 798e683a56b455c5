"""A tensor that is filled piece by piece has a version for each write. Holding all would take quadratic memory."""

from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.tape.tape import Tape

_MANY = 8  # writes to one tensor


def passing_versions(tape: Tape) -> frozenset[int]:
    """The slots of the versions that a later one replaces, in long runs of writes, and of the views of them."""
    previous: dict[int, int] = {}
    for node in tape.nodes:
        if node.kind is Kind.ALIAS:
            previous[node.outputs[0]] = node.inputs[1]
        elif node.call.op_type in kinds.WRITES and node.inputs and node.outputs:
            previous[node.outputs[0]] = node.inputs[node.call.writes or 0]
    found: set[int] = set()
    for slot in previous.keys() - previous.values():
        chain = []
        while (slot := previous[slot]) in previous:
            chain.append(slot)
        found.update(chain if len(chain) >= _MANY else ())
    for node in tape.nodes if found else ():
        if not node.fresh and node.call.writes is None and not found.isdisjoint(node.inputs[:1]):
            found.update(node.outputs)
    return frozenset(found - set(tape.outputs.values()))
