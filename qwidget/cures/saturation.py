"""The values of a tensor that make a difference to its readers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.sites.layout import Site
from qwidget.tape.graph import Graph
from qwidget.tape.tape import Node, Tape

_HOPS = 8
_SLACK = 0.02  # a symmetric grid ends a little short of its range, and a clamp's bound must stay within reach


@dataclass(frozen=True)
class Window:
    """Beyond `low` and `high`, none of the calls in `readers` tells values apart."""

    low: float = math.inf
    high: float = -math.inf
    readers: tuple[str, ...] = ()

    def __or__(self, other: "Window") -> "Window":
        readers = tuple(dict.fromkeys(self.readers + other.readers))
        return Window(min(self.low, other.low), max(self.high, other.high), readers)

    @property
    def is_all(self) -> bool:
        return self.low == -math.inf and self.high == math.inf


_ALL = Window(-math.inf, math.inf)


def window(graph: Graph, site: Site, softmax_floors: Mapping[str, float]) -> Window | None:
    """None if some reader tells all of the site's values apart. A softmax ignores what lies below its floor."""
    found = Window()
    for tape, node in graph.appearances(site.port.key) if site.port.is_result else ():
        found |= _of_slot(tape, node.outputs[site.port.position], softmax_floors, _HOPS)
    if found.is_all or not found.low < found.high:
        return None
    return Window(found.low - _SLACK * abs(found.low), found.high + _SLACK * abs(found.high), found.readers)


def _of_slot(tape: Tape, slot: int, floors: Mapping[str, float], hops: int) -> Window:
    found = Window()
    for reader in tape.readers[slot]:
        found |= _ALL if reader < 0 or not hops else _of_reader(tape, tape.nodes[reader], slot, floors, hops - 1)
        if found.is_all:
            break
    return found


def _of_reader(tape: Tape, node: Node, slot: int, floors: Mapping[str, float], hops: int) -> Window:
    call, is_alone = node.call, len(node.inputs) == 1
    if node.kind is Kind.FILL or slot not in tape.data_inputs(node):
        return Window()
    if is_alone and (ends := kinds.responsive_range(call)):
        return Window(*ends, (call.key,))
    if call.key in floors:
        return Window(floors[call.key], math.inf, (call.key,))
    if not node.outputs or not all(map(tape.is_float, node.outputs)):
        return _ALL
    if node.kind is Kind.MOVE:
        found = Window()
        for each in node.outputs:
            found |= _of_slot(tape, each, floors, hops)
        return found
    if is_alone and call.op_type in kinds.ARITHMETIC:
        at_1, at_2, at_3 = call.run([torch.arange(1, 4, dtype=torch.float64)]).tolist()
        slope, after = at_2 - at_1, _of_slot(tape, node.outputs[0], floors, hops)
        if slope and math.isclose(slope, at_3 - at_2, rel_tol=1e-6) and after.low < after.high:
            low, high = sorted(1 + (end - at_1) / slope for end in (after.low, after.high))
            return Window(low, high, after.readers)
    return _ALL
