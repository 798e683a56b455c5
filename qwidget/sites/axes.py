"""The axes of a site that groups and blocks run along."""

import dataclasses
from collections.abc import Sequence

from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.sites.layout import Site
from qwidget.tape.graph import Graph
from qwidget.tape.tape import Node, Tape


def with_axes(graph: Graph, sites: Sequence[Site]) -> list[Site]:
    first = {id(tape): channels_first(tape) for tape in graph.tapes}

    def placed(site: Site) -> Site:
        tape, node = graph.find(site.port.key)
        if not site.is_weight:
            is_first = tape.slot(site.port) in first[id(tape)]
            if not site.port.is_result and node.call.op_type in kinds.GEMMS:  # what this reader sums over
                is_first = node.call.op_type in kinds.CHANNELS_FIRST
            return dataclasses.replace(site, inner_axes=(1,)) if is_first and len(site.shape) > 2 else site
        if node.call.op_type not in kinds.MATMULS or len(site.shape) < 3:
            return site
        shapes = [tape.values[slot].shape for slot in node.inputs]
        summed, own = kinds.matmul_axes(node.call, site.port.position, shapes)
        is_joint = bool(summed) and site.own_grid is None and sum(site.shape[each] > 1 for each in own) > 1
        return dataclasses.replace(site, inner_axes=summed or None, joint_channels=is_joint)

    return [placed(site) for site in sites]


def channels_first(tape: Tape) -> set[int]:
    """The slots around a conv: what one reads or makes, and what is tied to that by ops that keep the axes."""
    known: dict[int, bool] = {}
    keeping = []
    for node in tape.nodes:
        if (op_type := node.call.op_type) in kinds.CHANNELS_FIRST | kinds.CHANNELS_LAST:
            known |= dict.fromkeys(node.outputs, op_type in kinds.CHANNELS_FIRST)
            for slot in node.inputs[:1]:
                known.setdefault(slot, op_type in kinds.CHANNELS_FIRST)
        elif slots := _sharing_axes(tape, node):
            keeping.append(slots)
    for slots in (*keeping, *reversed(keeping)):
        if (found := next((known[slot] for slot in slots if slot in known), None)) is not None:
            known |= {slot: found for slot in slots if slot not in known}
    return {slot for slot, is_first in known.items() if is_first}


def _sharing_axes(tape: Tape, node: Node) -> list[int]:
    if not node.outputs or node.call.op_type in kinds.PERMUTATIONS:
        return []
    shape = tape.values[node.outputs[0]].shape
    operands = [
        slot
        for slot in tape.data_inputs(node)
        if slot in tape.activations
        and len(other := tape.values[slot].shape) == len(shape)
        and (node.kind is not Kind.MOVE or other[1:2] == shape[1:2] or other[2:] == shape[2:])
    ]
    return [*operands, *node.outputs] if operands else []
